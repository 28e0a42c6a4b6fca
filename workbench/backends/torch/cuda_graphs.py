"""Capturing a CUDA graph, and timing it on the GPU's own clock with no profiler. docs/devices.md has the method."""

import collections
import contextlib
import ctypes
import gc
import itertools
import statistics
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.backends.torch import rules
from workbench.core import wording
from workbench.core.errors import one_line

CYCLES_PER_S = 3e9  # above any GPU's clock, so a spin lasts at least as long as was asked
REFERENCE_CYCLES = 8000  # a few microseconds: a chain of shorter kernels would run at the rate of launches
CHAIN = 65


_idle_streams: dict[int, list[Any]] = collections.defaultdict(list)  # by device: those whose graph is gone


def capture(fn: Callable[[], Any], warm_up: Callable[[], Any] | None = None) -> Any:
    # Libraries set themselves up for each stream, so the warm-up uses the capture's.
    idle = _idle_streams[torch.cuda.current_device()]
    stream = idle.pop() if idle else _new_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # a failed capture does not restore the stream by itself
        try:
            (warm_up or fn)()
        finally:
            torch.cuda.synchronize()
        try:
            graph = _record(fn, stream)
        except RuntimeError:
            # Until a capture ends well, torch's random generator takes itself to be in one, and refuses to draw.
            _record(lambda: torch.cuda._sleep(1), stream)
            raise
    weakref.finalize(graph, idle.append, stream)
    return graph


def _new_stream() -> Any:
    """Make a stream that no other graph has, so that the graph has a cuBLAS workspace of its own.

    torch keeps a workspace for each of 32 streams, which it hands out in rotation, to the user's graphs too. From 2.13
    it frees that workspace with any graph of the stream, while others still use it.
    """
    handle = ctypes.c_void_p()
    torch.cuda.check_error(torch.cuda.cudart().cudaStreamCreate(ctypes.addressof(handle)))
    return torch.cuda.ExternalStream(handle.value)


def _record(fn: Callable[[], Any], stream: Any) -> Any:
    graph = torch.cuda.CUDAGraph()
    with _no_collecting(), torch.cuda.graph(graph, stream=stream):
        fn()
    return graph


@contextlib.contextmanager
def _no_collecting() -> Iterator[None]:
    """Collecting an old graph during a capture would end the capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextlib.contextmanager
def rehearsing() -> Iterator[mock.Mock]:
    """Inside, an op that waits for the GPU raises, before it can spoil a capture.

    Code that asks is told that this is a capture: transformers, for one, then leaves out the checks that wait.
    """
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        with mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True) as asked:
            yield asked
    finally:
        torch.cuda.set_sync_debug_mode(before)


def other_kernels(call: Callable[[], Any], restore: Callable[[], None]) -> str:
    """Say how the matmuls of a captured call differ from an eager one's, as those of transformers' attention do."""
    restore()
    with _Matmuls() as eager:
        call()
    restore()
    with rehearsing(), _Matmuls() as captured:
        call()
    if eager.names == captured.names:
        return ""
    theirs, ours = (wording.some(a - b) or "none" for a, b in itertools.permutations((eager.names, captured.names)))
    return f"the model sees the capture, and runs other kernels in it: {ours} where an eager call has {theirs}"


class _Matmuls(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.names: collections.Counter[str] = collections.Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.__name__.partition(".")[0]
        if name in rules.RULES:
            is_masked = rules.mask_of(op, name, args, kwargs or {}) is not None
            self.names[name.lstrip("_") + " with a mask" * is_masked] += 1
        return op(*args, **(kwargs or {}))


def why_not_captured(error: BaseException) -> str:
    """The first error of a failed capture, and the innermost line outside torch and this package that led to it."""
    while error.__context__ is not None and "captur" in str(error):
        error = error.__context__
    cause = one_line(str(error).partition("\n")[0], 200)
    if "synchronizing CUDA operation" in cause:
        cause = "it waits for the GPU, as .item(), .cpu(), boolean masks and copies from the host do"
    ours = (Path(torch.__file__).parent, Path(__file__).parent)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(map(Path(frame.filename).is_relative_to, ours)):
            return f"{cause} ({Path(frame.filename).name}, line {frame.lineno})"
    return cause


def bracket_ms(launch: Callable[[], Any], reps: int, before: Callable[[], Any] = lambda: None) -> list[float]:
    """From an event before `launch` to one after. The GPU spins until all three are queued, to hide the host."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    samples, queueing_s = [], 0.0
    for _ in range(reps + 2):  # the first two warm up, and find how long the queueing takes
        before()
        torch.cuda._sleep(int(min(2 * queueing_s + 2e-4, 0.05) * CYCLES_PER_S))
        began = time.perf_counter()
        start.record()
        launch()
        end.record()
        queueing_s = time.perf_counter() - began
        end.synchronize()
        samples.append(start.elapsed_time(end))
    return samples[2:]


def overhead_ms() -> float:
    """What a bracket adds to a graph: the bracket of one kernel, less what each more of that kernel adds to it."""

    def chain_ms(kernels: int) -> float:
        graph = capture(lambda: [torch.cuda._sleep(REFERENCE_CYCLES) for _ in range(kernels)])
        return statistics.median(bracket_ms(graph.replay, 25))

    chain, one = chain_ms(CHAIN), chain_ms(1)
    return max(one - (chain - one) / (CHAIN - 1), 0.0)
