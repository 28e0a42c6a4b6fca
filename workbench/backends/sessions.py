"""The sessions of one call. It uses those that the user has open, and closes only those that it opened itself.

It also puts back whatever a call changes for the whole process.
"""

import contextlib
import functools
import sys
import threading
from typing import Any, Self

from workbench.backends import frameworks, seeding
from workbench.core import session as sessions
from workbench.core.errors import RunWarning, WorkbenchError, require
from workbench.core.host import hardware
from workbench.core.session import Session
from workbench.core.trace import Trace

ON_CPU = "it ran on the CPU, since torch's own quantised modules have kernels for no other device"
_ONE_CALL = threading.RLock()  # generators and flags belong to the process, so calls in threads take turns


class Sessions:
    """`device` is a name, an open session or an open ttnn device. None is where the model is, or else `auto`."""

    def __init__(self, framework: str, device: Any = None, **options: Any) -> None:
        self.framework = framework
        self.device = device
        self.options = options  # for a session that has to be opened
        self.is_chosen = device is not None  # by the user, and not by where the model is
        self.notes: list[RunWarning] = []
        self._others: dict[tuple[str, str], Session] = {}
        self._opened = contextlib.ExitStack()

    @classmethod
    def of(
        cls, model: Any, inputs: Any, device: Any, session: Any, framework: str | None, **options: Any
    ) -> "Sessions":
        """Choose the framework and the device for a model, from a call's arguments."""
        if session is not None and device is not None:
            raise WorkbenchError("give device or session, not both")
        device = device if session is None else session
        model = frameworks.runnable(model)
        if frameworks.is_module(model) or frameworks.is_onnx(model):
            own = frameworks.of(model)
            if framework not in (None, own):
                raise WorkbenchError(f"{frameworks.title(model)} runs on {own}, and not on {framework}")
            framework = own
        elif isinstance(device, Session):
            framework = framework or device.framework
        elif frameworks.is_ttnn_device(device) or str(device).startswith("tt"):
            framework = framework or "ttnn"
        framework = framework or frameworks.of(model, inputs) or "torch"
        is_chosen = device is not None
        if device is None:
            device = frameworks.device_of(model, inputs, framework)
        chosen = cls(framework, device, **options)
        chosen.is_chosen = is_chosen
        asked = device.device.spec if isinstance(device, Session) else str(device)
        if frameworks.runs_only_on_cpu(model) and hardware.resolve(asked, ("cuda", "cpu")).kind != "cpu":
            chosen.device = "cpu"
            chosen.notes.append(RunWarning("fallback", ON_CPU))
        return chosen

    @functools.cached_property
    def main(self) -> Session:
        """The session of what is tested or measured."""
        device = self.device
        if isinstance(device, Session):
            device.require_open()
            return (
                device
                if device.framework == self.framework
                else self._shared_session(device.device.spec, self.framework)
            )
        if frameworks.is_ttnn_device(device):
            owner = next((known for known in sessions.open_sessions if getattr(known, "mesh", None) is device), None)
            return owner or self.open(hardware.ttnn_spec(), "ttnn", mesh=device)
        return self._shared_session(None if device is None else str(device), self.framework, **self.options)

    def beside(self, framework: str, spec: str | None = None) -> Session:
        """Return a reference's session: by default on the port's device, or for a Tenstorrent port on the host."""
        if framework == self.framework and spec in (None, self.main.device.spec):
            return self.main
        spec = spec or ("cpu" if self.main.device.kind == "tt" else self.main.device.spec)
        if (framework, spec) not in self._others:
            self._others[framework, spec] = self._shared_session(spec, framework)
        return self._others[framework, spec]

    def _shared_session(self, spec: str | None, framework: str, **options: Any) -> Session:
        found = sessions.find_open(spec, framework)
        return found or self.open(spec or "auto", framework, **options)

    def open(self, spec: str, framework: str, **options: Any) -> Session:
        return self._opened.enter_context(sessions.open_session(spec, framework, **options))

    def until_the_end(self, context: contextlib.AbstractContextManager[Any]) -> None:
        self._opened.enter_context(context)

    def __enter__(self) -> Self:
        self.until_the_end(_ONE_CALL)
        self.until_the_end(seeding.seeded(0, load_torch=self.framework == "torch"))
        if "torch" in sys.modules:
            self.until_the_end(require("workbench.backends.torch.settings", "torch").kept())
        self._earlier_traces = _traces()
        return self

    def __exit__(self, *_: object) -> None:
        with self._opened:
            for trace in _traces() - self._earlier_traces:
                trace.release()


def _traces() -> set[Trace]:
    return {trace for session in sessions.open_sessions for trace in session.traces}
