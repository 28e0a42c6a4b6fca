"""Pair each tap of a reference with the port's value that holds the same numbers.

A partner that agrees replaces the reference's own value, so every later error is local, and a match stays sharp at any
depth. Names, shapes and the order of the port's ops only narrow the search.
"""

import bisect
import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from workbench.analysis import layouts
from workbench.analysis.layouts import Layout, Shape
from workbench.backends.adapter import Origin, Reference
from workbench.backends.recording import Value
from workbench.core import masks

NEAR = 0.7  # the error up to which a value may be a tap's faulty partner
LIKE = 0.5  # the correlation from which a value is more like a tap than chance would make it
BEHIND, AHEAD = 6, 12  # values of each shape that are tried, around the latest partner
ALIKE = 4  # and values anywhere, whose mean and deviation are nearest
MOST_LARGER = 64  # times, that a fused or padded tensor is
FEWEST_VALUES = 4  # by which a tensor can be told

Padding = Callable[[str, np.ndarray], np.ndarray | None]  # where a tap holds only padding


@dataclasses.dataclass(frozen=True, eq=False)
class Pair:
    index: int  # of the port's value
    data: np.ndarray  # in the tap's layout, if any fits
    error: float  # on a sample
    is_named: bool = False  # by the port, or shown by a trial
    agrees: bool = False
    rival: "Pair | None" = None  # the value that has the tap's name and shape, where another agrees instead
    with_padding: np.ndarray | None = None  # as the port made it. `data` has the reference's values there


class Sample:
    """A few of a tap's values, from where it is neither masked nor padding."""

    def __init__(self, x: np.ndarray, padded: np.ndarray | None) -> None:
        self.shape = x.shape
        places = layouts.sample_places(x.size)
        self.values = x.ravel()[places].astype(np.float64)
        self.counts = np.isfinite(self.values)
        if x.dtype.kind == "f" and (masked := masks.find(self.values)) is not None:
            self.counts &= ~masked
        if padded is not None:
            self.counts &= ~padded.flat[places]
        self.values = self.values[self.counts]
        self.norm = float(np.linalg.norm(self.values))
        self.is_telling = x.dtype.kind == "f" and len(self.values) >= FEWEST_VALUES and np.ptp(self.values) > 0

    def errors(self, x: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Return the relative error of `x` in each layout. What is not finite counts as lost."""
        found = x.ravel()[places][:, self.counts].astype(np.float64)
        misses = np.linalg.norm(np.where(np.isfinite(found), found, 0) - self.values, axis=1)
        return misses / self.norm if self.norm else np.where(misses > 0, np.inf, 0)

    def error(self, x: np.ndarray) -> float:
        return float(self.errors(x, layouts.sample_places(x.size)[None])[0]) if x.shape == self.shape else math.inf


class Finder:
    """Looks for partners among a port's values. `limits` are the errors under which one agrees, by tap."""

    def __init__(self, values: Sequence[Value], limits: Mapping[str, float], padding: Padding) -> None:
        self.values = values
        self.limits = limits
        self.padding = padding
        self.named = {tap: index for index, value in enumerate(values) for tap in value.taps}
        self.by_shape: dict[Shape, list[int]] = collections.defaultdict(list)
        for index, value in enumerate(values):
            if value.data.dtype.kind == "f":
                self.by_shape[value.data.shape].append(index)
        self._moments: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self.used: dict[tuple[Shape, Shape], Layout] = {}  # the layout in which two shapes last agreed

    def pair_all(self, reference: Reference, forced: Mapping[str, Pair]) -> dict[str, Pair]:
        """Walk the reference, which goes on from each partner that agrees, and from those that are `forced`."""
        pairs: dict[str, Pair] = {}
        passed_on: dict[int, Pair] = {}  # by an array's id: a module may only hand one on
        held = []  # which keeps those ids in use
        taken: set[int] = set()
        latest = -1

        def visit(tap: str, origin: Origin, x: np.ndarray) -> np.ndarray | None:
            nonlocal latest
            if tap not in self.limits:
                return None
            pair = forced.get(tap) or (None if tap in self.named or origin.is_output else passed_on.get(id(x)))
            pair = pair or self.partner(tap, x, latest, origin.is_output, taken)
            if pair is None:
                return None
            pairs[tap] = pair
            taken.add(pair.index)
            if not pair.agrees and tap not in forced:
                passed_on[id(x)] = dataclasses.replace(pair, is_named=False, rival=None)
                held.append(x)
                return None
            latest = pair.index
            passed_on[id(pair.data)] = dataclasses.replace(pair, error=0, agrees=True, is_named=False, rival=None)
            return pair.data

        reference.walk(visit, reference.tapped[0])
        return pairs

    def partner(
        self, tap: str, x: np.ndarray, latest: int, only_named: bool, taken: Collection[int] = ()
    ) -> Pair | None:
        """Return the value that agrees, or else the one of that name, or else a near, later one not `taken`."""
        sample = Sample(x, self.padding(tap, x))
        limit = self.limits[tap]
        named = self._named(tap, x, sample) if tap in self.named else None
        if (named and named.agrees) or only_named or not sample.is_telling:
            return named
        found: list[tuple[float, int, Layout]] = []
        for is_larger in (False, True):
            found += self._nearest(sample, self._candidates(x, latest, is_larger))
            if found and min(found)[0] <= limit:
                error, index, layout = min(found)
                self.used[self.values[index].data.shape, x.shape] = layout
                made = layout.take(self.values[index].data, x.shape)
                return Pair(index, self._unpadded(tap, made, x), error, agrees=True, rival=named, with_padding=made)

        def is_free(index: int) -> bool:
            is_fused = self.values[index].data.size >= 2 * x.size  # so that it holds other taps too
            return index >= latest if is_fused else index > latest and index not in taken

        near = [each for each in found if each[0] <= NEAR and is_free(each[1])]
        if named or not near:
            return named
        error, index, layout = min(near)
        return Pair(index, self._taken(tap, index, layout, x), error)

    def _named(self, tap: str, x: np.ndarray, sample: Sample) -> Pair:
        index = self.named[tap]
        data = masks.written_as(self.values[index].data, x)
        found, places = layouts.between(data.shape, x.shape)
        if not found or (data.dtype.kind == "b") != (x.dtype.kind == "b") or x.dtype.kind == "c":
            agrees = data.shape == x.shape and data.dtype.kind == x.dtype.kind and np.allclose(data, x)
            return Pair(index, data, 0 if agrees else math.inf, is_named=True, agrees=agrees)
        errors = sample.errors(data, places)
        # Another layout than the plain one has to be much nearer. For a tap that is far off, it would be a guess.
        chosen = int(errors.argmin()) if errors.min() < min(errors[0] / 2, NEAR) else 0
        layout = found[chosen] if chosen else self.used.get((data.shape, x.shape), found[0])
        if data.shape == x.shape and not chosen:
            layout = found[0]
        made = layout.take(data, x.shape)
        own = self._unpadded(tap, made, x)
        error = sample.error(own)
        agrees = error <= self.limits[tap]
        if agrees:
            self.used[data.shape, x.shape] = layout
        plain = Pair(index, data, float(errors[0]), is_named=True) if chosen and data.shape == x.shape else None
        return Pair(index, own, error, is_named=True, agrees=agrees, rival=plain, with_padding=made)

    def _taken(self, tap: str, index: int, layout: Layout, x: np.ndarray) -> np.ndarray:
        return self._unpadded(tap, layout.take(self.values[index].data, x.shape), x)

    def _unpadded(self, tap: str, data: np.ndarray, x: np.ndarray) -> np.ndarray:
        padded = self.padding(tap, x)
        return data if padded is None else np.where(padded & np.isfinite(data), x, data)

    def _nearest(self, sample: Sample, candidates: Iterable[int]) -> Iterator[tuple[float, int, Layout]]:
        for index in candidates:
            data = self.values[index].data
            found, places = layouts.between(data.shape, sample.shape)
            errors = sample.errors(data, places)
            yield float(errors.min()), index, found[int(errors.argmin())]

    def _candidates(self, x: np.ndarray, latest: int, is_larger: bool) -> set[int]:
        found = set() if is_larger else set(self._alike(x))
        for shape, indices in self.by_shape.items():
            size = math.prod(shape)
            fits = x.size < size <= max(MOST_LARGER * x.size, 1 << 12) if is_larger else size == x.size
            if fits and layouts.between(shape, x.shape)[0]:
                at = bisect.bisect(indices, latest)
                share = 3 if is_larger else 1
                found.update(indices[max(at - BEHIND // share, 0) : at + AHEAD // share])
        return found

    def _alike(self, x: np.ndarray) -> list[int]:
        """A port may compute a value long before the reference does. No order of axes changes its moments."""
        if x.size not in self._moments:
            indices = [i for shape, same in self.by_shape.items() if math.prod(shape) == x.size for i in same]
            self._moments[x.size] = np.array(indices), np.array([_moments(self.values[i].data) for i in indices])
        known, moments = self._moments[x.size]
        if not len(known):
            return []
        return known[np.argsort(np.abs(moments - _moments(x)).sum(1))[:ALIKE]].tolist()

    def distinct(self, indices: Iterable[int], shape: Shape) -> list[int]:
        """Keep one of each set of values that differ only in layout: one whose layout is known, or else the last."""
        kept: dict[tuple[float, ...], int] = {}
        for index in indices:
            data = self.values[index].data
            key = tuple(float(f"{moment:.4g}") for moment in _moments(data))
            earlier = self.values[kept[key]].data.shape if key in kept else None
            if earlier != shape and (earlier, shape) not in self.used:
                kept[key] = index
        return list(kept.values())

    def guesses(self, tap: str, x: np.ndarray, indices: Iterable[int]) -> list[Pair]:
        """Rank those of the port's values that have a tap's size, though they may be nothing like it.

        First come those that are like it but for a scale, and then those of the nearest scale.
        """
        sample = Sample(x, self.padding(tap, x))
        ranked = []
        for index in indices:
            data = self.values[index].data
            if data.size != x.size or data.dtype.kind != "f" or not sample.norm:
                continue
            found, places = layouts.between(data.shape, x.shape)
            seen = np.nan_to_num(data.ravel()[places][:, sample.counts].astype(np.float64), posinf=0, neginf=0)
            norms = np.linalg.norm(seen, axis=1) + 1e-30
            likeness = np.abs(_standardised(seen) @ _standardised(sample.values))
            if likeness.max() > LIKE:
                layout, rank = found[int(likeness.argmax())], 1 - likeness.max()
            else:
                layout, rank = self.used.get((data.shape, x.shape), found[0]), 1 + abs(np.log(norms[0] / sample.norm))
            ranked.append(Pair(index, self._taken(tap, index, layout, x), float(rank)))
        return sorted(ranked, key=lambda pair: pair.error)


def _standardised(x: np.ndarray) -> np.ndarray:
    centred = x - x.mean(-1, keepdims=True)
    return centred / (np.linalg.norm(centred, axis=-1, keepdims=True) + 1e-30)


def _moments(x: np.ndarray) -> tuple[float, float]:
    with np.errstate(all="ignore"):
        flat = x.ravel()
        return float(np.nan_to_num(flat.mean())), float(np.nan_to_num(np.sqrt(np.dot(flat, flat) / flat.size)))
