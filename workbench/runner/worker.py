"""A sweep's worker process, and the handle that its parent holds. It inherits the parent's device lock."""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from multiprocessing import connection
from typing import Any

import cloudpickle
import numpy as np

from workbench.core import arrays, record, session
from workbench.core.errors import WorkbenchError, one_line, status_of
from workbench.core.host import hardware, lock, progress
from workbench.runner.jupyter import kernel


class WorkerFailed(Exception):
    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Worker:
    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        self.pipe, far_end = connection.Pipe()
        self.device: hardware.Device | None = None  # as the worker's session saw it
        self.idle = True
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        locks = lock.descriptors()
        inherited = {lock.INHERITED: json.dumps(locks), "PYTHONPATH": os.pathsep.join(sys.path)}
        self.process = subprocess.Popen(
            [sys.executable, "-c", "from workbench.runner.worker import serve; serve()", str(far_end.fileno())],
            env=os.environ | inherited | dict(variables or {}),
            pass_fds=[far_end.fileno(), *locks.values()],
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=self.log,
            start_new_session=True,  # so that whatever it starts can be ended with it
        )
        far_end.close()

    def start(self, setup: Callable[[], Any], timeout_s: float) -> None:
        """Run `setup` there. It returns the function that `call` calls."""
        self._ask(setup, timeout_s)

    def call(self, config: record.Row, timeout_s: float) -> Any:
        return self._ask(config, timeout_s)

    def _ask(self, request: Any, timeout_s: float) -> Any:
        try:
            message = cloudpickle.dumps(request)
        except (TypeError, pickle.PicklingError) as error:
            raise WorkerFailed("error", f"the trial cannot be sent to a worker: {one_line(error)}") from None
        self.idle, deadline = False, time.monotonic() + timeout_s
        try:
            self.pipe.send_bytes(message)
            while not self.pipe.poll(0.2):
                progress.tick()
                if self.process.poll() is not None:  # a child of the worker may still hold the pipe open
                    raise EOFError
                if time.monotonic() > deadline:
                    raise WorkerFailed("timeout", f"no result after {timeout_s:g} s")
            status, answer, device = cloudpickle.loads(self.pipe.recv_bytes())
        except (EOFError, OSError):
            raise WorkerFailed("error", self._exit_reason()) from None
        self.idle, self.device = True, device or self.device
        if status != "ok":
            raise WorkerFailed(status, answer)
        return answer

    def _exit_reason(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        code = self.process.returncode or 0
        if code < 0:
            hint = ", as when memory runs out" if code == -signal.SIGKILL else ""
            return f"the worker died of {signal.Signals(-code).name}{hint}"
        self.log.seek(max(self.log.seek(0, os.SEEK_END) - 2000, 0))
        last = self.log.read().decode(errors="replace").strip().splitlines()[-1:]
        return one_line(": ".join([f"the worker exited with status {code}", *last]))

    def close(self) -> None:
        """An idle worker gets time to close its device; a busy one is killed."""
        self.pipe.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(30 if self.idle else 0)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a driver, it cannot even die
                self.process.wait(10)
            self.log.close()


def serve() -> None:
    kernel.die_with_parent()
    pipe = connection.Connection(int(sys.argv[1]))
    function: Any = None
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            session.close_all()
            return
        try:
            request = cloudpickle.loads(message)
            if callable(request):
                function = request()
            answer = None if callable(request) else function(request)
            reply = cloudpickle.dumps(("ok", answer, session.Session.latest_device))
        except Exception as error:
            reply = cloudpickle.dumps((status_of(error), one_line(error), session.Session.latest_device))
        pipe.send_bytes(reply)


def health_check(device: str) -> None:
    """Open the device and add two small tensors."""
    with session.open_session(device) as opened:
        x = np.ones((32, 32), np.float32)
        if not np.array_equal(arrays.to_numpy(opened.capture(lambda a: a + a, x).replay()), 2 * x):
            raise WorkbenchError("one and one did not make two")
