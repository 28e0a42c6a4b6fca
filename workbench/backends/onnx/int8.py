"""A matrix in int8, as a CPU's kernels want it and as TensorRT does."""

import abc
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from workbench.backends.onnx import calibrate
from workbench.backends.onnx.rewriting import CONTRIB, Replacement, Rewrite
from workbench.core import formats
from workbench.core.formats import Calibrated

LARGEST_BIAS = 2**30  # in steps, so that it fits in 32 bits beside the sum
FUSING = ("Conv", "ConvTranspose", "Gemm", "MaxPool", "Reshape", "Transpose")  # matmuls, and what a scale moves past


class Writer(abc.ABC):
    """Weights are symmetric, with a scale for each output channel."""

    integers: type[np.integer]
    zero: int

    def __init__(self, rewrite: Rewrite) -> None:
        self.rewrite = rewrite
        self.consumers = calibrate.consumers(rewrite.model)

    def write(self, name: str, dtype: Calibrated) -> None:
        """Replace every node that reads a matrix."""
        readers = self.rewrite.readers[name]
        if readers[0].kind == "convolution":
            for reader in readers:
                self.convolution(reader.node, dtype)
            return
        values = self.rewrite.outputs_first(name)
        divisors = dtype.channel_divisors(values.shape[1])
        inverses = self.rewrite.constant(f"{name}_input_factors", 1 / divisors) if dtype.divisors else ""
        matrix, scales, zeros = self.store(name, values * divisors)
        operand = self.operand(matrix, scales, zeros)
        for node, kind, _ in readers:
            new = self.rewrite.replace(node)
            if kind == "table":
                self._look_up(new, matrix, scales, inverses)
            else:
                x = new.add("Mul", node.input[0], inverses) if inverses else node.input[0]
                self.matmul(new, x, self.scale(name, dtype), operand)

    def store(self, name: str, values: np.ndarray, least_step: Any = 0.0) -> tuple[str, str, str]:
        """Add the integers, the scales and the zero points of a weight whose outputs come first."""
        rows = values.reshape(len(values), -1)
        steps = np.maximum(np.abs(rows).max(axis=1) / formats.INT8_MAX, least_step).astype(np.float32)
        steps[steps == 0] = 1
        integers = (np.rint(rows / steps[:, None]) + self.zero).astype(self.integers).reshape(values.shape)
        return (
            self.rewrite.constant(f"{name}_int8", integers),
            self.rewrite.constant(f"{name}_scales", steps),
            self.rewrite.constant(f"{name}_zero_points", np.full(len(steps), self.zero, self.integers)),
        )

    def scale(self, name: str, dtype: Calibrated) -> tuple[str, str]:
        """Add the scale and the zero point of an activation."""
        zero_point = self.integers(dtype.zero_point - formats.UINT8_MIDDLE + self.zero)
        step = self.rewrite.constant(f"{name}_activation_scale", np.float32(dtype.step))
        return step, self.rewrite.constant(f"{name}_activation_zero_point", zero_point)

    def fence(self, new: Replacement, y: str) -> None:
        """End a convolution with an op that changes nothing, where a matmul may follow directly.

        On a CPU, onnxruntime turns any matmul between two quantisations into one with signed weights, which saturate.
        """
        if any(reader.op_type in FUSING for reader in self.consumers[new.output]):
            new.add("Max", y, self.rewrite.constant("minus_infinity", np.float32(-np.inf)))

    def _look_up(self, new: Replacement, matrix: str, scales: str, inverses: str) -> None:
        ids = new.old.input[1]
        rows = new.add("Cast", new.add("Gather", matrix, ids), to=TensorProto.FLOAT)
        rows = new.add("Sub", rows, self.rewrite.constant("int8_zero", np.float32(self.zero)))
        steps = new.add("Unsqueeze", new.add("Gather", scales, ids), self.rewrite.constant("int8_last_axis", [-1]))
        rows = new.add("Mul", rows, steps)
        if inverses:
            new.add("Mul", rows, inverses)

    @abc.abstractmethod
    def operand(self, matrix: str, scales: str, zeros: str) -> tuple[str, ...]:
        """Return what `matmul` needs of a stored matrix."""

    @abc.abstractmethod
    def matmul(self, new: Replacement, x: str, scale: tuple[str, str], operand: tuple[str, ...]) -> None: ...

    @abc.abstractmethod
    def convolution(self, node: Any, dtype: Calibrated) -> None: ...

    def finish(self) -> None:  # noqa: B027
        """Tidy up, once every matrix is written."""


class ForTensorRT(Writer):
    """Signed and symmetric QuantizeLinear and DequantizeLinear on a matmul's operands, which TensorRT fuses."""

    integers = np.int8
    zero = 0

    def operand(self, matrix: str, scales: str, zeros: str) -> tuple[str, ...]:
        return matrix, scales, zeros

    def matmul(self, new: Replacement, x: str, scale: tuple[str, str], operand: tuple[str, ...]) -> None:
        x = new.add("DequantizeLinear", new.add("QuantizeLinear", x, *scale), *scale)
        matrix = new.add("Transpose", new.add("DequantizeLinear", *operand, axis=0), perm=[1, 0])
        new.add_bias(new.add("MatMul", x, matrix))

    def convolution(self, node: Any, dtype: Calibrated) -> None:
        name = node.input[1]
        new = self.rewrite.replace(node)
        scale = self.scale(name, dtype)
        x = new.add("DequantizeLinear", new.add("QuantizeLinear", node.input[0], *scale), *scale)
        filters = new.add("DequantizeLinear", *self.store(name, self.rewrite.values(name)), axis=0)
        self.fence(new, new.add("Conv", x, filters, *node.input[2:], **calibrate.attributes(node)))


class ForCpu(Writer):
    """onnxruntime's integer ops by name, since it fuses QuantizeLinear and DequantizeLinear only for some shapes.

    All is unsigned: on x86 without VNNI, matmuls with signed weights are summed in 16 bits, and saturate.
    """

    integers = np.uint8
    zero = formats.UINT8_MIDDLE

    def __init__(self, rewrite: Rewrite, outputs: Mapping[str, Calibrated]) -> None:
        super().__init__(rewrite)
        self.outputs = outputs
        self.tails = calibrate.tails(rewrite.model)
        self.made: dict[str, tuple[Calibrated, list[str]]] = {}  # by a float tensor: its integers, scale and zero
        self.convolutions: list[tuple[Replacement, Calibrated]] = []  # each with the scale of its input

    def operand(self, matrix: str, scales: str, zeros: str) -> tuple[str, ...]:
        inputs_first = self.rewrite.derived(f"{matrix}_transposed", "Transpose", matrix, perm=[1, 0])
        return inputs_first, scales, self._weights_zero_point()

    def _weights_zero_point(self) -> str:
        return self.rewrite.constant("int8_zero_point", self.integers(self.zero))

    def matmul(self, new: Replacement, x: str, scale: tuple[str, str], operand: tuple[str, ...]) -> None:
        matrix, scales, zero = operand
        inputs = [new.add("QuantizeLinear", x, *scale), matrix, scale[0], scales, scale[1], zero]
        bias = self.rewrite.stored.get(new.bias)
        if bias and bias.dims == self.rewrite.stored[scales].dims:
            new.add("MatMulIntegerToFloat", *inputs, new.bias, domain=CONTRIB)
        else:
            new.add_bias(new.add("MatMulIntegerToFloat", *inputs, domain=CONTRIB))

    def convolution(self, node: Any, dtype: Calibrated) -> None:
        """Write a QLinearConv, whose bias and output are integers too."""
        tail = self.tails[node.output[0]]
        new = self.rewrite.replace(node, tail.norm)
        filters, bias = self._with_norm(new, tail.norm)
        matrix, scales, _ = self.store(tail.output, filters, np.abs(bias) / dtype.step / LARGEST_BIAS)
        bias_steps = np.rint(bias / (dtype.step * self.rewrite.values(scales))).astype(np.int32)

        scale = self.scale(node.input[1], dtype)
        output = self.outputs[node.output[0]]
        output_scale = self.scale(tail.output, output)
        inputs = [new.add("QuantizeLinear", node.input[0], *scale), *scale, matrix, scales, self._weights_zero_point()]
        inputs += [*output_scale, self.rewrite.constant(f"{tail.output}_bias", bias_steps)]
        y = new.add("QLinearConv", *inputs, **calibrate.attributes(node))
        self.convolutions.append((new, dtype))
        if tail.clamp is None or tail.clamp.op_type == "Relu":  # whose range starts at zero, so that saturating does it
            self.made[tail.clamp.output[0] if tail.clamp else tail.output] = (output, [y, *output_scale])

        self.fence(new, new.add("DequantizeLinear", y, *output_scale))

    def _with_norm(self, new: Replacement, norm: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return a convolution's filters and bias, with its batch norm folded in."""
        filters = self.rewrite.values(new.old.input[1])
        bias = self.rewrite.values(new.bias) if new.bias else np.zeros(len(filters), np.float32)
        if norm is None:
            return filters, bias
        gain, offset, mean, variance = map(self.rewrite.values, norm.input[1:])
        gain = gain / np.sqrt(variance + calibrate.attributes(norm).get("epsilon", 1e-5))
        return (filters.T * gain).T, (bias - mean) * gain + offset

    def finish(self) -> None:
        """Let a convolution read the integers of the one before it, where both have the same scale."""
        for new, dtype in self.convolutions:
            if new.old.input[0] in self.made:
                output, integers = self.made[new.old.input[0]]
                if math.isclose(output.step, dtype.step, rel_tol=1e-3):
                    new.nodes[1].input[:3] = integers
