"""ttnn's traces: the eager call, a captured one, and one that a port captured itself."""

import contextlib
import itertools
import time
from collections.abc import Sequence
from typing import Any

from workbench.backends.ttnn.library import reason, ttnn
from workbench.core import arrays
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.trace import Trace

TRANSFERS = ("Tensor::cpu", "Tensor::to_device")
_order = itertools.count()


class NotTraceable(WorkbenchError):
    """The function moves a tensor between the device and the host, which no trace can hold."""


class EagerTrace(Trace):
    """The plain call, with the host's dispatch in its time. A function that frees an input is given copies."""

    session: Any  # a TtnnSession, whose module imports this one
    frees_inputs = False

    def build(self, inputs: Sequence[Any], second: Sequence[Any] | None, verify: bool) -> None:
        self._try_on_copies()
        self.restore()
        super().build(inputs, second, verify)

    def _try_on_copies(self) -> None:
        if not arrays.tensors(self.inputs):
            return
        copies = arrays.map_tensors(self.session.upload, self.inputs)
        start = time.perf_counter()
        self.session.synchronize(self.fn(*copies))
        self.compile_ms = (time.perf_counter() - start) * 1e3  # ttnn compiles each kernel in its first call
        self.frees_inputs = not all(x.is_allocated() for x in arrays.tensors(copies))
        if self.frees_inputs:
            text = "the function frees its input, so each call first copies that on the device, within its time"
            self.warnings.append(RunWarning("written_input", text))

    def eager(self, inputs: Sequence[Any]) -> Any:
        if self.frees_inputs:
            inputs = arrays.map_tensors(lambda x: ttnn.clone(x, memory_config=x.memory_config()), tuple(inputs))
        return self.fn(*inputs)

    def keep(self, output: Any) -> Any:
        return arrays.to_numpy(output)  # on the host, since a copy on the device would be a new allocation


class TtnnTrace(EagerTrace):
    id: Any = None

    def build(self, inputs: Sequence[Any], second: Sequence[Any] | None, verify: bool) -> None:
        self.order = next(_order)
        try:
            super().build(inputs, second, verify)
        except BaseException:
            self.release()
            raise

    def record(self) -> None:
        if call := self._host_transfer():
            raise NotTraceable(f"cannot capture a ttnn trace: {call} moves a tensor between the device and the host")
        self.session.record_all()

    def _host_transfer(self) -> str | None:
        """Name the first call that a capture would refuse. ttnn's graph shows it on the mock too."""
        ttnn.graph.begin_graph_capture(ttnn.graph.RunMode.NORMAL)
        try:
            self.eager(self.inputs)
        finally:
            graph = ttnn.graph.end_graph_capture()
        outermost = None
        for node in graph:
            if node["node_type"] == "function_start":
                name = node["params"]["name"]
                outermost = name if node["stacking_level"] <= 1 else outermost
                if name in TRANSFERS:
                    return outermost or name
        return None

    def record_alone(self) -> None:
        session, start = self.session, time.perf_counter()
        self.outputs = None
        if self.reset_state:
            self.reset_state()
        if session.device.mode == "mock":  # a capture would crash it
            with session.no_compiling():
                self._call()
            return
        trace_id = ttnn.begin_trace_capture(session.mesh, cq_id=0)
        try:
            try:
                self._call()
            finally:  # left open, a capture makes close_device hang
                ttnn.end_trace_capture(session.mesh, trace_id, cq_id=0)
        except BaseException as error:
            with contextlib.suppress(RuntimeError):
                ttnn.release_trace(session.mesh, trace_id)
            if isinstance(error, RuntimeError):
                raise WorkbenchError(f"cannot capture a ttnn trace: {reason(error)}") from error
            raise
        self.id, self.capture_ms = trace_id, (time.perf_counter() - start) * 1e3
        self.launch()  # capturing computes nothing, and a later stage may read the outputs

    def _call(self) -> None:
        for _ in range(self.calls):
            self.outputs = None  # so that each call reuses the memory of the one before
            self.outputs = self.eager(self.inputs)

    def prepare(self) -> None:
        super().prepare()
        if not self.session.allocations() <= self.session.allocations_at_capture:
            self.session.record_all()

    def launch(self) -> None:
        if self.session.device.mode != "mock":
            ttnn.execute_trace(self.session.mesh, self.id, cq_id=0, blocking=False)

    def forget(self) -> None:
        if self.id is not None:
            ttnn.release_trace(self.session.mesh, self.id)
        self.id = None

    def release(self) -> None:
        self.forget()
        super().release()


class AdoptedTrace(Trace):
    """One that the user's own code captured. It is only ever replayed: that code captures and releases it."""

    session: Any  # a TtnnSession, whose module imports this one
    adopted = True

    def prepare(self) -> None:
        super().prepare()
        if not self.session.allocations() <= self.session.allocations_at_adoption:
            text = "device memory was allocated after this trace was adopted, and a replay may overwrite it"
            if text not in self.warnings:
                self.warnings.append(RunWarning("trace_memory", text))

    def launch(self) -> None:
        if self.session.device.mode != "mock":  # a replay would crash it
            self.fn()

    def keep(self, output: Any) -> Any:
        return arrays.to_numpy(output)
