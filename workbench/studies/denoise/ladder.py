"""The same denoise run four ways in one process: eager, as a graph, compiled, and on the fused kernels."""

import dataclasses
from typing import Any

import numpy as np

from workbench import display, plots, progress
from workbench.errors import WrongReplay, one_line
from workbench.record import Row
from workbench.run import Run
from workbench.studies.denoise import precision
from workbench.studies.denoise.builtin import BuiltinPort
from workbench.studies.denoise.measure import Bench
from workbench.studies.denoise.params import Params

RUNGS = {"eager": "plain", "graph": "plain", "compiled": "compiled", "fused": "fused"}  # rung: its kernels
CUDA_ONLY = ("graph", "fused")


def climb(run: Run[Params], bench: Bench | None, expected: np.ndarray | None) -> list[Row]:
    """Add a row for each rung. One that fails costs its own row."""
    if bench is None or not run.params.ladder:
        return []
    rows = {}
    for rung in progress.track(RUNGS, "ladder"):
        row = {"policy": bench.job.policy.name, "dtype": bench.streamed.dtype, "numerics": "native", "rung": rung}
        if rung in CUDA_ONLY and bench.session.device.kind != "cuda":
            row |= {"status": "skipped", "reason": "needs CUDA"}
        else:
            try:
                row |= _measure(bench, rung, expected)
            except Exception as error:  # compilers raise their own kinds
                row |= {"status": "wrong" if isinstance(error, WrongReplay) else "error", "reason": one_line(error)}
        rows[rung] = run.add_row(**row)
    if rows["compiled"]["status"] == "ok":
        for row in timed(list(rows.values())):
            row["x_faster_than_compiled"] = rows["compiled"]["median_ms"] / row["median_ms"]
        run.save()
    return list(rows.values())


def _measure(bench: Bench, rung: str, expected: np.ndarray | None) -> Row:
    from workbench.devices.torch_session import TorchTrace

    session, usual = bench.session, bench.session.trace_class
    job = dataclasses.replace(bench.job, params=bench.job.params.model_copy(update={"kernels": RUNGS[rung]}))
    port = BuiltinPort(job)
    own = dataclasses.replace(bench, job=job, port=port)
    session.trace_class = TorchTrace if rung == "eager" else usual
    try:
        return own.row(own.time(port.stages(session))) | precision.device_error(own, expected)
    finally:
        session.trace_class = usual
        for trace in port.traces.values():
            trace.release()


def timed(rows: list[Row]) -> list[Row]:
    """A wrong rung's time is compared with nothing."""
    return [row for row in rows if row.get("rung") and row["status"] == "ok"]


def table(rows: list[Row]) -> display.Table | None:
    names = "rung median_ms device_median_ms x_floor x_faster_than_compiled rel_l2 cosine status reason"
    return display.table(rows, *names.split()) if rows else None


def plot(rows: list[Row]) -> plots.Plot | None:
    if not (rows := timed(rows)):
        return None
    fig, ax = plots.figure(height=1.5 + 0.36 * len(rows))
    values: dict[str, Any] = {row["rung"]: row["median_ms"] for row in rows} | {"predicted floor": rows[0]["floor_ms"]}
    intervals = [(row["ci_low_ms"], row["ci_high_ms"]) for row in rows]
    plots.bars(ax, values, "ms on the host clock", [plots.BLUE] * len(rows) + [plots.GREY], intervals)
    ax.set_title(f"The ladder, in {rows[0]['dtype']}")
    return fig


def sentence(rows: list[Row]) -> str:
    rungs = {row["rung"]: row for row in timed(rows)}
    if not rungs:
        return ""
    text = "The ladder: " + ", ".join(f"{rung} {display.number(row['median_ms'])} ms" for rung, row in rungs.items())
    if "fused" in rungs and "compiled" in rungs:
        fused, peer = rungs["fused"], rungs["compiled"]
        text += (
            f"; fused runs at {fused['x_faster_than_compiled']:.2f} times compiled's speed, with a cosine to float32 "
            f"of {fused['cosine']:.6f} against {peer['cosine']:.6f}"
        )
    return text + "."
