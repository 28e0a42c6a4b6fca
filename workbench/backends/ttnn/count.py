"""The work of a ttnn function, from ttnn's graph capture. Nothing is dispatched, so the mock gives what a card does."""

import contextlib
import dataclasses
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np

from workbench.backends import reach, state
from workbench.backends.reads import Reads, Traffic, View
from workbench.backends.ttnn.session import reason, ttnn
from workbench.core import arrays, formats
from workbench.core.errors import WorkbenchError
from workbench.core.session import Session
from workbench.core.work import OpCost, Work

Node = dict[str, Any]
MARK = "workbench call "
DECODING = ("SdpaDecode", "ScaledDotProductAttentionDecode")
INTEGER_BYTES = {"uint8": 1, "uint16": 2, "uint32": 4, "int32": 4}
LIKE_A_MATMUL = re.compile(r"Matmul|Conv(?!ert)|SDPA|Sdpa|Attn|Attention|Linear|Dot|Moe|MoE|Generic")
NO_MATMUL = re.compile(
    r"Binary|Unary|Ternary|Where|Norm|Softmax|Embedding|Gather|Scatter|Reshape|Transpose|Permute|Slice|Concat|Pad|ilize"
    r"|Shard|shard|Copy|Clone|Move|Typecast|Heads|Rotary|Repeat|Reduce|Pool|Halo|Upsample|Cache|Fill|Bcast|Split|Fold"
)


@dataclasses.dataclass(frozen=True)
class Tensor:
    id: int
    shape: tuple[int, ...]
    dtype: str
    tiled: bool
    memory: str = ""  # as "L1 height sharded"
    address: int | None = None

    @classmethod
    def of_node(cls, node: Node) -> "Tensor":
        params = node["params"]
        shape = tuple(map(int, re.findall(r"\d+", params["shape"])))
        place = re.search(r"TensorMemoryLayout::(\w+),buffer_type=BufferType::(\w+)", params.get("memory_config", ""))
        memory = f"{place[2]} {place[1].lower().replace('_', ' ')}" if place else "host"
        address = int(params.get("address") or 0) or None
        return cls(
            int(params["tensor_id"]), shape, _format(params["dtype"]), "TILE" in params["layout"], memory, address
        )

    @classmethod
    def of(cls, x: Any) -> "Tensor":
        return cls(x.tensor_id, tuple(x.shape), _format(str(x.dtype)), x.layout == ttnn.TILE_LAYOUT)

    @property
    def nbytes(self) -> int:
        if self.dtype in formats.STORAGE:
            return formats.nbytes(self.shape, self.dtype, self.tiled)
        return formats.nbytes(self.shape, "float32", self.tiled) // 4 * INTEGER_BYTES.get(self.dtype, 4)


@dataclasses.dataclass
class Call:
    """One call of ttnn's Python interface, which may run several ops."""

    name: str
    line: str  # of the code that made it
    numbers: Mapping[str, Any]  # its keyword arguments that are no tensors
    result_values: int = 0


@dataclasses.dataclass
class Op:
    """A function of the captured graph."""

    name: str
    arguments: str
    call: Call | None
    inputs: list[Tensor]
    outputs: list[Tensor] = dataclasses.field(default_factory=list)

    @property
    def on_device(self) -> bool:
        return self.name.endswith("Operation") or "DeviceOperation" in self.name


def count_on(session: Session, fn: Callable[..., Any], inputs: Sequence[Any]) -> Work:
    uploaded = arrays.map_tensors(session.upload, tuple(inputs))
    held = reach.walk(fn)
    counter = _Counter(held, arrays.tensors(tuple(inputs)), arrays.tensors(uploaded), session.device.mode == "mock")
    calls: list[Call] = []
    ttnn.graph.begin_graph_capture(ttnn.graph.RunMode.NO_DISPATCH)
    try:
        ttnn.graph.disable_python_io_recording()  # it renumbers tensors, and so hides which are views of a weight
        with state.left_as_found(thing for _, thing in held), _noting(calls):
            output_bytes = sum(Tensor.of(y).nbytes for y in arrays.tensors(fn(*uploaded)) if isinstance(y, ttnn.Tensor))
    except RuntimeError as error:
        raise WorkbenchError(f"ttnn refuses {reach.title(fn)}: {reason(error)}") from error
    finally:
        graph = ttnn.graph.end_graph_capture()

    ops = _ops(graph, calls)
    for op in ops:
        counter.add(op, ops)
    return Work(
        counter.costs,
        input_bytes=counter.reads.input_bytes,
        output_bytes=output_bytes,
        uncounted=list(dict.fromkeys(counter.uncounted)),
        peak_l1_bytes=int(ttnn.graph.extract_resource_usage_per_core(graph).peak_total),
        l1_limit_bytes=session.device.facts.get("l1_bytes_per_core"),
    ).streamed()


@contextlib.contextmanager
def _noting(calls: list[Call]) -> Iterator[None]:
    """Mark each Python call in the graph, which has only the padded sizes of a convolution, and no source lines."""
    operation = ttnn.decorators.FastOperation
    plain_call = operation.__call__

    def noted(self: Any, *args: Any, **kwargs: Any) -> Any:
        frame = sys._getframe(1)
        while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] == "ttnn":
            frame = frame.f_back
        numbers = {name: value for name, value in kwargs.items() if isinstance(value, int | tuple | list)}
        call = Call(self.python_fully_qualified_name, f"{frame.f_code.co_name}:{frame.f_lineno}", numbers)
        ttnn.graph.track_function_start(f"{MARK}{len(calls)}")
        calls.append(call)
        try:
            result = plain_call(self, *args, **kwargs)
        finally:
            ttnn.graph.track_function_end()
        call.result_values = next((math.prod(tuple(y.shape)) for y in arrays.tensors(result)), 0)
        return result

    with mock.patch.object(operation, "__call__", noted):
        yield


def _ops(graph: list[Node], calls: list[Call]) -> list[Op]:
    """The device's ops, and the views and uploads between them, in running order."""
    ops = []
    stack: list[Op] = []
    for node in graph:
        if node["node_type"] == "function_start":
            name = node["params"]["name"]
            call = stack[-1].call if stack else None
            if name.startswith(MARK):
                call = calls[int(name.removeprefix(MARK))]
            inputs = [Tensor.of_node(graph[index]) for index in node["input_tensors"]]
            stack.append(Op(name, " ".join(node["arguments"][:1]), call, inputs))
        elif node["node_type"] == "function_end" and stack:
            op = stack.pop()
            linked = [graph[index] for index in node["connections"]]
            op.outputs = [Tensor.of_node(other) for other in linked if other["node_type"] == "tensor"] or op.outputs
            around = [outer for outer in stack if outer.on_device]
            if not around:
                ops.append(op)
            elif op.name.endswith("create_device_tensor"):  # an op with several outputs lists none itself
                around[-1].outputs += op.outputs
    return ops


class _Counter:
    def __init__(self, held: list[tuple[str, object]], given: list[Any], uploaded: list[Any], is_mock: bool) -> None:
        self.reads = Reads()
        self.costs: list[OpCost] = []
        self.uncounted: list[str] = []
        self.views: dict[int, View] = {}  # by tensor id, for weights and inputs
        self.indices: dict[int, np.ndarray] = {}  # the values of integer tensors, where they are known
        self.by_address: dict[int, View] = {}
        for path, x in held:
            if isinstance(x, ttnn.Tensor) and x.storage_type() == ttnn.StorageType.DEVICE and x.is_allocated():
                self._hold(x, path, None if is_mock else x)
        for source, x in zip(given, uploaded, strict=True):
            self._hold(x, None, None if is_mock and isinstance(source, ttnn.Tensor) else source)
        self.first_new_id = ttnn._ttnn.fetch_and_increment_tensor_id()

    def _hold(self, x: Any, name: str | None, values: Any) -> None:
        tensor = Tensor.of(x)
        key = (str(x.memory_config().buffer_type), x.buffer_address())
        view = View.whole(key, name or "", tensor.shape, tensor.nbytes, is_input=name is None)
        self.views[tensor.id] = view
        if "DRAM" in key[0]:
            self.by_address[key[1]] = view
        if values is not None and tensor.dtype in INTEGER_BYTES:
            self.indices[tensor.id] = arrays.to_numpy(values)

    def view(self, x: Tensor) -> View | None:
        """None for an activation."""
        if x.id not in self.views and x.address in self.by_address and x.memory.startswith("DRAM"):
            self.views[x.id] = self.by_address[x.address]
        if x.id not in self.views and (x.id < self.first_new_id or x.address):
            self.new_weight(x)
        return self.views.get(x.id)

    def new_weight(self, x: Tensor) -> None:
        key = (x.memory, x.address) if x.address else x.id
        self.views[x.id] = View.whole(key, f"tensor_{x.address or x.id}", x.shape, x.nbytes)

    def add(self, op: Op, every: list[Op]) -> None:
        if op.on_device:
            self.record(op, every)
        elif op.name == "Tensor::to_device":  # as a convolution uploads its weights
            for y in op.outputs:
                self.new_weight(y)
        elif op.inputs and op.outputs and op.inputs[0].memory != "host":  # a view
            x = op.inputs[0]
            y = op.outputs[0]
            if view := self.view(x):
                self.views[y.id] = View.whole(view.key, view.name, y.shape, x.nbytes, view.is_input)
            if x.id in self.indices:
                self.indices[y.id] = self.indices[x.id]

    def record(self, op: Op, every: list[Op]) -> None:
        kind = re.sub(r"(Device)?Operation.*", "", op.name).rpartition("::")[2]
        written = sum(y.nbytes for y in op.outputs)
        traffic = Traffic(activation_bytes=written)
        for index, x in enumerate(op.inputs):
            view = self.view(x)
            is_table = kind == "Embeddings" and index == 1
            if view and not view.is_input and x.memory.startswith("L1"):  # it stays there, and crosses no DRAM
                traffic.weights.setdefault(view.name, 0)
            elif view and kind in DECODING and index in (1, 2):
                self.reads.read(traffic, self._cached_keys(view, op))
            elif view and is_table:
                rows = self.indices.get(op.inputs[0].id, np.arange(math.prod(op.inputs[0].shape)))
                self.reads.read(traffic, view, {len(view.shape) - 2: rows})
            elif view and kind == "Slice":
                self.reads.read(traffic, _part(view, op))
            elif view:
                self.reads.read(traffic, view)
            else:
                traffic.activation_bytes += written if is_table else x.nbytes
        if kind in ("Untilize", "UntilizeWithUnpadding") and op.outputs:
            self._keep_indices(op)

        line = op.call.line if op.call else kind
        name = next((weight for weight in traffic.weights if not weight.startswith("tensor_")), line)
        flops = _flops(kind, op, every)
        if kind in DECODING and (keys := self._keys(op)):
            flops = 4 * math.prod(op.inputs[0].shape[-2:]) * sum(keys)
        unknown = bool(traffic.weights) and not NO_MATMUL.search(kind)
        if flops is None and (unknown or LIKE_A_MATMUL.search(kind)):
            self.uncounted.append(f"{kind} in {name}")
        operands = op.inputs[1:2] if flops else []
        fidelity = re.search(r"math_fidelity=(\w+)", op.arguments)
        details = {
            "call": op.call.name if op.call else None,
            "fidelity": fidelity[1] if fidelity else None,
            "input_memory": ", ".join(x.memory for x in op.inputs),
            "output_dtype": next((y.dtype for y in op.outputs), None),
            "output_memory": ", ".join(y.memory for y in op.outputs),
        }
        cost = traffic.cost(
            kind,
            next((x.dtype for x in operands + op.outputs + op.inputs), "bf16"),
            flops or 0,
            name=name,
            fidelity=fidelity[1] if fidelity and flops else None,
            details=details,
        )
        self.costs.append(cost)

    def _keys(self, op: Op) -> list[int] | None:
        """Return how many keys each user of a decoding attention sees. None where the positions are not known."""
        numbers = op.call.numbers if op.call else {}
        _, users, _, _ = op.inputs[0].shape
        if numbers.get("is_causal") is False:
            return [op.inputs[1].shape[-2]] * users
        given = (self.indices[x.id].ravel() for x in op.inputs[3:4] if x.id in self.indices)
        positions = numbers.get("cur_pos") or next(given, None)
        if positions is None:
            return None
        window = numbers.get("sliding_window_size") or sys.maxsize
        return [min(int(position) + 1, window) for position in positions]

    def _cached_keys(self, cache: View, op: Op) -> View:
        """Return the part of a cache that is read: up to each user's position, and one row where that is not known."""
        rows = sum(self._keys(op) or [1])
        users, heads, length, width = cache.shape
        shape = (min(rows, users * length), heads, width)
        return View.whole(cache.key, cache.name, shape, math.prod(shape) * cache.value_bytes, cache.is_input)

    def _keep_indices(self, op: Op) -> None:
        if op.inputs[0].id in self.indices:
            self.indices[op.outputs[0].id] = self.indices[op.inputs[0].id]


def _part(view: View, op: Op) -> View:
    """What a slice takes. Its arguments begin with the shape of its starts."""
    starts = re.search(r"Shape\(\[([\d, ]*)\]\)", op.arguments)
    if not (starts and op.outputs and len(op.outputs[0].shape) == len(view.shape) == starts[1].count(",") + 1):
        return view
    for axis, (start, size) in enumerate(zip(map(int, starts[1].split(",")), op.outputs[0].shape, strict=True)):
        view = view.sliced(axis, range(start, start + size))
    return view


def _flops(kind: str, op: Op, every: list[Op]) -> int | None:
    """On the tensors' own shapes, without their padding, as on any other back end."""
    call = op.call
    if call and "conv" in call.name and "in_channels" in call.numbers and kind in ("Conv2d", "Matmul"):
        slices = [other for other in every if other.call is call and other.name == op.name]
        return _convolution(call) // len(slices)
    if kind in ("Matmul", "MinimalMatmul") and op.outputs:
        a = (1, *op.inputs[0].shape)
        y = (1, *op.outputs[0].shape)
        is_transposed = a[-2] != y[-2] and a[-1] == y[-2]
        return 2 * math.prod(y) * a[-2 if is_transposed else -1]
    if kind == "SDPA" and len(op.inputs) >= 3:
        q, k, v = (x.shape for x in op.inputs[:3])
        return 2 * math.prod(q[:-1]) * k[-2] * (q[-1] + v[-1])
    return None


def _convolution(call: Call) -> int:
    numbers = call.numbers
    kernel = int(np.prod(numbers["kernel_size"]))
    groups = numbers.get("groups", 1)
    if "transpose" in call.name:
        places = numbers["batch_size"] * numbers["input_height"] * numbers["input_width"]
        return 2 * places * numbers["in_channels"] * numbers["out_channels"] // groups * kernel
    return 2 * call.result_values * numbers["in_channels"] // groups * kernel


def _format(dtype: str) -> str:
    name = re.split(r"::|\.", dtype)[-1].lower()
    return formats.ALIASES.get(name, name)
