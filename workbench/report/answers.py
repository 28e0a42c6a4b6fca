"""Did the answers change? Two runs' kept outputs, set against each other."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from workbench.backends.adapter import output_name
from workbench.core import kept, record, tolerances, wording
from workbench.core.check import Check, check_close, worst
from workbench.core.errors import WorkbenchError
from workbench.core.record import Record
from workbench.report import comparable

WIDE = ("float32", "float64", "complex64", "complex128")


@dataclasses.dataclass(frozen=True)
class Answer:
    label: str
    verdict: str  # unchanged, changed or not comparable
    reason: str


def compare(a: Record, b: Record, tolerance: float | None = None) -> list[Answer]:
    """One for each label under which a run kept outputs. By default the tolerance follows each tensor's format."""
    before = _kept(a)
    after = _kept(b)
    renamed = _renamed(a, b)
    found = []
    for label in before:
        other = renamed.get(label, label)
        name = label if other == label else f"{label} to {other}"
        if other not in after:
            found.append(Answer(name, "not comparable", "only A kept them"))
            continue
        try:
            old = kept.load(Path(a["folder"]), before[label])
            new = kept.load(Path(b["folder"]), after[other])
        except WorkbenchError as error:
            found.append(Answer(name, "not comparable", str(error)))
        else:
            found.append(judge(name, old, new, tolerance))
    return found


def _kept(run: Record) -> dict[str, Any]:
    """Return a run's kept outputs by their rows' names. Some stored runs have them under the key's bare values."""
    key = run.get("row_key") or ()
    names = {
        " ".join(str(row[x]) for x in key if row.get(x) is not None): record.label(row, key) for row in run["rows"]
    }
    return {names.get(label) or label: outputs for label, outputs in (run.get("outputs") or {}).items()}


def _renamed(a: Record, b: Record) -> dict[str, str]:
    """A label may hold the precision that is under test. Its match follows the rows', or is the only one left."""
    before = _kept(a)
    after = _kept(b)
    lost = [label for label in before if label not in after]
    gained = [label for label in after if label not in before]
    if len(lost) == len(gained) == 1:
        return {lost[0]: gained[0]}
    paired = {pair.label for pair in comparable.pairs(a, b)}
    return {old: new for old in lost for new in gained if f"{old} to {new}" in paired}


def judge(label: str, old: dict[str, kept.Kept], new: dict[str, kept.Kept], tolerance: float | None) -> Answer:
    if old.keys() != new.keys():
        places = wording.some(_name(path) or "the output" for path in sorted(old.keys() ^ new.keys()))
        return Answer(label, "changed", f"only one side has {places}")
    checks = {}
    for path, tensor in old.items():
        if (tensor.digest, tensor.shape) != (new[path].digest, new[path].shape):
            checks[_name(path)] = _check(tensor, new[path], tolerance)
    if not checks:
        return Answer(label, "unchanged", "identical")
    check = worst(checks)
    if not check.passed:
        return Answer(label, "changed", check.reason)
    reason = f"within the tolerance, at a relative L2 error of {check.rel_l2 or 0:.3g}"
    if any(tensor.sampled for tensor in old.values()):
        reason += " on a sample"
    return Answer(label, "unchanged", reason)


def _name(path: str) -> str:
    """Name one of several outputs. A model's only one has no name."""
    return f"output {name}" if (name := output_name(path)) else ""


def _check(old: kept.Kept, new: kept.Kept, tolerance: float | None) -> Check:
    if old.shape != new.shape:
        return Check(False, f"the shape went from {old.shape} to {new.shape}")
    if tolerance is None:
        tolerance = tolerances.of("float32").output if old.dtype in WIDE and new.dtype in WIDE else tolerances.CHANGE
    check = check_close(new.values, old.values, tolerance)
    if not check.passed or old.norms is None or new.norms is None:
        return check
    if old.values.dtype == new.values.dtype and old.values.dtype.kind in "biu":
        return Check(False, "integers differ outside the sample")
    typical = np.median(old.norms)
    slack = tolerance * typical if np.isfinite(typical) else 0
    if not np.allclose(new.norms, old.norms, rtol=tolerances.SLICE_FACTOR * tolerance, atol=slack):
        return Check(False, "values differ outside the sample")
    return check


def failure(answers: list[Answer]) -> str | None:
    """Why `--fail-on-change` fails, if it does."""
    if not answers:
        return "A kept no outputs, so a change in the answers cannot be ruled out"
    for answer in answers:
        if answer.verdict != "unchanged":
            state = "changed" if answer.verdict == "changed" else "could not be compared"
            return f"the outputs of {answer.label} {state}: {answer.reason}"
    return None


def sentence(answers: list[Answer]) -> str:
    if not answers:
        return "A kept no outputs, so the answers were not compared."
    if problem := failure(answers):
        return f"{problem[0].upper()}{problem[1:]}."
    return "The answers are unchanged."
