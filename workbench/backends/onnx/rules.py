"""The FLOPs of each ONNX node that multiplies matrices."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Shape = tuple[int, ...]
Rule = Callable[[Sequence[Shape], Shape, Mapping[str, Any]], int]  # of its inputs, its first output, its attributes

# These take integers, or quantise their input, and multiply in 8 bits.
IN_INT8 = ("Integer", "QLinear", "DynamicQuantize", "QGemm", "QAttention")
# Standard ops that multiply, or may, and have no rule.
UNRULED = ("DeformConv", "DFT", "STFT", "Det", "Einsum", "CausalConvWithState", "LinearAttention")
# Words in the names of onnxruntime's own ops that multiply no matrices.
NO_MATMUL = """Norm Gelu Softmax Rotary Pool Gather QuantizeLinear DequantizeLinear Pad BiasAdd Scaler
QLinearAdd QLinearMul QLinearConcat QLinearSigmoid QLinearLeakyRelu""".split()


def matmul(inputs: Sequence[Shape], output: Shape, attributes: Mapping[str, Any]) -> int:
    return 2 * math.prod(output) * inputs[0][-2 if attributes.get("transA") else -1]


def _convolution(weight: int) -> Rule:
    return lambda inputs, output, _: 2 * math.prod(output) * math.prod(inputs[weight][1:])


def _transposed_convolution(inputs: Sequence[Shape], _: Shape, __: Mapping[str, Any]) -> int:
    return 2 * math.prod(inputs[0]) * math.prod(inputs[1][1:])


def _recurrent(inputs: Sequence[Shape], _: Shape, __: Mapping[str, Any]) -> int:
    return 2 * math.prod(inputs[0][:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))


def einsum(inputs: Sequence[Shape], equation: str) -> int | None:
    """Of one or two operands. With more, the count depends on the order."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    if len(inputs) != 2:
        return 0 if len(inputs) == 1 else None
    sizes: dict[str | int, int] = {}
    for term, shape in zip(terms.split(","), inputs, strict=True):
        before, _, after = term.partition("...")
        between = range(len(before) + len(after) - len(shape), 0)  # counted from the right, as they broadcast
        labels: list[str | int] = [*before, *between, *after]
        for label, size in zip(labels, shape, strict=True):
            sizes[label] = max(size, sizes.get(label, 1))
    left, right = terms.replace(".", "").split(",")
    contracted = set(left) & set(right) - set(result if arrow else "")
    return 2 * math.prod(sizes.values()) if contracted else 0


def _projected_attention(inputs: Sequence[Shape], output: Shape, _: Mapping[str, Any]) -> int:
    """onnxruntime's fused op: x [batch, rows, width] times the QKV matrix, and then self-attention."""
    batch, rows, _width = inputs[0]
    query_width = (inputs[1][1] - output[-1]) // 2
    return 2 * batch * rows * (math.prod(inputs[1]) + rows * (query_width + output[-1]))


def _attention(past: int) -> Rule:
    """q and k are [batch, rows, width] or [batch, heads, rows, width]. Earlier keys may stand at `past`."""

    def rule(inputs: Sequence[Shape], output: Shape, _: Mapping[str, Any]) -> int:
        q = inputs[0]
        if len(q) == 5:  # packed as [batch, rows, heads, 3, width]
            return 4 * math.prod(output) * q[1]
        k = inputs[1]
        keys = k[1] if len(k) == 5 else k[-2]
        if len(inputs) > past and inputs[past]:
            keys += inputs[past][-2]
        return 2 * keys * (math.prod(q) + math.prod(output))

    return rule


RULES: dict[str, Rule] = {
    **dict.fromkeys("MatMul Gemm MatMulInteger QLinearMatMul FusedMatMul FusedGemm QGemm".split(), matmul),
    **dict.fromkeys("DynamicQuantizeMatMul MatMulIntegerToFloat MatMulNBits MatMulBnb4 GemmFloat8".split(), matmul),
    **dict.fromkeys(("Conv", "ConvInteger", "FusedConv", "NhwcConv"), _convolution(1)),
    "QLinearConv": _convolution(3),
    "ConvTranspose": _transposed_convolution,
    **dict.fromkeys(("RNN", "GRU", "LSTM", "DynamicQuantizeLSTM"), _recurrent),
    "Attention": _attention(4),
    "com.microsoft.Attention": _projected_attention,
    "QAttention": _projected_attention,
    "MultiHeadAttention": _attention(6),
}


def flops(node: Any, inputs: Sequence[Shape], output: Shape, attributes: Mapping[str, Any]) -> int | None:
    """None where the node may multiply matrices, and no rule says how many."""
    op = node.op_type
    if op == "Einsum":
        return einsum(inputs, attributes["equation"].decode())
    if rule := RULES.get(f"{node.domain}.{op}") or RULES.get(op):
        return rule(inputs, output, attributes)
    if node.domain in ("", "ai.onnx"):
        return None if op in UNRULED else 0
    return 0 if any(word in op for word in NO_MATMUL) else None
