"""How true the device clock is.

Kernels of known length are timed by our timer, three others, and CUPTI.
The targets: within 2% or 0.3 µs of CUPTI at each length, and the smallest worst error of the four.
"""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
import triton.testing
from torch.utils import benchmark

import workbench as wb
from workbench.core.host import hardware
from workbench.profiles.torch import live

LENGTHS_US = (5, 20, 100, 1000)
OURS = "workbench"
PEERS: dict[str, Callable[[Any], float]] = {  # each gives ms
    "do_bench": lambda fn: triton.testing.do_bench(fn, return_mode="median"),
    "do_bench_cudagraph": lambda fn: triton.testing.do_bench_cudagraph(fn, return_mode="median"),
    "torch.utils.benchmark": lambda fn: benchmark.Timer("fn()", globals={"fn": fn}).blocked_autorange().median * 1e3,
}


class Params(wb.Params):
    row_key = ("timer", "nominal_us")


def cupti_us(kernels: dict[int, Callable[[], None]], reps: int = 50) -> dict[int, float]:
    truth = {}
    for us, fn in kernels.items():
        spans = live.spans(lambda fn=fn: [fn() for _ in range(reps)], cuda=True)
        if not (durations := [end - start for name, start, end in spans if "spin" in name]):
            raise wb.WorkbenchError("CUPTI saw no kernel: check that this user may profile the GPU")
        truth[us] = statistics.median(durations)
    return truth


def judge(rows: list[dict[str, Any]], truth: dict[int, float]) -> tuple[str, dict[str, Any]]:
    for row in rows:
        true = truth[row["nominal_us"]]
        error = row["us"] - true
        row |= {"cupti_us": true, "error_us": error, "error": error / true}
        row["within_target"] = abs(error) <= max(0.02 * true, 0.3)
    worst = {timer: max(abs(row["error"]) for row in rows if row["timer"] == timer) for timer in (OURS, *PEERS)}
    within = sum(row["within_target"] for row in rows if row["timer"] == OURS)
    errors = ", ".join(f"{timer} {worst[timer]:.1%}" for timer in sorted(worst, key=worst.__getitem__))
    finding = f"The device clock is within 2% or 0.3 µs of CUPTI at {within} of {len(truth)} lengths. Worst errors: "
    met = {"within_target": within == len(truth), "best_of_four": worst[OURS] == min(worst.values())}
    return f"{finding}{errors}.", met | {"worst_error": worst}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out")
    args = parser.parse_args()
    if not hardware.present("cuda"):
        raise wb.WorkbenchError("this benchmark needs an NVIDIA GPU, and none is visible")
    run = wb.start_run("gpu_timer", Params, vars(args))
    run.claim(("cuda",))
    session = run.open_session("torch")
    mhz = session.device.facts.get("max_sm_mhz", 1980)  # it only sets the lengths: CUPTI says what they were
    kernels = {us: functools.partial(torch.cuda._sleep, us * mhz) for us in LENGTHS_US}
    torch.cuda._sleep(500_000 * mhz)  # the clock rises from idle
    for us, fn in kernels.items():
        trace = session.capture(fn, verify=False)
        times = wb.time_replays(trace, reps=200)
        samples = {"device_samples_ms": times.device_samples_ms, "host_us": times.median_ms * 1e3}
        run.add_row(timer=OURS, nominal_us=us, us=times.device_median_ms * 1e3, clock="device", **samples)
        for timer, measure in PEERS.items():
            run.add_row(timer=timer, nominal_us=us, us=measure(fn) * 1e3)
    finding, summary = judge(run.rows, cupti_us(kernels))  # last, as CUPTI slows every later launch
    print(run.table("timer", "nominal_us", "us", "cupti_us", "error_us", "within_target").to_string(index=False))
    print(run.finish(finding, bracket_overhead_us=session.bracket_overhead_ms * 1e3, **summary))


if __name__ == "__main__":
    try:
        main()
    except wb.WorkbenchError as error:
        sys.exit(f"error: {error}")
