"""An ONNX graph with its loops written out and its branches chosen, as one input runs them, so that they have taps."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from workbench.backends.onnx import loading
from workbench.core.errors import WorkbenchError

MOST_NODES = 20_000
MOST_NESTING = 4

Run = Callable[[Any, list[str]], Mapping[str, np.ndarray]]  # from a graph and names of its tensors, their values


def unrolled(model: Any, run: Run) -> Any:
    """Return the graph without its If and Loop nodes. One that is too long, or cannot be run so, stays as it is."""
    for _ in range(MOST_NESTING):
        if not any(node.op_type in ("If", "Loop") for node in model.graph.node):
            break
        try:
            flat = _one_level(model, run)
            run(flat, [y.name for y in flat.graph.output])
        except WorkbenchError:
            break
        model = flat
    return model


def _one_level(model: Any, run: Run) -> Any:
    turns = _turns(model, run)
    flat = copy.deepcopy(model)
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    nodes: list[Any] = []
    for i, node in enumerate(model.graph.node):
        parts = {attribute.name: attribute.g for attribute in node.attribute}
        if node.op_type == "If":
            branch = parts["then_branch" if turns[i] else "else_branch"]
            nodes += _aliases(_inline(branch, [], f" in {node.output[0]}", nodes), node.output)
        elif node.op_type == "Loop" and 0 < turns[i] * len(parts["body"].node) <= MOST_NODES - len(nodes):
            _write_out(node, parts["body"], turns[i], opset, nodes)
        else:
            nodes.append(node)
    del flat.graph.node[:]
    flat.graph.node.extend(nodes)
    return flat


def _turns(model: Any, run: Run) -> dict[int, int]:
    """Return, by a node's place, how often a Loop runs, or whether an If takes its first branch."""
    counting = copy.deepcopy(model)
    names = {}
    for i, node in enumerate(counting.graph.node):
        if node.op_type == "If":
            names[i] = node.input[0]
        elif node.op_type == "Loop":
            (body,) = loading.subgraphs(node)
            names[i] = f"turns of {i}"
            body.node.append(helper.make_node("Identity", [body.input[0].name], [f"turn of {i}"]))
            body.output.append(helper.make_tensor_value_info(f"turn of {i}", onnx.TensorProto.INT64, None))
            node.output.append(names[i])
    values = run(counting, list(dict.fromkeys(names.values())))
    is_loop = {i: model.graph.node[i].op_type == "Loop" for i in names}
    return {i: len(values[name]) if is_loop[i] else int(values[name].item()) for i, name in names.items()}


def _write_out(loop: Any, body: Any, turns: int, opset: int, nodes: list[Any]) -> None:
    carried = list(loop.input[2:])
    stacked: list[list[str]] = [[] for _ in loop.output[len(carried) :]]
    for turn in range(turns):
        suffix = f" in {loop.output[0]} #{turn + 1}"
        counters = [_constant(f"turn{suffix}", np.array(turn, np.int64)), _constant(f"going{suffix}", np.array(True))]
        nodes += counters
        _, *results = _inline(body, [*(node.output[0] for node in counters), *carried], suffix, nodes)
        carried, scanned = results[: len(carried)], results[len(carried) :]
        for i, (parts, name) in enumerate(zip(stacked, scanned, strict=True)):
            parts.append(f"scanned {i}{suffix}")
            nodes += _with_first_axis(name, parts[-1], opset)
    nodes += _aliases(carried, loop.output[: len(carried)])
    for parts, name in zip(stacked, loop.output[len(carried) :], strict=True):
        nodes.append(helper.make_node("Concat", parts, [name], axis=0))


def _inline(graph: Any, inputs: list[str], suffix: str, nodes: list[Any]) -> list[str]:
    """Append a subgraph's nodes, with `suffix` on the names of its own tensors, and return those of its outputs."""
    names = dict(zip((x.name for x in graph.input), inputs, strict=True))
    for tensor in graph.initializer:
        names[tensor.name] = tensor.name + suffix
        nodes.append(_constant(names[tensor.name], numpy_helper.to_array(tensor)))
    for original in graph.node:
        node = copy.deepcopy(original)
        _rename_reads(node, names)
        names |= {name: name + suffix for name in node.output if name}
        node.output[:] = [names.get(name, name) for name in node.output]
        node.name = node.name and node.name + suffix.replace("/", "_")
        nodes.append(node)
    return [names.get(y.name, y.name) for y in graph.output]


def _rename_reads(node: Any, names: Mapping[str, str]) -> None:
    node.input[:] = [names.get(name, name) for name in node.input]
    for graph in loading.subgraphs(node):
        for inner in graph.node:
            _rename_reads(inner, names)


def _aliases(sources: list[str], names: Any) -> list[Any]:
    return [helper.make_node("Identity", [x], [y]) for x, y in zip(sources, names, strict=True) if y]


def _constant(name: str, value: np.ndarray) -> Any:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


def _with_first_axis(x: str, y: str, opset: int) -> list[Any]:
    if opset < 13:  # then its axes became an input
        return [helper.make_node("Unsqueeze", [x], [y], axes=[0])]
    return [_constant(f"{y} axes", np.array([0])), helper.make_node("Unsqueeze", [x, f"{y} axes"], [y])]
