"""torch on the CPU, where a trace is the plain call, and on CUDA, where it is a CUDA graph."""

import contextlib
import functools
import gc
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from workbench.backends.torch import ceilings, cpu_matmuls, cuda_graphs
from workbench.backends.torch.float32 import Flags, float32_precision
from workbench.core import arrays
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.host import hardware, nvml
from workbench.core.session import Session
from workbench.core.trace import Trace


class TorchTrace(Trace):
    session: "TorchSession"

    def eager(self, inputs: Sequence[Any]) -> Any:
        with torch.no_grad():
            return self.fn(*inputs)

    def evict(self) -> None:
        if self.ballast is None:
            self.ballast = torch.ones(self.ballast_bytes // 4, device=self.session.torch_device)
        self.ballast.sum()  # on a CPU by every thread, so each core's own cache is emptied too
        self.session.synchronize()


class CudaGraphTrace(TorchTrace):
    """A function that no graph can hold, since it waits for the GPU, is called eagerly, and a warning says so."""

    graph: Any = None
    flags: Flags  # of the capture: a graph keeps the kernels that they chose, and an eager call must too

    def record(self) -> None:
        torch.cuda.set_device(self.session.device.index)  # each thread has its own current device
        start = 0.0

        def warm_up() -> None:
            nonlocal start
            with cuda_graphs.rehearsing() as asked:
                self.eager(self.inputs)
            if asked.called and (text := cuda_graphs.other_kernels(lambda: self.eager(self.inputs), self.restore)):
                self.warnings.append(RunWarning("other_kernels", text))
            self.restore()
            self.wait()
            start = time.perf_counter()

        try:
            self.graph = cuda_graphs.capture(super().launch, warm_up)
            self.capture_ms = (time.perf_counter() - start) * 1e3
            self.has_device_clock = True
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.session.require_working(error)
            cause = cuda_graphs.why_not_captured(error)
            text = f"timed eagerly, with the host's launches, since no CUDA graph can hold the function: {cause}"
            self.warnings.append(RunWarning("fallback", text))
            self.flags = Flags.current()
            self.outputs = None
        self.restore()
        self.launch()  # capturing computes nothing, and a later stage may read the outputs

    def launch(self) -> None:
        if self.graph is not None:
            self.graph.replay()
            return
        earlier = iter(arrays.tensors(self.outputs))
        with self.flags.applied():
            super().launch()
        self.outputs = arrays.map_tensors(lambda x: _in_place_of(next(earlier, None), x), self.outputs)

    def device_samples_ms(self, reps: int, cold: bool = False) -> list[float]:
        if self.graph is None:
            return []
        with torch.cuda.device(self.session.device.index):
            brackets = cuda_graphs.bracket_ms(self.launch, reps, self.evict if cold else lambda: None)
            overhead = self.session.bracket_overhead_ms
        return [max(ms - overhead, 0.0) / self.calls for ms in brackets]

    def release(self) -> None:
        self.graph = None
        super().release()


def _in_place_of(earlier: Any, x: Any) -> Any:
    """An output stays at one address while its shape does, since a later stage's graph may read it there."""
    if not torch.is_tensor(x) or x.is_nested or x.layout != torch.strided:
        return x
    if torch.is_tensor(earlier) and (earlier.shape, earlier.dtype) == (x.shape, x.dtype):
        return earlier.copy_(x)
    return x.clone()


class TorchSession(Session):
    framework = "torch"
    trace_class: type[Trace] = TorchTrace

    def open(self) -> None:
        self.cuda = self.device.kind == "cuda"
        self.torch_device = torch.device(self.device.spec)
        facts = self.device.facts
        facts["torch"] = str(torch.__version__)
        if not self.cuda:
            facts |= {"threads": torch.get_num_threads(), "instructions": torch.backends.cpu.get_cpu_capability()}
            facts["onednn"] = cpu_matmuls.has_onednn(torch.float32)
            return
        if trouble := hardware.driver_too_old(self.device, f"torch {torch.__version__}", torch.version.cuda):
            raise WorkbenchError(trouble)
        if not torch.cuda.is_available():
            raise WorkbenchError(
                f"torch {torch.__version__} cannot use {self.device.name}: install a CUDA build of torch"
            )
        torch.cuda.set_device(self.torch_device)
        self.trace_class = CudaGraphTrace
        gpu = torch.cuda.get_device_properties(self.torch_device)
        facts |= nvml.facts(facts["uuid"]) | {
            "cuda": torch.version.cuda,
            "multiprocessors": gpu.multi_processor_count,
            "memory_bytes": gpu.total_memory,
            "cache_bytes": gpu.L2_cache_size,
        }

    def shut(self) -> None:
        if self.cuda:
            gc.collect()
            with contextlib.suppress(RuntimeError):  # after a device fault every CUDA call raises
                torch.cuda.empty_cache()

    @functools.cached_property
    def bracket_overhead_ms(self) -> float:
        return cuda_graphs.overhead_ms()

    def float32_matmuls(self, dtype: str) -> contextlib.AbstractContextManager[object]:
        return float32_precision(dtype)

    def upload(self, x: Any) -> Any:
        return _as_torch(x).detach().to(self.torch_device, copy=True)

    def write(self, buffer: Any, x: Any) -> Any:
        return buffer.copy_(_as_torch(x).detach())

    def synchronize(self, outputs: Any = None) -> None:
        if self.cuda:
            torch.cuda.synchronize(self.torch_device)

    def require_working(self, error: BaseException) -> None:
        try:
            self.synchronize()
        except RuntimeError as fault:  # after a fault, every CUDA call of the process raises
            cause = str(fault).partition("\n")[0]
            raise WorkbenchError(
                f"{self.device.spec} faulted, and this process cannot use it again: {cause}"
            ) from error

    def free_bytes(self) -> int | None:
        # A Jetson's GPU uses the host's memory, and CUDA counts the page cache there as taken.
        if not self.cuda or self.device.facts["integrated"]:
            return None
        cached = torch.cuda.memory_reserved(self.torch_device) - torch.cuda.memory_allocated(self.torch_device)
        return torch.cuda.mem_get_info(self.torch_device)[0] + cached

    def observers(self) -> list[str]:
        return super().observers() + (["torch.profiler"] if torch.autograd._profiler_enabled() else [])

    def probe(self, what: str) -> float | None:
        return ceilings.probe(self, what)


def _as_torch(x: Any) -> Any:
    return x if isinstance(x, torch.Tensor) else torch.from_numpy(np.array(arrays.to_numpy(x)))
