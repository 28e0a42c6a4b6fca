"""Which file a run came from, and the command that repeats it."""

import inspect
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from workbench.core import wording
from workbench.core.host import files

IN_A_CELL = " (in a cell)"  # ends the recorded value of a parameter that was a live object
WITHHELD = "…"  # in place of an argument that may be a secret
FLAG = re.compile(r"--[a-z][a-z_-]*|-[A-Za-z]")


class Source(TypedDict):
    file: str  # from the project's root, where it is inside the project
    commit: str | None
    argv: list[str] | None  # of a script; a notebook has its parameters
    about: str | None  # a script's docstring


def of_notebook(path: Path) -> Source:
    return {"file": from_root(path), "commit": git_commit(path), "argv": None, "about": None}


def of_script() -> Source | None:
    """None where the code is in no file, as at a prompt."""
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", None)
    if file is None or not Path(file).is_file():
        return None
    path = Path(file).absolute()
    start = ["-m", main.__spec__.name.removesuffix(".__main__")] if main.__spec__ else [from_root(path)]
    argv = [*start, *sys.argv[1:]]
    return {"file": from_root(path), "commit": git_commit(path), "argv": argv, "about": inspect.getdoc(main)}


def without_secrets(source: Source | None, params: Mapping[str, Any]) -> Source | None:
    """Keep the names of a script's flags, and only those values that are the run's own parameters."""
    if source is None or not source["argv"]:
        return source
    start = 2 if source["argv"][0] == "-m" else 1
    argv = source["argv"][:start]
    if Path(argv[-1]).name == "workbench":  # our own commands take no secret
        return source
    values = {_text(value) for value in params.values() if value is not None}
    flags = {_flag(name, True)[0] for name, value in params.items() if not isinstance(value, bool | None)}
    for word in source["argv"][start:]:
        name, equals, value = word.partition("=")
        if word in values or FLAG.fullmatch(word) or (argv[-1] in flags and not word.startswith("-")):
            argv.append(word)
        elif equals and FLAG.fullmatch(name):
            argv.append(word if name in flags or value in values else f"{name}={WITHHELD}")
        else:
            argv.append(WITHHELD)
    return {**source, "argv": argv}


def from_root(path: Path) -> str:
    path = path.absolute()
    root = files.project_root()
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def implementation(source: Source | None) -> str:
    """What a record calls the user's own code."""
    if source is None:
        return "unsaved code"
    return f"{source['file']}@{source['commit']}" if source["commit"] else source["file"]


def commit_of(record: Mapping[str, Any]) -> str | None:
    """Return the commit of the code under test: the workbench's for a built-in model, and otherwise the user's."""
    if record["implementation"] == wording.BUILTIN:
        return (record.get("environment") or {}).get("commit")
    return (record["implementation"] or "").partition("@")[2] or None


def command(record: Mapping[str, Any]) -> str | None:
    """The shell command that repeats a run from the project's root; None for code that is in no file."""
    source = without_secrets(record.get("source"), record["params"])  # an earlier release stored every argument
    if any(str(value).endswith(IN_A_CELL) for value in record["params"].values()):
        return None
    if source and source["argv"] is not None:
        return shlex.join(["python", *source["argv"]])
    notebook = record["study"]
    if source and Path(source["file"]).parts[-2:] != ("notebooks", f"{notebook}.ipynb"):
        notebook = source["file"]
    elif "source" in record and not source and notebook not in files.catalogue("notebooks", "*.ipynb"):
        return None
    words = ["workbench", "run", notebook]
    for name, value in record["params"].items():
        if value is not None and name not in ("out", "resume"):
            words += _flag(name, value)
    return shlex.join(words)


def _flag(name: str, value: object) -> list[str]:
    flag = f"--{name.replace('_', '-')}"
    if value is True:
        return [flag]
    text = _text(value)
    return [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def _text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def git_commit(file: Path) -> str | None:
    """The commit of the repository that tracks `file`, with -dirty if it has changes."""

    def git(*words: str) -> str:
        return subprocess.check_output(
            ["git", "--no-optional-locks", *words], cwd=file.parent, text=True, stderr=subprocess.DEVNULL, timeout=10
        )

    try:
        git("ls-files", "--error-unmatch", "--", file.name)
        changes = git("status", "--porcelain", "--untracked-files=no")  # describe --dirty would lock the user's index
        return git("rev-parse", "--short=12", "HEAD").strip() + ("-dirty" if changes else "")
    except (OSError, subprocess.SubprocessError):
        return None
