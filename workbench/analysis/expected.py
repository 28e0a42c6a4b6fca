"""The time to expect on a card: a few constants, fitted to real measurements by benchmarks/expected_time.py."""

import dataclasses
from typing import Annotated, Self

import numpy as np
import pydantic

from workbench.core import op_classes, wording
from workbench.core.host import files
from workbench.core.host.settings import Strict
from workbench.core.roofline import Card, Ceilings
from workbench.core.work import OpCost, Work

Share = Annotated[float, pydantic.Field(gt=0, le=1)]
Range = tuple[float, float]
KINDS = ("product", "unaligned", "attention", "other")
RELIABLE = 0.75  # of unseen times, which must fall in a range for it to be given


class Rates(Strict):
    """What the ops of one kind reach."""

    kernel_us: pydantic.NonNegativeFloat
    peak_share: Share
    bandwidth_share: Share


class Fit(Strict):
    """The constants for one kind of card, as params/expected_time.yaml has them."""

    rates: dict[str, Rates]  # by KINDS
    spread: Annotated[float, pydantic.Field(ge=1)]  # the range's factor, on either side
    host_us: Range  # for an eager host to launch one op
    measurements: dict[str, dict[str, int]]  # how many the fit rests on, by card and by model
    unseen: tuple[int, int]  # how many the range held, and of how many, with each model left out in turn
    overshoot: pydantic.PositiveFloat  # the most that one of those was over the top of its range, as a factor

    @property
    def holds(self) -> bool:
        return self.unseen[0] >= RELIABLE * self.unseen[1]


@dataclasses.dataclass(frozen=True)
class Demands:
    """For each op: the place of its kind in KINDS, and its time at the peak rate and at the full bandwidth."""

    kinds: np.ndarray
    compute_ms: np.ndarray
    memory_ms: np.ndarray

    @classmethod
    def of(cls, work: Work, ceilings: Ceilings) -> Self:
        return cls(
            kinds=np.array([KINDS.index(_kind_of(cost)) for cost in work.costs], int),
            compute_ms=np.array([cost.compute_ms(ceilings) for cost in work.costs]),
            memory_ms=np.array([ceilings.memory_ms(cost.weight_bytes + cost.activation_bytes) for cost in work.costs]),
        )

    def ms(self, rates: dict[str, Rates]) -> np.ndarray:
        """Return each op's time: that of any kernel, and then of its matmuls or its bytes, whichever is longer."""
        table = np.array([[rates[k].kernel_us, rates[k].peak_share, rates[k].bandwidth_share] for k in KINDS])
        kernel_us, peak_share, bandwidth_share = table[self.kinds].T
        return kernel_us / 1e3 + np.maximum(self.compute_ms / peak_share, self.memory_ms / bandwidth_share)


def _kind_of(cost: OpCost) -> str:
    if op_classes.class_of(cost.op) == "attention":
        return "attention"
    if not cost.flops:
        return "other"
    return "unaligned" if op_classes.is_unaligned(cost.dtype, *cost.dims[1:]) else "product"


def fit_of(card: Card) -> Fit | None:
    """None for a kind of card that has no measurements, as a CPU."""
    return files.read_data(files.catalogue("params", "*.yaml")["expected_time"], dict[str, Fit]).get(card.kind)


def around(middle_ms: float, floor_ms: float, spread: float) -> Range:
    low = max(middle_ms / spread, floor_ms)
    return low, max(middle_ms, low) * spread


def device_ms(work: Work, card: Card, fit: Fit) -> Range:
    """Return the range of the device's own time, with the ops as they are counted, and their launches captured."""
    ceilings = card.ceilings()
    return around(float(Demands.of(work, ceilings).ms(fit.rates).sum()), work.floor(ceilings).ms, fit.spread)


def host_ms(work: Work, fit: Fit, device: Range, waits: bool) -> Range:
    """Return what an eager host would add. It launches one op while the device runs the last, unless it waits."""
    low, high = (len(work.costs) * us / 1e3 for us in fit.host_us)
    if waits:  # at best the two still overlap, and at worst they take turns
        return max(low - device[0], 0.0), high
    return max(low - device[1], 0.0), max(high - device[0], 0.0)


def basis(card: Card, fit: Fit | None) -> str:
    """Say what the range on this card rests on, or why there is none."""
    if fit is None:
        return "There are no measurements to give a range."
    held, tried = fit.unseen
    text = f"{held} of {tried} measured times fell in their predicted range"
    if not fit.holds:
        return f"No range is given for this kind of card, since only {text}."
    own = sum(fit.measurements.get(card.name, {}).values())
    return f"{text}, with {wording.plural(own, 'measurement') if own else 'no measurement'} of this card."
