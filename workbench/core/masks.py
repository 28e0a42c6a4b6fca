"""Where a tensor is masked. A fill such as -1e9 stands for "nothing here", and would hide any error beside it."""

import numpy as np

LEAST_FILL = 980.0  # -1000, less what an added logit or a rounding moves it by
ENDLESS = 1e30  # the ends of float32's and bf16's ranges, and infinity
HUGE = 1e8  # no measurement is so large, while a lone -1000 may be one
FP16_MAX = 65504.0
SPREAD = 0.02  # a fill that was added to the values, and not put in their place, varies by this share
GAP = 8  # fills are this many times larger than every other value
MOST_FILLS = 4  # masks that are added up give several
MANY = 8  # copies, by which any number is known for a fill


def find(x: np.ndarray) -> np.ndarray | None:
    """True at each infinite value, and at each fill that stands far apart from the rest. None where there are none."""
    if max(x.max(), -x.min()) < LEAST_FILL:
        return None
    size = np.abs(x)
    endless = size >= ENDLESS
    masked = endless.copy()
    for _ in range(MOST_FILLS):
        top = size.max(where=~masked, initial=0)
        if top < LEAST_FILL:
            break
        level = ~masked & (size >= (1 - 2 * SPREAD) * top)
        values = x[level]
        repeated = values.size >= MANY and values.min() == values.max()
        if not (repeated or (is_fill(values).all() and (values.size > 2 or top >= HUGE))):
            break
        masked |= level
        if not masked.all() and GAP * size.max(where=~masked, initial=0) < top:
            if size.max(where=~masked, initial=0) < LEAST_FILL:
                return masked
            endless = masked.copy()  # these are fills, whatever lies below them
    return endless if endless.any() else None


def is_fill(x: np.ndarray) -> np.ndarray:
    """True at the numbers that people mask with: the end of a format's range, or a large power of ten."""
    size = np.abs(x.astype(np.float64))
    finite = np.clip(size, 1, ENDLESS)
    power = finite / 10 ** np.rint(np.log10(finite))
    is_power = (np.abs(power - 1) <= SPREAD) | (np.abs(finite / FP16_MAX - 1) <= SPREAD)
    digit = finite / 10 ** np.floor(np.log10(finite))
    is_sum = (size >= HUGE) & (np.abs(digit / np.rint(digit) - 1) <= SPREAD)  # of several masks
    return (size >= ENDLESS) | is_sum | (is_power & (x <= -LEAST_FILL))


def agree(actual: np.ndarray, reference: np.ndarray, tolerance: float) -> np.ndarray:
    """At masked places: True where both sides hold the same number, or each its own fill of the same sign."""
    close = np.isclose(actual, reference, rtol=min(max(tolerance, 2.0**-8), SPREAD), atol=0)
    return close | (is_fill(actual) & is_fill(reference) & (np.sign(actual) == np.sign(reference)))


def written_as(x: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """A mask is written as booleans, or as zeros and a fill. Where the two sides differ in that, `x` in the other way.

    Libraries disagree on whether True hides a place or shows it, so the reading nearer to the reference is taken.
    """
    if x.shape != reference.shape or {x.dtype.kind, reference.dtype.kind} != {"b", "f"}:
        return x
    flags, added = (x, reference) if x.dtype.kind == "b" else (reference, x)
    hidden = added != 0
    if not hidden.any() or not is_fill(added[hidden]).all():
        return x
    true_hides = np.mean(flags == hidden) > 0.5
    if x is added:
        return hidden == true_hides
    return np.where(flags == true_hides, added.min(), 0).astype(added.dtype)
