"""The ladder: the same denoise run three ways in one process, each of which takes one cost away."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from workbench.analysis.measure import measure
from workbench.core import display, wording
from workbench.core.check import check_close
from workbench.core.errors import Skipped
from workbench.core.record import Row
from workbench.core.session import Session
from workbench.core.work import Work
from workbench.runner.old_sweep import run_in_process
from workbench.runner.run import Run
from workbench.studies.denoise import steps
from workbench.studies.denoise.builtin import BuiltinPort
from workbench.studies.denoise.job import Job
from workbench.studies.denoise.params import Params

KERNELS = {"eager": "plain", "graph": "plain", "compiled": "compiled"}  # by rung


def cells(job: Job, work: Work) -> list[Row]:
    """None unless the `ladder` parameter asks for them."""
    if not job.params.ladder:
        return []
    return [{"policy": job.policy.name, "dtype": work.dtype, "numerics": "native", "rung": rung} for rung in KERNELS]


@contextlib.contextmanager
def captured(job: Job, session: Session, rung: str) -> Iterator[BuiltinPort]:
    """The built-in port with that rung's `traces`, which are released afterwards."""
    from workbench.backends.torch.session import TorchTrace

    if rung == "graph" and session.device.kind != "cuda":
        raise Skipped("needs CUDA")
    params = job.params.model_copy(update={"kernels": KERNELS[rung]})
    port = BuiltinPort(dataclasses.replace(job, params=params))
    usual = session.trace_class
    if rung == "eager":
        session.trace_class = TorchTrace
    try:
        port.stages(session)
        yield port
    finally:
        session.trace_class = usual
        for trace in port.traces.values():
            trace.release()


def _timed(rows: Sequence[Row]) -> dict[str, Row]:
    return {row["rung"]: row for row in rows if row.get("rung") and row.get("median_ms")}


def against_compiled(rows: Sequence[Row]) -> list[Row]:
    """The same rows, with `x_faster_than_compiled` on those that have a time."""
    compiled = _timed(rows).get("compiled")
    result = [dict(row) for row in rows]
    if compiled:
        for row in _timed(result).values():
            row["x_faster_than_compiled"] = compiled["median_ms"] / row["median_ms"]
    return result


def table(rows: Sequence[Row]) -> display.Table | None:
    names = "rung median_ms device_median_ms x_floor x_faster_than_compiled rel_l2 cosine status reason"
    return display.table(rows, *names.split()) if rows else None


def sentence(rows: Sequence[Row]) -> str:
    timed = _timed(rows)
    if not timed:
        return ""
    return "The ladder: " + ", ".join(f"{rung} {wording.ms(row['median_ms'])}" for rung, row in timed.items()) + "."


def run_ladder(run: Run[Params], job: Job, session: Session, work: Work, expected: np.ndarray) -> list[Row]:
    """Check and time each variant of the denoise, and add a row for each."""

    def measure_variant(config: Row) -> Row:
        with captured(job, session, config["rung"]) as port:
            check = check_close(port.actions()[-1], expected[-1], job.policy.tolerance)
            trace = steps.timed_trace(port.traces)
            measured = measure(trace, work=work, check=check, **steps.timing_options(job, port.traces))
            return measured.row | steps.labels(port, port.job)

    return run.add_rows(against_compiled(run_in_process(run, cells(job, work), measure_variant, label="ladder")))
