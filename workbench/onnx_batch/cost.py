"""What one row of a graph costs, counted from its nodes and the shapes that they met."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from workbench.onnx_batch import graphs
from workbench.onnx_batch.graphs import Traced, Values

HOST_COPIES = 5  # of the inputs and outputs: timed, mixed, the trace's own, and the check's
ARENA = 2  # onnxruntime's arena grows by doubling


@dataclasses.dataclass(frozen=True)
class Cost:
    parameters: int
    weight_bytes: int
    flops: int  # of matrix products; a multiply-add counts 2
    edge_bytes: int  # inputs and outputs
    peak_bytes: int  # the most that is alive between them

    def host_bytes(self, batch: int, on_cpu: bool = True) -> int:
        """An upper estimate of the host memory that measuring a batch takes."""
        return batch * (HOST_COPIES * self.edge_bytes + ARENA * self.peak_bytes * on_cpu)


def total(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(sum, zip(*map(dataclasses.astuple, costs), strict=True)))


def count(traced: Traced, values: Values) -> Cost:
    nodes, outputs = traced.graph.node, [y.name for y in traced.graph.output]
    used = {name for node in nodes for name in graphs.reads(node)}
    weights = [
        (math.prod(tensor.dims), np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)))
        for name, tensor in traced.weights.items()
        if name in used and tensor.data_type != onnx.TensorProto.INT64  # those are shapes and indices
    ]
    flops = sum(_flops(traced, values, node) for node in nodes if traced.live.intersection(node.input))

    last_use = {name: i for i, node in enumerate(nodes) for name in graphs.reads(node)}
    alive, peak = set(), 0
    for i, node in enumerate(nodes):
        alive |= traced.live.intersection(node.output)
        peak = max(peak, sum(values[name].nbytes for name in alive))
        alive = {name for name in alive if last_use.get(name, 0) > i}
    edges = sum(values[name].nbytes for name in (*(x.name for x in traced.inputs), *outputs))
    sizes = sum(n for n, _ in weights), sum(n * dtype.itemsize for n, dtype in weights)
    return Cost(*sizes, flops, edges, peak)


def _flops(traced: Traced, values: Values, node: Any) -> int:
    def shape(index: int) -> tuple[int, ...]:
        return traced.shape(values, node.input[index])

    if node.op_type in ("RNN", "GRU", "LSTM"):
        return 2 * math.prod(shape(0)[:2]) * (math.prod(shape(1)) + math.prod(shape(2)))
    if node.op_type == "ConvTranspose":
        return 2 * math.prod(shape(0)) * math.prod(shape(1)[1:])
    if node.op_type == "Conv":
        return 2 * values[node.output[0]].size * math.prod(shape(1)[1:])
    if node.op_type in ("Gemm", "MatMul"):
        return 2 * values[node.output[0]].size * shape(0)[0 if graphs.attributes(node).get("transA") else -1]
    return 0


def loops(converted: Any) -> list[str]:
    """The nodes of a converted graph that run once for each row."""
    scans = [node for node in converted.graph.node if node.op_type == "Scan" and "/Scan" in node.name]
    return [graphs.label(graphs.attributes(node)["body"].node[0]) for node in scans]
