"""The one rule for a tensor's slices: along any axis, each is judged against how much its own signal varies.

So neither a large neighbour nor an offset hides an error. A small slice may also be nothing but what rounding leaves of
larger terms. That is told by its error, which is then unrelated to its values, and no larger than the others' noise.
"""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from workbench.core import tolerances

FEW = 8  # values, under which a slice shows no variation, and its error may be small by luck
LEAK, FEW_LEAK = 10, 100  # noise is at most this many times that of the slices that pass, or of an emulation
NEGLIGIBLE = 1e-5  # of the largest slice: float32's own rounding leaves as much
RESOLUTION = 12  # a slice's scale is at least its size over this, so that its own rounding passes
GAIN = 0.4  # an error that is this share of the signal, and follows it, is a wrong sign, a wrong unit or a loss
CHANCE = 1e-3  # that noise follows the signal so closely in any slice
NEGATED = 0.01
ROW = "row {}"


@dataclasses.dataclass
class _Slices:
    """A tensor and its error, as (before, slices, after)."""

    name: str  # with {} for a slice's index
    reference: np.ndarray
    error: np.ndarray

    def __post_init__(self) -> None:
        self.count = self.reference.shape[1]
        self.length = self.reference.size // self.count
        self.mean = self.reference.mean((0, 2), np.float64)
        self.centred = self.reference - self.mean.astype(self.reference.dtype)[:, None]
        self.variation = np.sqrt(self._mean_of(self.centred, self.centred))
        self.size = np.hypot(self.variation, self.mean)
        self.miss = np.sqrt(self._mean_of(self.error, self.error))
        self.matters = self.size > NEGLIGIBLE * self.size.max()

    def _mean_of(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.einsum("bij,bij->i", a, b).astype(np.float64) / self.length

    @functools.cached_property
    def scale(self) -> np.ndarray:
        """What each slice's error is measured against. One that hardly varies is measured as the others are."""
        if self.length < FEW or not self.matters.any():
            return self.size
        if self.count == 1:
            return np.where(self.variation > NEGLIGIBLE * self.size, 2 * self.variation, self.size)
        typical = np.median(np.hypot(self.variation, self.mean - np.median(self.mean))[self.matters])
        return np.maximum.reduce([self.variation, np.minimum(self.size, typical), self.size / RESOLUTION])

    def too_large(self, tolerance: float, emulated: np.ndarray) -> np.ndarray:
        own = tolerances.CHANNEL_FACTOR * tolerance * self.scale
        typical = np.median(self.scale[self.matters]) if self.matters.any() else 0
        most = tolerances.SLICE_FACTOR * tolerance * np.maximum(self.scale, typical / 2)
        leak = LEAK if self.length >= FEW else FEW_LEAK
        noise = leak * self.miss.max(where=self.miss <= own, initial=0)
        allowed = np.where(self.matters, np.maximum(own, np.minimum(noise, most)), most)
        return self.miss > np.maximum(allowed, (leak if self.count > 1 else tolerances.EMULATION_FACTOR) * emulated)

    @functools.cached_property
    def slope(self) -> np.ndarray:
        """How much of each slice's own signal its error is."""
        varies = self.variation > NEGLIGIBLE * self.size.max()
        return np.divide(self._mean_of(self.centred, self.error), self.variation**2, np.zeros(self.count), where=varies)

    def follows(self, tolerance: float) -> np.ndarray:
        """Tell for each slice whether its error follows its signal more closely than chance would have it."""
        found = np.zeros(self.count, bool)
        if self.count * NEGATED ** min(self.length, FEW) < 0.1:
            turned = self.error + 2 * self.reference
            found = self.matters & (np.sqrt(self._mean_of(turned, turned)) <= NEGATED * self.size)
        if self.length < 3:
            return found
        noise = np.maximum(self.miss**2 - self.error.mean((0, 2), np.float64) ** 2, 1e-300)
        explained = (self.slope * self.variation) ** 2
        pooled = explained.sum() and (self.slope * self.variation**2).sum() / (self.variation**2).sum()
        is_common = abs(pooled) >= GAIN and explained.sum() > noise.sum() / 4 and self.length >= FEW
        # A slice that is all but constant has no signal to lose.
        is_flat = self.variation < np.minimum(2 * tolerance * np.median(self.variation), self.size / 100)
        for i in np.flatnonzero((np.abs(self.slope) >= GAIN) & ~is_flat):
            unexplained = max(1 - explained[i] / noise[i], 1e-4)
            stands_out = unexplained < 0.01 or self.variation[i] > 3 * np.sqrt(np.median(noise))
            squares = (self.centred[:, i] / self.variation[i]).astype(np.float64) ** 2
            values = squares.sum() ** 2 / (squares**2).sum()  # that count: one spike is one value
            is_sure = self.count * unexplained ** ((values - 2) / 2) < CHANCE
            found[i] |= is_common or (stands_out and is_sure)
        return found


def _views(reference: np.ndarray, error: np.ndarray) -> Iterator[_Slices]:
    """Slice along the last axis, into rows, along each other axis, and then not at all."""
    axes = [axis for axis, n in enumerate(reference.shape) if n > 1]
    shapes = {}
    for axis in reversed(axes):
        name = "channel {}" if axis == axes[-1] else f"index {{}} of axis {axis}"
        shapes[int(np.prod(reference.shape[:axis])), reference.shape[axis]] = name
        if axis == axes[-1] and len(axes) > 1:
            shapes[1, reference.size // reference.shape[axis]] = ROW
    if len(axes) == 2:
        shapes[1, reference.shape[axes[0]]] = ROW
    for (before, count), name in (shapes | {(1, 1): "the whole"}).items():
        yield _Slices(name, reference.reshape(before, count, -1), error.reshape(before, count, -1))


def _rounding(part: _Slices, error: np.ndarray) -> np.ndarray:
    """Return an emulation's error in each slice. A row may be exact by luck, so it has that of the slices around it."""
    squares = np.square(error, dtype=np.float64).squeeze()
    own = squares.reshape(part.error.shape).mean((0, 2))
    if part.name == ROW and squares.ndim > 2:
        axes = set(range(squares.ndim))
        around = [squares.mean(tuple(axes - {axis}), keepdims=True) for axis in range(squares.ndim - 1)]
        own = np.maximum(own, functools.reduce(np.minimum, around).ravel())
    return np.sqrt(own)


def fault(actual: np.ndarray, reference: np.ndarray, tolerance: float, emulated: np.ndarray | None = None) -> str:
    """Describe a slice whose error is too large and is no noise. `emulated` shows what rounding does."""
    for part in _views(reference, actual - reference):
        expected = np.zeros(part.count) if emulated is None else _rounding(part, emulated - reference)
        follows = part.follows(tolerance) & (part.miss > tolerances.EMULATION_FACTOR * expected)
        if (wrong := np.flatnonzero(part.too_large(tolerance, expected) | follows)).size:
            i = wrong[np.argmax(part.miss[wrong] / np.maximum(part.scale[wrong], 1e-300))]
            varies = part.length >= FEW and part.variation[i] > NEGLIGIBLE * part.size[i]
            error = part.miss[i] / (part.variation[i] if varies else part.size[i] or part.size.max() or 1)
            return (
                f"{part.name.format(i)} has an error of {error:.3g} times its own {'variation' if varies else 'size'}"
            )
    return ""


def lost(actual: np.ndarray, reference: np.ndarray) -> str:
    """Describe a slice that has lost most of its values, whether or not a format explains that."""
    for part in _views(reference, actual - reference):
        if (gone := np.flatnonzero(part.follows(0) & (part.slope < -0.9) & (part.miss > part.size / 2))).size:
            return f"{part.name.format(gone[0])} is lost"
    return ""
