"""A sweep's worker process, and the handle that its parent holds. It inherits the parent's device lock."""

import contextlib
import json
import os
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
        self._ask(setup, timeout_s)

    def measure(self, cell: record.Row, timeout_s: float) -> Mapping[str, Any]:
        return self._ask(cell, timeout_s)

    def _ask(self, request: Any, timeout_s: float) -> Any:
        self.idle, deadline = False, time.monotonic() + timeout_s
        try:
            self.pipe.send_bytes(cloudpickle.dumps(request))
            while not self.pipe.poll(0.2):
                progress.tick()
                if self.process.poll() is not None:  # a child of the worker may still hold the pipe open
                    raise EOFError
                if time.monotonic() > deadline:
                    raise WorkerFailed("timeout", f"no result after {timeout_s:g} s")
            status, answer, device = self.pipe.recv()
        except (EOFError, OSError):
            raise WorkerFailed("error", self._obituary()) from None
        self.idle, self.device = True, device or self.device
        if status != "ok":
            raise WorkerFailed(status, answer)
        return answer

    def _obituary(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        code = self.process.returncode or 0
        if code < 0:
            hint = ", as when memory runs out" if code == -signal.SIGKILL else ""
            return f"the worker died of {signal.Signals(-code).name}{hint}"
        self.log.seek(max(self.log.seek(0, os.SEEK_END) - 2000, 0))
        last = self.log.read().decode(errors="replace").strip().splitlines()[-1:]
        return one_line(": ".join([f"the worker exited with status {code}", *last]))

    def stop(self) -> None:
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
    pipe, measure = connection.Connection(int(sys.argv[1])), None
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            session.close_all()
            return
        status, answer = "ok", None
        try:
            request = cloudpickle.loads(message)
            if callable(request):
                measure = request()
            elif measure:
                answer = record.plain(measure(request))
        except Exception as error:
            status = status_of(error)
            answer = one_line(error)
        pipe.send((status, answer, session.Session.latest_device))


def health_check(device: str) -> None:
    """Open the device and add two small tensors."""
    with session.open_session(device) as opened:
        x = np.ones((32, 32), np.float32)
        if not np.array_equal(arrays.to_numpy(opened.capture(lambda a: a + a, x).replay()), 2 * x):
            raise WorkbenchError("one and one did not make two")
