"""The best configuration of each shape, what it saves, and best.yaml."""

from collections.abc import Sequence
from typing import Any

import yaml

from workbench.core.errors import one_line
from workbench.core.record import Row
from workbench.runner import terminal
from workbench.runner.run import Run
from workbench.studies.conv_slices.job import Job, Params

KINDS = ("identical", "acceptable")
EVERY_ROW_HAS = ("identical", "rel_max_diff", "reason")


def candidates(job: Job, rows: Sequence[Row]) -> list[Row]:
    """List the fastest right configuration of each shape and kind, beside the one that the shape is served in."""
    found = []
    for name in job.shapes:
        timed = [row for row in rows if row["shape"] == name and row["status"] == "ok" and row.get("median_ms")]
        served = next((row for row in timed if row["config"] == job.served(name)), None)
        for kind in KINDS:
            allowed = [row for row in timed if kind == "acceptable" or row.get("identical")]
            if best := min(allowed, key=lambda row: row["median_ms"], default=None):
                found.append({"shape": name, "kind": kind, "best": best, "served": served})
    return found


def challengers(job: Job, rows: Sequence[Row]) -> list[Row]:
    """List the configurations that are to be timed again, in turns with the served one."""
    faster = [each for each in candidates(job, rows) if each["served"] not in (None, each["best"])]
    return [{"shape": each["shape"], "config": each["best"]["config"]} for each in faster]


def winners(job: Job, rows: Sequence[Row], retimed: Sequence[Row]) -> list[Row]:
    """Decide what each shape should use. `retimed` has a `speed`, a `ratio` and its `ci` for each challenger."""
    again = {(row["shape"], row["config"]): row for row in retimed}
    return [_decided(job, again=again.get((x["shape"], x["best"]["config"])), **x) for x in candidates(job, rows)]


def _decided(job: Job, shape: str, kind: str, best: Row, served: Row | None, again: Row | None) -> Row:
    """A time is the sweep's. A gain counts only as far as the turns confirm it too."""
    row = {"shape": shape, "kind": kind, "fastest": best["config"], "against": job.served(shape), "saved_us": 0.0}
    # Until a change is shown to be faster, what is served stays; but it is no answer to "identical" if it is not.
    stays = served if served and (kind == "acceptable" or served.get("identical")) else best
    row |= {"use": stays["config"], "us": 1e3 * stays["median_ms"], "repeats": job.shapes[shape].repeats}
    row["floor_us"] = stays.get("floor_ms") and 1e3 * stays["floor_ms"]
    if served is None:
        return row | {"verdict": "nothing to compare with"}
    row |= {"verdict": "served", "served_us": 1e3 * served["median_ms"]}
    if again is None or served is best:
        return row
    if again["status"] != "ok":
        return row | {"verdict": f"not confirmed: {again['reason']}"}
    low, high = again["ci"]
    row |= {"speedup": 1 / again["ratio"], "speedup_low": 1 / high, "speedup_high": 1 / low}
    if again["speed"] != "faster":
        return row | {"verdict": "slower" if again["speed"] == "slower" else "tie"}
    us = max(row["served_us"] * again["ratio"], 1e3 * best["median_ms"])
    row |= {"verdict": "faster", "use": best["config"], "us": us, "saved_us": row["served_us"] - us}
    return row | {"floor_us": best.get("floor_ms") and 1e3 * best["floor_ms"]}


def write_best(run: Run[Params], job: Job, chosen: Sequence[Row]) -> None:
    """Write best.yaml, and give each row of the run the fields that the original's lines have."""
    for row in run.rows:
        row |= {name: row.get(name) for name in EVERY_ROW_HAS}
        row |= {"dims": job.shapes[row["shape"]].dims, "us": row.get("median_ms") and 1e3 * row["median_ms"]}
    terminal.show(*map(_line, run.rows))
    for name in job.without_baseline(run.rows):
        run.warn(f"{name}: the baseline {job.baseline} gave no result, so nothing was compared with it", "reference")

    p = job.params
    formats = {"weights_dtype": p.weights_dtype, "output_dtype": p.output_dtype}
    formats |= {"fidelity": p.fid} if job.device.kind == "tt" else {}
    best: dict[str, Any] = {}
    for name in job.shapes:
        own = {winner["kind"]: _entry(job, winner) for winner in chosen if winner["shape"] == name}
        accepted = [row["config"] for row in run.rows if row["shape"] == name and row["status"] == "ok"]
        best[name] = {"config": None, **own.get("acceptable", {}), "identical": own.get("identical")}
        best[name] |= {"accepted": accepted, **formats}
    device = run.record["device"]
    header = f"# {run.record['study']} run {run.record['id']} on {device['name']} ({device['mode']})\n"
    run.write_file("best.yaml", header + yaml.safe_dump(best, sort_keys=False, default_flow_style=None))
    run.save()


def _entry(job: Job, winner: Row) -> Row:
    return {"config": winner["use"], "us": round(winner["us"], 1), "settings": dict(job.settings[winner["use"]] or {})}


def _line(row: Row) -> str:
    start = f"{row['shape']} {row['dims']}  {row['config']:<8}"
    if row["status"] != "ok":
        return f"{start}  {row['status'].upper()}  {one_line(row['reason'] or '', 160)}"
    time = f"{row['us']:9.1f} us" if row["us"] else "not timed"
    if row["identical"] is None:
        return f"{start}  {time}"
    agreement = "IDENTICAL" if row["identical"] else f"DIFF max {row['rel_max_diff']:.2e}"
    return f"{start}  {time}  {agreement}"
