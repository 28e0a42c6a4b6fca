"""Finding the user's own implementation, and saying which one it is."""

import inspect
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from workbench import imports
from workbench.errors import WorkbenchError, one_line


def load(spec: str) -> Callable[..., Any]:
    """The factory that `package.module:factory` or `path/to/file.py:factory` names.

    Two folders may hold files of the same names. Imports find those of the folder that was loaded from last.
    """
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
    source = getattr(inspect.getmodule(load(spec)), "__file__", None)
    commit = source and git_commit(Path(source))
    return f"{spec}@{commit}" if commit else spec


def git_commit(file: Path) -> str | None:
    """The commit of the repository that tracks `file`, with -dirty if it has changes."""

    def git(*words: str) -> str:
        return subprocess.check_output(
            ["git", *words], cwd=file.parent, text=True, stderr=subprocess.DEVNULL, timeout=10
        )

    try:
        git("ls-files", "--error-unmatch", "--", file.name)
        return git("describe", "--always", "--dirty", "--abbrev=12", "--exclude=*").strip()
    except (OSError, subprocess.SubprocessError):
        return None
