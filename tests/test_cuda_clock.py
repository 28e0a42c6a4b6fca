"""The device clock against a simulated GPU: a queue that runs behind the host, with a cost for launches and events."""

import contextlib
import types
from unittest import mock

import pytest
import torch

import workbench as wb
from workbench.backends.torch import cuda_graphs
from workbench.backends.torch.session import CudaGraphTrace

EVENT_US, GRAPH_US, BETWEEN_US, CYCLES_PER_US = 1.1, 1.9, 0.1, 1980


class SimulatedGpu:
    def __init__(self, launch_us):
        self.host = self.device = 0.0
        self.launch_us, self.capturing = launch_us, None

    def queue(self, host_us, device_us):
        self.host += host_us
        self.device = max(self.device, self.host) + device_us
        return self.device

    def _sleep(self, cycles):
        if self.capturing is None:
            self.queue(4, cycles / CYCLES_PER_US)
        else:
            self.capturing.append(cycles / CYCLES_PER_US)

    def synchronize(self):
        self.host = max(self.host, self.device)

    def Event(self, enable_timing):
        event = types.SimpleNamespace(synchronize=self.synchronize)
        event.record = lambda: setattr(event, "at", self.queue(3, EVENT_US))
        event.elapsed_time = lambda end: (end.at - event.at) / 1e3
        return event

    def CUDAGraph(self):
        kernels = []

        def replay():
            self.queue(self.launch_us, GRAPH_US + sum(kernels) + BETWEEN_US * (len(kernels) - 1))

        return mock.Mock(kernels=kernels, replay=replay)

    @contextlib.contextmanager
    def graph(self, graph, stream):
        self.capturing = graph.kernels
        yield
        self.capturing = None

    def Stream(self):
        return types.SimpleNamespace(wait_stream=lambda _: None)

    def current_device(self):
        return 0

    current_stream = Stream
    stream = contextlib.nullcontext


@pytest.mark.parametrize("launch_us", [8, 3000])
@pytest.mark.parametrize("us", [5, 1000])
def test_the_device_clock_leaves_out_launches_and_events(monkeypatch, us, launch_us):
    gpu = SimulatedGpu(launch_us)
    monkeypatch.setattr(cuda_graphs, "torch", types.SimpleNamespace(cuda=gpu))
    monkeypatch.setattr(cuda_graphs, "rehearsing", lambda: contextlib.nullcontext(mock.Mock()))
    monkeypatch.setattr(cuda_graphs, "_new_stream", gpu.Stream)
    monkeypatch.setattr(cuda_graphs, "time", types.SimpleNamespace(perf_counter=lambda: gpu.host / 1e6))
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    with wb.open_session("cpu") as session:
        session.trace_class = CudaGraphTrace
        trace = session.capture(lambda: gpu._sleep(us * CYCLES_PER_US), verify=False)
        samples = wb.time_replays(trace, reps=5).device_samples_ms
    assert samples == pytest.approx([(us + BETWEEN_US) / 1e3] * 5)  # the gap between two kernels stays in
