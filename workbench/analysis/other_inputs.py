"""Several sets of inputs for one model, so that a port or a search is not judged on one alone."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from workbench.analysis import padding
from workbench.core import arrays, masks, objects, slices

Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # by position, and by name

HELD_OUT_PARTS = 3  # of a batch; a policy that misses the budget on one uses it up
NOISE = 0.5  # of a tensor's standard deviation
LARGER, SMALLER = 3, 0.7  # scales


def same(a: Any, b: Any) -> bool:
    """Tell whether two trees hold the same tensors."""
    first = arrays.tensors(a)
    second = arrays.tensors(b)
    if len(first) != len(second):
        return False
    return all(np.array_equal(arrays.to_numpy(x), arrays.to_numpy(y)) for x, y in zip(first, second, strict=True))


def split_batch(example: Inputs) -> list[Inputs]:
    """Return every other row of the batch, and then the rest in a few parts. Empty where no two rows differ.

    Rows are repeated up to the batch's size, which a model or a graph may have fixed.
    """
    sizes = {len(x) for x in arrays.tensors(example) if len(x.shape) > 1} - {1}
    if len(sizes) != 1:
        return []
    batch = sizes.pop()

    def take(rows: np.ndarray) -> Inputs:
        index = np.resize(rows, batch).tolist()
        return arrays.map_tensors(lambda x: x[index] if tuple(x.shape[:1]) == (batch,) else x, example)

    held_out = np.arange(1, batch, 2)
    searched = take(np.arange(0, batch, 2))
    parts = [take(rows) for rows in np.array_split(held_out, min(HELD_OUT_PARTS, len(held_out)))]
    parts = [part for part in parts if not same(part, searched)]
    return [searched, *parts] if parts else []


def varied(example: Inputs, seed: int) -> Inputs:
    """Add noise to floats, and put integers, such as tokens, in another order. Masks stay as they are."""
    rng = np.random.default_rng(seed)

    def vary(x: Any) -> Any:
        values = arrays.to_numpy(x)
        if len(np.unique(values)) <= 2:
            return x
        if values.dtype.kind in "iu":
            values = rng.permuted(values, axis=-1)
        elif values.dtype.kind == "f" and masks.find(values) is None:
            values = values + NOISE * values.std() * rng.standard_normal(values.shape).astype(values.dtype)
        return values if isinstance(x, np.ndarray) else x.new_tensor(values)

    return arrays.map_tensors(vary, example)


def made_from(example: Inputs, named: Mapping[str, Any], may_saturate: bool) -> dict[str, Inputs]:
    """Return further inputs of the example's shapes, each under a description. `named` are its inputs by name.

    A format that `may_saturate` may have been calibrated on the example's range, so its values are only scaled down.
    """
    rng = np.random.default_rng(0)
    masking = {id(x): mark for x, mark in padding.any_masks_among(named)}
    scale = SMALLER if may_saturate else LARGER

    def changed(change: Callable[[np.ndarray], np.ndarray], pad: bool = False) -> Inputs:
        def change_one(_: str, x: Any) -> Any:
            values = arrays.to_numpy(x)
            if (id(x) in masking and not pad) or not values.size or getattr(x, "is_nested", False):
                return x
            values = np.asarray(_padded(values, masking[id(x)]) if id(x) in masking else change(values), values.dtype)
            return x.new_tensor(values) if hasattr(x, "new_tensor") else values

        return objects.map_named(change_one, example)

    made = {
        "the example with other values": changed(lambda x: _other_floats(x, rng)),
        f"the example times {scale:g}": changed(lambda x: scale * x if _is_continuous(x) else x),
        f"the example with {'padding' if masking else 'other integers'}": changed(
            lambda x: _other_integers(x, rng), pad=True
        ),
    }
    return {label: inputs for label, inputs in made.items() if not same(*map(objects.opened, (inputs, example)))}


def resized(example: Inputs, named: Mapping[str, Any], axes: Mapping[str, int]) -> dict[str, Inputs]:
    """Return the example at other sizes of one free axis. `axes` has it by each input's path in `named`."""
    by_path = objects.named(dict(named))
    axis_of = {id(by_path[path]): axis for path, axis in axes.items() if path in by_path}
    sizes = {by_path[path].shape[axis] for path, axis in axes.items() if path in by_path}
    if len(sizes) != 1 or not (size := sizes.pop()):
        return {}

    def at_size(new: int) -> Inputs:
        def resize(_: str, x: Any) -> Any:
            if id(x) not in axis_of:
                return x
            values = arrays.to_numpy(x)
            more = _other_floats(values, np.random.default_rng(0)).astype(values.dtype)
            values = np.concatenate([values, more], axis_of[id(x)]).take(range(new), axis_of[id(x)])
            return x.new_tensor(values) if hasattr(x, "new_tensor") else values

        return objects.map_named(resize, example)

    others = [2 * size] if size < 4 else [size // 2, 2 * size]
    return {f"the example with a free axis at {new}, and not {size}": at_size(new) for new in others}


def _is_continuous(x: np.ndarray) -> bool:
    """Tell values from masks, whether those are zeros and ones or zeros and a fill."""
    if x.dtype.kind != "f" or (masks.find(x) is not None and x.min() < 0):
        return False
    return not (np.isin(x, (0, 1)).all() and x.any())


def _other_floats(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add noise, within the range of the example. Each channel of the last axis keeps its own scale."""
    if not _is_continuous(x):
        return x
    if x.min() == x.max():  # as a first state, or one timestep
        return x * SMALLER if x.any() else NOISE**2 * rng.random(x.shape)
    by_channel = 1 < x.shape[-1] <= x.size / slices.FEW
    axes = tuple(range(x.ndim - 1)) if by_channel else None
    noise = NOISE * np.minimum(x.std(axes), np.abs(x) + np.median(np.abs(x))) * rng.standard_normal(x.shape)
    other = np.clip(x + noise, x.min(axes), x.max(axes))
    return np.rint(other) if (x == np.rint(x)).all() else other


def _other_integers(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Reorder them, which keeps tokens valid. Positions stay, and a lone value, such as one token, is halved."""
    if x.dtype.kind not in "iu" or x.max() <= 1:
        return x
    if x.min() == x.max():
        return x // 2
    if x.shape[-1] == 1:
        return np.roll(x, 1, axis=0)
    return x if (np.diff(x.astype(np.int64)) == 1).all() and x.shape[-1] > 2 else _reordered(x, rng)


def _reordered(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    other = rng.permuted(x, axis=-1)
    return np.roll(x, 1, axis=-1) if np.array_equal(other, x) else other


def _padded(mask: np.ndarray, mark: int) -> np.ndarray:
    """Pad the last quarter of the longest row. Some kernels take padding only on the right."""
    lengths = (mask != mark).sum(-1)
    row = len(lengths) - 1 - int(lengths[::-1].argmax())
    kept = np.flatnonzero(mask[row] != mark)
    mask = mask.copy()
    if len(kept) > 2:
        mask[row, kept[-max(len(kept) // 4, 1) :]] = mark
    return mask
