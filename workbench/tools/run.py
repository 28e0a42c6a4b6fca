"""usage: workbench run STUDY [-f PARAMS.yaml] [--name value | --flag] ... [--on HOST[,HOST]] [--hosts HOSTS.yaml]
       workbench run SUITE.yaml [--name value] ... [--on HOST[,HOST]] [--hosts HOSTS.yaml]

STUDY is a notebook's name or path. Each of its parameters is a flag; `workbench run STUDY --help` lists them.
HOST is a name from params/hosts.yaml or your ssh config, or slurm, or local.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench.core.errors import WorkbenchError, nearest
from workbench.core.host import files, settings
from workbench.runner import parameters


def main(words: Sequence[str]) -> int:
    wants_help, is_suite = bool({"-h", "--help"} & set(words)), bool(words) and words[0].endswith((".yaml", ".yml"))
    if not words or words[0].startswith("-") or (is_suite and wants_help):
        print(f"{__doc__}\nStudies: {', '.join(studies())}")
        return 0 if wants_help else 2
    if wants_help:
        cells = _read(find_notebook(words[0]))["cells"]
        print(*("".join(cell["source"]) for cell in cells if "parameters" in cell["metadata"].get("tags", ())))
        return 0
    given = parse_flags(words[1:])
    if is_suite or "on" in given:
        return _run_on_hosts(words[0], is_suite, given)
    from workbench.runner.jupyter import engine

    engine.run_notebook(find_notebook(words[0]), given)
    return 0


def _run_on_hosts(target: str, is_suite: bool, given: dict[str, Any]) -> int:
    from workbench.report import runs
    from workbench.runner.remote import client, hosts, suite

    for flag in ("on", "hosts", "out"):
        if given.get(flag) in (True, ""):
            raise WorkbenchError(f"--{flag} needs a value")
    on, hosts_file = given.pop("on", None), given.pop("hosts", None)
    plan = suite.read(settings.find(target)) if is_suite else suite.Suite(runs=[suite.Entry(study=target)])
    out, jobs = given.pop("out", None) or plan.params.pop("out", None), []
    for host, study, values, label in suite.expand(plan, on and list(dict.fromkeys(settings.split(on)))):
        notebook = find_notebook(study)
        known = [*parameters.declared(_read(notebook)), "rounds"]  # a misspelling stops everything before it starts
        values = parameters.check_names(values, known) | parameters.check_names(given, known)
        jobs.append(client.RemoteJob(host, notebook, values, label))
    found = hosts.find([job.host for job in jobs], hosts_file and settings.find(hosts_file))
    client.Client(found, settings.find(out) if out else runs.default_root(), loose_files=bool(out)).run_all(jobs)
    print(suite.table([suite.outcome(job) for job in jobs]))
    return int(any(job.error for job in jobs))


def _read(notebook: Path) -> dict[str, Any]:
    content = files.read_data(notebook, dict[str, Any])
    if "cells" not in content:
        raise WorkbenchError(f"{notebook} is not a notebook")
    return content


def studies() -> dict[str, Path]:
    return files.catalogue("notebooks", "*.ipynb")


def find_notebook(study: str) -> Path:
    if study.endswith(".ipynb"):
        return Path(study).expanduser()
    try:
        return studies()[settings.match(study, studies())]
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
