"""Run torch's profiler on a trace's function, with each module's path marked."""

import contextlib
import dataclasses
import os
import statistics
import tempfile
import time
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import profiler
from torch.nn.modules import module as hooks

from workbench.backends import reach
from workbench.backends.adapter import Adapter
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.host import hardware
from workbench.core.timeline import Timeline
from workbench.profiles import profile_files
from workbench.profiles.torch import trace_events, trace_file

Span = tuple[str, float, float]  # a kernel's name, and its start and end in µs
MARKER = "spin_kernel"  # of torch.cuda._sleep
CUPTI = "CUPTI, which an earlier profile left attached to this process (a new kernel is free of it)"


def of_trace(trace: Any, passes: int, budget_s: float) -> Timeline:
    """Profile eager calls, since the kernels of a graph's replay have no ops. The median pass is given."""
    cuda = trace.session.device.kind == "cuda"
    trace.prepare()

    def call() -> None:
        trace.session.synchronize(trace.eager(trace.inputs))

    plain_s: list[float] = []
    while len(plain_s) < passes and (not plain_s or 2 * sum(plain_s) + 2 * plain_s[-1] < budget_s):
        trace.restore()
        start = time.perf_counter()
        call()
        plain_s.append(time.perf_counter() - start)

    held = reach.walk(trace.fn)
    compiled = any(_is_compiled(thing) for _, thing in held)
    with _profiler(cuda, ops=True) as running, _marking({} if compiled else _paths(trace.fn, held)):
        if cuda:  # CUPTI sets itself up during the first kernels, and may lose them
            trace.restore()
            call()
        for number in range(len(plain_s)):
            trace.restore()
            with profiler.record_function(f"{trace_events.STEP}{number}"):
                call()
    trace.restore()
    with tempfile.TemporaryDirectory() as folder:
        running.export_chrome_trace(f"{folder}/trace.json")
        events = profile_files.read_json(Path(folder, "trace.json")).events
    found = trace_file.read(events, {}, "the profile", live=True)
    if compiled:  # a hook would make it compile again
        found.warnings.append(RunWarning("profile", "the model is compiled, so its ops have no module"))
    return dataclasses.replace(found, plain_us=statistics.median(plain_s) * 1e6)


def _is_compiled(thing: object) -> bool:
    own = vars(thing) if isinstance(thing, torch.nn.Module | types.FunctionType) else {}
    return any(map(own.get, ("_torchdynamo_orig_callable", "_compiled_call_impl", "dynamo_ctx")))


def _paths(fn: Any, held: list[tuple[str, object]]) -> dict[int, str]:
    """Return the path of each module by its id, from the outermost that holds them all."""
    model = getattr(fn, "__wrapped__", fn)
    model = getattr(model, "module", model) if isinstance(model, Adapter) else model
    found = reach.walk(model) if model is not fn else held
    modules = [(path, thing) for path, thing in found if isinstance(thing, torch.nn.Module)]
    if modules and {id(part) for part in modules[0][1].modules()} >= {id(thing) for _, thing in modules}:
        modules = list(modules[0][1].named_modules())
    return {id(thing): path for path, thing in modules}


@contextlib.contextmanager
def _marking(paths: dict[int, str]) -> Iterator[None]:
    """Mark each module's call. The hooks are global, since a module's own would turn torch's fast paths off."""
    marks: list[Any] = []

    def enter(module: torch.nn.Module, _: object) -> None:
        if id(module) in paths:
            marks.append(profiler.record_function(trace_events.MODULE + trace_events.PATH + paths[id(module)]))
            marks[-1].__enter__()

    def leave(module: torch.nn.Module, *_: object) -> None:
        if id(module) in paths:
            marks.pop().__exit__(None, None, None)

    with contextlib.ExitStack() as stack:
        if paths:
            stack.callback(hooks.register_module_forward_pre_hook(enter).remove)
            stack.callback(hooks.register_module_forward_hook(leave, always_call=True).remove)
        yield


@contextlib.contextmanager
def _profiler(cuda: bool, ops: bool) -> Iterator[Any]:
    """CUPTI slows every later launch of the process, so profile after all timing."""
    if torch.autograd._profiler_enabled():
        raise WorkbenchError("torch's profiler is already running: stop it, or give its trace to wb.read_profile")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop on the terminal
    activities = [profiler.ProfilerActivity.CPU] if ops else []
    if cuda:
        hardware.left_attached.add(CUPTI)
        activities.append(profiler.ProfilerActivity.CUDA)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with profiler.profile(activities=activities, record_shapes=ops) as running:
            yield running


def spans(work: Callable[[], Any], cuda: bool) -> list[Span]:
    """Return the kernels of `work`, in the order that they end."""
    with _profiler(cuda, ops=not cuda) as p:
        work()
        if cuda:
            torch.cuda.synchronize()
    if cuda:
        events = [event for event in p.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    else:
        events = [event for event in p.events() if event.cpu_parent is None]
    return sorted(((e.name, e.time_range.start, e.time_range.end) for e in events), key=lambda span: span[2])
