"""A plain function, in JAX, ttnn or any other framework, as the reference or a port; and a dump of taps."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from workbench.backends import crashes, dumps, emulation, recording
from workbench.backends.adapter import (
    ROOT,
    Adapter,
    Arrays,
    Graph,
    Origin,
    Reference,
    Visit,
    named_outputs,
    output_name,
)
from workbench.backends.inputs import Parameters, signature_of
from workbench.backends.recording import Value
from workbench.backends.state import Tick
from workbench.backends.stateful import Stateful
from workbench.core import arrays, formats, objects
from workbench.core.errors import RunWarning, require
from workbench.core.session import Session
from workbench.core.trace import Trace
from workbench.core.work import Work

Tap = Callable[[str, Any], Any]


class Conversions(NamedTuple):
    """A port's own layouts: from the reference's inputs to the port's, and from the port's outputs back."""

    to_device: Callable[..., Any] | None = None
    from_device: Callable[[Any], Any] | None = None


class FunctionAdapter(Stateful):
    """`fn` takes the model's inputs. If it has a parameter `tap`, it names its taps by `x = tap(name, x)`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        tick: Tick,
        session: Session,
        names: Mapping[str, str] | None = None,
        conversions: Conversions | None = None,
    ) -> None:
        super().__init__(f"the {session.framework} function", "float32", fn)
        self.to_device, self.from_device = conversions or Conversions()
        self.session = session
        self.tick = tick
        self.args, self.kwargs = tick.inputs
        self.names = names or {}
        self.has_values = session.device.mode != "mock"
        self.tap_parameter = signature_of(fn).parameters.get("tap")
        given, on_host = self.traced_inputs()
        counted, inputs = objects.for_trace(self, given, on_host)
        with self.running(watch_ops=False, watch_escapes=True):
            self.work = session.count(counted, *inputs)
        self.formats = [name for name in self.work.flops_by_dtype or [self.work.dtype or ""] if name in formats.STORAGE]
        self.dtype = min(self.formats, key=lambda name: formats.STORAGE[name][0], default="float32")

    def judge_as(self, dtype: str, reference: Reference) -> None:
        """A row's format is one that the function multiplies in, whatever it is judged as."""
        if dtype in self.formats:
            self.dtype = dtype
            return
        self.declared = (emulation.uniform(reference.weights(), dtype), emulation.activations_of(dtype))
        text = f"the function multiplies in {self.dtype}, so its row says so; its error is judged as that of {dtype}"
        self.notes.append(RunWarning("cast", text))

    def __call__(self, args: Any, kwargs: Any, tap: Tap | None = None) -> Any:
        if self.tap_parameter and (tap or self.tap_parameter.default is inspect.Parameter.empty):
            return self.fn(*args, **kwargs, tap=tap or (lambda name, x: x))
        return self.fn(*args, **kwargs)

    def traced_inputs(self) -> tuple[Any, frozenset[str]]:
        """Return the inputs in the port's own layout. The session uploads any that are not yet on the device."""
        inputs = (self.args, self.kwargs)
        if self.to_device:
            inputs = Parameters(self.fn).arguments(self.to_device(*self.args, **self.kwargs))
        if self.session.framework != "torch":
            return objects.map_named(lambda _, x: _on_host(x), tuple(inputs)), frozenset()
        return tuple(inputs), require("workbench.backends.torch.copies", "torch").kept_on_host(tuple(inputs))

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given, on_host = self.traced_inputs()
        return objects.map_named(lambda path, x: arrays.copied(x) if path in on_host else self.session.upload(x), given)

    def read(self, result: Any) -> Arrays:
        return named_outputs(self.from_device(result) if self.from_device else result)

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        return self.session.float32_matmuls(self.dtype)

    def failure(self, error: Exception) -> str:
        return f"{self.name} fails{crashes.where(error, self.fn)}: {type(error).__name__}: {self.session.reason(error)}"

    def at(self, tick: Tick) -> Self:
        other = self._with_inputs(tick, *tick.inputs)
        other.work = self.work
        return other

    @property
    def replays_eagerly(self) -> bool:
        return self.session.framework == "torch" and self.session.device.kind == "cpu"

    def count(self, tiled: bool = False) -> Work:
        return self.work.in_tf32() if self.dtype == "tf32" else self.work

    def outputs(self, trace: Trace | None = None) -> Arrays | None:
        return super().outputs(trace) if self.has_values else None

    def fitted(self, x: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        return dumps.fit_output(x, wanted)

    def numbering(self, names: Mapping[str, str]) -> Callable[[str], str]:
        """Return a function that gives a tap of the port's the reference's name, with the number of its call."""
        calls: collections.Counter[str] = collections.Counter()

        def numbered(name: str) -> str:
            calls[name] += 1
            own = str(name) if calls[name] == 1 else f"{name} #{calls[name]}"
            return dumps.reference_name(own, names)

        return numbered

    def record(self, known: Collection[str]) -> tuple[list[Value], Arrays]:
        dumps.require_known(self.names if self.tap_parameter else {}, known)
        numbered = self.numbering(self.names)
        values: list[Value] = []

        def tap(name: str, x: Any) -> Any:
            values.append(Value(np.array(arrays.to_numpy(x), ndmin=1), recording.running_line(), [numbered(name)]))
            return x

        with self.running():
            if self.session.framework == "jax":
                values, result = _recorder("jax").record(self, self.inputs(), numbered)
            elif self.session.framework == "torch":
                values, result = _recorder("torch").record(self, self.inputs(), self.fn, self.names, known, numbered)
            else:
                result = self(*self.inputs(), tap)
            return values, self.read(result)

    def walk(self, visit: Visit, known: Collection[str] | None = None) -> None:
        self._walk(visit, known, {})

    def _walk(self, visit: Visit, known: Collection[str] | None, graph: dict[str, list[str]]) -> None:
        numbered = self.numbering(self.names)

        def tap(name: str, x: Any) -> Any:
            own = numbered(name)
            other = visit(own, Origin(str(name), str(name)), np.array(arrays.to_numpy(x), ndmin=1))
            return x if other is None else self.session.write(self.session.upload(x), other.reshape(tuple(x.shape)))

        with self.running():
            if self._has_torchs_taps:
                _recorder("torch").walk(self._as_returned, self.inputs(), self.fn, visit, known)
                return
            if self.session.framework == "jax":
                result = _recorder("jax").walk(self, self.inputs(), visit, graph, bool(self.tap_parameter))
            else:
                result = self(*self.inputs(), tap)
            outputs = self.read(result)
        for i, (path, x) in enumerate(outputs.items()):
            visit(f"{ROOT}[{path}]" if i else ROOT, Origin(ROOT, ROOT, path=path), np.atleast_1d(x))

    @property
    def _has_torchs_taps(self) -> bool:
        """Tell whether its taps are its modules or its ops. Its own, if it has any, come first."""
        return self.session.framework == "torch" and not self.tap_parameter and bool(self.work.costs)

    def _as_returned(self, args: Any, kwargs: Any) -> Any:
        result = self(args, kwargs)
        return self.from_device(result) if self.from_device else result

    @functools.cached_property
    def traced(self) -> Graph:
        if self._has_torchs_taps:
            with self.running():
                return _recorder("torch").graph_of(self._as_returned, self.inputs(), self.fn, self.tapped[0])
        names = list(self.tapped[0])
        graph = {name: names[max(i - 1, 0) : i] for i, name in enumerate(names)}
        if self.session.framework == "jax":
            self._walk(lambda *_: None, None, graph)
        return self._with_decisions(graph)


def _recorder(framework: str) -> Any:
    return require(f"workbench.backends.{framework}.record", framework)


class DumpAdapter(Adapter):
    """Taps that were saved elsewhere, from a run on the reference's inputs."""

    may_omit_outputs = True

    def __init__(self, dump: Arrays, like: Reference, dtype: str | None) -> None:
        wanted, self.origins = like.tapped
        outputs = [tap for tap, origin in self.origins.items() if origin.is_output and "output" not in wanted]
        self.found = dumps.rename(dump, {}, {tap.replace(ROOT, "output"): tap for tap in outputs})
        self.found = {tap: x if x.dtype.kind == "c" else dumps.numbers(tap, x) for tap, x in self.found.items()}
        super().__init__("the dump", dtype or dumps.narrowest_format(self.found))
        self.assumed_dtype = dtype is None
        if dtype is None:
            text = f"the dump is judged as {self.dtype}, which holds its values; give dtype if its weights are smaller"
            self.notes.append(RunWarning("assumed_dtype", text))

    def fitted(self, x: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        return dumps.fit_output(x, wanted)

    def outputs(self, trace: Trace | None = None) -> Arrays:
        roots = {tap: origin for tap, origin in self.origins.items() if origin.is_output}
        return {output_name(origin.path): self.found[tap] for tap, origin in roots.items() if tap in self.found}

    def record(self, known: Collection[str]) -> tuple[list[Value], Arrays]:
        return dumps.values_of(self.found), self.outputs()


def with_dumps_inputs(reference: Reference, dump: Arrays, names: Mapping[str, str]) -> tuple[Reference, Arrays]:
    """Return the reference on the inputs that a dump holds, and the dump without them."""
    dump = dumps.rename(dump, names, {})
    aliases = _names_of_inputs(reference)
    used = set()

    def replace(_: str, x: Any) -> Any:
        found = [name for name in aliases.get(id(x), ()) if name in dump]
        if not found:
            return x
        used.update(found)
        own = arrays.to_numpy(x)
        values = dumps.fit_output(dumps.numbers(found[0], dump[found[0]]), own).astype(own.dtype)
        return x.new_tensor(values) if hasattr(x, "new_tensor") else values

    args, kwargs = objects.map_named(replace, (reference.args, reference.kwargs))
    if not used:
        return reference, dump
    return reference.on(args, kwargs), {name: x for name, x in dump.items() if name not in used}


def _names_of_inputs(reference: Reference) -> dict[int, list[str]]:
    """Return, by a tensor's id, its tap's name and its parameter's. The only input also goes by `input`."""
    origins = reference.tapped[1]
    inner = {tap for tap, origin in origins.items() if origin.module != ROOT}
    given = objects.named((reference.args, reference.kwargs))
    names = collections.defaultdict(list)
    for name, x in reference.named_inputs().items():
        if name not in inner and not name.isdigit():
            names[id(x)].append(name)
    for tap, origin in origins.items():
        if origin.module == ROOT and origin.is_input:
            x = given.get(f"[0]{origin.path}", given.get(f"[1]{origin.path}"))
            names[id(x)].append(tap)
    if len(given) == 1 and "input" not in inner:
        names[id(*given.values())].append("input")
    return names


def _on_host(x: Any) -> Any:
    """The reference's torch tensors as numpy arrays, which every session can upload."""
    return arrays.to_numpy(x) if type(x).__module__.startswith("torch") else x
