"""What a run needs from the Jupyter kernel that it is in."""

import ctypes
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench import progress, session

if TYPE_CHECKING:
    from workbench.run import Run

STUDY = "WORKBENCH_STUDY"  # set for a headless kernel: the notebook's name, which a kernel cannot find out
PR_SET_PDEATHSIG = 1

_watcher: "Watcher | None" = None


def shell() -> Any:
    found = sys.modules["IPython"].get_ipython() if "ipykernel" in sys.modules else None
    return found if hasattr(found, "kernel") else None


def headless() -> bool:
    return progress.HANDOFF in os.environ and shell() is not None


def notebook_path() -> Path | None:
    """JupyterLab tells its kernels; papermill does not."""
    path = Path(Path(os.environ.get("JPY_SESSION_NAME", "")).name)
    return path if shell() and not headless() and path.suffix == ".ipynb" and path.is_file() else None


def study_name() -> str | None:
    path = notebook_path()
    return os.environ.get(STUDY) if headless() else path.stem if path else None


def die_with_parent() -> None:
    """Otherwise a process stuck in native code outlives a killed parent, and keeps the lock."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def attach(run: "Run[Any]") -> None:
    """Make `run` the kernel's current one. Starting a notebook again gives up the run before."""
    global _watcher
    if shell() is None:
        return
    if _watcher:
        _watcher.run.abandon()
    _watcher = _watcher or Watcher()
    _watcher.follow(run)
    if headless():
        die_with_parent()
        Path(os.environ[progress.HANDOFF]).write_bytes(os.fsencode(run.folder))


def cells_that_ran() -> dict[str, Any] | None:
    return (
        _watcher.transcript.notebook(notebook_path(), _watcher.run.record) if _watcher and _watcher.transcript else None
    )


class Watcher:
    """Gives the device back when a headless cell fails, or any cell is interrupted. A typo costs nothing."""

    def __init__(self) -> None:
        from workbench.jupyter.transcript import Transcript

        self.transcript = None if headless() else Transcript(shell())
        shell().events.register("post_run_cell", self.after_cell)

    def follow(self, run: "Run[Any]") -> None:
        self.run, self.reported = run, None
        if self.transcript:
            self.transcript.restart()

    def after_cell(self, result: Any) -> None:
        if result and not result.success and (headless() or isinstance(result.error_in_exec, KeyboardInterrupt)):
            self.run.close()
            session.close_all()
        if self.transcript and self.run.record.get("finished") != self.reported:  # now with the last cell's output
            self.reported = self.run.record["finished"]
            self.run.write_report()
