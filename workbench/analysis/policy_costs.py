"""What each format costs each matrix on the target: its time, and its bytes."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Mapping

from workbench.analysis.searchable import Assignment, ByFormat, Searchable
from workbench.core import formats
from workbench.core.roofline import Card
from workbench.core.work import Work

STORED_WEIGHT = 0.05  # of a stored byte against a streamed one: enough to settle near ties, as an embedding table's
HOST_GBS = 10  # with no data sheet, this turns bytes into time


@dataclasses.dataclass(frozen=True)
class Sum:
    """A figure that adds up over the matrices whose format is chosen, and over the rest of the model."""

    layers: ByFormat
    rest: float = 0

    def of(self, assignment: Assignment) -> float:
        return self.rest + sum(by_format[assignment[layer]] for layer, by_format in self.layers.items())


@dataclasses.dataclass(frozen=True)
class Costs:
    total: Sum  # milliseconds, with a little for each stored byte. It has only the formats that are worth a try
    streamed: Sum
    stored: Sum


def work_on(card: Card | None, model: Searchable, assignment: Assignment) -> Work:
    """Count a policy's work as the card's floor does."""
    work = model.work(assignment)
    return work.streamed() if card and card.kind == "tt" else work


def costs_of(model: Searchable, card: Card | None) -> Costs:
    """Take the times from this host's kernels if it is the target, or else from the card's roofline."""
    offered = model.offered()
    bytes_per_ms = 1e6 * (card.gbs if card else HOST_GBS)
    uniform = {dtype: dict.fromkeys(offered, dtype) for own in offered.values() for dtype in own}
    works = {dtype: work_on(card, model, assignment) for dtype, assignment in uniform.items()}

    def summed(by_name: Callable[[str], Mapping[str, float]]) -> Sum:
        figures = {dtype: by_name(dtype) for dtype in uniform}
        layers = {name: {dtype: figures[dtype].get(name, 0) for dtype in own} for name, own in offered.items()}
        return Sum(layers, sum(x for name, x in next(iter(figures.values()), {}).items() if name not in offered))

    streamed = summed(lambda dtype: works[dtype].bytes_by(lambda _, name: name))
    stored = summed(lambda dtype: model.stored_bytes(uniform[dtype]))
    measured = model.measured_ms()
    time = Sum(measured) if measured else summed(lambda dtype: _roofline_ms(works[dtype], offered, card))

    weight = STORED_WEIGHT / bytes_per_ms
    layers = {
        name: {dtype: times[dtype] + weight * stored.layers[name][dtype] for dtype in _worth(times, model.others)}
        for name, times in time.layers.items()
    }
    return Costs(Sum(layers, time.rest + weight * stored.rest), streamed, stored)


def _worth(times: Mapping[str, float], floats: str) -> list[str]:
    """Leave out a weight-only format that is no faster than floats: where compute binds, unpacking only adds to it."""
    plain = times.get(floats)
    return [dtype for dtype, ms in times.items() if not (dtype in formats.WEIGHT_ONLY and plain and ms >= plain)]


def _roofline_ms(work: Work, matrices: Collection[str], card: Card | None) -> dict[str, float]:
    """Charge each op the longer of reading its weights and multiplying, and share that among its matrices."""
    ceilings = card.ceilings() if card else None
    times: dict[str, float] = collections.defaultdict(float)
    for cost in work.costs:
        if ceilings:
            ms = max(ceilings.memory_ms(cost.weight_bytes), cost.compute_ms(ceilings))
        else:
            ms = cost.weight_bytes / HOST_GBS / 1e6
        own = [name for name in cost.weights if name in matrices] or [""]
        for name in own:
            times[name] += ms / len(own)
    return times
