"""Try a port on each input, and settle what a failure means: a fault, a near tie, or something that was guessed."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from workbench.analysis import layers, other_inputs, padding, ties, verdict
from workbench.analysis.criteria import Criteria
from workbench.backends import emulation
from workbench.backends.adapter import Adapter, Arrays, Reference, output_name
from workbench.backends.inputs import Arguments, Parameters
from workbench.backends.state import Tick
from workbench.backends.variants import SeededInputs
from workbench.core import arrays, objects, tolerances
from workbench.core.check import Check, check_close
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.host import progress
from workbench.core.record import Row

EXAMPLE = "the example"
MOST_INPUTS = 1000
FEW_MORE = 0.1  # the share of an output's rows that near ties may add or drop


@dataclasses.dataclass
class InputCheck:
    """The port and its reference on one input."""

    label: str
    checks: dict[str, Check]  # by output
    pair: tuple[Reference, Adapter] | None  # kept only where its layers may be compared
    is_made_up: bool = False
    layer_rows: list[Row] = dataclasses.field(default_factory=list)

    @property
    def check(self) -> Check | None:
        return verdict.worst_output(self.checks)

    @property
    def passed(self) -> bool:
        return all(self.checks.values())

    @property
    def agrees(self) -> bool:
        """Tell whether the outputs are within what the format explains, even if that leaves them undecided."""
        return all(check.status != "wrong" for check in self.checks.values())

    @property
    def error(self) -> float:
        check = self.check
        if check is None:
            return 0.0
        return check.rel_l2 or check.flipped or (0.0 if check.passed else np.inf)

    def row(self) -> Row:
        check = self.check
        figures = {} if check is None else {"status": check.status, "reason": check.reason or None, **check.row()}
        return {"input": self.label, "made_up": self.is_made_up} | figures


class _Episode:
    """Gives each input its tick. Once either side has changed its state, the next tick follows on from the last."""

    def __init__(self, reference: Reference, tested: Adapter) -> None:
        self.reference = reference
        self.tested = tested
        self.last = reference.tick

    def run(self, inputs: Any) -> tuple[Reference, Arrays]:
        """Return the reference on those inputs, and its outputs."""
        has_state = self.reference.has_state or self.tested.has_state
        other = self.reference.at(Tick(inputs, self.last if has_state else None))
        expected = other.outputs() or {}
        self.last = other.tick
        return other, expected


def on_data(
    reference: Reference, tested: Adapter, data: Iterable[tuple[int, Any]], criteria: Criteria
) -> Iterator[InputCheck]:
    episode = _Episode(reference, tested)
    for count, (i, inputs) in enumerate(data):
        if count == MOST_INPUTS:
            tested.notes.append(RunWarning("not_compared", f"only the first {MOST_INPUTS:,} of data were compared"))
            return
        progress.tick()
        try:
            other, expected = episode.run(inputs)
        except WorkbenchError as error:
            raise WorkbenchError(f"on data[{i}], {error}") from error
        yield _attempt(f"data[{i}]", other, tested, expected, criteria)


def on_made_up(reference: Reference, tested: Adapter, criteria: Criteria) -> Iterator[InputCheck]:
    """Try inputs of the example's shapes that are made from it."""
    formats = {tested.dtype, *tested.rounding(reference.weights())[0].values()}
    may_saturate = not formats <= {"float32", "tf32", "bf16", emulation.REORDERED}
    made = other_inputs.made_from((reference.args, reference.kwargs), reference.named_inputs(), may_saturate)
    return _on_each(made, reference, tested, criteria)


def on_other_sizes(reference: Reference, tested: Adapter, criteria: Criteria) -> Iterator[InputCheck]:
    """Try another size of each axis that the port declares free: the first that the reference takes."""
    for axes in tested.free_axes():
        made = other_inputs.resized((reference.args, reference.kwargs), reference.named_inputs(), axes)
        yield from itertools.islice(_on_each(made, reference, tested, criteria), 1)


def _on_each(
    made: Mapping[str, Any], reference: Reference, tested: Adapter, criteria: Criteria
) -> Iterator[InputCheck]:
    """Try made-up inputs. One on which the reference itself fails is passed over."""
    episode = _Episode(reference, tested)
    for label, inputs in made.items():
        progress.tick()
        try:
            other, expected = episode.run(inputs)
        except WorkbenchError:
            continue
        if any(x.dtype.kind == "f" and (np.isnan(x).any() or np.isinf(x).all()) for x in expected.values()):
            episode.last = other.tick.before or reference.tick
            continue
        if other.tick.before:
            label = f"a later tick, {label}"
        trial = _attempt(label, other, tested, expected, criteria)
        if not trial.passed and criteria.are_stated:  # they were stated for real inputs
            usual = _attempt(label, other, tested, expected, Criteria(slack=criteria.slack))
            trial = usual if usual.passed else trial
        if trial.agrees:  # whether the format is good enough is asked of real inputs
            trial.checks = {name: _passing(check) for name, check in trial.checks.items()}
        trial.is_made_up = True
        yield trial


def _passing(check: Check) -> Check:
    return dataclasses.replace(check, passed=True, undecided=False, is_lost=False, reason="")


def _attempt(
    label: str, reference: Reference, tested: Adapter, expected: Arrays | None, criteria: Criteria
) -> InputCheck:
    try:
        port = tested.at(reference.tick)
        found = port.outputs()
    except WorkbenchError as error:
        return InputCheck(label, {"": Check(False, str(error))}, None)
    trial = InputCheck(label, verdict.compare_outputs(found, expected, reference, port, criteria), None)
    if not trial.passed:  # new copies, which hold the inputs and no taps
        trial.pair = (reference.at(reference.tick), tested.at(reference.tick))
    return trial


def settle(trials: list[InputCheck], criteria: Criteria, draws_noise: bool) -> InputCheck:
    """Compare the layers on the input that failed by most, or else on the first. Return the trial that decides.

    In an episode, the earliest failure counts, since the later ones may only follow from it.
    """
    failed = [trial for trial in trials if not trial.passed]
    if not any(trial.pair and trial.pair[0].tick.before for trial in failed):
        failed.sort(key=lambda trial: -trial.error)
    undecided = None
    for trial in failed:
        _localise(trial, criteria, draws_noise)
        check = trial.check
        if check is not None and check.undecided and not layers.first_bad(trial.layer_rows):
            undecided = undecided or trial
        elif not trial.passed:
            return trial
    first = trials[0]
    if not any(trial is first for trial in failed):
        _localise(first, criteria, draws_noise)
    return first if layers.first_bad(first.layer_rows) else undecided or first


def _localise(trial: InputCheck, criteria: Criteria, draws_noise: bool) -> None:
    if trial.pair is None:
        return
    reference, tested = trial.pair
    trial.pair = None
    trial.layer_rows = layers.compare_taps(reference, tested, trial.agrees, criteria.slack)
    if tested is reference:
        return
    differs = not trial.agrees or any(check.flipped for check in trial.checks.values())
    if differs and not layers.first_bad(trial.layer_rows) and not criteria.metric:
        _allow_near_ties(trial, reference, tested, criteria)
    if trial.checks and trial.passed and criteria.are_stated:
        _tolerate_layers(trial, tested)
    if trial.agrees and not layers.first_bad(trial.layer_rows):
        _place_lost(trial, reference)
        return
    if question := _open_question(trial, reference, tested, draws_noise):
        leave_undecided(trial, question)


def _place_lost(trial: InputCheck, reference: Reference) -> None:
    """Mark the module that gives an output with a lost channel, if the port's value before it is still whole."""
    taps, origins = reference.tapped
    lost = [name for name, check in trial.checks.items() if check.is_lost]
    outputs = [taps[tap] for tap, origin in origins.items() if origin.is_output and output_name(origin.path) in lost]
    for row in trial.layer_rows:
        if row["status"] == "ok" and any(taps[row["tap"]] is x for x in outputs):
            row |= {"status": "undecided", "reason": "its format loses a channel", "lost": True}
            return


def _allow_near_ties(trial: InputCheck, reference: Reference, tested: Adapter, criteria: Criteria) -> None:
    tied = ties.after_near_ties(trial.layer_rows, reference) if trial.layer_rows else {}
    for name, check in trial.checks.items():
        is_bounded = check.flipped is not None and criteria.are_stated  # the user has said how many may differ
        if name in tied and (check.status == "wrong" or check.flipped) and not is_bounded and "NaN" not in check.reason:
            trial.checks[name] = Check(True, flipped=check.flipped, first_difference=check.first_difference)
            text = (
                f"on {trial.label}, rounding decides a near tie at {tied[name]}, so that the outputs differ; "
                "the reference decides as the port does, given the port's own values"
            )
            tested.notes.append(RunWarning("near_tie", text))


def _tolerate_layers(trial: InputCheck, tested: Adapter) -> None:
    over = [row for row in trial.layer_rows if row["status"] == "wrong"]
    for row in over:
        row |= {"status": "ok", "tolerated": True}
    if over:
        text = f"the outputs meet what you asked, though {over[0]['tap']} has more error than its format explains"
        tested.notes.append(RunWarning("large_error", f"{text}: {over[0]['reason']}"))


def _open_question(trial: InputCheck, reference: Reference, tested: Adapter, draws_noise: bool) -> str:
    """Say what was guessed, if the failure may rest on that, and what would decide it."""
    bad = layers.first_bad(trial.layer_rows)
    if tested.open_question:
        return tested.open_question
    if draws_noise and not tested.shares_draws:
        return "the model draws noise, which the port does not draw alike: make the noise an input of both"
    if tested.assumed_dtype and _is_coarser_throughout(trial.layer_rows):
        return f"its format was guessed as {tested.dtype}, and its errors are those of a smaller one: give dtype"
    if (bad and bad.get("tie_break_differs")) or (
        (not bad or bad.get("covers")) and _may_be_near_ties(trial, reference, tested)
    ):
        return "it differs after a choice that rounding can sway: give metric, or tap the scores that it chooses by"
    return ""


def _is_coarser_throughout(rows: list[Row]) -> bool:
    compared = [row for row in rows if "limit" in row]
    errors = [row["local_rel_l2"] for row in compared if row["status"] == "wrong"]
    is_small = all(error is not None and error <= tolerances.EIGHT_BITS.matmul for error in errors)
    return is_small and len(errors) >= max(len(compared) / 4, min(len(compared), 2), 1)


def _may_be_near_ties(trial: InputCheck, reference: Reference, tested: Adapter) -> bool:
    """Tell whether each failing output follows a decision, and has a few rows more or flips in emulation too."""
    failing = [name for name, check in trial.checks.items() if not check.passed]
    if not ties.decided_outputs(reference).issuperset(failing):
        return False
    expected = reference.outputs() or {}
    emulated = reference.emulate_like(tested).outputs() or {}
    sizes = [x.size for x in (tested.outputs() or {}).values()]
    wanted = sum(x.size for x in expected.values())
    row_size = sum(x.size // len(x) for x in expected.values() if x.ndim)
    has_few_more = 0 < abs(sum(sizes) - wanted) <= max(FEW_MORE * wanted, row_size)
    return has_few_more or not all(name in emulated and check_close(emulated[name], expected[name]) for name in failing)


def leave_undecided(trial: InputCheck, question: str) -> None:
    for row in trial.layer_rows:
        if row["status"] == "wrong":
            row["status"] = "undecided"
    failing = [name for name, check in trial.checks.items() if not check.passed]
    for name in failing or list(trial.checks)[:1] or [""]:
        check = trial.checks.get(name, Check(False))
        trial.checks[name] = dataclasses.replace(check, passed=False, undecided=True, reason=question)


def split_first(model: Any, inputs: Any, data: Any) -> tuple[Any, Iterator[tuple[int, Any]] | None]:
    """Return the first input, and the rest of `data`, without labels, with their places in it."""
    if data is None:
        return inputs, None
    parameters = Parameters(model)
    like = None if inputs is None or isinstance(inputs, SeededInputs) else parameters.arguments(inputs)

    def own_copy(batch: Any) -> Arguments:
        """A loader may use its buffers again, and an episode is run more than once."""
        return objects.map_named(lambda _, x: arrays.copied(x), parameters.separate(batch, like=like)[0])

    rest = enumerate(map(own_copy, parameters.batches(data)))
    if inputs is not None:
        return inputs, rest
    for _, first in itertools.islice(rest, 1):
        return first, rest
    raise WorkbenchError("data is empty, and there are no inputs")


def note_on(trial: InputCheck, reference: Reference, tested: Adapter) -> None:
    """Warn of what the user's own input leaves out of the comparison."""
    if trial.checks and padding.find(reference.named_inputs()) is not None:
        tested.notes.append(RunWarning("padding", "the places that the input's mask marks as padding are not compared"))
