"""Running an ONNX graph on the user's batches, and seeing how it uses each matrix."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from workbench.backends.adapter import Arrays
from workbench.backends.onnx import graphs
from workbench.backends.onnx.adapter import OnnxAdapter
from workbench.backends.runtimes import Use
from workbench.core import arrays

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class Reader(NamedTuple):
    """A node that reads a matrix, directly or through a Transpose."""

    node: Any
    kind: str  # as a `Use` has it
    outputs_first: bool = True  # of the matrix as it is stored


def placed(graph: OnnxAdapter, inputs: Inputs) -> Inputs:
    """Copy inputs into the graph's order and types."""
    args, kwargs = inputs
    given = {str(i): x for i, x in enumerate(args)} | kwargs
    return OnnxAdapter(graph.model, graph.source, given, graph.session).inputs()


def placed_labels(_: OnnxAdapter, labels: Any) -> Any:
    return arrays.map_tensors(arrays.to_numpy, labels)


def run(graph: OnnxAdapter, inputs: Inputs) -> Any:
    """Return the graph's one output, or else a sequence of them."""
    return graph.loaded(*inputs[0])


def listed(graph: OnnxAdapter, outputs: Any) -> list[Any]:
    return list(outputs) if len(graph.model.graph.output) > 1 else [outputs]


def named(graph: OnnxAdapter, outputs: Any) -> Arrays:
    pairs = zip(graph.model.graph.output, listed(graph, outputs), strict=True)
    return {y.name: np.array(x) for y, x in pairs if arrays.is_tensor(x) and 0 not in x.shape}


def readers(model: Any) -> dict[str, list[Reader]]:
    """List what reads each float32 initializer of two or more axes."""
    nodes_reading = collections.defaultdict(list)
    for node in model.graph.node:
        for name in dict.fromkeys(graphs.reads(node)):
            nodes_reading[name].append(node)

    def of(name: str, rank: int, transposed: bool) -> list[Reader]:
        found = []
        for node in nodes_reading[name]:
            if node.op_type == "Transpose" and rank == 2 and _attributes(node).get("perm", [1, 0]) == [1, 0]:
                found += of(node.output[0], rank, not transposed)
            else:
                found.append(_reader(node, name, rank, transposed))
        return found

    matrices = [x for x in model.graph.initializer if x.data_type == TensorProto.FLOAT and len(x.dims) > 1]
    return {x.name: of(x.name, len(x.dims), False) for x in matrices}


def _attributes(node: Any) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _reader(node: Any, name: str, rank: int, transposed: bool) -> Reader:
    places = [i for i, other in enumerate(node.input) if other == name]
    given = _attributes(node)
    if node.op_type == "Conv" and places == [1]:
        return Reader(node, "convolution")
    if node.op_type == "Gather" and places == [0] and rank == 2 and not transposed and not given.get("axis"):
        return Reader(node, "table")
    is_plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")
    if node.op_type in ("MatMul", "Gemm") and places == [1] and rank == 2 and is_plain:
        return Reader(node, "linear", transposed != bool(given.get("transB")))
    return Reader(node, "other")


def kind_of(found: Sequence[Reader]) -> str:
    """Name the one use that a matrix's readers make of it. A table may be a decoder's head too."""
    kinds = {reader.kind for reader in found}
    if len({reader.outputs_first for reader in found}) != 1:
        return "other"
    if kinds == {"table", "linear"}:
        return "table"
    return kinds.pop() if len(kinds) == 1 else "other"


def uses(reference: OnnxAdapter, batches: Iterable[Inputs]) -> dict[str, Use]:
    """Run the batches, and return the use of each matrix."""
    by_matrix = readers(reference.model)
    operands = {}
    for name, found in by_matrix.items():
        is_direct = all(name in reader.node.input for reader in found)  # only then is its input's rounding emulated
        if kind_of(found) in ("linear", "convolution") and is_direct:
            operands[name] = [reader.node.input[0] for reader in found]
    limits = _limits(reference, sorted({x for names in operands.values() for x in names}), batches)

    names = graphs.weight_names(reference.model)
    result = {}
    for name, found in by_matrix.items():
        limit = max((limits[x] for x in operands.get(name, ())), default=0)
        result[names[name]] = Use(kind_of(found), limit if math.isfinite(limit) else 0)
    return result


def _limits(reference: OnnxAdapter, tensors: Sequence[str], batches: Iterable[Inputs]) -> dict[str, float]:
    """Return the largest size that each of those tensors reaches."""
    limits = dict.fromkeys(tensors, 0.0)
    if tensors:
        graph = reference.session.load(graphs.exposed(reference.model, tensors))
        for args, _ in batches:
            values = graph(*args)
            for name, x in zip(tensors, values if len(tensors) > 1 else [values], strict=True):
                limits[name] = max(limits[name], float(np.abs(x).max(initial=0)))
    return limits
