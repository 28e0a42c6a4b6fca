"""onnxruntime's profile as a `Timeline`. Reading one needs neither onnx nor onnxruntime."""

import bisect
import collections
import dataclasses
import itertools
import math
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.backends.onnx import rules
from workbench.core import op_classes, timeline
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.host.hardware import Device
from workbench.core.timeline import TimedOp, Timeline
from workbench.core.work import OpCost
from workbench.profiles import passes, profile_files

SOURCE = "onnxruntime's profiler"
NODE = "_kernel_time"  # the end of an event's name
HOLDERS = ("If", "Loop", "Scan")  # their nodes have events of their own
FORMATS = {"float": "float32", "double": "float64", "float16": "fp16", "bfloat16": "bf16"}
Event = Mapping[str, Any]


def is_profile(events: Sequence[Event]) -> bool:
    return any(event.get("cat") in ("Session", "Node") for event in events)


def read(events: Sequence[Event], name: str, step: int | str | None = None) -> Timeline:
    """Read the events of the file called `name`. Each `model_run` is a pass."""
    nodes = [event for event in events if event.get("cat") == "Node" and event["name"].endswith(NODE)]
    nodes = sorted((node for node in nodes if node["args"]["op_name"] not in HOLDERS), key=lambda node: node["ts"])
    if not nodes:
        raise WorkbenchError(f"{name} has no node's time: run the session before end_profiling()")
    runs = sorted(event["ts"] for event in events if event.get("name") == "model_run")
    each_run = [list(own) for _, own in itertools.groupby(nodes, lambda node: bisect.bisect_right(runs, node["ts"]))]
    spans = _spans(nodes, [event for event in events if event.get("cat") == "Kernel"])

    def in_order(own: Sequence[Event]) -> list[tuple[float, float, int]]:
        return sorted((*span, index) for index, node in enumerate(own) for span in spans[id(node)])

    def busy_us(own: Sequence[Event]) -> float:
        return timeline.gaps(span[:2] for span in in_order(own))[1]

    def summary(own: Sequence[Event]) -> passes.Pass:
        span_us = own[-1]["ts"] + own[-1]["dur"] - own[0]["ts"]
        return passes.Pass([node["name"] for node in own], busy_us(own), span_us)

    shown, words, passes_us = passes.choose(list(map(summary, each_run)), step)
    chosen = [node for index in shown for node in each_run[index]]
    idle_us: dict[int, float] = collections.defaultdict(float)
    laid = in_order(chosen)
    for span, gap_us in zip(laid, timeline.gaps(span[:2] for span in laid)[0], strict=True):
        idle_us[span[2]] += gap_us
    ops = [_op(node, spans[id(node)], idle_us[index]) for index, node in enumerate(chosen) if spans[id(node)]]

    on_gpu = any(node["args"].get("provider", "CPU")[:3] != "CPU" for node in nodes)
    warnings = []
    if on_gpu and not any(event.get("cat") == "Kernel" for event in events):
        text = "this build of onnxruntime records no kernel, so a node's time on the GPU is only that of its launch"
        warnings.append(RunWarning("profile", text))
        ops = [dataclasses.replace(op, cost=None) for op in ops]
    device = Device("cuda" if on_gpu else "cpu", f"a {'GPU' if on_gpu else 'CPU'} that the profile does not name")
    return Timeline(
        ops=ops,
        device=device,
        measured_by=SOURCE,
        busy_us=busy_us(chosen),
        part=words,
        passes_us=passes_us,
        warnings=warnings,
    )


def of_trace(trace: Any, count: int, budget_s: float) -> Timeline:
    """Load the trace's graph again with the profiler on, and run it on the trace's inputs."""
    model = trace.fn
    if not hasattr(model, "feeds"):
        raise WorkbenchError("onnxruntime profiles a graph, and not a function: give the ONNX file")
    with tempfile.TemporaryDirectory() as folder, trace.session.float32_matmuls("tf32" if model.tf32 else "float32"):
        runtime = trace.session.create(model.source, profile_prefix=f"{folder}/profile")
        deadline = time.monotonic() + budget_s
        for done in range(1 + count):
            if done < 2 or time.monotonic() < deadline:
                runtime.run(None, model.feeds(trace.inputs))
        events = profile_files.read_json(Path(runtime.end_profiling())).events
    return read(events, "the profile")


def _spans(nodes: list[Event], kernels: list[Event]) -> dict[int, list[tuple[float, float]]]:
    """Return when each node ran. On a GPU that is when its kernels did, which name their node."""
    if not kernels:
        return {id(node): [(node["ts"], node["ts"] + node["dur"])] for node in nodes}
    calls = collections.defaultdict(list)
    for node in nodes:
        calls[node["name"]].append(node)
    spans = collections.defaultdict(list)
    for kernel in kernels:
        own = calls.get(kernel["args"].get("parent_name")) or nodes
        node = own[max(bisect.bisect_right(own, kernel["ts"], key=lambda node: node["ts"]) - 1, 0)]
        spans[id(node)].append((kernel["ts"], kernel["ts"] + kernel["dur"]))
    return spans


def _op(node: Event, spans: list[tuple[float, float]], gap_us: float) -> TimedOp:
    args = node["args"]
    name = node["name"].removesuffix(NODE)
    inputs, outputs = (_tensors(args.get(f"{side}_type_shape")) for side in ("input", "output"))
    return TimedOp(
        op=args["op_name"],
        op_class=op_classes.class_of(args["op_name"]),
        device_us=sum(end - start for start, end in spans),
        gap_us=gap_us,
        module=_module(name),
        shapes=", ".join("x".join(map(str, shape)) for _, shape in inputs if shape) or None,
        cost=_cost(args["op_name"], inputs, outputs) if outputs else None,
        kernels=len(spans),
        details={"node": name},
    )


def _module(node_name: str) -> str:
    """Exporters name a node by its scopes, and onnxruntime adds those of a fusion after the op's own name."""
    scopes = re.sub(r"(/\w+Fusion)*/?$", "", node_name).strip("/").split("/")[:-1]
    return ".".join(scopes)


def _tensors(listed: list[dict[str, list[int]]] | None) -> list[tuple[str, tuple[int, ...]]]:
    return [(kind, tuple(shape)) for tensor in listed or () for kind, shape in tensor.items()]


def _nbytes(kind: str, shape: Sequence[int]) -> int:
    bits = re.search(r"\d+", FORMATS.get(kind, kind))
    return math.prod(shape) * (int(bits[0]) if bits else 8) // 8


def _cost(
    op: str, inputs: list[tuple[str, tuple[int, ...]]], outputs: list[tuple[str, tuple[int, ...]]]
) -> OpCost | None:
    """Count a node. A weight that onnxruntime has packed is not among its inputs, and nor are its attributes."""
    op_class = op_classes.class_of(op)
    if op_class == op_classes.OTHER or not inputs:
        return None
    kind, x = inputs[0]
    y = outputs[0][1]
    dtype = "int8" if any(word in op for word in rules.IN_INT8) else FORMATS.get(kind, kind)
    written = sum(_nbytes(*tensor) for tensor in outputs)
    read = [_nbytes(*tensor) for tensor in inputs]
    flops = weight = 0
    dims: tuple[int, ...] = ()
    if op in ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"):  # they reuse their input's memory
        read, written = [], 0
    elif op_class == "lookup" or op == "Slice":
        read = []
    elif rules.RULES.get(op) is rules.matmul and x and y:
        transposed = len(x) > 1 and len(y) > 1 and x[-2] != y[-2] and x[-1] == y[-2]
        dims = (math.prod(y[:-1]), x[-2 if transposed else -1], y[-1])
        flops = rules.matmul([x], y, {"transA": transposed})
        matrices = [index for index, (_, shape) in enumerate(inputs) if index and sorted(shape) == sorted(dims[1:])]
        if matrices:
            weight = read.pop(matrices[0])
        elif not any(len(shape) > 2 for _, shape in inputs[1:]):
            weight = _nbytes("int4" if "Bits" in op or "Bnb4" in op else dtype, dims[1:])
    elif op_class == "convolution" and op in rules.RULES and op != "QLinearConv":
        if len(inputs) < 2 or len(inputs[1][1]) != len(x):
            return None
        flops = rules.RULES[op]([shape for _, shape in inputs], y, {})
        weight = read.pop(1)
    elif op_class in op_classes.MATMULS and "Softmax" not in op:
        return None
    return OpCost(op, dtype, flops, {"weight": weight} if weight else {}, sum(read) + written, dims, op_class=op_class)
