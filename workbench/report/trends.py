"""Runs of the same work on the same device, in order, with each set against those before."""

import collections
import dataclasses
import math
import statistics
from typing import Any

from workbench.core import record, timing
from workbench.core.host import provenance
from workbench.core.record import Record, Row
from workbench.report import comparable, compare, compare_text, headline, profile_gate

MOST_LINES = 6
MOST_LABELS = 5  # under a chart
WIDTH = 760  # of a chart's plotting area
HEIGHT = 170
WHOLE = "the whole pass"  # a profile's one line

Facts = frozenset[tuple[str, Any]]


@dataclasses.dataclass
class Step:
    """A row's verdict against an earlier run."""

    verdict: compare.Verdict
    baseline: "Entry"
    same_code: bool

    def sentence(self) -> str:
        text = f"Against {self.baseline.name}, {compare_text.lead_of(self.verdict.row, self.verdict)}."
        if self.same_code and self.verdict.verdict in ("slower", "faster"):
            text += f" {compare_text.SAME_COMMIT}"
        return text


@dataclasses.dataclass
class Entry:
    """One run, as the site lists it."""

    run: Record
    link: str
    steps: list[Step] = dataclasses.field(default_factory=list)  # that of the model under test is first

    @property
    def failures(self) -> list[Step]:
        """The steps that fail the gate."""
        return [step for step in self.steps if step.verdict.regression]

    @property
    def started(self) -> str:
        return self.run["started"][:16].replace("T", " ")

    @property
    def commit(self) -> str:
        commit = provenance.commit_of(self.run) or ""
        return commit[:7] + "+" * commit.endswith("-dirty")

    @property
    def name(self) -> str:
        return f"{self.started} ({self.commit})" if self.commit else self.started


def series(entries: list[Entry]) -> list[list[Entry]]:
    """Group the timed runs that `compare` would set against each other, and judge each by the gate."""
    known: dict[frozenset[str], dict[Facts, list[Entry]]] = collections.defaultdict(dict)  # by the facts' names
    groups: list[list[Entry]] = []
    for entry in entries:
        run = entry.run
        is_timed = run["device"].get("mode") == "real" or headline.is_profile(run)
        if is_timed and not comparable.obstacles(run, run):
            group = _group_of(run, known)
            if not group:
                groups.append(group)
            group.append(entry)
    for group in groups:
        _judge(group)
    return sorted(groups, key=lambda group: (group[0].run["study"], str(group[0].run["device"].get("name"))))


def _group_of(run: Record, known: dict[frozenset[str], dict[Facts, list[Entry]]]) -> list[Entry]:
    """Look a run's group up by its facts. Only groups that state other facts, as older releases' do, are searched."""
    stated = {name: value for name, value in comparable.identity(run).items() if value is not None}
    names = frozenset(stated)
    facts = frozenset(stated.items())
    if facts not in known[names]:
        others = (group for theirs, by_facts in known.items() if theirs != names for group in by_facts.values())
        known[names][facts] = next((group for group in others if not comparable.differences(group[-1].run, run)), [])
    return known[names][facts]


def followed(run: Record) -> dict[str, Row]:
    """Return the rows that a trend follows, by label. A profile's are its ops, so it has only its headline."""
    if headline.is_profile(run):
        return {WHOLE: {"status": "ok"} | headline.row_of(run)}
    return record.by_label(run["rows"], run["row_key"])


def _judge(group: list[Entry]) -> None:
    """Set each row against its last appearance, and against its first since it last changed, so that a creep shows."""
    baselines: dict[tuple[str, bool], list[tuple[Entry, Row]]] = collections.defaultdict(list)  # the first, the last
    for entry in group:
        run = entry.run
        rows = profile_gate.sums(run) if headline.is_profile(run) and profile_gate.has_profile(run) else followed(run)
        tested = headline.own_row(run)
        for label, row in sorted(rows.items(), key=lambda item: item[1] is not tested):
            if comparable.row_obstacles(row, row):
                continue
            lines = [key for key in ((label, False), (label, True)) if key in baselines]
            key = (label, bool(row.get("cold"))) if record.time_ms(row) or not lines else lines[0]
            compared = baselines[key]
            if compared and compare.is_same_commit(compared[0][0].run, run):  # the same code cannot creep
                compared = compared[-1:]
            steps = [
                Step(compare.judge_row(label, old, row), earlier, compare.is_same_commit(earlier.run, run))
                for earlier, old in reversed(compared)
                if not _other_clock(old, row)
            ]
            entry.steps += [step for step in steps if step.verdict.regression][:1] or steps[:1]
            has_changed = any(step.verdict.regression or step.verdict.verdict == "faster" for step in steps)
            if has_changed or row["status"] != "ok":
                baselines[key] = []
            baselines[key] = [*[first for first in baselines[key][:1] if record.time_ms(first[1])], (entry, row)]


def _other_clock(a: Row, b: Row) -> bool:
    return bool(record.time_ms(b) and comparable.row_obstacles(a, b))


def _line_of(label: str, row: Row, firsts: dict[str, Row]) -> str | None:
    """Name the line that a row continues: one whose times can be compared with its own."""
    if comparable.row_obstacles(row, row):
        return None
    if not comparable.row_obstacles(firsts.setdefault(label, row), row):
        return label
    return f"{label} ({row.get('clock', 'host')} clock, {'cold' if row.get('cold') else 'warm'})"


def _points(group: list[Entry]) -> dict[str, list[dict[str, Any]]]:
    """A row that went wrong has no time, so it is drawn at its line's last one."""
    lines: dict[str, list[dict[str, Any]]] = collections.defaultdict(list)
    firsts: dict[str, Row] = {}
    for i, entry in enumerate(group):
        regressed = {WHOLE if headline.is_profile(entry.run) else step.verdict.row for step in entry.failures}
        for label, row in followed(entry.run).items():
            point = {"x": round(WIDTH * (i + 0.5) / len(group), 1), "entry": entry, "regressed": label in regressed}
            if record.time_ms(row) and (line := _line_of(label, row, firsts)):
                times = compare.times_ms(row)
                span = timing.median_interval(times)
                lines[line].append(point | {"ms": statistics.median(times), "span": span, "timed": True})
            elif label in regressed and lines.get(label):
                ms = lines[label][-1]["ms"]
                lines[label].append(point | {"ms": ms, "span": (ms, ms), "timed": False})
    return lines


def chart(group: list[Entry]) -> dict[str, Any] | None:
    """Lay out lines for the rows that regressed, then for the slowest, on a logarithmic axis."""
    group = [entry for entry in group if entry.failures or any(map(record.time_ms, followed(entry.run).values()))]
    lines = _points(group)
    ranked = sorted(lines, key=lambda k: (any(p["regressed"] for p in lines[k]), lines[k][-1]["ms"]), reverse=True)
    shown = {label: lines[label] for label in ranked[:MOST_LINES]}
    if not shown or len(group) < 2:
        return None
    times = [ms for points in shown.values() for point in points for ms in point["span"]]
    low = min(times) / 1.1
    span = math.log(max(times) / min(times) * 1.21)

    def height(ms: float) -> float:
        return round(HEIGHT * (1 - math.log(ms / low) / span), 1)

    for points in shown.values():
        for point in points:
            point |= {"y": height(point["ms"]), "ends": list(map(height, point["span"]))}
    ticks = [(HEIGHT * (1 - step / 4), low * math.exp(span * step / 4)) for step in range(5)]
    named = range(len(group) - 1, -1, -math.ceil(len(group) / MOST_LABELS))
    return {
        "entries": group,
        "lines": shown,
        "more": len(lines) - len(shown),
        "ticks": ticks,
        "labels": [(WIDTH * (i + 0.5) / len(group), group[i]) for i in named],
        "times": {(p["entry"].link, label): p["ms"] for label, points in shown.items() for p in points if p["timed"]},
        "standing": _standing(group),
    }


def _standing(group: list[Entry]) -> str:
    """Say where things stand in the newest run."""
    newest = group[-1]
    if not newest.steps:
        return f"The newest run, {newest.name}, has no row that an earlier one has."
    outcome = "fails the gate" if newest.failures else "has no regression"
    return f"The newest run, {newest.name}, {outcome}. {(newest.failures or newest.steps)[0].sentence()}"
