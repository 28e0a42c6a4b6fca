"""Record the values of a torch port op by op, and walk a torch reference from boundary to boundary."""

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import fx, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from workbench.backends import reach
from workbench.backends.adapter import Graph, Origin, Visit
from workbench.backends.recording import Value, running_line, running_place
from workbench.backends.torch import rules, taps, watch
from workbench.backends.torch.taps import Boundaries, version_of
from workbench.core import arrays

LARGE = 1 << 16  # values, from which a tensor that a model holds is taken for a weight

Call = Callable[[Any, Any], Any]


class _Ops(TorchDispatchMode):
    """Gives `made` each float tensor that an op computes, but for views and for what comes from weights alone."""

    supports_higher_order_operators = True

    def __init__(self, model: object) -> None:
        super().__init__()
        held = [(path, x) for path, x in reach.walk(model) if watch.address(x)]
        self.weights = {watch.address(x): path for path, x in held if _is_weight(path, x)}
        self.is_paused = False

    def made(self, op: Any, operands: list[torch.Tensor], y: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.__name__.partition(".")[0]
        if self.is_paused or getattr(op, "is_view", False) or name in rules.FREE or name in rules.BLANK:
            return result
        operands = watch.tensors((args, kwargs))
        owners = [self.weights.get(watch.address(x)) for x in operands]

        def see(y: Any) -> Any:
            if not isinstance(y, torch.Tensor):
                return y
            if owners and None not in owners:
                self.weights[watch.address(y)] = str(owners[0])
                self.weights.pop(0, None)
                return y
            self.weights.pop(watch.address(y), None)  # the address may have been a weight's
            is_float = y.is_floating_point() or y.is_quantized
            return self.made(op, operands, y) if is_float and y.numel() and not y.is_nested else y

        return type(result)(map(see, result)) if type(result) in (list, tuple) else see(result)


def _is_weight(path: str, x: Any) -> bool:
    """A copy of TorchScript holds its parameters as plain tensors."""
    return isinstance(x, nn.Parameter) or x.numel() >= LARGE or path.endswith((".weight", ".bias"))


class Recorder(_Ops):
    def __init__(self, model: object) -> None:
        super().__init__(model)
        self.values: list[Value] = []
        self._latest = WeakIdKeyDictionary()  # of each tensor: its version, and its value

    def made(self, op: Any, operands: list[torch.Tensor], y: torch.Tensor) -> torch.Tensor:
        is_plain = all(watch.address(x) and x.dtype in (torch.float32, torch.int64, torch.bool) for x in operands)
        reads_matrix = any(x.ndim > 1 and watch.address(x) in self.weights for x in operands)
        is_own = getattr(op, "namespace", "") == "aten" and op.__name__.partition(".")[0] not in rules.RULES
        in_float32 = is_plain and is_own and not reads_matrix and y.dtype == torch.float32
        # An op that writes in place has yet to raise its tensor's version.
        is_written = any(y is x for x in operands)
        self._add(y, version_of(y) + is_written, Value(_host_copy(y), running_place(), in_float32=in_float32))
        return y

    def _add(self, x: torch.Tensor, version: int, value: Value) -> Value:
        self.values.append(value)
        self._latest[x] = (version, value)
        return value

    def name(self, tap: str, x: torch.Tensor) -> None:
        """Give a tensor a name of the reference's. A view, which no op has made, is recorded now."""
        version, value = self._latest.get(x, (None, None))
        if version != version_of(x):
            self.is_paused = True
            last = self.values[-1] if self.values else Value(np.empty(0))
            value = self._add(x, version_of(x), Value(_host_copy(x), last.where, in_float32=last.in_float32))
            self.is_paused = False
        value.taps.append(tap)


def _host_copy(x: torch.Tensor) -> np.ndarray:
    return np.array(arrays.to_numpy(x), ndmin=1, order="C")


def record(
    call: Callable[..., Any],
    inputs: Any,
    model: object,
    names: Mapping[str, str],
    known: Collection[str],
    numbered: Callable[[str], str] | None = None,
    ops: bool = True,
) -> tuple[list[Value], Any]:
    """Return a call's values, and its result. Those at a module that has one of the `known` taps get its name.

    With `numbered`, which gives the name of a function's own tap, `call` also takes a `tap` function.
    """
    recorder = Recorder(model)

    def tap(name: str, x: Any) -> Any:
        assert numbered
        recorder.name(numbered(name), torch.as_tensor(x))
        return x

    def name_inner(tap: str, origin: Origin, x: torch.Tensor) -> None:
        if not origin.is_output:  # the check pairs those
            recorder.name(tap, x)

    tapping = functools.partial(call, tap=tap) if numbered else call
    with recorder if ops else contextlib.nullcontext():
        return recorder.values, Boundaries(name_inner, known).run(tapping, taps.submodules(model, names), *inputs)


@contextlib.contextmanager
def recording_compiled() -> Iterator[list[Value]]:
    """Inside, code is compiled again by its own back end, with each node's value as one more output of its graph."""
    from torch._dynamo import eval_frame

    values: list[Value] = []

    compilers: dict[int, Any] = {}  # by the id of the back end that each wraps

    def showing(backend: Any) -> Any:
        def compile_graph(graph: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
            nodes = [node for node in graph.graph.nodes if node.op.startswith("call") and _is_float_node(node)]
            (output,) = graph.graph.find_nodes(op="output")
            count = len(output.args[0])
            output.args = ((*output.args[0], *(_copied(graph.graph, node) for node in nodes)),)
            graph.recompile()
            lines = list(map(_line_of, nodes))
            compiled = backend(graph, examples)

            def run(*args: Any) -> Any:
                results = compiled(*args)
                values.extend(Value(_host_copy(x), line) for x, line in zip(results[count:], lines, strict=False))
                return results[:count]

            return run

        return eval_frame._create_wrapped_callback(eval_frame.get_compiler_fn(compile_graph))

    def instead(compiler: Any) -> Any:
        if not compiler:
            return compiler
        backend = eval_frame.innermost_backend(compiler)
        return compilers.setdefault(id(backend), showing(backend))

    with mock.patch.object(eval_frame, "_callback_from_stance", instead):
        yield values


def _is_float_node(node: fx.Node) -> bool:
    example = node.meta.get("example_value")
    return torch.is_tensor(example) and example.is_floating_point()


def _copied(graph: fx.Graph, node: fx.Node) -> fx.Node:
    """A later node may write to its tensor."""
    with graph.inserting_after(node):
        return graph.call_method("clone", (node,))


def _line_of(node: fx.Node) -> str:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [(Path(file).name, line) for file, line in frames if "/torch/" not in file]
    return ":".join(own[-1]) if own else node.name


class _EachOp(_Ops):
    """The boundaries of code that has no modules. An op belongs to the owner of its weight, or else to its line."""

    def __init__(self, model: object, visit: taps.Visit) -> None:
        super().__init__(model)
        self.visit = visit
        self.calls: collections.Counter[str] = collections.Counter()

    def made(self, op: Any, operands: list[torch.Tensor], y: torch.Tensor) -> torch.Tensor:
        weight = next((self.weights[watch.address(x)] for x in operands if watch.address(x) in self.weights), "")
        name = op.__name__.partition(".")[0]
        place = weight.removesuffix(".weight").removesuffix(".bias") or running_line() or name
        self.calls[place] += 1
        tap = place if self.calls[place] == 1 else f"{place} #{self.calls[place]}"
        new = self.visit(tap, Origin(place, place), y)
        if new is None:
            return y
        return y.copy_(new) if any(y is x for x in operands) else new


def _visit_tensors(call: Call, inputs: Any, model: object, visit: taps.Visit, known: Collection[str] | None) -> None:
    modules = taps.submodules(model, {})
    is_graph = any(isinstance(thing, fx.GraphModule) for _, thing in reach.walk(model))  # which calls no submodule
    if modules and not is_graph:
        Boundaries(visit, known).run(call, modules, *inputs)
        return

    def each_op(args: Any, kwargs: Any) -> Any:
        with _EachOp(model, visit):
            return call(args, kwargs)

    Boundaries(visit, known).run(each_op, {}, *inputs)


def walk(call: Call, inputs: Any, model: object, visit: Visit, known: Collection[str] | None) -> None:
    """Give `visit` each boundary as an array, and go on from any that it returns."""
    copies = WeakIdKeyDictionary()  # of each tensor, with its version: a module may only pass one on

    def on_host(tap: str, origin: Origin, x: torch.Tensor) -> torch.Tensor | None:
        version, own = copies.get(x, (None, None))
        if version != version_of(x) or x.is_inference():
            own = _host_copy(x)
            copies[x] = (version_of(x), own)
        other = visit(tap, origin, own)
        if other is None or other is own or x.is_nested:
            return None
        new = torch.empty_like(x).copy_(torch.tensor(other).reshape(x.shape))
        copies[new] = (version_of(new), other)
        return new

    _visit_tensors(call, inputs, model, on_host, known)


def graph_of(call: Call, inputs: Any, model: object, known: Collection[str]) -> Graph:
    with taps.Sources() as sources:
        _visit_tensors(call, inputs, model, sources.visit, known)
    return sources.graph
