"""Is a tensor still right? PCC alone passes wrong tensors, so it is reported and never decides."""

import dataclasses
import math
from typing import Any

import numpy as np

from workbench import arrays
from workbench.errors import WorkbenchError

TOLERANCE = 0.03  # relative L2 error; a bfp8_b matmul gives about 0.01
SLICE_FACTOR = 8  # the worst row or channel may be this much worse than the whole


@dataclasses.dataclass(frozen=True)
class Check:
    """A figure that is undefined, such as the PCC of a constant, is None."""

    passed: bool
    reason: str = ""
    pcc: float | None = None
    cosine: float | None = None
    max_abs: float | None = None
    rel_l2: float | None = None
    worst_row: float | None = None
    worst_channel: float | None = None

    def __bool__(self) -> bool:
        return self.passed

    def row(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for name in ("pcc", "cosine", "max_abs", "rel_l2")}

    def _repr_html_(self) -> str:
        from workbench import display

        return display.html_table([dataclasses.asdict(self) | {"reason": self.reason or None}])


def check_close(actual: Any, reference: Any, tolerance: float = TOLERANCE) -> Check:
    """Judge shape, finiteness, relative L2 error, the worst row and the worst channel (the last axis)."""
    a, b = _numbers(actual), _numbers(reference)
    if a.shape != b.shape:
        return Check(False, f"shape {a.shape} differs from the reference's {b.shape}")
    if a.size == 0:
        return Check(False, "the tensors are empty")
    for side, x in (("the reference", b), ("the result", a)):
        if bad := int(x.size - np.isfinite(x).sum()):
            return Check(False, f"{side} has {bad} of {x.size} values that are NaN or infinite")

    width = next((n for n in reversed(a.shape) if n > 1), 1)
    a, b = (x.astype(np.float64).reshape(-1, width) for x in (a, b))
    error = a - b
    norm_a, norm_b, norm_error = (float(np.linalg.norm(x)) for x in (a, b, error))
    rel_l2 = norm_error / norm_b if norm_b else math.inf if norm_error else 0.0
    row, row_error = _worst_slice(error, b)
    channel, channel_error = _worst_slice(error.T, b.T)

    reason, limit = "", tolerance * SLICE_FACTOR
    if not rel_l2 <= tolerance:
        reason = f"relative L2 error {rel_l2:.3g} is over {tolerance:.3g}"
    elif not row_error <= limit:
        reason = f"row {row} has a relative error of {row_error:.3g}, over {limit:.3g}"
    elif not channel_error <= limit:
        reason = f"channel {channel} has a relative error of {channel_error:.3g}, over {limit:.3g}"
    cosine = _cosine(a, b) if norm_a and norm_b else None
    pcc = _cosine(a - a.mean(), b - b.mean()) if np.ptp(a) and np.ptp(b) else None
    return Check(not reason, reason, pcc, cosine, float(np.abs(error).max()), rel_l2, row_error, channel_error)


def _numbers(x: Any) -> np.ndarray:
    try:
        values = arrays.to_numpy(x)
    except (ValueError, TypeError, RuntimeError):
        values = np.array(None)
    if values.dtype.kind not in "biufc":
        raise WorkbenchError(f"check_close takes one tensor a side, not a {type(x).__name__}: call it for each output")
    return np.stack([values.real, values.imag]) if values.dtype.kind == "c" else values


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.clip(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b), -1, 1))


def _worst_slice(error: np.ndarray, reference: np.ndarray) -> tuple[int, float]:
    size, miss = (np.sqrt(np.einsum("ij,ij->i", x, x)) for x in (reference, error))
    if not size.any():
        return 0, math.inf if miss.any() else 0.0
    # A slice near zero is judged against a typical one; the median ignores an outlier channel.
    relative = miss / np.maximum(size, 0.5 * np.median(size[size > 0]))
    return int(relative.argmax()), float(relative.max())
