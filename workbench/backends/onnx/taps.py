"""What an ONNX graph tells of its tensors: the module that each came from, and their layout."""

import ast
import re
from typing import Any

import numpy as np

from workbench.backends.adapter import Arrays

SCOPES = "pkg.torch.onnx.name_scopes"
BLOCKED = "com.microsoft.nchwc"  # the domain of onnxruntime's convolutions on blocks of channels
BLOCKS = (16, 8)


def module_of(node: Any) -> str:
    """Return the torch module that a node came from, where either of torch's exporters kept it; otherwise ""."""
    for entry in node.metadata_props:
        if entry.key == SCOPES and re.fullmatch(r"\[('[^'\\]*', )+'[^'\\]*'\]", entry.value):
            return ast.literal_eval(entry.value)[-2]
    parts: list[str] = []
    for part in node.name.split("/")[1:-1]:
        if parts and part.startswith(f"{parts[-1]}."):  # a Sequential's child repeats its parent's name
            parts.pop()
        parts.append(part)
    return ".".join(parts)


def in_plain_layout(model: Any, tensors: Arrays) -> Arrays:
    """Return the tensors, with those that onnxruntime's optimiser holds in blocks of channels put back in NCHW."""
    blocked: set[str] = set()
    block = None
    for node in model.graph.node:
        if node.domain == BLOCKED and node.op_type == "ReorderOutput":
            block = block or _block_size(tensors.get(node.input[0]), tensors.get(node.output[0]))
        elif node.domain == BLOCKED or blocked.intersection(node.input):
            blocked.update(node.output)
    found = {name: x for name, x in tensors.items() if block or name not in blocked}
    for name in blocked.intersection(found):
        if block and found[name].ndim == 4 and found[name].shape[1] % block == 0:
            found[name] = _unblocked(found[name], block)
    return found


def _block_size(blocked: np.ndarray | None, plain: np.ndarray | None) -> int | None:
    if blocked is None or plain is None:
        return None
    sizes = [size for size in BLOCKS if blocked.shape[1] % size == 0]
    return next((size for size in sizes if np.array_equal(_unblocked(blocked, size)[:, : plain.shape[1]], plain)), None)


def _unblocked(x: np.ndarray, block: int) -> np.ndarray:
    batch, channels, height, width = x.shape
    return np.moveaxis(x.reshape(batch, channels // block, height, width, block), -1, 2).reshape(x.shape)
