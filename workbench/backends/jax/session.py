"""JAX on the CPU or CUDA. A trace is one XLA program, compiled before anything is timed."""

import collections
import contextlib
import importlib.util
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from workbench.core import arrays
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.host import hardware, nvml
from workbench.core.session import Session
from workbench.core.trace import Trace

LARGEST_CONSTANT = 1 << 12  # values; each argument costs dispatch time, and each constant compile time


class JaxTrace(Trace):
    session: "JaxSession"
    program: Any = None
    weights: Sequence[Any] = ()
    pending: Sequence[Any] = ()

    def eager(self, inputs: Sequence[Any]) -> Any:
        with jax.default_device(self.session.jax_device):
            return self.fn(*inputs)

    def record(self) -> None:
        def on_tensors(*tensors: Any) -> Any:
            source = iter(tensors)
            return _in_order(self.eager(arrays.map_tensors(lambda _: next(source), self.inputs)))

        start, tensors = time.perf_counter(), arrays.tensors(self.inputs)
        try:
            traced, results = jax.make_jaxpr(on_tensors, return_shape=True)(*tensors)
        except (TypeError, IndexError) as error:  # JAX's tracer errors are of these two kinds
            raise WorkbenchError(
                f"cannot compile an XLA program ({one_line(error, 200)}): the function must return arrays, and "
                "must not read their values, as numpy calls, `if` and shapes that depend on values do"
            ) from error

        # jit would copy the arrays that the function closes over into the program: pass the large ones in.
        large = [i for i, constant in enumerate(traced.consts) if np.size(constant) > LARGEST_CONSTANT]

        def program(weights: Sequence[Any], *tensors: Any) -> Any:
            constants = dict(enumerate(traced.consts)) | dict(zip(large, weights, strict=True))
            flat = jax.core.eval_jaxpr(traced.jaxpr, list(constants.values()), *tensors)
            return jax.tree.unflatten(jax.tree.structure(results), flat)

        self.weights = [jax.device_put(traced.consts[i], self.session.jax_device) for i in large]
        with jax.default_device(self.session.jax_device):
            self.program = jax.jit(program).lower(self.weights, *tensors).compile()
        self.compile_ms = (time.perf_counter() - start) * 1e3
        self.launch()  # the first run loads the kernels
        self.wait()

    def launch(self) -> None:
        tensors = arrays.tensors(self.inputs)
        # JAX does not order independent calls, so each one is kept until it has been waited for.
        self.pending = [*self.pending, *(self.program(self.weights, *tensors) for _ in range(self.calls))]
        self.outputs = self.pending[-1]

    def wait(self) -> None:
        pending, self.pending = self.pending, ()
        self.session.synchronize(pending or self.outputs)

    def keep(self, output: Any) -> Any:
        return output  # immutable

    def release(self) -> None:
        self.program, self.weights, self.pending = None, (), ()
        super().release()


class JaxSession(Session):
    framework = "jax"
    trace_class: type[Trace] = JaxTrace
    first_spec: ClassVar[str | None] = None  # the device that JAX was started on

    def open(self) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes 75% of every GPU
        self.cuda = self.device.kind == "cuda"
        try:
            with _only_on(self.device):
                found = jax.devices(self.device.kind)
        except (RuntimeError, AssertionError) as error:  # it asserts where no platform at all starts
            raise WorkbenchError(self._refusal(one_line(error, 200))) from None
        matching = [device for device in found if not self.cuda or device.local_hardware_id == self.device.index]
        if not matching:
            raise WorkbenchError(self._refusal("it has started on another GPU"))
        self.jax_device = matching[0]
        JaxSession.first_spec = JaxSession.first_spec or self.device.spec
        facts = self.device.facts
        facts |= {"jax": jax.__version__, "xla_flags": os.environ.get("XLA_FLAGS")}
        if self.cuda:
            facts |= nvml.facts(facts["uuid"])

    def _refusal(self, cause: str) -> str:
        library = f"JAX {jax.__version__}"
        advice = "check JAX_PLATFORMS"
        if self.first_spec:
            advice = f"this process started it on {self.first_spec} alone, so restart the kernel"
        elif self.cuda:
            plugins = [major for major in ("13", "12") if importlib.util.find_spec(f"jax_cuda{major}_plugin")]
            if plugins and (trouble := hardware.driver_too_old(self.device, library, plugins[-1])):
                return trouble
            advice = "check JAX_PLATFORMS" if plugins else 'install its CUDA build, as pip install ".[cuda]" does'
        return f"{library} cannot use {self.device.name} ({cause}): {advice}"

    def float32_matmuls(self, dtype: str) -> contextlib.AbstractContextManager[object]:
        return jax.default_matmul_precision("tensorfloat32" if dtype == "tf32" else "highest")

    def upload(self, x: Any) -> Any:
        if not isinstance(x, jax.Array):  # copied, since on a CPU JAX would share the caller's memory
            x = np.array(x if isinstance(x, np.ndarray) else arrays.to_numpy(x))
        return jax.device_put(x, self.jax_device)

    def write(self, buffer: Any, x: Any) -> Any:
        x = x if isinstance(x, jax.Array) else arrays.to_numpy(x)
        return self.upload(x if x.dtype == buffer.dtype else x.astype(buffer.dtype))

    def synchronize(self, outputs: Any = None) -> None:
        jax.block_until_ready(jax.live_arrays() if outputs is None else outputs)
        jax.effects_barrier()

    def free_bytes(self) -> int | None:
        stats = self.jax_device.memory_stats() if self.cuda else None
        return stats["bytes_limit"] - stats["bytes_in_use"] if stats and "bytes_limit" in stats else None


@contextlib.contextmanager
def _only_on(device: hardware.Device) -> Iterator[None]:
    """JAX starts once, on every GPU that it sees, whoever has locked them. A choice that the user made stands."""
    if device.kind == "cuda":
        name, unset, value = "jax_cuda_visible_devices", "all", str(device.index)
    else:
        name, unset, value = "jax_platforms", None, "cpu"
    if jax.config.values[name] != unset:
        yield
        return
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, unset)


def _in_order(tree: Any) -> Any:
    """JAX sorts a plain dict's keys, so a compiled function's outputs would not line up with eager's."""
    if type(tree) is dict:
        return collections.OrderedDict((key, _in_order(value)) for key, value in tree.items())
    return jax.tree.map(lambda x: _in_order(x) if type(x) is dict else x, tree, is_leaf=lambda x: type(x) is dict)
