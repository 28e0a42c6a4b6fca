"""Compare a port with its reference tap by tap, by one test.

A tap is wrong if its partner's error is over what rounding explains, and accounts for what follows. To see the
second, the reference goes on once from the partner and once from its own value. After a fault the next tap agrees with
the first. After work that was folded, fused or moved, it agrees with the second.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from workbench.analysis import graphs, padding, placing, verdict
from workbench.analysis.local_errors import Judge, Judged
from workbench.analysis.pairing import Finder, Pair
from workbench.backends import emulation
from workbench.backends.adapter import ROOT, Adapter, Arrays, Graph, Reference, output_name
from workbench.backends.recording import Value
from workbench.core.check import Check, errors_of
from workbench.core.errors import RunWarning
from workbench.core.host import hardware
from workbench.core.record import Row

BETTER = 1.5  # times, by which a later error must change to be evidence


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
        self.look_closer = look_closer
        self.expected, self.origins = reference.tapped
        self.values, outputs = recorded or tested.record(self.expected)
        self._name_outputs(outputs)
        self.judge = Judge(reference, local, tested, self.values, outputs_agree, slack)
        self.finder = Finder(self.values, self.judge.agreeing_errors(), self.judge.padding_of)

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
        if self.look_closer and self.judge.activations != emulation.REORDERED:
            compared = {row["tap"]: row for row in rows if row["status"] == "ok"}
            made = {tap: pairs[tap].data if (x := pairs[tap].with_padding) is None else x for tap in compared}
            for tap, reason in self.reference.lookalikes(made).items():
                read = {pairs[name].index for name in graphs.nearest(self.judge.graph, tap, compared)}
                if pairs[tap].index not in read:  # or else it is folded into that value, and its own input is unknown
                    compared[tap] |= {"status": "wrong", "reason": reason}
        if bad := first_bad(rows):
            bad |= self._placer(pairs, rows).place(bad["tap"], self._types)
        return rows

    def _placer(self, pairs: Mapping[str, Pair], rows: Sequence[Row]) -> placing.Placer:
        agreeing = {row["tap"] for row in rows if row["status"] == "ok" and pairs[row["tap"]].agrees}
        return placing.Placer(self.local, self.judge.graph, self.judge.dependent, self.finder, pairs, agreeing)

    def _rows(self, pairs: Mapping[str, Pair]) -> list[Row]:
        following = self.judge.partners(pairs)
        suspects = {tap for tap, judged in following.items() if judged.reason}
        rows = {tap: self._row(tap, pairs.get(tap), following.get(tap)) for tap in self.expected}
        if not suspects:
            return list(rows.values())

        # A partner within its limit may still be another value, which leads the next one astray.
        before = {read for tap in suspects for read in graphs.nearest(self.judge.graph, tap, following)}
        unsure = {tap for tap in before if following[tap].error > following[tap].limit / 3}
        freed = suspects | unsure | {tap for tap in following if not pairs[tap].agrees}
        handed_on = {tap: self._handed_on(tap, pairs) for tap in suspects}
        freed = freed.union(*handed_on.values())
        own = self.judge.partners(pairs, freed)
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
        chained = errors_of(padding.left_out(pair.data, wanted, self.judge.padding_of(tap, wanted)), wanted)
        row |= (
            chained.row() | judged.fields | {"judged_in": self._format, "port": self.values[pair.index].where or None}
        )
        if "reference" in judged.reason and ("NaN" in judged.reason or "every value" in judged.reason):
            return row | {"status": "skipped", "reason": "its inputs are not finite"}
        return row | {"status": "wrong" if judged.reason else "ok", "reason": judged.reason or None}

    @functools.cached_property
    def readers(self) -> Graph:
        return graphs.reversed_graph(self.judge.graph)

    @functools.cached_property
    def _types(self) -> dict[str, str]:
        return self.reference.module_types()

    @functools.cached_property
    def _format(self) -> str | None:
        return (
            emulation.main_format(self.reference.weights(), self.judge.chosen)
            if self.tested.declared
            else self.tested.dtype
        )


def first_bad(taps: Sequence[Row]) -> Row | None:
    return next((row for row in taps if row["status"] == "wrong"), None)


def with_taps(check: Check | None, taps: Sequence[Row]) -> Check | None:
    """Fail a port that has a wrong module, however close its output is on this input."""
    bad = first_bad(taps)
    if bad is None or (check is not None and check.status == "wrong"):
        return check
    failed = {"passed": False, "undecided": False, "reason": f"{bad['tap']}: {bad['reason']}"}
    return dataclasses.replace(Check(False) if check is None else check, **failed)  # type: ignore[arg-type]
