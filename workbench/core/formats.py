"""Number formats: what a value becomes in each, and how many bytes a tensor takes."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Self

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from workbench.core import arrays
from workbench.core.errors import WorkbenchError, nearest

TILE = 32
BLOCK = 16  # neighbours on the last axis that share an exponent (bfp) or a scale (nvfp4)
MX_BLOCK = 32
GROUP = 64  # neighbours that share a float32 scale and a zero point, in a weight-only format
FP8_MAX = 448.0
FP4_MAX = 6.0
INT8_MAX = 127
UINT8_MAX = 255
UINT8_MIDDLE = 128

# name: (bits a value, bytes shared by a block)
STORAGE = {
    "float32": (32, 0),
    "tf32": (32, 0),
    "fp16": (16, 0),
    "bf16": (16, 0),
    "fp8_e4m3": (8, 0),
    "int8": (8, 0),
    "bfp8_b": (8, 1),
    "bfp4_b": (4, 1),
    "nvfp4": (4, 1),
    "mxfp4": (4, 1),
    "int8_weights": (8, 5),
    "int4_weights": (4, 5),
}
WEIGHT_ONLY = ("int8_weights", "int4_weights")  # the matmul's input stays a float, but for `Int8Products`
OTHER_BLOCKS = {"mxfp4": MX_BLOCK} | dict.fromkeys(WEIGHT_ONLY, GROUP)
ALIASES = {
    "fp32": "float32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "fp8": "fp8_e4m3",
    "float8_e4m3fn": "fp8_e4m3",
    "bfloat8_b": "bfp8_b",
    "bfloat4_b": "bfp4_b",
}


Limit = float | tuple[float, float]  # a size, for both signs; or the lowest and the highest value


class Calibrated(str):
    """The format int8, for a matrix whose input has one fixed scale. Inputs beyond `limit` saturate.

    `divisors` lists, for each number, the input channels that are first divided by it. Their weights are multiplied.
    """

    limit: Limit
    divisors: Mapping[int, Sequence[int]]

    def __new__(cls, limit: Limit, divisors: Mapping[int, Sequence[int]] | None = None) -> Self:
        dtype = super().__new__(cls, "int8")
        dtype.limit = limit
        dtype.divisors = divisors or {}
        return dtype

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Calibrated, (self.limit, self.divisors)

    @property
    def step(self) -> float:
        if isinstance(self.limit, tuple):
            return (self.limit[1] - self.limit[0]) / UINT8_MAX
        return self.limit / INT8_MAX

    @property
    def zero_point(self) -> int:
        """The unsigned byte that stands for zero."""
        return round(-self.limit[0] / self.step) if isinstance(self.limit, tuple) else UINT8_MIDDLE

    def channel_divisors(self, channels: int) -> np.ndarray:
        values = np.ones(channels, np.float32)
        for divisor, own in self.divisors.items():
            if max(own, default=0) >= channels:
                raise WorkbenchError(f"input_divisors names channel {max(own)} of a matrix with {channels} inputs")
            values[list(own)] = divisor
        return values

    def round_input(self, x: np.ndarray) -> np.ndarray:
        steps = self.step * self.channel_divisors(x.shape[-1])
        return np.rint(x / steps).clip(-self.zero_point, UINT8_MAX - self.zero_point) * steps


class Int8Products(str):
    """A weight-only format as a CPU's fast kernel runs it: each group of the input is rounded to int8 too."""


def canonical(dtype: str) -> str:
    name = str(dtype).strip().lower().rpartition(".")[2]  # torch.bfloat16 and ttnn.bfloat8_b too
    name = ALIASES.get(name, name)
    if name not in STORAGE:
        raise WorkbenchError(f"unknown number format {dtype!r}: {nearest(dtype, STORAGE)}")
    return name


def round_up(n: int, multiple: int = TILE) -> int:
    return -(-n // multiple) * multiple


def nbytes(shape: Sequence[int], dtype: str, tiled: bool = False) -> int:
    """Bytes on the device, with shared exponents and block scales. Tiled, the last two axes round up to 32."""
    bits, shared = STORAGE[canonical(dtype)]
    if any(n < 0 for n in shape):
        raise WorkbenchError(f"shape {tuple(shape)} has a negative size")
    *batch, rows, columns = (1, 1, *map(int, shape))
    if tiled:
        rows, columns = round_up(rows), round_up(columns)
    block = OTHER_BLOCKS.get(canonical(dtype), BLOCK)
    if shared:
        columns = round_up(columns, block)
    return math.prod(batch) * rows * (columns * bits // 8 + columns // block * shared)


def round_to(array: ArrayLike, dtype: str) -> np.ndarray:
    """The float32 values that `array` has after a trip through the format. Blocks run along the last axis.

    fp8_e4m3 and nvfp4 saturate and have no per-tensor scale here; `round_scaled` adds one. int8 has a
    scale for each row.
    """
    rounder = _ROUNDERS[canonical(dtype)]
    values = np.asarray(arrays.to_numpy(array), dtype=np.float32)
    if values.size == 0:
        return values.copy()
    rows = values.reshape(-1, values.shape[-1] if values.ndim else 1)
    out = np.empty_like(rows)

    def round_piece(piece: tuple[slice, slice]) -> None:
        with np.errstate(all="ignore"):
            out[piece] = rounder(rows[piece])

    # Pieces that stay in cache are several times faster than whole-array passes.
    width = rows.shape[1] if rounder is _int8 else min(rows.shape[1], 512)
    height = max((1 << 17) // width, 1)
    pieces = [
        (slice(i, i + height), slice(j, j + width))
        for i in range(0, rows.shape[0], height)
        for j in range(0, rows.shape[1], width)
    ]
    if len(pieces) == 1:
        round_piece(pieces[0])
    else:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            list(pool.map(round_piece, pieces))
    return out.reshape(values.shape)


def round_scaled(array: ArrayLike, dtype: str) -> np.ndarray:
    """`round_to`, after a per-tensor scale that maps the largest value to the top of fp8_e4m3's or nvfp4's range."""
    values = np.asarray(arrays.to_numpy(array), dtype=np.float32)
    top = {"fp8_e4m3": FP8_MAX, "nvfp4": FP8_MAX * FP4_MAX}.get(canonical(dtype))
    if top is None:
        return round_to(values, dtype)
    scale = np.float32(max(max(values.max(), -values.min()) / top, 1e-12))
    rounded = round_to(values / scale, dtype)
    rounded *= scale
    return rounded


def round_groups_to_int8(x: np.ndarray) -> np.ndarray:
    """Round to int8, with a scale for each `GROUP` of neighbours on the last axis."""
    return _by_block(_int8, x.reshape(-1, x.shape[-1]), GROUP).reshape(x.shape)


def _cast(x: np.ndarray, dtype: type) -> np.ndarray:
    return x.astype(dtype).astype(np.float32)


def _tf32(x: np.ndarray) -> np.ndarray:
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(fraction * 2048) / 2048, exponent)


def _fp8(x: np.ndarray) -> np.ndarray:
    # Adding, then subtracting, a number whose last place is E4M3's step rounds to nearest even.
    size = np.minimum(np.abs(x), np.float32(FP8_MAX))
    exponent = np.maximum(size, np.float32(2.0**-6)).view(np.uint32) & np.uint32(0x7F800000)
    carrier = (exponent + np.uint32(20 << 23)).view(np.float32)
    return np.copysign(size + carrier - carrier, x)


def _int8(rows: np.ndarray) -> np.ndarray:
    top = np.abs(rows).max(axis=-1, keepdims=True).astype(np.float64)
    step = np.where(top == 0, 1, top / INT8_MAX)
    return np.rint(rows / step) * step


def _by_block(rounder: Callable[[np.ndarray], np.ndarray], x: np.ndarray, block: int = BLOCK) -> np.ndarray:
    rows, columns = x.shape
    if columns % block:
        x = np.pad(x, ((0, 0), (0, -columns % block)))
    return rounder(x.reshape(rows, -1, block)).reshape(rows, -1)[:, :columns]


def _affine(blocks: np.ndarray, bits: int) -> np.ndarray:
    """Round to even steps between each block's extremes, with zero on a step, as onnxruntime and torchao do."""
    levels = np.float32(2**bits - 1)
    low = blocks.min(axis=-1, keepdims=True, initial=0)
    step = (blocks.max(axis=-1, keepdims=True, initial=0) - low) / levels
    step[step == 0] = 1
    zero = np.rint(-low / step)
    return np.clip(np.rint(blocks / step), -zero, levels - zero) * step


def _block_float(blocks: np.ndarray, bits: int) -> np.ndarray:
    """ttnn's host conversion: align to the block's exponent by truncation, then round to even and saturate."""
    exponent = (blocks.view(np.int32) >> 23 & 0xFF).max(axis=-1, keepdims=True)
    size = np.abs(blocks)
    size = np.where(size < np.finfo(np.float32).tiny, np.float32(0), size)
    # Two factors, since one power of two would overflow float32 at the ends of the range.
    shift = 150 - exponent
    low, high = np.ldexp(np.float32(1), shift // 2), np.ldexp(np.float32(1), shift - shift // 2)
    step = np.float32(2.0 ** (24 - bits))
    mantissa = np.minimum(np.rint(np.floor(size * low * high) / step), np.float32(2**bits - 1))
    return np.copysign(mantissa * (step / low / high), blocks) + np.float32(0)  # -0 becomes +0


def _nvfp4(blocks: np.ndarray) -> np.ndarray:
    """E2M1 values under an E4M3 scale; ties go toward zero, as in FlashRT's kernel."""
    size = np.abs(blocks)
    scale = _fp8(size.max(axis=-1, keepdims=True) / np.float32(FP4_MAX))
    size = np.minimum(size / np.where(scale == 0, np.float32(1), scale), np.float32(FP4_MAX))
    step = np.where(size > 4, np.float32(2), np.where(size > 2, np.float32(1), np.float32(0.5)))
    return np.copysign(np.ceil(size / step - np.float32(0.5)) * step * scale, blocks)


def _mxfp4(blocks: np.ndarray) -> np.ndarray:
    """E2M1 values under a power of two, which puts the block's largest in [4, 8). Ties go to even, as OCP says."""
    _, exponent = np.frexp(np.abs(blocks).max(axis=-1, keepdims=True))
    scale = np.ldexp(np.float32(1), np.maximum(exponent - 3, -126))
    return _cast(np.clip(blocks / scale, -FP4_MAX, FP4_MAX), ml_dtypes.float4_e2m1fn) * scale


_ROUNDERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "float32": lambda x: x,
    "tf32": _tf32,
    "fp16": partial(_cast, dtype=np.float16),
    "bf16": partial(_cast, dtype=ml_dtypes.bfloat16),
    "fp8_e4m3": _fp8,
    "int8": _int8,
    "bfp8_b": partial(_by_block, partial(_block_float, bits=7)),
    "bfp4_b": partial(_by_block, partial(_block_float, bits=3)),
    "nvfp4": partial(_by_block, _nvfp4),
    "mxfp4": partial(_by_block, _mxfp4, block=MX_BLOCK),
    "int8_weights": partial(_by_block, partial(_affine, bits=8), block=GROUP),
    "int4_weights": partial(_by_block, partial(_affine, bits=4), block=GROUP),
}
