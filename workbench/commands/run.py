"""usage: workbench run STUDY [-f PARAMS.yaml] [--name value | --flag] ...

STUDY is a notebook's name or path. Each of its parameters is a flag; `workbench run STUDY --help` lists them.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench import files, parameters
from workbench.errors import WorkbenchError, nearest


def main(words: Sequence[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        print(f"{__doc__}\nStudies: {', '.join(studies())}")
        return 0 if words else 2
    path = find_notebook(words[0])
    if {"-h", "--help"} & set(words):
        cells = files.read_data(path, dict[str, Any])["cells"]
        print(*("".join(cell["source"]) for cell in cells if "parameters" in cell["metadata"].get("tags", ())))
        return 0
    from workbench import engine

    engine.run_notebook(path, parse_flags(words[1:]))
    return 0


def studies() -> dict[str, Path]:
    return files.catalogue("notebooks", "*.ipynb")


def find_notebook(study: str) -> Path:
    if study.endswith(".ipynb"):
        return Path(study).expanduser()
    try:
        return studies()[parameters.match(study, studies())]
    except WorkbenchError:
        raise WorkbenchError(f"unknown study {study}: {nearest(study, studies())}") from None


def parse_flags(words: Sequence[str]) -> dict[str, Any]:
    """`--name value`, `--name=value`, `--name 1 2 3` and bare `--flag`, over the values of any `-f` file."""
    groups: list[list[str]] = []
    for word in words:
        if re.match(r"--[a-zA-Z]|-[fp]$", word):
            groups.append(word.split("=", 1))
        elif groups:
            groups[-1].append(word)
        else:
            raise WorkbenchError(f"{word} is not a flag: write --name value")
    stored: dict[str, Any] = {}
    typed: dict[str, Any] = {}
    for flag, *values in groups:
        if flag in ("-f", "-p") and not values:
            raise WorkbenchError(f"{flag} needs a value")
        if flag == "-f":
            for value in values:
                stored |= files.read_data(Path(value).expanduser(), dict[str, Any])
        else:
            name = values.pop(0) if flag == "-p" else flag[2:]
            typed[name.replace("-", "_")] = values[0] if len(values) == 1 else values or True
    return {name.replace("-", "_"): value for name, value in stored.items()} | typed
