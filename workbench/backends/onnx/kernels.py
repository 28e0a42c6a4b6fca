"""How long each matrix's matmuls take in each format, on this CPU. It depends on the rows, and on the processor."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from workbench.backends.onnx import calibrate, graphs, quantise
from workbench.backends.onnx.adapter import OnnxAdapter
from workbench.backends.onnx.calibrate import Inputs, Reader
from workbench.core import formats, interleave
from workbench.core.host import progress
from workbench.core.session import open_session

PAIRS = 25
BUDGET_S = 0.3  # for one shape in one format


class Matmul(NamedTuple):
    """All that a kernel's time depends on."""

    op: str
    input: tuple[int, ...]
    matrix: tuple[int, ...]
    attributes: tuple[bytes, ...] = ()


def times(graph: OnnxAdapter, inputs: Inputs, offered: Mapping[str, Sequence[str]]) -> dict[str, dict[str, float]]:
    """Return the milliseconds in a call, for each matrix and format. A look-up, or any other use, counts as none."""
    names = graphs.weight_names(graph.model)
    by_matrix = calibrate.readers(graph.model)
    operands = [x for found in by_matrix.values() for x in calibrate.operands(found)]
    tensors = next(calibrate.values(graph, operands, [inputs]), {})
    matmuls = {}
    for x in graph.model.graph.initializer:
        if calibrate.operands(found := by_matrix.get(x.name, [])):
            own = [reader for reader in found if reader.kind != "table"]
            matmuls[names[x.name]] = [_matmul(reader, tensors[reader.node.input[0]].shape, x.dims) for reader in own]

    def total(name: str, dtype: str) -> float:
        has_divisors = isinstance(dtype, formats.Calibrated) and bool(dtype.divisors)
        return sum(_ms(matmul, str(dtype), has_divisors) for matmul in matmuls.get(name, ()))

    return {
        name: {str(dtype): total(name, dtype) for dtype in offered[name]}
        for name in progress.track(offered, "each layer's kernels")
    }


def _matmul(reader: Reader, shape: tuple[int, ...], dims: Sequence[int]) -> Matmul:
    if reader.kind == "convolution":
        return Matmul("Conv", shape, tuple(dims), tuple(x.SerializeToString() for x in reader.node.attribute))
    return Matmul("MatMul", shape, tuple(dims[::-1] if reader.outputs_first else dims))


def _graph(matmul: Matmul) -> Any:
    node = helper.make_node(matmul.op, ["x", "w"], ["y"])
    node.attribute.extend(map(AttributeProto.FromString, matmul.attributes))
    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
    matrix = numpy_helper.from_array(np.ones(matmul.matrix, np.float32), "w")
    graph = helper.make_graph([node], "matmul", x, y, [matrix])
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])


def _ms(matmul: Matmul, dtype: str, has_divisors: bool) -> float:
    ratio = 1.0 if dtype == "float32" else _against_float32(matmul, dtype, has_divisors).ratio
    return ratio * min(_against_float32(matmul, "float32", False).a.samples_ms)


@functools.cache
def _against_float32(matmul: Matmul, dtype: str, has_divisors: bool) -> interleave.Comparison:
    """Time one matmul in turns with float32. One thread is the steadiest on a busy host."""
    scale = formats.Calibrated(1.0, {2: [0]} if has_divisors else None)
    chosen = {"w": scale if dtype == "int8" else formats.Int8Products(dtype)}
    plain = _graph(matmul)
    quantised, _ = quantise.quantise(plain, chosen, "float32", "cpu", {"y": scale})
    x = np.ones(matmul.input, np.float32)
    with open_session("cpu", "onnxruntime", threads=1) as session:
        loaded = [session.load(each.SerializeToString()) for each in (plain, quantised)]  # type: ignore[attr-defined]
        a, b = (session.capture(each, x, verify=False) for each in loaded)
        return interleave.compare_traces(a, b, reps=PAIRS, budget_s=BUDGET_S)
