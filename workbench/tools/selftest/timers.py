"""Can this device's times be trusted?"""

import statistics
from pathlib import Path

import numpy as np

from workbench.core import roofline
from workbench.core.errors import Skipped, WorkbenchError
from workbench.core.host.hardware import Device
from workbench.core.measured import ceilings as measured_ceilings
from workbench.core.session import Session, open_session
from workbench.core.timing import time_replays

MANY_CALLS = 16
ABOVE_SHEET = 1.25  # a card's boost clock can beat its data sheet, though not by this much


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
    """A timer that does not wait for the device would give a trace of many matmuls the time of one."""
    side = 512 if session.device.kind == "cpu" else 4096
    x = session.upload(np.random.default_rng(0).standard_normal((side, side), np.float32))
    whole_ms = []
    for calls in (1, MANY_CALLS):
        trace = session.capture(lambda: x @ x, calls=calls, verify=False)
        whole_ms.append(calls * min(time_replays(trace, warmup=1, reps=10).samples_ms))
        trace.release()
    text = f"one matmul takes {whole_ms[0]:.3g} ms, and {MANY_CALLS} take {whole_ms[1]:.3g} ms"
    print(text)
    if whole_ms[1] < MANY_CALLS / 4 * whole_ms[0]:
        raise WorkbenchError(f"the timer does not wait for the work: {text}")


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
