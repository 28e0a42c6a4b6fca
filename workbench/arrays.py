"""Tensors of any framework as numpy arrays, without importing a framework."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def is_tensor(x: object) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype")


def to_numpy(x: Any) -> np.ndarray:
    """The values on the host. Floats that numpy lacks (bf16, fp8, block floats) become float32."""
    torch, ttnn = sys.modules.get("torch"), sys.modules.get("ttnn")
    if torch and isinstance(x, torch.Tensor):
        x = x.detach().cpu()
        return (x.float() if x.is_floating_point() and x.element_size() < 4 else x).numpy()
    if ttnn and isinstance(x, ttnn.Tensor):
        x = x.cpu()
        if x.dtype in (ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b):
            x = ttnn.to_dtype(x, ttnn.float32)
        return np.array(ttnn.to_layout(x, ttnn.ROW_MAJOR_LAYOUT).to_numpy())
    array = np.asarray(x.numpy() if type(x).__name__ == "OrtValue" else x)
    return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array


def map_tensors(fn: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `fn` to each tensor in nested tuples, lists and mappings; other values pass through."""
    if is_tensor(tree):
        return fn(tree)
    if isinstance(tree, Mapping):
        return {key: map_tensors(fn, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [map_tensors(fn, value) for value in tree]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    return tree


def tensors(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_tensors(found.append, tree)
    return found
