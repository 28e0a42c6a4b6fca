"""A convolution's shape, its seeded data, and its float32 reference."""

import zlib
from pathlib import Path
from typing import Self

import numpy as np
import pydantic
from pydantic import PositiveInt

from workbench import files, formats
from workbench.errors import WorkbenchError
from workbench.parameters import Strict


class Shape(Strict):
    """Batch 1, no bias, padding k // 2."""

    height: PositiveInt
    width: PositiveInt
    cin: PositiveInt
    cout: PositiveInt
    k: PositiveInt
    stride: PositiveInt = 1
    groups: PositiveInt = 1
    served: str | None = None

    @pydantic.model_validator(mode="after")
    def _groups_divide(self) -> Self:
        if self.cin % self.groups or self.cout % self.groups:
            raise ValueError(f"groups={self.groups} does not divide cin={self.cin} and cout={self.cout}")
        return self

    @property
    def dims(self) -> str:
        return f"{self.height}x{self.width}x{self.cin} to {self.cout}, k{self.k} s{self.stride} g{self.groups}"

    @property
    def padding(self) -> int:
        return self.k // 2

    @property
    def out_size(self) -> tuple[int, int]:
        """With an even k, the output is one larger than the input."""
        height, width = ((n + 2 * self.padding - self.k) // self.stride + 1 for n in (self.height, self.width))
        return height, width

    @property
    def out_rows(self) -> int:
        return self.out_size[0] * self.out_size[1]

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        return (self.cout, self.cin // self.groups, self.k, self.k)

    @property
    def flops(self) -> int:
        return 2 * self.out_rows * self.cout * self.cin // self.groups * self.k**2

    @property
    def nbytes(self) -> int:
        """Input and weights read once in bf16, and the output written in float32."""
        read = formats.nbytes((self.height * self.width, self.cin), "bf16") + formats.nbytes(self.weight_shape, "bf16")
        return read + formats.nbytes((self.out_rows, self.cout), "float32")

    def tiny(self) -> "Shape":
        channels = {} if self.groups > 1 else {"cin": min(self.cin, 32), "cout": min(self.cout, 32)}
        return self.model_copy(update={"height": min(self.height, 16), "width": min(self.width, 64), **channels})


def read(path: Path | None) -> dict[str, Shape]:
    """The shapes of one file, or of every file in params/conv_shapes/."""
    shapes: dict[str, Shape] = {}
    for file in [path] if path else files.catalogue("params", "conv_shapes/*.yaml").values():
        for name, shape in files.read_data(file, dict[str | int, Shape]).items():
            if str(name) in shapes:
                raise WorkbenchError(f"{file}: another file already has a shape named {name}")
            shapes[str(name)] = shape
    if not shapes:
        raise WorkbenchError(f"{path or 'params/conv_shapes/'} has no shapes")
    return shapes


def data(name: str, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The input [height, width, cin] and the weights, as bf16 values. The name seeds them, whatever else is swept."""
    rng = np.random.default_rng([6, zlib.crc32(name.encode())])
    weight = rng.standard_normal(shape.weight_shape, np.float32) / np.float32(np.prod(shape.weight_shape[1:]) ** 0.5)
    x = rng.standard_normal((shape.height, shape.width, shape.cin), np.float32)
    return formats.round_to(x, "bf16"), formats.round_to(weight, "bf16")


def reference(shape: Shape, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """[out_rows, cout], as a matrix product for each tap: it shares no code with any convolution under test."""
    (height, width), g, step = shape.out_size, shape.groups, shape.stride
    padded = np.pad(x, [(shape.padding,) * 2] * 2 + [(0, 0)])
    y = np.zeros((g, shape.out_rows, shape.cout // g), np.float32)
    for i, j in np.ndindex(shape.k, shape.k):
        patch = padded[i::step, j::step][:height, :width].reshape(shape.out_rows, g, -1)
        y += patch.swapaxes(0, 1) @ np.ascontiguousarray(weight[:, :, i, j]).reshape(g, shape.cout // g, -1).swapaxes(
            1, 2
        )
    return y.swapaxes(0, 1).reshape(shape.out_rows, shape.cout)
