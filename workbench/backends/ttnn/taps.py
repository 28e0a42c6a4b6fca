"""Record a ttnn port: the result of each op, and what each of its objects is given and returns, under its path."""

import collections
import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np

from workbench.backends import dumps, reach
from workbench.backends.adapter import INPUT
from workbench.backends.recording import Value, running_place
from workbench.backends.ttnn.library import ttnn
from workbench.core import arrays, fidelity
from workbench.core.work import OpCost

Tap = Callable[[str, Any], object]

# Their default exponential is approximate. On the simulator they have an error of 1% to 2.5%, as a matmul at LoFi has.
APPROXIMATES = re.compile("softmax|scaled_dot_product_attention")


class Recorder:
    """Reads each result back as it is made, before the port can free it."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self._calls: dict[str, list[list[Value]]] = collections.defaultdict(list)  # by op: each call's results
        self._latest: dict[int, tuple[Any, Value]] = {}  # by a tensor's id, which the tensor keeps in use
        self._is_inside = False  # an op, or the reading of a result

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        operation = ttnn.decorators.FastOperation
        plain_call = operation.__call__

        def recorded(op: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_inside:
                return plain_call(op, *args, **kwargs)
            with mock.patch.object(self, "_is_inside", True):
                result = plain_call(op, *args, **kwargs)
            made = result[:1] if "conv" in op.python_fully_qualified_name and isinstance(result, tuple) else result
            on_device = [x for x in arrays.tensors(made) if isinstance(x, ttnn.Tensor) and x.device() is not None]
            self._calls[op.python_fully_qualified_name].append(list(map(self._add, on_device)))
            return result

        with mock.patch.object(operation, "__call__", recorded):
            yield

    def _add(self, x: Any) -> Value:
        with mock.patch.object(self, "_is_inside", True):
            value = Value(np.array(arrays.to_numpy(x), ndmin=1, order="C"), running_place())
        self.values.append(value)
        self._latest[id(x)] = (x, value)
        return value

    def name(self, tap: str, x: Any) -> None:
        value = self._latest[id(x)][1] if id(x) in self._latest else self._add(x)
        value.taps.append(tap)

    def add_fidelities(self, costs: Sequence[OpCost]) -> None:
        """Give each value the math fidelity of its own op. Where calls and matmuls do not line up, the lowest."""
        for name, calls in self._calls.items():
            used = [cost.fidelity for cost in costs if cost.flops and cost.details.get("call") == name]
            if len(used) != len(calls):
                used = [fidelity.lowest(used)] * len(calls)
            if APPROXIMATES.search(name):
                used = ["LoFi"] * len(calls)
            for own, values in zip(used, calls, strict=True):
                for value in values:
                    value.fidelity = own or "HiFi4"


def method_of(thing: object) -> str | None:
    """Name the method that runs an object. Callers may call `forward` directly, so that comes first."""
    if inspect.isroutine(thing) or str(type(thing).__module__).partition(".")[0] in ("ttnn", "functools"):
        return None
    return next(
        (name for name in ("forward", "__call__") if inspect.isfunction(getattr(type(thing), name, None))), None
    )


def module_names(port: object, modules: Collection[str], names: Mapping[str, str]) -> dict[str, str]:
    """Map the path of each callable object that `port` holds to its name in the reference's terms.

    A function or a wrapper may hold the model, so names start at the object under which most are `modules`.
    """
    paths = [path for path, thing in reach.walk(port) if method_of(thing)]

    def under(root: str) -> dict[str, str]:
        prefix = f"{root}." if root else ""
        inner = (path for path in paths if path.startswith(prefix) and path != root)
        return {path: dumps.renamed(path.removeprefix(prefix), names) for path in inner}

    return max(map(under, ["", *paths]), key=lambda found: sum(name in modules for name in found.values()))


@contextlib.contextmanager
def tapping(port: object, names: Mapping[str, str], tap: Tap) -> Iterator[None]:
    """Pass the first tensor that enters and leaves each of the named objects to `tap`, before the port can free it."""
    objects = {
        id(thing): (names[path], thing) for path, thing in reach.walk(port) if path in names and method_of(thing)
    }
    methods = {type(thing): str(method_of(thing)) for _, thing in objects.values()}

    def first(name: str, tree: Any) -> None:
        for x in arrays.tensors(tree)[:1]:
            tap(name, x)

    def watched(kind: type, plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def method(self: object, *args: Any, **kwargs: Any) -> Any:
            if type(self) is not kind or id(self) not in objects:  # a subclass's call of super(), or another model
                return plain(self, *args, **kwargs)
            name = objects[id(self)][0]
            first(name + INPUT, (args, kwargs))
            result = plain(self, *args, **kwargs)
            first(name, result)
            return result

        return method

    wrappers = {kind: watched(kind, getattr(kind, name)) for kind, name in methods.items()}
    with contextlib.ExitStack() as stack:
        for kind, wrapper in wrappers.items():
            stack.enter_context(mock.patch.object(kind, methods[kind], wrapper))
        yield
