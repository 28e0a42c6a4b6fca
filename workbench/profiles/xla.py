"""The trace.json.gz of JAX's profiler as a `Timeline`. It has XLA's ops and their times, and no shapes."""

import bisect
import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.core import op_classes, timeline
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.host.hardware import Device
from workbench.core.timeline import TimedOp, Timeline
from workbench.profiles import marks
from workbench.profiles.marks import Mark

SOURCE = "JAX's profiler"
Event = Mapping[str, Any]
HOLDERS = re.compile(r"(call|while|conditional|cond)([._]\d+)?(\.clone)?")  # their ops have events of their own
CALL = re.compile(r"PjitFunction\((.*)\)")
DISPATCH = "Executable::ExecuteHelper"  # the end of an event's name
COMPLETION = "ThunkExecutor::Execute (wait for completion)"
MORE = "give jax.profiler.trace a ProfileOptions with host_tracer_level = 2"
NO_SCOPE = re.compile(r"\w+\(.*\)|while|body|cond|closed_call|checkpoint|branch_\d+_fun")


@dataclasses.dataclass(slots=True, eq=False)
class Kernel:
    name: str
    start: float
    end: float
    launched: float
    args: Mapping[str, Any]

    @property
    def call(self) -> object:
        return self

    @property
    def signature(self) -> tuple[str, ...]:
        return (self.name, self.args.get("hlo_op", ""), self.args.get("hlo_module", ""))

    @property
    def op(self) -> str:
        """Its name without XLA's numbers, as dot_general for dot_general.4.clone."""
        if "whole" in self.args:
            return self.name
        return re.sub(r"([._](\d+|clone))+$", "", op_classes.short_kernel_name(self.name))

    @property
    def op_class(self) -> str:
        if "whole" in self.args:
            return op_classes.OTHER
        found = [op_classes.class_of(self.op), op_classes.class_of_kernel(self.name)]
        if "fusion" in self.name:  # which is named after some of its ops
            found.append("reduction" if "reduce" in self.name else "elementwise")
        found.append(op_classes.class_of(self.op.removeprefix("wrapped_").replace("-", "_")))
        return next((name for name in found if name != op_classes.OTHER), op_classes.OTHER)


def is_profile(names: Sequence[Event]) -> bool:
    """`names` are the events that name a process or a thread."""
    return any(name.startswith(("/host:", "/device:")) for name in _names(names, "process_name").values())


def read(events: Sequence[Event], names: Sequence[Event], path: str, step: int | str | None) -> Timeline:
    events = sorted(events, key=lambda event: (event["ts"], -event.get("dur", 0)))
    warnings = []
    by_device = _device_kernels(events, names)
    if by_device:
        busiest = max(by_device, key=lambda name: marks.busy_us(by_device[name]))
        kernels = by_device[busiest]
        device = Device("cuda", f"a {'TPU' if 'TPU' in busiest else 'GPU'} that the trace does not name")
        if len(by_device) > 1:
            text = f"the trace has kernels on {len(by_device)} devices, and only the busiest is shown: {busiest}"
            warnings.append(RunWarning("left_out", text))
    else:
        kernels = _cpu_kernels(events) or _whole_programs(events)
        device = Device("cpu", "a CPU that the trace does not name")
    if not kernels:
        raise WorkbenchError(f"{path} has no op of XLA: call block_until_ready() in the trace, and {MORE}")
    if "whole" in kernels[0].args:
        warnings.append(RunWarning("profile", f"the trace has only the times of whole calls: for their ops, {MORE}"))

    shown = marks.show(kernels, _marks(events), step)
    idle_us, busy_us = timeline.gaps((kernel.start, kernel.end) for kernel in shown.kernels)
    return Timeline(
        ops=list(map(_op, shown.kernels, idle_us)),
        device=device,
        measured_by=SOURCE,
        busy_us=busy_us,
        part=shown.part,
        passes_us=shown.passes_us,
        warnings=warnings + shown.warnings,
    )


def _names(names: Sequence[Event], what: str) -> dict[tuple[Any, Any], str]:
    named = [event for event in names if event.get("name") == what]
    return {(e.get("pid"), e.get("tid") if what == "thread_name" else None): str(e["args"]["name"]) for e in named}


def _kernel(event: Event, launched: float | None = None) -> Kernel:
    start = float(event["ts"])
    args = event.get("args") or {}
    return Kernel(event["name"], start, start + event.get("dur", 0), start if launched is None else launched, args)


def _device_kernels(events: Sequence[Event], names: Sequence[Event]) -> dict[str, list[Kernel]]:
    """A GPU's kernels are on its streams, and its other rows show the same time again. A TPU has only XLA Ops."""
    devices = {pid: name for (pid, _), name in _names(names, "process_name").items() if "/device:" in name}
    threads = _names(names, "thread_name")
    rows = [key for key, name in threads.items() if key[0] in devices and name.startswith("Stream")]
    rows = rows or [key for key, name in threads.items() if key[0] in devices and name == "XLA Ops"]
    on_host = [event for event in events if event.get("pid") not in devices]
    launches = {(event.get("args") or {}).get("correlation_id"): event["ts"] for event in on_host}
    launches.pop(None, None)
    found = collections.defaultdict(list)
    for event in events:
        is_kernel = (event.get("pid"), event.get("tid")) in rows if rows else event.get("pid") in devices
        if is_kernel and not HOLDERS.fullmatch(event["name"]):
            launched = launches.get((event.get("args") or {}).get("correlation_id"))
            found[devices[event["pid"]]].append(_kernel(event, launched))
    return found


def _cpu_kernels(events: Sequence[Event]) -> list[Kernel]:
    """An op hands its work to a thread pool, and an event marks its end, though late if the next op ran first."""
    ops = [_kernel(event) for event in events if "hlo_op" in (event.get("args") or {})]
    starts = [op.start for op in ops]
    ends = collections.defaultdict(list)
    for event in events:
        if event["name"].startswith("end: "):
            ends[event["name"].removeprefix("end: ")].append(event["ts"])
    ops = [op for op in ops if not HOLDERS.fullmatch(op.name)]
    for op in ops:
        marked = ends[op.name][bisect.bisect_left(ends[op.name], op.start) :][:1]
        following = starts[bisect.bisect_left(starts, op.end) :][:1]
        if marked:
            op.end = max(op.end, min(marked + following))
    return ops


def _whole_programs(events: Sequence[Event]) -> list[Kernel]:
    """By default a CPU's trace has only each call's dispatch and its completion. Calls run one after another."""
    calls = [event for event in events if CALL.fullmatch(event["name"])]
    dispatches = [event["ts"] for event in events if event["name"].endswith(DISPATCH)]
    ends = sorted(event["ts"] + event.get("dur", 0) for event in events if event["name"] == COMPLETION)
    if len(ends) > len(dispatches):  # some were dispatched before the trace began
        ends = ends[len(ends) - len(dispatches) :]
    kernels: list[Kernel] = []
    for launched, end in zip(dispatches, ends, strict=False):
        earlier = bisect.bisect_right(calls, launched, key=lambda event: event["ts"])
        name = calls[earlier - 1]["name"].replace("PjitFunction", "jit") if earlier else "a program"
        start = max(launched, kernels[-1].end) if kernels else launched
        kernels.append(Kernel(name, start, max(start, end), launched, {"whole": True}))
    return kernels


def _marks(events: Sequence[Event]) -> list[Mark]:
    """An annotation is any event around a compiled call, but for Python's own frames, which start with $."""
    calls = collections.defaultdict(list)
    for event in events:
        if CALL.fullmatch(event["name"]):
            calls[event.get("pid"), event.get("tid")].append(event["ts"])
    found = []
    for event in events:
        name, start = event["name"], event["ts"]
        end = start + event.get("dur", 0)
        times = calls.get((event.get("pid"), event.get("tid")), [])
        holds_a_call = bisect.bisect_left(times, start) < bisect.bisect_right(times, end)
        if "step_num" in (event.get("args") or {}):
            found.append(Mark(name, start, end, "step"))
        elif CALL.fullmatch(name):
            found.append(Mark(name.replace("PjitFunction", "jit"), start, end, "model"))
        elif name[:1] != "$" and holds_a_call:
            found.append(Mark(name, start, end, "annotation"))
    return found


def _op(kernel: Kernel, gap_us: float) -> TimedOp:
    """On a GPU a kernel has the path of its primitive, with the names of the scopes and of Flax's modules."""
    path = str(kernel.args.get("name") or kernel.args.get("tf_op") or "")
    module = ".".join(scope for scope in path.split("/")[:-1] if not NO_SCOPE.fullmatch(scope))
    details: dict[str, object] = {"hlo_op": kernel.args.get("hlo_op"), "program": kernel.args.get("hlo_module")}
    if re.match("Memcpy ?(H2D|D2H)", kernel.name):
        details["transfer"] = kernel.name.removeprefix("Memcpy").strip()
    return TimedOp(kernel.op, kernel.op_class, kernel.end - kernel.start, gap_us, module, details=details)
