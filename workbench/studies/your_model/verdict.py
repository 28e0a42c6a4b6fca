"""Is the tested side right, and if not, where does it first go wrong? The same for every kind of side."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from workbench import accuracy, hardware, localise, masks, moved_work, wording
from workbench.accuracy import Check, check_close
from workbench.errors import RunWarning, WorkbenchError
from workbench.record import Row
from workbench.studies.your_model import padding, precision
from workbench.studies.your_model.sides import IN_OBJECT, ROOT, Arrays, Reference, Side

# By the format of the activations: the least error that a module is expected to have, and the output's least tolerance.
ROUNDING = {precision.REORDERED: 1.5e-6, "float32": 1.5 * 2.0**-11, "fp16": 1.5 * 2.0**-11, "bf16": 1.5 * 2.0**-8}
TOLERANCE = {"float32": 1e-4, "tf32": 0.005, "fp16": 0.005}
FACTOR = 4  # a module may be many ops, each of which rounds; the emulation rounds once
ROOM = 3  # the output may err this many times as much as the emulation's
LARGE_ERROR = 0.1  # one that the format explains, and of which the user is still warned
MOST_TOLERANCE = 0.5  # beyond this no format explains an error: the answer is lost


def check_outputs(
    found: Arrays | None, expected: Arrays | None, reference: Reference, tested: Side, tolerance: float | None = None
) -> Check | None:
    """That of the worst output; None where there is nothing to compare.

    With no `tolerance`, an output may err by its format's usual tolerance, or by what emulating the format explains.
    """
    if found is None or expected is None or not (found or expected):
        return None
    pairs = _pairs(found, expected, tested.may_omit_outputs)
    if not pairs:
        return Check(False, f"it gives {wording.plural(len(found), 'tensor')}, and the reference {len(expected)}")
    if omitted := [name for name in expected if name not in pairs]:
        text = f"{wording.some(omitted)} of the reference's outputs was not compared, since {tested.name} lacks it"
        tested.notes.append(RunWarning("not_compared", text))

    if padding.find(reference.named_inputs()) is not None:
        tested.notes.append(RunWarning("padding", "the places that the input's mask marks as padding are not compared"))

    check = _worst_output(pairs, expected, reference, tested, tolerance)
    if not check.passed and (plain := _without_fast_path(expected, reference)):
        again = _worst_output(pairs, plain, reference, tested, tolerance or usual_tolerance(tested.dtype))
        if again.passed:
            text = "the reference gives other outputs on torch's fast path, so it was compared without that path"
            tested.notes.append(RunWarning("fast_path", text))
            check = again
    if tolerance is None and check.passed and (check.rel_l2 or 0) > LARGE_ERROR:
        text = (
            f"{tested.name} errs by {check.rel_l2:.0%}, which rounding explains; give tolerance to set your own limit"
        )
        tested.notes.append(RunWarning("large_error", text))
    return check


def usual_tolerance(dtype: str) -> float:
    return TOLERANCE.get(dtype, accuracy.TOLERANCE)


def _worst_output(
    pairs: Arrays, expected: Arrays, reference: Reference, tested: Side, tolerance: float | None
) -> Check:
    pairs = padding.outputs_without(pairs, expected, reference)
    usual = tolerance or usual_tolerance(tested.dtype)
    checks = {name: check_output(x, expected[name], usual) for name, x in pairs.items()}
    if tolerance is None and not all(checks.values()):
        emulated = padding.outputs_without(reference.explaining(tested).outputs() or {}, expected, reference)
        for name in pairs.keys() & emulated.keys():
            explained = _explained(check_close(emulated[name], expected[name]))
            checks[name] = check_output(pairs[name], expected[name], min(max(usual, explained), MOST_TOLERANCE))
    return accuracy.worst({f"output {name}" if len(checks) > 1 else "": check for name, check in checks.items()})


def _without_fast_path(expected: Arrays, reference: Reference) -> Arrays | None:
    """torch's TransformerEncoder fills padding with zeros on its fast path alone."""
    if not reference.has_fast_path:
        return None
    plain = reference.tapped_outputs()
    return {name: plain[name].reshape(x.shape) if name in plain else x for name, x in expected.items()}


def check_output(found: np.ndarray, wanted: np.ndarray, tolerance: float) -> Check:
    """Rounding decides near ties, so of integers, such as labels, a share of `tolerance` may differ."""
    if found.squeeze().shape == wanted.squeeze().shape:  # ttnn has no tensor of under two axes
        found = found.reshape(wanted.shape)
    check = check_close(found, wanted, tolerance)
    if check.flipped is None:
        return check
    passed = check.flipped <= tolerance
    return Check(passed, "" if passed else check.reason, flipped=check.flipped)


def _explained(emulated: Check) -> float:
    if emulated.flipped is not None:
        return ROOM * emulated.flipped
    worst_slice = max(emulated.worst_row or 0, emulated.worst_channel or 0)
    return ROOM * max(emulated.rel_l2 or 0, worst_slice / accuracy.SLICE_FACTOR)


def _pairs(found: Arrays, expected: Arrays, may_omit: bool) -> Arrays:
    """The tested side's outputs, under the reference's names: by name where they share them, or else in order."""
    if found.keys() == expected.keys() or (may_omit and found.keys() <= expected.keys()):
        return found
    for names in (list(expected), [name for name in expected if IN_OBJECT not in name]):
        if len(names) == len(found):
            return dict(zip(names, found.values(), strict=True))
    return {}


def compare_taps(reference: Reference, tested: Side) -> list[Row]:
    """A row for each tap, with the status `wrong` on a module that errs more than its format explains.

    A port that can run in float32 is tried so first, where a wrong epsilon or GELU is not hidden by the rounding.
    """
    if not tested.has_values:
        return []
    _require_repeatable(reference)
    if tested is reference:
        return []
    rows = _compare_taps(reference, tested)
    settings = tested.other_settings(reference)
    for before, row in zip([{}, *rows], rows, strict=False):
        if row["tap"] in settings and row["status"] == "ok" and "moved_to" not in before:
            reason = f"{settings[row['tap']]}, though this input hides it"
            row |= {"status": "wrong", "reason": reason, "judged_in": None}
    return rows


def _compare_taps(reference: Reference, tested: Side) -> list[Row]:
    if wide := tested.in_float32(reference):
        rows = _localise(reference, *wide)
        if localise.first_bad(rows):
            return rows
        moved = {row["tap"]: row for row in rows if row.get("moved_to")}
        rows = _localise(reference, reference, tested, set(moved))
        return [moved.get(row["tap"], row) for row in rows]
    return _localise(reference, reference, tested)


def _require_repeatable(reference: Reference) -> None:
    if reference.repeatable:
        return
    taps = reference.tapped[0]
    hardware.require_memory(6 * sum(x.nbytes for x in taps.values()), "the taps")
    for name, again in reference.taps(reference, {}).items():
        same = np.array_equal(again, taps[name], equal_nan=again.dtype.kind in "fc")
        if not (same or check_close(again, taps[name], 1e-3)):
            raise WorkbenchError(
                f"{name} differs between two calls: make its noise, or its state, an input of the model"
            )
    reference.repeatable = True


def _localise(reference: Reference, exact: Reference, tested: Side, unused: set[str] | None = None) -> list[Row]:
    """The tested side runs once. `exact`, and its emulation in the tested side's formats, go on from those taps."""
    expected, origins = reference.tapped
    found = {tap: x for tap, x in tested.taps(reference).items() if tap not in (unused or ())}
    found |= {tap: masks.written_as(x, expected[tap]) for tap, x in found.items() if tap in expected}
    if len(expected) > 2 and all(origins[tap].module == ROOT for tap in found if tap in origins):
        text = f"{tested.name} shares no inner tap with the reference, so a fault in it cannot be placed"
        tested.notes.append(RunWarning("no_taps", text))
        return []
    chosen, activations = tested.rounding(reference.weights())
    judged_in = precision.main_format(reference.weights(), chosen) if tested.declared else tested.dtype
    emulation = reference.explaining(tested)
    usable = {tap: x for tap, x in found.items() if tap in expected and _can_replace(x, expected[tap])}
    unrounded = tested.unrounded_taps(reference, usable)
    judged: dict[frozenset[str], list[Row]] = {}
    padded = padding.find(reference.named_inputs())
    places = {tap: padding.places(x, padded, origins[tap].module == ROOT) for tap, x in expected.items()}

    def unpadded(taps: Arrays, wanted: Arrays) -> Arrays:
        return {tap: padding.left_out(x, wanted[tap], places[tap]) for tap, x in taps.items() if tap in wanted}

    def judge(freed: set[str]) -> list[Row]:
        if frozenset(freed) not in judged:
            forced = {tap: x for tap, x in usable.items() if tap not in freed}
            local = exact.taps(reference, forced)
            sound = _rounded(emulation.taps(reference, _rounded(forced, activations)), activations)
            floors = dict.fromkeys(expected, ROUNDING.get(activations, ROUNDING["bf16"]))
            for tap in () if freed else unrounded:
                sound.pop(tap, None)
                floors[tap] = ROUNDING[precision.REORDERED]
            judged[frozenset(freed)] = localise.localise(
                found | unpadded(found, expected),
                expected,
                local=unpadded(found, local),
                exact=local,
                sound=unpadded(sound, local),
                floor=floors,
                factor=FACTOR,
            )
        return judged[frozenset(freed)]

    rows = judge(set())
    if localise.first_bad(rows):
        rows = moved_work.excuse(judge, reference.graph(), found.keys() - usable.keys())
    for row in rows:
        if origin := origins.get(row["tap"]):
            row |= {"module": origin.made_by or None, "node": tested.nodes.get(row["tap"]), "judged_in": judged_in}
    return rows


def _can_replace(x: np.ndarray, own: np.ndarray) -> bool:
    return x.shape == own.shape and (x.dtype.kind == "b") == (own.dtype.kind == "b")


def _rounded(taps: Arrays, dtype: str) -> Arrays:
    return {tap: precision.rounded(x, dtype) for tap, x in taps.items()}


def first_bad(taps: Sequence[Row]) -> Row | None:
    return next((row for row in taps if row["status"] == "wrong"), None)


def with_taps(check: Check | None, taps: Sequence[Row]) -> Check | None:
    """A side with a wrong module is wrong, however close its output is on this input."""
    bad = first_bad(taps)
    if bad is None or (check is not None and not check.passed):
        return check
    return dataclasses.replace(
        Check(False) if check is None else check, passed=False, reason=f"{bad['tap']}: {bad['reason']}"
    )
