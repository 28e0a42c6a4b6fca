"""How fast is a port, how far is that from the floor, and is it still right?

The names here are the public interface. Each is imported on first use, so `import workbench` costs nothing.
"""

import importlib
from typing import Any

_MODULES = ("formats", "localise", "plots", "roofline")
_HOMES = {
    "Check": "accuracy",
    "check_close": "accuracy",
    "compare_traces": "interleave",
    "Note": "display",
    "table": "display",
    "WorkbenchError": "errors",
    "TensorSpec": "ops",
    "read_points": "models.points",
    "ListOf": "parameters",
    "Params": "parameters",
    "load_runs": "results.runs",
    "count": "devices.torch_count",
    "Run": "run",
    "start_run": "run",
    "Session": "session",
    "open_session": "session",
    "register_backend": "session",
    "run_sweep": "sweep",
    "Timing": "timing",
    "time_replays": "timing",
    "Trace": "trace",
}
__all__ = [*_MODULES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"workbench.{name}")
    if name in _HOMES:
        from workbench.errors import require

        return getattr(require(f"workbench.{_HOMES[name]}", "torch"), name)  # only `count` needs an extra
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
