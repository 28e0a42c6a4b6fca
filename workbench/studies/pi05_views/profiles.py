"""Where a cell's time goes."""

import re
from typing import Any

from workbench import roofline
from workbench.counting import OpCost
from workbench.models.pi05 import costs
from workbench.record import Row
from workbench.run import Run
from workbench.studies import breakdown
from workbench.studies.pi05_views import floors
from workbench.studies.pi05_views.job import Job
from workbench.studies.pi05_views.params import Params


def op_class(cost: OpCost) -> str:
    if found := re.fullmatch(r"(\w+)\.\d+\.(\w+)", cost.name):
        return f"{found[1]} {'qkv, out' if found[2] in ('qkv', 'out') else 'MLP'}"
    return "other matrices"


def _costs(job: Job, views: int, precision: str) -> list[OpCost]:
    return [cost for stage in costs.count(job.layout(views), precision).values() for cost in stage]


def _subject(name: str, views: int) -> str:
    return f"{name} with {views} view{'s' * (views > 1)}"


def of_cell(job: Job, cell: Row, trace: Any, roof: roofline.Ceilings | None) -> Row:
    """In the cell's worker, after its timing. The fields are lists, with an entry for each op class."""
    if not (trace and roof and job.params.profile):
        return {}
    counted = _costs(job, cell["num_views"], cell["frontend"].split("_")[1])
    view = breakdown.of_trace(trace, "", counted, op_class, floors.widened(roof))
    if isinstance(view, str):
        return {"no_profile": view}
    return {f"profile_{field}": [row[field] for row in view.classes] for field in view.classes[0]}


def chosen(run: Run[Params], job: Job) -> breakdown.Breakdown | str:
    """The ops CSV's if there is one, or else that of the fastest profiled cell with the most views."""
    p = run.params
    if p.ops_csv:
        counted, subject = _costs(job, p.views[-1], "bf16"), _subject("bf16", p.views[-1])
        view = breakdown.of_ops_csv(p.ops_csv, subject, counted, op_class, roofline.card(p.target))
    elif rows := [row for row in run.rows if row.get("profile_ms")]:
        row = min(rows, key=lambda row: (-row["num_views"], row["p50_ms"]))
        columns = {name.removeprefix("profile_"): values for name, values in row.items() if name.startswith("profile_")}
        classes = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        view = breakdown.Breakdown(_subject(row["frontend"], row["num_views"]), "torch's profiler", classes)
    else:
        reasons = (row["no_profile"] for row in run.rows if "no_profile" in row)
        return next(reasons, "only a timed torch cell has one, with profile=true; ops_csv reads a Tenstorrent card's")
    run.summary["breakdown"] = view
    run.save()
    return view
