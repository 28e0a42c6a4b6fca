"""The ops_perf_results CSV that tt-metal's profiler writes."""

import csv
import math
from collections.abc import Iterator
from pathlib import Path

from workbench import roofline
from workbench.errors import WorkbenchError

OP, DURATION, GAP = "OP CODE", "DEVICE KERNEL DURATION [ns]", "OP TO OP LATENCY [ns]"
TRACE, REPLAY = "METAL TRACE ID", "METAL TRACE REPLAY SESSION ID"
FAMILIES = {"wormhole", "blackhole"}
MAX_BYTES = 1 << 30


def replays(path: Path, card: roofline.Card) -> list[list[tuple[str, float, float]]]:
    """Each trace replay's ops, as name, start and end in µs. In a file with no replay, all ops count as one."""
    if card.kind != "tt":
        raise WorkbenchError(f"ops_csv needs target to be the Tenstorrent card that was profiled, not {card.name}")
    found: dict[tuple[str, ...], list[tuple[str, float, float]]] = {}
    for number, row in enumerate(_rows(path), 2):
        if DURATION not in row:  # a signpost, an op on the host, or one that was only being captured
            continue
        family = row.get("DEVICE ARCH", "").lower().partition("_")[0]
        if {family, card.name.lower().partition(" ")[0]} == FAMILIES:
            raise WorkbenchError(f"{path} is a {family} card's, and target is {card.name}: set target to that card")
        try:
            duration, gap = float(row[DURATION]) / 1e3, float(row.get(GAP, 0)) / 1e3
        except ValueError:
            duration = gap = math.nan
        if not (duration > 0 and math.isfinite(duration + gap)):
            raise WorkbenchError(f"{path}, row {number}: {DURATION} and {GAP} must be numbers, the first above 0")
        key = (row.get("DEVICE ID", ""), *((row.get(TRACE, ""), row[REPLAY]) if REPLAY in row else ()))
        spans = found.setdefault(key, [])
        start = spans[-1][2] + gap if spans else 0.0  # the first op's gap is the host's wait before the replay
        spans.append((row.get(OP, ""), start, start + duration))
    if not found:
        raise WorkbenchError(f"{path} has no device times: profile with python -m tracy -r")
    return [spans for key, spans in found.items() if len(key) > 1] or list(found.values())


def _rows(path: Path) -> Iterator[dict[str, str]]:
    """The cells that hold something. A spreadsheet may have saved the file with another encoding or separator."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise WorkbenchError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB: profile fewer replays")
        with path.open("rb") as raw:
            encoding = "utf-16" if raw.read(2) in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        with path.open(encoding=encoding, errors="replace", newline="") as text:
            first = text.readline()
            separator = max(",;\t", key=first.count)
            header = [name.strip() for name in next(csv.reader([first], delimiter=separator), [])]
            if missing := [name for name in (OP, DURATION, GAP) if name not in header]:
                raise WorkbenchError(f"{path} is not the profiler's ops_perf_results CSV: it has no {missing[0]}")
            for line in csv.reader(text, delimiter=separator):
                cells = zip(header, map(str.strip, line), strict=False)
                yield {name: value for name, value in cells if value not in ("", "-")}
    except (OSError, csv.Error) as error:
        raise WorkbenchError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
