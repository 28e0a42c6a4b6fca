"""What a policy may cost in accuracy, what it costs on some batches, and whether those can tell."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.core.record import Row

FEWEST_BATCHES = 3  # for a verdict
MARGIN = 3  # standard errors that a tuned policy must leave, since the search favours those that were lucky
LEAST_MARGIN = 0.02  # of the mean
BLIND_MARGIN = 0.1  # and where one batch shows no spread
EXACT = 1e-5  # an error that float32 itself explains


class Estimate(NamedTuple):
    """A mean over batches, with its 95% interval. One batch gives none."""

    mean: float
    worst: float
    low: float | None = None
    high: float | None = None
    standard_error: float | None = None

    @property
    def with_margin(self) -> float:
        if self.standard_error is None:
            return self.mean + BLIND_MARGIN * abs(self.mean)
        return self.mean + max(MARGIN * self.standard_error, LEAST_MARGIN * abs(self.mean))

    def fields(self, name: str) -> Row:
        return {name: self.mean, f"{name}_low": self.low, f"{name}_high": self.high, f"{name}_worst": self.worst}

    def __str__(self) -> str:
        if self.low is None or self.high is None:
            return f"{self.mean:.3g}"
        return f"{self.mean:.3g} (95% interval {self.low:.3g} to {self.high:.3g}, worst batch {self.worst:.3g})"


def estimate(values: Sequence[float], examples: Sequence[int]) -> Estimate:
    """Weight each batch by its examples, and give Student's interval."""
    from scipy import special

    x = np.array(values)
    shares = np.array(examples) / sum(examples)
    mean = float(shares @ x)
    if len(x) < 2 or not math.isfinite(mean):
        return Estimate(mean, float(x.max()))
    standard_error = math.sqrt(np.sum((shares * (x - mean)) ** 2) * len(x) / (len(x) - 1))
    half = float(special.stdtrit(len(x) - 1, 0.975)) * standard_error
    return Estimate(mean, float(x.max()), mean - half, mean + half, standard_error)


@dataclasses.dataclass(frozen=True)
class Scores:
    """A row for each batch: `batch`, `examples` and `rel_l2`; with a metric, `reference`, `metric` and `drop` too."""

    batches: list[Row]

    @property
    def examples(self) -> int:
        return sum(row["examples"] for row in self.batches)

    def of(self, column: str) -> Estimate:
        return estimate([row[column] for row in self.batches], [row["examples"] for row in self.batches])

    @functools.cached_property
    def error(self) -> Estimate:
        error = self.of("rel_l2")
        return error if error.low is None else error._replace(low=max(error.low, 0))

    @functools.cached_property
    def drop(self) -> Estimate | None:
        if "drop" not in self.batches[0]:
            return None
        drop = self.of("drop")
        unchanged = sum(row["drop"] == 0 for row in self.batches)
        if drop.high is None or 2 * unchanged < len(self.batches) or self.error.mean < EXACT:
            return drop
        # Few flipped answers show too little spread. By the rule of three, n examples cannot rule out 3 in n more.
        unseen = 3 / self.examples * max(abs(self.of("reference").mean), 1)
        return drop._replace(high=max(drop.high, drop.mean + unseen))

    def fields(self) -> Row:
        fields = self.error.fields("rel_l2")
        if self.drop:
            fields |= {"metric": self.of("metric").mean, "reference_metric": self.of("reference").mean}
            fields |= self.drop.fields("drop")
        return fields


@dataclasses.dataclass(frozen=True)
class Budget:
    """Limits on the mean over batches. Where both are given, both must hold."""

    error: float | None = None  # the outputs' relative L2 error
    drop: float | None = None  # of the user's metric

    def _pairs(self, scores: Scores) -> list[tuple[Estimate, float]]:
        pairs = [(scores.error, self.error), (scores.drop, self.drop)]
        return [(found, limit) for found, limit in pairs if found is not None and limit is not None]

    def holds(self, scores: Scores, share: float = 1) -> bool:
        return all(found.mean <= share * limit for found, limit in self._pairs(scores))

    def holds_with_margin(self, scores: Scores) -> bool:
        return all(found.with_margin <= limit for found, limit in self._pairs(scores))

    def verdict(self, scores: Scores) -> str:
        """Say "missed" if a mean is over its limit, "met" if each whole interval is under, and else "undecided"."""
        if not self.holds(scores):
            return "missed"
        is_clear = all(found.high is not None and found.high <= limit for found, limit in self._pairs(scores))
        return "met" if is_clear and len(scores.batches) >= FEWEST_BATCHES else "undecided"

    def __str__(self) -> str:
        limits = {"error_budget": self.error, "max_drop": self.drop}
        return " and ".join(f"{name}={limit:g}" for name, limit in limits.items() if limit is not None)


def outcome(budget: Budget, verdict: str, scores: Scores, numerics: str) -> str:
    """Say in a sentence whether a budget was kept on the held-out data."""
    opening = {
        "met": f"keeps {budget}",
        "missed": f"misses {budget}",
        "undecided": f"may keep {budget}, but the data is too little to tell",
    }[verdict]
    count = len(scores.batches)
    batches = "1 held-out batch" if count == 1 else f"{count:,} held-out batches"
    text = f"its {numerics} error is {scores.error if budget.error else format(scores.error.mean, '.3g')}"
    if scores.drop:
        text += f", and the metric is {scores.of('metric').mean:.4g} against {scores.of('reference').mean:.4g}"
    if budget.drop is not None:
        text += f", a drop of {scores.drop}"
    return f"{opening}: on {batches}, {text}."
