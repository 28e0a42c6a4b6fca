"""A convolution's shape, its seeded data, and its float32 reference."""

import math
import zlib
from typing import Any, Self

import numpy as np
import pydantic
from pydantic import NonNegativeInt, PositiveInt

from workbench.core import formats
from workbench.core.host.settings import Strict

Pair = tuple[int, int]  # along the height, and along the width
Size = PositiveInt | tuple[PositiveInt, PositiveInt]
Sides = tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt]  # top, bottom, left, right


def _pair(size: Any) -> Pair:
    return (size, size) if isinstance(size, int) else size


def _text(size: Any) -> str:
    return str(size) if isinstance(size, int) else "x".join(map(str, size))


class Shape(Strict):
    """By default batch 1, no bias, and the padding that keeps the size of the input."""

    height: PositiveInt
    width: PositiveInt
    cin: PositiveInt
    cout: PositiveInt
    k: Size
    stride: Size = 1
    groups: PositiveInt = 1
    dilation: Size = 1
    padding: NonNegativeInt | tuple[NonNegativeInt, NonNegativeInt] | Sides = 0
    batch: PositiveInt = 1
    bias: bool = False
    served: str | None = None
    repeats: PositiveInt = 1  # times, that the model runs it

    @pydantic.field_validator("k", "stride", "dilation", "padding")
    @classmethod
    def _shortest(cls, size: Any) -> Any:
        if not isinstance(size, int) and len(size) == 4 and size[::2] == size[1::2]:
            size = size[::2]
        return size if isinstance(size, int) or len(set(size)) > 1 else size[0]

    @pydantic.model_validator(mode="after")
    def _fits(self) -> Self:
        if "padding" not in self.model_fields_set:
            self.padding = self.usual_padding
        if self.cin % self.groups or self.cout % self.groups:
            raise ValueError(f"groups={self.groups} does not divide cin={self.cin} and cout={self.cout}")
        if min(self.out_size) < 1:
            raise ValueError(f"the kernel spans {max(self.spans)} pixels, which is more than the padded input has")
        return self

    @property
    def kernel(self) -> Pair:
        return _pair(self.k)

    @property
    def strides(self) -> Pair:
        return _pair(self.stride)

    @property
    def dilations(self) -> Pair:
        return _pair(self.dilation)

    @property
    def pads(self) -> tuple[Pair, Pair]:
        """The zeros before and after the height, and the width."""
        sides: Any = _pair(self.padding)
        return (sides[:2], sides[2:]) if len(sides) == 4 else (_pair(sides[0]), _pair(sides[1]))

    @property
    def usual_padding(self) -> int | Pair:
        rows, columns = (dilation * (k // 2) for dilation, k in zip(self.dilations, self.kernel, strict=True))
        return rows if rows == columns else (rows, columns)

    @property
    def spans(self) -> Pair:
        """How many pixels of the input one output pixel reaches across."""
        rows, columns = (dilation * (k - 1) + 1 for dilation, k in zip(self.dilations, self.kernel, strict=True))
        return rows, columns

    @property
    def dims(self) -> str:
        """Stored winners are known by this, so a field at its default adds nothing to it."""
        text = f"{self.height}x{self.width}x{self.cin} to {self.cout}"
        text += f", k{_text(self.k)} s{_text(self.stride)} g{self.groups}"
        if self.dilation != 1:
            text += f" d{_text(self.dilation)}"
        if self.padding != self.usual_padding:
            text += f" p{_text(self.padding)}"
        if self.batch != 1:
            text += f", batch {self.batch}"
        return f"{text}, with bias" if self.bias else text

    @property
    def in_shape(self) -> tuple[int, int, int, int]:
        return (self.batch, self.height, self.width, self.cin)

    @property
    def out_size(self) -> Pair:
        """With an even k and the usual padding, the output is one larger than the input."""
        axes = zip((self.height, self.width), self.pads, self.spans, self.strides, strict=True)
        height, width = ((size + sum(pads) - span) // stride + 1 for size, pads, span, stride in axes)
        return height, width

    @property
    def out_rows(self) -> int:
        """Of the whole batch."""
        return self.batch * math.prod(self.out_size)

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        return (self.cout, self.cin // self.groups, *self.kernel)

    @property
    def flops(self) -> int:
        return 2 * self.out_rows * math.prod(self.weight_shape)

    @property
    def input_bytes(self) -> int:
        """In bf16. A stride wider than the kernel skips pixels, which need not be read."""
        rows, columns = (len(self._pixels_read(axis)) for axis in (0, 1))
        return formats.nbytes((self.batch * rows * columns, self.cin), "bf16")

    def _pixels_read(self, axis: int) -> set[int]:
        starts = (i * self.strides[axis] - self.pads[axis][0] for i in range(self.out_size[axis]))
        taps = range(0, self.spans[axis], self.dilations[axis])
        return {start + tap for start in starts for tap in taps} & set(range((self.height, self.width)[axis]))

    def weight_bytes(self, dtype: str = "bf16") -> int:
        """With the bias."""
        return formats.nbytes((math.prod(self.weight_shape[1:]) + self.bias, self.cout), dtype)

    def output_bytes(self, dtype: str = "float32") -> int:
        return formats.nbytes((self.out_rows, self.cout), dtype)

    @property
    def nbytes(self) -> int:
        return self.input_bytes + self.weight_bytes() + self.output_bytes()

    def bias_values(self) -> np.ndarray | None:
        """[cout], seeded, as bf16 values."""
        if not self.bias:
            return None
        return formats.round_to(np.random.default_rng([7, self.cout]).standard_normal(self.cout, np.float32), "bf16")

    def tiny(self) -> "Shape":
        smaller = {
            "height": min(self.height, max(16, self.spans[0])),
            "width": min(self.width, max(64, self.spans[1])),
            "batch": min(self.batch, 2),
        }
        if self.groups == 1:
            smaller |= {"cin": min(self.cin, 32), "cout": min(self.cout, 32)}
        return self.model_copy(update=smaller)


def data(name: str, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The input and the weights, as bf16 values. The name seeds them, whatever else is swept.

    The input is [height, width, cin], with the batch in front where that is over 1.
    """
    rng = np.random.default_rng([6, zlib.crc32(name.encode())])
    weight = rng.standard_normal(shape.weight_shape, np.float32) / np.float32(np.prod(shape.weight_shape[1:]) ** 0.5)
    x = rng.standard_normal(shape.in_shape if shape.batch > 1 else shape.in_shape[1:], np.float32)
    return formats.round_to(x, "bf16"), formats.round_to(weight, "bf16")


def reference(shape: Shape, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """[out_rows, cout], as a matmul for each tap: it shares no code with any convolution under test."""
    height, width = shape.out_size
    groups = shape.groups
    padded = np.pad(x.reshape(shape.in_shape), [(0, 0), *shape.pads, (0, 0)])
    y = np.zeros((groups, shape.out_rows, shape.cout // groups), np.float32)
    for i, j in np.ndindex(*shape.kernel):
        shifted = padded[:, i * shape.dilations[0] :: shape.strides[0], j * shape.dilations[1] :: shape.strides[1]]
        patch = shifted[:, :height, :width].reshape(shape.out_rows, groups, -1)
        tap = np.ascontiguousarray(weight[:, :, i, j]).reshape(groups, shape.cout // groups, -1)
        y += patch.swapaxes(0, 1) @ tap.swapaxes(1, 2)
    rows = y.swapaxes(0, 1).reshape(shape.out_rows, shape.cout)
    bias = shape.bias_values()
    return rows if bias is None else rows + bias
