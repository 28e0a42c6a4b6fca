"""From any profiler's file to a `Timeline` with its device's ceilings."""

import contextlib
import dataclasses
import gc
from collections.abc import Iterator, Sequence
from pathlib import Path

from workbench.core import roofline
from workbench.core.errors import RunWarning, WorkbenchError, one_line, require
from workbench.core.roofline import Card
from workbench.core.timeline import SCHEMA, Timeline
from workbench.profiles import ort, profile_files, tensorrt, xla
from workbench.profiles.passes import EVERY
from workbench.profiles.tt import ops_csv, parts
from workbench.profiles.tt import timeline as tt_timeline


def of_file(
    path: Path,
    card: Card | None,
    step: int | str | None,
    signposts: str | Sequence[str],
    trace: int | str | None,
    replay: int | str,
) -> Timeline:
    names = [signposts] if isinstance(signposts, str) else list(signposts)
    if not profile_files.is_json(path):
        return _of_ops_csv(path, card, step, names, None if trace is None else str(trace), str(replay))
    if (names, trace, replay) != ([parts.AUTO], None, parts.AUTO):
        raise WorkbenchError(f"signposts, trace and replay are for Tenstorrent's CSV: choose a pass of {path} by step")
    timeline = _of_json(path, step)
    device = timeline.device
    if timeline.ceilings and card is None:  # one that was saved here
        return timeline
    if card is not None and card.kind != device.kind:
        raise WorkbenchError(f"{path} was taken on {device.name}, and target is {card.name}: wb.predict is for that")
    if timeline.measured_by in (tensorrt.SOURCE, xla.SOURCE):
        text = f"{timeline.measured_by} records no shapes, and so there are no floors"
        named = dataclasses.replace(device, name=card.name) if card else device
        warnings = list(dict.fromkeys([*timeline.warnings, RunWarning("no_floor", text)]))
        return dataclasses.replace(timeline, device=named, warnings=warnings)
    own = roofline.card_of(device.name, device.kind)
    if card is not None and own is not None and card.name != own.name:
        text = f"the floors are those of {card.name}, and the profile was taken on {device.name}"
        timeline.warnings.append(RunWarning("parameter", text))
    if sheet := card or own:
        return dataclasses.replace(timeline, ceilings=sheet.ceilings())
    text = f"there is no data sheet for {device.name}, and so no floor: add one to params/devices/, and set target"
    return dataclasses.replace(timeline, warnings=[*timeline.warnings, RunWarning("no_floor", text)])


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """The collector would go through millions of events again and again, and find no garbage."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_no_collections()
def _of_json(path: Path, step: int | str | None) -> Timeline:
    events, others, fields = profile_files.read_json(path)
    try:
        if fields.get("schema") == SCHEMA:
            return Timeline.from_json(fields)
        if tensorrt.is_profile(others):
            return tensorrt.read(others, str(path), step)
        if xla.is_profile(others):
            return xla.read(events, others, str(path), step)
        if ort.is_profile(events):
            return ort.read(events, str(path), step)
        return require("workbench.profiles.torch.trace_file", "torch").read(events, fields, str(path), step)
    except WorkbenchError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise WorkbenchError(
            f"{path} has an event that its profiler would not write ({one_line(error, 100)})"
        ) from error


def passes_of_ops_csv(path: Path, target: Card | None) -> Iterator[Timeline]:
    """Give each part of a Tenstorrent profile that may be one pass, the latest first."""
    file = ops_csv.read(path)
    for part in [*reversed(parts.alternatives(file)), parts.select(file, [parts.WHOLE])]:
        yield tt_timeline.timeline_of(part, file, target)


def _of_ops_csv(
    path: Path, target: Card | None, step: int | str | None, signposts: list[str], trace: str | None, replay: str
) -> Timeline:
    file = ops_csv.read(path)
    window = int(str(step)) if str(step).isdecimal() else None
    if str(step).lower() == EVERY:
        signposts = [parts.WHOLE]
    elif step is not None and window is None:
        if signposts != [parts.AUTO]:
            raise WorkbenchError(f"step={step} names a signpost: give that or signposts, not both")
        signposts = parts.around(file, str(step))
    return tt_timeline.timeline_of(parts.select(file, signposts, window, trace, replay), file, target)
