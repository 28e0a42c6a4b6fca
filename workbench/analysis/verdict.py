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
from workbench.core import channels, tolerances, wording
from workbench.core.check import Check, check_close, worst
from workbench.core.errors import RunWarning
from workbench.core.trace import Trace


def compare_outputs(
    found: Arrays | None, expected: Arrays | None, reference: Reference, tested: Adapter, criteria: Criteria
) -> dict[str, Check]:
    """Check each output. The result is empty where there is nothing to compare.

    With no stated tolerance, an output may err by its format's usual one, or by what emulating the format explains.
    """
    if not tested.has_values:
        return compare_shapes(tested.zeros(), expected, tested)
    if found is None or expected is None or not (found or expected):
        return {}
    criteria.require_known(expected)
    pairs = {name: tested.fitted(x, expected[name]) for name, x in _pairs(found, expected, tested).items()}
    if not pairs:
        return _miscounted(found, expected)
    if omitted := [name for name in expected if name not in pairs]:
        text = f"{wording.some(omitted)} of the reference's outputs was not compared, since {tested.name} lacks it"
        tested.notes.append(RunWarning("not_compared", text))
    if criteria.metric:
        return _by_metric(pairs, expected, criteria)

    checks = _check_each(pairs, expected, reference, tested, criteria)
    if not all(checks.values()) and (plain := _without_fast_path(expected, reference)):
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
    """Return what an output may err by without being emulated. A narrow format gets no more than bf16."""
    return min(tolerances.of(dtype).output, tolerances.DEFAULT)


def _by_metric(pairs: Arrays, expected: Arrays, criteria: Criteria) -> dict[str, Check]:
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
        emulation = reference.explaining(tested)
        if emulation is reference or not emulate:
            return {}
        return padding.outputs_without(emulation.outputs() or {}, expected, reference)

    checks = {}
    for name, x in padding.outputs_without(pairs, expected, reference).items():
        wanted = expected[name]
        stated = criteria.tolerance_of(name)
        limit = stated or max(usual_tolerance(tested.dtype), criteria.noise_at_pcc)
        check = check_output(x, wanted, limit)
        if not check and not stated and name in emulated():
            limit = max(limit, _explained(emulated()[name], wanted))
            check = check_output(x, wanted, limit)
            if min(limit, max(check.rel_l2 or 0, check.flipped or 0)) > tolerances.MOST:  # only a row may be lost
                check = check_output(x, wanted, tolerances.MOST)
        if check and channels.suspects(x, wanted, limit) and name in emulated():
            reason = channels.fault(x, wanted, limit, emulated()[name])
            check = dataclasses.replace(check, passed=not reason, reason=reason)
        checks[name] = criteria.with_pcc(check)
    return checks


def _without_fast_path(expected: Arrays, reference: Reference) -> Arrays | None:
    """Return the outputs off that path: torch's TransformerEncoder fills padding with zeros on it alone."""
    if not reference.has_fast_path:
        return None
    plain = reference.tapped_outputs()
    return {name: plain[name].reshape(x.shape) if name in plain else x for name, x in expected.items()}


def check_output(found: np.ndarray, wanted: np.ndarray, tolerance: float) -> Check:
    """Check one output. Rounding decides near ties, so a share of `tolerance` of its integers may differ."""
    if found.squeeze().shape == wanted.squeeze().shape:  # ttnn has no tensor of under two axes
        found = found.reshape(wanted.shape)
    check = check_close(found, wanted, tolerance)
    if check.flipped is None:
        return check
    passed = check.flipped <= tolerance
    return Check(passed, "" if passed else check.reason, flipped=check.flipped)


def _explained(emulated: np.ndarray, wanted: np.ndarray) -> float:
    """Return the tolerance that an emulation's output asks for."""
    check = check_close(emulated, wanted)
    if check.flipped is not None:
        return tolerances.EMULATION_FACTOR * check.flipped
    worst_slice = max(check.worst_row or 0, check.worst_channel or 0) / tolerances.SLICE_FACTOR
    errors = [check.rel_l2 or 0, worst_slice]
    if check.rel_l2 is not None and channels.fault(emulated, wanted, tolerances.DEFAULT):  # the format loses one
        errors += [error / tolerances.CHANNEL_FACTOR for error in channels.suspects(emulated, wanted, 0).values()]
    return tolerances.EMULATION_FACTOR * max(errors)


def _pairs(found: Arrays, expected: Arrays, tested: Adapter) -> Arrays:
    """Return the port's outputs under the reference's names: by name where they share them, or else in order."""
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
