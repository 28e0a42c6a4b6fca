"""A file may hold an upload, a warm-up and many passes. This tells the repeats apart, and chooses a warm one."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from workbench.core import wording
from workbench.core.errors import RunWarning, WorkbenchError

T = TypeVar("T")
EVERY = "all"  # as `step`
MOSTLY = 0.9  # of a pass's ops, which must have run before for it to be warm
SLOWER = 2  # a pass that lasts this many times as long as a like one still compiles, loads or tunes
FILLS = re.compile(r"fill|zero|ones|rand|normal_|uniform|distribution", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Pass:
    signatures: Sequence[Hashable]  # of its ops or kernels
    busy_us: float
    span_us: float


def is_setup(name: str, op_class: str) -> bool:
    """Tell whether an op may only load or prepare a tensor, as a first pass does with its weights."""
    return op_class == "copy" or bool(FILLS.search(name))


def warm(passes: Sequence[Pass]) -> int | None:
    """Return the index of the median warm pass: one that repeats earlier ops, and is not much slower than its like."""
    seen: set[Hashable] = set()
    later = []
    for index, one in enumerate(passes):
        if one.signatures and sum(name in seen for name in one.signatures) >= MOSTLY * len(one.signatures):
            later.append(index)
        seen.update(one.signatures)
    if not later:
        return None
    sizes = collections.Counter(len(one.signatures) for one in passes)
    size = max((len(passes[index].signatures) for index in later), key=lambda size: (sizes[size], size))
    like = [index for index in later if len(passes[index].signatures) == size]
    quickest_us = min(passes[index].span_us for index in like)
    like = [index for index in like if passes[index].span_us <= SLOWER * quickest_us]
    return sorted(like, key=lambda index: passes[index].busy_us)[(len(like) - 1) // 2]


def choose(passes: Sequence[Pass], step: int | str | None) -> tuple[range, str, list[float]]:
    """Return the indices of the passes to show, the words for them, and the busy times of those like them.

    `step` counts from 1. By default it is a warm pass, or else the last.
    """
    if str(step).lower() == EVERY or (len(passes) == 1 and step in (None, 1, "1")):
        return range(len(passes)), f"all {len(passes):,} passes added up" if len(passes) > 1 else "its one pass", []
    if step is None:
        index = warm(passes) or len(passes) - 1
    elif str(step).isdecimal() and 1 <= int(step) <= len(passes):
        index = int(step) - 1
    else:
        raise WorkbenchError(f"step={step} does not exist: choose from 1 to {len(passes)}, or all")
    times_ms = [one.busy_us / 1e3 for one in passes]
    words = (
        f"pass {index + 1} of {len(passes):,}, which are busy for {wording.ms_range((min(times_ms), max(times_ms)))}"
    )
    like_us = [one.busy_us for one in passes if len(one.signatures) == len(passes[index].signatures)]
    return range(index, index + 1), words, like_us


def repeats(
    items: Sequence[T],
    signature: Callable[[T], Hashable],
    sets_up: Callable[[T], bool],
    span_us: Callable[[Sequence[T]], float],
) -> list[Sequence[T]]:
    """Split a sequence that is one run of several ops, over and over. Any other stays whole.

    The first run may have more ops that only set up, if it is also the slower for them. Otherwise these are layers.
    """
    names = list(map(signature, items))
    if periods := _periods(names):
        return [items[start : start + periods[0]] for start in range(0, len(items), periods[0])]
    working = [index for index, item in enumerate(items) if not sets_up(item)]
    for period in _periods([names[index] for index in working]):
        firsts, lasts = working[::period], working[period - 1 :: period]
        between = names[lasts[-2] + 1 : firsts[-1]]
        trailing = len(list(itertools.takewhile(bool, map(lambda a, b: a == b, between, names[lasts[-1] + 1 :]))))
        cuts = [0, *(last + 1 + trailing for last in lasts)]
        runs = [slice(*ends) for ends in itertools.pairwise(cuts)]
        is_regular = all(names[run] == names[runs[-1]] for run in runs[1:])
        if is_regular and span_us(items[runs[0]]) > SLOWER * span_us(items[runs[-1]]):
            return [items[run] for run in runs]
    return [items]


def _periods(names: list[Hashable]) -> list[int]:
    if len(set(names)) < 2:
        return []
    divisors = (period for period in range(2, len(names) // 2 + 1) if len(names) % period == 0)
    return [period for period in divisors if names[period:] == names[:-period]]


def unmarked(count: int, whole: str) -> RunWarning:
    """Say that passes were told apart only by `repeats`. `whole` is the setting that takes them all."""
    text = f"the file marks no passes, and its ops repeat {count} times, so one repeat is shown"
    return RunWarning("profile", f"{text}: if they are the layers of one pass, set {whole}")
