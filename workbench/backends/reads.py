"""Which bytes of each weight and input a call has read, so that every counter tells a first read from a later one."""

import collections
import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from workbench.core.work import OpCost, Reread

MOST_RUNS = 1 << 21  # a view that is scattered over more pieces is taken to be one piece of its size


@dataclasses.dataclass(frozen=True)
class View:
    """A weight or an input, or a strided part of one. Strides and the offset are in values."""

    key: Hashable  # the memory that it lies in
    name: str
    is_input: bool
    value_bytes: float
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def whole(cls, key: Hashable, name: str, shape: Sequence[int], nbytes: float, is_input: bool = False) -> Self:
        return cls(key, name, is_input, nbytes / max(math.prod(shape), 1), tuple(shape), _dense_strides(shape))

    def transposed(self, order: Sequence[int]) -> Self:
        shape = tuple(self.shape[axis] for axis in order)
        return dataclasses.replace(self, shape=shape, strides=tuple(self.strides[axis] for axis in order))

    def sliced(self, axis: int, places: range) -> Self:
        shape = list(self.shape)
        strides = list(self.strides)
        shape[axis] = len(places)
        strides[axis] *= abs(places.step)
        offset = self.offset + min(places[0], places[-1]) * self.strides[axis] if places else self.offset
        return dataclasses.replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def reshaped(self, shape: Sequence[int]) -> Self | None:
        """None where that needs a copy."""
        long_axes = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]
        sizes = [size for size, _ in long_axes]
        strides = [stride for _, stride in long_axes]
        if sizes == [size for size in shape if size != 1]:
            kept = tuple(0 if size == 1 else strides.pop(0) for size in shape)
            return dataclasses.replace(self, shape=tuple(shape), strides=kept)
        if tuple(strides) == _dense_strides(sizes):
            return dataclasses.replace(self, shape=tuple(shape), strides=_dense_strides(shape))
        return None

    def runs(self, picks: Mapping[int, np.ndarray]) -> tuple[np.ndarray, int]:
        """Where its unbroken pieces start, and their length. `picks` has indices by axis, which broadcast."""
        if 0 in self.shape:
            return np.zeros(0, np.int64), 0
        starts = np.array(self.offset, np.int64)
        for axis, indices in picks.items():
            starts = starts + np.asarray(indices, np.int64) % self.shape[axis] * self.strides[axis]
        starts = np.unique(starts)
        length = 1
        for axis in np.argsort(self.strides).tolist():
            size = self.shape[axis]
            stride = self.strides[axis]
            if axis in picks or size == 1 or stride == 0:
                continue
            if stride <= length:
                length += (size - 1) * stride
            elif starts.size * size > MOST_RUNS:
                length *= size
            else:
                starts = np.add.outer(np.arange(size) * stride, starts).reshape(-1)
        return starts, length


def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclasses.dataclass
class Traffic:
    """What one op moves."""

    weights: dict[str, int] = dataclasses.field(default_factory=dict)  # what no earlier op has read
    activation_bytes: int = 0
    rereads: tuple[Reread, ...] = ()

    def cost(self, op: str, dtype: str, flops: int, **fields: Any) -> OpCost:
        return OpCost(op, dtype, flops, self.weights, self.activation_bytes, rereads=self.rereads, **fields)


class Reads:
    def __init__(self) -> None:
        self.input_bytes = 0
        self._spans: dict[Hashable, tuple[np.ndarray, np.ndarray, float]] = {}  # starts, ends, and their total
        self._count = 0
        self._charged: collections.Counter[str] = collections.Counter()  # by a weight's name
        self._latest: dict[Hashable, int] = {}  # the number of the last read, by memory and by place in it

    def read(self, traffic: Traffic, view: View, picks: Mapping[int, np.ndarray] | None = None) -> None:
        """A weight is charged to the first op that reads it. To later ones it is an activation, and a reread."""
        starts, length = view.runs(picks or {})
        new = self._cover(view.key, starts * view.value_bytes, length * view.value_bytes)
        nbytes = round(starts.size * length * view.value_bytes)
        traffic.activation_bytes += nbytes
        self._count += 1
        if view.is_input:
            self.input_bytes += new
        elif starts.size:
            traffic.weights[view.name] = traffic.weights.get(view.name, 0) + new
            traffic.activation_bytes -= new
            self._charged[view.name] += new
        place = (view.key, view.offset)  # layers may lie in one stacked weight
        if nbytes > new and view.key in self._latest:
            again = Reread(nbytes - new, self._latest.get(place, self._latest[view.key]), self._count, view.is_input)
            if not view.is_input:
                charged = self._charged[view.name]
                share = again.nbytes / charged if charged else None
                again = again._replace(weight=list(traffic.weights).index(view.name), share=share)
            traffic.rereads += (again,)
        self._latest[place] = self._latest[view.key] = self._count

    def _cover(self, key: Hashable, starts: np.ndarray, length: float) -> int:
        """Add spans of bytes, and return how many of the bytes are new."""
        if not starts.size:
            return 0
        old_starts, old_ends, old_total = self._spans.get(key, (np.zeros(0), np.zeros(0), 0.0))
        ends = np.sort(np.concatenate([old_ends, starts + length]))
        starts = np.sort(np.concatenate([old_starts, starts]))
        gaps = starts[1:] > ends[:-1]
        starts = starts[np.concatenate([[True], gaps])]
        ends = ends[np.concatenate([gaps, [True]])]
        total = float((ends - starts).sum())
        self._spans[key] = (starts, ends, total)
        return round(total) - round(old_total)
