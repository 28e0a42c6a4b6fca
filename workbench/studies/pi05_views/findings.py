"""The tables and the sentences that follow from the rows."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from workbench.core import display, wording
from workbench.core.display import Rows
from workbench.core.record import Row
from workbench.models.pi05.config import SIZES, shapes
from workbench.runner.run import Run
from workbench.studies import profiles, published
from workbench.studies.pi05_views.job import Job
from workbench.studies.pi05_views.params import Params


def published_series() -> dict[str, pd.DataFrame]:
    """Whole inferences with FlashRT: the original's own table on Thor, and the RTX 5090."""
    frame = published.latencies("pi05")
    wanted = frame.backend.str.endswith("(study table)") | (
        (frame.device == "RTX 5090") & (frame.scope == "end_to_end")
    )
    return {
        f"{device.removeprefix('Jetson AGX ')}, {backend.removesuffix(' (study table)').removesuffix(' encoder')}": rows
        for (device, backend), rows in frame[wanted].groupby(["device", "backend"], sort=False)
    }


def by_frontend(rows: Rows, field: str, key: str = "frontend") -> dict[str, list[Row]]:
    """The rows that have `field`, in order of views."""
    groups: dict[str, list[Row]] = {}
    for row in display.records(rows):
        if row.get(field) is not None:
            groups.setdefault(row[key], []).append(row)
    return {name: sorted(group, key=lambda row: row["num_views"]) for name, group in groups.items()}


def model_name(job: Job) -> str:
    if job.size == "full":
        return "Pi0.5 at true size"
    ours, full = (
        sum(math.prod(shape) for key, shape in shapes(config).items() if "embed_tokens" not in key)
        for config in (job.config, SIZES["full"])
    )
    kind = "a Pi0.5" if job.size == "checkpoint" else f"a {job.size} Pi0.5"
    return f"{kind} of {display.number(round(ours / 1e6, 2))} M weights, against the true {full / 1e6:,.0f} M"


def overview(run: Run[Params], job: Job) -> display.Table:
    p, count = job.params, len(job.observations[job.params.views[0]])
    facts = {
        "model": model_name(job),
        "implementation": run.record["implementation"],
        "weights": run.record["weights"],
        "observations": f"{count} from {p.observations}" if p.observations else f"{count}, synthetic",
        "prompt": f"{len(job.tokens)} tokens" + (f": {job.prompt}" if job.prompt else ""),
        "actions": f"{job.config.horizon} x {job.config.action_dim}, in {job.config.steps} flow steps",
        "device": f"{job.device.name} ({job.device.mode})" if job.device else "none: a dry run",
    }
    return display.table({"what": name, "is": value} for name, value in facts.items())


def speed(rows: Sequence[Row]) -> display.Table:
    columns = ["p50_ms", "p95_ms", "x_floor", "floor_ms", "unfused_ms", "floor_device", "replay_p50_ms", "calibrate_ms"]
    timed_first = sorted(rows, key=lambda row: row.get("p50_ms") is None)
    return display.table(timed_first, "frontend", "num_views", "numerics", *columns)


def accuracy(rows: Sequence[Row]) -> display.Table | None:
    checked = [row for row in rows if row.get("cos_vs_fp32_ref") is not None]
    columns = ("frontend", "num_views", "calibration_samples", "cos_vs_fp32_ref", "maxdiff_vs_ref", "worst_cos")
    return display.table(checked, *columns) if checked else None


def work(true_size: Sequence[Row]) -> display.Table:
    return display.table(
        {name: row[name] for name in ("precision", "num_views", "prefix_tokens")}
        | {"GB of weights read": row["total_bytes"] / 1e9, "TFLOP": row["flops"] / 1e12}
        | {f"predicted floor on {row['floor_device']}, ms": row["floor_ms"], "unfused estimate, ms": row["unfused_ms"]}
        | {"prefix waits for": row["prefix_binds"], "expert waits for": row["expert_binds"]}
        for row in true_size
    )


def _step(before: Row, after: Row, field: str) -> Row:
    """What each camera adds between two rows. A measured one has the interval that the two medians' leave it."""
    cameras = after["num_views"] - before["num_views"]
    cost = {"views": f"{before['num_views']} to {after['num_views']}", "ms": (after[field] - before[field]) / cameras}
    if field == "p50_ms":
        cost["low"] = (after["ci_low_ms"] - before["ci_high_ms"]) / cameras
        cost["high"] = (after["ci_high_ms"] - before["ci_low_ms"]) / cameras
    return cost


def camera_costs(rows: Rows, true_size: Rows = ()) -> list[Row]:
    """Milliseconds for one more camera, between each view count and the next, from every kind of source."""
    series = [("measured", name, "p50_ms", group) for name, group in by_frontend(rows, "p50_ms").items()]
    for name, group in by_frontend(true_size, "floor_ms", "precision").items():
        series.append(("predicted", f"{name} floor, {group[0]['floor_device']}", "floor_ms", group))
        series.append(("predicted", f"{name} unfused estimate", "unfused_ms", group))
    for name, frame in published_series().items():
        points = [{"num_views": int(views), "ms": ms} for views, ms in zip(frame.views, frame.ms, strict=True)]
        series.append(("published", name, "ms", points))
    costs = []
    for kind, name, field, points in series:
        costs += [{"kind": kind, "name": name} | _step(*pair, field) for pair in itertools.pairwise(points)]
    return costs


def summary(job: Job, rows: Sequence[Row]) -> dict[str, Any]:
    timed = by_frontend(rows, "p50_ms")
    cameras = {name: _step(group[0], group[-1], "p50_ms") for name, group in timed.items() if len(group) > 1}
    return {
        "size": job.size,
        "observations": str(job.params.observations or "synthetic"),
        "ms_per_camera": {name: cost["ms"] for name, cost in cameras.items()},
        "ms_per_camera_interval": {name: (cost["low"], cost["high"]) for name, cost in cameras.items()},
        "worst_cos": {name: min(r["worst_cos"] for r in g) for name, g in by_frontend(rows, "worst_cos").items()},
    }


def headline_row(rows: Sequence[Row]) -> Row | None:
    """The cell with the most views, of the frontend that was timed at the most view counts, and then fastest."""
    group = _headline_group(rows)
    return group[-1] if group else None


def _headline_group(rows: Sequence[Row]) -> list[Row]:
    groups = by_frontend(rows, "p50_ms").values()
    return min(groups, key=lambda group: (-len(group), group[-1]["p50_ms"]), default=[])


def _views(rows: Sequence[Row]) -> str:
    counts = [row["num_views"] for row in rows]
    return "1 view" if counts == [1] else f"{' / '.join(map(str, counts))} views"


def _figures(rows: Sequence[Row], field: str) -> str:
    return " / ".join(wording.figure(row[field]) for row in rows)


def _camera(group: Sequence[Row]) -> str:
    if len(group) < 2:
        return ""
    cost = _step(group[0], group[-1], "p50_ms")
    interval = f"{wording.figure(cost['low'])} to {wording.ms(cost['high'])}"
    if min(len(row["samples_ms"]) for row in (group[0], group[-1])) < 2:
        return "One sample a cell does not tell what a camera costs."
    if cost["low"] <= 0 <= cost["high"]:
        return f"The cost of a camera is within the noise ({interval})."
    if cost["high"] < 0:
        return "More cameras took less time, so something else was slowing the device: measure again."
    return f"A camera adds {wording.ms(cost['ms'])} ({interval})."


def _four_bit_cost(rows: Sequence[Row], weights: str) -> str:
    """NVFP4's error over FP8's, case by case, in the same framework and with the same views."""
    cosines = {(r["frontend"], r["num_views"]): r["cosines"] for r in rows if r.get("worst_cos")}
    ratios = []
    for (name, views), narrow in cosines.items():
        if name.endswith("fp4"):
            wide = cosines.get((name.replace("fp4", "fp8"), views), ())
            ratios += [(1 - fp4) / (1 - fp8) for fp4, fp8 in zip(narrow, wide, strict=False) if fp8 < 1]
    if not ratios:
        return ""
    low, median, high = np.percentile(ratios, (0, 50, 100))
    if len(ratios) == 1:
        return "One case does not tell NVFP4's error from FP8's: raise accuracy_samples."
    how = ", emulated" if any(row.get("numerics") == "emulated" for row in rows) else ""
    spread = f"{low:.2g} to {high:.2g} over {len(ratios)} cases{how}, on {weights}"
    if low <= 1 <= high:
        return f"These cases do not tell NVFP4's error from FP8's: as 1 - cosine, their ratio is {spread}."
    return f"NVFP4's error, as 1 - cosine, is {median:.2g} times FP8's ({spread})."


def _plan(job: Job, rows: Sequence[Row]) -> str:
    groups = {name.split("_")[1]: group for name, group in by_frontend(rows, "floor_ms").items()}
    first = next(iter(groups.values()))
    listed = "; ".join(f"{_figures(group, 'floor_ms')} ms in {name}" for name, group in groups.items())
    unfused = "; ".join(f"{_figures(group, 'unfused_ms')} ms" for group in groups.values())
    tflop = " / ".join(f"{row['flops'] / 1e12:.3g}" for row in first)
    return (
        f"For {_views(first)}, the predicted floor of {model_name(job)} on {job.target.device} is {listed}. "
        f"With no op fused, the estimates are {unfused}. The built-in model counts {tflop} TFLOP. Nothing was measured."
    )


def finding(run: Run[Params], job: Job) -> str:
    rows = run.rows
    if job.device is None:
        return _plan(job, rows)
    who = wording.who(run.record)
    if job.params.kernels != "plain":
        who += f", {job.params.kernels} kernels on torch"
    where = f"On {wording.where(run.record)}"
    if group := _headline_group(rows):
        parts = [
            f"{where}, {group[0]['frontend']} ({who}) takes {_figures(group, 'p50_ms')} ms for {_views(group)} "
            f"of {model_name(job)}.",
        ]
    else:
        parts = [f"{where}, no cell of {model_name(job)} ({who}) has a time."]
    if missing := [
        f"{row['frontend']} with {_views([row])} ({row['status']})" for row in rows if row["status"] != "ok"
    ]:
        parts.append(f"{len(missing)} of {len(rows)} cells are not ok: {wording.some(missing, 3)}.")
    parts += [_camera(group), _four_bit_cost(rows, wording.weights(run.record))]
    if worst := summary(job, rows)["worst_cos"]:
        listed = ", ".join(f"{cosine:.5f} for {name}" for name, cosine in worst.items())
        data = wording.weights(run.record)
        if not job.params.observations:
            data += " and synthetic observations"
        parts.append(f"On {data}, the worst cosine to float32 is {listed}.")
    return wording.finding(parts)


def conclude(run: Run[Params], job: Job, view: object = None, variants: Sequence[Row] = ()) -> str:
    """Return the finding, and complete the run's summary."""
    run.summary |= summary(job, run.rows) | {"breakdown": profiles.stored(view)}
    if job.device is not None:
        run.summary |= {"ablations": list(variants), "headline": headline_row(run.rows)}
    return finding(run, job)
