"""Open a profiler's file, gzipped or not, and tell which kind it is."""

import contextlib
import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from workbench.core import timeline
from workbench.core.errors import WorkbenchError

MAX_JSON_BYTES = 512 << 20  # unpacked; it takes about eight times that in memory
GZIP = b"\x1f\x8b"
FOREIGN = {
    b"PK\x03\x04": "a zip archive or a workbook: unpack it, or save it as CSV",
    b"SQLite format": "an SQLite database, as Nsight Systems exports, which cannot be read here",
    b"NVIDIA Tegra Profiler": "a report of Nsight Systems, which cannot be read here",
}


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Give the file's unpacked bytes."""
    try:
        with path.open("rb") as raw:
            packed = raw.peek(2).startswith(GZIP)
            yield gzip.GzipFile(fileobj=raw) if packed else raw  # type: ignore[misc]
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise WorkbenchError(f"{path} is cut short or damaged: its gzip stream does not end as it should") from None
    except OSError as error:
        raise WorkbenchError(f"cannot read {path}: {error.strerror}") from None


def is_json(path: Path) -> bool:
    """Tell JSON from a table. What is plainly neither is refused."""
    with opened(path) as file:
        head = file.read(4096)
    for start, what in FOREIGN.items():
        if head.startswith(start):
            raise WorkbenchError(f"{path} is {what}")
    text = head.decode(json.detect_encoding(head), errors="replace").lstrip()
    if not text:
        raise WorkbenchError(f"{path} is empty")
    if path.name.endswith(".xplane.pb"):
        raise WorkbenchError(f"{path} is XProf's own format: give the trace.json.gz that JAX wrote beside it")
    if "\0" in text:
        raise WorkbenchError(f"{path} is a binary file, and no profile that can be read here")
    return text[0] in "{["


class Contents(NamedTuple):
    """A JSON file. Most are in Chrome's trace format."""

    events: list[dict[str, Any]]  # those that have a duration
    others: list[dict[str, Any]]  # the names of threads, or rows that are no events
    fields: dict[str, Any]  # what stands beside them


def read_json(path: Path) -> Contents:
    try:
        data = json.loads(_text(path), strict=False)  # torch does not escape the control characters in a name
    except json.JSONDecodeError as error:
        ends_early = error.pos >= len(error.doc.rstrip()) - 8 or error.msg.startswith("Unterminated")
        cause = "is cut short" if ends_early else f"is not valid JSON ({error.msg})"
        raise WorkbenchError(f"{path} {cause}, at line {error.lineno:,}") from None
    except RecursionError:
        raise WorkbenchError(f"{path} is JSON, but no trace: it is nested too deeply") from None
    fields = data if isinstance(data, dict) else {"traceEvents": data}
    events = fields.pop("traceEvents", [] if fields.get("schema") == timeline.SCHEMA else None)
    if "Layers" in fields:
        raise WorkbenchError(f"{path} is trtexec's layer information, which has no times: give that of --exportProfile")
    if not isinstance(events, list):
        raise WorkbenchError(f"{path} is JSON, but no trace: it has no traceEvents")
    rows = [row for row in events if isinstance(row, dict)]
    if rows and "latencyMs" in rows[0]:
        raise WorkbenchError(f"{path} is from trtexec's --exportTimes, and has no layers: give that of --exportProfile")
    timed = [row for row in rows if row.get("ph") == "X"]
    return Contents(timed, [row for row in rows if row.get("ph", "M") == "M"], fields)


def _text(path: Path) -> str:
    with opened(path) as file:
        raw = b"" if path.stat().st_size > MAX_JSON_BYTES else file.read(MAX_JSON_BYTES + 1)
    if max(len(raw), path.stat().st_size) > MAX_JSON_BYTES:
        raise WorkbenchError(f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MiB unpacked: profile fewer steps")
    return raw.decode(json.detect_encoding(raw), errors="replace")
