"""Runs of the same work on the same device, in order, with each set against the one before."""

import collections
import dataclasses
import math
from typing import Any

from workbench import record
from workbench.record import Record
from workbench.results import compare

MOST_LINES = 6
WIDTH, HEIGHT = 760, 170  # of a chart's plotting area


@dataclasses.dataclass
class Entry:
    """One run, as the site lists it."""

    run: Record
    link: str
    regressions: list[compare.Verdict] = dataclasses.field(default_factory=list)


def series(entries: list[Entry]) -> list[list[Entry]]:
    """Group the timed runs that can be compared, and note each one's regressions."""
    groups = collections.defaultdict(list)
    for entry in entries:
        if entry.run["device"].get("mode") == "real":
            groups[tuple(compare.identity(entry.run).items())].append(entry)
    for group in groups.values():
        latest: dict[str, record.Row] = {}  # a run may hold only some rows: each is set against its last appearance
        for entry in group:
            rows = record.by_label(entry.run["rows"], entry.run["row_key"])
            before = entry.run | {"rows": list(latest.values())}
            entry.regressions = [
                v for v in compare.compare(before, entry.run | {"status": "ok"}) if v.regression and v.row in rows
            ]
            if not compare.obstacles(entry.run, entry.run):
                latest |= rows
    return sorted(groups.values(), key=lambda group: (group[0].run["study"], str(group[0].run["device"].get("name"))))


def chart(group: list[Entry]) -> dict[str, Any] | None:
    """Lines for the rows that regressed, then for the slowest, on a logarithmic axis."""
    group = [entry for entry in group if any(map(record.time_ms, entry.run["rows"]))]
    lines: dict[str, list[dict[str, Any]]] = collections.defaultdict(list)
    for i, entry in enumerate(group):
        slower, x = {v.row for v in entry.regressions}, WIDTH * (i + 0.5) / len(group)
        for label, row in record.by_label(entry.run["rows"], entry.run["row_key"]).items():
            if ms := record.time_ms(row):
                lines[label].append({"x": round(x, 1), "ms": ms, "entry": entry, "regressed": label in slower})
    ranked = sorted(lines, key=lambda k: (any(p["regressed"] for p in lines[k]), lines[k][-1]["ms"]), reverse=True)
    shown = {label: lines[label] for label in ranked[:MOST_LINES]}
    if not shown or len(group) < 2:
        return None
    times = [point["ms"] for points in shown.values() for point in points]
    low, span = min(times) / 1.1, math.log(max(times) / min(times) * 1.21)
    for points in shown.values():
        for point in points:
            point["y"] = round(HEIGHT * (1 - math.log(point["ms"] / low) / span), 1)
    ticks = [(HEIGHT * (1 - step / 4), low * math.exp(span * step / 4)) for step in range(5)]
    return {"runs": [entry.run for entry in group], "lines": shown, "more": len(lines) - len(shown), "ticks": ticks}
