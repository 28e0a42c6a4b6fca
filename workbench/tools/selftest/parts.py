"""Which parts a device has, and how one is run in its worker."""

import dataclasses
import faulthandler
import functools
import importlib.util
import os
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench.core.check import Check
from workbench.core.errors import Skipped, one_line, status_of
from workbench.core.host.hardware import KINDS, Device
from workbench.core.record import Row
from workbench.tools.selftest import basics, calls, models

CUDA = ("cuda",)
TORCH = ("cuda", "cpu")


@dataclasses.dataclass(frozen=True)
class Part:
    name: str
    run: Callable[[Device, Path], Check | None]  # takes the folder for runs; None says that no value was compared
    kinds: tuple[str, ...] = KINDS
    needs: tuple[str, ...] = ("torch",)  # modules


def _denoise(name: str, kinds: tuple[str, ...] = TORCH, **params: Any) -> Part:
    return Part(f"denoise-{name}", functools.partial(models.denoise_values, **params), kinds)


def _pi05(frontend: str, kernels: str = "plain", kinds: tuple[str, ...] = TORCH) -> Part:
    words = ["pi05", *frontend.split("_"), kernels]
    run = functools.partial(models.pi05_values, frontend=frontend, kernels=kernels)
    return Part("-".join(words).removesuffix("-plain"), run, kinds, ("torch", words[1]))


def _notebook(
    study: str, kinds: tuple[str, ...] = KINDS, needs: tuple[str, ...] = ("torch",), **params: object
) -> Part:
    run = functools.partial(models.notebook, study=study, params=params)
    return Part(f"notebook-{study}", run, kinds, needs)


# From the simplest to the whole, so that the first failure is nearest to the cause.
PARTS = [
    Part("torch", basics.torch_formats, TORCH),
    Part("jax", basics.jax_layer, TORCH, ("jax",)),
    Part("onnxruntime", basics.onnx_layer, TORCH, ("onnx", "onnxruntime")),
    Part("ttnn", basics.ttnn_formats, ("tt",), ("ttnn",)),
    Part("ceilings", basics.ceilings),
    Part("graphs", basics.graphs, CUDA),
    Part("clock", basics.clock, CUDA),
    Part("calls", calls.five_calls),
    _denoise("plain", KINDS, policy="mixed_dit"),
    _denoise("fp8", CUDA, policy="fp8"),
    _denoise("compiled", policy="bf16", kernels="compiled", version="n16"),
    _pi05("torch_bf16"),
    _pi05("torch_fp8"),
    _pi05("torch_fp4"),
    _pi05("jax_bf16"),
    _pi05("jax_fp8", kinds=CUDA),
    _pi05("torch_bf16", "compiled", CUDA),
    _notebook("denoise", size="tiny"),
    _notebook("conv_slices", size="tiny", only="dl5,z0"),
    _notebook("pi05_views", TORCH, size="tiny", views="2", frontends="torch_bf16", ablate=False),
    _notebook("sonic_scaling", TORCH, ("torch", "onnx", "onnxruntime"), size="tiny", batch="16,64", max_batch=256),
    _notebook("ptv3_taps", size="tiny", det=True, rank=False),
    _notebook("your_model", TORCH),
]


def of(device: Device) -> dict[str, Part]:
    return {part.name: part for part in PARTS if device.kind in part.kinds}


def run_in_worker(part: Part, device: Device, folder: Path, cache: str) -> Row:
    """The part's row. All that it prints goes to its log, as does the traceback of an error or a crash."""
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
