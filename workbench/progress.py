"""Progress that reaches the reader: the terminal when headless, the cell in JupyterLab."""

import os
import sys
from collections.abc import Iterable
from typing import Any, TextIO

HANDOFF = "WORKBENCH_HANDOFF"  # set for a headless kernel: the file through which it tells the engine its run folder


def _stream() -> TextIO:
    # Under papermill sys.stderr ends in the notebook; descriptor 2 is still the terminal.
    return sys.__stderr__ if HANDOFF in os.environ and sys.__stderr__ else sys.stderr


def say(text: str) -> None:
    print(text, file=_stream(), flush=True)


def track(items: Iterable[Any], label: str, total: int | None = None) -> Any:
    """A tqdm bar; in a log it is redrawn only every ten seconds."""
    from tqdm import tqdm

    stream = _stream()
    log = stream is sys.__stderr__ and not stream.isatty()
    return tqdm(items, label, total, file=stream, mininterval=10 if log else 0.3, delay=1, ncols=100)
