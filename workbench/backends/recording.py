"""The values that a port makes in one run. Listing them is a back end's one duty in a check."""

import dataclasses
import itertools
import linecache
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

LIBRARIES = frozenset(("workbench", "torch", "torchao", "jax", "jaxlib", "ttnn", "numpy", *sys.stdlib_module_names))
CALLERS = ("workbench.backends.torch.adapter", "workbench.backends.function")  # outside these, no code is the model's


@dataclasses.dataclass(eq=False)
class Value:
    data: np.ndarray
    where: str = ""  # file.py:line, or a graph's node
    taps: list[str] = dataclasses.field(default_factory=list)  # the reference's names that the port gives it, as hints
    module: str = ""  # of the reference, where a graph has kept that: a weaker hint
    in_float32: bool = False  # its op rounds no more than float32 does, whatever the port's format
    fidelity: str | None = None  # of its op, on Tenstorrent


def package_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def running_line() -> str:
    """Return the innermost line of the model's own code that is running, if there is one."""
    return next(_running_lines(), "")


def running_place() -> str:
    return place_of(_running_lines())


def place_of(lines: Iterable[str]) -> str:
    """Give the innermost line with its caller's, since a helper such as `linear` serves every layer."""
    inner, *callers = [*itertools.islice(lines, 2)] or [""]
    return f"{inner} (from {callers[0]})" if callers else inner


def _running_lines() -> Iterator[str]:
    frame: types.FrameType | None = sys._getframe(1)
    while frame and package_of(frame) == "workbench":
        frame = frame.f_back
    while frame and frame.f_globals.get("__name__") not in CALLERS:
        if frame.f_code.co_filename.startswith("<eval_with_key>"):  # the code of an fx graph has a line for each node
            yield linecache.getline(frame.f_code.co_filename, frame.f_lineno).partition(" = ")[0].strip()
            return
        if package_of(frame) not in LIBRARIES:
            yield f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        frame = frame.f_back
