"""Does a searched policy's export keep its budget? How fast is it, against float32 and onnxruntime's one-line calls?

    python benchmarks/precision_search.py [--models text image decoder features]

It needs the extra `quantise`, transformers and scikit-image, and downloads four models from the Hugging Face hub.
Every error is on the held-out batches. Each time is CPU time, from taking turns with the export on one thread.
"""

import argparse
import importlib.util
import itertools
import logging
import multiprocessing
import random
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data import topics
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import onnx
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.quantization import matmul_nbits_quantizer
from onnxscript import optimizer
from PIL import Image

import workbench as wb

# The reviews are made of these parts, which a model wrote and labelled.
SUBJECTS = ["The film", "Her second novel", "This sequel", "The acting", "The script", "His debut", "The last hour"]
PRAISE = ["is a quiet triumph", "never wastes a minute", "earns every tear", "is funnier than it looks", "holds up"]
PRAISE += ["grows on you", "is hard to forget", "is not bad at all"]
BLAME = ["drags from the start", "has nothing to say", "is a tired copy", "tries too hard", "falls apart"]
BLAME += ["could have been good", "is easy to forget", "is not worth the wait"]
ASIDES = ["", ", to my surprise", ", whatever the critics say", ", even on a second look", ", for the most part"]
PHOTOS = ["astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "camera.png", "coins.png"]
SIDE = 112  # pixels that the image model is given
TOKENS = 24


class Case(NamedTuple):
    model: Any
    data: list[dict[str, Any]]
    options: dict[str, Any]


def accuracy(outputs: Any, labels: Any) -> Any:
    return (outputs.logits.argmax(-1) == labels).float().mean()


def agreement(outputs: Any, reference: Any) -> Any:
    return accuracy(outputs, reference.logits.argmax(-1))


def log_likelihood(outputs: Any, ids: Any) -> Any:
    return -torch.nn.functional.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def text() -> Case:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    reviews = random.Random(0).sample(list(itertools.product(SUBJECTS, PRAISE + BLAME, ASIDES)), 128)
    data = []
    for start in range(0, len(reviews), 8):
        batch = reviews[start : start + 8]
        sentences = [f"{subject} {opinion}{aside}." for subject, opinion, aside in batch]
        tokens = tokenize(sentences, padding=True, return_token_type_ids=False, return_tensors="pt")
        data.append({**tokens, "labels": torch.tensor([int(opinion in PRAISE) for _, opinion, _ in batch])})
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return Case(model, data, {"error_budget": 0.03, "metric": accuracy})


def crops() -> list[dict[str, Any]]:
    """Take random crops of the photographs that scikit-image ships."""
    package = importlib.util.find_spec("skimage")
    assert package and package.origin, "pip install scikit-image"
    photos = [Image.open(Path(package.origin).parent / "data" / name).convert("RGB") for name in PHOTOS]
    rng = random.Random(0)

    def crop() -> torch.Tensor:
        photo = rng.choice(photos)
        side = int(min(photo.size) * rng.uniform(0.5, 1))
        left, top = (rng.randint(0, size - side) for size in photo.size)
        pixels = np.array(photo.crop((left, top, left + side, top + side)).resize((SIDE, SIDE)), np.float32) / 255
        return torch.from_numpy((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float().permute(2, 0, 1)

    return [{"pixel_values": torch.stack([crop() for _ in range(4)])} for _ in range(16)]


def image() -> Case:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return Case(model, crops(), {"error_budget": 0.03, "metric": agreement})


def features() -> Case:
    """The search was not developed on this one."""
    return Case(transformers.AutoModel.from_pretrained("facebook/dinov2-small"), crops(), {"error_budget": 0.05})


def decoder() -> Case:
    """Take the opening of paragraphs of Python's language reference."""
    name = "distilbert/distilgpt2"
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    paragraphs = {" ".join(part.split()) for topic in topics.topics.values() for part in topic.split("\n\n")}
    prose = sorted(part for part in paragraphs if len(part) > 200 and part[0].isupper())
    ids = torch.tensor([tokenize(part).input_ids[:TOKENS] for part in random.Random(0).sample(prose, 32)])
    data = [{"input_ids": batch, "labels": batch} for batch in ids.split(2)]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    return Case(model, data, {"max_drop": 0.1, "metric": log_likelihood})


CASES = {"text": text, "image": image, "decoder": decoder, "features": features}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, batches: list[dict[str, Any]]) -> None:
        self.feeds = ({name: x.numpy() for name, x in batch.items()} for batch in batches)

    def get_next(self) -> Any:
        return next(self.feeds, None)


def one_liners(plain: Path, search: list[dict[str, Any]], path: Path) -> Iterator[str]:
    """Write each of onnxruntime's quantisations to `path` in turn, and give its name."""
    unsigned = quantization.QuantType.QUInt8
    weights = {"signed": {}, "unsigned": {"weight_type": unsigned}, "7 bits": {"reduce_range": True}}
    for name, options in weights.items():
        quantization.quantize_dynamic(plain, path, per_channel=True, **options)
        yield f"quantize_dynamic, {name}"
        quantization.quantize_static(
            plain, path, Calibration(search), per_channel=True, activation_type=unsigned, **options
        )
        yield f"quantize_static, {name}"
    for bits in (8, 4):
        quantiser = matmul_nbits_quantizer.MatMulNBitsQuantizer(onnx.load(plain), bits=bits, accuracy_level=4)
        quantiser.process()
        onnx.save(quantiser.model.model, path)
        yield f"MatMulNBitsQuantizer, {bits} bits"


def run(kind: str) -> None:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    case = CASES[kind]()
    with wb.open_session("cpu", "onnxruntime", threads=1) as session, tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        found = wb.search_precision(case.model, case.data, target="cpu", device="cpu", **case.options)
        seconds = time.process_time() - start
        peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"\n{kind}: the search took {seconds:.0f} s of CPU, and the process {peak_gb:.1f} GB\n{found}")
        print(found.table().to_string())
        print(f"The best uniform policy is {found.best_uniform.name}.", flush=True)

        deployment = found.deployment
        assert deployment
        plain, export, other = (Path(folder) / f"{name}.onnx" for name in ("float32", "export", "other"))
        onnx.save(optimizer.optimize(deployment.float32), plain)
        found.export_onnx(export)
        inputs = {name: x.numpy() for name, x in deployment.split.held_out[0].inputs[1].items()}
        ours = session.capture(export, inputs, verify=False)

        def report(name: str, path: Path) -> None:
            scores = deployment.score_port(path, session=session)
            text = f"{name:30} {path.stat().st_size / 1e6:6.1f} MB  error {scores.error.mean:.4f}"
            if scores.drop:
                text += f"  metric {scores.of('metric').mean:.4f}  drop {scores.drop.mean:.4f}"
            text += f"  {found.budget.verdict(scores)}"
            if path != export and found.budget.holds(scores):
                theirs = session.capture(path, inputs, verify=False)
                with mock.patch("time.perf_counter", time.process_time):  # so that a busy host's waits do not count
                    speed = wb.compare_traces(theirs, ours, reps=40, budget_s=10)
                text += f"  {speed.a.median_ms:.0f} ms against {speed.b.median_ms:.0f}; the export is {speed}"
                theirs.release()
            print(text, flush=True)

        report("export_onnx()", export)
        report("float32", plain)
        for name in one_liners(plain, [batch.inputs[1] for batch in deployment.split.search], other):
            try:
                report(name, other)
            except wb.WorkbenchError as error:
                print(f"{name:30} {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    for kind in parser.parse_args().models:
        process = multiprocessing.get_context("fork").Process(target=run, args=(kind,))  # for a peak of its own
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"{kind} failed")


if __name__ == "__main__":
    main()
