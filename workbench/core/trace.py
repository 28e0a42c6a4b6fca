"""Captured work that can be replayed. The base class is the plain call; a back end subclasses it to record a graph."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np

from workbench.core import arrays, masks, tolerances
from workbench.core.check import Check, check_close
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.host.hardware import Device


class Owner(Protocol):
    """What a trace, and its timer, need of the session that captured it."""

    framework: ClassVar[str]
    device: Device
    closed: bool
    advice: str

    def upload(self, x: Any) -> Any: ...

    def write(self, buffer: Any, x: Any) -> Any: ...

    def synchronize(self, outputs: Any = None) -> None: ...

    def throttle_counters(self) -> dict[str, int]: ...

    def observers(self) -> list[str]: ...


class _Keywords:
    """A function whose last inputs go by name. A trace holds only positional ones."""

    def __init__(self, fn: Callable[..., Any], names: Sequence[str]) -> None:
        self.__wrapped__ = fn
        self.names = list(names)

    def __call__(self, *inputs: Any) -> Any:
        first = len(inputs) - len(self.names)
        return self.__wrapped__(*inputs[:first], **dict(zip(self.names, inputs[first:], strict=True)))


def by_position(fn: Any, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, tuple[Any, ...]]:
    """Return a function and its inputs, with those that go by name put last. A graph takes them as one dict."""
    if not named:
        return fn, tuple(inputs)
    if callable(fn) and not hasattr(fn, "input_names"):
        fn = _Keywords(fn, list(named))
    return fn, in_order(fn, inputs, named)


def in_order(fn: Any, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
    """Put inputs in the order that `by_position` gave those of `fn`."""
    if not isinstance(fn, _Keywords):
        return (*inputs, dict(named))
    if named.keys() != set(fn.names):
        raise WorkbenchError(f"this trace takes {', '.join(fn.names)} by name, and was given {', '.join(named)}")
    return (*inputs, *(named[name] for name in fn.names))


class Trace:
    """`outputs` are the latest replay's, on the device: a later stage may read them. `replay` returns its own copy."""

    has_device_clock = False  # then `device_samples_ms` gives samples, and they get half of a timing's budget

    def __init__(self, session: Owner, fn: Callable[..., Any], inputs: Sequence[Any], calls: int = 1) -> None:
        if calls < 1:
            raise WorkbenchError(f"calls={calls}: a trace holds at least one call")
        self.session = session
        self.fn = fn
        self.calls = calls
        self.released = False
        self.inputs: tuple[Any, ...] = arrays.map_tensors(session.upload, tuple(inputs))
        self.signature = {path: _signature(leaf) for path, leaf in arrays.leaves(tuple(inputs)).items()}
        self.outputs: Any = None
        self.first_call_ms: float | None = None
        self.compile_ms: float | None = None
        self.capture_ms: float | None = None
        self.check: Check | None = None  # a replay on a second input against eager
        self.warnings: list[str] = []
        self.ballast: Any = None  # what `evict` reads
        self.writes_inputs = False
        self.reset_state: Callable[[], None] | None = None
        self._held = _containers(self.inputs)  # the input buffers, in containers that the function never sees
        self._loaded: list[np.ndarray] = []  # their values before any call, where the function writes to them

    def build(self, inputs: Sequence[Any], second: Sequence[Any] | None, verify: bool) -> None:
        with self._watching_inputs():
            start = time.perf_counter()
            self.outputs = self.eager(self.inputs)
            self.wait()
            self.first_call_ms = (time.perf_counter() - start) * 1e3
        if not verify or self.session.device.mode == "mock":  # the mock computes only zeros
            if not verify:
                self.warnings.append(RunWarning("unverified", "the replay was not compared with eager (verify=False)"))
            self.restore()
            self.record()
            return

        # Capture on the other input and replay on the caller's: staleness shows, and `outputs` end as the caller's.
        expected = _host_copies(self.outputs)
        self.outputs = None
        self.load(_vary(inputs) if second is None else second)
        with self._watching_inputs():
            stale = _host_copies(self.eager(self.inputs))
        self.restore()
        self.record()
        self.check = self._compare(_host_copies(self.replay(*inputs)), expected, stale)

    @contextlib.contextmanager
    def _watching_inputs(self) -> Iterator[None]:
        """Around a call: note whether it changes its inputs, be it their values or what their containers hold."""
        if self.writes_inputs or self.session.device.mode == "mock":
            yield
            return
        before = _host_copies(self._held)
        yield
        same_values = all(map(_same, before, map(arrays.to_numpy, arrays.tensors(self._held))))
        if same_values and _identities(self.inputs) == _identities(self._held):
            return
        self.writes_inputs = True
        self._loaded = before
        if self.calls > 1:
            text = (
                f"the function writes to its input, so all but the first of its {self.calls} calls "
                "run on what the one before left; capture it with calls=1"
            )
            self.warnings.append(RunWarning("written_input", text))

    def restore(self) -> None:
        """Undo what a call did to its state and its inputs, outside any timed span, so that each does equal work."""
        if self.reset_state:
            self.reset_state()
        if self.writes_inputs:
            self._write(self._loaded)
        if self.needs_restoring:
            self.session.synchronize(self.inputs)

    @property
    def needs_restoring(self) -> bool:
        return self.writes_inputs or self.reset_state is not None

    def _write(self, tensors: Sequence[Any]) -> None:
        source = iter(tensors)
        self._held = arrays.map_tensors(lambda buffer: self.session.write(buffer, next(source)), self._held)
        self.inputs = _containers(self._held)

    def _compare(self, replayed: list[np.ndarray], expected: list[np.ndarray], stale: list[np.ndarray]) -> Check:
        if all(map(_same, stale, expected)):
            text = "no output changed with the input, so a stale replay would go unnoticed"
            self.warnings.append(RunWarning("constant_output", text))
        outputs = list(zip(replayed, expected, stale, strict=True))
        # A float output that follows the input shows that the replay is live, so that a few integers may be near ties.
        is_live = any(x.dtype.kind == "f" and not _same(x, old) and check_close(x, y) for x, y, old in outputs)
        for index, (actual, wanted, old) in enumerate(outputs):
            if _same(actual, wanted):
                continue
            if _is_near_tie(actual, wanted, is_live) and (is_live or not _same(actual, old)):
                text = f"a few integers of output {index} differ between the replay and eager, as near ties do"
                self.warnings.append(RunWarning("near_tie", text))
            elif _same(actual, old):
                return Check(False, f"output {index} is still that of the input it was captured on")
            elif not (check := check_close(actual, wanted)):
                return Check(False, f"output {index}: {check.reason}")
        return Check(True, is_self_check=True)

    def checked_elsewhere(self) -> None:
        """Take back the warning of `verify=False`, for a caller that checks a replay on other inputs itself."""
        self.warnings = [text for text in self.warnings if RunWarning.kind_of(text) != "unverified"]

    @property
    def ballast_bytes(self) -> int:
        return max(3 * (self.session.device.facts.get("cache_bytes") or 0), 1 << 27)

    def load(self, inputs: Sequence[Any]) -> None:
        """Write new inputs into the trace's own buffers."""
        new = arrays.leaves(tuple(inputs))
        for path in self.signature | new:
            held, given = self.signature.get(path, "nothing"), _signature(new[path]) if path in new else "nothing"
            if held != given:
                raise WorkbenchError(
                    f"shapes and constants are fixed: {held} was captured as inputs{path}, not {given}"
                )
        if self.reset_state:
            self.reset_state()
        self._write([new[path] for path, leaf in arrays.leaves(self._held).items() if arrays.is_tensor(leaf)])
        if self.writes_inputs:
            self._loaded = _host_copies(self._held)

    def replay(self, *inputs: Any, **named_inputs: Any) -> Any:
        """Run once, on new inputs if any are given, and wait for the result."""
        self.prepare()
        if named_inputs:
            inputs = in_order(self.fn, inputs, named_inputs)
        if inputs:
            self.load(inputs)
        else:
            self.restore()
        self.launch()
        self.wait()
        return arrays.map_tensors(self.keep, self.outputs)

    # What a back end replaces.

    def eager(self, inputs: Sequence[Any]) -> Any:
        return self.fn(*inputs)

    def record(self) -> None:
        """Compile or capture, and set `compile_ms` or `capture_ms`."""

    def prepare(self) -> None:
        """Make sure, outside any timed span, that `launch` is safe."""
        if self.session.closed:
            raise WorkbenchError(f"this trace was released when its session closed: {self.session.advice}")
        if self.released:
            raise WorkbenchError("this trace was released: capture it again")

    def launch(self) -> None:
        for _ in range(self.calls):
            self.outputs = self.eager(self.inputs)

    def wait(self) -> None:
        self.session.synchronize(self.outputs)

    def keep(self, output: Any) -> Any:
        """A copy that the next replay will not overwrite."""
        return self.session.upload(output)

    def evict(self) -> None:
        """Push the trace's data out of the caches by reading other data, which leaves nothing to write back."""
        if self.session.device.kind != "cpu":
            raise WorkbenchError(f"cold=True needs a CPU, or torch on CUDA, and this is {self.session}")
        if self.ballast is None:
            self.ballast = np.ones(self.ballast_bytes // 8, np.int64)
        self.ballast.sum()

    def device_samples_ms(self, reps: int, cold: bool = False) -> list[float]:
        """Times of one call on the device's own clock; none where it has no clock apart from the host's."""
        return []

    def release(self) -> None:
        if self.reset_state:
            self.reset_state()
        self.reset_state = None
        self.released = True
        self.inputs = ()
        self._held = ()
        self._loaded = []
        self.outputs = None
        self.fn = lambda *_: None

    def __repr__(self) -> str:
        state = "not compared with eager"
        if self.released:
            state = "released"
        elif self.check is not None:
            state = "its replay matches eager" if self.check.passed else f"its replay is wrong ({self.check.reason})"
        return f"a trace on {self.session}: {state}"


def _host_copies(tree: Any) -> list[np.ndarray]:
    return [np.array(arrays.to_numpy(x)) for x in arrays.tensors(tree)]


def _containers(tree: Any) -> Any:
    """The same tensors, in new containers."""
    return arrays.map_tensors(lambda x: x, tree)


def _identities(tree: Any) -> dict[str, int]:
    return {path: id(leaf) for path, leaf in arrays.leaves(tree).items()}


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a, b, equal_nan=a.dtype.kind in "fc")


def _is_near_tie(actual: np.ndarray, wanted: np.ndarray, is_live: bool) -> bool:
    """Tell whether integers differ in no more places than rounding may decide. A swap in a ranking changes two."""
    if wanted.dtype.kind not in "biu" or actual.shape != wanted.shape:
        return False
    return np.count_nonzero(actual != wanted) <= max(tolerances.DEFAULT * wanted.size, 2 if is_live else 0)


def _is_float(x: Any) -> bool:
    return "float" in str(x.dtype).lower()


def _signature(leaf: Any) -> str:
    """What cannot change between replays: a tensor's shape and kind, and anything else whole."""
    if arrays.is_tensor(leaf):
        return f"a tensor of {'floats' if _is_float(leaf) else 'non-floats'} of shape {tuple(leaf.shape)}"
    return f"the constant {leaf!r}" if isinstance(leaf, int | float | str | None) else f"the object at {id(leaf):#x}"


def _vary(inputs: Sequence[Any]) -> Sequence[Any]:
    """Other inputs that stay valid: floats shrink at random; lacking floats, values change place."""
    rng, has_floats = np.random.default_rng(0), any(map(_is_float, arrays.tensors(tuple(inputs))))

    def vary(tensor: Any) -> Any:
        if not _is_float(tensor):
            return tensor if has_floats or not tuple(tensor.shape) else np.roll(arrays.to_numpy(tensor), 1)
        x = arrays.to_numpy(tensor)
        factor = 0.5 + 0.5 * rng.random(x.shape, np.float32)
        varied = np.where(np.abs(x) >= masks.ENDLESS, x, x * factor)
        return np.asarray(varied if x.any() else factor, x.dtype)

    return arrays.map_tensors(vary, tuple(inputs))
