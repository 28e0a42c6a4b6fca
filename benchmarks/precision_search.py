"""Does the search find fewer bytes than the best uniform policy within the budget, on pretrained models?

    python benchmarks/precision_search.py [--models minilm dinov2] [--error-budget 0.02 0.05] [--target p150]

It needs transformers, and downloads the models from the Hugging Face hub. Each search is one dry run of your_model.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import matplotlib.cbook
import numpy as np
from PIL import Image

# The search uses the first two, and each later pair is held out.
SENTENCES = [
    "The robot picks up the red cube and puts it into the bowl on the left.",
    "Heavy rain closed three mountain roads before the weekend began.",
    "Open the top drawer, take out the spoon, and close the drawer again.",
    "She had never seen so many swallows gather over the harbour.",
    "Prices of wheat fell for the fourth month as the harvest came in.",
    "Stack the two plates and carry them to the sink.",
    "The compiler could not prove that the loop ends.",
    "A quiet street leads from the station down to the old bridge.",
    "Wipe the table with the blue cloth until it is dry.",
    "Nobody at the meeting remembered who had ordered the piano.",
    "The second half of the match was played in thick fog.",
    "Turn the valve clockwise until the needle stops moving.",
]
CROP = 256  # pixels of the photograph
SIDE = 98  # that the model is given


def minilm(seed: int = 0) -> tuple[Any, dict[str, Any]]:
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(SENTENCES[2 * seed : 2 * seed + 2], padding=True, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(name), dict(tokens)


def dinov2(seed: int = 0) -> tuple[Any, dict[str, Any]]:
    """Each seed is another crop of one photograph."""
    import torch
    import transformers

    photo = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    left, top = np.random.default_rng(seed).integers(np.array(photo.size) - CROP).tolist()
    crop = photo.crop((left, top, left + CROP, top + CROP)).resize((SIDE, SIDE))
    pixels = torch.from_numpy((np.array(crop, np.float32) / 255 - 0.45) / 0.225).permute(2, 0, 1)[None]
    return transformers.AutoModel.from_pretrained("facebook/dinov2-small"), {"pixel_values": pixels.contiguous()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=("minilm", "dinov2"), default=["minilm", "dinov2"])
    parser.add_argument("--error-budget", nargs="+", default=["0.02", "0.05"])
    parser.add_argument("--target", default="p150")
    parser.add_argument("--out", help="where the runs are kept; by default in a temporary folder")
    args = parser.parse_args()
    for name, budget in itertools.product(args.models, args.error_budget):
        out = Path(args.out or tempfile.mkdtemp()) / name
        flags = ["--error-budget", budget, "--target", args.target, "--dry-run", "--out", str(out)]
        start = time.monotonic()
        command = [sys.executable, "-m", "workbench", "run", "your_model", "--model", f"{__file__}:{name}", *flags]
        subprocess.run(command, check=True)
        found = json.loads(max(out.glob("*/*/record.json")).read_text())["summary"]["search"]
        print(f"{name} within {budget}: {found['policies_tried']} policies in {time.monotonic() - start:.0f} s")
        for policy, figures in {**found["uniform"], "searched": found}.items():
            print(f"  {policy:10} {figures['total_bytes'] / 1e6:6.1f} MB, error {figures['rel_l2']:.4f}", flush=True)


if __name__ == "__main__":
    main()
