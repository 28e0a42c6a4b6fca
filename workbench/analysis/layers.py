"""Compare a port with its reference tap by tap, by one test.

A tap is wrong if its partner's error is over what rounding explains, and accounts for what follows. To see the
second, the reference goes on once from the partner and once from its own value. After a fault the next tap agrees with
the first. After work that was folded, fused or moved, it agrees with the second.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from workbench.analysis import graphs, padding, placing, ties, verdict
from workbench.analysis.pairing import Finder, Pair, Sample
from workbench.backends import emulation
from workbench.backends.adapter import ROOT, Adapter, Arrays, Graph, Origin, Reference, output_name
from workbench.backends.recording import Value
from workbench.core import fidelity as fidelities
from workbench.core import tolerances
from workbench.core.check import Check, check_close, errors_of
from workbench.core.errors import RunWarning
from workbench.core.host import hardware
from workbench.core.record import Row

FACTOR = tolerances.EMULATION_FACTOR
ROUNDINGS = {"float32": 3, "tt": 4}  # the least error that is expected, where that is not two roundings
AGREE, MOST_AGREEING = 4, 0.35  # times the emulation's chained error, a partner is taken at once
BETTER = 1.5  # times, by which a later error must change to be evidence

Precision = tuple[bool, str | None]  # of the port's ops behind a tap: all in float32; and their lowest fidelity


@dataclasses.dataclass(frozen=True)
class Judged:
    """A partner against what the reference's module gives."""

    error: float
    limit: float
    reason: str  # empty if it passes
    fields: Row


def compare_taps(reference: Reference, tested: Adapter, outputs_agree: bool = False, slack: float = 1) -> list[Row]:
    """Return a row for each tap, with the status `wrong` on a module whose error its format does not explain.

    A port that can run in float32 is tried so first, where a wrong epsilon or GELU is not hidden by the rounding.
    """
    if not tested.has_values:
        tested.record(reference.tapped[0])  # which still warns of a name that the reference lacks
    if not tested.has_values or tested is reference:
        return []
    hardware.require_memory(4 * sum(x.nbytes for x in reference.tapped[0].values()), "the taps")
    compared = functools.partial(_Comparison, reference, outputs_agree=outputs_agree, slack=slack)
    rows = []
    if wide := tested.in_float32(reference):
        rows = compared(*wide).rows()
    if not first_bad(rows):
        rows = compared(reference, tested, look_closer=tested.is_foreign and not wide).rows()
    if not first_bad(rows) and not outputs_agree and (compiled := tested.record_compiled()):
        rows = compared(reference, tested, recorded=compiled).rows()

    settings = tested.other_settings(reference)
    for before, row in zip([{}, *rows], rows, strict=False):
        if row["tap"] in settings and row["status"] == "ok" and "moved_to" not in before:
            reason = f"{settings[row['tap']]}, though this input hides it"
            row |= {"status": "wrong", "reason": reason, "judged_in": None}
    return rows


class _Comparison:
    """`local` is the reference, with the port's own weights if it holds them rounded."""

    def __init__(
        self,
        reference: Reference,
        local: Reference,
        tested: Adapter,
        outputs_agree: bool,
        slack: float,
        look_closer: bool = False,
        recorded: tuple[list[Value], Arrays] | None = None,
    ) -> None:
        self.reference = reference
        self.local = local
        self.tested = tested
        self.outputs_agree = outputs_agree
        self.slack = slack
        self.look_closer = look_closer
        self.expected, self.origins = reference.tapped
        self.chosen, self.activations = tested.rounding(reference.weights())
        self.padded = padding.find(reference.named_inputs())
        self.values, outputs = recorded or tested.record(self.expected)
        self._name_outputs(outputs)
        self.finder = Finder(self.values, self._agreeing_errors(), self._padding)

    def _name_outputs(self, outputs: Arrays) -> None:
        taps = {output_name(origin.path): tap for tap, origin in self.origins.items() if origin.is_output}
        for value in self.values:
            value.taps = [tap for tap in value.taps if tap not in taps.values()]
        wanted = {name: self.expected[tap] for name, tap in taps.items()}
        made = list(self.values)
        for name, x in verdict.paired(outputs, wanted, self.tested).items():
            same = [value for value in made if value.data.size == x.size]
            own = next((value for value in reversed(same) if np.array_equal(value.data.ravel(), x.ravel())), None)
            if own is None or own.data.squeeze().shape != x.squeeze().shape:
                own = Value(np.array(x, ndmin=1, order="C"), same[-1].where if same else "")
                self.values.append(own)
            own.taps.append(taps[name])

    def _padding(self, tap: str, x: np.ndarray) -> np.ndarray | None:
        places = padding.places(self.expected[tap], self.padded, self.origins[tap].module == ROOT)
        return places if places is not None and places.shape == x.shape else None

    def _agreeing_errors(self) -> dict[str, float]:
        """Allow a partner the error of the whole emulation up to there. The model's inputs need none."""
        lowest = fidelities.lowest([self.tested.fidelity, *(value.fidelity for value in self.values)])
        least = self._least_error((False, lowest))
        errors = {tap: least for tap, origin in self.origins.items() if origin.module != ROOT or origin.is_output}

        def note(tap: str, x: np.ndarray) -> None:
            if tap in errors and x.shape == self.expected[tap].shape and x.dtype.kind == "f":
                errors[tap] = max(least, Sample(self.expected[tap], self._padding(tap, x)).error(x))

        self._emulate((False, self.tested.fidelity), {}, note)
        return {tap: min(AGREE * error, MOST_AGREEING) for tap, error in errors.items()}

    # Rounding.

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

    # Judging.

    def judge(self, pairs: Mapping[str, Pair], freed: Collection[str] = ()) -> dict[str, Judged]:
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
        return errors_of(padding.left_out(x, local, self._padding(tap, local)), local)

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
            found = padding.left_out(found, local, self._padding(tap, local))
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

    def rows(self) -> list[Row]:
        pairs = self.finder.pair_all(self.local, {})
        rows = self._rows(pairs)
        if (bad := first_bad(rows)) and (forced := self._placer(pairs, rows).narrowed(bad["tap"])):
            again = self.finder.pair_all(self.local, forced)
            if first_bad(narrower := self._rows(again)):
                pairs, rows = again, narrower
        inner = [row for row in rows if row["status"] != "skipped" and self.origins[row["tap"]].module != ROOT]
        if not inner and len(rows) > 2 and not first_bad(rows):
            text = f"no inner value of {self.tested.name} is one of the reference's, so a small fault in it may hide"
            self.tested.notes.append(RunWarning("no_taps", text))
        if self.look_closer and self.activations != emulation.REORDERED:
            compared = {row["tap"]: row for row in rows if row["status"] == "ok"}
            made = {tap: pairs[tap].data if (x := pairs[tap].with_padding) is None else x for tap in compared}
            for tap, reason in self.reference.lookalikes(made).items():
                read = {pairs[name].index for name in graphs.nearest(self.graph, tap, compared)}
                if pairs[tap].index not in read:  # or else it is folded into that value, and its own input is unknown
                    compared[tap] |= {"status": "wrong", "reason": reason}
        if bad := first_bad(rows):
            bad |= self._placer(pairs, rows).place(bad["tap"], self._types)
        return rows

    def _placer(self, pairs: Mapping[str, Pair], rows: Sequence[Row]) -> placing.Placer:
        agreeing = {row["tap"] for row in rows if row["status"] == "ok" and pairs[row["tap"]].agrees}
        return placing.Placer(self.local, self.graph, self.dependent, self.finder, pairs, agreeing)

    def _rows(self, pairs: Mapping[str, Pair]) -> list[Row]:
        following = self.judge(pairs)
        suspects = {tap for tap, judged in following.items() if judged.reason}
        rows = {tap: self._row(tap, pairs.get(tap), following.get(tap)) for tap in self.expected}
        if not suspects:
            return list(rows.values())

        # A partner within its limit may still be another value, which leads the next one astray.
        before = {read for tap in suspects for read in graphs.nearest(self.graph, tap, following)}
        unsure = {tap for tap in before if following[tap].error > following[tap].limit / 3}
        freed = suspects | unsure | {tap for tap in following if not pairs[tap].agrees}
        handed_on = {tap: self._handed_on(tap, pairs) for tap in suspects}
        freed = freed.union(*handed_on.values())
        own = self.judge(pairs, freed)
        for tap in suspects & own.keys():
            if not own[tap].reason:
                rows[tap] = self._row(tap, pairs[tap], own[tap])
            elif cleared := self._why_innocent(tap, pairs, following, own, freed):
                for name in {tap} | (handed_on[tap] - suspects):  # which agree with nothing but it
                    rows[name] = self._row(name, None, None) | cleared
        return list(rows.values())

    def _handed_on(self, tap: str, pairs: Mapping[str, Pair]) -> set[str]:
        """Return the taps that are the same tensor, and have the same partner."""
        same = (name for name in pairs if self.expected[name] is self.expected[tap])
        return {name for name in same if pairs[name].index == pairs[tap].index}

    def _why_innocent(
        self,
        tap: str,
        pairs: Mapping[str, Pair],
        following: Mapping[str, Judged],
        own: Mapping[str, Judged],
        freed: Collection[str],
    ) -> Row:
        """Return the fields that clear a tap, unless its partner's error accounts for what follows."""
        judged = following.keys() & own.keys()
        for later in graphs.reached(
            self.readers, tap, lambda name: name not in judged or (name in freed and own[name].reason)
        ):
            if later in judged and not own[later].reason:
                is_worse = following[later].error > max(BETTER * own[later].error, own[later].limit / 2)
                if is_worse or pairs[later].index == pairs[tap].index:
                    reason = f"folded or fused: the port and the reference differ here, and agree again at {later}"
                    return {"reason": reason, "moved_to": later}

        def is_passed_over(name: str) -> bool:
            return name not in judged or (pairs[name].index == pairs[tap].index and not self.origins[name].is_output)

        readers = [name for name in graphs.reached(self.readers, tap, is_passed_over) if not is_passed_over(name)]
        agreeing = [name for name in readers if not following[name].reason]
        explains = any(own[name].error > BETTER * following[name].error for name in agreeing)
        does_no_harm = all(following[name].error <= own[name].error for name in readers)
        is_broken = not np.isfinite(pairs[tap].data).all() and not math.isfinite(following[tap].error)
        if explains or is_broken or (pairs[tap].is_named and (agreeing or does_no_harm)):
            return {}
        return {"reason": "the port's nearest value differs, and nothing shows that it stands for this one"}

    def _row(self, tap: str, pair: Pair | None, judged: Judged | None) -> Row:
        module = self.origins[tap].made_by
        row: Row = {"tap": tap, "module": module or None, "type": self._types.get(module)}
        if pair is None or judged is None:
            return row | {"status": "skipped", "reason": "the port has no such value"}
        wanted = self.expected[tap]
        chained = errors_of(padding.left_out(pair.data, wanted, self._padding(tap, wanted)), wanted)
        row |= (
            chained.row() | judged.fields | {"judged_in": self._format, "port": self.values[pair.index].where or None}
        )
        if "reference" in judged.reason and ("NaN" in judged.reason or "every value" in judged.reason):
            return row | {"status": "skipped", "reason": "its inputs are not finite"}
        return row | {"status": "wrong" if judged.reason else "ok", "reason": judged.reason or None}

    @functools.cached_property
    def graph(self) -> Graph:
        return self.reference.graph()

    @functools.cached_property
    def readers(self) -> Graph:
        return graphs.reversed_graph(self.graph)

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

    @functools.cached_property
    def _types(self) -> dict[str, str]:
        return self.reference.module_types()

    @functools.cached_property
    def _format(self) -> str | None:
        return (
            emulation.main_format(self.reference.weights(), self.chosen) if self.tested.declared else self.tested.dtype
        )


def _fitting(data: np.ndarray | None, x: np.ndarray, otherwise: np.ndarray | None = None) -> np.ndarray | None:
    """Return a partner, if the reference can go on from it."""
    fits = data is not None and data.shape == x.shape and (data.dtype.kind == "b") == (x.dtype.kind == "b")
    return data if fits else otherwise


def _times(ratio: float) -> str:
    return f"{ratio:,.{1 if ratio < 10 else 0}f} times that of rounding alone"


def first_bad(taps: Sequence[Row]) -> Row | None:
    return next((row for row in taps if row["status"] == "wrong"), None)


def with_taps(check: Check | None, taps: Sequence[Row]) -> Check | None:
    """Fail a port that has a wrong module, however close its output is on this input."""
    bad = first_bad(taps)
    if bad is None or (check is not None and check.status == "wrong"):
        return check
    failed = {"passed": False, "undecided": False, "reason": f"{bad['tap']}: {bad['reason']}"}
    return dataclasses.replace(Check(False) if check is None else check, **failed)  # type: ignore[arg-type]
