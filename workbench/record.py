"""The stored form of a run: record.json and rows.csv. docs/records.md describes it."""

import contextlib
import csv
import dataclasses
import getpass
import importlib.metadata
import io
import json
import math
import os
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench import arrays, files, ports
from workbench.errors import WorkbenchError, one_line

SCHEMA = "workbench-run/1"
ROW_STATUSES = ("ok", "rejected", "skipped", "wrong", "error", "timeout")
FAILING = ("wrong", "error", "timeout")
PACKAGES = "device-workbench numpy torch triton jax ttnn onnxruntime onnxruntime-gpu papermill".split()

Record = dict[str, Any]
Row = dict[str, Any]


def plain(value: Any) -> Any:
    """`value` as strict JSON holds it: NaN and infinity become null."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain(dataclasses.asdict(value))
    return plain(arrays.to_numpy(value).tolist()) if arrays.is_tensor(value) else str(value)


def label(row: Mapping[str, Any], key: Sequence[str]) -> str:
    """What tells a row from the others of its run; `key` is the record's `row_key`."""
    return " ".join(str(row[name]) for name in key if row.get(name) is not None)


def environment() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = str(os.getuid())
    return {
        "host": platform.node(),
        "user": user,
        "pid": os.getpid(),
        "platform": platform.platform(),
        "commit": ports.git_commit(Path(__file__)),
        "versions": versions,
    }


def save(folder: Path, record: Record) -> None:
    record = plain(record)
    files.write_atomic(folder / "record.json", json.dumps(record, indent=1, allow_nan=False) + "\n")
    files.write_atomic(folder / "rows.csv", to_csv(record["rows"]))


def load(path: Path) -> Record:
    """The record of a run folder, or a record.json."""
    path = path / "record.json" if path.is_dir() else path
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise WorkbenchError(
            f"cannot read {path}: {one_line(getattr(error, 'strerror', None) or str(error))}"
        ) from None
    if not isinstance(record, dict) or record.get("schema") != SCHEMA:
        raise WorkbenchError(f"{path} is not a {SCHEMA} record")
    shape = {"study": str, "status": str, "params": dict, "device": dict, "summary": dict, "rows": list}
    for name, kind in shape.items():
        if not isinstance(record.get(name), kind):
            raise WorkbenchError(f"{path} is damaged: it has no {name}")
    if not all(isinstance(row, dict) for row in record["rows"]):
        raise WorkbenchError(f"{path} is damaged: a row is not an object")
    return record


def to_csv(rows: list[Row]) -> str:
    def cell(value: Any) -> Any:
        value = json.dumps(value) if isinstance(value, list | dict) else value
        # A spreadsheet would run such text as a formula.
        formula = isinstance(value, str) and (value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\r"))
        return f"'{value}" if formula else value

    text = io.StringIO()
    names = list(dict.fromkeys(name for row in rows for name in row))
    csv.writer(text).writerows([map(cell, names), *([cell(row.get(name)) for name in names] for row in rows)])
    return text.getvalue()
