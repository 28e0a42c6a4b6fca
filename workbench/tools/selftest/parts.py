"""Which parts a device has, and how one is run in its worker."""

import dataclasses
import faulthandler
import functools
import importlib.util
import os
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from workbench.core import record
from workbench.core.check import Check
from workbench.core.errors import Skipped, WorkbenchError, one_line, status_of
from workbench.core.host import files
from workbench.core.host.hardware import KINDS, Device
from workbench.core.record import Row
from workbench.tools.selftest import timers

CUDA = ("cuda",)
TORCH = ("cuda", "cpu")


@dataclasses.dataclass(frozen=True)
class Part:
    name: str
    run: Callable[[Device, Path], Check | None]  # takes the folder for runs; None says that no value was compared
    kinds: tuple[str, ...] = KINDS
    needs: tuple[str, ...] = ("torch",)  # modules


def _run_notebook(device: Device, runs: Path, study: str, params: Mapping[str, object]) -> Check | None:
    """Run a study as a user does, with its own checks. A path that fell back to another has not been tested."""
    from workbench.runner.jupyter import engine

    before = set(runs.glob("*/*"))
    engine.run_notebook(
        files.shipped("notebooks") / f"{study}.ipynb", {**params, "device": device.spec, "out": str(runs)}
    )
    (folder,) = set(runs.glob("*/*")) - before
    run = record.load(folder)
    for kind, text in zip(run["warning_kinds"], run["warnings"], strict=True):
        if kind == "fallback" and study != "sonic_scaling":  # onnxruntime keeps some of its nodes on the CPU
            raise WorkbenchError(text)
    if device.mode == "mock":
        return None
    errors = [row["rel_l2"] for row in run["rows"] if row["status"] == "ok" and row.get("rel_l2") is not None]
    if not errors:
        raise WorkbenchError(f"none of its {len(run['rows'])} rows was compared with a reference")
    return Check(True, rel_l2=max(errors))


def _notebook(name: str, kinds: tuple[str, ...] = KINDS, needs: tuple[str, ...] = (), **params: object) -> Part:
    run = functools.partial(_run_notebook, study=name.partition("-")[0], params=params)
    return Part(f"notebook-{name}", run, kinds, ("torch", *needs))


PI05: dict[str, Any] = {"size": "tiny", "views": "2", "ablate": False}
# From the simplest to the whole, so that the first failure is nearest to the cause.
PARTS = [
    Part("ceilings", timers.ceilings),
    Part("clock", timers.clock, CUDA),
    _notebook("your_model", TORCH),
    _notebook("denoise", size="tiny"),
    _notebook("denoise-ladder", TORCH, size="tiny", version="n17", policy="fp8", ladder=True),
    _notebook("conv_slices", size="tiny", only="dl5,z0"),
    _notebook("ptv3_taps", size="tiny", det=True, rank=False),
    _notebook("sonic_scaling", TORCH, ("onnx", "onnxruntime"), size="tiny", batch="16,64", max_batch=256),
    _notebook("pi05_views-torch", TORCH, frontends="torch_bf16,torch_fp8,torch_fp4", **PI05),
    _notebook("pi05_views-compiled", CUDA, frontends="torch_bf16", kernels="compiled", **PI05),
    _notebook("pi05_views-jax", TORCH, ("jax",), frontends="jax_bf16,jax_fp8", **PI05),
]


def of(device: Device) -> dict[str, Part]:
    return {part.name: part for part in PARTS if device.kind in part.kinds}


def run_in_worker(part: Part, device: Device, folder: Path, cache: str) -> Row:
    """Return the part's row. All that it prints goes to its log, as does the traceback of an error or a crash."""
    # The self-test holds the lock for all that a part starts. Its own cache makes the probes run.
    os.environ |= {"WORKBENCH_LOCK": "external", "WORKBENCH_CACHE": cache}
    log = folder / "logs" / f"{part.name}.log"
    log.parent.mkdir(exist_ok=True)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()

    start = time.perf_counter()
    try:
        _require_modules(part.needs)
        row = _verdict(part.run(device, folder / "runs"), device)
    except Exception as error:  # each framework raises its own kinds
        traceback.print_exc()
        row = {"status": status_of(error), "reason": one_line(error)}
    return row | {"wall_s": round(time.perf_counter() - start, 1)}


def _require_modules(modules: tuple[str, ...]) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise Skipped(f"{module} is not installed")


def _verdict(check: Check | None, device: Device) -> Row:
    if check is None:
        return {"status": "ok", "values": "unchecked" if device.mode == "mock" else None}
    row: Row = {"checked": True, "rel_l2": check.rel_l2, "reason": check.reason or None}
    if check.passed:
        return row | {"status": "ok", "values": "match"}
    return row | {"status": "wrong", "values": "differ"}
