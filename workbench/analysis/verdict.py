"""Compare a port's outputs with its reference's. It is the same for every kind of port."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping

import numpy as np

from workbench.analysis import padding
from workbench.analysis.criteria import METRIC, Criteria
from workbench.backends import dumps
from workbench.backends.adapter import IN_OBJECT, Adapter, Arrays, Reference
from workbench.core import tolerances, wording
from workbench.core.check import Check, check_close, errors_of, lost_slice, worst
from workbench.core.errors import RunWarning
from workbench.core.trace import Trace


def compare_outputs(
    found: Arrays | None, expected: Arrays | None, reference: Reference, tested: Adapter, criteria: Criteria
) -> dict[str, Check]:
    """Check each output. The result is empty where there is nothing to compare.

    With no stated tolerance, an output's limit is its format's usual one, or what emulating the format explains.
    """
    if not tested.has_values:
        return compare_shapes(tested.zeros(), expected, tested)
    if found is None or expected is None or not (found or expected):
        return {}
    criteria.require_known(expected)
    pairs = paired(found, expected, tested)
    if not pairs and not tested.may_omit_outputs:
        return _miscounted(found, expected)
    return _compared(pairs, expected, reference, tested, criteria) | _omitted(pairs, expected, tested, criteria)


def paired(found: Arrays, expected: Arrays, tested: Adapter) -> Arrays:
    """Return the port's outputs under the reference's names, and in its layouts."""
    return {name: tested.fitted(x, expected[name]) for name, x in _pairs(found, expected, tested).items()}


def _omitted(pairs: Arrays, expected: Arrays, tested: Adapter, criteria: Criteria) -> dict[str, Check]:
    """Leave undecided each output that the port lacks. What a cache holds is no output that a port must give."""
    omitted = [name for name in expected if name not in pairs]
    excused = [name for name in omitted if pairs and (IN_OBJECT in name or criteria.leaves_out(name))]
    if excused:
        text = f"{wording.some(excused)} of the reference's outputs was not compared, since {tested.name} lacks it"
        tested.notes.append(RunWarning("not_compared", text))
    advice = "name those that matter in tolerance" if pairs else "give it the reference's name, with tap_names"
    reason = f"it was not compared, since {tested.name} lacks it: {advice}"
    reason = reason if len(expected) > 1 else f"the output {reason.removeprefix('it ')}"
    return {name: Check(False, reason, undecided=True) for name in omitted if name not in excused}


def _compared(
    pairs: Arrays, expected: Arrays, reference: Reference, tested: Adapter, criteria: Criteria
) -> dict[str, Check]:
    if not pairs:
        return {}
    if criteria.metric:
        return by_metric(pairs, expected, criteria)

    checks = _check_each(pairs, expected, reference, tested, criteria)
    if any(check.status == "wrong" for check in checks.values()) and (plain := _without_fast_path(expected, reference)):
        again = _check_each(pairs, plain, reference, tested, criteria, emulate=False)
        if all(again.values()):
            text = "the reference gives other outputs on torch's fast path, so it was compared without that path"
            tested.notes.append(RunWarning("fast_path", text))
            checks = again
    return checks


def compare_shapes(found: Arrays | None, expected: Arrays | None, tested: Adapter) -> dict[str, Check]:
    """Return a failed check for each output of a wrong shape. Right shapes pass nothing, since no value is known."""
    if not found or not expected:
        return {}
    pairs = _pairs(found, expected, tested)
    if not pairs:
        return _miscounted(found, expected)
    checks = {}
    for name, x in pairs.items():
        if tested.fitted(x, expected[name]).squeeze().shape != expected[name].squeeze().shape:
            checks[name] = Check(False, f"its shape is {x.shape}, and the reference's {expected[name].shape}")
    return checks


def _miscounted(found: Arrays, expected: Arrays) -> dict[str, Check]:
    return {"": Check(False, f"it gives {wording.plural(len(found), 'tensor')}, and the reference {len(expected)}")}


def worst_output(checks: Mapping[str, Check]) -> Check | None:
    """Return the worst output's Check, whose reason names it if there are several."""
    if not checks:
        return None
    labels = {name: name if name == METRIC else f"output {name}" for name in checks}
    return worst({labels[name] if len(checks) > 1 else "": check for name, check in checks.items()})


def with_replay(check: Check | None, trace: Trace) -> Check | None:
    """Fail a port whose trace does not compute what its function does."""
    if trace.check is None or trace.check.passed or (check is not None and not check.passed):
        return check
    return Check(False, f"a replay on a second input differs from eager ({trace.check.reason})")


def usual_tolerance(dtype: str) -> float:
    """Return the error that an output may have without being emulated. A narrow format gets no more than bf16."""
    return min(tolerances.of(dtype).output, tolerances.DEFAULT)


def by_metric(pairs: Arrays, expected: Arrays, criteria: Criteria) -> dict[str, Check]:
    """Let the metric decide. Each output still has its figures, and may not be NaN or miss a stated PCC."""
    checks = {}
    for name, x in pairs.items():
        figures = check_close(x, expected[name], math.inf)
        is_nan = x.dtype.kind == "f" and bool(np.isnan(x).any())
        checks[name] = figures if is_nan else criteria.with_pcc(dataclasses.replace(figures, passed=True, reason=""))
    return checks | {METRIC: criteria.by_metric(pairs, expected)}


def _check_each(
    pairs: Arrays, expected: Arrays, reference: Reference, tested: Adapter, criteria: Criteria, emulate: bool = True
) -> dict[str, Check]:
    @functools.cache
    def emulated() -> Arrays:
        emulation = reference.emulate_like(tested)
        if emulation is reference or not emulate:
            return {}
        return padding.outputs_without(emulation.outputs() or {}, expected, reference)

    checks = {}
    for name, x in padding.outputs_without(pairs, expected, reference).items():
        wanted = expected[name]
        if limit := criteria.tolerance_of(name) or criteria.noise_at_pcc:
            checks[name] = criteria.with_pcc(within(x, wanted, limit))
            continue
        check = check_output(x, wanted, criteria.bound or criteria.slack * usual_tolerance(tested.dtype))
        if not check and name in emulated():
            explained = max(usual_tolerance(tested.dtype), _explained(emulated()[name], wanted))
            limit = criteria.bound or criteria.slack * explained
            check = check_output(x, wanted, limit, emulated()[name])
        checks[name] = check if criteria.bound or criteria.pcc else _good_enough(check, x, wanted)
        checks[name] = criteria.with_pcc(checks[name])
    return checks


def _good_enough(check: Check, found: np.ndarray, wanted: np.ndarray) -> Check:
    """Leave undecided an output that is faithful to its format, and may yet be of no use."""
    if not check.passed:
        return check
    advice = "which its format explains: give tolerance, pcc or metric to say whether that will do"
    if (check.rel_l2 or 0) > tolerances.LARGE:
        reason = f"its output has an error of {wording.share(check.rel_l2 or 0)}, {advice}"
        return dataclasses.replace(check, passed=False, undecided=True, reason=reason)
    if check.rel_l2 and (lost := lost_slice(found.reshape(wanted.shape), wanted)):
        return dataclasses.replace(check, passed=False, undecided=True, is_lost=True, reason=f"{lost}, {advice}")
    return check


def _without_fast_path(expected: Arrays, reference: Reference) -> Arrays | None:
    """Return the outputs off that path: torch's TransformerEncoder fills padding with zeros on it alone."""
    if not reference.has_fast_path:
        return None
    plain = reference.tapped_outputs()
    return {name: plain[name].reshape(x.shape) if name in plain else x for name, x in expected.items()}


def check_output(found: np.ndarray, wanted: np.ndarray, tolerance: float, emulated: np.ndarray | None = None) -> Check:
    """Check one output. Rounding decides near ties, so a share of `tolerance` of its integers may differ."""
    if found.squeeze().shape == wanted.squeeze().shape:  # ttnn has no tensor of under two axes
        found = found.reshape(wanted.shape)
    check = dataclasses.replace(check_close(found, wanted, tolerance, emulated=emulated), limit=tolerance)
    if check.flipped is None:
        return check
    passed = check.flipped <= tolerance
    fields = {"flipped": check.flipped, "first_difference": check.first_difference, "limit": tolerance}
    return Check(passed, "" if passed else check.reason, **fields)  # type: ignore[arg-type]


def within(found: np.ndarray, wanted: np.ndarray, limit: float) -> Check:
    """Hold an output to a limit that the user has stated, and to nothing else."""
    check = check_output(found, wanted, limit)
    if check.rel_l2 is not None and check.rel_l2 <= limit:
        return dataclasses.replace(check, passed=True, reason="")
    return check


def _explained(emulated: np.ndarray, wanted: np.ndarray) -> float:
    """Return the tolerance that an emulation's output asks for. No format explains that the answer is lost."""
    check = errors_of(emulated, wanted)
    if check.flipped is not None:  # more than that must be shown to come from a near tie
        return min(tolerances.EMULATION_FACTOR * check.flipped, tolerances.LARGE)
    return min(tolerances.EMULATION_FACTOR * (check.rel_l2 or 0), tolerances.MOST)


def _pairs(found: Arrays, expected: Arrays, tested: Adapter) -> Arrays:
    """Pair the port's outputs with the reference's: by name where they share them, or else in order."""
    if found.keys() == expected.keys() or (tested.may_omit_outputs and found.keys() <= expected.keys()):
        return found
    for names in (list(expected), [name for name in expected if IN_OBJECT not in name]):
        if len(names) == len(found):
            is_ordered = all(name.partition(".")[0].isdigit() for name in names)
            values = list(found.values())
            return dict(zip(names, values, strict=True)) if is_ordered else _by_values(values, expected, names, tested)
    return {}


def _by_values(values: list[np.ndarray], expected: Arrays, names: list[str], tested: Adapter) -> Arrays:
    """Pair unnamed outputs with a dict's, in order. If a swap would bring them far nearer, that is an open question."""

    def distance(x: np.ndarray, name: str) -> float:
        x = tested.fitted(x, expected[name])
        return dumps.distance(x, expected[name]) if x.shape == expected[name].shape else math.inf

    pairs = dict(zip(names, values, strict=True))
    far = [name for name in names if len(names) > 1 and distance(pairs[name], name) > tolerances.MOST]
    for name, other in itertools.permutations(far, 2):
        if distance(pairs[other], name) < tolerances.LARGE < distance(pairs[name], name):
            tested.open_question = f"its outputs have no names, and {other} is where {name} should be: name them"
    return pairs
