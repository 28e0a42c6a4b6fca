"""What the precision search asks of a model, and a policy as the search holds it."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

from workbench.analysis.budget import Budget, Scores
from workbench.analysis.check_result import PortCheck
from workbench.analysis.measure import Measurement
from workbench.core import tolerances
from workbench.core.errors import RunWarning
from workbench.core.formats import Calibrated, Int8Products
from workbench.core.host.hardware import Device
from workbench.core.interleave import Comparison
from workbench.core.policy import Policy
from workbench.core.record import Row
from workbench.core.work import Work

Assignment = Mapping[str, str]  # matrix: format
ByFormat = dict[str, dict[str, float]]  # matrix: a figure in each format that it may have

EMULATED = "emulated"


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A policy, or a model that was made in it, with its scores on one part of the data."""

    name: str
    assignment: dict[str, str]
    scores: Scores
    total_bytes: int  # streamed in one call
    stored_bytes: int
    cost: float  # what the search minimises, in milliseconds
    speed: Comparison | None = None  # of a real model, against float32
    check: PortCheck | None = None  # these two are from `verify`
    measurement: Measurement | None = None

    @property
    def error(self) -> float:
        return self.scores.error.mean

    def fields(self) -> Row:
        fields: Row = {"total_bytes": self.total_bytes, "stored_bytes": self.stored_bytes or None}
        if self.speed:
            low, high = self.speed.ci
            fields |= {"speed": self.speed.verdict, "time_ratio": self.speed.ratio}
            fields |= {"time_ratio_low": low, "time_ratio_high": high}
        return fields | self.scores.fields()


class Searchable(abc.ABC):
    """A model whose matrices can be put in other formats, with data that is split in two."""

    others: str  # the format of the activations, and of the weights that are not chosen for
    source = ""  # of the held-out data, where that is not simply the user's
    made_up = False  # the held-out batches are noisy copies of the search's
    device: Device | None = None  # the target, where that is this host

    @abc.abstractmethod
    def offered(self) -> dict[str, list[str]]:
        """List the formats that each matrix may have."""

    @abc.abstractmethod
    def work(self, assignment: Assignment) -> Work: ...

    @abc.abstractmethod
    def emulate(self, assignment: Assignment, held_out: bool = False) -> Scores: ...

    @abc.abstractmethod
    def error_alone(self, layer: str, dtype: str) -> float:
        """Return the output's error on the search's data, with only that matrix rounded."""

    # A model that can do more replaces these.

    def versions(self, budget: Budget) -> list[Self]:
        """Return itself with each format of activations that is worth a search."""
        return [self]

    def overrides(self, assignment: Assignment) -> dict[str, str]:
        """Add what a policy needs beyond the choice: pinned matrices, and calibrated scales."""
        return dict(assignment)

    def stored_bytes(self, assignment: Assignment) -> dict[str, int]:
        """Count what each weight takes, where that is more than a call streams."""
        return {}

    def measured_ms(self) -> ByFormat | None:
        """Time each matrix's matmuls in each format, where the target is this host."""
        return None

    def score(self, assignment: Assignment) -> Scores:
        """Score a policy on the search's data, as truly as this host can."""
        return self.emulate(assignment)

    def judge(self, finalists: Sequence[Candidate]) -> list[Candidate]:
        """Pick a policy, and score it on the held-out data: emulated, and then for real if it can run here.

        The finalists all keep the budget on the search's data. The first is the search's choice.
        """
        chosen = finalists[0]
        return [dataclasses.replace(chosen, name=EMULATED, scores=self.emulate(chosen.assignment, held_out=True))]

    def notes(self) -> list[RunWarning]:
        return []

    def policy(self, assignment: Assignment, error: float = 0, description: str = "") -> Policy:
        """Make the policy of an assignment whose mean error is to be within `error`."""
        overrides = self.overrides(assignment)
        calibrated = {name: dtype for name, dtype in overrides.items() if isinstance(dtype, Calibrated)}
        return Policy.model_validate(
            {
                "name": "searched",
                "description": description,
                "others": self.others,
                "overrides": {name: str(dtype) for name, dtype in overrides.items()},
                "input_limits": {name: dtype.limit for name, dtype in calibrated.items()},
                "input_divisors": {name: dtype.divisors for name, dtype in calibrated.items() if dtype.divisors},
                "int8_products": any(isinstance(dtype, Int8Products) for dtype in overrides.values()),
                "tolerance": tolerances.BUDGET_FACTOR * error or tolerances.of(self.others).output,
            }
        )
