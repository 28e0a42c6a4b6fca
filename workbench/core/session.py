"""A locked, open device. Each back end in `backends/` subclasses `Session`."""

import atexit
import contextlib
import contextvars
import inspect
import itertools
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import psutil

from workbench.core import arrays, measured, roofline
from workbench.core.errors import WorkbenchError, nearest, one_line, require
from workbench.core.host import hardware, lock, nvml
from workbench.core.registry import BACKENDS, COUNTERS
from workbench.core.trace import Trace, by_position, in_order
from workbench.core.work import Work

TT_OPTIONS = ("target", "trace_region_mb", "l1_small_size", "command_queues")
BUSY_PERCENT = 30  # of a CPU

open_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()
_order = itertools.count()


_only_counting = contextvars.ContextVar("only_counting", default=False)


@contextlib.contextmanager
def only_counting() -> Iterator[None]:
    """Open sessions without their lock, for work that times nothing. A Tenstorrent card has one user at a time."""
    token = _only_counting.set(True)
    try:
        yield
    finally:
        _only_counting.reset(token)


def _needs_lock(device: hardware.Device) -> bool:
    return device.mode == "real" and (device.kind == "tt" or not _only_counting.get())


class Session:
    framework: ClassVar[str] = "numpy"
    latest_device: ClassVar[hardware.Device | None] = None  # what a worker tells its parent
    trace_class: type[Trace] = Trace

    def __init__(self, device: hardware.Device, **options: Any) -> None:
        self.device = device
        self.closed = False
        self.order = next(_order)
        self.advice = "open another, and capture again"  # what to do once it is closed
        self.traces: weakref.WeakSet[Trace] = weakref.WeakSet()
        self._lock = lock.acquire(device.lock_key) if _needs_lock(device) else None
        try:
            self.open(**options)
        except BaseException:
            self._lock = None
            raise
        open_sessions.add(self)

    def capture(
        self,
        fn: Callable[..., Any],
        *inputs: Any,
        second: Sequence[Any] | Mapping[str, Any] | None = None,
        calls: int = 1,
        verify: bool = True,
        reset_state: Callable[[], None] | None = None,
        **named_inputs: Any,
    ) -> Trace:
        """Warm up a call of `fn`, capture `calls` of it, and check a replay on a second input against eager.

        `second` is that input; by default the floats of `inputs` are scaled at random.
        `reset_state` puts back what `fn` keeps between calls. It runs before each replay, and is not timed.
        """
        self.require_open()
        fn, inputs = by_position(fn, inputs, named_inputs)
        trace = self.trace_class(self, fn, inputs, calls)
        trace.reset_state = reset_state
        self.traces.add(trace)
        if isinstance(second, Mapping):
            second = in_order(fn, (), second)
        trace.build(inputs, second, verify)
        return trace

    def count(self, fn: Callable[..., Any] | str | os.PathLike[str] | bytes, *inputs: Any, **named_inputs: Any) -> Work:
        """Count the ops, FLOPs and bytes of one call. It takes what `capture` takes, and leaves it as it is."""
        self.require_open()
        if self.framework not in COUNTERS:
            raise WorkbenchError(f"a {self.framework} session cannot count: give its class a method count(fn, *inputs)")
        return require(COUNTERS[self.framework], self.framework).count_on(self, *by_position(fn, inputs, named_inputs))

    def ceilings(self, dtypes: Sequence[str] = ("float32", "bf16"), beaten: bool = False) -> roofline.Ceilings | None:
        """Return the device's read bandwidth and matmul rates, measured and cached. None where nothing can be timed.

        `beaten` says that a time was under the floor that they gave, so that they are measured again.
        """
        return measured.ceilings(self, dtypes, beaten) if self.device.mode == "real" else None

    def ceilings_for(self, work: Work, took_ms: float | None = None) -> roofline.Ceilings | None:
        """Return the ceilings that the floor of `work` needs: the data sheet's, where they cannot be measured."""
        dtypes = roofline.worth_measuring(work.flops_by_dtype)
        try:
            found = self.ceilings(dtypes)
        except WorkbenchError as error:
            self.require_working(error)
            if not (card := roofline.card_of(self.device.name, self.device.kind)):
                raise
            return card.ceilings()
        if found and took_ms and took_ms < work.least_ms(found):
            return self.ceilings(dtypes, beaten=True)
        return found

    def require_open(self) -> None:
        if self.closed:
            raise WorkbenchError(f"this session is closed: {self.advice}")

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        open_sessions.discard(self)
        try:
            for trace in list(self.traces):
                trace.release()
            self.shut()
        finally:
            self._lock = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{self.framework} on {self.device.name} ({self.device.spec}, {self.device.mode})"

    # What a back end replaces. The defaults are those of numpy on the host.

    def open(self) -> None:
        """Open the device, and add to `self.device.facts`."""

    def shut(self) -> None:
        """Give back the device and its memory."""

    def native_dtypes(self) -> tuple[str, ...]:
        """The float formats that this device multiplies in."""
        return self.device.native_dtypes

    def float32_matmuls(self, dtype: str) -> contextlib.AbstractContextManager[object]:
        """Inside, a GPU multiplies float32 as TF32 if `dtype` is tf32, and otherwise with every bit."""
        return contextlib.nullcontext()

    def upload(self, x: Any) -> Any:
        """A new copy of `x` on the device."""
        return np.array(arrays.to_numpy(x))

    def write(self, buffer: Any, x: Any) -> Any:
        """Put `x` where `buffer` is, and return what now holds it."""
        return self.upload(arrays.to_numpy(x).astype(buffer.dtype))

    def synchronize(self, outputs: Any = None) -> None:
        """Wait until the device is idle and `outputs` exist."""

    def reason(self, error: BaseException) -> str:
        """Why the framework refused something, in a line."""
        return one_line(str(error))

    def require_working(self, error: BaseException) -> None:
        """Raise if `error` was a fault that has left the device unusable, and no mere refusal."""

    def free_bytes(self) -> int | None:
        """Free device memory, or None where that is the host's."""
        return None

    def throttle_counters(self) -> dict[str, int]:
        """Counters, by cause, that rise while the device is being slowed."""
        if self.device.kind == "cuda":
            return nvml.throttle_counters(self.device.facts["uuid"])
        return hardware.cpu_throttle_counters() if self.device.kind == "cpu" else {}

    def is_quiet(self) -> bool:
        """Whether it is known that no other work has the device now."""
        if self.device.kind == "cuda":
            return nvml.is_idle(self.device.facts["uuid"])
        return self.device.kind != "cpu" or _others_cpu_percent() <= BUSY_PERCENT

    def observers(self) -> list[str]:
        """Profilers and watchers that are slowing the device now."""
        left = sorted(hardware.left_attached) if self.device.kind == "cuda" else []
        return [*self.device.facts.get("observers", []), *left]

    def probe(self, what: str) -> float | None:
        """Measure one ceiling: GB/s for "read", TFLOP/s for a dtype; None if the device lacks that dtype."""
        with _session_class("torch")(hardware.resolve(self.device.spec)) as session:
            return session.probe(what)


def open_session(device: str = "auto", framework: str | None = None, **options: Any) -> Session:
    """Lock and open a device. The default framework is ttnn on Tenstorrent and torch elsewhere."""
    if framework is not None and framework not in BACKENDS:
        raise WorkbenchError(f"unknown framework {framework!r}: {nearest(framework, BACKENDS)}")
    found = hardware.resolve(device, BACKENDS[framework][1] if framework else hardware.KINDS)
    framework = framework or ("ttnn" if found.kind == "tt" else "torch")
    session_class = _session_class(framework)
    known = inspect.signature(session_class.open).parameters
    if device == "auto" and found.kind != "tt":  # a script for any host may give Tenstorrent's options
        options = {name: value for name, value in options.items() if name not in TT_OPTIONS}
    if unknown := [name for name in options if name not in known]:
        raise WorkbenchError(f"a {framework} session has no option {unknown[0]}")
    opened = session_class(found, **options)
    if Session.latest_device is None or opened.device.kind != "cpu":  # a reference may run on the host, beside a card
        Session.latest_device = opened.device
    return opened


def holding(device: hardware.Device) -> Session | None:
    """The open session that `device` is of."""
    return next((session for session in open_sessions if session.device is device), None)


def find_open(spec: str | None, framework: str) -> Session | None:
    """Return the newest open session of a framework on that device. With no `spec`, any device will do."""
    found = [session for session in open_sessions if session.framework == framework]
    if found and spec is not None:
        wanted = hardware.resolve(spec, BACKENDS[framework][1]).spec
        found = [session for session in found if session.device.spec == wanted]
    return max(found, key=lambda session: session.order, default=None)


def register_backend(framework: str, session_class: str, kinds: Sequence[str]) -> None:
    """Make `open_session(framework=...)` use the class `package.module:Name`, on those kinds of device."""
    BACKENDS[framework] = (session_class, tuple(kinds))


def _others_cpu_percent(seconds: float = 0.1) -> float:
    """Leave out this process, whose thread pools spin for a while after their work."""
    start = time.process_time()
    whole = psutil.cpu_percent(seconds)
    return whole - 100 * (time.process_time() - start) / seconds / (os.cpu_count() or 1)


def _session_class(framework: str) -> type[Session]:
    module, _, name = BACKENDS[framework][0].partition(":")
    return getattr(require(module, framework), name)


@atexit.register
def close_all() -> None:
    for session in list(open_sessions):
        session.close()
