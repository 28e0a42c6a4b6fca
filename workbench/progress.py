"""Progress that reaches the reader: the terminal when headless, the cell in JupyterLab."""

import operator
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

HANDOFF = "WORKBENCH_HANDOFF"  # set for a headless kernel: the file through which it tells the engine its run folder
_bars: weakref.WeakSet[Any] = weakref.WeakSet()


def _stream() -> TextIO:
    # Under papermill sys.stderr ends in the notebook; descriptor 2 is still the terminal.
    return sys.__stderr__ if HANDOFF in os.environ and sys.__stderr__ else sys.stderr


def say(text: str) -> None:
    print(text, file=_stream(), flush=True)


def track(items: Iterable[Any], label: str, total: int | None = None) -> Iterator[Any]:
    """The items, under a tqdm bar; in a log it is redrawn only every ten seconds."""
    from tqdm import tqdm

    stream, total = _stream(), total or operator.length_hint(items)
    interval = 10 if stream is sys.__stderr__ and not stream.isatty() else 1
    options = {"mininterval": interval, "miniters": 0, "smoothing": 0, "delay": 1, "ncols": 100}
    with tqdm(desc=label, total=total, file=stream, **options) as bar:
        _bars.add(bar)
        for item in items:
            yield item
            bar.update()


def tick() -> None:
    """Keep the bars' clocks running during one long item. No thread does this, as it would disturb a timing."""
    for bar in _bars:
        bar.update(0)
