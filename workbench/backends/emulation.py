"""A format for each weight, by name: what it does to values, and to the counted work."""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping

import numpy as np

from workbench.core import formats, wording
from workbench.core.errors import RunWarning
from workbench.core.work import OpCost, Work

Formats = Mapping[str, str]  # a weight's name: its format. A weight that is not named stays as it is

# Two stand-ins for what a correct port may do. They set limits, and are no formats that a user can ask for.
REORDERED = "float32, summed in another order"
COARSE_INT8 = "int8, with one scale for a tensor"
GROUPED_INT8 = "int8, with a scale for each group"  # of the input of a matrix in `Int8Products`

NOTABLE_SHARE = 0.05  # of the bytes that are read
SIGNIFICANT_BITS = {REORDERED: 20, "tf32": 11, "fp16": 11, "bf16": 8, "fp8_e4m3": 4, "nvfp4": 2, "mxfp4": 2}
BOTH_OPERANDS = (
    "tf32",
    "fp8_e4m3",
    "int8",
    "nvfp4",
    "mxfp4",
    COARSE_INT8,
)  # activations take them too
ALONG_OUTPUTS = ("bfp8_b", "bfp4_b")  # Tenstorrent's blocks; other formats' blocks and scales run along the inputs


@dataclasses.dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    nbytes: int  # as it is stored now
    outputs_first: bool = True  # as in torch's Linear and convolutions; ONNX's MatMul has them last
    is_table: bool = False  # its rows are looked up, so blocks and scales stay within a row

    @property
    def is_matrix(self) -> bool:
        return sum(n > 1 for n in self.shape) > 1

    @property
    def matrix(self) -> tuple[int, int]:
        """Its rows and columns, without its axes of size 1. A vector is one row."""
        sizes = [n for n in self.shape if n != 1]
        if not self.is_matrix:
            return 1, math.prod(sizes)
        if self.outputs_first:
            return sizes[0], math.prod(sizes[1:])
        return math.prod(sizes[:-1]), sizes[-1]

    def is_transposed_in(self, dtype: str) -> bool:
        """Do the format's blocks run down the columns of `matrix`?"""
        return self.is_matrix and not self.is_table and self.outputs_first == (dtype in ALONG_OUTPUTS)

    def nbytes_in(self, dtype: str, tiled: bool) -> int:
        shape = self.matrix[::-1] if self.is_transposed_in(dtype) else self.matrix
        return formats.nbytes(shape, dtype, tiled)


def activations_of(dtype: str) -> str:
    """The format of activations and small weights, beside matrices in `dtype`."""
    if dtype in ("float32", "fp16", REORDERED):
        return dtype
    return "float32" if dtype == "tf32" else "bf16"


def input_format(dtype: str | None) -> str | None:
    """Return the format in which a matrix in `dtype` takes its input. None if that is the activations'."""
    if isinstance(dtype, formats.Int8Products):
        return GROUPED_INT8
    return dtype if dtype in BOTH_OPERANDS else None


def stand_in(dtype: str) -> str:
    """The format whose error a correct port, quantised to `dtype` by another tool, is expected to have."""
    return {"int8": COARSE_INT8, "int4": "bfp4_b"}.get(dtype, dtype)


def uniform(weights: Mapping[str, Weight], dtype: str) -> dict[str, str]:
    """Every matrix in `dtype`, and biases and norms in the activations' format."""
    return {name: dtype if weight.is_matrix else activations_of(dtype) for name, weight in weights.items()}


def main_format(weights: Mapping[str, Weight], chosen: Formats) -> str | None:
    sizes: collections.Counter[str] = collections.Counter()
    for name, dtype in chosen.items():
        sizes[str(dtype)] += weights[name].nbytes
    return max(sizes, key=sizes.__getitem__, default=None)


def rounded(x: np.ndarray, dtype: str, least_fill: float = 1e8) -> np.ndarray:
    """`x` after a trip through the format, with blocks along its last axis. Integers and masks' fills stay."""
    if x.dtype.kind != "f" or dtype == "float32" or not x.size:
        return x
    with np.errstate(over="ignore"):
        x = x.astype(np.float32, copy=False)
    fills = ~(np.abs(x) < least_fill)
    values = np.where(fills, np.float32(0), x)
    if isinstance(dtype, formats.Calibrated):
        values = dtype.round_input(values)
    elif dtype == GROUPED_INT8:
        values = formats.round_groups_to_int8(values)
    elif dtype == REORDERED:
        fraction, exponent = np.frexp(values)
        steps = np.float32(2 ** SIGNIFICANT_BITS[REORDERED])
        values = np.ldexp(np.rint(fraction * steps) / steps, exponent)
    elif dtype == COARSE_INT8:  # torch's quantize_dynamic leaves one of the eight bits unused
        step = (max(values.max(), 0) - min(values.min(), 0)) / 127 or 1
        values = np.rint(values / step) * step
    else:
        values = formats.round_scaled(values, dtype)
    return np.where(fills, x, values).astype(np.float32, copy=False)


def rounded_weight(x: np.ndarray, weight: Weight, dtype: str) -> np.ndarray:
    is_transposed = weight.is_transposed_in(dtype)
    matrix = x.reshape(weight.matrix).T if is_transposed else x.reshape(weight.matrix)
    if isinstance(dtype, formats.Calibrated):  # its scale is for the input alone
        divisors = dtype.channel_divisors(matrix.shape[1])
        matrix = rounded(matrix * divisors, "int8", np.inf) / divisors
    else:
        matrix = rounded(matrix, dtype, np.inf)
    return (matrix.T if is_transposed else matrix).reshape(x.shape)


def renamed(work: Work, own_name: Callable[[str], str]) -> Work:
    """Return `work` with each weight under the name by which its format is chosen."""
    costs = [
        dataclasses.replace(cost, weights={own_name(name): nbytes for name, nbytes in cost.weights.items()})
        for cost in work.costs
    ]
    return dataclasses.replace(work, costs=costs)


def unconverted(work: Work, weights: Mapping[str, Weight]) -> list[RunWarning]:
    """A warning where much of what is read is no parameter, and so keeps its format."""
    others = {name: n for name, n in work.bytes_by(lambda _, name: name).items() if name not in weights}
    if sum(others.values()) <= NOTABLE_SHARE * work.total_bytes:
        return []
    text = (
        f"{wording.size(sum(others.values()))} of buffers and constants keep their own format: {wording.some(others)}"
    )
    return [RunWarning("cast", text)]


def recount(
    work: Work, weights: Mapping[str, Weight], chosen: Formats, activations: str = "bf16", tiled: bool = False
) -> Work:
    """`work`, which was counted in float32, with each weight in its chosen format. `tiled` pads as Tenstorrent does.

    A matmul is charged in the format of its largest weight, and one with no weight in that of the activations.
    """
    sizes = {name: weights[name].nbytes_in(dtype, tiled) for name, dtype in chosen.items()}
    shrink = formats.STORAGE[activations][0] / 32

    def read(name: str, nbytes: int) -> int:
        if name not in sizes or not nbytes:
            return nbytes
        if tiled and weights[name].is_table and chosen[name] in ALONG_OUTPUTS:  # ttnn untilizes all of it, each call
            return sizes[name]
        return math.ceil(sizes[name] * nbytes / weights[name].nbytes)  # of a table, only some rows are read

    def convert(cost: OpCost) -> OpCost:
        matrices = [name for name in cost.weights if name in chosen and weights[name].is_matrix]
        dtype = activations
        if matrices:
            dtype = chosen[max(matrices, key=lambda name: weights[name].nbytes)]
        # What is read again is in the format of the op's matrix, and no activation.
        narrowing = min((sizes[name] / weights[name].nbytes for name in cost.weights if name in sizes), default=shrink)
        rereads = [r._replace(nbytes=int(r.nbytes * (shrink if r.is_input else narrowing))) for r in cost.rereads]
        others = cost.activation_bytes - sum(reread.nbytes for reread in cost.rereads)
        return dataclasses.replace(
            cost,
            dtype=activations if dtype in formats.WEIGHT_ONLY else str(dtype),
            weights={name: read(name, nbytes) for name, nbytes in cost.weights.items()},
            activation_bytes=int(others * shrink) + sum(reread.nbytes for reread in rereads),
            rereads=tuple(rereads),
        )

    held = work.parameter_bytes
    if held is not None:
        held += sum(size - weights[name].nbytes for name, size in sizes.items())
    return dataclasses.replace(
        work,
        costs=[convert(cost) for cost in work.costs],
        input_bytes=int(work.input_bytes * shrink),
        output_bytes=int(work.output_bytes * shrink),
        parameter_bytes=held,
    )
