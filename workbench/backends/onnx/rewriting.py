"""Swapping the nodes that read a graph's matrices for others."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from workbench.backends.onnx import calibrate, graphs

CONTRIB = "com.microsoft"


class Replacement:
    """The nodes that stand for an old one. The last of them gives its `output`."""

    def __init__(self, old: Any, output: str) -> None:
        self.old = old
        self.output = output
        self.nodes: list[Any] = []

    @property
    def bias(self) -> str:
        """That of a Gemm or a Conv, or else an empty name."""
        return self.old.input[2] if len(self.old.input) > 2 else ""

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Add a node, and name its output. It keeps the old name and notes, by which `check_port` finds its module."""
        suffix = f"{op}_{len(self.nodes)}"
        name = f"{self.old.name or self.output}_{suffix}"
        node = helper.make_node(op, inputs, [f"{self.output}_{suffix}"], name, **attributes)
        node.metadata_props.extend(self.old.metadata_props)
        self.nodes.append(node)
        return node.output[0]

    def add_bias(self, matmul: str) -> None:
        if self.bias:
            self.add("Add", matmul, self.bias)


class Rewrite:
    """Collects the replacements, and then swaps them in."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self.readers = calibrate.readers(model)
        self._first: list[Any] = []  # nodes that read only initializers
        self._replaced: dict[str, Replacement] = {}  # by the old node's output

    def values(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.stored[name])

    def outputs_first(self, name: str) -> np.ndarray:
        return self.values(name) if self.readers[name][0].outputs_first else self.values(name).T

    def has_stored_biases(self, name: str) -> bool:
        """Tell whether the bias of each convolution with this matrix is a constant, which can be quantised."""
        convolutions = [reader.node for reader in self.readers[name] if reader.kind == "convolution"]
        return all(bias in self.stored for node in convolutions for bias in node.input[2:] if bias)

    def constant(self, name: str, values: Any) -> str:
        if name not in self.stored:
            self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
            self.stored[name] = self.model.graph.initializer[-1]
        return name

    def derived(self, name: str, op: str, *constants: str, **attributes: Any) -> str:
        """Add a tensor that a runtime computes once, as it loads the graph."""
        self._first.append(helper.make_node(op, constants, [name], f"{name}_{op}", **attributes))
        return name

    def replace(self, old: Any, last: Any = None) -> Replacement:
        """Start the nodes that stand for `old`, and for those after it up to `last`."""
        output = (last or old).output[0]
        self._replaced[output] = Replacement(old, output)
        return self._replaced[output]

    def finished(self) -> Any:
        graph = self.model.graph
        nodes = list(self._first)
        for old in graph.node:
            if new := self._replaced.get(old.output[0]):
                new.nodes[-1].output[0] = new.output
            nodes += new.nodes if new else [old]
        _keep_only(graph, copy.deepcopy(_needed(nodes, [y.name for y in graph.output])))
        domains = {entry.domain for entry in self.model.opset_import}
        if CONTRIB not in domains and any(node.domain == CONTRIB for node in graph.node):
            self.model.opset_import.append(helper.make_opsetid(CONTRIB, 1))
        return self.model


def _needed(nodes: Sequence[Any], outputs: Iterable[str]) -> list[Any]:
    wanted = set(outputs)
    kept = []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(graphs.reads(node))
            kept.append(node)
    return kept[::-1]


def _keep_only(graph: Any, nodes: Sequence[Any]) -> None:
    """Give a graph those nodes, and drop the initializers that they no longer read."""
    del graph.node[:]
    graph.node.extend(nodes)
    made = {name for node in nodes for name in node.output}
    read = {name for node in nodes for name in graphs.reads(node)} | {y.name for y in graph.output}
    dropped = {tensor.name for tensor in graph.initializer} - (read - made)
    for listed in (graph.initializer, graph.input, graph.value_info):
        for i in reversed([i for i, entry in enumerate(listed) if entry.name in dropped]):
            del listed[i]
