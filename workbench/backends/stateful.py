"""What Python code has in common as a model, be it a torch module or a function: it may keep state, and draw noise."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from workbench.backends import reach
from workbench.backends.adapter import Arrays, Reference
from workbench.backends.recording import Value
from workbench.backends.state import Call, Changes, State
from workbench.core import objects
from workbench.core.errors import RunWarning, WorkbenchError, require
from workbench.core.trace import Trace


class Stateful(Reference):
    """Every call goes through `running`, so it starts from its tick's state, and leaves the model as it was."""

    session: Any

    def __init__(self, name: str, dtype: str, fn: Any) -> None:
        super().__init__(name, dtype)
        self.fn = fn
        self.state = State(fn)

    # What a subclass gives.

    def __call__(self, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """Set how float32 is multiplied."""
        raise NotImplementedError

    def failure(self, error: Exception) -> str:
        """Say in a line how and where a call failed."""
        raise NotImplementedError

    def read(self, result: Any) -> Arrays:
        """Copy a call's result to the host."""
        raise NotImplementedError

    def traced_inputs(self) -> tuple[Any, frozenset[str]]:
        """Return the inputs for a trace to upload, and the paths of those that it must leave on the host."""
        raise NotImplementedError

    # Running.

    @property
    def has_state(self) -> bool:
        return self.state.has_changed

    @property
    def draws_noise(self) -> bool:
        return self.state.draws_noise

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            with self.precision():
                yield
        except WorkbenchError:
            raise
        except Exception as error:
            raise WorkbenchError(self.failure(error)) from error

    @contextlib.contextmanager
    def running(self, carried: Changes | None = None, inputs: Any = None, **watch: bool) -> Iterator[Call]:
        carried = self._carried() if carried is None else carried
        with self.explained(), self.state.call(carried, inputs, **watch) as call:
            yield call

    def _carried(self) -> Changes:
        return self.state.before(self.tick, lambda tick: self.at(tick).outputs())

    def outputs(self, trace: Trace | None = None) -> Arrays | None:
        """Run it watched, and then, if it has compiled code, compiled."""
        if trace is not None:
            with self.explained():
                return self.read(trace.replay())
        found = self._outputs(watch_ops=True)
        if self.is_compiled:
            with _torch("watch").eager_noise() if self.draws_noise else contextlib.nullcontext():
                return self._outputs(watch_ops=False)
        return found

    def _outputs(self, watch_ops: bool) -> Arrays:
        carried = self._carried()
        with self.running(carried, watch_ops=watch_ops) as call:
            found = self.read(self(*self.inputs()))
        self.state.keep(self.tick, carried.then(call.changes))
        return found

    @property
    def shares_draws(self) -> bool:  # type: ignore[override]
        return self.session.framework == "torch" and not self.is_compiled

    @property
    def is_compiled(self) -> bool:
        """Tell whether a watched call went through code that torch.compile would have run."""
        return self.state.is_compiled and self.numerics == "native"

    def record_compiled(self) -> tuple[list[Value], Arrays] | None:
        if not self.is_compiled:
            return None
        with self.running(watch_ops=False), _torch("record").recording_compiled() as values:
            return values, self.read(self(*self.inputs()))

    def capture(self) -> Trace | None:
        reset = self.state.reset_between_samples(self._rehearse)
        given, on_host = self.traced_inputs()
        fn, inputs = objects.for_trace(self, given, on_host)
        verify = not self.draws_noise or self.session.device.kind == "cpu"  # a graph draws other numbers than eager
        with self.explained():
            trace = self.session.capture(fn, *inputs, verify=verify, reset_state=reset)
        self.notes += [text for text in trace.warnings if RunWarning.kind_of(text) == "other_kernels"]
        return trace

    def _rehearse(self, carried: Changes) -> Call:
        inputs = self.inputs()
        with self.running(carried, inputs) as call:
            self(*inputs)
        return call

    def outputs_in_eval_mode(self) -> Arrays | None:
        if "torch" not in sys.modules:
            return None
        modes = _torch("modes")
        modules = [module for module in modes.outermost(self.fn) if modes.depends_on_mode(module)]
        if not modules:
            return None
        with self.running():
            for module in modules:
                modes.to_eval(module)
            return self.read(self(*self.inputs()))

    def require_weights_read(self) -> None:
        work = self.count()
        held = {path: x for path, x in reach.walk(self.fn) if type(x).__name__ == "Parameter"}
        if work is None or work.flops or work.uncounted or not held:
            return
        read = [name.removeprefix("fn.") for cost in work.costs for name in cost.weights]
        read = [name for name in read if name in held]
        matrices = [name for name, x in held.items() if sum(n > 1 for n in x.shape) > 1]  # type: ignore[attr-defined]
        only_normalises = matrices and not set(read) & set(matrices)
        if not read or (only_normalises and self._rehearse(Changes()).changes):
            raise WorkbenchError(
                f"{reach.title(self.fn)} reads none of its model's weights, as when it only pops a queue of actions: "
                "reset the model first, or give the method or the submodule that does the work"
            )


def _torch(module: str) -> Any:
    return require(f"workbench.backends.torch.{module}", "torch")
