"""Capturing a CUDA graph, and timing it on the GPU's own clock with no profiler. docs/gpu.md has the method."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

CYCLES_PER_S = 3e9  # above any GPU's clock, so a spin lasts at least as long as was asked
REFERENCE_CYCLES = 8000  # a few microseconds: a chain of shorter kernels would run at the rate of launches
CHAIN = 65


def capture(fn: Callable[[], Any], warm_up: Callable[[], Any] | None = None) -> Any:
    # Libraries set up their workspaces for each stream, so the warm-up uses the capture's.
    stream, graph, collecting = torch.cuda.Stream(), torch.cuda.CUDAGraph(), gc.isenabled()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # a failed capture does not restore the stream by itself
        (warm_up or fn)()
        torch.cuda.synchronize()
        gc.disable()  # collecting an old graph during a capture would end the capture
        try:
            with torch.cuda.graph(graph, stream=stream):
                fn()
        finally:
            if collecting:
                gc.enable()
    return graph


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
