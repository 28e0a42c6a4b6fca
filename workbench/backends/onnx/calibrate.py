"""Running an ONNX graph on the user's batches, and seeing how it uses each matrix."""

import collections
import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from workbench.backends.adapter import Arrays
from workbench.backends.onnx import graphs
from workbench.backends.onnx.adapter import OnnxAdapter
from workbench.backends.runtimes import Use
from workbench.core import arrays, formats

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")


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


def draws_noise(model: Any) -> bool:
    return any(node.op_type in RANDOM for node in model.graph.node)


def seeded(model: Any) -> Any:
    """Return a graph that draws the same numbers each time that it is loaded, however it was quantised."""
    if not draws_noise(model):
        return model
    model = copy.deepcopy(model)
    for seed, node in enumerate(node for node in model.graph.node if node.op_type in RANDOM):
        if "seed" not in attributes(node):
            node.attribute.append(helper.make_attribute("seed", float(seed + 1)))
    return model


def consumers(model: Any) -> dict[str, list[Any]]:
    """List the nodes that read each tensor."""
    found = collections.defaultdict(list)
    for node in model.graph.node:
        for name in dict.fromkeys(graphs.reads(node)):
            found[name].append(node)
    return found


def readers(model: Any) -> dict[str, list[Reader]]:
    """List what reads each float32 initializer of two or more axes."""
    nodes_reading = consumers(model)

    def of(name: str, rank: int, transposed: bool) -> list[Reader]:
        found = []
        for node in nodes_reading[name]:
            if node.op_type == "Transpose" and rank == 2 and attributes(node).get("perm", [1, 0]) == [1, 0]:
                found += of(node.output[0], rank, not transposed)
            else:
                found.append(_reader(node, name, rank, transposed))
        return found

    matrices = [x for x in model.graph.initializer if x.data_type == TensorProto.FLOAT and len(x.dims) > 1]
    return {x.name: of(x.name, len(x.dims), False) for x in matrices}


def attributes(node: Any) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _reader(node: Any, name: str, rank: int, transposed: bool) -> Reader:
    places = [i for i, other in enumerate(node.input) if other == name]
    given = attributes(node)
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


def values(graph: OnnxAdapter, tensors: Iterable[str], batches: Iterable[Inputs]) -> Iterator[Arrays]:
    """Run the batches, and give those tensors of each."""
    names = sorted(set(tensors))
    if names:
        loaded = graph.session.load(graphs.exposed(graph.model, names))
        for args, _ in batches:
            found = loaded(*args)
            yield dict(zip(names, found if len(names) > 1 else [found], strict=True))


def operands(found: Sequence[Reader]) -> list[str]:
    """Name the tensors that a matrix multiplies."""
    return [] if kind_of(found) == "other" else [reader.node.input[0] for reader in found if reader.kind != "table"]


def uses(reference: OnnxAdapter, batches: Iterable[Inputs]) -> dict[str, Use]:
    """Run the batches, and return the use of each matrix."""
    by_matrix = readers(reference.model)
    result = {name: Use(kind_of(found)) for name, found in by_matrix.items()}
    inputs = [(name, x) for name, found in by_matrix.items() for x in operands(found)]
    for tensors in values(reference, (x for _, x in inputs), batches):
        for name, x in inputs:
            result[name] = result[name].seeing(tensors[x])
    names = graphs.weight_names(reference.model)
    return {names[name]: use for name, use in result.items()}


class Tail(NamedTuple):
    """The nodes that an integer convolution takes in, since nothing else reads what goes into them."""

    norm: Any  # a BatchNormalization, or None
    clamp: Any  # a Relu or a Clip, or None
    output: str  # of the convolution, after its norm


def tails(model: Any) -> dict[str, Tail]:
    """Return the tail of each convolution, by its own output."""
    nodes_reading = consumers(model)
    stored = {x.name for x in model.graph.initializer}
    outputs = {y.name for y in model.graph.output}

    def only_reader(name: str, *ops: str) -> Any:
        found = nodes_reading[name]
        is_only = len(found) == 1 and name not in outputs and found[0].op_type in ops
        return found[0] if is_only and found[0].input[0] == name else None

    result = {}
    for node in model.graph.node:
        if node.op_type == "Conv":
            norm = only_reader(node.output[0], "BatchNormalization")
            if norm and not stored.issuperset(norm.input[1:]):
                norm = None
            output = (norm or node).output[0]
            result[node.output[0]] = Tail(norm, only_reader(output, "Relu", "Clip"), output)
    return result


def convolution_outputs(graph: OnnxAdapter, batches: Iterable[Inputs]) -> dict[str, formats.Calibrated]:
    """Fit a scale to the end of each convolution's tail, by the convolution's own output."""
    ends = {name: tail.clamp.output[0] if tail.clamp else tail.output for name, tail in tails(graph.model).items()}
    seen = dict.fromkeys(ends, Use("convolution"))
    for tensors in values(graph, ends.values(), batches):
        seen = {name: use.seeing(tensors[ends[name]]) for name, use in seen.items()}
    return {name: use.calibrated(False) if use.has_range else formats.Calibrated(1.0) for name, use in seen.items()}
