"""The parts that need no model: one layer in each framework and format, the ceilings, graphs and the clock."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core import roofline, tolerances
from workbench.core.check import Check, check_close, worst
from workbench.core.errors import RunWarning, Skipped, WorkbenchError
from workbench.core.host.hardware import Device
from workbench.core.measured import ceilings as measured_ceilings
from workbench.core.ops import TensorSpec
from workbench.core.session import Session, open_session
from workbench.core.timing import time_replays

WIDTH = 256
STREAMS = 32  # that torch hands out in rotation
MANY_CALLS = 16
ABOVE_SHEET = 1.25  # a card's boost clock can beat its data sheet, though not by this much


def _normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


WEIGHT = _normal(0, WIDTH, WIDTH) / np.float32(WIDTH**0.5)


def _check_layer(session: Session, layer: Callable[[Any], Any], dtype: str) -> Check:
    """`layer` is x @ WEIGHT. It is captured on one input, timed, and replayed on another."""
    trace = session.capture(layer, _normal(1, 64, WIDTH))
    time_replays(trace, warmup=1, reps=5)
    x = _normal(2, 64, WIDTH)
    check = check_close(trace.replay(x), x @ WEIGHT, tolerances.of(dtype).product)
    print(f"{dtype}: {check}")
    trace.release()
    return check


def torch_formats(device: Device, runs: Path) -> Check:
    from workbench.backends.torch.ops import TorchOps
    from workbench.backends.torch.session import float32_precision

    checks = {}
    session: Any = open_session(device.spec, "torch")
    with session:
        for dtype in session.native_dtypes():
            activations = "bf16" if dtype == "fp8_e4m3" else dtype
            ops = TorchOps({"w": WEIGHT}, activations, session.torch_device, {"w": TensorSpec(WEIGHT.shape, dtype)})
            with float32_precision(dtype):
                checks[dtype] = _check_layer(session, lambda x, ops=ops: ops.linear(ops.upload(x), "w"), dtype)  # type: ignore[misc]
        time_replays(session.capture(lambda x: x + 1, WEIGHT), warmup=1, reps=3, cold=True)
    return worst(checks)


def jax_layer(device: Device, runs: Path) -> Check:
    with open_session(device.spec, "jax") as session:
        from jax import numpy as jnp

        weight = session.upload(WEIGHT)
        return _check_layer(session, lambda x: jnp.matmul(x, weight, precision="highest"), "float32")


def onnx_layer(device: Device, runs: Path) -> Check:
    session: Any = open_session(device.spec, "onnxruntime")
    with session:
        from workbench.backends.onnx.providers import matmul_model

        return _check_layer(session, session.load(matmul_model(WEIGHT)), "float32")


def ttnn_formats(device: Device, runs: Path) -> Check | None:
    checks = {}
    session: Any = open_session(device.spec, "ttnn")
    with session:
        import ttnn

        for dtype in ("bf16", "bfp8_b", "bfp4_b"):
            weight = session.tensor(WEIGHT, dtype)
            checks[dtype] = _check_layer(session, lambda x, weight=weight: ttnn.linear(x, weight), dtype)  # type: ignore[misc]
    return None if device.mode == "mock" else worst(checks)


def ceilings(device: Device, runs: Path) -> None:
    """A rate above the data sheet's means that the timer did not wait for the work."""
    if device.mode != "real":
        raise Skipped(f"a {device.mode} device has no times")
    with open_session(device.spec) as session:
        dtypes = ["bf16", "bfp8_b", "bfp4_b"] if device.kind == "tt" else [*session.native_dtypes(), "int8"]
        measured = measured_ceilings(session, dtypes)  # on Tenstorrent, `session.ceilings` is the data sheet
        _require_waiting(session)
        card = roofline.card_of(session.device.name, device.kind)
    print(measured)
    if missing := [dtype for dtype in dtypes if dtype not in measured.tflops]:
        raise WorkbenchError(f"no rate could be measured for {', '.join(missing)}")
    if card is None:
        return
    sheet = card.ceilings()
    limits = {"GB/s": sheet.gbs} | sheet.tflops
    for name, rate in ({"GB/s": measured.gbs} | measured.tflops).items():
        if rate > ABOVE_SHEET * limits.get(name, np.inf):
            raise WorkbenchError(f"{name}: {rate:.4g} was measured, and the data sheet gives {limits[name]:.4g}")


def _require_waiting(session: Session) -> None:
    """A timer that does not wait for the device would give a trace of many products the time of one."""
    side = 512 if session.device.kind == "cpu" else 4096
    x = session.upload(_normal(0, side, side))
    whole_ms = []
    for calls in (1, MANY_CALLS):
        trace = session.capture(lambda: x @ x, calls=calls, verify=False)
        whole_ms.append(calls * min(time_replays(trace, warmup=1, reps=10).samples_ms))
        trace.release()
    text = f"one product takes {whole_ms[0]:.3g} ms, and {MANY_CALLS} take {whole_ms[1]:.3g} ms"
    print(text)
    if whole_ms[1] < MANY_CALLS / 4 * whole_ms[0]:
        raise WorkbenchError(f"the timer does not wait for the work: {text}")


def graphs(device: Device, runs: Path) -> Check:
    """A graph must outlive others of its stream, and a function that waits for the GPU must run eagerly."""
    import torch

    x = _normal(1, 64, WIDTH)
    with open_session(device.spec, "torch") as session:
        weight = session.upload(WEIGHT)
        first = session.capture(lambda x: x @ weight, x)
        for _ in range(STREAMS + 1):
            session.capture(lambda x: x @ weight, x, verify=False).release()
        torch.cuda.empty_cache()

        def waits_unseen(x: Any) -> Any:
            torch.cuda.synchronize()
            return x @ weight

        traces = {
            "the oldest graph": first,
            "a function with .item()": session.capture(lambda x: x @ weight + 0 * x.sum().item(), x),
            "a function that synchronises": session.capture(waits_unseen, x),
        }
        torch.randn(1, device=device.spec)  # a failed capture can leave the generator unusable
        checks = {
            name: check_close(trace.replay(), x @ WEIGHT, tolerances.of("tf32").product)
            for name, trace in traces.items()
        }
    return worst(checks)


def clock(device: Device, runs: Path) -> None:
    """A kernel of some 100 µs, on the device clock and under CUPTI. benchmarks/gpu_timer.py is the fine measure."""
    import torch

    from workbench.profiles.torch import live

    def spin() -> None:
        torch.cuda._sleep(200_000)

    def spin_often() -> None:
        for _ in range(500):
            spin()

    with open_session(device.spec, "torch") as session:
        ours_ms = time_replays(session.capture(spin, verify=False)).device_median_ms
        spans = live.spans(spin_often, cuda=True)
    durations_us = [end - start for name, start, end in spans if live.MARKER in name]
    if not durations_us:
        raise Skipped("CUPTI saw no kernel: check that this user may profile the GPU")
    assert ours_ms is not None
    cupti_us = statistics.median(durations_us)
    text = f"the device clock gives {ours_ms * 1e3:.2f} µs, and CUPTI {cupti_us:.2f} µs"
    print(text)
    if abs(ours_ms * 1e3 / cupti_us - 1) > 0.1:
        raise WorkbenchError(text)


def require_formats(session: Session, *dtypes: str) -> None:
    for dtype in dtypes:
        if dtype not in session.native_dtypes():
            raise Skipped(f"{session.device.name} cannot multiply in {dtype}")


def require_no_fallback(warnings: list[str]) -> None:
    """A path that fell back to another has not been tested."""
    for warning in warnings:
        if RunWarning.kind_of(warning) == "fallback":
            raise WorkbenchError(warning)
