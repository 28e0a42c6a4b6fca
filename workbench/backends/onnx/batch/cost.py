"""What one row of a graph costs: its work, and the memory that measuring it takes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from workbench.backends.onnx import count as ort_count
from workbench.backends.onnx.batch import graphs
from workbench.backends.onnx.batch.graphs import Traced, Values
from workbench.core import formats
from workbench.core.work import OpCost, Work

HOST_COPIES = 5  # of the inputs and outputs: timed, mixed, the trace's own, and the check's
ARENA = 2  # onnxruntime's arena grows by doubling


@dataclasses.dataclass(frozen=True)
class Cost:
    parameters: int
    weight_bytes: int
    flops: int  # of matmuls; a multiply-add counts 2
    edge_bytes: int  # inputs and outputs
    peak_bytes: int  # the most that is alive between them
    row: Work | None = dataclasses.field(default=None, compare=False, repr=False)  # the ops of one row

    def work(self, batch: int = 1, dtype: str | None = None) -> Work:
        """The work of `batch` rows, which share the weights. With `dtype`, float32 ops are taken to run in that."""
        row = self.row or Work([OpCost("graph", "float32", self.flops, {"": self.weight_bytes})], self.edge_bytes)
        costs = []
        for cost in row.costs:
            cost = dataclasses.replace(cost, flops=batch * cost.flops, activation_bytes=batch * cost.activation_bytes)
            costs.append(_in_format(cost, formats.canonical(dtype)) if dtype and cost.dtype == "float32" else cost)
        return Work(costs, batch * row.input_bytes, batch * row.output_bytes, row.uncounted)

    def host_bytes(self, batch: int, on_cpu: bool = True) -> int:
        """An upper estimate of the host memory that measuring a batch takes."""
        return batch * (HOST_COPIES * self.edge_bytes + ARENA * self.peak_bytes * on_cpu)


def _in_format(cost: OpCost, dtype: str) -> OpCost:
    def narrowed(nbytes: int) -> int:
        return formats.nbytes((1, nbytes // 4), dtype)

    weights = {name: narrowed(nbytes) for name, nbytes in cost.weights.items()}
    rereads = tuple(read._replace(nbytes=narrowed(read.nbytes)) for read in cost.rereads)
    activation_bytes = narrowed(cost.activation_bytes)
    return dataclasses.replace(cost, dtype=dtype, weights=weights, activation_bytes=activation_bytes, rereads=rereads)


def total(costs: Sequence[Cost]) -> Cost:
    """Of graphs that run one after another."""
    rows = [cost.work() for cost in costs]
    ops = []
    for index, row in enumerate(rows):
        for op in row.costs:  # two graphs may give different weights one name
            ops.append(dataclasses.replace(op, weights={f"{index}.{name}": n for name, n in op.weights.items()}))
    together = Work(
        ops,
        input_bytes=sum(row.input_bytes for row in rows),
        output_bytes=sum(row.output_bytes for row in rows),
        uncounted=[op for row in rows for op in row.uncounted],
    )
    return Cost(
        parameters=sum(cost.parameters for cost in costs),
        weight_bytes=sum(cost.weight_bytes for cost in costs),
        flops=sum(cost.flops for cost in costs),
        edge_bytes=sum(cost.edge_bytes for cost in costs),
        peak_bytes=sum(cost.peak_bytes for cost in costs),
        row=together,
    )


def count(traced: Traced, values: Values) -> Cost:
    nodes, outputs = traced.graph.node, [y.name for y in traced.graph.output]
    used = {name for node in nodes for name in graphs.reads(node)}
    weights = [
        (math.prod(tensor.dims), np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)))
        for name, tensor in traced.weights.items()
        if name in used and tensor.data_type != onnx.TensorProto.INT64  # those are shapes and indices
    ]
    row = ort_count.count_graph(traced.model, values)

    last_use = {name: i for i, node in enumerate(nodes) for name in graphs.reads(node)}
    alive, peak = set(), 0
    for i, node in enumerate(nodes):
        alive |= traced.live.intersection(node.output)
        peak = max(peak, sum(values[name].nbytes for name in alive))
        alive = {name for name in alive if last_use.get(name, 0) > i}
    edges = sum(values[name].nbytes for name in (*(x.name for x in traced.inputs), *outputs))
    sizes = sum(n for n, _ in weights), sum(n * dtype.itemsize for n, dtype in weights)
    return Cost(*sizes, row.flops, edges, peak, row)


def loops(converted: Any) -> list[str]:
    """The nodes of a converted graph that run once for each row."""
    scans = [node for node in converted.graph.node if node.op_type == "Scan" and "/Scan" in node.name]
    return [graphs.label(graphs.attributes(node)["body"].node[0]) for node in scans]
