"""The largest batch that meets a deadline, and the batch at which one engine overtakes another."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from workbench.core import timing
from workbench.core.errors import Rejected
from workbench.core.record import Row

CONFIRM_TICKS = timing.samples_needed(95)
QUICK_TICKS = 7
FAR_LARGER = 1.5
RESOLUTION = 0.03  # of the answer; a finer step would be lost in the noise of a p95

Ticks = Callable[[int, int], list[float]]  # (batch, count) to that many times; it raises Rejected if that does not fit


@dataclasses.dataclass(frozen=True)
class Probe:
    batch: int
    samples_ms: list[float]

    @property
    def median_ms(self) -> float:
        return float(np.median(self.samples_ms))

    @property
    def p95_ms(self) -> float:
        return float(np.percentile(self.samples_ms, 95))


@dataclasses.dataclass
class Search:
    best: Probe | None  # confirmed; None if even one environment misses
    limited_by: str  # deadline, memory or max_batch
    ladder: list[Probe]  # quick looks at 1, 2, 4, ...
    trials: list[Probe]  # each of at least `CONFIRM_TICKS`

    @property
    def max_envs(self) -> int:
        return self.best.batch if self.best else 0

    @property
    def first_late(self) -> int | None:
        """The smallest batch that was seen to miss the deadline."""
        larger = [probe.batch for probe in (*self.trials, *self.ladder[-1:]) if probe.batch > self.max_envs]
        return min(larger, default=None) if self.limited_by == "deadline" else None

    def jitter(self, deadline_ms: float) -> str | None:
        """Warn where late ticks set the answer, though the usual one had room, or allows a far larger one."""
        hits = [trial for trial in self.trials if is_jitter(trial, deadline_ms)]
        larger = [trial for trial in self.trials if trial.batch >= FAR_LARGER * max(self.max_envs, 1)]
        hits += [trial for trial in larger if trial.median_ms <= deadline_ms < trial.p95_ms]
        hit = max(hits, key=_batch, default=None)
        if hit is None:
            return None
        return (
            f"jitter set the answer, as batch {hit.batch:,} has a median tick of {hit.median_ms:.3g} ms "
            f"but a p95 of {hit.p95_ms:.3g} ms"
        )

    def why_no_more(self, deadline_ms: float) -> str:
        """Say what ended the search."""
        if caveat := self.jitter(deadline_ms):
            return caveat
        if self.limited_by != "deadline":
            return f"{self.limited_by} ended the search"
        if self.best:
            return f"batch {self.first_late:,} is late"
        if self.trials:
            return f"one environment has a p95 tick of {self.trials[-1].p95_ms:.3g} ms"
        return f"one environment has a median tick of {self.ladder[0].median_ms:.3g} ms"

    def columns(self, deadline_ms: float) -> Row:
        return {
            "max_envs_within_deadline": self.max_envs,
            "is_lower_bound": self.limited_by != "deadline" or self.jitter(deadline_ms) is not None,
            "deadline_p95_ms": self.best and self.best.p95_ms,
            "deadline_ticks": self.best and len(self.best.samples_ms),
            "limited_by": self.limited_by,
            "why_no_more": self.why_no_more(deadline_ms),
        }


def _batch(probe: Probe) -> int:
    return probe.batch


def is_jitter(probe: Probe, deadline_ms: float) -> bool:
    return probe.median_ms < 0.7 * deadline_ms and probe.p95_ms > deadline_ms


def largest_batch(time_ticks: Ticks, deadline_ms: float, max_batch: int) -> Search:
    """Double the batch until even the quickest tick is late, then bisect on the p95."""

    def ticks(batch: int, count: int) -> list[float] | None:
        try:
            return time_ticks(batch, count)
        except Rejected:
            return None

    search = Search(None, "max_batch", [], [])
    low, high, batch = 0, max_batch + 1, 1  # the answer is at least low, and under high
    while high > max_batch and not (search.ladder and search.ladder[-1].batch == max_batch):
        samples = ticks(batch, QUICK_TICKS)
        if samples is None or min(samples) > deadline_ms:
            high, search.limited_by = batch, "deadline" if samples else "memory"
        search.ladder += [Probe(batch, samples)] if samples else []
        batch = min(2 * batch, max_batch)

    while high - low > max(1, RESOLUTION * low):
        batch = max_batch if high > max_batch else (low + high) // 2
        samples = ticks(batch, CONFIRM_TICKS)
        if samples and is_jitter(Probe(batch, samples), deadline_ms):
            # One burst of other work must not halve the answer. The late ticks still count.
            samples = samples + (ticks(batch, 3 * CONFIRM_TICKS) or [])
        search.trials += [Probe(batch, samples)] if samples else []
        if samples and search.trials[-1].p95_ms <= deadline_ms:
            low, search.best = batch, search.trials[-1]
        else:
            high, search.limited_by = batch, "deadline" if samples else "memory"
    return search


def overtakes(fast: Mapping[int, float], slow: Mapping[int, float]) -> int | None:
    """Return the smallest batch from which `fast` wins at every batch that both were timed at."""
    answer = None
    for batch in sorted(fast.keys() & slow.keys(), reverse=True):
        if fast[batch] >= slow[batch]:
            break
        answer = batch
    return answer
