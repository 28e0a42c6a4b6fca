"""Tensors of any framework as numpy arrays, without importing a framework."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def is_tensor(x: object) -> bool:
    if isinstance(x, type | dict) or not hasattr(x, "dtype"):
        return False
    return hasattr(x, "is_nested") or hasattr(x, "shape")  # a nested one raises for its shape


def to_numpy(x: Any) -> np.ndarray:
    """The values on the host. Floats that numpy lacks (bf16, fp8, block floats) become float32."""
    torch, ttnn = sys.modules.get("torch"), sys.modules.get("ttnn")
    if torch and isinstance(x, torch.Tensor):
        return _from_torch(x.detach())
    if ttnn and isinstance(x, ttnn.Tensor):
        x = x.cpu()
        if x.dtype in (ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b):
            x = ttnn.to_dtype(x, ttnn.float32)
        return np.array(ttnn.to_layout(x, ttnn.ROW_MAJOR_LAYOUT).to_numpy())
    if str(getattr(x, "dtype", "")).startswith("key<"):  # JAX's random keys
        x = sys.modules["jax"].random.key_data(x)
    array = np.asarray(x.numpy() if type(x).__name__ == "OrtValue" else x)
    return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array


def width(x: np.ndarray) -> int:
    """Return the length of the last axis that has more than one place."""
    return next((n for n in reversed(x.shape) if n > 1), 1)


def copied(x: Any) -> Any:
    """Copy a tensor that its owner may write to again, as a loader does. Other frameworks' cannot be written to."""
    if isinstance(x, np.ndarray):
        return x.copy()
    return x.detach().clone() if hasattr(x, "detach") else x


def _from_torch(x: Any) -> np.ndarray:
    if x.is_nested:
        x = x.to_padded_tensor(0.0)
    elif x.is_quantized:
        x = x.dequantize()
    x = x.to_dense().cpu()
    if x.is_floating_point() and x.element_size() < 4:
        x = x.float()
    return x.numpy(force=True)


def children(tree: Any) -> dict[Any, Any] | None:
    """The members of a container, by key; None for anything else."""
    if is_tensor(tree):
        return None
    if isinstance(tree, Mapping):
        return dict(tree.items())
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return dict(enumerate(tree)) if isinstance(tree, list | tuple) else None


def leaves(tree: Any, path: str = "") -> dict[str, Any]:
    """What nested tuples, lists, mappings and dataclasses hold, by path."""
    members = children(tree)
    if members is None:
        return {path: tree}
    return {at: leaf for key, child in members.items() for at, leaf in leaves(child, f"{path}[{key!r}]").items()}


def tensors(tree: Any) -> list[Any]:
    return [leaf for leaf in leaves(tree).values() if is_tensor(leaf)]


def map_tensors(fn: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `fn` to each tensor, in the order of `tensors`; other values pass through."""
    return map_leaves(lambda leaf: fn(leaf) if is_tensor(leaf) else leaf, tree)


def map_leaves(fn: Callable[[Any], Any], tree: Any) -> Any:
    members = children(tree)
    if members is None:
        return fn(tree)
    return rebuilt(tree, {key: map_leaves(fn, child) for key, child in members.items()})


def rebuilt(tree: Any, mapped: dict[Any, Any]) -> Any:
    """Return a container like `tree`, with those members."""
    if isinstance(tree, dict) and type(tree) is not dict:  # a library's own, whose members may be attributes too
        tree = copy.copy(tree)
        for key, value in mapped.items():
            tree[key] = value
        return tree
    if isinstance(tree, Mapping):
        return mapped
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))(list(mapped.values()))
    tree = copy.copy(tree)
    for name, value in mapped.items():
        object.__setattr__(tree, name, value)  # it may be frozen
    return tree
