"""The sweep's rows, and the finding."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

from workbench.analysis.check_port import PortCheck
from workbench.analysis.measure import SUMMARY, Measurement
from workbench.analysis.predict import Prediction
from workbench.analysis.search_result import PrecisionSearch
from workbench.backends import frameworks
from workbench.core import wording
from workbench.core.record import FAILING, Row
from workbench.studies.your_model.job import Job


def sweep_cells(job: Job, variant: str) -> list[Row]:
    """List the fields that tell each point of the sweep from the others."""
    p = job.run.params
    cells = []
    for point in p.points if p.sweep else ():
        label = " ".join(f"{name}={value}" for name, value in point.items())
        cells.append({"variant": variant, "point": label, **point})
    return cells


def with_throughput(job: Job, cell: Row, row: Row) -> Row:
    """Add `per_s`, the first swept value (such as the batch) over the time, and `floor_per_s`, that over the floor."""
    size = cell[next(iter(job.run.params.sweep or {}))]
    if isinstance(size, str | bool | None):
        return row
    for rate, time in (("per_s", "median_ms"), ("floor_per_s", "floor_ms")):
        if row.get(time):
            row[rate] = 1e3 * size / row[time]
    return row


def deploy(job: Job, model: Any, found: PrecisionSearch) -> PrecisionSearch | None:
    """Write the ONNX file, and try it and the quantised module for real. A dry run only writes the file."""
    p = job.run.params
    assert p.export
    with warnings.catch_warnings(action="ignore"):  # the run records them
        made = [found.export_onnx(p.export)]
        if frameworks.has_module(model) and not p.dry_run:
            made.append(found.apply())
    if not p.dry_run:
        return found.verify(*made, session=job.session, warmup=p.warmup, reps=p.reps, budget_s=p.budget_s)
    for text in found.shortfalls:
        job.run.warn(text)
    return None


def conclude(
    job: Job,
    predicted: Prediction | None,
    found: PrecisionSearch | None,
    check: PortCheck | None = None,
    measured: Measurement | None = None,
    deployed: PrecisionSearch | None = None,
) -> str:
    """Return the finding, and complete the run's summary. A fault leads; or else the search, or else the time."""
    run = job.run
    if predicted and not (measured and measured.floor):
        floor = {name: predicted.row[name] for name in ("floor_ms", "binds", "floor_device")}
        run.summary["headline"] = (run.summary["headline"] if measured else predicted.row) | floor
    if predicted and not measured:
        run.summary |= {name: predicted.row.get(name) for name in SUMMARY}
    searched = dataclasses.replace(found, synthetic=job.has_random_weights()).sentence() if found else ""
    if deployed:
        searched += f" {deployed.sentence()}"
    if found and found.models and not measured:  # a dry run, in which only the search has timed anything
        return searched
    return finding(run.rows, searched, predicted.sentence() if predicted else "", check, measured)


def finding(
    rows: Sequence[Row], searched: str, predicted: str, check: PortCheck | None, measured: Measurement | None
) -> str:
    if check is None or measured is None:
        parts = [searched, predicted, _sweep(rows, "floor_ms"), "Nothing was timed."]
    elif check.verdict != "wrong" and (failure := _failed_point(rows, check)):
        parts = [failure, check.sentence(), measured.sentence(), predicted, searched]
        parts[1] = f"At {next(row['point'] for row in rows if row.get('point'))}: {parts[1]}"
    elif check.verdict in FAILING or not measured.row.get("median_ms"):
        parts = [check.sentence(), measured.sentence(), predicted, _sweep(rows, "median_ms")]
        parts.insert(len(parts) if check.verdict in FAILING else 0, searched)
    else:
        parts = [searched, measured.sentence(), check.sentence(), predicted, _sweep(rows, "median_ms")]
    lead, *others = filter(None, parts)  # the lead keeps its doubts, and the report's cells have all the rest
    room = max(wording.MOST_SENTENCES - len(wording.sentences(lead)), 1)
    return " ".join([lead, *(wording.sentences(part)[0] for part in others[:room])])


def _failed_point(rows: Sequence[Row], check: PortCheck) -> str:
    """Describe the first point of the sweep that is wrong, or else undecided, or else did not end."""
    failed = [row for row in rows if row.get("point") and row["status"] in FAILING]
    if not failed:
        return ""
    row = min(failed, key=lambda row: FAILING.index(row["status"]))
    state = f"is {row['status']}" if row["status"] in ("wrong", "undecided") else "fails"
    cause = f"the first bad tap is {row['first_bad_tap']}" if row.get("first_bad_tap") else row.get("reason")
    others = [other["point"] for other in failed if other is not row]
    also = f" It also fails at {wording.some(others)}." if others else ""
    return f"{check.about.model} {state} at {row['point']}: {cause}.{also}"


def _sweep(rows: Sequence[Row], column: str) -> str:
    points = [row for row in rows if row.get("point")]
    known = [row for row in points if row.get(column)]
    if len(known) < 2:
        return ""
    first = f"That is at {points[0]['point']}, and over the sweep"
    if column == "floor_ms":
        ends = [f"{wording.ms(row[column])} at {row['point']}" for row in (known[0], known[-1])]
        return f"{first} the floor goes from {ends[0]} to {ends[1]}."
    ends = [f"{wording.timed(row)} at {row['point']}" for row in (known[0], known[-1])]
    return f"{first} it goes from {ends[0]} to {ends[1]}."
