"""Is a tensor still right? PCC alone passes wrong tensors, so it is reported and never decides."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.core import arrays, masks, slices, tolerances, wording
from workbench.core.errors import WorkbenchError, one_line

STATUSES = ("ok", "undecided", "wrong")
PIECE = 1 << 15  # values that are compared at a time, so that they stay in the cache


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
    flipped: float | None = None  # of integers, the share that differs
    first_difference: tuple[int, ...] | None = None  # and the place of the first that does, along the last axis
    limit: float | None = None  # that a port's check applied
    is_lost: bool = False  # a whole channel is
    undecided: bool = False  # it has not passed, but to call it wrong would rest on a guess
    is_self_check: bool = False  # as a replay is checked against eager: it can fail, and proves nothing right

    @property
    def status(self) -> str:
        """The status of a row with this check."""
        if self.passed:
            return "ok"
        return "undecided" if self.undecided else "wrong"

    def __bool__(self) -> bool:
        return self.passed

    def row(self) -> dict[str, float | None]:
        figures = {name: getattr(self, name) for name in ("pcc", "cosine", "max_abs", "rel_l2")}
        return figures if self.flipped is None else figures | {"flipped": self.flipped}

    def _repr_html_(self) -> str:
        from workbench.core import display

        return display.html_table([{"status": self.status, "reason": self.reason or None, **self.row()}])


def check_close(
    actual: Any, reference: Any, tolerance: float = tolerances.DEFAULT, *, emulated: np.ndarray | None = None
) -> Check:
    """Judge shape, NaNs, masks, the relative L2 error, and each slice of each axis against its own variation.

    Integers must be equal. Tuples, lists, dicts and dataclasses are judged member by member, and give the worst.
    `emulated` is what rounding alone gives, where that is known: a slice may then have the error that it has there.
    """
    if _has_members(actual) or _has_members(reference):
        return _check_members(actual, reference, tolerance)

    a = _numbers(actual)
    b = _numbers(reference)
    if a.shape != b.shape:
        return Check(False, f"shape {a.shape} differs from the reference's {b.shape}")
    if a.size == 0:
        return Check(False, "the tensors are empty")
    for side, x in (("the reference", b), ("the result", a)):
        if np.isnan(x.max()):
            return Check(False, f"{side} has {int(np.isnan(x).sum())} of {x.size} values that are NaN")
    if _are_integers(a, b):
        return _check_integers(a, b)
    return _check_floats(a, b, tolerance, emulated if emulated is not None and emulated.shape == b.shape else None)


def errors_of(actual: Any, reference: Any) -> Check:
    """Do as `check_close`, in less time, for a caller that wants only the errors: there may be no PCC or cosine."""
    is_plain = all(isinstance(x, np.ndarray) and x.dtype == np.float32 and x.size for x in (actual, reference))
    is_plain = is_plain and actual.shape == reference.shape
    if not is_plain or not all(x.min() > -masks.LEAST_FILL and x.max() < masks.LEAST_FILL for x in (actual, reference)):
        return check_close(actual, reference)
    return _measure(actual, reference, math.inf, correlate=False)


def lost_slice(actual: np.ndarray, reference: np.ndarray) -> str:
    """Describe a channel, or another slice, of which little is left."""
    if reference.dtype.kind != "f":
        return ""
    masked = masks.find(reference)
    return slices.lost(*(x if masked is None else np.where(masked, 0, x) for x in (actual, reference)))


def worst(checks: Mapping[str, Check]) -> Check:
    """The one that failed by most, or else the one with the largest error. Its reason starts with its name."""
    name = max(checks, key=lambda name: (STATUSES.index(checks[name].status), checks[name].rel_l2 or 0))
    check = checks[name]
    if check.passed or not name:
        return check
    return dataclasses.replace(check, reason=f"{name}: {check.reason}")


def _has_members(x: Any) -> bool:
    """Lists of plain numbers, however deeply nested, are one tensor."""
    members = arrays.children(x)
    if members is None:
        return False
    if not isinstance(x, list | tuple):
        return True
    if isinstance(x, tuple) and any(isinstance(member, list) for member in x):
        return True
    return not all(isinstance(leaf, numbers.Number | np.generic) for leaf in arrays.leaves(x).values())


def _check_members(actual: Any, reference: Any, tolerance: float) -> Check:
    found = _members(actual)
    wanted = _members(reference)
    if found.keys() != wanted.keys():
        names = [wording.some(map(str, side)) or "none" for side in (found, wanted)]
        return Check(False, f"its members ({names[0]}) are not the reference's ({names[1]})")
    checks = {}
    for key, member in wanted.items():
        other = found[key]
        if isinstance(member, str | None) or isinstance(other, str | None):
            if type(member) is not type(other) or member != other:
                checks[f"member {key}"] = Check(False, f"{one_line(repr(other), 40)} is not the reference's value")
        elif not (_is_empty(member) and _is_empty(other)):
            checks[f"member {key}"] = check_close(other, member, tolerance)
    return worst(checks) if checks else Check(False, "there is no tensor to compare")


def _members(x: Any) -> dict[Any, Any]:
    """A tensor's are its slices, so that a list of tensors can be compared with the same stacked."""
    if arrays.is_tensor(x) and len(x.shape):
        return dict(enumerate(arrays.to_numpy(x)))
    return arrays.children(x) or {}


def _is_empty(x: Any) -> bool:
    leaves = arrays.leaves(x).values()
    return all(leaf is None or (arrays.is_tensor(leaf) and 0 in tuple(leaf.shape)) for leaf in leaves)


def _are_integers(a: np.ndarray, b: np.ndarray) -> bool:
    """One side may hold them as floats, as a device with no integer type does."""
    if a.dtype.kind == "f" and b.dtype.kind == "f":
        return False
    return all(x.dtype.kind != "f" or (np.isfinite(x).all() and (x == np.rint(x)).all()) for x in (a, b))


def _check_integers(a: np.ndarray, b: np.ndarray) -> Check:
    differing = int(np.count_nonzero(a != b))
    figures = _measure(a.astype(np.float64), b.astype(np.float64), math.inf)
    if not differing:
        return dataclasses.replace(figures, flipped=0.0)
    first = tuple(min(np.argwhere(np.atleast_1d(a != b)).tolist(), key=lambda place: place[-1]))
    reason = f"{differing:,} of {a.size:,} integers differ, the first at {list(first)}"
    return dataclasses.replace(figures, passed=False, reason=reason, flipped=differing / a.size, first_difference=first)


def _check_floats(a: np.ndarray, b: np.ndarray, tolerance: float, emulated: np.ndarray | None) -> Check:
    a, b = (x if x.dtype in (np.float32, np.float64) else x.astype(np.float64) for x in (a, b))
    masked = masks.find(b)
    if masked is not None:
        if np.isinf(b).all():
            return Check(False, "every value of the reference is infinite")
        if missed := int(np.count_nonzero(~masks.agree(a[masked].astype(float), b[masked].astype(float), tolerance))):
            return Check(False, f"{missed:,} of the {int(masked.sum()):,} places that the reference masks differ")
        a = np.where(masked, 0, a)
        b = np.where(masked, 0, b)
        emulated = None if emulated is None else np.where(masked, 0, emulated)
    if bad := int(np.isinf(a).sum()):
        return Check(False, f"the result has {bad} of {a.size} values that are infinite where the reference's are not")
    check = _measure(a, b, tolerance)
    if check.passed and check.max_abs and tolerance < math.inf:
        reason = slices.fault(a, b, tolerance, emulated)
        return dataclasses.replace(check, passed=not reason, reason=reason)
    return check


def _measure(a: np.ndarray, b: np.ndarray, tolerance: float, correlate: bool = True) -> Check:
    a = a.reshape(-1, arrays.width(a))
    b = b.reshape(a.shape)
    sums = _Sums(a, b, correlate)
    norm_b, norm_error = (math.sqrt(x.sum()) for x in sums.by_channel)
    rel_l2 = math.inf if norm_error else 0.0
    if norm_b:
        rel_l2 = norm_error / norm_b
    row_error = _worst_slice(*sums.by_row)
    channel_error = _worst_slice(*sums.by_channel)
    reason = "" if rel_l2 <= tolerance else f"relative L2 error {rel_l2:.3g} is over {tolerance:.3g}"
    pcc, cosine = (sums.pcc(), sums.cosine()) if correlate else (None, None)
    return Check(not reason, reason, pcc, cosine, sums.max_abs, rel_l2, row_error, channel_error)


class _Sums:
    """What the figures need of two matrices, added up in float64 with no whole copy of either."""

    def __init__(self, a: np.ndarray, b: np.ndarray, correlate: bool) -> None:
        self.size = a.size
        self.by_row = np.zeros((2, a.shape[0]))  # the squares of the reference, and of the error
        self.by_channel = np.zeros((2, a.shape[1]))
        self.max_abs = 0.0
        self.origin = np.array([a[0, 0], b[0, 0]], float)  # moments about a typical value lose no digits
        self.totals = np.zeros(2)
        self.products = np.zeros((2, 2))
        height = max(PIECE // a.shape[1], 1)
        for start in range(0, len(a), height):
            rows = slice(start, start + height)
            wide = b[rows].astype(np.float64)
            self._add_errors(rows, a[rows], wide)
            if correlate:
                self._add_products(a[rows].astype(np.float64), wide)

    def _add_errors(self, rows: slice, a: np.ndarray, b: np.ndarray) -> None:
        error = a - b
        self.max_abs = max(self.max_abs, float(error.max()), -float(error.min()))
        for i, x in enumerate((b, error)):
            self.by_row[i, rows] = np.einsum("ij,ij->i", x, x)
            self.by_channel[i] += np.einsum("ij,ij->j", x, x)

    def _add_products(self, a: np.ndarray, b: np.ndarray) -> None:
        a -= self.origin[0]
        b -= self.origin[1]
        self.totals += a.sum(), b.sum()
        shared = np.vdot(a, b)
        self.products += [[np.vdot(a, a), shared], [shared, np.vdot(b, b)]]

    def pcc(self) -> float | None:
        return _cosine(self.products - np.outer(self.totals, self.totals) / self.size)

    def cosine(self) -> float | None:
        mixed = np.outer(self.totals, self.origin)
        return _cosine(self.products + mixed + mixed.T + self.size * np.outer(self.origin, self.origin))


def _numbers(x: Any) -> np.ndarray:
    try:
        values = arrays.to_numpy(x)
    except (ValueError, TypeError, RuntimeError):
        values = np.array(None)
    if values.dtype.kind not in "biufc":
        raise WorkbenchError(f"check_close compares tensors, and containers of them, and not a {type(x).__name__}")
    return np.stack([values.real, values.imag]) if values.dtype.kind == "c" else values


def _cosine(products: np.ndarray) -> float | None:
    """Return the cosine of two vectors from their 2 by 2 inner products, or None if one has no length."""
    if not (products[0, 0] > 0 and products[1, 1] > 0):
        return None
    return float(np.clip(products[0, 1] / math.sqrt(products[0, 0]) / math.sqrt(products[1, 1]), -1, 1))


def _worst_slice(reference_squares: np.ndarray, error_squares: np.ndarray) -> float:
    size, miss = np.sqrt(reference_squares), np.sqrt(error_squares)
    if not size.any():
        return math.inf if miss.any() else 0.0
    # A slice near zero is judged against a typical one; the median ignores an outlier channel.
    relative = miss / np.maximum(size, 0.5 * np.median(size[size > 0]))
    return float(relative.max())
