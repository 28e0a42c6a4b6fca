"""The events of a trace that torch's profiler wrote: each kernel with its launch, its op and its module."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from workbench.core import op_classes
from workbench.profiles.marks import Mark
from workbench.profiles.torch import trace_costs

# An event's kind, by its category. Those of torch 1 come second.
KINDS = {
    **dict.fromkeys(("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"), "kernel"),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "xpu_runtime", "runtime"), "call"),
    **dict.fromkeys(("cpu_op", "operator"), "op"),
    "user_annotation": "mark",
}
MODULE = "nn.Module: "  # then its class and number; in a live profile, PATH and its path
PATH = "@"
STEP = "ProfilerStep#"
WAIT = re.compile(r"(Device|Stream|Event|Ctx)Synchronize|Memcpy(WithStream)?$")


@dataclasses.dataclass(slots=True, eq=False)
class Event:
    kind: str  # kernel, call (of the GPU's runtime), op, module or mark
    name: str
    start: float  # in µs
    end: float
    thread: tuple[Any, Any]
    args: Mapping[str, Any]
    parent: "Event | None" = None  # the event around it, on its thread

    def around(self) -> list["Event"]:
        """List the events that hold this one, outermost first, and then itself."""
        chain = []
        event: Event | None = self
        while event is not None:
            chain.append(event)
            event = event.parent
        return chain[::-1]

    @property
    def external_id(self) -> Any:
        return self.args.get("External id") or self.args.get("external id")


@dataclasses.dataclass(slots=True, eq=False)
class Kernel:
    """A span in which the device worked. On a CPU it is an op, or a part of one."""

    name: str
    start: float
    end: float
    op: Event | None  # None in a graph launch, or where no op launched it
    origin: Event | None  # its launch, or else its op; None if neither was recorded
    launched: float
    device: Any = None

    @property
    def call(self) -> object:
        return self.op or self

    @property
    def signature(self) -> tuple[str, ...]:
        dims = self.op.args.get("Input Dims") if self.op else None
        return (self.name, str(dims), *modules_of(self.origin))

    @property
    def op_class(self) -> str:
        own = trace_costs.class_of(self.op.name) if self.op else op_classes.OTHER
        return op_classes.class_of_kernel(self.name) if own == op_classes.OTHER else own

    @property
    def in_graph(self) -> bool:
        return self.origin is not None and self.origin.kind == "call" and "GraphLaunch" in self.origin.name


def parse(raw: Iterable[Mapping[str, Any]]) -> list[Event]:
    """Keep the events that matter, in the order that they start, with the host's nested in one another."""
    events = []
    for item in raw:
        name = str(item.get("name"))
        kind = "module" if name.startswith(MODULE) else KINDS.get(str(item.get("cat")).lower())
        if kind is None or str(item.get("cat")).startswith("gpu_user"):
            continue
        start = float(item["ts"])
        end = start + max(float(item["dur"]), 0.0)
        thread = (item.get("pid"), item.get("tid"))
        events.append(
            Event("mark" if name.startswith(STEP) else kind, name, start, end, thread, item.get("args") or {})
        )
    events.sort(key=lambda event: (event.start, -event.end))

    stacks: dict[tuple[Any, Any], list[Event]] = collections.defaultdict(list)
    for event in events:
        if event.kind == "kernel":
            continue
        stack = stacks[event.thread]
        while stack and stack[-1].end <= event.start:
            stack.pop()
        event.parent = stack[-1] if stack else None
        stack.append(event)
    return events


def marks_of(events: list[Event]) -> list[Mark]:
    """List the profiler's steps, the annotations, and the calls of the outermost modules."""
    found = []
    for event in events:
        if event.kind == "mark":
            found.append(Mark(event.name, event.start, event.end, "step" if STEP in event.name else "annotation"))
        elif event.kind == "module" and not any(outer.kind == "module" for outer in event.around()[:-1]):
            found.append(Mark(event.name.removeprefix(MODULE), event.start, event.end, "model"))
    return found


def gpu_kernels(events: list[Event]) -> list[Kernel]:
    """Tie each kernel to its launch by `correlation`, and through that to its op."""
    launches = {event.args.get("correlation"): event for event in events if event.kind == "call"}
    ops = {event.external_id: event for event in events if event.kind == "op"}
    launches.pop(None, None)
    ops.pop(None, None)
    kernels: list[Kernel] = []
    for event in events:
        if event.kind != "kernel":
            continue
        launch = launches.get(event.args.get("correlation"))
        named = _named_op(event, launch, ops)
        if launch and named and launch.parent is None:  # some tracers number the threads in another way
            launch.parent = named
        origin = launch or named
        # One whose launch was not recorded is taken to follow the kernel before it.
        launched = origin.start if origin else kernels[-1].launched if kernels else event.start
        device = event.args.get("device", event.thread[0])
        kernel = Kernel(event.name, event.start, event.end, None, origin, launched, device)
        if origin is not None and not kernel.in_graph:
            kernel.op = _counted_op(named or origin)
        kernels.append(kernel)
    return kernels


def _named_op(kernel: Event, launch: Event | None, ops: Mapping[Any, Event]) -> Event | None:
    """Find the op that `External id` names. Some tracers put the correlation there, which may be any op's id."""
    number = kernel.external_id or (launch.external_id if launch else None)
    op = ops.get(number)
    if op is None or (number == kernel.args.get("correlation") and (launch is None or launch.parent)):
        return None
    is_possible = op.start <= launch.start <= op.end if launch else op.start <= kernel.start
    return op if is_possible else None


def _counted_op(inner: Event) -> Event | None:
    """Find the op that `wb.count` would see: the outermost of aten's that is not made of others."""
    ops = [event for event in inner.around() if event.kind == "op"]
    own = (op for op in ops if op.name.startswith("aten::") and not trace_costs.is_composite(op.name))
    return next(own, ops[-1] if ops else None)


def cpu_kernels(events: list[Event]) -> list[Kernel]:
    """Take each op that works for a kernel. Views, and Python between the ops, are idle time."""
    inside: dict[Event | None, list[Event]] = collections.defaultdict(list)
    for event in events:
        if event.kind == "op":
            outer = event.parent
            while outer is not None and outer.kind != "op":
                outer = outer.parent
            inside[outer].append(event)

    def spans(op: Event) -> Iterator[Kernel]:
        composite = trace_costs.is_composite(op.name)
        is_whole = not composite and (op.name.startswith("aten::") or trace_costs.class_of(op.name) != "other")
        parts = [] if is_whole else [kernel for child in inside[op] for kernel in spans(child)]
        if not parts:
            is_idle = trace_costs.is_free(op.name) or ("::" not in op.name and "Compiled" not in op.name)
            if not is_idle and (not composite or trace_costs.class_of(op.name) in ("matmul", "convolution")):
                yield Kernel(op.name, op.start, op.end, op, op, op.start)
            return
        clock = op.start
        for part in parts:
            if not composite and part.start > clock:  # compiled code, or a custom op, works between its ops too
                yield Kernel(op.name, clock, part.start, op, op, op.start)
            yield part
            clock = part.end
        if not composite and op.end > clock:
            yield Kernel(op.name, clock, op.end, op, op, op.start)

    return sorted((kernel for op in inside[None] for kernel in spans(op)), key=lambda kernel: kernel.start)


def modules_of(event: Event | None) -> list[str]:
    """Name the modules around an event, outermost first. A live profile's innermost has the whole path."""
    names = [outer.name.removeprefix(MODULE) for outer in event.around() if outer.kind == "module"] if event else []
    paths = [name for name in names if name.startswith(PATH)]
    return paths[-1:] or names
