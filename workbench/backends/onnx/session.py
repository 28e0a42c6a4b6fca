"""onnxruntime on the CPU, where a trace is the plain call, and on CUDA, where it is I/O binding and a CUDA graph."""

import collections
import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx  # noqa: F401  # first: under conda, onnxruntime's wheel would load a libstdc++ that is too old for torch
import onnxruntime as ort

from workbench.backends.onnx import ceilings, loading
from workbench.backends.onnx import providers as ort_providers
from workbench.backends.onnx.providers import CPU, CUDA, TENSORRT
from workbench.core import arrays
from workbench.core.errors import RunWarning, WorkbenchError, one_line
from workbench.core.host import nvml
from workbench.core.session import Session
from workbench.core.trace import Trace


class OrtModel:
    """A loaded graph. Call it with host arrays in the graph's order, or a dict; several outputs come as a list."""

    def __init__(self, session: "OrtSession", source: Path | bytes) -> None:
        self.source = source
        self.tf32 = session.tf32
        self.runtime = session.create(source)
        self.input_names = [x.name for x in self.runtime.get_inputs()]
        self.providers: list[str] = self.runtime.get_providers()
        self.cpu_nodes = cpu_nodes(self.runtime) if session.cuda else []

    def feeds(self, inputs: Sequence[Any]) -> Mapping[str, Any]:
        if len(inputs) == 1 and isinstance(inputs[0], dict):
            return inputs[0]
        if len(inputs) != len(self.input_names):
            raise WorkbenchError(f"the graph takes {', '.join(self.input_names)}, and got {len(inputs)} inputs")
        return dict(zip(self.input_names, inputs, strict=True))

    def __call__(self, *inputs: Any) -> Any:
        feeds = self.feeds(inputs)
        try:
            outputs = self.runtime.run(None, feeds)
        except Exception as error:  # onnxruntime's errors share no base class
            raise WorkbenchError(f"onnxruntime cannot run the graph: {one_line(str(error))}") from None
        return outputs[0] if len(outputs) == 1 else outputs


def cpu_nodes(runtime: Any) -> list[str] | None:
    """The nodes that were placed on the CPU; None where onnxruntime is too old to say."""
    if not hasattr(runtime, "get_provider_graph_assignment_info"):
        return None
    parts = [part for part in runtime.get_provider_graph_assignment_info() if part.ep_name == CPU]
    return [f"{node.name} ({node.op_type})".strip() for part in parts for node in part.get_nodes()]


def fallback_warnings(nodes: Sequence[str] | None) -> list[str]:
    if nodes is None:
        return [RunWarning("fallback", f"onnxruntime {ort.__version__} does not tell which nodes fell back to the CPU")]
    text = one_line(f"{len(nodes)} nodes fell back to the CPU: {', '.join(nodes)}", 300)
    return [RunWarning("fallback", text)] if nodes else []


def _free_axes(runtime: Any, feeds: Mapping[str, Any]) -> dict[str, int]:
    """Return each named axis's size. With those fixed, shape arithmetic folds away, and leaves nothing for the CPU.

    Some exporters give every free axis one name, such as ?, which then stands for several sizes and stays free.
    """
    sizes = collections.defaultdict(set)
    for x in runtime.get_inputs():
        for name, size in zip(x.shape, feeds[x.name].shape, strict=False):
            if isinstance(name, str):
                sizes[name].add(size)
    return {name: found.pop() for name, found in sizes.items() if len(found) == 1}


class Buffer:
    """An `OrtValue` that reads as a tensor."""

    def __init__(self, like: np.ndarray, kind: str, index: int) -> None:
        self.shape, self.dtype = like.shape, like.dtype
        self.value = ort.OrtValue.ortvalue_from_numpy(np.array(like, order="C"), kind, index)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.value.numpy(), dtype)


class BoundTrace(Trace):
    """Inputs and outputs stay in fixed device buffers, so a replay copies nothing to or from the host."""

    session: "OrtSession"
    runtime: Any = None
    binding: Any = None
    cuda_graph = False

    def eager(self, inputs: Sequence[Any]) -> Any:
        self.unbound = super().eager(inputs)  # gives the output buffers their shapes
        return self.unbound

    def record(self) -> None:
        start = time.perf_counter()
        model = self.fn
        assert isinstance(model, OrtModel)
        self.feeds = model.feeds
        feeds = model.feeds(self.inputs)
        if not all(x.type.startswith("tensor") for x in (*model.runtime.get_inputs(), *model.runtime.get_outputs())):
            self._unbind("an input or an output is no tensor")
            self.launch()
            return
        sizes = _free_axes(model.runtime, feeds)
        with self.session.float32_matmuls("tf32" if model.tf32 else "float32"):
            if self.session.cuda:
                try:
                    self._bind(self.session.create(model.source, sizes, cuda_graph=True), feeds)
                    self._run_bound()  # it is the first run that allocates and captures
                    self.cuda_graph = True
                except WorkbenchError as error:
                    text = f"I/O binding without a CUDA graph, as {one_line(error, 300)}"
                    self.warnings.append(RunWarning("fallback", text))
            if not self.cuda_graph:
                self._bind(self.session.create(model.source, sizes), feeds)
        self.cpu_nodes = cpu_nodes(self.runtime) if self.session.cuda else []
        self.warnings += fallback_warnings(self.cpu_nodes)
        self.launch()
        self.capture_ms = (time.perf_counter() - start) * 1e3

    def _unbind(self, cause: str) -> None:
        self.binding = None
        self.warnings.append(RunWarning("fallback", f"timed without I/O binding, with copies to the host, as {cause}"))

    def _run_bound(self) -> None:
        try:
            self.runtime.run_with_iobinding(self.binding)  # returns when its stream is idle
        except Exception as error:  # onnxruntime's errors share no base class
            raise WorkbenchError(f"onnxruntime cannot run the graph: {one_line(str(error))}") from None

    def _bind(self, runtime: Any, feeds: Mapping[str, np.ndarray]) -> None:
        device = self.session.device
        self.runtime = runtime
        self.binding = runtime.io_binding()
        self.buffers = {name: Buffer(x, device.kind, device.index) for name, x in feeds.items()}
        self.outputs = arrays.map_tensors(lambda y: Buffer(np.zeros_like(y), device.kind, device.index), self.unbound)
        for name, buffer in self.buffers.items():
            self.binding.bind_ortvalue_input(name, buffer.value)
        for output, buffer in zip(runtime.get_outputs(), arrays.tensors(self.outputs), strict=True):
            self.binding.bind_ortvalue_output(output.name, buffer.value)
        self.binding.synchronize_inputs()

    def load(self, inputs: Sequence[Any]) -> None:
        super().load(inputs)
        if self.binding is not None:
            # In place: a CUDA graph keeps the addresses that it was captured with, and ignores a new binding.
            for name, x in self.feeds(self.inputs).items():
                self.buffers[name].value.update_inplace(np.asarray(x, order="C"))
            self.binding.synchronize_inputs()

    def launch(self) -> None:
        if self.binding is None:
            super().launch()
            return
        try:
            for _ in range(self.calls):
                self._run_bound()
        except WorkbenchError:
            super().launch()  # a graph that is at fault fails here too
            self._unbind("the size of an output depends on the inputs' values")

    def release(self) -> None:
        self.binding = self.runtime = self.unbound = None
        self.buffers, self.feeds = {}, lambda inputs: {}
        super().release()


class OrtSession(Session):
    framework = "onnxruntime"

    def open(self, threads: int = 0, tensorrt: bool = False, tf32: bool = False) -> None:
        """`threads` of 0 leaves the number to onnxruntime. With `tensorrt`, that provider comes before CUDA.

        With `tf32`, CUDA multiplies float32 as TF32, which is onnxruntime's own default.
        """
        self.tf32 = tf32
        self.cuda, self.threads, self.tensorrt = self.device.kind == "cuda", threads, tensorrt
        self.device.facts |= {"onnxruntime": ort.__version__, "intra_op_threads": threads or "default"}
        if self.cuda:
            if reason := ort_providers.why_no_cuda(self.device.index):
                raise WorkbenchError(reason)
            self.device.facts |= nvml.facts(self.device.facts["uuid"])

    @contextlib.contextmanager
    def float32_matmuls(self, dtype: str) -> Iterator[None]:
        """A graph keeps the setting that it was loaded under."""
        usual = self.tf32
        self.tf32 = dtype == "tf32"
        try:
            yield
        finally:
            self.tf32 = usual

    def load(self, model: str | os.PathLike[str] | bytes) -> OrtModel:
        """An ONNX file, or a serialised model, on this device."""
        return OrtModel(self, model if isinstance(model, bytes) else Path(model).expanduser())

    def capture(
        self,
        fn: Callable[..., Any] | str | os.PathLike[str],
        *inputs: Any,
        second: Sequence[Any] | Mapping[str, Any] | None = None,
        calls: int = 1,
        verify: bool = True,
        bind: bool | None = None,
        **named_inputs: Any,
    ) -> Trace:
        """`fn` is an ONNX file, a loaded model or any function. On CUDA a model is bound, unless `bind` is False."""
        fn = fn if callable(fn) else self.load(fn)
        if bind and not isinstance(fn, OrtModel):
            raise WorkbenchError("bind=True needs an ONNX file or a loaded model, not a function")
        bind = self.cuda and isinstance(fn, OrtModel) if bind is None else bind
        self.trace_class = BoundTrace if bind else Trace
        trace = super().capture(fn, *inputs, second=second, calls=calls, verify=verify, **named_inputs)
        if isinstance(fn, OrtModel) and not bind:
            trace.warnings += fallback_warnings(fn.cpu_nodes)
        return trace

    def create(
        self,
        source: Path | bytes,
        sizes: Mapping[str, int] | None = None,
        cuda_graph: bool = False,
        profile_prefix: str = "",
        threads: int | None = None,
    ) -> Any:
        """An `InferenceSession` that is known to run on this device. `sizes` fixes free axes, by name."""
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads or self.threads
        options.log_severity_level = 4  # errors arrive as exceptions
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, profile_prefix
        for name, size in (sizes or {}).items():
            options.add_free_dimension_override_by_name(name, size)
        providers: list[Any] = [CPU]
        if self.cuda:
            gpu = {"device_id": self.device.index}
            own = {"enable_cuda_graph": int(cuda_graph and not self.tensorrt), "use_tf32": int(self.tf32)}
            providers.insert(0, (CUDA, gpu | own))
            if self.tensorrt:
                providers.insert(0, (TENSORRT, gpu | {"trt_cuda_graph_enable": cuda_graph}))
        try:
            runtime = ort.InferenceSession(source, options, providers, enable_fallback=0)
        except Exception as error:
            if isinstance(source, Path):
                loading.read_header(source)  # names the usual causes better
            what = source if isinstance(source, Path) else "the graph"
            raise WorkbenchError(f"onnxruntime cannot load {what}: {one_line(str(error))}") from None
        runtime.disable_fallback()  # or else a failed run silently moves to the CPU
        attached = runtime.get_providers()
        if self.cuda and not ort_providers.on_gpu(attached):
            raise WorkbenchError(ort_providers.why_no_cuda(self.device.index) or "CUDA did not attach to this graph")
        return runtime

    def probe(self, what: str) -> float | None:
        return super().probe(what) if self.cuda else ceilings.probe(self, what)
