"""An ONNX file as the reference or a port, and inputs for one."""

import functools
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from onnx import helper, numpy_helper

from workbench.backends import dumps, emulation
from workbench.backends.adapter import Arrays, Graph, Reference, Visit, output_name
from workbench.backends.emulation import COARSE_INT8, Formats, Weight
from workbench.backends.onnx import binding, graphs, loading, unrolling
from workbench.backends.onnx import record as recorder
from workbench.backends.recording import Value
from workbench.backends.state import Tick
from workbench.core import arrays, tolerances, wording
from workbench.core.errors import RunWarning, WorkbenchError, one_line
from workbench.core.trace import Trace
from workbench.core.work import Work

FREE_SIZE = 16  # of a free axis other than the first, unless it is swept
NAME_THEM = "export it with input_names that are the model's own"


class OnnxAdapter(Reference):
    """`given` are the inputs, by the graph's names or else in its order."""

    may_omit_outputs = True
    has_same_names = True  # as its reference, which is then a graph too

    def __init__(self, model: Any, source: Path | None, given: Mapping[str, Any], session: Any) -> None:
        dtype = graphs.stored_format(model)
        super().__init__(dtype, dtype)
        self.model = model
        self.source = source
        self.session = session
        self.names: Mapping[str, str] = {}  # its tensors' names: the reference's taps
        self.given = given
        self.bindings = binding.candidates(model, given)
        if not self.bindings:
            names = ", ".join(x.name for x in graphs.inputs(model))
            raise WorkbenchError(f"{source} takes {names}, and the inputs are {wording.some(given, 10)}")
        self.args = self._bound(given, self.bindings[0])
        self.kwargs = {}
        self.tick = Tick((self.args, {}))

    def _bound(self, given: Mapping[str, Any], chosen: binding.Binding) -> tuple[np.ndarray, ...]:
        values = binding.tensors(given)
        if missing := [path for path in chosen.values() if path not in values]:
            raise WorkbenchError(f"the inputs lack {wording.some(missing)}, which {self.source} takes")
        return tuple(arrays.to_numpy(values[chosen[x.name]]).astype(_numpy_type(x)) for x in graphs.inputs(self.model))

    @property
    def feeds(self) -> Arrays:
        return dict(zip((x.name for x in graphs.inputs(self.model)), self.args, strict=True))

    def question_other_orders(self, reference: Reference) -> None:
        """Where the inputs' order is wrong and another is right, only the user knows whether that is a fault."""
        if len(self.bindings) == 1:
            return
        expected = list((reference.outputs() or {}).values())
        self.loaded  # noqa: B018  # once, for all the copies below
        near = tolerances.of(self.dtype).output
        first = _distance(self, expected)
        if first <= near:
            return
        for chosen in self.bindings[1 : binding.MOST]:
            distance = _distance(self._with_inputs(self.tick, self._bound(self.given, chosen), {}), expected)
            if distance <= near and 3 * distance < first:
                order = ", ".join(f"{output_name(path)} as {name}" for name, path in chosen.items())
                self.open_question = f"it is right only with its inputs in another order ({order}): {NAME_THEM}"
                return
        if len(self.bindings) > binding.MOST:
            self.open_question = f"its inputs could only be bound by their order: {NAME_THEM}"

    def at(self, tick: Tick) -> Self:
        given = self.name_inputs(tick.inputs)
        chosen = self.bindings[0]
        if not set(chosen.values()) <= binding.tensors(given).keys():
            chosen = next(iter(binding.candidates(self.model, given)), chosen)
        args = self._bound(given, chosen)
        other = self._with_inputs(Tick((args, {}), tick.before), args, {})
        other.given = given
        return other

    def name_inputs(self, inputs: Any) -> Mapping[str, Any]:
        """Name a call's inputs. A port goes by its reference's names for them."""
        args, kwargs = inputs
        return dict(zip(self.feeds, args, strict=False)) | kwargs

    def free_axes(self) -> list[dict[str, int]]:
        by_name: dict[str, dict[str, int]] = {}
        for x in graphs.inputs(self.model):
            for axis, dim in enumerate(x.type.tensor_type.shape.dim):
                if dim.dim_value <= 0:
                    by_name.setdefault(dim.dim_param or f"axis {axis}", {})[self.bindings[0][x.name]] = axis
        return list(by_name.values())

    @property
    def replays_eagerly(self) -> bool:
        return self.session.device.kind == "cpu"

    @functools.cached_property
    def loaded(self) -> Any:
        return self._load(self.source or self.model.SerializeToString())

    @functools.cached_property
    def _for_values(self) -> Any:
        """The graph that gives its values. On a CPU, onnxruntime would widen an fp16 graph, and hide an overflow."""
        if self._is_widened:
            return self._load(graphs.kept_in_fp16(self.model).SerializeToString())
        return self.loaded

    @property
    def _is_widened(self) -> bool:
        return self.dtype == "fp16" and self.numerics == "native" and self.session.device.kind == "cpu"

    def _load(self, graph: Path | bytes) -> Any:
        with self.session.float32_matmuls(self.dtype if self.numerics == "native" else "float32"):
            return self.session.load(graph)

    def count(self, tiled: bool = False) -> Work:
        if tiled and self.dtype == "float32":
            return self.emulated(emulation.uniform(self.weights(), "float32"), "float32").count(tiled)
        work = self.session.count(self.loaded, *self.args)
        return work.in_tf32() if self.dtype == "tf32" else work

    def capture(self) -> Trace | None:
        return self.session.capture(self.loaded, *self.args)

    def outputs(self, trace: Trace | None = None) -> Arrays:
        result = trace.replay(*self.args) if trace else self._for_values(*self.args)
        values = result if len(self.model.graph.output) > 1 else [result]
        named = zip(self.model.graph.output, values, strict=True)
        return {y.name: np.array(x) for y, x in named if arrays.is_tensor(x) and 0 not in x.shape}

    def _values(self, model: Any, names: list[str]) -> dict[str, Any]:
        model = graphs.kept_in_fp16(model) if self._is_widened else model
        values = self._load(graphs.exposed(model, names))(self.feeds)
        return dict(zip(names, values if len(names) > 1 else [values], strict=True))

    @functools.cached_property
    def flat(self) -> Any:
        """The graph as these inputs run it, with no loops or branches."""
        return unrolling.unrolled(self.model, self._values)

    def record(self, known: Collection[str]) -> tuple[list[Value], Arrays]:
        """Its outputs are from the same run: with other fusions, a deep int8 graph rounds many values the other way."""
        values = self._values(self.flat, list(graphs.activations(self.flat)))
        tensors = {name: x for name, x in values.items() if isinstance(x, np.ndarray) and x.size}
        dumps.require_known(self.names, known)
        if unknown := [name for name in self.names if name not in tensors]:
            raise WorkbenchError(f"tap_names maps {unknown[0]}, which is no activation of {self.source}")
        outputs = {y.name: tensors[y.name] for y in self.model.graph.output if y.name in tensors}
        names = {name: name for name in tensors if name in known and self.has_same_names} | dict(self.names)
        return recorder.values_of(self.flat, tensors, names), outputs

    @functools.cached_property
    def _walker(self) -> recorder.Walker:
        # Each node is loaded alone, and would get a pool of its own whose threads spin on every core.
        return recorder.Walker(self.flat, functools.partial(self.session.create, threads=1))

    def walk(self, visit: Visit, known: Collection[str] | None = None) -> None:
        try:
            with self.session.float32_matmuls("float32"):
                self._walker.walk(self.feeds, visit)
        except WorkbenchError:
            raise
        except Exception as error:  # onnxruntime has its own kinds
            raise WorkbenchError(f"{self.source or 'the graph'} fails: {one_line(str(error))}") from error

    @functools.cached_property
    def traced(self) -> Graph:
        return self._with_decisions({name: graphs.reads(node) for name, node in graphs.activations(self.flat).items()})

    def weights(self) -> dict[str, Weight]:
        return graphs.weights(self.model)

    def weight_values(self) -> Arrays:
        return {tensor.name: np.array(numpy_helper.to_array(tensor)) for tensor in self.model.graph.initializer}

    def named_inputs(self) -> dict[str, Any]:
        return dict(self.feeds)

    def emulated(self, chosen: Formats, activations: str = "bf16") -> "OnnxAdapter":
        return Emulated(self, chosen, activations)

    def own_rounding(self, weights: Mapping[str, Weight]) -> tuple[Formats, str]:
        if self.dtype not in ("int8", "int4"):
            return super().own_rounding(weights)
        chosen = emulation.uniform(weights, emulation.stand_in(self.dtype))
        static = any(node.op_type == "QuantizeLinear" for node in graphs.activations(self.model).values())
        return chosen, COARSE_INT8 if static else "bf16"


class Emulated(OnnxAdapter):
    numerics = "emulated"

    def __init__(self, exact: OnnxAdapter, chosen: Formats, activations: str) -> None:
        super().__init__(graphs.emulate(exact.model, chosen, activations), None, exact.feeds, exact.session)
        self.names = exact.names
        self.bindings = exact.bindings
        self.name_inputs = exact.name_inputs  # type: ignore[method-assign]
        self.exact = exact
        self.chosen = chosen
        self.activations = activations

    def count(self, tiled: bool = False) -> Work:
        names = graphs.weight_names(self.exact.model)
        # The count names a weight after whichever node reads it.
        work = emulation.renamed(self.exact.count(), lambda name: names.get(name[max(name.find("onnx::"), 0) :], name))
        self.notes += emulation.unconverted(work, self.exact.weights())
        return emulation.recount(work, self.exact.weights(), self.chosen, self.activations, tiled)

    @property
    def is_foreign(self) -> bool:
        return False

    @property
    def replays_eagerly(self) -> bool:
        return True

    def capture(self) -> None:
        return None

    def own_rounding(self, weights: Mapping[str, Weight]) -> tuple[Formats, str]:
        if weights.keys() == self.chosen.keys():
            return self.chosen, self.activations
        return super().own_rounding(weights)


def _numpy_type(declared: Any) -> np.dtype:
    return helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)


def _distance(graph: OnnxAdapter, expected: list[np.ndarray]) -> float:
    """Return how far the graph's worst output is from the nearest of those expected."""
    try:
        found = graph.outputs().values()
    except WorkbenchError:
        return math.inf
    distances = [[dumps.distance(x.ravel(), y.ravel()) for y in expected if y.size == x.size] for x in found]
    return max((min(row, default=math.inf) for row in distances), default=math.inf)


def read(
    path: Path, given: Mapping[str, Any] | None, session: Any, sizes: Mapping[str, int] | None = None, seed: int = 0
) -> OnnxAdapter:
    """With no `given` inputs they are made up, with the free axes at the sizes in `sizes`."""
    model = loading.read_model(path)
    if given is not None:
        return OnnxAdapter(model, path, given, session)
    graph = OnnxAdapter(model, path, _made_up(model, sizes or {}, seed), session)
    text = "the inputs are seeded random numbers, on which errors may differ from real ones; give inputs"
    graph.notes.append(RunWarning("made_up_inputs", text))
    return graph


def _made_up(model: Any, sizes: Mapping[str, int], seed: int) -> Arrays:
    rng = np.random.default_rng(seed)
    tables = {tensor.name: tensor.dims[0] for tensor in model.graph.initializer if tensor.dims}
    lookups = [node for node in model.graph.node if node.op_type == "Gather" and node.input[0] in tables]
    rows = {node.input[1]: tables[node.input[0]] for node in lookups}
    used = set()
    made: Arrays = {}
    for x in graphs.inputs(model):
        shape = []
        for axis, dim in enumerate(x.type.tensor_type.shape.dim):
            name = dim.dim_param if axis or dim.dim_param in sizes else "batch"
            if dim.dim_value <= 0 and name in sizes:
                used.add(name)
            shape.append(dim.dim_value if dim.dim_value > 0 else sizes.get(name, FREE_SIZE if axis else 1))
        if _numpy_type(x).kind == "f" and "mask" not in x.name:
            made[x.name] = rng.standard_normal(shape)
        elif x.name in rows:
            made[x.name] = rng.integers(rows[x.name], size=shape)
        else:
            made[x.name] = np.ones(shape)
    if unused := sizes.keys() - used:
        raise WorkbenchError(f"the graph has no free axis {unused.pop()}; workbench onnx-batch frees a fixed batch")
    return made
