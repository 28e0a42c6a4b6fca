"""The tables and the sentences that follow from the rows."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from workbench import display
from workbench.models.pi05.config import SIZES, shapes
from workbench.record import Row
from workbench.run import Run
from workbench.studies import published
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


def by_frontend(rows: Sequence[Row], field: str, key: str = "frontend") -> dict[str, list[Row]]:
    """The rows that have `field`, in order of views."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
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
    dry = ("total_bytes", "flops", "floor_ms") * all("calibrate_ms" not in row for row in rows)
    return display.table(
        rows, "frontend", "num_views", "numerics", "calibrate_ms", "p50_ms", "p95_ms", "replay_p50_ms", *dry
    )


def accuracy(rows: Sequence[Row]) -> display.Table | None:
    checked = [row for row in rows if row.get("cos_vs_fp32_ref") is not None]
    columns = ("frontend", "num_views", "calibration_samples", "cos_vs_fp32_ref", "maxdiff_vs_ref", "worst_cos")
    return display.table(checked, *columns) if checked else None


def troubles(rows: Sequence[Row]) -> display.Table | None:
    found = [row for row in rows if row["status"] != "ok"]
    return display.table(found, "frontend", "num_views", "status", "reason") if found else None


def work(true_size: Sequence[Row]) -> display.Table:
    return display.table(
        {name: row[name] for name in ("precision", "num_views", "prefix_tokens")}
        | {"GB of weights read": row["total_bytes"] / 1e9, "TFLOP": row["flops"] / 1e12}
        | {f"predicted floor on {row['floor_device']}, ms": row["floor_ms"]}
        | {"prefix waits for": row["prefix_binds"], "expert waits for": row["expert_binds"]}
        for row in true_size
    )


def camera_costs(rows: Sequence[Row], true_size: Sequence[Row] = ()) -> list[Row]:
    """Milliseconds for one more camera, between each view count and the next, from every kind of source."""
    costs = []

    def add(kind: str, name: str, points: Sequence[tuple[Any, ...]]) -> None:
        for (n, ms, *before), (next_n, next_ms, *after) in itertools.pairwise(points):
            step = next_n - n
            spread = {"low": (after[0] - before[1]) / step, "high": (after[1] - before[0]) / step} if before else {}
            costs.append(
                {"kind": kind, "name": name, "views": f"{n} to {next_n}", "ms": (next_ms - ms) / step} | spread
            )

    for name, group in by_frontend(rows, "p50_ms").items():
        add("measured", name, [(r["num_views"], r["p50_ms"], r["ci_low_ms"], r["ci_high_ms"]) for r in group])
    for name, group in by_frontend(true_size, "floor_ms", "precision").items():
        add("predicted", f"{name} floor, {group[0]['floor_device']}", [(r["num_views"], r["floor_ms"]) for r in group])
    for name, frame in published_series().items():
        add("published", name, [(int(n), ms) for n, ms in zip(frame.views, frame.ms, strict=True)])
    return costs


def summary(job: Job, rows: Sequence[Row]) -> dict[str, Any]:
    measured = [cost for cost in camera_costs(rows) if cost["kind"] == "measured"]
    return {
        "size": job.size,
        "observations": str(job.params.observations or "synthetic"),
        "ms_per_camera": {
            name: float(np.mean([cost["ms"] for cost in measured if cost["name"] == name]))
            for name in dict.fromkeys(cost["name"] for cost in measured)
        },
        "worst_cos": {name: min(r["worst_cos"] for r in g) for name, g in by_frontend(rows, "worst_cos").items()},
    }


def _views(rows: Sequence[Row]) -> str:
    counts = [row["num_views"] for row in rows]
    return f"{' / '.join(map(str, counts))} view{'s' * (counts != [1])}"


def _figures(rows: Sequence[Row], field: str) -> str:
    return " / ".join(f"{row[field]:,.0f}" if row[field] >= 100 else f"{row[field]:.3g}" for row in rows)


def _four_bit_cost(rows: Sequence[Row]) -> str | None:
    """NVFP4's error over FP8's, case by case, in the same framework and with the same views."""
    cosines = {(r["frontend"], r["num_views"]): r["cosines"] for r in rows if r.get("worst_cos")}
    ratios = [
        (1 - narrow) / (1 - wide)
        for (name, views), found in cosines.items()
        if name.endswith("fp4")
        for narrow, wide in zip(found, cosines.get((name.replace("fp4", "fp8"), views), ()), strict=False)
        if wide < 1
    ]
    if not ratios:
        return None
    low, median, high = np.percentile(ratios, (0, 50, 100))
    spread = f" ({low:.2g} to {high:.2g} over {len(ratios)} cases)" * (len(ratios) > 1)
    return f"NVFP4's error, as 1 - cosine, is {median:.2g} times FP8's{spread}."


def finding(run: Run[Params], job: Job) -> str:
    rows, totals = run.rows, summary(job, run.rows)
    who = "built-in model" if run.record["implementation"] == "builtin" else f"port {run.record['implementation']}"
    who += "" if job.params.kernels == "plain" else f" ({job.params.kernels} kernels on torch)"
    if job.device is None:
        groups = {name.split("_")[1]: group for name, group in by_frontend(rows, "floor_ms").items()}
        first = next(iter(groups.values()))
        listed = "; ".join(f"{_figures(group, 'floor_ms')} ms in {name}" for name, group in groups.items())
        tflop = " / ".join(f"{row['flops'] / 1e12:.3g}" for row in first)
        return (
            f"Dry run of {model_name(job)}, counted on the built-in model: {tflop} TFLOP for {_views(first)}. "
            f"The predicted floor on {job.target.device} is {listed}. Nothing was measured."
        )

    where = job.device.name + ("" if job.device.mode == "real" else f" ({job.device.mode})")
    opening, timed = f"The {who} ran on {where} as {model_name(job)}.", by_frontend(rows, "p50_ms")
    if timed:
        name, group = min(timed.items(), key=lambda item: (-len(item[1]), item[1][-1]["p50_ms"]))
        camera = totals["ms_per_camera"].get(name)
        parts = [
            f"{opening} {name} takes {_figures(group, 'p50_ms')} ms for {_views(group)}"
            + ("" if camera is None else f": {camera:+.3g} ms a camera")
            + f". It sustains {group[-1]['control_hz']:.3g} inferences a second with {_views(group[-1:])}."
        ]
    else:
        parts = [f"{opening} No cell has a time."]
    if totals["worst_cos"]:
        listed = ", ".join(f"{cosine:.5f} for {name}" for name, cosine in totals["worst_cos"].items())
        data = f"{'synthetic' if job.synthetic else 'checkpoint'} weights"
        data += "" if job.params.observations else " and synthetic observations"
        parts.append(f"On {data}, the worst cosine to float32 is {listed}.")
    if verdict := _four_bit_cost(rows):
        parts.append(verdict)
    if emulated := list(dict.fromkeys(row["frontend"] for row in rows if row.get("numerics") == "emulated")):
        parts.append(f"Emulated, so not timed: {', '.join(emulated)}.")
    if missing := [row for row in rows if row["status"] != "ok"]:
        listed = ", ".join(f"{row['frontend']} with {_views([row])} ({row['status']})" for row in missing[:3])
        parts.append(f"{len(missing)} of {len(rows)} cells are not ok: {listed}{', ...' * (len(missing) > 3)}.")
    return " ".join(parts)
