"""How a port's tensor may hold a reference's: in any order of axes, padded, or as a slice of a fused one."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.core import formats

Shape = tuple[int, ...]

SAMPLE = 256  # values, by which a tensor is recognised
MOST_AXES = 5  # that are tried in every order
MOST_PARTS = 8  # of a fused axis
MOST_LAYOUTS = 256
GOLDEN = 0.6180339887498949


class Layout(NamedTuple):
    """A view of a contiguous tensor, in elements. Flattened, it has the reference's order."""

    offset: int
    shape: Shape
    strides: Shape

    def take(self, x: np.ndarray, shape: Shape) -> np.ndarray:
        if x.size == math.prod(shape) and self.strides == _strides(self.shape):
            return x if x.shape == shape else x.reshape(shape)
        strides = [x.itemsize * stride for stride in self.strides]
        return np.lib.stride_tricks.as_strided(x.ravel()[self.offset :], self.shape, strides).reshape(shape).copy()

    def places(self, flat: np.ndarray) -> np.ndarray:
        return self.offset + np.dot(self.strides, np.unravel_index(flat, self.shape))


@functools.lru_cache(1024)
def sample_places(size: int) -> np.ndarray:
    """Spread the sample over every row and channel."""
    if size <= SAMPLE:
        return np.arange(size)
    step = int(size * GOLDEN)
    while math.gcd(step, size) != 1:
        step += 1
    return np.arange(SAMPLE, dtype=np.int64) * step % size


@functools.lru_cache(4096)
def between(theirs: Shape, ours: Shape) -> tuple[list[Layout], np.ndarray]:
    """List the layouts in which a tensor of one shape may hold one of another, each with the places of its sample."""
    size = math.prod(ours)
    held, wanted = (tuple(n for n in shape if n != 1) or (1,) for shape in (theirs, ours))
    found: dict[bytes, tuple[Layout, np.ndarray]] = {}
    if math.prod(held) >= size:
        every = _reordered(held, wanted) if math.prod(held) == size else _inside(held, wanted)
        for layout in dict.fromkeys(itertools.islice(every, 4 * MOST_LAYOUTS)):
            places = layout.places(sample_places(size))
            found.setdefault(places.tobytes(), (layout, places))
    kept = list(found.values())[:MOST_LAYOUTS]
    return [layout for layout, _ in kept], np.array([places for _, places in kept], np.int64)


def _strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def _in_order(layout: Layout, order: Sequence[int]) -> Layout:
    return Layout(layout.offset, tuple(layout.shape[i] for i in order), tuple(layout.strides[i] for i in order))


def _reordered(held: Shape, wanted: Shape) -> Iterator[Layout]:
    """Either tensor may have merged the axes that the other has put in another order."""
    for order in itertools.permutations(range(len(held))) if len(held) <= MOST_AXES else [range(len(held))]:
        yield _in_order(Layout(0, held, _strides(held)), order)
    for order in itertools.permutations(range(len(wanted))) if len(wanted) <= MOST_AXES else []:
        stored = tuple(wanted[i] for i in order)
        yield _in_order(Layout(0, stored, _strides(stored)), np.argsort(order).tolist())


def _inside(held: Shape, wanted: Shape) -> Iterator[Layout]:
    """Each axis of the larger tensor has a run of the smaller one's axes, with room to spare."""
    axes = list(range(len(wanted)))
    first_last = [[*axes[:i], *axes[i + 1 :], i] for i in axes[:2]]
    last_first = [[*axes[:i], axes[-1], *axes[i:-1]] for i in axes[:2]]
    heads_first = [*axes[:-3], axes[-2], axes[-3], axes[-1]] if len(axes) > 2 else axes
    merged = [held, (math.prod(held[:-1]), held[-1]), (*held[:-2], math.prod(held[-2:]))]
    for order in dict.fromkeys(map(tuple, [axes, *first_last, *last_first, heads_first])):
        stored = tuple(wanted[i] for i in order)
        for larger in dict.fromkeys(merged):
            for cuts in itertools.combinations_with_replacement(range(len(stored) + 1), len(larger) - 1):
                runs = [stored[start:end] for start, end in itertools.pairwise((0, *cuts, len(stored)))]
                yield from (_in_order(layout, np.argsort(order).tolist()) for layout in _slices(larger, runs))
    yield from _interleaved(held, wanted)


def _slices(larger: Shape, runs: Sequence[Shape]) -> Iterator[Layout]:
    """Any axis may be padded to whole tiles, and any two in other ways. One may start further on."""
    spare = [(n, math.prod(run), stride) for n, run, stride in zip(larger, runs, _strides(larger), strict=True)]
    if (
        any(n < used for n, used, _ in spare)
        or sum(n not in (used, formats.round_up(used)) for n, used, _ in spare) > 2
    ):
        return
    shape = tuple(itertools.chain(*runs))
    strides = tuple(outer * inner for run, (*_, outer) in zip(runs, spare, strict=True) for inner in _strides(run))
    yield Layout(0, shape, strides)
    if len(fused := [axis for axis in spare if axis[0] not in (axis[1], formats.round_up(axis[1]))] or spare[-1:]) == 1:
        n, used, stride = fused[0]
        starts = range(0, n - used + 1, used) if n <= MOST_PARTS * used else range(0, 2 * used, used)
        for start in {*starts, *(n - used - start for start in starts)} - {0}:
            yield Layout(start * stride, shape, strides)


def _interleaved(held: Shape, wanted: Shape) -> Iterator[Layout]:
    """Fused results may take turns, as q, k and v do head by head."""
    size = math.prod(wanted)
    parts, rest = divmod(math.prod(held), size)
    if rest or parts > 3 or held[-1] != parts * wanted[-1]:
        return
    for block in (n for n in (1, *range(8, wanted[-1])) if wanted[-1] % n == 0):
        yield from (Layout(part * block, (size // block, block), (parts * block, 1)) for part in range(parts))
