"""The layer times of `trtexec --exportProfile` as a `Timeline`. The file has no shapes, gaps or device."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.core import op_classes
from workbench.core.errors import WorkbenchError
from workbench.core.host.hardware import Device
from workbench.core.timeline import TimedOp, Timeline
from workbench.profiles.passes import EVERY

SOURCE = "TensorRT's profiler"
# A layer is named after the nodes that were fused into it. It takes the first of these classes that one of them has.
CLASSES = "convolution matmul attention norm pooling lookup reduction elementwise copy".split()
# Words that TensorRT itself puts in a name, where they are no op of ONNX.
WORDS = {
    "mha": ("Attention", "attention"),
    "matrixmultiply": ("MatMul", "matmul"),
    "matrixmultiplication": ("MatMul", "matmul"),
    "fc": ("MatMul", "matmul"),
    "fullyconnected": ("MatMul", "matmul"),
    "corr": ("Conv", "convolution"),
    "deconvolution": ("Deconvolution", "convolution"),
    "pooling": ("Pooling", "pooling"),
    "gath": ("Gather", "lookup"),
    "pwn": ("Pointwise", "elementwise"),
    "activation": ("Activation", "elementwise"),
    **dict.fromkeys(("shuffle", "resh", "tran", "slic", "conc"), ("Shuffle", "copy")),
}


def is_profile(rows: Sequence[Mapping[str, Any]]) -> bool:
    return any("averageMs" in row for row in rows)


def read(rows: Sequence[Mapping[str, Any]], path: str, step: int | str | None) -> Timeline:
    """Take each layer's median over the runs, or its mean where TensorRT is too old to give that."""
    if str(step).lower() not in ("none", "1", EVERY):
        raise WorkbenchError(f"{path} has only each layer's time over all its runs: leave step out")
    layers = [row for row in rows if "averageMs" in row]
    column = "medianMs" if all("medianMs" in layer for layer in layers) else "averageMs"
    ops = [_op(str(layer["name"]), float(layer[column]) * 1e3) for layer in layers]
    if not all(op.device_us >= 0 for op in ops) or not any(op.device_us for op in ops):
        raise WorkbenchError(f"{path} has no true times: with --useCudaGraph, give trtexec --separateProfileRun")
    runs = next((f" over {int(row['count']):,} runs" for row in rows if int(row.get("count", 0)) > 1), "")
    return Timeline(
        ops=ops,
        device=Device("cuda", "a GPU that the file does not name"),
        measured_by=SOURCE,
        busy_us=sum(op.device_us for op in ops),
        part=f"each layer's {'median' if column == 'medianMs' else 'mean'}{runs}",
        captured=True,
    )


def _op(layer: str, us: float) -> TimedOp:
    if layer.startswith("Reformatting"):
        found = [("Reformat", "copy", _module(layer.rpartition(" to ")[2].split(" ")[0]))]
    elif "{ForeignNode" in layer:  # a whole subgraph, of which only the ends are named
        found = [("ForeignNode", op_classes.OTHER, "")]
    else:
        found = [(*known, _module(node)) for node in re.split(r"[\s+|,()\[\]]+", layer) for known in _ops_in(node)]
    found.sort(key=lambda one: [*CLASSES, op_classes.OTHER].index(one[1]))
    op, op_class, module = found[0] if found else (layer[:80], op_classes.OTHER, _module(layer))
    if not module and (weight := re.search(r"([\w.]+)\.weight\b", layer)):
        module = weight[1]
    return TimedOp(op, op_class, us, module=module, details={"layer": layer})


def _ops_in(node: str) -> list[tuple[str, str]]:
    """Name the ops that a node's name shows, each with its class."""
    name = re.sub(r"_myl\d+_\d+$", "", node).rpartition("/")[2]
    if name.endswith((".weight", ".bias")):
        return []
    if name.startswith("__myl_"):  # as __myl_AddCastMean
        words = re.findall(r"[A-Z][a-z]+", name)
    else:
        words = [re.sub(r"^node_|(_?\d+)+$", "", name), *re.split(r"[_.\d]+", name)]
    if "mha" in words:
        return [WORDS["mha"]]
    found = [WORDS.get(op_classes.bare(word), (word, op_classes.class_of(word))) for word in words]
    found = [(word, op_class) for word, op_class in found if op_class != op_classes.OTHER]
    return found if name.startswith("__myl_") else found[:1]


def _module(node: str) -> str:
    return ".".join(node.strip("/").split("/")[:-1])
