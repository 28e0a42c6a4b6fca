"""The local error of each tap's partner, and the limit that rounding alone explains."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping

import numpy as np

from workbench.analysis import graphs, padding, ties, verdict
from workbench.analysis.pairing import Pair, Sample
from workbench.backends import emulation
from workbench.backends.adapter import ROOT, Adapter, Arrays, Graph, Origin, Reference
from workbench.backends.recording import Value
from workbench.core import fidelity as fidelities
from workbench.core import tolerances
from workbench.core.check import Check, check_close, errors_of
from workbench.core.record import Row

FACTOR = tolerances.EMULATION_FACTOR
ROUNDINGS = {"float32": 3, "tt": 4}  # the least error that is expected, where that is not two roundings
AGREE, MOST_AGREEING = 4, 0.35  # times the emulation's chained error, a partner is taken at once

Precision = tuple[bool, str | None]  # of the port's ops behind a tap: all in float32; and their lowest fidelity


@dataclasses.dataclass(frozen=True)
class Judged:
    """A partner against what the reference's module gives."""

    error: float
    limit: float
    reason: str  # empty if it passes
    fields: Row


class Judge:
    """`local` is the reference, with the port's own weights if it holds them rounded. `values` are the port's."""

    def __init__(
        self,
        reference: Reference,
        local: Reference,
        tested: Adapter,
        values: list[Value],
        outputs_agree: bool,
        slack: float,
    ) -> None:
        self.reference = reference
        self.local = local
        self.tested = tested
        self.values = values
        self.outputs_agree = outputs_agree
        self.slack = slack
        self.expected, self.origins = reference.tapped
        self.chosen, self.activations = tested.rounding(reference.weights())
        self.padded = padding.find(reference.named_inputs())

    def padding_of(self, tap: str, x: np.ndarray) -> np.ndarray | None:
        places = padding.places(self.expected[tap], self.padded, self.origins[tap].module == ROOT)
        return places if places is not None and places.shape == x.shape else None

    def agreeing_errors(self) -> dict[str, float]:
        """Allow a partner the error of the whole emulation up to there. The model's inputs need none."""
        lowest = fidelities.lowest([self.tested.fidelity, *(value.fidelity for value in self.values)])
        least = self._least_error((False, lowest))
        errors = {tap: least for tap, origin in self.origins.items() if origin.module != ROOT or origin.is_output}

        def note(tap: str, x: np.ndarray) -> None:
            if tap in errors and x.shape == self.expected[tap].shape and x.dtype.kind == "f":
                errors[tap] = max(least, Sample(self.expected[tap], self.padding_of(tap, x)).error(x))

        self._emulate((False, self.tested.fidelity), {}, note)
        return {tap: min(AGREE * error, MOST_AGREEING) for tap, error in errors.items()}

    def _least_error(self, precision: Precision) -> float:
        in_float32, fidelity = precision
        dtype = {emulation.REORDERED: "float32", "float32": "tf32"}.get(self.activations, self.activations)
        dtype = "float32" if in_float32 else dtype
        least = ROUNDINGS.get("tt" if fidelity else dtype, 2) * tolerances.of(dtype).rounding
        if self.reference.rounds_each_op or in_float32:
            return least
        # Its weights may be out of reach, and so not rounded.
        narrow = 0 if self.chosen else tolerances.of(self.tested.dtype).matmul / FACTOR
        return max(least, narrow, fidelities.ERROR[fidelity] if fidelity else 0)

    def _emulate(self, precision: Precision, injected: Arrays, note: Callable[[str, np.ndarray], None]) -> None:
        in_float32, fidelity = precision
        chosen, activations = self.chosen, self.activations
        if in_float32:
            activations = emulation.REORDERED
            chosen = emulation.uniform(self.reference.weights(), activations)
        rounds_taps = not self.reference.rounds_each_op or activations == emulation.COARSE_INT8

        def visit(tap: str, _: Origin, x: np.ndarray) -> np.ndarray | None:
            rounded = emulation.rounded(x, activations) if rounds_taps and tap in self.expected else x
            note(tap, rounded)
            return _fitting(injected.get(tap), x, otherwise=rounded)

        self.reference.emulation_in(chosen, activations, fidelity).walk(visit, self.expected)

    def _precisions(self, pairs: Mapping[str, Pair]) -> dict[str, Precision]:
        """Find the coarsest of the port's ops between each partner and those of the taps that it reads."""
        usual = (False, self.tested.fidelity)
        is_quantised = self.tested.dtype not in ("float32", "tf32", "bf16", "fp16") and not self.tested.declared
        by_op = any(value.fidelity for value in self.values)
        if not by_op and not is_quantised:
            return dict.fromkeys(pairs, usual)
        agreeing = {tap for tap, pair in pairs.items() if pair.agrees or pair.is_named}
        paired = {pairs[tap].index for tap in agreeing if by_op}
        found = {}
        for tap, pair in pairs.items():
            start = min((pairs[read].index for read in graphs.nearest(self.graph, tap, agreeing)), default=-1)
            ops = [self.values[i] for i in range(start + 1, pair.index + 1) if i not in paired or i == pair.index]
            lowest = fidelities.lowest(op.fidelity for op in ops) or "HiFi4"
            unpaired = set(graphs.reached(self.graph, tap, lambda name: name not in agreeing)) - agreeing
            hides_a_matrix = any(self.origins[name].made_by in self._matrices for name in unpaired)
            in_float32 = bool(ops) and all(op.in_float32 for op in ops) and not hides_a_matrix
            found[tap] = (False, lowest) if by_op else (in_float32, usual[1])
        return found

    def partners(self, pairs: Mapping[str, Pair], freed: Collection[str] = ()) -> dict[str, Judged]:
        """Judge every partner, while the reference goes on from each but those that are `freed`."""
        injected = {tap: pair.data for tap, pair in pairs.items() if tap not in freed}
        local: Arrays = {}

        def visit(tap: str, _: Origin, x: np.ndarray) -> np.ndarray | None:
            if tap in pairs:
                local[tap] = x
            return _fitting(injected.get(tap), x)

        self.local.walk(visit, self.expected)
        precisions = self._precisions(pairs)
        found = {tap: self._errors(tap, pairs[tap].data, x) for tap, x in local.items()}
        judged = {tap: self._judged(found[tap], None, precisions[tap]) for tap in local}
        borderline = {
            tap for tap in local if judged[tap].reason or (not self.outputs_agree and local[tap].dtype.kind == "f")
        }
        for precision in {precisions[tap] for tap in borderline}:
            emulated: Arrays = {}
            self._emulate(precision, injected, emulated.__setitem__)
            for tap in emulated.keys() & local.keys():
                if precisions[tap] == precision:
                    judged[tap] = self._judged(found[tap], self._errors(tap, emulated[tap], local[tap]), precision)
                    if tap in borderline and emulated[tap].shape == local[tap].shape == pairs[tap].data.shape:
                        judged[tap] = self._second_look(tap, judged[tap], pairs[tap].data, local[tap], emulated[tap])
        return judged

    def _errors(self, tap: str, x: np.ndarray, local: np.ndarray) -> Check:
        if x is local:
            return Check(True, rel_l2=0, worst_row=0, worst_channel=0)
        return errors_of(padding.left_out(x, local, self.padding_of(tap, local)), local)

    def _judged(self, found: Check, emulated: Check | None, precision: Precision) -> Judged:
        emulated = Check(True) if emulated is None else emulated
        least = self._least_error(precision)
        if found.flipped is not None:
            limit = min(FACTOR * max(emulated.flipped or 0, ties.FLIPS * least), tolerances.MOST)
            return Judged(
                found.flipped, limit, found.reason if found.flipped > limit else "", {"flipped": found.flipped}
            )
        usual = min(self.slack * max(emulated.rel_l2 or 0, least), tolerances.MOST / FACTOR)
        fields = {"local_rel_l2": found.rel_l2, "sound_rel_l2": usual, "limit": FACTOR * usual}
        if found.rel_l2 is None:
            return Judged(math.inf, FACTOR * usual, found.reason, fields)
        reason = ""
        for part in ("channel", "row"):  # one lost row among a hundred thousand hardly moves the whole
            worst = getattr(found, f"worst_{part}")
            normal = max(self.slack * (getattr(emulated, f"worst_{part}") or 0), 2 * usual)
            if worst > 2 * FACTOR * normal:
                reason = f"its worst {part} has a local error of {worst:.3g}, {_times(worst / normal)}"
        if found.rel_l2 > FACTOR * usual:
            reason = f"its local error is {found.rel_l2:.3g}, {_times(found.rel_l2 / usual)}"
        return Judged(found.rel_l2, FACTOR * usual, reason, fields)

    def _second_look(
        self, tap: str, first: Judged, found: np.ndarray, local: np.ndarray, emulated: np.ndarray
    ) -> Judged:
        """Judge again where one error misleads: for a small channel, a decision, or a table of positions."""
        usual = self.slack * verdict.usual_tolerance(self.tested.dtype)
        if not first.reason and first.limit > tolerances.LARGE:  # so coarse a format may lose any one slice
            return first
        if not first.reason:
            found = padding.left_out(found, local, self.padding_of(tap, local))
            check = check_close(found, local, max(first.limit, usual), emulated=emulated)
            return dataclasses.replace(first, reason=check.reason) if check.rel_l2 and not check.flipped else first
        if tap in self._decisions and not check_close(emulated, local):
            if check_close(found, emulated):
                return dataclasses.replace(first, reason="")
            return dataclasses.replace(first, fields=first.fields | {"tie_break_differs": True})
        is_table = self.activations in ("bf16", "fp16") and self.reference.rounds_each_op and tap not in self.dependent
        is_near = first.error <= usual and (errors_of(found, local).worst_row or 0) <= tolerances.SLICE_FACTOR * usual
        if is_table and is_near and np.array_equal(local, emulated):
            return Judged(first.error, usual, "", first.fields | {"limit": usual})  # a model may compute it in 16 bits
        return first

    @functools.cached_property
    def graph(self) -> Graph:
        return self.reference.graph()

    @functools.cached_property
    def dependent(self) -> set[str]:
        """The taps that are no mere table of positions: they come from a float input, or from a matrix."""
        starts = {tap for tap, origin in self.origins.items() if origin.made_by in self._matrices}
        inputs = [tap for tap, origin in self.origins.items() if origin.module == ROOT and origin.is_input]
        starts.update(tap for tap in inputs if self.expected[tap].dtype.kind == "f")
        return graphs.downstream(self.graph, starts) if inputs else set(self.origins)

    @functools.cached_property
    def _matrices(self) -> set[str]:
        """The modules that hold one."""
        return {name.rpartition(".")[0] for name, weight in self.reference.weights().items() if weight.is_matrix}

    @functools.cached_property
    def _decisions(self) -> set[str]:
        return self.reference.decisions()


def _fitting(data: np.ndarray | None, x: np.ndarray, otherwise: np.ndarray | None = None) -> np.ndarray | None:
    """Return a partner, if the reference can go on from it."""
    fits = data is not None and data.shape == x.shape and (data.dtype.kind == "b") == (x.dtype.kind == "b")
    return data if fits else otherwise


def _times(ratio: float) -> str:
    return f"which is {ratio:,.{1 if ratio < 10 else 0}f} times that of rounding alone"
