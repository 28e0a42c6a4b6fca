"""Rewriting an ONNX graph: to show its inner tensors, and to emulate formats."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from workbench.backends import emulation
from workbench.backends.emulation import COARSE_INT8, Formats, Weight
from workbench.backends.onnx import loading
from workbench.core import formats

MATMULS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN", "Attention")
SHAPE_ONLY = ("Shape", "Size")
PACKED = ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized")  # their weights are bytes, whatever their bits


def reads(node: Any) -> list[str]:
    """Its inputs, and whatever its branches and loops read."""
    inner = [name for graph in loading.subgraphs(node) for child in graph.node for name in reads(child)]
    return [name for name in (*node.input, *inner) if name]


def inputs(model: Any) -> list[Any]:
    stored = {tensor.name for tensor in model.graph.initializer}
    return [x for x in model.graph.input if x.name not in stored]


def activations(model: Any) -> dict[str, Any]:
    """Each tensor that depends on the inputs' values, or is looked up in a table, with the node that makes it."""
    live = {x.name for x in inputs(model)}
    outputs = {y.name for y in model.graph.output}
    tables = {tensor.name for tensor in model.graph.initializer if len(tensor.dims) == 2}
    found: dict[str, Any] = {}
    for node in model.graph.node:
        is_lookup = node.op_type == "Gather" and node.input[0] in tables
        if is_lookup or (node.op_type not in SHAPE_ONLY and live.intersection(reads(node))):
            live.update(node.output)
        found |= {name: node for name in node.output if name and (name in live or name in outputs)}
    return found


def exposed(model: Any, names: Iterable[str]) -> bytes:
    """Return a graph whose outputs are those tensors."""
    model = copy.deepcopy(model)
    del model.graph.output[:]
    del model.graph.value_info[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return model.SerializeToString()


def kept_in_fp16(model: Any) -> Any:
    """Return a copy in which each fp16 result is really stored so before it is read.

    For want of fp16 kernels, onnxruntime's CPU provider passes float32 from node to node. It does have one for Expand,
    and leaves two in a row alone.
    """
    typed = onnx.shape_inference.infer_shapes(model).graph
    halves = {x.name for x in (*typed.value_info, *typed.output) if x.type.tensor_type.elem_type == TensorProto.FLOAT16}
    model = copy.deepcopy(model)
    no_axes = numpy_helper.from_array(np.zeros(0, np.int64), "no axes")
    model.graph.initializer.append(no_axes)
    nodes = []
    for node in copy.deepcopy(list(model.graph.node)):
        nodes.append(node)
        for i, name in enumerate(node.output):
            if name in halves and node.op_type != "Constant":
                node.output[i] = f"{name} wide"
                nodes.append(helper.make_node("Expand", [f"{name} wide", no_axes.name], [f"{name} stored"]))
                nodes.append(helper.make_node("Expand", [f"{name} stored", no_axes.name], [name]))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def stored_format(model: Any) -> str:
    ops = {node.op_type for node in model.graph.node}
    types = {tensor.data_type for tensor in model.graph.initializer if len(tensor.dims) > 1}
    bits = {_packed_bits(node) for node in model.graph.node if node.op_type in PACKED}
    if bits - {8} or types & {TensorProto.INT4, TensorProto.UINT4}:
        return "int4"
    if TensorProto.FLOAT8E4M3FN in types:
        return "fp8_e4m3"
    if bits or any("Quantize" in op or "quantize" in op or "Integer" in op or op.startswith("QLinear") for op in ops):
        return "int8"
    if TensorProto.BFLOAT16 in types:
        return "bf16"
    return "fp16" if TensorProto.FLOAT16 in types else "float32"


def _packed_bits(node: Any) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == "bits"), 4)


def after_quantising(model: Any) -> dict[str, str]:
    """In a statically quantised graph: for each activation, what its readers see once it is quantised and widened."""
    live = activations(model)
    sources = {node.output[0]: node.input[0] for node in model.graph.node if node.op_type == "QuantizeLinear"}
    seen = {}
    for node in model.graph.node:
        if node.op_type == "DequantizeLinear" and sources.get(node.input[0]) in live:
            seen[sources[node.input[0]]] = node.output[0]
    return seen


def weight_names(model: Any) -> dict[str, str]:
    """By initializer. torch's exporter numbers the matrices that it transposes: their module's path is put first."""
    names = {tensor.name: tensor.name for tensor in model.graph.initializer}
    for node in reversed(model.graph.node):
        for name in node.input:
            if name in names and name.startswith("onnx::"):
                names[name] = ".".join([*node.name.split("/")[1:-1], name])
    return names


def weights(model: Any) -> dict[str, Weight]:
    """Its float32 initializers, but for single numbers."""
    names = weight_names(model)
    outputs_last = set()
    for node in model.graph.node:
        transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
        if node.op_type in ("MatMul", "Gemm") and not transposed:
            outputs_last.add(node.input[1])
    tables = {node.input[0] for node in model.graph.node if node.op_type == "Gather"}
    found = {}
    for tensor in model.graph.initializer:
        size = int(np.prod(tensor.dims))
        if tensor.data_type == TensorProto.FLOAT and size > 1:
            name = tensor.name
            found[names[name]] = Weight(tuple(tensor.dims), 4 * size, name not in outputs_last, name in tables)
    return found


def emulate(model: Any, chosen: Formats, activation_format: str) -> Any:
    """A copy with each weight that `chosen` names rounded to its format, and the activations that meet one too."""
    model = copy.deepcopy(model)
    graph = model.graph
    stored_as = {name: initializer for initializer, name in weight_names(model).items()}
    known = {stored_as[name]: weight for name, weight in weights(model).items()}
    chosen = {stored_as[name]: dtype for name, dtype in chosen.items()}
    for tensor in graph.initializer:
        if tensor.name in chosen:
            values = emulation.rounded_weight(numpy_helper.to_array(tensor), known[tensor.name], chosen[tensor.name])
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))

    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    matrices = {name: name for name in chosen if known[name].is_matrix}  # by each tensor that holds one
    nodes = []
    for i, node in enumerate(copy.deepcopy(list(graph.node))):
        if node.op_type == "Transpose" and node.input[0] in matrices:
            matrices[node.output[0]] = matrices[node.input[0]]
        own = [matrices[name] for name in node.input[1:] if name in matrices]
        if node.op_type in MATMULS and own:
            dtype = emulation.input_format(chosen[own[0]]) or activation_format
            if dtype != "float32":
                weight = known[own[0]]
                nodes += _rounding(node, f"rounded {i}", dtype, opset, weight.matrix[weight.outputs_first])
                node.input[0] = f"rounded {i}"
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
    return model


def _rounding(matmul: Any, y: str, dtype: str, opset: int, channels: int) -> list[Any]:
    """Return nodes that round a matmul's input to `y`, from ops that every opset since 11 has."""
    x = matmul.input[0]

    def constant(name: str, value: Any) -> Any:
        return helper.make_node("Constant", [], [f"{y} {name}"], value=numpy_helper.from_array(np.asarray(value)))

    if isinstance(dtype, formats.Calibrated):
        return [
            constant("step", dtype.step * dtype.channel_divisors(channels if dtype.divisors else 1)),
            constant("low", np.float32(-dtype.zero_point)),
            constant("high", np.float32(formats.UINT8_MAX - dtype.zero_point)),
            helper.make_node("Div", [x, f"{y} step"], [f"{y} steps"]),
            helper.make_node("Round", [f"{y} steps"], [f"{y} whole"]),
            helper.make_node("Clip", [f"{y} whole", f"{y} low", f"{y} high"], [f"{y} values"]),
            helper.make_node("Mul", [f"{y} values", f"{y} step"], [y]),
        ]
    if dtype == emulation.GROUPED_INT8:
        return [
            constant("rows", [-1, channels if channels % formats.GROUP else formats.GROUP]),
            helper.make_node("Reshape", [x, f"{y} rows"], [f"{y} groups"]),
            *_int8_by_row(f"{y} groups", f"{y} grouped", opset),
            helper.make_node("Shape", [x], [f"{y} shape"]),
            helper.make_node("Reshape", [f"{y} grouped", f"{y} shape"], [y]),
        ]
    if dtype == "int8" and matmul.op_type in ("MatMul", "Gemm"):
        return _int8_by_row(x, y, opset)
    if dtype in ("int8", COARSE_INT8):
        parts = [f"{y} {part}" for part in ("values", "scale", "zero")]
        return [helper.make_node("DynamicQuantizeLinear", [x], parts), helper.make_node("DequantizeLinear", parts, [y])]
    # Veltkamp's splitting keeps the leading bits: with c = x * (2**dropped + 1), they are c - (c - x).
    factor = numpy_helper.from_array(np.array(2.0 ** (24 - emulation.SIGNIFICANT_BITS[dtype]) + 1, np.float32))
    return [
        helper.make_node("Constant", [], [f"{y} factor"], value=factor),
        helper.make_node("Mul", [x, f"{y} factor"], [f"{y} c"]),
        helper.make_node("Sub", [f"{y} c", x], [f"{y} rest"]),
        helper.make_node("Sub", [f"{y} c", f"{y} rest"], [y]),
    ]


def _int8_by_row(x: str, y: str, opset: int) -> list[Any]:
    def constant(name: str, value: Any) -> Any:
        return helper.make_node("Constant", [], [f"{y} {name}"], value=numpy_helper.from_array(value))

    largest = helper.make_node("ReduceMax", [f"{y} size"], [f"{y} top"], axes=[-1])
    if opset >= 18:  # its axes became an input
        largest = helper.make_node("ReduceMax", [f"{y} size", f"{y} axes"], [f"{y} top"])
    return [
        constant("axes", np.array([-1])),
        constant("levels", np.array(formats.INT8_MAX, np.float32)),
        constant("least", np.array(1e-30, np.float32)),
        helper.make_node("Abs", [x], [f"{y} size"]),
        largest,
        helper.make_node("Max", [f"{y} top", f"{y} least"], [f"{y} range"]),
        helper.make_node("Div", [f"{y} range", f"{y} levels"], [f"{y} step"]),
        helper.make_node("Div", [x, f"{y} step"], [f"{y} steps"]),
        helper.make_node("Round", [f"{y} steps"], [f"{y} whole"]),
        helper.make_node("Mul", [f"{y} whole", f"{y} step"], [y]),
    ]
