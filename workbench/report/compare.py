"""Before against after: a verdict for each row of two runs."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench.core import interleave, record, wording
from workbench.core.host import files
from workbench.core.record import Record, Row
from workbench.report import comparable, intervals, legacy, profile_gate, runs
from workbench.report.comparable import Pair
from workbench.report.intervals import MIN_PROCESSES

MIN_EFFECT = 0.05
ONE_ROUND_SPREAD = 0.25  # how much two processes of one program may differ on a shared host
ACCURACY = ("rel_l2", "cosine", "pcc", "cos_vs_fp32_ref", "maxdiff_vs_ref", "rel_max_diff", "token_flip_share")
KINDS = ("slower", "faster", "same", "ambiguous", "not comparable")
# Parameters that say how long to measure or where to store, and not what is run.
INCIDENTAL = ("policy", "out", "reps", "warmup", "budget_s", "rounds", "profile", "target", "cache_root")


@dataclasses.dataclass
class Verdict:
    row: str
    verdict: str  # one of KINDS
    a_ms: float | None = None
    b_ms: float | None = None
    ratio: float | None = None  # B's time over A's
    low: float | None = None
    high: float | None = None
    provisional: bool = False
    newly_wrong: bool = False
    accuracy: str = ""
    reason: str = ""
    work: str = ""  # the change in FLOPs and in bytes
    lost: bool = False  # it ran in A, and B rejected or skipped it
    unjudged: bool = False  # A has a time for it, and still there is no verdict
    least_seen: float | None = None  # the least change in time that would have failed the gate
    too_few: bool = False  # it rests on too few processes to gate on, unless the change is very large

    @property
    def regression(self) -> bool:
        return self.verdict == "slower" or self.newly_wrong or self.lost

    @property
    def failure(self) -> str | None:
        """Why it fails `--fail-on-regression`, if it does. What could not be judged does not pass."""
        if self.verdict == "slower":
            return None if self.too_few and (self.low or 0) <= 1 + ONE_ROUND_SPREAD else "it is slower"
        return self.reason if self.regression or self.unjudged else None


def read(path: Path) -> Record:
    """A run's folder, its record.json or its report, or a `gr00t-tt-perf/1` result file."""
    if path.suffix.lower() == ".json" and path.is_file() and path.stat().st_size < files.MAX_TEXT_BYTES:
        data = files.read_data(path, dict[str, Any])
        if "stages" in data and data.get("schema") != record.SCHEMA:
            return legacy.as_run(data, path)
    elif path.is_file() and path.suffix.lower() != ".json" and (path.parent / "record.json").is_file():
        path = path.parent
    return runs.read(path) | {"folder": str(path if path.is_dir() else path.parent)}


def compare(a: Record, b: Record, min_effect: float = MIN_EFFECT) -> list[Verdict]:
    """A verdict for each row that has a time, or whose state or accuracy changed. Untimed taps are left out."""
    blocked = comparable.obstacles(a, b)
    pairs = _pairs(a, b, blocked)
    same_code = _same_code(a, b)
    verdicts = []
    for pair in pairs:
        if pair.a is None or pair.b is None:
            verdict = _unmatched(pair, b, blocked)
        else:
            verdict = judge_row(pair.label, pair.a, pair.b, min_effect, blocked, same_code)
        if _is_news(verdict, pair):
            verdicts.append(verdict)

    if (problem := _unfinished(a, b)) and not any(verdict.newly_wrong for verdict in verdicts):
        verdicts.append(Verdict("the run", "not comparable", newly_wrong=True, reason=problem))
    if (problem := _nothing_matched(a, b, pairs, blocked)) and not any(verdict.failure for verdict in verdicts):
        verdicts.append(Verdict("the run", "not comparable", unjudged=True, reason=problem))
    return verdicts


def _pairs(a: Record, b: Record, blocked: list[str]) -> list[Pair]:
    """Two profiles are judged as a whole, since ops come and go, and by each kind of op that changed."""
    if not (profile_gate.has_profile(a) and profile_gate.has_profile(b)):
        return comparable.pairs(a, b)
    before, after = profile_gate.sums(a), profile_gate.sums(b)
    whole, *kinds = (Pair(name, before.get(name), after.get(name)) for name in before | after)
    changed = [] if blocked else [pair for pair in kinds if not profile_gate.within_noise(pair.a, pair.b)]
    others = [run | {"rows": [row for row in run["rows"] if not profile_gate.is_profiled(row)]} for run in (a, b)]
    return [*comparable.pairs(*others), whole, *changed]


def _is_news(verdict: Verdict, pair: Pair) -> bool:
    if verdict.a_ms or verdict.b_ms or verdict.failure:
        return True
    if pair.a is None or pair.b is None or pair.a.get("tap") is not None:
        return False
    return bool(verdict.accuracy or verdict.work or pair.a["status"] != pair.b["status"])


def _unmatched(pair: Pair, b: Record, blocked: list[str]) -> Verdict:
    verdict = Verdict(pair.label, "not comparable")
    if pair.b is not None:
        verdict.b_ms = record.time_ms(pair.b)
        verdict.reason = "only in B"
        verdict.newly_wrong = pair.b["status"] in record.FAILING
        if verdict.newly_wrong:
            verdict.reason += f", where it is {pair.b['status']}"
    elif pair.a is not None:
        verdict.a_ms = record.time_ms(pair.a)
        verdict.reason = "only in A"
        verdict.unjudged = verdict.a_ms is not None and not profile_gate.is_profiled(pair.a)
        if verdict.a_ms and b["status"] != "ok" and not blocked:
            verdict.reason = f"B {_ending(b)} without this row"
            verdict.newly_wrong = True
    verdict.reason = "; ".join(blocked) or verdict.reason
    return verdict


def judge_row(
    label: str, a: Row, b: Row, min_effect: float = MIN_EFFECT, blocked: Sequence[str] = (), same_code: bool = False
) -> Verdict:
    """`blocked` holds the obstacles between the two runs."""
    verdict = Verdict(label, "not comparable", record.time_ms(a), record.time_ms(b))
    verdict.accuracy = _accuracy_change(a, b)
    verdict.work = _work_change(a, b)
    verdict.newly_wrong = b["status"] in record.FAILING and a["status"] not in record.FAILING
    verdict.lost = a["status"] == "ok" and b["status"] in ("rejected", "skipped")

    reasons = [*blocked, *comparable.row_obstacles(a, b)]
    reasons += [f"{side} is {row['status']}" for side, row in (("A", a), ("B", b)) if row["status"] != "ok"]
    if not reasons and not (verdict.a_ms and verdict.b_ms):
        reasons.append("emulated, and so not timed" if b.get("numerics") == "emulated" else "not timed")
    if reasons:
        verdict.reason = "; ".join(reasons)
        verdict.unjudged = verdict.a_ms is not None and a["status"] == "ok"
        return verdict

    if a.get("policy") != b.get("policy") and a.get("dtype") and a["dtype"] == b.get("dtype") and not verdict.work:
        verdict.reason = f"both policies ran as {a['dtype']}, so the timed work was the same"
        if same_code:
            verdict.verdict = "same"
            verdict.reason += ", and the times differ only by noise"
            return verdict
    _judge_times(verdict, a, b, min_effect)
    return verdict


def _judge_times(verdict: Verdict, a: Row, b: Row, min_effect: float) -> None:
    ratio = intervals.ratio(a, b)
    verdict.a_ms = ratio.a_ms
    verdict.b_ms = ratio.b_ms
    if not profile_gate.is_profiled(a) and (intervals.has_one_sample(a) or intervals.has_one_sample(b)):
        verdict.reason = "one sample gives no verdict: raise reps or budget_s"
        verdict.unjudged = True
        return
    verdict.ratio = ratio.value
    verdict.low = ratio.low
    verdict.high = ratio.high
    verdict.provisional = ratio.provisional
    verdict.too_few = ratio.provisional and not profile_gate.is_profiled(a)
    verdict.least_seen = max(min_effect, ratio.value / ratio.low * (1 + verdict.too_few * ONE_ROUND_SPREAD) - 1)
    verdict.verdict = interleave.verdict(ratio.value, ratio.low, ratio.high, min_effect)
    if "noise_ms" in a and verdict.verdict != "same" and profile_gate.within_noise(a, b):
        verdict.verdict = "ambiguous"
        verdict.reason = "the change is within the profiles' own noise"
    elif "noise_ms" in a and a.get("ops") != b.get("ops"):
        verdict.reason = f"from {a['ops']:,} ops to {b['ops']:,}"


def _same_code(a: Record, b: Record) -> bool:
    """Whether nothing but the policy tells the two runs apart."""

    def facts(run: Record) -> list[object]:
        environment = run.get("environment") or {}
        settings = {name: value for name, value in (run.get("params") or {}).items() if name not in INCIDENTAL}
        return [run["implementation"], environment.get("commit"), environment.get("versions"), settings]

    return facts(a) == facts(b)


def _ending(run: Record) -> str:
    return "did not finish" if run["status"] == "running" else run["status"]


def _unfinished(a: Record, b: Record) -> str | None:
    """B may have failed as A did, on rows that are wrong in both. Any other bad end counts against it."""
    if b["status"] == "ok":
        return None
    if a["status"] == b["status"] == "failed" and any(row["status"] in record.FAILING for row in b["rows"]):
        return None
    return f"B {_ending(b)}: {b['error']}" if b.get("error") else f"B {_ending(b)}"


def _nothing_matched(a: Record, b: Record, pairs: list[Pair], blocked: list[str]) -> str | None:
    for side, run in (("A", a), ("B", b)):
        if not run["rows"]:
            return f"{side} has no rows"
    if blocked:
        return "; ".join(blocked)
    matched = [(pair.a, pair.b) for pair in pairs if pair.a is not None and pair.b is not None]
    if not matched:
        return "no row of A has a match in B"
    if any(map(record.time_ms, b["rows"])) and not any(record.time_ms(old) for old, _ in matched):
        return "A has no time to set B's against"
    return None


def _accuracy_change(a: Row, b: Row) -> str:
    changes = []
    for name in ACCURACY:
        old = a.get(name)
        new = b.get(name)
        if isinstance(old, int | float) and isinstance(new, int | float) and f"{old:.6g}" != f"{new:.6g}":
            changes.append(f"{name} {old:.6g} to {new:.6g}")
    return ", ".join(changes)


def _work_change(a: Row, b: Row) -> str:
    changes = []
    for name, noun, in_words in (("flops", "FLOPs", wording.flops), ("total_bytes", "weights", wording.size)):
        old = a.get(name)
        new = b.get(name)
        if isinstance(old, int | float) and isinstance(new, int | float) and old != new:
            changes.append(f"{noun} {in_words(old)} to {in_words(new)}")
    return ", ".join(changes)


def failure(verdicts: list[Verdict]) -> str | None:
    """Why `--fail-on-regression` fails, if it does."""
    failing = sorted((verdict for verdict in verdicts if verdict.failure), key=lambda verdict: not verdict.regression)
    if not failing:
        return None
    text = f"{failing[0].row}: {failing[0].failure}"
    return f"{text} (and {len(failing) - 1} more)" if failing[1:] else text


def sentence(a: Record, b: Record, verdicts: list[Verdict]) -> str:
    timed = [verdict for verdict in verdicts if verdict.a_ms or verdict.b_ms]
    counts = {kind: sum(verdict.verdict == kind for verdict in timed) for kind in KINDS}
    counts["newly wrong"] = sum(verdict.newly_wrong for verdict in verdicts)
    counts["no longer run"] = sum(verdict.lost for verdict in verdicts)
    tally = ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)
    parts = [f"B against A: {tally or 'no row has a time, and none is newly wrong'}."]
    parts += _largest_changes(verdicts)
    if blocked := comparable.obstacles(a, b):
        parts.append(f"The runs differ: {'; '.join(blocked)}.")
    else:
        parts += [f"{v.reason[0].upper()}{v.reason[1:]}." for v in verdicts if v.row == "the run"]
    if any(verdict.verdict == "same" and verdict.ratio is None for verdict in verdicts):
        parts.append("The two policies ran in one format, so the timed work was the same.")
        changed = [verdict for verdict in verdicts if verdict.accuracy and not verdict.a_ms]
        parts += [f"Emulated, {verdict.accuracy.partition(', ')[0]}." for verdict in changed[-1:]]
    if any(map(profile_gate.is_profiled, a["rows"])):
        parts.append("A kind of op is listed if it changed by more than its noise.")
    elif any(verdict.provisional for verdict in verdicts):
        parts.append(
            f"This is provisional, since under {MIN_PROCESSES} rounds a side are too few to gate on: "
            f"use rounds={MIN_PROCESSES}, or workbench gate."
        )
    if seen := [verdict.least_seen for verdict in verdicts if verdict.least_seen]:
        parts.append(f"The least slowdown that would fail the gate in every row is {max(seen):.0%}.")
    if None in (a["implementation"], b["implementation"]) and not blocked:
        parts.append("One side names no implementation or card; they are assumed to match.")
    return " ".join(parts)


def _largest_changes(verdicts: list[Verdict]) -> list[str]:
    parts = []
    for total in verdicts:
        if total.row == "all ops" and total.a_ms and total.b_ms:
            parts.append(f"All ops together went from {wording.ms(total.a_ms)} to {wording.ms(total.b_ms)}.")
    changes = [verdict for verdict in verdicts if verdict.verdict in ("slower", "faster")]
    if changes:
        top = max(changes, key=lambda verdict: abs(math.log(verdict.ratio or 1)))
        text = f"The largest change is {top.row}, at {top.ratio:.3f} times the time"
        if top.low != top.high:
            text += f" ({top.low:.3f} to {top.high:.3f})"
        parts.append(f"{text}, with {top.work}." if top.work else f"{text}.")
    return parts
