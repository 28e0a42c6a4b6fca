"""A matrix of studies, parameters and hosts, and the one table that it ends with."""

import itertools
import math
from pathlib import Path
from typing import Annotated, Any

import pydantic

from workbench.core import record
from workbench.core.errors import WorkbenchError
from workbench.core.host import files
from workbench.core.host.settings import LIST, UNIQUE, Strict
from workbench.runner.remote.client import RemoteJob

MAX_RUNS = 1000
Hosts = Annotated[list[str], LIST, UNIQUE]
Values = Annotated[
    list[Any], pydantic.BeforeValidator(lambda v: v if isinstance(v, list) else [v]), pydantic.Field(min_length=1)
]


class Entry(Strict):
    study: str
    params: dict[str, Any] = pydantic.Field(default_factory=dict)
    matrix: dict[str, Values] = pydantic.Field(default_factory=dict)
    hosts: Hosts | None = None


class Suite(Strict):
    hosts: Hosts = pydantic.Field(default_factory=lambda: ["local"])
    params: dict[str, Any] = pydantic.Field(default_factory=dict)  # for every study
    runs: Annotated[list[Entry], pydantic.Field(min_length=1)]


def expand(suite: Suite, hosts: list[str] | None) -> list[tuple[str, str, dict[str, Any], str]]:
    """(host, study, parameters, label) for each run. `hosts` replaces the suite's own."""
    entries = [(entry, hosts or entry.hosts or suite.hosts) for entry in suite.runs]
    total = sum(len(names) * math.prod(map(len, entry.matrix.values())) for entry, names in entries)
    if total > MAX_RUNS:
        raise WorkbenchError(f"the suite has {total:,} runs; the limit is {MAX_RUNS:,}")
    runs = []
    for entry, names in entries:
        if "out" in entry.params | entry.matrix:
            raise WorkbenchError(f"{entry.study}: a suite has one out; give it in the top params, or as --out")
        for values, host in itertools.product(itertools.product(*entry.matrix.values()), names):
            point = dict(zip(entry.matrix, values, strict=True))
            label = " ".join(f"{name}={value}" for name, value in (entry.params | point).items())
            runs.append((host, entry.study, suite.params | entry.params | point, label))
    return runs


def outcome(job: RemoteJob) -> record.Row:
    run: record.Record = {"status": "failed", "device": {}, "rows": []}
    if job.folders:
        run = record.load(job.folders[0])
    times = [ms for row in run["rows"] if row["status"] == "ok" and (ms := record.time_ms(row))]
    return {
        "host": job.host,
        "study": job.notebook.stem if job.notebook else "",
        "params": job.label,
        "device": run["device"].get("name"),
        "status": "failed" if job.error and run["status"] == "ok" else run["status"],
        "rows": len(run["rows"]),
        "first row ms": float(f"{times[0]:.4g}") if times else None,
        "result": "; ".join(filter(None, [job.error, *map(str, job.folders)])),
    }


def table(rows: list[record.Row]) -> str:
    names = [name for name in rows[0] if any(row[name] not in (None, "") for row in rows)]
    lines = [names, *(["" if row[name] is None else str(row[name]) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def read(path: Path) -> Suite:
    return files.read_data(path, Suite)
