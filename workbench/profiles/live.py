"""From a live model to a `Timeline` with its device's ceilings."""

import collections
import contextlib
import dataclasses
from typing import Any

from workbench.backends import probing
from workbench.backends.adapter import Adapter
from workbench.core import roofline
from workbench.core.errors import RunWarning, WorkbenchError, require
from workbench.core.timeline import TimedOp, Timeline
from workbench.core.trace import Trace
from workbench.core.work import Work

# framework: the module whose `of_trace(trace, passes, budget_s)` gives a `Timeline`
PROFILERS = {"torch": "workbench.profiles.torch.live", "onnxruntime": "workbench.profiles.ort"}


def require_profiler(framework: str) -> Any:
    if framework == "ttnn":
        raise WorkbenchError("for a Tenstorrent card, run python -m tracy -r, and give its ops CSV to wb.read_profile")
    if framework not in PROFILERS:
        raise WorkbenchError(f"{framework} is not profiled here: give the file of its own profiler to wb.read_profile")
    return require(PROFILERS[framework], framework)


def of_adapter(adapter: Adapter, passes: int, budget_s: float) -> tuple[Timeline, Work | None]:
    trace: Any = adapter.capture()
    if trace is None:
        raise WorkbenchError(f"{adapter.name} is emulated or dumped, so it has no time to profile")
    with contextlib.ExitStack() as stack:
        stack.callback(trace.release)
        stack.enter_context(trace.session.float32_matmuls(adapter.dtype))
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
    card = roofline.card_of(session.device.name, session.device.kind)
    try:
        ceilings = card.ceilings() if card else session.ceilings_for(Work([op.cost for op in timeline.ops if op.cost]))
    except WorkbenchError as error:
        ceilings = None
        timeline.warnings.append(RunWarning("no_floor", f"there is no floor: {error}"))
    device = session.device
    if device.kind == "cpu":
        device = dataclasses.replace(device, facts=device.facts | {"probed_cores": probing.cores(session)})
    return dataclasses.replace(timeline, device=device, ceilings=ceilings)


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
