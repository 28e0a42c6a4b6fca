"""The work of an ONNX graph, from its nodes and the shapes that they meet in one run on the CPU."""

import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnx.inliner
import onnxruntime as ort

from workbench.backends import reach, state
from workbench.backends.onnx import loading, rules
from workbench.backends.onnx import probe as ort_probe
from workbench.backends.onnx.batch import graphs
from workbench.backends.onnx.batch.graphs import Values
from workbench.backends.onnx.session import OrtModel
from workbench.backends.reads import Reads, Traffic, View
from workbench.core import arrays, formats
from workbench.core.errors import WorkbenchError
from workbench.core.session import Session
from workbench.core.work import OpCost, Work

Source = Path | bytes
RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity")
FREE = (*RESHAPES, "Shape", "Size", "Constant")


def count_on(session: Session, fn: Callable[..., Any] | str | os.PathLike[str] | bytes, inputs: Sequence[Any]) -> Work:
    """`fn` is an ONNX file, a serialised or loaded model, or a function that runs models."""
    inputs = arrays.map_tensors(session.upload, tuple(inputs))
    if isinstance(fn, OrtModel):
        return count(fn.source, *inputs)
    if callable(fn):
        return _count_function(fn, inputs)
    return count(fn if isinstance(fn, bytes) else Path(fn).expanduser(), *inputs)


def count(source: Source, *inputs: Any) -> Work:
    """The inputs are arrays in the graph's order, or one dict."""
    model, folder = _read(source)
    names = [x.name for x in graphs.real_inputs(model.graph)]
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        feeds = dict(inputs[0])
    elif len(inputs) == len(names):
        feeds = dict(zip(names, inputs, strict=True))
    else:
        raise WorkbenchError(f"the graph takes {', '.join(names)}, and got {len(inputs)} inputs")
    return count_graph(model, ort_probe.Probe(model, folder)(feeds), folder)


def count_graph(model: Any, values: Values, folder: Path | None = None) -> Work:
    """`values` holds the inputs and every node's outputs, as `Probe` or `graphs.Traced` gives them."""
    counter = _Counter()
    counter.add(model, values, folder)
    return counter.work(sum(_nbytes(values.get(y.name)) for y in model.graph.output))


def _read(source: Source) -> tuple[Any, Path | None]:
    if isinstance(source, Path):
        model = loading.read_header(source)[0]
        folder = source.parent
    else:
        model = onnx.ModelProto.FromString(source)
        folder = None
    return onnx.inliner.inline_local_functions(model) if model.functions else model, folder


def _count_function(fn: Callable[..., Any], inputs: Sequence[Any]) -> Work:
    """Every graph that it runs. What it computes between them is not seen."""
    calls: list[tuple[Source, Values]] = []
    run = ort.InferenceSession.run

    def noting(runtime: Any, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        source = runtime._model_bytes or Path(runtime._model_path)
        calls.append((source, {name: np.array(arrays.to_numpy(x)) for name, x in input_feed.items()}))
        return run(runtime, output_names, input_feed, run_options)

    with mock.patch.object(ort.InferenceSession, "run", noting), state.left_as_found(state.held_by(fn)):
        outputs = fn(*inputs)
    counter = _Counter()
    probes = {}
    for source, feeds in calls:
        if source not in probes:
            model, folder = _read(source)
            probes[source] = (model, ort_probe.Probe(model, folder))
        model, probe = probes[source]
        counter.add(model, probe(feeds), probe.folder)
    if not calls:
        counter.uncounted.append(f"{reach.title(fn)}, which runs no ONNX graph")
    work = counter.work(sum(map(_nbytes, arrays.tensors(outputs))))
    return dataclasses.replace(work, input_bytes=sum(map(_nbytes, arrays.tensors(inputs))))


@dataclasses.dataclass
class _Scope:
    """The tensors that a graph's nodes can see."""

    model: Any
    folder: Path | None
    values: Values
    stored: dict[str, Any]  # the initialisers
    views: dict[str, View]
    live: set[str]  # those that depend on the inputs' values; onnxruntime computes the others once, on loading
    dequantized: set[str] = dataclasses.field(default_factory=set)

    def value(self, name: str) -> np.ndarray:
        if name in self.values:
            return self.values[name]
        return onnx.numpy_helper.to_array(self.stored[name], str(self.folder or ""))

    def shape(self, name: str) -> tuple[int, ...]:
        if name in self.stored and name not in self.values:
            return tuple(self.stored[name].dims)
        return getattr(self.values.get(name), "shape", ())

    def dtype(self, name: str) -> str:
        if name in self.stored:
            return str(onnx.helper.tensor_dtype_to_np_dtype(self.stored[name].data_type))
        return str(getattr(self.values.get(name), "dtype", ""))


class _Counter:
    def __init__(self) -> None:
        self.reads = Reads()
        self.costs: list[OpCost] = []
        self.uncounted: list[str] = []
        self.waits: list[str] = []
        self.held: dict[tuple[int, str], int] = {}
        self.bodies: dict[bytes, tuple[Any, ort_probe.Probe]] = {}

    def work(self, output_bytes: int) -> Work:
        uncounted = list(dict.fromkeys(self.uncounted))
        held = sum(self.held.values())
        return Work(
            self.costs,
            self.reads.input_bytes,
            output_bytes,
            uncounted,
            parameter_bytes=held,
            ran=True,
            waits=self.waits,
        )

    def add(self, model: Any, values: Values, folder: Path | None) -> None:
        scope = _Scope(model, folder, values, {}, {}, set())
        for x in graphs.real_inputs(model.graph):
            scope.live.add(x.name)
            nbytes = _nbytes(values.get(x.name))
            scope.views[x.name] = View.whole(("input", x.name), x.name, scope.shape(x.name), nbytes, is_input=True)
        self.graph(scope)

    def weight(self, scope: _Scope, name: str) -> None:
        dtype = scope.dtype(name)
        shape = scope.shape(name)
        if dtype in ("int64", "object", "") and sum(size > 1 for size in shape) < 2:  # shapes and indices
            return
        key = (id(scope.model), name)
        bits = 4 if dtype.removeprefix("u").startswith(("int4", "float4")) else 8 * np.dtype(dtype).itemsize
        self.held[key] = math.prod(shape) * bits // 8
        scope.views[name] = View.whole(key, name, shape, self.held[key])

    def graph(self, scope: _Scope) -> None:
        graph = scope.model.graph
        for tensor in graph.initializer:
            scope.stored[tensor.name] = tensor
            self.weight(scope, tensor.name)
        for node in graphs.needed(graph.node, [y.name for y in graph.output]):
            op = node.op_type
            if op not in ("Shape", "Size") and scope.live.intersection(graphs.reads(node)):
                scope.live.update(node.output)
            if op == "Constant" and math.prod(scope.shape(node.output[0])) > 1:
                self.weight(scope, node.output[0])
            elif loading.subgraphs(node):
                try:
                    self.control(scope, node)
                except WorkbenchError:
                    self.uncounted.append(graphs.label(node))
            elif view := _view_of(scope, node):
                scope.views[node.output[0]] = view
            elif op not in FREE or (op in RESHAPES and node.input[0] in scope.views):
                self.record(scope, node)

    def record(self, scope: _Scope, node: Any) -> None:
        op = node.op_type
        attributes = graphs.attributes(node)
        name = node.name or node.output[0]
        written = sum(_nbytes(scope.values.get(y)) for y in node.output)
        traffic = Traffic(activation_bytes=written)
        for index, x in enumerate(node.input):
            picks = _picks(scope, node, index, attributes) if x in scope.views else None
            if x in scope.views:
                self.reads.read(traffic, _named(scope.views[x], name), picks)
            elif op.startswith("Gather") and index == 0:
                traffic.activation_bytes += written
            else:
                traffic.activation_bytes += _nbytes(scope.values.get(x))
        if op == "DequantizeLinear":
            scope.dequantized.add(node.output[0])

        flops: int | None = 0
        if scope.live.intersection(node.input):
            flops = rules.flops(node, [*map(scope.shape, node.input)], scope.shape(node.output[0]), attributes)
        elif not traffic.weights:  # arithmetic on shapes
            return
        if flops is None:
            self.uncounted.append(graphs.label(node))
        dtype = _format(scope, node, bool(flops))
        self.costs.append(traffic.cost(op, dtype, flops or 0, name=name))

    def control(self, scope: _Scope, node: Any) -> None:
        """Count the branch that is taken, or each pass of a loop."""
        attributes = graphs.attributes(node)
        if node.op_type != "Scan":  # the host takes the branch
            self.waits.append(graphs.label(node))
        if node.op_type == "If":
            self.body(scope, node, attributes["then_branch" if scope.value(node.input[0]) else "else_branch"], [])
        elif node.op_type == "Loop":
            limit, condition = [scope.value(name) if name else None for name in node.input[:2]]
            carried = [scope.value(name) for name in node.input[2:]]
            going = np.array(True) if condition is None else condition
            for step in itertools.count() if limit is None else range(limit.item()):
                if condition is not None and not going:
                    break
                results = self.body(scope, node, attributes["body"], [np.array(step), going, *carried])
                going, *carried = results[: 1 + len(carried)]
        elif node.op_type == "Scan":
            self.scan(scope, node, attributes)
        else:
            raise WorkbenchError(f"{node.op_type} has no rule")

    def scan(self, scope: _Scope, node: Any, attributes: Mapping[str, Any]) -> None:
        first = len(node.input) - attributes["num_scan_inputs"]
        carried = [scope.value(name) for name in node.input[:first]]
        axes = attributes.get("scan_input_axes") or [0] * attributes["num_scan_inputs"]
        stacks = [np.moveaxis(scope.value(x), axis, 0) for x, axis in zip(node.input[first:], axes, strict=True)]
        traffic = Traffic()
        for name in node.input:
            if name in scope.views:
                self.reads.read(traffic, scope.views[name])
        if traffic.weights:
            self.costs.append(OpCost("Scan", "float32", 0, traffic.weights, name=node.name or node.output[0]))
        for rows in zip(*stacks, strict=True):
            carried = self.body(scope, node, attributes["body"], [*carried, *map(np.array, rows)])[:first]

    def body(self, outer: _Scope, node: Any, body: Any, arguments: Sequence[Any]) -> list[np.ndarray]:
        feeds = dict(zip([x.name for x in body.input], arguments, strict=True))
        live = outer.live | feeds.keys()
        used = {name for inner in body.node for name in graphs.reads(inner)} | {y.name for y in body.output}
        feeds |= {name: outer.value(name) for name in graphs.reads(node) if name in used and name not in feeds}
        key = body.SerializeToString()
        if key not in self.bodies:
            model = ort_probe.as_model(body, outer.model, feeds)
            self.bodies[key] = (model, ort_probe.Probe(model, outer.folder))
        model, probe = self.bodies[key]
        scope = _Scope(model, outer.folder, probe(feeds), {}, dict(outer.views), live)
        self.graph(scope)
        return [scope.value(y.name) for y in body.output]


def _view_of(scope: _Scope, node: Any) -> View | None:
    """The node's output as a part of a weight or an input, where it can be read in place."""
    view = scope.views.get(node.input[0]) if node.input else None
    if view is None:
        return None
    if node.op_type in RESHAPES:
        return view.reshaped(scope.shape(node.output[0]))
    if node.op_type == "Cast" and not view.is_input:
        return view
    if node.op_type == "Transpose" and not view.is_input:
        return view.transposed(graphs.attributes(node).get("perm") or range(len(view.shape))[::-1])
    if node.op_type == "Slice" and len(node.input) > 2:
        given: list[Any] = [scope.value(name).tolist() if name else None for name in node.input[1:]] + [None, None]
        starts, ends, axes, steps = given[:4]
        for index, axis in enumerate(axes or range(len(starts))):
            places = slice(starts[index], ends[index], steps[index] if steps else 1)
            view = view.sliced(axis, range(view.shape[axis])[places])
        return view
    return None


def _picks(scope: _Scope, node: Any, index: int, attributes: Mapping[str, Any]) -> dict[int, np.ndarray] | None:
    """The indices, by axis, at which a lookup reads its input number `index`."""
    op = node.op_type
    if op == "EmbedLayerNormalization" and index in (2, 3, 4):  # words, positions, segments
        words = scope.value(node.input[0])
        return {0: np.arange(words.shape[-1]) if index == 3 else scope.value(node.input[index // 4])}
    if op == "GatherBlockQuantized" and index != 1:
        return {attributes.get("gather_axis", 0): scope.value(node.input[1])}
    if index != 0 or op not in ("Gather", "GatherND", "GatherElements"):
        return None
    indices = scope.value(node.input[1])
    axis = attributes.get("axis", 0) % len(scope.shape(node.input[0]))
    if op == "Gather":
        return {axis: indices}
    if op == "GatherElements":
        return dict(enumerate(np.indices(indices.shape, sparse=True))) | {axis: indices}
    batch = np.indices(indices.shape[:-1], sparse=True)[: attributes.get("batch_dims", 0)]
    return dict(enumerate([*batch, *np.moveaxis(indices, -1, 0)]))


def _named(view: View, node_name: str) -> View:
    """torch's exporter numbers the matrices that it transposes. The node's path still names their module."""
    if not (view.name.startswith("onnx::") and node_name.startswith("/")):
        return view
    return dataclasses.replace(view, name=".".join([*node_name.split("/")[1:-1], view.name]))


def _format(scope: _Scope, node: Any, multiplies: bool) -> str:
    if multiplies and any(word in node.op_type for word in rules.IN_INT8):
        return "int8"
    if multiplies and scope.dequantized.issuperset(node.input[:2]):  # onnxruntime fuses the three nodes
        return "int8"
    dtypes = [scope.dtype(name) for name in (*node.input, *node.output) if name]
    name = next((dtype for dtype in dtypes if "float" in dtype), dtypes[0] or "float32")
    return formats.ALIASES.get(name, name)


def _nbytes(value: object) -> int:
    return value.nbytes if isinstance(value, np.ndarray) else 0
