"""Before against after: a verdict for each row of two runs."""

import dataclasses
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench.core import interleave, record, wording
from workbench.core.host import files, provenance
from workbench.core.interleave import MIN_PROCESSES
from workbench.core.record import Record, Row
from workbench.report import comparable, headline, legacy, profile_gate, runs
from workbench.report.comparable import Pair

MIN_EFFECT = 0.05
ONE_ROUND_SPREAD = 0.25  # how much two processes of one program may differ on a shared host
CLEAR_GAP = 1.1  # between the slowest round of A and the fastest of B
ACCURACY = ("rel_l2", "cosine", "pcc", "cos_vs_fp32_ref", "maxdiff_vs_ref", "rel_max_diff", "token_flip_share")
WHOLE_RUN = "the run"  # the label of a verdict that is of no one row
# Parameters that say how long to measure or where to store, and not what is run.
INCIDENTAL = ("policy", "out", "reps", "warmup", "budget_s", "rounds", "profile", "target", "cache_root")


@dataclasses.dataclass
class Verdict:
    row: str
    verdict: str  # slower, faster, same, ambiguous or not comparable
    a_ms: float | None = None
    b_ms: float | None = None
    ratio: float | None = None  # B's time over A's
    low: float | None = None
    high: float | None = None
    provisional: bool = False
    result: str = ""  # whether it is right: "still right", "now right", "newly wrong" and so on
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
        """Whether it fails the gate on what was measured, and not for want of a verdict."""
        is_beyond_noise = not self.too_few or (self.low or 0) > 1 + ONE_ROUND_SPREAD
        return (self.verdict == "slower" and is_beyond_noise) or self.newly_wrong or self.lost

    @property
    def failure(self) -> str | None:
        """Why it fails `--fail-on-regression`, if it does. What could not be judged does not pass."""
        if self.verdict == "slower":
            return "it is slower" if self.regression else None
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
    """Judge the model under test, and then each row that has a time, or whose state or accuracy changed."""
    blocked = comparable.obstacles(a, b)
    pairs = _pairs(a, b, blocked)
    tested = _under_test(a, b, pairs)
    same_code = has_same_code(a, b)
    unfinished = _unfinished(a, b)
    verdicts = []
    for pair in sorted(pairs, key=lambda pair: pair is not tested):
        if pair.a is None or pair.b is None:
            verdict = _unmatched(pair, unfinished or "; ".join(blocked))
        else:
            verdict = judge_row(pair.label, pair.a, pair.b, min_effect, blocked, same_code)
        if pair is tested or _is_news(verdict, pair):
            verdicts.append(verdict)
    if tested is None:  # what matters most leads
        verdicts.sort(key=lambda verdict: (not verdict.failure, not verdict.a_ms, verdict.verdict == "same"))

    if unfinished and not any(verdict.newly_wrong or verdict.failure == unfinished for verdict in verdicts):
        verdicts.append(Verdict(WHOLE_RUN, "not comparable", unjudged=True, reason=unfinished))
    if (problem := _nothing_matched(a, b, pairs, blocked)) and not any(verdict.failure for verdict in verdicts):
        verdicts.append(Verdict(WHOLE_RUN, "not comparable", unjudged=True, reason=problem))
    return verdicts


def _under_test(a: Record, b: Record, pairs: list[Pair]) -> Pair | None:
    """Find the pair that holds B's headline, or else A's, or else a profile's whole pass."""
    before, after = headline.own_row(a), headline.own_row(b)
    found = [pair for pair in pairs if after and pair.b is after]
    found += [pair for pair in pairs if before and pair.a is before]
    found += [pair for pair in pairs if pair.label == profile_gate.WHOLE]
    return found[0] if found else None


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


def _unmatched(pair: Pair, cause: str) -> Verdict:
    """`cause` is why B lacks a row, where that is known."""
    verdict = Verdict(pair.label, "not comparable")
    if pair.b is not None:
        verdict.b_ms = record.time_ms(pair.b)
        verdict.reason = "only in B" if pair.b["status"] == "ok" else f"only in B, where it is {pair.b['status']}"
        verdict.result = _result({}, pair.b)
        verdict.newly_wrong = pair.b["status"] in record.FAILING
    elif pair.a is not None:
        verdict.a_ms = record.time_ms(pair.a)
        verdict.reason = cause or "only in A"
        verdict.unjudged = verdict.a_ms is not None and not profile_gate.is_profiled(pair.a)
    return verdict


def judge_row(
    label: str, a: Row, b: Row, min_effect: float = MIN_EFFECT, blocked: Sequence[str] = (), same_code: bool = False
) -> Verdict:
    """`blocked` holds the obstacles between the two runs."""
    verdict = Verdict(label, "not comparable", record.time_ms(a), record.time_ms(b))
    verdict.result = _result(a, b)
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


def _result(a: Row, b: Row) -> str:
    """Say whether B's row is right, and whether that is new. Nothing is said of a row that was not checked."""
    failed = a.get("status") in record.FAILING
    if b["status"] in ("wrong", "undecided"):
        return f"{'still' if a.get('status') == b['status'] else 'newly'} {b['status']}"
    if b["status"] in record.FAILING:
        return "still failing" if failed else "newly failing"
    if b["status"] != "ok" or not headline.is_checked(b):
        return ""
    if failed:
        return "now right"
    return "still right" if headline.is_checked(a) else "right"


def times_ms(row: Row) -> list[float]:
    """Return the times that show a row's spread: its rounds' medians, or with too few, the replays about each."""
    ms = record.time_ms(row)
    assert ms
    rounds = row.get("rounds_ms") or [ms]
    if len(rounds) >= MIN_PROCESSES:
        return rounds
    replays = row.get("samples_ms") or [row.get("ci_low_ms") or ms, ms, row.get("ci_high_ms") or ms]
    replays = [max(replay, 1e-9) for replay in replays]
    middle = statistics.median(replays)
    return [replay / middle * median for median in rounds for replay in replays]


def _judge_times(verdict: Verdict, a: Row, b: Row, min_effect: float) -> None:
    rounds = [len(row.get("rounds_ms") or ()) for row in (a, b)]
    if any(len(row.get("samples_ms") or ()) == 1 and count < 2 for row, count in zip((a, b), rounds, strict=True)):
        verdict.reason = "one sample gives no verdict: raise reps or budget_s"
        verdict.unjudged = True
        return
    before, after = times_ms(a), times_ms(b)
    ratio = interleave.time_ratio(before, after)
    verdict.a_ms = statistics.median(before)
    verdict.b_ms = statistics.median(after)
    verdict.ratio, verdict.low, verdict.high = ratio
    verdict.provisional = min(rounds) < MIN_PROCESSES
    verdict.too_few = verdict.provisional and not profile_gate.is_profiled(a)
    verdict.least_seen = max(min_effect, ratio.value / ratio.low * (1 + verdict.too_few * ONE_ROUND_SPREAD) - 1)
    verdict.verdict = ratio.verdict(min_effect)
    # Among so few rounds, one slow one widens the interval until it hides any change.
    if verdict.verdict == "ambiguous" and not verdict.provisional and min(after) > CLEAR_GAP * max(before):
        verdict.reason = "every round of B is slower than every round of A, but they vary too much to settle it"
        verdict.unjudged = True
    if "noise_ms" in a and verdict.verdict != "same" and profile_gate.within_noise(a, b):
        verdict.verdict = "ambiguous"
        verdict.reason = "the change is within the profiles' own noise"
    elif "noise_ms" in a and a.get("ops") != b.get("ops"):
        verdict.reason = f"from {a['ops']:,} ops to {b['ops']:,}"


def has_same_code(a: Record, b: Record) -> bool:
    """Whether nothing but the policy tells the two runs apart."""

    def facts(run: Record) -> list[object]:
        environment = run.get("environment") or {}
        settings = {name: value for name, value in (run.get("params") or {}).items() if name not in INCIDENTAL}
        code = [run["implementation"], (run.get("source") or {}).get("commit"), environment.get("commit")]
        return [*code, environment.get("versions"), settings]

    return facts(a) == facts(b)


def is_same_commit(a: Record, b: Record) -> bool:
    """Tell whether two runs are of one commit, with no uncommitted change or setting that could tell them apart."""
    commit = provenance.commit_of(a)
    if not commit or commit.endswith("-dirty"):
        return False
    return has_same_code(a, b) and a["params"].get("policy") == b["params"].get("policy")


def _unfinished(a: Record, b: Record) -> str | None:
    """B may have failed as A did, on rows that are wrong in both. Any other bad end counts against it."""
    if b["status"] == "ok":
        return None
    if a["status"] == b["status"] == "failed" and any(row["status"] in record.FAILING for row in b["rows"]):
        return None
    ending = "B did not finish" if b["status"] == "running" else f"B {b['status']}"
    return f"{ending}: {b['error']}" if b.get("error") else ending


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
