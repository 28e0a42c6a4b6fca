"""The lines at which torch code would wait for a GPU, found on any device."""

import sys
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# These give the host a value, or make a tensor whose size depends on values.
WAITING = set(
    """item tolist numpy cpu __bool__ __int__ __float__ __index__ __array__ __contains__ equal allclose is_nonzero
    nonzero argwhere masked_select unique unique_consecutive bincount""".split()
)


class Waits(TorchFunctionMode):
    """A tensor on the host may stand for one on the card, so each of them counts."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if _waits(name, args, kwargs or {}) and (line := _users_line(sys._getframe(1))):
            self.lines.append(line)
        return func(*args, **kwargs or {})


def _waits(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in ("__getitem__", "__setitem__"):
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        is_fill = name == "__setitem__" and not torch.is_tensor(args[2])  # which becomes masked_fill
        return not is_fill and any(torch.is_tensor(x) and x.dtype == torch.bool for x in indices)
    if name == "where":
        return len(args) + len(kwargs) == 1
    if name == "repeat_interleave":
        return torch.is_tensor(kwargs.get("repeats", args[:2][-1])) and "output_size" not in kwargs
    if name == "to":
        return any(isinstance(x, str) and x == "cpu" for x in (*args[1:], *kwargs.values()))
    return name in WAITING


def _users_line(frame: FrameType | None) -> str | None:
    """Name the innermost line outside torch and numpy. None if that is ours, as when a count reads a mask."""
    while frame and (_package(frame) in ("torch", "numpy") or frame.f_code.co_name == "__torch_function__"):
        frame = frame.f_back
    if frame is None or _package(frame) == "workbench":
        return None
    return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
