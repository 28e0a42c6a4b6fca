import numpy as np

from workbench import display, plots, timing
from workbench.record import Row
from workbench.roofline import Ceilings
from workbench.rows import make_row
from workbench.run import Run
from workbench.session import Session
from workbench.studies.your_model import findings, steps
from workbench.studies.your_model import plots as own
from workbench.studies.your_model.subject import Params, Subject

count_of = steps.count
work_plot = own.work_split


def time(
    run: Run[Params], session: Session, subject: Subject, ceilings: Ceilings
) -> tuple[Row, timing.Timing, list[np.ndarray]]:
    p = run.params
    trace = steps.capture(session, subject)
    outputs = steps.outputs(trace, subject)
    times = timing.time_replays(trace, p.warmup, p.reps, budget_s=p.budget_s, percentile=90)
    trace.release()
    row = make_row(times, steps.count(subject), ceilings=ceilings, variant=subject.name, dtype=subject.dtype)
    del row["status"], row["checked"]  # the notebook adds the verdict, as more keywords
    return row, times, outputs


def judge(outputs: list[np.ndarray], expected: list[np.ndarray], tolerance: float) -> Row:
    check = steps.check_outputs(outputs, expected, tolerance)
    if check is None:
        return {"checked": False}
    verdict = {} if check.passed else {"status": "wrong", "reason": check.reason}
    return {"checked": True, **check.row(), **verdict}


def time_plot(rows: list[Row]) -> plots.Plot | None:
    return plots.time_against_floor(display.table(rows), by=["variant"])


def error_plot(taps: list[Row]) -> plots.Plot | None:
    return plots.error_by_depth(display.table(taps))


def worst_taps(taps: list[Row]) -> display.Table:
    return own.worst_taps(display.table(taps))


def conclude(run: Run[Params], row: Row, taps: list[Row]) -> tuple[str, Row]:
    return findings.finding(run.record, row, taps), findings.summary(row, taps)
