"""The ratio of two times, and which of two traces is faster. They take turns, so whatever drifts slows both alike."""

import dataclasses
import math
import random
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.core import timing
from workbench.core.errors import WorkbenchError
from workbench.core.trace import Trace

CONFIDENCE = 0.99
MIN_PAIRS = 8  # the fewest whose interval one outlier cannot widen
MIN_PROCESSES = 3  # a side, for the spread between processes to be known


class Ratio(NamedTuple):
    """b's time over a's, and its interval."""

    value: float
    low: float
    high: float

    def verdict(self, min_effect: float) -> str:
        """A difference must be both certain and large enough to matter; `same` rules out one that matters."""
        if self.low > 1 and self.value > 1 + min_effect:
            return "slower"
        if self.high < 1 and self.value < 1 / (1 + min_effect):
            return "faster"
        return "same" if 1 / (1 + min_effect) <= self.low and self.high <= 1 + min_effect else "ambiguous"


def time_ratio(a_ms: Sequence[float], b_ms: Sequence[float], paired: bool = False) -> Ratio:
    """Return the ratio of the medians, or for times that were taken in pairs the median ratio, with a 99% interval.

    It is Bonett and Price's interval, on logarithms, with Student's t so that it holds for three times too.
    """
    from scipy.special import stdtrit

    a, b = np.asarray(a_ms), np.asarray(b_ms)
    if paired:
        a, b = np.ones(1), b / a
    value = float(np.median(b) / np.median(a))
    errors, freedoms = zip(_median_error(np.log(a)), _median_error(np.log(b)), strict=True)
    margin = math.exp(stdtrit(max(sum(freedoms), 1), (1 + CONFIDENCE) / 2) * math.hypot(*errors))
    return Ratio(value, value / margin, value * margin)


def _median_error(values: np.ndarray) -> tuple[float, int]:
    """Estimate a median's standard error from two order statistics, with the gaps between as degrees of freedom."""
    from scipy.special import bdtr, ndtri

    n = len(values)
    if n == 1:
        return 0.0, 0
    outside = max(round((n + 1) / 2 - math.sqrt(n)) - 1, 0)  # values beyond each of the two
    middle = np.sort(values)[outside : n - outside]
    z = -ndtri(bdtr(outside, n, 0.5))
    return (middle[-1] - middle[0]) / (2 * z), len(middle) - 1


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`verdict` is about b: faster, slower, same or ambiguous. `ratio` is b's time over a's, and `ci` its interval."""

    verdict: str
    ratio: float
    ci: tuple[float, float]
    a: timing.Timing
    b: timing.Timing

    def against(self, other: str) -> str:
        """Say how b's speed compares with a's, as the end of a sentence about b. `other` names a."""
        low, high = self.ci
        if self.verdict == "faster":
            return f"is {1 / self.ratio:.3g} times as fast as {other} (99% interval {1 / high:.3g} to {1 / low:.3g})"
        if self.verdict == "slower":
            return f"takes {self.ratio:.3g} times as long as {other} (99% interval {low:.3g} to {high:.3g})"
        interval = f"the ratio of their times has a 99% interval of {low:.3g} to {high:.3g}"
        if self.verdict == "same":
            return f"is as fast as {other} ({interval})"
        return f"cannot be told from {other} in speed ({interval})"

    def __repr__(self) -> str:
        (low, high), pairs = self.ci, len(self.a.samples_ms)
        return f"{self.verdict}: b takes {self.ratio:.3f} times a's time ({low:.3f} to {high:.3f}, {pairs} pairs)"


def compare_traces(
    a: Trace, b: Trace, *, reps: int = 500, budget_s: float = 5, min_effect: float = 0.04, settle: bool = False
) -> Comparison:
    """Time up to `reps` pairs, each in random order. It stops early once the interval is narrow, or at `budget_s`.

    With `settle`, an untimed replay comes before each sample, so that neither is timed in the other's caches, or
    beside the other framework's threads while they still spin.
    """
    for trace in (a, b):
        if trace.session.device.mode != "real":
            raise WorkbenchError(f"{trace.session.device.name} gives no times to compare")
        timing.validate_replay(trace)
        timing.sample_ms(trace)
    order, start = random.Random(0), time.perf_counter()
    times: tuple[list[float], list[float]] = ([], [])
    for pairs in range(1, max(reps, MIN_PAIRS) + 1):
        for side in order.sample((0, 1), 2):
            if settle:
                timing.sample_ms((a, b)[side])
            times[side].append(timing.sample_ms((a, b)[side]))
        if pairs >= MIN_PAIRS and time.perf_counter() - start > budget_s:
            break
        if pairs % 25 == 0 and np.ptp(time_ratio(*times, paired=True)) < min_effect / 2:
            break
    ratio = time_ratio(*times, paired=True)
    timings = [
        timing.Timing(samples, device=trace.session.device) for samples, trace in zip(times, (a, b), strict=True)
    ]
    return Comparison(ratio.verdict(min_effect), ratio.value, (ratio.low, ratio.high), *timings)
