"""The order in which a profile's rows ran, though a spreadsheet sorted them, or two files were joined."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from workbench.core.errors import RunWarning, WorkbenchError

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, slots=True)
class Placed(Generic[T]):
    """A row, with the cells that say when it ran. A time that it lacks is NaN."""

    row: T
    line: int
    host_ns: float  # in a trace replay, that of the capture
    cycle: float = math.nan  # on its own device's clock
    device: str = ""
    replay: str = ""
    call: str = ""


def as_run(rows: list[Placed[T]], path: Path, what: Callable[[T], Hashable]) -> tuple[list[T], list[RunWarning]]:
    """Return one profile's rows in running order. `what` tells whether two rows are the same op."""
    rows, warnings = _one_profile(rows, path, what)
    if any(row.replay for row in rows):
        rows = rows if _replays_in_order(rows) else _by_device_clock(rows, path)
    elif not _rises([row.host_ns for row in rows]):
        rows = _by_host_clock(rows, path)
    elif not _devices_in_order(rows) and len({row.host_ns for row in rows}) < len(rows):
        rows = _by_device_clock(rows, path)
    return [placed.row for placed in rows], warnings


def _one_profile(
    rows: list[Placed[T]], path: Path, what: Callable[[T], Hashable]
) -> tuple[list[Placed[T]], list[RunWarning]]:
    """A process numbers each call once, so a number that comes again is another profile's."""
    seen = set()
    for row in rows:
        key = (row.device, row.replay, row.call)
        if row.call and key in seen:
            break
        seen.add(key)
    else:
        return rows, []
    copies = max(collections.Counter((row.device, row.replay, row.call) for row in rows if row.call).values())
    names = [what(placed.row) for placed in rows]
    size = len(rows) // copies
    if names != names[:size] * copies:
        raise WorkbenchError(
            f"{path} joins two profiles, since its call counts start again at line {row.line}: give one"
        )
    text = f"the file joins {copies} profiles of the same ops, and only the first is read"
    return rows[:size], [RunWarning("profile", text)]


def _rises(times: Sequence[float]) -> bool:
    return all(a <= b for a, b in itertools.pairwise(time for time in times if not math.isnan(time)))


def _devices_in_order(rows: list[Placed[T]]) -> bool:
    cycles = collections.defaultdict(list)
    for row in rows:
        cycles[row.device].append(row.cycle)
    return all(map(_rises, cycles.values()))


def _replays_in_order(rows: list[Placed[T]]) -> bool:
    """Either clock will do: ops on two queues overlap on the device's, and replays share the host's times."""
    replays = collections.defaultdict(list)
    for row in rows:
        replays[row.device, row.replay].append(row)
    clocks = ([[row.host_ns for row in own], [row.cycle for row in own]] for own in replays.values())
    return all(any(_rises(times) for times in both if not all(map(math.isnan, times))) for both in clocks)


def _by_host_clock(rows: list[Placed[T]], path: Path) -> list[Placed[T]]:
    times = [(row.device, row.host_ns) for row in rows if not math.isnan(row.host_ns)]
    if len(set(times)) < len(times):  # a spreadsheet rounded them
        return _by_device_clock(rows, path)
    return sorted(rows, key=lambda row: math.inf if math.isnan(row.host_ns) else row.host_ns)


def _by_device_clock(rows: list[Placed[T]], path: Path) -> list[Placed[T]]:
    """Signposts have no place on a device's clock, so a file that has them cannot be put back in order."""
    if _devices_in_order(rows):
        return rows
    if any(isinstance(placed.row, str) for placed in rows):
        raise WorkbenchError(
            f"{path} has been sorted, and its times do not place its signposts: use the file as the profiler wrote it"
        )
    return sorted(rows, key=lambda row: math.inf if math.isnan(row.cycle) else row.cycle)
