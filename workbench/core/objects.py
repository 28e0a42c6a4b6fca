"""Inputs that are objects, such as a transformers cache, as plain containers and back.

A call may change such an object. It is therefore held open, and each call gets a new one around the same tensors.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from workbench.core import arrays

MOST_DEPTH = 4  # objects within objects


@dataclasses.dataclass(frozen=True)
class Opened:
    kind: type
    attributes: dict[str, Any]


class Fixed:
    """A tensor that a trace leaves where it is, as a constant, such as lengths that must stay on the host."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor


def opened(tree: Any, depth: int = 0) -> Any:
    """Replace each object that holds tensors by an `Opened`, which `arrays` sees into."""

    def open_leaf(leaf: Any) -> Any:
        if arrays.is_tensor(leaf) or callable(leaf) or not hasattr(leaf, "__dict__") or depth == MOST_DEPTH:
            return leaf
        attributes = opened(dict(vars(leaf)), depth + 1)
        return Opened(type(leaf), attributes) if arrays.tensors(attributes) else leaf

    return arrays.map_leaves(open_leaf, tree)


def closed(tree: Any) -> Any:
    """Undo `opened`, with new objects and containers."""
    if isinstance(tree, Fixed):
        return tree.tensor
    if isinstance(tree, Opened):
        made = tree.kind.__new__(tree.kind)  # type: ignore[call-overload]
        vars(made).update(closed(tree.attributes))
        return made
    members = arrays.children(tree)
    return tree if members is None else arrays.rebuilt(tree, {key: closed(x) for key, x in members.items()})


def map_named(fn: Callable[[str, Any], Any], tree: Any) -> Any:
    """Apply `fn(path, tensor)` to each tensor, also to those inside objects."""
    tree = opened(tree)
    paths = iter(path for path, leaf in arrays.leaves(tree).items() if arrays.is_tensor(leaf))
    return closed(arrays.map_tensors(lambda x: fn(next(paths), x), tree))


def named(tree: Any) -> dict[str, Any]:
    """Return each tensor by the path that `map_named` gives it."""
    return {path: leaf for path, leaf in arrays.leaves(opened(tree)).items() if arrays.is_tensor(leaf)}


def for_trace(
    fn: Callable[[Any, Any], Any], inputs: Any, fixed: Collection[str] = ()
) -> tuple[Callable[[Any, Any], Any], Any]:
    """Return `fn(args, kwargs)` and its inputs, in a form that a trace can hold and restore.

    The tensors at the paths in `fixed` are hidden from the trace.
    """
    paths = iter(named(inputs))
    held = arrays.map_tensors(lambda x: Fixed(x) if next(paths) in fixed else x, opened(inputs))
    if not fixed and len(arrays.tensors(held)) == len(arrays.tensors(inputs)):
        return fn, inputs

    def closing(args: Any, kwargs: Any) -> Any:
        return fn(*closed((args, kwargs)))

    closing.__wrapped__ = fn  # type: ignore[attr-defined]
    return closing, held
