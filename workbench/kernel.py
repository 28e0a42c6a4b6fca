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


def headless() -> bool:
    return progress.HANDOFF in os.environ and "ipykernel" in sys.modules


def die_with_parent() -> None:
    """Otherwise a process stuck in native code outlives a killed parent, and keeps the lock."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def attach(run: "Run[Any]") -> None:
    if not headless():
        return
    from IPython import get_ipython

    def close_on_error(result: Any) -> None:
        if not result.success:
            run.close()
            session.close_all()

    die_with_parent()
    Path(os.environ[progress.HANDOFF]).write_bytes(os.fsencode(run.folder))
    get_ipython().events.register("post_run_cell", close_on_error)


def cells_that_ran() -> dict[str, Any] | None:
    """The notebook of an interactive run."""
    return None
