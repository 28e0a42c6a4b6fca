"""What a run needs from the Jupyter kernel that it is in. Outside a kernel, each function does the plain thing."""

import contextlib
import ctypes
import datetime
import html
import json
import os
import signal
import sys
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from workbench.core.host import progress, provenance
from workbench.core.host.progress import shell
from workbench.runner.jupyter import cells
from workbench.runner.jupyter.watcher import Watched, Watcher

NOTEBOOK = "WORKBENCH_NOTEBOOK"  # set for a headless kernel: the notebook's path, which a kernel cannot find out
SOURCE = "WORKBENCH_SOURCE"  # set where that notebook is a passing copy: the original's `Source`, as JSON
PR_SET_PDEATHSIG = 1

_watcher: Watcher | None = None


def headless() -> bool:
    return progress.HANDOFF in os.environ and shell() is not None


def interactive() -> bool:
    return shell() is not None and not headless()


def running_cell() -> tuple[str, str]:
    """Identify the running cell, and this execution of it. A script is one cell that runs once."""
    if shell() is None:
        return "", ""
    request = shell().kernel.get_parent()
    return request["metadata"].get("cellId") or request["content"].get("code", ""), request["header"]["msg_id"]


def notebook_path() -> Path | None:
    """The engine tells its kernels, and so does JupyterLab."""
    path = Path(Path(os.environ.get("JPY_SESSION_NAME", "")).name)  # the kernel runs in its notebook's folder
    if headless():
        path = Path(os.environ[NOTEBOOK])
    return path if shell() and path.suffix == ".ipynb" and path.is_file() else None


def source() -> provenance.Source | None:
    if shell() is None:
        return provenance.of_script()
    if headless() and SOURCE in os.environ:
        return json.loads(os.environ[SOURCE])
    path = notebook_path()
    return provenance.of_notebook(path) if path else None


def die_with_parent() -> None:
    """Otherwise a process stuck in native code outlives a killed parent, and keeps the lock."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def begin() -> None:
    """A run is about to start. The kernel's run before it is given up."""
    global _watcher
    if shell() is not None:
        _watcher = _watcher or Watcher(shell(), headless())
        _watcher.begin()


def parameters(values: Mapping[str, Any], fields: Sequence[str]) -> cells.Given:
    """Return the parameters among `values`, which may be all of the kernel's variables."""
    if _watcher is None or values is not shell().user_ns:
        return cells.Given(dict(values))
    saved = None
    if path := notebook_path():
        with contextlib.suppress(OSError, ValueError):
            saved = json.loads(path.read_bytes())
    history = shell().history_manager.input_hist_parsed
    return cells.parameters(values, fields, history, saved)


def attach(run: Watched, parameters: Mapping[str, Any]) -> None:
    """Make `run` the kernel's current one. `parameters` are the variables that it has taken."""
    if _watcher is None:
        return
    _watcher.follow(run, parameters)
    if headless():
        die_with_parent()
        Path(os.environ[progress.HANDOFF]).write_bytes(os.fsencode(run.folder))


def show(thing: object) -> None:
    """Display something under the running cell, if there is one."""
    if shell() is not None:
        from IPython.display import display

        display(thing)


def link(label: str, path: Path) -> None:
    """Say where a file is. JupyterLab opens a path that is relative to the notebook."""
    if shell() is None:
        progress.say(f"{label}: {path}")
        return
    from IPython.display import display

    target = urllib.parse.quote(os.path.relpath(path))
    shown = {"text/plain": f"{label}: {path}", "text/html": f'{label}: <a href="{target}">{html.escape(str(path))}</a>'}
    display(shown, raw=True, metadata={progress.MARK: True})


def is_of_an_earlier_run(when: datetime.datetime) -> bool:
    """Tell whether an earlier run of this kernel was the current one at that time."""
    return bool(_watcher and interactive() and _watcher.earlier and _watcher.earlier[0] < when < _watcher.earlier[1])


def cells_that_ran() -> dict[str, Any] | None:
    if _watcher and _watcher.transcript and _watcher.run:
        return _watcher.transcript.notebook(notebook_path(), _watcher.run.record)
    return None


class Stop(BaseException):
    """Ends Run All. A real SystemExit would make IPython warn, and tell the user how to quit."""

    def _render_traceback_(self) -> list[str]:
        return []


Stop.__name__ = "SystemExit"  # the one name that papermill takes for an early end, and not for a failure


def stop(finding: object) -> NoReturn:
    """Show the finding, and run nothing more."""
    if shell() is None:
        print(finding)
        raise SystemExit(0)
    show(finding)
    if interactive():  # JupyterLab would show even an empty traceback in its error band
        shell().set_custom_exc((Stop,), lambda *_, **__: [])
    raise Stop
