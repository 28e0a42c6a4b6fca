"""One user of a device at a time.

`flock` on a read-only descriptor holds between users, passes to workers with the descriptor, and is released by the
operating system when the last of them dies.
"""

import contextlib
import fcntl
import json
import os
import re
import time
import weakref
from pathlib import Path

import psutil

from workbench import progress
from workbench.errors import WorkbenchError, one_line

INHERITED = "WORKBENCH_INHERITED_LOCKS"  # JSON: path to descriptor, set for workers


class Lock:
    """Held until the last reference in the process is dropped, so that a kernel never waits on itself."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        weakref.finalize(self, os.close, fd)


_held: weakref.WeakValueDictionary[str, Lock] = weakref.WeakValueDictionary()


def folder() -> Path:
    return Path(os.environ.get("WORKBENCH_LOCK_DIR") or "/tmp/device-workbench-locks").expanduser()


def path_of(key: str) -> Path:
    shared = os.environ.get("WORKBENCH_LOCK_FILE")
    return (Path(shared).expanduser() if shared else folder() / f"{key}.lock").absolute()


def descriptors() -> dict[str, int]:
    return {path: lock.fd for path, lock in _held.items()}


def acquire(key: str) -> Lock | None:
    if os.environ.get("WORKBENCH_LOCK") == "external":
        return None
    path = path_of(key)
    lock = _held.get(str(path))
    if lock is None:
        fd = _inherited(path) or _open(path)
        try:
            _wait(fd, key, path)
        except BaseException:
            os.close(fd)
            raise
        lock = _held[str(path)] = Lock(fd)
    return lock


def holder(path: Path) -> str | None:
    """Who holds the lock on `path`, as user, pid and command."""
    try:
        pattern = re.compile(rf"^(?:lock:\s*)?\d+: FLOCK\s+\w+\s+\w+\s+(-?\d+) \w+:\w+:{path.stat().st_ino} ", re.M)
        pids = [int(pid) for pid in pattern.findall(Path("/proc/locks").read_text())]
    except OSError:
        return None
    if not any(pid > 0 and psutil.pid_exists(pid) for pid in pids):
        # The process that took it has ended, as `flock 9` in a script does; another has the descriptor.
        pids = []
        for info in Path("/proc").glob("[0-9]*/fdinfo/*"):
            with contextlib.suppress(OSError):
                pids += [int(info.parts[2])] if pattern.search(info.read_text()) else []
    for pid in pids:
        with contextlib.suppress(psutil.Error, ValueError):
            process = psutil.Process(pid)
            owner = process.parent() if "ipykernel_launcher" in process.cmdline() else None  # says more than a kernel
            command = one_line(" ".join((owner or process).cmdline()), 200)
            return f"{process.username()}, pid {pid}, " + (f"a kernel of pid {owner.pid}: " if owner else "") + command
    return None


def _inherited(path: Path) -> int | None:
    fd = json.loads(os.environ.get(INHERITED, "{}")).get(str(path))
    with contextlib.suppress(OSError):
        if fd is not None and os.path.samestat(os.fstat(fd), path.stat()):
            return os.dup(fd)
    return None


def _open(path: Path) -> int:
    try:
        if not path.parent.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(PermissionError):  # another user made it first
                path.parent.chmod(0o1777)
        with contextlib.suppress(FileExistsError):
            fd = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
            os.fchmod(fd, 0o644)  # whatever the umask, every user must be able to open it
            return fd
        return os.open(path, os.O_RDONLY)
    except OSError as error:
        raise WorkbenchError(f"cannot open the lock {path}: {error.strerror}; set WORKBENCH_LOCK_DIR") from None


def _wait(fd: int, key: str, path: Path) -> None:
    setting = os.environ.get("DEVICE_LOCK_TIMEOUT") or "600"
    try:
        timeout = max(0.0, float(setting))
    except ValueError:
        raise WorkbenchError(f"DEVICE_LOCK_TIMEOUT={setting!r} is not a number of seconds") from None
    deadline, announced = time.monotonic() + timeout, False
    while True:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        late = time.monotonic() >= deadline
        if late or not announced:
            state = f"the lock on {key} is held by {holder(path) or 'a process that is not visible from here'}"
            if late:
                raise WorkbenchError(f"{state}; gave up after {timeout:g} s (DEVICE_LOCK_TIMEOUT)")
            progress.say(f"waiting up to {timeout:g} s: {state}")
            announced = True
        time.sleep(0.05)
