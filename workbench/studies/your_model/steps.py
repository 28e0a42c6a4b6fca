"""The notebook's other steps: the target's row, the speed against the reference, and the sweep's cells."""

from collections.abc import Sequence

from workbench import interleave
from workbench.interleave import Comparison
from workbench.record import Row
from workbench.rows import make_row
from workbench.studies.your_model.job import Job
from workbench.studies.your_model.sides import Side
from workbench.timing import Timing
from workbench.trace import Trace
from workbench.work import Work

COMPARISON_S = 5  # the most time that the interleaved comparison takes, beyond its least number of pairs


def target_row(job: Job, tested: Side, planned: Work) -> Row:
    """The predicted floor on the target, and whether the weights and the largest op's activations fit its memory."""
    assert job.target
    largest_op = max((cost.activation_bytes for cost in planned.costs), default=0)
    activations = max(largest_op, planned.input_bytes + planned.output_bytes)
    needed = (planned.parameter_bytes or planned.total_bytes) + activations
    for warning in planned.warnings:
        if warning.kind == "l1_overflow":
            job.run.warn(warning)
    fits = None
    if job.target.memory_gb:
        fits = needed <= job.target.memory_gb * 1e9
    return make_row(
        work=planned,
        ceilings=job.target.ceilings(),
        variant=f"{tested.name} on {job.target.name}",
        dtype=tested.dtype,
        memory_bytes=needed,
        fits=fits,
        peak_l1_bytes=planned.peak_l1_bytes,
    )


def compare_speed(
    reference_trace: Trace | None, trace: Trace | None, timings: Sequence[Timing | None], budget_s: float | None
) -> Comparison | None:
    """The two take turns, so that a host whose load changes favours neither. None where too few samples fit."""
    counts = [len(timing.samples_ms) if timing else 0 for timing in timings]
    if reference_trace is None or trace is None or not min(counts):
        return None
    pair_s = 2 * sum(timing.median_ms or 0 for timing in timings if timing) / 1e3
    if budget_s and interleave.MIN_PAIRS * pair_s > 2 * budget_s:
        return None
    seconds = min(budget_s or COMPARISON_S, COMPARISON_S)
    return interleave.compare_traces(reference_trace, trace, reps=min(counts), budget_s=seconds, settle=True)


def sweep_cells(job: Job, variant: str) -> list[Row]:
    p = job.run.params
    cells = []
    for point in p.points if p.sweep else ():
        label = " ".join(f"{name}={value}" for name, value in point.items())
        cells.append({"variant": variant, "point": label, **point})
    return cells


def with_throughput(job: Job, cell: Row, row: Row) -> Row:
    """`per_s` is the first swept value, such as the batch, over the time; `floor_per_s` is that over the floor."""
    size = cell[next(iter(job.run.params.sweep or {}))]
    if isinstance(size, str | bool | None):
        return row
    for rate, time in (("per_s", "median_ms"), ("floor_per_s", "floor_ms")):
        if row.get(time):
            row[rate] = 1e3 * size / row[time]
    return row


def keep_notes(job: Job, *sides: Side) -> None:
    """Move what the sides have noted to the run's warnings."""
    for side in sides:
        for note in side.notes:
            job.run.warn(note)
