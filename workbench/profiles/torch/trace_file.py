"""One pass of a trace that torch's profiler wrote, on any host, as a `Timeline`."""

import bisect
import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.core import op_classes, timeline
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.host.hardware import Device
from workbench.core.timeline import TimedOp, Timeline
from workbench.profiles import marks
from workbench.profiles.torch import trace_costs, trace_events
from workbench.profiles.torch.trace_costs import Recorded
from workbench.profiles.torch.trace_events import Event, Kernel

SOURCE = "torch's profiler"


def read(
    raw: list[dict[str, Any]], fields: Mapping[str, Any], name: str, step: int | str | None = None, live: bool = False
) -> Timeline:
    """Read the events and the other fields of the file called `name`. In a `live` profile, each step is one pass."""
    events = trace_events.parse(raw)
    kernels = trace_events.gpu_kernels(events)
    device = Device("cpu", "a CPU that the trace does not name")
    remarks: list[str] = []
    warnings: list[RunWarning] = []
    if kernels:
        kernels = _launched_in_trace(_of_busiest_gpu(kernels, warnings), remarks)
        device = _gpu(fields, kernels[0].device)
    elif any(event.kind == "call" and "Launch" in event.name for event in events):
        raise WorkbenchError(f"{name} has launches and no kernel: check that this user may profile the GPU")
    else:
        kernels = trace_events.cpu_kernels(events)
        if fields.get("deviceProperties"):
            text = "the trace has no kernel, so these are the host's times: for a GPU's, add ProfilerActivity.CUDA"
            warnings.append(RunWarning("profile", text))
    if not kernels:
        raise WorkbenchError(f"{name} has no kernel and no op of torch")

    found = trace_events.marks_of(events)
    if live:
        found = [mark for mark in found if mark.kind == "step"]
        kernels = [kernel for kernel in kernels if any(m.start <= kernel.launched <= m.end for m in found)] or kernels
    shown = marks.show(kernels, found, step)
    return Timeline(
        ops=_ops(shown.kernels, events, on_gpu=device.kind != "cpu"),
        device=device,
        measured_by=SOURCE,
        busy_us=marks.busy_us(shown.kernels),
        part=shown.part if live else ", ".join([shown.part, *remarks]),
        passes_us=shown.passes_us,
        warnings=warnings + shown.warnings + _lacks(shown.kernels),
    )


def _of_busiest_gpu(kernels: list[Kernel], warnings: list[RunWarning]) -> list[Kernel]:
    by_gpu = collections.defaultdict(list)
    for kernel in kernels:
        by_gpu[kernel.device].append(kernel)
    busiest = max(by_gpu, key=lambda gpu: marks.busy_us(by_gpu[gpu]))
    if len(by_gpu) > 1:
        text = f"the trace has kernels on {len(by_gpu)} GPUs, and only the busiest is shown, which is number {busiest}"
        warnings.append(RunWarning("left_out", text))
    return by_gpu[busiest]


def _launched_in_trace(kernels: list[Kernel], notes: list[str]) -> list[Kernel]:
    """Leave out what was still in the GPU's queue when the profiler started."""
    first = next((index for index, kernel in enumerate(kernels) if kernel.origin), 0)
    if first:
        notes.append(f"without {marks.some(kernels[:first])} launched before the trace began")
    return kernels[first:]


def _gpu(fields: Mapping[str, Any], index: Any) -> Device:
    listed = fields.get("deviceProperties") or [{}]
    own = next((gpu for gpu in listed if gpu.get("id") == index), listed[0])
    return Device("cuda", own.get("name") or "a GPU that the trace does not name")


def _ops(kernels: list[Kernel], events: list[Event], on_gpu: bool) -> list[TimedOp]:
    """Join the kernels of each op. A kernel with no op stands alone."""
    idle_us = dict(zip(kernels, timeline.gaps((kernel.start, kernel.end) for kernel in kernels)[0], strict=True))
    groups: dict[Event | Kernel, list[Kernel]] = collections.defaultdict(list)
    for kernel in kernels:
        groups[kernel.op or kernel].append(kernel)
    paths = _paths([own[0].op or own[0].origin for own in groups.values()])
    waits = _waits(events, kernels)
    dtype_around = "float32"
    ops = []
    for own, module in zip(groups.values(), paths, strict=True):
        op = own[0].op
        longest = max(own, key=lambda kernel: kernel.end - kernel.start)
        name = op_classes.short_kernel_name(longest.name)
        op_class = op_classes.OTHER
        shapes = cost = None
        if op is not None:
            recorded = Recorded.of(op.name, op.args)
            name, shapes = op.name.removeprefix("aten::"), recorded.shapes
            op_class = trace_costs.class_of(op.name)
            cost = trace_costs.cost_of(recorded, dtype_around)
            dtype_around = _result_type(recorded) or dtype_around
        details: dict[str, object] = dict(cost.details) if cost else {}
        if on_gpu:
            is_custom = op is not None and len(own) > 1 and not op.name.startswith("aten::")  # which may do anything
            if op_class == op_classes.OTHER and not is_custom:
                op_class = op_classes.class_of_kernel(longest.name)
            cost = cost and trace_costs.in_tf32(cost, " ".join(kernel.name for kernel in own))
            details |= {"kernel": op_classes.short_kernel_name(longest.name), "in_graph": longest.in_graph}
            details["after_wait"] = next((waits[kernel] for kernel in own if kernel in waits), None)
            if re.match("Memcpy (HtoD|DtoH)", longest.name):  # the link to the host sets its speed
                op_class, cost = "copy", None
                details["transfer"] = longest.name.removeprefix("Memcpy ")
        device_us = sum(kernel.end - kernel.start for kernel in own)
        gap_us = sum(idle_us[kernel] for kernel in own)
        ops.append(TimedOp(name, op_class, device_us, gap_us, module, shapes, cost, len(own), details=details))
    return ops


def _result_type(recorded: Recorded) -> str | None:
    dtype = trace_costs.dtype_of(next(iter(recorded.column("input type")), None))
    return str(dtype).removeprefix("torch.") if dtype is not None and dtype.is_floating_point else None


def _paths(events: list[Event | None]) -> list[str]:
    """Join each event's modules into a path. As in torch's own paths, the model itself has no name."""
    chains = list(map(trace_events.modules_of, events))
    roots = {chain[0] for chain in chains if chain and not chain[0].startswith(trace_events.PATH)}
    skipped = int(len(roots) == 1 and any(len(chain) > 1 for chain in chains))
    return [".".join(chain[skipped:]).removeprefix(trace_events.PATH) for chain in chains]


def _waits(events: list[Event], kernels: list[Kernel]) -> dict[Kernel, str]:
    """For each kernel that was launched next after the host had waited for the GPU, say what waited."""
    by_launch = sorted(kernels, key=lambda kernel: kernel.launched)
    times = [kernel.launched for kernel in by_launch]
    found = {}
    for event in events:
        if event.kind == "call" and times[0] < event.end < times[-1] and trace_events.WAIT.search(event.name):
            ops = [outer.name.removeprefix("aten::") for outer in event.around() if outer.kind == "op"]
            found[by_launch[bisect.bisect_left(times, event.end)]] = ops[0] if ops else event.name
    return found


def _lacks(kernels: Sequence[Kernel]) -> list[RunWarning]:
    found = []
    if replayed := [kernel for kernel in kernels if kernel.in_graph]:
        text = f"a graph launched {marks.some(replayed)}, with no op, module or shapes: an eager call has those"
        found.append(RunWarning("no_floor", text))
    ops = [kernel.op for kernel in kernels if kernel.op]
    if not any("Input Dims" in op.args or "Input dims" in op.args for op in ops) and len(replayed) < len(kernels):
        text = "the trace has no shapes, and so no floors: profile with record_shapes=True and ProfilerActivity.CPU"
        found.append(RunWarning("no_floor", text))
    return found
