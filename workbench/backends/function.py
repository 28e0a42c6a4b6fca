"""A plain function, in JAX, ttnn or any other framework, as the reference or a port; and a dump of taps."""

import collections
import contextlib
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from workbench.backends import crashes, dumps, emulation
from workbench.backends.adapter import (
    ROOT,
    Adapter,
    Arrays,
    Origin,
    Reference,
    named_outputs,
    output_name,
    root_taps,
)
from workbench.backends.inputs import Parameters, signature_of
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
        return self.session.float32_products(self.dtype)

    def failure(self, error: Exception) -> str:
        return f"{self.name} fails{crashes.where(error, self.fn)}: {type(error).__name__}: {self.session.reason(error)}"

    def _run(self, tap: Tap | None = None) -> Arrays:
        with self.running(), contextlib.ExitStack() as stack:
            if tap and "jax" in sys.modules:  # under jit or scan, a tap would be given a tracer
                stack.enter_context(sys.modules["jax"].disable_jit())
            return self.read(self(*self.inputs(), tap))

    def at(self, tick: Tick) -> Self:
        other = self._with_inputs(tick, *tick.inputs)
        other.work = self.work
        return other

    def count(self, tiled: bool = False) -> Work:
        return self.work.in_tf32() if self.dtype == "tf32" else self.work

    def outputs(self, trace: Trace | None = None) -> Arrays | None:
        return super().outputs(trace) if self.has_values else None

    def _record(self, injected: Arrays, hooks: Callable[[Tap], Any] = contextlib.nullcontext) -> tuple[Arrays, Arrays]:
        """Return the taps and the outputs of a run. `hooks(tap)` is a context in which other code calls `tap`."""
        taps: Arrays = {}
        calls: collections.Counter[str] = collections.Counter()

        def tap(name: str, x: Any) -> Any:
            calls[name] += 1
            name = str(name) if calls[name] == 1 else f"{name} #{calls[name]}"
            taps[name] = np.array(arrays.to_numpy(x), ndmin=1)
            if name in injected and injected[name].size == taps[name].size:
                return self.session.write(self.session.upload(x), injected[name].reshape(tuple(x.shape)))
            return x

        with hooks(tap):
            return taps, self._run(tap)

    def fitted(self, x: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        return dumps.fit_output(x, wanted)

    def discover(self) -> tuple[Arrays, dict[str, Origin]]:
        taps, outputs = self._record({})
        origins = {tap: Origin(tap, tap) for tap in taps}
        for i, (path, x) in enumerate(outputs.items()):
            tap = f"{ROOT}[{path}]" if i else ROOT
            taps[tap] = np.atleast_1d(x)
            origins[tap] = Origin(ROOT, ROOT, path=path)
        return taps, origins

    def taps(self, like: Reference, injected: Arrays | None = None) -> Arrays:
        return self._conformed(*self._record(injected or {}), like, self.names)

    def _conformed(self, taps: Arrays, outputs: Arrays, like: Reference, names: Mapping[str, str]) -> Arrays:
        found = conform(taps, like, names, self.name) if taps else {}
        return conform(root_taps(outputs, like), like, {}, None) | found


class DumpAdapter(Adapter):
    """Taps that were saved elsewhere, from a run on the reference's inputs."""

    may_omit_outputs = True
    guesses_taps = True

    def __init__(self, dump: Arrays, source: str, like: Reference, dtype: str | None) -> None:
        self.found = conform(dump, like, {}, source)
        self.origins = like.tapped[1]
        super().__init__("the dump", dtype or dumps.narrowest_format(self.found))
        self.assumed_dtype = dtype is None
        if dtype is None:
            text = f"the dump is judged as {self.dtype}, which holds its values; give dtype if its weights are smaller"
            self.notes.append(RunWarning("assumed_dtype", text))

    def outputs(self, trace: Trace | None = None) -> Arrays | None:
        found = {}
        for tap, origin in self.origins.items():
            if tap in self.found and origin.module == ROOT and not origin.is_input:
                found[output_name(origin.path)] = self.found[tap]
        return found or None

    def taps(self, like: Reference) -> Arrays:
        return self.found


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


def conform(taps: Mapping[str, Any], like: Reference, names: Mapping[str, str], source: str | None) -> Arrays:
    """Under the reference's names, and in its layouts. With a `source` to name, at least one tap must be known."""
    wanted, origins = like.tapped
    dumps.require_known(names, wanted)
    found = dumps.rename(taps, names, {"output": ROOT} if "output" not in wanted else {})
    if source:
        dumps.require_a_tap(found, wanted, source)
    for tap in found.keys() & wanted.keys():
        x = found[tap] if found[tap].dtype.kind == "c" else dumps.numbers(tap, found[tap])
        is_output = origins[tap].module == ROOT and not origins[tap].is_input
        found[tap] = dumps.fit_output(x, wanted[tap]) if is_output else dumps.fit(x, wanted[tap])
    return found


def _on_host(x: Any) -> Any:
    """The reference's torch tensors as numpy arrays, which every session can upload."""
    return arrays.to_numpy(x) if type(x).__module__.startswith("torch") else x
