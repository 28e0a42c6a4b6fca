"""Before against after: a verdict for each row of two runs."""

import dataclasses
import math
import statistics
from pathlib import Path
from typing import Any

from workbench import files, interleave, record, timing
from workbench.errors import WorkbenchError, one_line
from workbench.record import Record, Row

MIN_EFFECT = 0.05
MIN_PROCESSES = 3
PRECISION = ("policy", "dtype", "variant")
ACCURACY = ("rel_l2", "cosine", "pcc", "cos_vs_fp32_ref", "maxdiff_vs_ref", "rel_max_diff", "token_flip_share")


@dataclasses.dataclass
class Verdict:
    row: str
    verdict: str  # faster, slower, same, ambiguous or not comparable
    a_ms: float | None = None
    b_ms: float | None = None
    ratio: float | None = None  # B's time over A's
    low: float | None = None
    high: float | None = None
    provisional: bool = False
    newly_wrong: bool = False
    accuracy: str = ""
    reason: str = ""

    @property
    def regression(self) -> bool:
        return self.verdict == "slower" or self.newly_wrong


def read(path: Path) -> Record:
    """A run folder, a record.json, or the JSON of the original denoise benchmark."""
    if path.suffix == ".json" and path.is_file() and path.stat().st_size < files.MAX_TEXT_BYTES:
        data = files.read_data(path, dict[str, Any])
        if "stages" in data and data.get("schema") != record.SCHEMA:
            try:
                return _from_original(data, path)
            except (KeyError, TypeError, AttributeError, ValueError) as error:
                raise WorkbenchError(f"{path} is not a gr00t-tt-perf/1 result: {one_line(error)}") from None
    return record.load(path)


def _from_original(data: dict[str, Any], path: Path) -> Record:
    """What that file does not say is None, which is assumed to match. The original ran at true size, on Tenstorrent."""
    stage, meta, args, device = (
        data["stages"]["denoise"],
        data.get("meta") or {},
        data.get("args") or {},
        data.get("device") or {},
    )
    row = {
        "policy": args.get("policy"),
        "dtype": stage.get("dtype"),
        "numerics": "native",
        "status": "ok",
        "clock": "host",
    }
    row |= {"median_ms": stage["value"] and float(stage["value"]), "samples_ms": meta.get("samples_ms")}
    given = {name: args[name] for name in ("size", "trace_layout", "layout") if args.get(name)}
    return {
        "study": "denoise",
        "id": path.name,
        "status": "ok",
        "device": device if "kind" in device else {"kind": "tt", "mode": "none" if data.get("dry_run") else "real"},
        "implementation": data.get("implementation"),
        "weights": meta.get("weights"),
        "work": {"size": "full", "version": data["version"]} | given,
        "row_key": ["policy", "dtype", "numerics"],
        "rows": [row],
    }


def identity(run: Record) -> dict[str, Any]:
    """What must be equal for two times to be compared. A port's commit may differ: that is the change under test."""
    device = run["device"]
    weights = run["weights"]
    implementation = run["implementation"] and run["implementation"].partition("@")[0]
    if implementation == (run.get("source") or {}).get("file"):  # a user's own study, whose file may be copied
        implementation = None
        weights = weights if weights and weights.startswith("checkpoint") else None
    return {
        "study": run["study"],
        "device kind": device.get("kind"),
        "device": device.get("name"),
        "device mode": device.get("kind") and device.get("mode"),  # a run may fail before it has a device
        "implementation": implementation,
        "model weights": weights and weights.rpartition("(")[2].rstrip(")"),  # a checkpoint's fingerprint, not its path
    } | {name if name in ("size", "model") else f"model ({name})": str(value) for name, value in run["work"].items()}


def obstacles(a: Record, b: Record) -> list[str]:
    ours, theirs = identity(a), identity(b)
    found = [
        f"another {name}: {value} against {theirs[name]}"
        for name, value in ours.items()
        if None not in (value, theirs.get(name)) and value != theirs[name]
    ]
    if any(text.startswith("another device:") for text in found):  # which says it all
        found = [text for text in found if not text.startswith("another device ")]
    for side, run in (("A", a), ("B", b)):
        if observers := (run["device"].get("facts") or {}).get("observers"):
            found.append(f"{side} was timed under {', '.join(observers)}")
    return found


def compare(a: Record, b: Record, min_effect: float = MIN_EFFECT) -> list[Verdict]:
    blocked = "; ".join(obstacles(a, b))
    # A field that one side never fills, as the original's dtype, cannot tell rows apart.
    key = [name for name in b["row_key"] if all(any(r.get(name) is not None for r in run["rows"]) for run in (a, b))]
    before, after = record.by_label(a["rows"], key), record.by_label(b["rows"], key)
    _pair_precisions(before, after, key)
    verdicts = []
    for label in before | after:
        if label in before and label in after:
            verdicts.append(_judge(label, before[label], after[label], blocked, min_effect))
        else:
            lost = label in before and before[label]["status"] == "ok" and b["status"] in ("crashed", "failed")
            reason = blocked or (
                f"B {b['status']} without this row" if lost else f"only in {'A' if label in before else 'B'}"
            )
            verdicts.append(Verdict(label, "not comparable", newly_wrong=lost and not blocked, reason=reason))
    if a["status"] == "ok" and b["status"] in ("crashed", "failed") and not any(v.newly_wrong for v in verdicts):
        verdicts.append(
            Verdict("the run", "not comparable", newly_wrong=True, reason=f"B {b['status']}: {b.get('error')}")
        )
    return verdicts


def _pair_precisions(before: dict[str, Row], after: dict[str, Row], key: list[str]) -> None:
    """If each side has one timed row left over, and they differ only in precision, that is the change under test."""
    left = [
        [k for k, row in ours.items() if k not in theirs and record.time_ms(row)]
        for ours, theirs in ((before, after), (after, before))
    ]
    if key and all(len(labels) == 1 for labels in left):
        (old,), (new,) = left
        if all(before[old].get(name) == after[new].get(name) for name in key if name not in PRECISION):
            before[f"{old} to {new}"], after[f"{old} to {new}"] = before.pop(old), after.pop(new)


def _judge(label: str, a: Row, b: Row, blocked: str, min_effect: float) -> Verdict:
    result = Verdict(label, "not comparable", record.time_ms(a), record.time_ms(b), accuracy=_accuracy_change(a, b))
    result.newly_wrong = b["status"] in record.FAILING and a["status"] not in record.FAILING
    differing = [(what, a.get(name), b.get(name)) for what, name in (("clock", "clock"), ("size", "flops"))]
    reasons = [blocked, *(f"another {what}: {x} against {y}" for what, x, y in differing if x and y and x != y)]
    reasons += ["one was timed with cold caches" * (bool(a.get("cold")) != bool(b.get("cold")))]
    reasons += [f"{side} is {row['status']}" for side, row in (("A", a), ("B", b)) if row["status"] != "ok"]
    reasons += [
        f"{side} was timed under {row['observers']}" for side, row in (("A", a), ("B", b)) if row.get("observers")
    ]
    if any(reasons) or not (result.a_ms and result.b_ms):
        result.reason = "; ".join(filter(None, reasons)) or "not timed"
        return result

    rounds = [row.get("rounds_ms") or [ms] for row, ms in ((a, result.a_ms), (b, result.b_ms))]
    result.a_ms, result.b_ms = map(statistics.geometric_mean, rounds)
    result.ratio, result.provisional = result.b_ms / result.a_ms, min(map(len, rounds)) < MIN_PROCESSES
    if result.provisional:
        (a_low, a_high), (b_low, b_high) = _span(a, rounds[0]), _span(b, rounds[1])
        result.low, result.high = b_low / a_high, b_high / a_low
    else:
        margin = _welch_margin(*rounds)
        result.low, result.high = result.ratio / margin, result.ratio * margin
    result.verdict = interleave.verdict(result.ratio, result.low, result.high, min_effect)
    return result


def _span(row: Row, rounds: list[float]) -> tuple[float, float]:
    """The median's interval within one process, widened to take in every process."""
    ends = [*rounds, *(timing.median_interval(row["samples_ms"]) if row.get("samples_ms") else ())]
    return max(min(ends), 1e-9), max(ends)


def _welch_margin(a_ms: list[float], b_ms: list[float]) -> float:
    """The factor either side of the ratio, by Welch's t on the logarithms of the processes' medians."""
    from scipy.special import stdtrit

    parts = [(statistics.variance(map(math.log, side)) / len(side), len(side) - 1) for side in (a_ms, b_ms)]
    variance = sum(v for v, _ in parts)
    if variance < 1e-24:
        return 1.0
    freedom = variance**2 / sum(v**2 / n for v, n in parts)
    return math.exp(stdtrit(freedom, (1 + interleave.CONFIDENCE) / 2) * math.sqrt(variance))


def _accuracy_change(a: Row, b: Row) -> str:
    pairs = [(name, a.get(name), b.get(name)) for name in ACCURACY]
    return ", ".join(
        f"{name} {x:.6g} to {y:.6g}"
        for name, x, y in pairs
        if isinstance(x, int | float) and isinstance(y, int | float) and f"{x:.6g}" != f"{y:.6g}"
    )


def sentence(a: Record, b: Record, verdicts: list[Verdict]) -> str:
    kinds = ("slower", "faster", "same", "ambiguous", "not comparable")
    counts = {kind: sum(v.verdict == kind for v in verdicts) for kind in kinds}
    counts["newly wrong"] = sum(v.newly_wrong for v in verdicts)
    parts = [f"B against A: {', '.join(f'{n} {kind}' for kind, n in counts.items() if n) or 'no rows'}."]
    if changes := [v for v in verdicts if v.verdict in kinds[:2]]:
        top = max(changes, key=lambda v: abs(math.log(v.ratio or 1)))
        parts.append(
            f"The largest change is {top.row}, at {top.ratio:.3f} times the time ({top.low:.3f} to {top.high:.3f})."
        )
    if blocked := obstacles(a, b):
        parts.append(f"The runs differ: {'; '.join(blocked)}.")
    if any(v.provisional for v in verdicts):
        parts.append(
            f"This is provisional: a side has fewer than {MIN_PROCESSES} processes; use rounds={MIN_PROCESSES}."
        )
    if None in (a["implementation"], b["implementation"]) and not blocked:
        parts.append("The original's JSON names no implementation or card; they are assumed to match.")
    return " ".join(parts)
