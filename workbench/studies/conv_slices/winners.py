"""The best configuration of each shape, what it saves, and best.yaml."""

import collections
from typing import Any

import yaml

from workbench import files, sweep
from workbench.record import Row
from workbench.run import Run
from workbench.studies.conv_slices.job import Job, Params
from workbench.studies.conv_slices.measure import Bench

KINDS = ("identical", "acceptable")


def fastest(rows: list[Row], shape: str, kind: str) -> Row | None:
    """Only a right result can win."""
    timed = [r for r in rows if r["shape"] == shape and r["status"] == "ok" and r["us"]]
    return min((r for r in timed if kind == "acceptable" or r["identical"]), key=lambda r: r["us"], default=None)


def confirm(run: Run[Params], job: Job, rows: list[Row]) -> list[Row]:
    """For each shape and kind: the sweep's fastest, timed again in turn with what is served."""
    found = [(kind, best) for name in job.shapes for kind in KINDS if (best := fastest(rows, name, kind))]
    served = {r["shape"]: r for r in rows if r["config"] == job.served(r["shape"]) and r["status"] == "ok"}
    pairs = dict.fromkeys((r["shape"], r["config"]) for _, r in found if served.get(r["shape"], r) is not r)
    cells = [{"shape": shape, "config": config} for shape, config in pairs]
    again = sweep.run_sweep(
        run, cells, lambda: Bench(job).retime, timeout_s=job.params.timeout_s, label="winners", keep=False
    )
    results = dict(zip(pairs, again, strict=True))
    return [
        decide(job, kind, best, served.get(best["shape"]), results.get((best["shape"], best["config"])))
        for kind, best in found
    ]


def decide(job: Job, kind: str, best: Row, served: Row | None, again: Row | None) -> Row:
    row = {"shape": best["shape"], "kind": kind, "fastest": best["config"], "against": job.served(best["shape"])}
    if served is None:
        return row | {"verdict": "nothing to compare with", "use": best["config"], "us": best["us"], "saved_us": 0.0}
    # Until a change is shown to be faster, what is served stays; but it is no answer to "identical" if it is not.
    stays = served if kind == "acceptable" or served["identical"] else best
    row |= {
        "verdict": "served",
        "use": stays["config"],
        "us": stays["us"],
        "served_us": served["us"],
        "saved_us": 0.0,
    }
    if again is None:
        return row
    if again["status"] != "ok":
        return row | {"verdict": f"not confirmed: {again['reason']}"}
    low, high = again["ci"]
    row |= {
        "speedup": 1 / again["ratio"],
        "speedup_low": 1 / high,
        "speedup_high": 1 / low,
        "served_us": again["served_us"],
    }
    if again["verdict"] == "faster":
        us = again["served_us"] * again["ratio"]
        return row | {"verdict": "faster", "use": best["config"], "us": us, "saved_us": again["served_us"] - us}
    return row | {
        "verdict": "slower" if again["verdict"] == "slower" else "tie",
        "us": again["served_us"] if stays is served else best["us"],
    }


def write_best(run: Run[Params], job: Job, rows: list[Row], winners: list[Row]) -> None:
    """Where nothing was timed, a shape only lists the configurations that were accepted."""
    best: dict[str, Any] = {}
    for name in job.shapes:
        mine = {
            w["kind"]: {"config": w["use"], "us": round(w["us"], 1), "settings": dict(job.settings[w["use"]] or {})}
            for w in winners
            if w["shape"] == name
        }
        accepted = [r["config"] for r in rows if r["shape"] == name and r["status"] == "ok"]
        best[name] = (
            {"config": None} | mine.get("acceptable", {}) | {"identical": mine.get("identical"), "accepted": accepted}
        )
    device = run.record["device"]
    header = f"# {run.record['study']} run {run.folder.name} on {device['name']} ({device['mode']})\n"
    files.write_atomic(
        run.folder / "best.yaml", header + yaml.safe_dump(best, sort_keys=False, default_flow_style=None)
    )


def summary(job: Job, rows: list[Row], winners: list[Row]) -> dict[str, Any]:
    counts = collections.Counter(row["status"] for row in rows)
    result: dict[str, Any] = {
        "baseline": job.baseline,
        "shapes": len(job.shapes),
        "accepted": counts["ok"],
        "rejected": counts["rejected"],
    }
    for kind, suffix in (("acceptable", ""), ("identical", "_identical")):
        result[f"saved_us{suffix}"] = sum(w["saved_us"] for w in winners if w["kind"] == kind) if winners else None
    served = [w["served_us"] for w in winners if w["kind"] == "acceptable" and "served_us" in w]
    return result | {"served_us": sum(served) if served else None, "winners": winners}


def sentence(run: Run[Params], job: Job, rows: list[Row], winners: list[Row]) -> str:
    s, device = summary(job, rows, winners), run.record["device"]
    what = f"{s['shapes']} {'reduced ' if job.params.size == 'tiny' else ''}shape{'s' * (s['shapes'] > 1)}"
    failed = len(rows) - s["accepted"] - s["rejected"]
    text = (
        f"On {device['name']}, {s['accepted']} of {len(rows)} configurations of {what} were accepted"
        f"{f' and {failed} failed' if failed else ''} ({run.record['implementation']} implementation)."
    )
    if device["mode"] != "real":
        return text + (
            " The mock gives no times and no values." if device["mode"] == "mock" else " The simulator gives no times."
        )
    if not s["served_us"]:
        return f"{text} No shape has a baseline time to count savings against."
    gains = [w for w in winners if w["kind"] == "acceptable" and w["verdict"] == "faster"]
    if not gains:
        return f"{text} None is faster than what is served, beyond the noise."
    top = max(gains, key=lambda w: w["saved_us"])
    return (
        f"{text} A change speeds up {len(gains)} of the shapes, and saves {_time(s['saved_us'])} of "
        f"{_time(s['served_us'])} ({s['saved_us'] / s['served_us']:.0%}); keeping every output bit-identical saves "
        f"{_time(s['saved_us_identical'])}. The largest gain is {top['use']} on {top['shape']}, at "
        f"{top['speedup']:.2f} times the speed of {top['against']}."
    )


def _time(us: float) -> str:
    return f"{us / 1e3:,.1f} ms" if us >= 1e4 else f"{us:,.0f} µs"
