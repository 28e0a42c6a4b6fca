"""Two profiles for the gate: whether they are of one model, and which sums differ by more than their noise."""

import collections
import math
import statistics

from workbench.core import op_classes, wording
from workbench.core.record import Record, Row

WHOLE = "all ops"
# On real Tenstorrent cards, a repeated op moves by up to 1 µs, the sum of one kind by 5%, and a collective's by 9%.
JITTER_MS = 1e-3
KIND_NOISE = 0.05
COLLECTIVE_NOISE = 0.15
LEAST_SHARE = 0.002  # of the whole pass, for a change in one kind to matter
LEAST_SHARED = 0.3  # of a profile's time, in ops that the other has too, unless their FLOPs agree
SAME_FLOPS = 1.1
OTHER_FLOPS = 2


def is_profiled(row: Row) -> bool:
    return row.get("clock") == "profiler"


def has_profile(run: Record) -> bool:
    return bool((run.get("summary") or {}).get("device_ms")) and any(map(is_profiled, run["rows"]))


def _ops(run: Record) -> list[Row]:
    """Return a profile's ops. A run that only added a profile has their sums in its summary."""
    return [row for row in run["rows"] if is_profiled(row) and row.get("device_us") is not None]


def _name(row: Row) -> str:
    return row.get("op") or row["name"]


def obstacles(a: Record, b: Record) -> list[str]:
    """Say why the two profiles' times cannot be compared."""
    if not (has_profile(a) and has_profile(b)):
        return []
    found = []
    left_out = [_left_out(run) for run in (a, b)]
    for side, counts in zip("AB", left_out, strict=True):
        if missing := counts.get("untimed", 0) + counts.get("corrupt", 0):
            found.append(f"{side} has no true time for {wording.plural(missing, 'op')}, so its total is too low")
    if left_out[0].get("host", 0) < left_out[1].get("host", 0):
        found.append("B runs more ops on the host, and their time is not in a profile")
    return found or _other_model(a, b)


def _left_out(run: Record) -> dict[str, int]:
    if "left_out" in run["summary"]:
        return run["summary"]["left_out"]
    # An earlier release kept them only in a warning.
    texts = [text for text in map(str, run.get("warnings") or ()) if "the times leave out" in text]
    counts = [text.partition("leave out ")[2].split()[0] for text in texts if "run on the host" not in text]
    return {"untimed": sum(int(count.replace(",", "")) for count in counts)}


def _other_model(a: Record, b: Record) -> list[str]:
    before, after = ([(_name(row), row.get("shapes")) for row in _ops(run)] for run in (a, b))
    lost = [name for name, _ in before[len(after) :]]
    if after and after == before[: len(after)] and any(op_classes.class_of(n) in op_classes.MATMULS for n in lost):
        return [f"B ends after the first {len(after):,} of A's {len(before):,} ops, as a file that was cut does"]

    least, most = sorted(run["summary"].get("profiled_flops") or _flops(run) for run in (a, b))
    if least and most <= SAME_FLOPS * least:
        return []
    if least and most > OTHER_FLOPS * least:
        return [f"another model or size: matmuls of {wording.flops(least)} against {wording.flops(most)}"]
    ours, theirs = _time_by_shapes(a), _time_by_shapes(b)
    shared = max(sum(x[key] for key in y if key in x) / sum(x.values()) for x, y in ((ours, theirs), (theirs, ours)))
    if shared < LEAST_SHARED:
        return [f"another model or size: only {shared:.0%} of the time is in ops that both have, with the same shapes"]
    return []


def _flops(run: Record) -> float:
    return sum(row.get("flops") or 0 for row in _ops(run))


def _time_by_shapes(run: Record) -> dict[str, float]:
    times: dict[str, float] = collections.defaultdict(float)
    for row in _ops(run):
        times[f"{row.get('op_class')} {row.get('shapes') or _name(row)}"] += row["device_us"]
    return times or run["summary"]["shapes_us"]


def sums(run: Record) -> dict[str, Row]:
    """Return a row for the whole pass and for each kind of op, with `noise_ms`, by which its time may vary."""
    summary = run["summary"]
    kinds: dict[str, Row] = {kind["op"]: kind for kind in summary.get("kinds") or ()}
    for row in () if kinds else _ops(run):
        kind = kinds.setdefault(_name(row), {"ops": 0, "device_ms": 0.0, "op_class": row.get("op_class")})
        kind["ops"] += 1
        kind["device_ms"] += row["device_us"] / 1e3

    total_ms = summary["device_ms"]
    spread = _spread(summary.get("passes_ms") or [])
    found = {WHOLE: _row(total_ms, max(spread * total_ms, JITTER_MS)) | {"flops": summary.get("profiled_flops")}}
    for name, kind in kinds.items():
        share = max(COLLECTIVE_NOISE if kind["op_class"] == "collective" else KIND_NOISE, 2 * spread)
        noise_ms = max(share * kind["device_ms"], JITTER_MS * math.sqrt(kind["ops"]), LEAST_SHARE * total_ms)
        found[name] = _row(kind["device_ms"], noise_ms) | {"ops": kind["ops"]}
    return found


def _row(ms: float, noise_ms: float) -> Row:
    return {"status": "ok", "clock": "profiler", "median_ms": ms, "noise_ms": noise_ms}


def _spread(passes_ms: list[float]) -> float:
    """Return how far a pass may lie from the median one, as a share of it. A slow first pass does not widen that."""
    if len(passes_ms) < 3:
        return 0.0
    middle = statistics.median(passes_ms)
    return 4 * statistics.median(abs(ms - middle) for ms in passes_ms) / middle


def within_noise(a: Row | None, b: Row | None) -> bool:
    """Tell whether two sums differ by no more than their noise. A kind that one side lacks takes no time there."""
    a_ms, b_ms = (row["median_ms"] if row else 0.0 for row in (a, b))
    return abs(b_ms - a_ms) <= max(row["noise_ms"] for row in (a, b) if row)
