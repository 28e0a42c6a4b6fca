"""One cell, in its worker: build, calibrate, check, time. And the sweeps over cells."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench import arrays, ports, progress, roofline
from workbench.accuracy import check_close
from workbench.errors import WorkbenchError
from workbench.models.pi05.costs import STAGES
from workbench.models.pi05.inputs import spaced
from workbench.record import Row
from workbench.run import Run
from workbench.session import Session
from workbench.studies.pi05_views import floors, profiles
from workbench.studies.pi05_views.baselines import Baseline, Case, in_worker
from workbench.studies.pi05_views.builtin import Builtin
from workbench.studies.pi05_views.flash_rt import FlashRT
from workbench.studies.pi05_views.job import Job
from workbench.studies.pi05_views.params import FLASH_RT, Params
from workbench.studies.pi05_views.port import Port, Request
from workbench.sweep import run_sweep
from workbench.timing import time_replays
from workbench.trace import Trace
from workbench.worker import WorkerFailed

SWITCHES = {"awq": "AWQ", "split_gate_up": "split gate/up", "tensor_scale": "per-tensor scale"}
UNTIMED = dict.fromkeys(("p50_ms", "p95_ms", "replay_p50_ms", "control_hz"))


def sweep(run: Run[Params], job: Job, baseline: Baseline | None) -> list[Row]:
    """A row for each cell. A dry run's rows are predictions."""
    if baseline is None:
        return [run.add_row(**cell, size=job.size, **UNTIMED, **_floor(job, cell, job.target)) for cell in job.cells()]
    measure = functools.partial(cell_row, job, baseline)
    return run_sweep(run, job.cells(), lambda: measure, timeout_s=job.timeout_s, fresh=True, label="cells")


def factory(job: Job) -> Callable[[Request], Port]:
    if job.params.port == FLASH_RT:
        if job.params.tokenizer:
            os.environ["FLASH_RT_PALIGEMMA_TOKENIZER"] = str(job.params.tokenizer)
        return functools.partial(FlashRT, seeds=job.seeds)
    return ports.load(job.params.port) if job.params.port else Builtin


def cell_row(job: Job, baseline: Baseline, cell: Row) -> Row:
    assert job.device
    request, cases = job.request(cell["frontend"], cell["num_views"]), baseline.cases[cell["num_views"]]
    try:
        port = factory(job)(request)
    except NotImplementedError as refusal:
        return {"status": "skipped", "reason": str(refusal) or "the port does not cover this cell"}
    observations = job.observations[request.num_views]
    calibration = _calibrate(job, port, request, observations)
    start = time.perf_counter()
    paths = [_infer(job, port, cases[0].images, cases[0].noise)]
    first_call_ms = (time.perf_counter() - start) * 1e3
    paths += [_infer(job, port, case.images, case.noise) for case in cases[1:]]

    numerics = getattr(port, "numerics", "native")
    if numerics not in ("native", "emulated"):
        raise WorkbenchError(f"the port's numerics is {numerics!r}, and must be native or emulated")
    row: Row = {"numerics": numerics, "size": job.size, "observations": str(job.params.observations or "synthetic")}
    row |= calibration | UNTIMED | accuracy(paths, cases)
    if request.precision == "fp4":
        row |= {name: getattr(request, name) for name in SWITCHES}
    timed = numerics == "native" and job.device.mode == "real"
    row |= _floor(job, cell, _own_roof(job, baseline, request) if timed else job.target)
    facts = dict(getattr(port, "facts", {}))
    warnings = list(facts.pop("warnings", ()))
    if job.device.mode == "mock":  # it computes only zeros
        row |= dict.fromkeys(accuracy(paths, cases))
    elif reason := _fault(job, port, cases[0], paths, row):
        row |= {"status": "wrong", "reason": reason}
    elif timed:
        row |= _times(job, port, cases[0], row.get("floor_ms")) | {"first_call_ms": first_call_ms}
        row |= profiles.of_cell(job, cell, getattr(port, "trace", None), _own_roof(job, baseline, request))
    return row | {"warnings": warnings + row.get("warnings", [])} | {k: v for k, v in facts.items() if k not in row}


def _calibrate(job: Job, port: Port, request: Request, observations: Sequence[np.ndarray] | np.ndarray) -> Row:
    if request.precision == "bf16":
        return {"calibration_samples": 0, "calibrate_ms": 0.0}
    start = time.perf_counter()
    port.calibrate(list(observations), job.params.percentile)
    ms = (time.perf_counter() - start) * 1e3
    real = job.device and job.device.mode == "real"
    return {"calibration_samples": len(observations), "calibrate_ms": ms if real else None}


def _infer(job: Job, port: Port, images: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """[steps or 1, horizon, action_dim]. The port gets copies, since it may integrate in place."""
    actions = np.array(arrays.to_numpy(port.infer(images.copy(), noise.copy())), np.float32)
    if actions.shape not in (noise.shape, (1, *noise.shape), (job.config.steps, *noise.shape)):
        raise WorkbenchError(f"the port's infer gave the shape {list(actions.shape)}, not {list(noise.shape)}")
    return actions.reshape(-1, *noise.shape)


def accuracy(paths: Sequence[np.ndarray], cases: Sequence[Case]) -> Row:
    """The original's two figures are of the first case. Errors are RMS over all of them."""
    checks = [check_close(path[-1], case.path[-1]) for path, case in zip(paths, cases, strict=True)]
    steps = min(len(paths[0]), len(cases[0].path))
    squares = np.square([path[-steps:] - case.path[-steps:] for path, case in zip(paths, cases, strict=True)])
    return {
        "reference": cases[0].source,
        "cos_vs_fp32_ref": checks[0].cosine,
        "maxdiff_vs_ref": checks[0].max_abs,
        "worst_cos": min(check.cosine or 0.0 for check in checks),
        "cosines": [check.cosine for check in checks],
        "error_by_dim": np.sqrt(squares[:, -1].mean((0, 1))),
        "error_by_step": np.sqrt(squares.mean((0, 2, 3))) if steps > 1 else None,
    }


def _fault(job: Job, port: Port, case: Case, paths: Sequence[np.ndarray], row: Row) -> str | None:
    """Why the cell's answer is wrong. A wrong cell is not timed."""
    if not np.isfinite(paths).all():
        return "the actions have values that are NaN or infinite"
    if row["worst_cos"] < job.params.min_cosine:
        return f"a cosine of {row['worst_cos']:.4f} to float32 is under min_cosine={job.params.min_cosine:g}"
    changed = case.images.copy()
    changed[-1] = 255 - changed[-1]
    if np.array_equal(_infer(job, port, changed, case.noise), paths[0]):
        return f"the actions do not change with the image of camera {len(changed)}"
    return None


def _own_roof(job: Job, baseline: Baseline, request: Request) -> roofline.Ceilings | None:
    """The ceilings of the device that a time was taken on. No probe measures NVFP4, so that needs a data sheet."""
    assert job.device
    needed = {"fp8": "fp8_e4m3", "fp4": "nvfp4"}.get(request.precision)
    card = roofline.card_of(job.device.name)
    roofs = filter(None, (baseline.ceilings, card.ceilings() if card else None))
    return next((roof for roof in roofs if needed is None or needed in roof.tflops), None)


def _floor(job: Job, cell: Row, roof: roofline.Ceilings | None) -> Row:
    return floors.predict(job.layout(cell["num_views"]), cell["frontend"].split("_")[1], roof)


def _times(job: Job, port: Port, case: Case, floor_ms: float | None) -> Row:
    """Whole inferences, from host images to host actions; then the replay alone, and each stage alone."""
    assert job.device
    p = job.params

    def timed(trace: Trace, share: float, **options: Any) -> Any:
        return time_replays(trace, p.warmup, p.reps, budget_s=p.budget_s and p.budget_s * share, **options)

    with Session(job.device) as host:
        call = Trace(host, lambda: arrays.to_numpy(port.infer(case.images, case.noise)), ())
        whole = timed(call, 0.6, floor_ms=floor_ms)
    row = whole.row() | {"p50_ms": whole.median_ms, "x_floor": floor_ms and whole.median_ms / floor_ms}
    row |= {"control_hz": 1e3 / whole.p95_ms, "actions_hz": job.config.horizon * 1e3 / whole.p95_ms}
    if trace := getattr(port, "trace", None):
        replay = timed(trace, 0.2)
        row |= {"replay_p50_ms": replay.median_ms, "replay_p95_ms": replay.p95_ms}
        row |= {"replay_samples_ms": replay.samples_ms, "device_median_ms": replay.device_median_ms}
        row |= {"compile_ms": replay.compile_ms, "capture_ms": replay.capture_ms}
    for stage, trace in getattr(port, "stages", dict)().items():
        if stage not in STAGES:
            raise WorkbenchError(f"the port has a stage {stage!r}: choose from {', '.join(STAGES)}")
        alone = timed(trace, 0.2 / len(STAGES))
        row |= {f"{stage}_ms": alone.median_ms, f"{stage}_samples_ms": alone.samples_ms}
    return row


def ablate(run: Run[Params], job: Job, baseline: Baseline | None) -> list[Row]:
    """Accuracy with fewer calibration samples, and with each switch flipped, for the narrowest cell with most views.

    These are variations on one row, and are kept in the summary, apart from the rows.
    """
    p = job.params
    rows = [row for row in run.rows if row.get("calibration_samples") and row.get("cos_vs_fp32_ref") is not None]
    if not (baseline and rows and (not job.slow and not p.port if p.ablate is None else p.ablate)):
        return []
    base = max(rows, key=lambda row: ("awq" in row, row["num_views"], row["frontend"].startswith("torch")))
    request, count = job.request(base["frontend"], base["num_views"]), base["calibration_samples"]
    cases, observations = baseline.cases[request.num_views], job.observations[request.num_views]

    def variant(changes: Row) -> Row:
        changed = dataclasses.replace(request, **{name: changes[name] for name in SWITCHES if name in changes})
        port = factory(job)(changed)
        chosen = spaced(list(observations), changes.get("calibration_samples") or count)
        result = _calibrate(job, port, changed, chosen)
        return result | accuracy([_infer(job, port, case.images, case.noise) for case in cases], cases)

    fewer = [n for n in (1, 2, 4, 8, 16, 64, 256) if n < count]
    variants = {f"{n} of {count} samples": {"calibration_samples": n} for n in fewer}
    variants |= {
        f"{label} {'off' if base[name] else 'on'}": {name: not base[name]}
        for name, label in SWITCHES.items()
        if name in base
    }
    kept = ("frontend", "num_views", "calibration_samples", "calibrate_ms", "cos_vs_fp32_ref", "cosines", *SWITCHES)
    results = [{"variant": "as run"} | {name: base[name] for name in kept if name in base}]
    for label in progress.track(variants, "variants"):
        try:
            result = in_worker(functools.partial(variant, variants[label]), job.timeout_s)
        except WorkerFailed as failure:
            run.warn(f"the variant with {label} gave no result: {failure}")
            if failure.status == "timeout":  # the device may be hung
                break
            continue
        results.append(results[0] | {"variant": label} | variants[label] | {k: result[k] for k in kept if k in result})
    run.summary["ablations"] = results
    run.save()
    return results
