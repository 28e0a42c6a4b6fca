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
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from workbench.core import arrays, kept
from workbench.core.errors import RunWarning, WorkbenchError, one_line
from workbench.core.host import files, provenance

SCHEMA = "workbench-run/1"
ROW_STATUSES = ("ok", "rejected", "skipped", "wrong", "undecided", "error", "timeout")
FAILING = ("wrong", "undecided", "error", "timeout")
NO_NAMES = ("status", "reason", "clock", "numerics", "binds", "floor_device", "floor_source")
PACKAGES = "device-workbench numpy torch triton jax ttnn onnxruntime onnxruntime-gpu papermill".split()

Record = dict[str, Any]
Row = dict[str, Any]


class _Row(pydantic.BaseModel, strict=True):
    status: str
    median_ms: float | None = None
    samples_ms: list[float] | None = None
    rounds_ms: list[pydantic.PositiveFloat] | None = None


class _Stored(pydantic.BaseModel, strict=True):
    """What readers rely on. Any other field passes through."""

    study: str
    status: str
    params: dict[str, Any]
    device: dict[str, Any]
    rows: list[_Row]
    started: str = ""
    finding: str | None = None
    implementation: str | None = None
    weights: str | None = None
    environment: dict[str, Any] = {}
    summary: dict[str, Any] = {}
    work: dict[str, Any] = {}
    row_key: list[str] = []
    warnings: list[str] = []
    outputs: dict[str, dict[str, Any]] = {}


def time_ms(row: Row) -> float | None:
    """The time that a row is compared by."""
    for name, scale in (("median_ms", 1), ("p50_ms", 1), ("ms_per_tick", 1), ("us", 1e-3), ("device_us", 1e-3)):
        if isinstance(row.get(name), int | float) and row[name] > 0:
            return row[name] * scale
    return None


def failed(rows: Sequence[Row]) -> list[Row]:
    """Return the rows that fail a run. A sweep's variants are `optional`, as long as one of them is right."""
    has_right_variant = any(row.get("optional") and row["status"] == "ok" for row in rows)
    return [row for row in rows if row["status"] in FAILING and not (row.get("optional") and has_right_variant)]


def plain(value: Any) -> Any:
    """`value` as strict JSON holds it: NaN and infinity become null."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, str | int | kept.Outputs):  # a run moves outputs from a row to a file
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain(dataclasses.asdict(value))
    return plain(arrays.to_numpy(value).tolist()) if arrays.is_tensor(value) else str(value)


def label(row: Mapping[str, Any], key: Sequence[str]) -> str:
    """Name a row by the fields of `key`, as in "eager, batch 8"."""
    values = {name: row[name] for name in key if row.get(name) is not None}
    if values.get("numerics") == "native":  # only an emulation needs saying
        del values["numerics"]
    return ", ".join(value if isinstance(value, str) else f"{name} {value}" for name, value in values.items())


def by_label(rows: list[Row], key: Sequence[str]) -> dict[str, Row]:
    """Name each row. One with no field of the key is known by its text fields, and then by its order."""
    labelled: dict[str, Row] = {}
    for row in rows:
        texts = [name for name, value in row.items() if isinstance(value, str) and name not in NO_NAMES]
        name = stem = label(row, key) or label(row, texts) or "row"
        count = 1
        while name in labelled:
            count += 1
            name = f"{stem} #{count}"
        labelled[name] = row
    return labelled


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
        "commit": provenance.git_commit(Path(__file__)),
        "versions": versions,
    }


class Writer:
    """Writes a run's record.json and rows.csv. It keeps each row's text, so that adding a row encodes only that one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._forget()

    def _forget(self) -> None:
        self.last: Row | None = None
        self.count = 0
        self.columns: list[str] = []
        self.json_rows = bytearray()
        self.csv_rows = bytearray()

    def save(self, record: Record) -> None:
        self._forget()
        self.save_added(record)

    def save_added(self, record: Record) -> None:
        """As `save`, where no row that is already written has been edited."""
        rows = record["rows"]
        same_start = 0 < self.count <= len(rows) and rows[self.count - 1] is self.last
        if not same_start or any(row.keys() - self.columns for row in rows[self.count :]):
            self._forget()
            self.columns = _columns(rows)
        for row in rows[self.count :]:
            self.json_rows += b",\n  " if self.count else b"\n  "
            values = plain(row)
            self.json_rows += json.dumps(values, allow_nan=False).encode()
            self.csv_rows += _csv_line(map(values.get, self.columns)).encode(errors="backslashreplace")
            self.last = row
            self.count += 1

        head = {name: value for name, value in record.items() if name != "rows"}
        if "warning_kinds" not in head:  # a stored record has them; a live one has them on its warnings
            head["warning_kinds"] = [RunWarning.kind_of(text) for text in record["warnings"]]
        opening = json.dumps(plain(head), indent=1, allow_nan=False).removesuffix("\n}") + ',\n "rows": ['
        files.write_atomic(self.folder / "record.json", opening.encode() + self.json_rows + b"\n ]\n}\n")
        header = _csv_line(self.columns).encode(errors="backslashreplace")
        files.write_atomic(self.folder / "rows.csv", header + self.csv_rows)


def save(folder: Path, record: Record) -> None:
    Writer(folder).save(record)


def load(path: Path) -> Record:
    """The record of a run folder, or a record.json."""
    path = path / "record.json" if path.is_dir() else path
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        if path.is_file() and path.suffix != ".json":
            raise WorkbenchError(f"{path} is not a run: give its folder, or its record.json") from None
        raise WorkbenchError(
            f"cannot read {path}: {one_line(getattr(error, 'strerror', None) or str(error))}"
        ) from None
    if not isinstance(record, dict) or record.get("schema") != SCHEMA:
        raise WorkbenchError(f"{path} is not a {SCHEMA} record")
    try:
        checked = _Stored.model_validate(record)
    except pydantic.ValidationError as error:
        raise WorkbenchError(f"{path} is damaged: {files.explain(error)}") from None
    return {name: getattr(checked, name) for name in _Stored.model_fields.keys() - record.keys()} | record


def to_csv(rows: list[Row]) -> str:
    columns = _columns(rows)
    return _csv_line(columns) + "".join(_csv_line(map(row.get, columns)) for row in rows)


def _columns(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _csv_line(values: Iterable[Any]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(map(_csv_cell, values))
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        value = json.dumps(value)
    # A spreadsheet would run such text as a formula.
    if isinstance(value, str) and (value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\r")):
        return f"'{value}"
    return value
