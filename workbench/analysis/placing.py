"""Where is the fault behind a wrong tap? It lies in the span since the last taps that agree.

A fault that leaves nothing of a value has no near partner. The span is then narrowed by trials: one of its taps is
given a value of the port's, and if a later tap then agrees, that value was its partner.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from workbench.analysis import graphs
from workbench.analysis.pairing import Finder, Pair
from workbench.backends.adapter import ROOT, Graph, Origin, Reference
from workbench.core.errors import WorkbenchError
from workbench.core.record import Row

MOST_TAPS = 12  # at the start of a span, that are tried
MOST_VALUES = 8  # of the port's, for each
NEXT = 3  # of which those that the port makes next come first, however unlike the tap they are
MOST_TRIALS = 64
LOOK_AHEAD = 12  # taps after the one that is tried
BEYOND = 2  # of which these may lie after the span
BETTER = 3  # times, that a later tap must then agree


class _Ended(BaseException):
    """A trial has its answer, and need not run the rest of the model."""


@dataclasses.dataclass
class Placer:
    reference: Reference
    graph: Graph
    dependent: Collection[str]  # the taps that are no mere table of positions
    finder: Finder
    pairs: Mapping[str, Pair]
    agreeing: Collection[str]

    def __post_init__(self) -> None:
        self.expected, self.origins = self.reference.tapped
        self.order = {tap: i for i, tap in enumerate(self.origins)}

    def span(self, wrong: str) -> list[str]:
        """List the taps behind a wrong one, and itself, that no agreeing tap has shown to be right."""
        verified = {tap for tap in self.agreeing if self.order[tap] < self.order[wrong]}
        verified.update(tap for tap, origin in self.origins.items() if origin.module == ROOT and origin.is_input)
        for tap in reversed(self.origins):
            if tap in verified:
                verified.update(self.graph.get(tap, ()))
        behind = [
            tap for tap in graphs.reached(self.graph, wrong, lambda tap: tap not in verified) if tap not in verified
        ]
        return sorted([*behind, wrong], key=self.order.__getitem__)

    def _last_agreeing(self, tap: str) -> list[str]:
        return [name for name in graphs.nearest(self.graph, tap, self.agreeing) if name in self.dependent]

    def _start(self, tap: str) -> int:
        """Return the last of the port's values that is known to be right before a tap."""
        return max((self.pairs[name].index for name in self._last_agreeing(tap)), default=-1)

    def narrowed(self, wrong: str) -> dict[str, Pair]:
        """Return an earlier tap with its faulty partner, if a trial shows one."""
        span = self.span(wrong)
        found: dict[str, Pair] = {}
        earlier = (trial for trial in self._trials(span) if all(self.order[trial[0]] < self.order[x] for x in found))
        for tap, pair in itertools.islice(earlier, MOST_TRIALS):
            if self._mends(tap, pair, span):
                found = {tap: dataclasses.replace(pair, is_named=True, agrees=False)}
        return found

    def _trials(self, span: list[str]) -> Iterator[tuple[str, Pair]]:
        """Try the values that names or nearness suggest, and then those that come next in the port."""
        for tap in graphs.nearest(self.graph, span[0], self.agreeing):
            if rival := self.pairs[tap].rival:
                yield tap, rival
        taps = [tap for tap in span[:-1] if self.expected[tap].dtype.kind == "f" and not self._passes_on(tap)]
        taps = [tap for tap in taps if tap in self.dependent or tap in self.pairs][:MOST_TAPS]
        yield from ((tap, self.pairs[tap]) for tap in taps if tap in self.pairs)
        end = self.pairs[span[-1]].index
        by_tap = {tap: self._next_values(tap, span, end) for tap in taps if tap in self.dependent}
        for turn in range(MOST_VALUES):
            yield from ((tap, values[turn]) for tap, values in by_tap.items() if turn < len(values))

    def _next_values(self, tap: str, span: list[str], end: int) -> list[Pair]:
        """List the port's next values that no tap has. The last right one counts too: a module may be left out."""
        taken = {self.pairs[name].index for name in self.agreeing if self.order[name] < self.order[span[-1]]}
        start = self._start(tap)
        x = self.expected[tap]
        indices = [i for i in range(max(start, 0), end + 1) if self.finder.values[i].data.size == x.size]
        free = [i for i in indices if i not in taken or i == start]
        module = self.origins[tap].made_by
        hinted = [i for i in free if f".{module}".endswith(f".{self.finder.values[i].module}")][-1:]
        others = [i for i in self.finder.distinct(free[: 8 * MOST_VALUES], x.shape) if i not in hinted]
        groups = hinted, others[:NEXT], others[NEXT : 2 * MOST_VALUES]
        return [pair for group in groups for pair in self.finder.guesses(tap, x, group)][:MOST_VALUES]

    def _passes_on(self, tap: str) -> bool:
        return any(self.expected[read] is self.expected[tap] for read in self.graph.get(tap, ()))

    def _mends(self, tried: str, pair: Pair, span: list[str]) -> bool:
        """Tell whether a later tap agrees once the reference goes on from that value."""
        if pair.data.shape != self.expected[tried].shape:
            return False
        reads_it = graphs.downstream(self.graph, [tried])
        telling = [tap for tap in self.origins if tap in reads_it and tap != tried]
        telling = [tap for tap in telling if not self._passes_on(tap) or self.origins[tap].is_output]
        beyond = [tap for tap in telling if self.order[tap] > self.order[span[-1]]]  # its end may have no true partner
        later = [*(tap for tap in telling if tap in span), *beyond[:BEYOND]][:LOOK_AHEAD]
        mended = []

        def visit(tap: str, origin: Origin, x: np.ndarray) -> np.ndarray | None:
            if tap == tried:
                return pair.data
            if tap in later:
                found = self.finder.partner(tap, x, pair.index, origin.is_output)
                before = self.pairs[tap].error if tap in self.pairs else 1
                is_later = found and (found.index > pair.index or origin.is_output)
                if found and is_later and found.agrees and BETTER * found.error < min(before, 1):
                    mended.append(tap)
                if mended or tap == later[-1]:
                    raise _Ended
            is_verified = tap in self.agreeing and tap not in reads_it and self.pairs[tap].data.shape == x.shape
            return self.pairs[tap].data if is_verified else None

        with contextlib.suppress(_Ended, WorkbenchError):
            self.reference.walk(visit, self.expected)
        return bool(mended)

    def place(self, wrong: str, types: Mapping[str, str]) -> Row:
        """Return the fields that say where the fault is: in the reference, and in the port."""
        span = [tap for tap in self.span(wrong) if tap == wrong or (tap in self.dependent and not self._passes_on(tap))]
        if len(span) > 1 and self._passes_on(wrong):
            span.pop()
        values = self.finder.values
        start, end = self._start(wrong), self.pairs[wrong].index
        fields: Row = {"port_from": values[start].where or None if 0 <= start < end else None}
        origin = self.origins[wrong]
        if start == end and len(span) == 1 and not self._passes_on(wrong):
            fields["reason"] = "the port leaves it out"
        if origin.is_input and not self.graph.get(wrong) and self.reference.tick.before:
            state = {"module": origin.module, "type": types.get(origin.module), "blamed": origin.module}
            return fields | state | {"reason": "the state that it is given differs"}

        makers = list(dict.fromkeys(self.origins[tap].made_by for tap in span))
        if span == [wrong]:
            return fields | ({"covers": folded} if (folded := self._folded_into(wrong, types)) else {})
        module = self._holder(makers)
        fields |= {"module": module, "type": types.get(module or ""), "blamed": span[0] if module == ROOT else module}
        return fields | ({"covers": others} if (others := [name for name in makers if name != module]) else {})

    def _folded_into(self, tap: str, types: Mapping[str, str]) -> list[str]:
        after = [self.origins[name].made_by for name, reads in self.graph.items() if tap in reads]
        unpaired = [name for name in after if name not in self.agreeing]
        return [name for name in unpaired if "BatchNorm" in types.get(name, "")]

    def _holder(self, makers: list[str]) -> str | None:
        """Name the one module, or the matrix into which the rest are fused, or else the module that holds them all."""
        first, *rest = makers
        if not rest:
            return first
        matrices = {name.rpartition(".")[0] for name, weight in self.reference.weights().items() if weight.is_matrix}
        parents = {ROOT, *(name.rpartition(".")[0] for name in self.reference.module_types())}
        if first in matrices and not any(name in matrices or name in parents for name in rest):
            return first
        levels = zip(*(name.split(".") for name in makers), strict=False)
        shared = [level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels)]
        return ".".join(shared) if shared and ":" not in first else None
