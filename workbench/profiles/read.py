"""From a live model, or from any profiler's file, to a `Timeline` with its device's ceilings."""

import collections
import contextlib
import dataclasses
import gc
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from workbench.backends.adapter import Adapter
from workbench.core import roofline
from workbench.core.errors import RunWarning, WorkbenchError, one_line, require
from workbench.core.roofline import Card
from workbench.core.timeline import EVERY, SCHEMA, TimedOp, Timeline
from workbench.core.trace import Trace
from workbench.core.work import Work
from workbench.profiles import ort as onnx_profile
from workbench.profiles import profile_files
from workbench.profiles.tt import ops_csv, parts
from workbench.profiles.tt import timeline as tt_profile

# framework: the module whose `of_trace(trace, passes, budget_s)` gives a `Timeline`
PROFILERS = {"torch": "workbench.profiles.torch.live", "onnxruntime": "workbench.profiles.ort"}


def require_profiler(framework: str) -> Any:
    if framework == "ttnn":
        raise WorkbenchError("for a Tenstorrent card, run python -m tracy -r, and give its ops CSV to wb.read_profile")
    if framework not in PROFILERS:
        raise WorkbenchError(f"there is no profiler for {framework}: only torch and onnxruntime have one here")
    return require(PROFILERS[framework], framework)


def of_adapter(adapter: Adapter, passes: int, budget_s: float) -> tuple[Timeline, Work | None]:
    trace: Any = adapter.capture()
    if trace is None:
        raise WorkbenchError(f"{adapter.name} is emulated or dumped, so it has no time to profile")
    with contextlib.ExitStack() as stack:
        stack.callback(trace.release)
        stack.enter_context(trace.session.float32_products(adapter.dtype))
        work = adapter.count()
        timeline = _live(trace, passes, budget_s, work)
    return dataclasses.replace(timeline, warnings=adapter.notes + timeline.warnings), work


def of_trace(trace: Any, passes: int, budget_s: float) -> Timeline:
    timeline = _live(trace, passes, budget_s)
    if getattr(trace, "graph", None) is not None or getattr(trace, "cuda_graph", False):
        text = "the trace's function was profiled outside its graph, so the gaps are not those of a replay"
        warnings = [*timeline.warnings, RunWarning("profile", text)]
        timeline = dataclasses.replace(timeline, captured=True, warnings=warnings)
    return timeline


def _live(trace: Trace, passes: int, budget_s: float, work: Work | None = None) -> Timeline:
    session: Any = trace.session
    timeline = require_profiler(session.framework).of_trace(trace, passes, budget_s)
    if session.device.kind == "cuda" and timeline.device.kind == "cpu":
        raise WorkbenchError(
            f"the profiler saw no kernel on {session.device.name}: check that this user may profile it"
        )
    if work is not None:
        timeline = dataclasses.replace(timeline, ops=_completed(timeline.ops, work))
    # On a GPU the profiler stays attached, and rates that were measured now would be too low.
    card = roofline.card_of(session.device.name)
    ceilings = card.ceilings() if card else session.ceilings_for(Work([op.cost for op in timeline.ops if op.cost]))
    return dataclasses.replace(timeline, device=session.device, ceilings=ceilings)


def _completed(ops: list[TimedOp], work: Work) -> list[TimedOp]:
    """Take from the count what a trace lacks, as a packed weight's shape, where both have an op equally often."""
    counted = collections.defaultdict(list)
    for cost in work.costs:
        if not any(text.startswith(f"{cost.op} in ") for text in work.uncounted):
            counted[cost.op].append(cost)
    names = [op.op.rpartition("::")[2] for op in ops]
    calls = collections.Counter(names)
    upcoming = {name: iter(costs) for name, costs in counted.items() if len(costs) == calls[name]}
    completed = []
    for name, op in zip(names, ops, strict=True):
        same = next(upcoming[name]) if name in upcoming else None
        is_lacking = op.cost is None and same is not None and same.flops
        completed.append(dataclasses.replace(op, cost=same) if is_lacking else op)
    return completed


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
    own = roofline.card_of(device.name)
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
    events, fields = profile_files.read_trace(path)
    try:
        if fields.get("schema") == SCHEMA:
            return Timeline.from_json(fields)
        if onnx_profile.is_profile(events):
            return onnx_profile.read(events, str(path), step)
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
    card, doubts = tt_profile.card_of(file, target)
    whole = parts.select(file, [parts.WHOLE])
    for part in [*reversed(parts.alternatives(file)), whole]:
        timeline = tt_profile.timeline_of(part, card, file.worker_cores)
        yield dataclasses.replace(timeline, warnings=doubts + timeline.warnings)


def _of_ops_csv(
    path: Path, target: Card | None, step: int | str | None, signposts: list[str], trace: str | None, replay: str
) -> Timeline:
    if str(step).lower() == EVERY:
        signposts, step = [parts.WHOLE], None
    if step is not None and not str(step).isdecimal():
        raise WorkbenchError(f"step={step} does not exist: give a window's number, or all")
    file = ops_csv.read(path)
    card, doubts = tt_profile.card_of(file, target)
    part = parts.select(file, signposts, 1 if step is None else int(step), trace, replay)
    timeline = tt_profile.timeline_of(part, card, file.worker_cores)
    return dataclasses.replace(timeline, warnings=doubts + timeline.warnings)
