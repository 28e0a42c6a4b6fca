"""Finding the user's own implementation, and saying which one it is."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from workbench.core.errors import WorkbenchError, one_line
from workbench.core.host.provenance import git_commit
from workbench.runner import imports
from workbench.runner.parameters import Live


def load(spec: str) -> Callable[..., Any]:
    """The factory that `package.module:factory` or `path/to/file.py:factory` names.

    Two folders may hold files of the same names. Imports find those of the folder that was loaded from last.
    """
    if isinstance(spec, Live):
        return spec.value
    module, _, name = spec.strip().rpartition(":")
    if not module or not name.isidentifier():
        raise WorkbenchError(f"{spec!r} is not of the form package.module:factory")
    try:
        if module.endswith(".py"):
            return getattr(imports.from_file(Path(module).expanduser()), name)
        return getattr(imports.from_name(module), name)
    except Exception as error:
        raise WorkbenchError(f"cannot load {spec}: {one_line(error)}") from error


def require_members(port: object, names: Iterable[str], spec: str | None) -> None:
    """Refuse what a factory gave, if it lacks any of the methods or attributes that a study needs."""
    if missing := [name for name in names if not hasattr(port, name)]:
        raise WorkbenchError(f"the port {spec} gave a {type(port).__name__}, which has no {' or '.join(missing)}")


def describe(spec: str | None) -> str:
    """A record's `implementation`: builtin, or the port and its commit."""
    if spec is None:
        return "builtin"
    if isinstance(spec, Live):
        return spec[:]
    source = getattr(inspect.getmodule(load(spec)), "__file__", None)
    commit = source and git_commit(Path(source))
    return f"{spec}@{commit}" if commit else spec
