"""The passes of a trace, from the steps, annotations and module calls in which its kernels were launched."""

import bisect
import collections
import dataclasses
import re
from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from workbench.core import op_classes, timeline, wording
from workbench.core.errors import RunWarning, WorkbenchError, nearest
from workbench.profiles import passes
from workbench.profiles.passes import EVERY, Pass

NUMBERED = re.compile(r"(step|iter|iteration|pass|batch|run)\W?_?\d+", re.IGNORECASE)
WARM_UP = re.compile(r"warm.?up", re.IGNORECASE)
MOST_OF_IT = 0.9  # of the kernels' time


class Mark(NamedTuple):
    name: str
    start: float  # in µs
    end: float
    kind: str  # step, annotation, or the call of a model


class Launched(Protocol):
    """What a reader says of a kernel."""

    name: str
    start: float
    end: float

    @property
    def launched(self) -> float: ...

    @property
    def call(self) -> object:
        """The same object for all the kernels of one call of an op."""

    @property
    def signature(self) -> Hashable:
        """What it shares with the same kernel of another pass."""

    @property
    def op_class(self) -> str: ...


K = TypeVar("K", bound=Launched)


@dataclasses.dataclass
class Shown(Generic[K]):
    kernels: list[K]
    part: str
    passes_us: list[float]
    warnings: list[RunWarning]


def busy_us(kernels: Sequence[Launched]) -> float:
    return timeline.gaps(sorted((kernel.start, kernel.end) for kernel in kernels))[1]


def some(kernels: Sequence[Launched]) -> str:
    return f"{wording.plural(len(kernels), 'kernel')} ({wording.ms(busy_us(kernels) / 1e3)})"


def show(kernels: list[K], marks: list[Mark], step: int | str | None) -> Shown[K]:
    """Take the kernels of one pass, in running order. `step` is its number, an annotation's name, or all."""
    kernels = sorted(kernels, key=lambda kernel: kernel.launched)
    marks = sorted(marks, key=lambda mark: (mark.start, -mark.end))
    warnings: list[RunWarning] = []
    if step is None or str(step).isdecimal() or str(step).lower() == EVERY:
        found = _passes(kernels, marks, warnings)
    else:
        found = _within(_named(marks, str(step), kernels), kernels)
        step = None
    chosen, words, passes_us = passes.choose([_summary(own) for _, own in found], step)
    if str(step).lower() == EVERY:
        return Shown(sorted(kernels, key=lambda kernel: kernel.start), words, [], [])

    mark, own = found[chosen[0]]
    if mark and mark.kind != "step":
        words = f"{words}, in {mark.name}" if len(found) > 1 else f"the pass in {mark.name}"
    inside = {id(kernel) for _, one in found for kernel in one}
    if outside := [kernel for kernel in kernels if id(kernel) not in inside]:
        words += f", without {some(outside)} outside {'those' if len(found) > 1 else 'it'}"
    return Shown(sorted(own, key=lambda kernel: kernel.start), words, passes_us, warnings if step is None else [])


def _summary(kernels: Sequence[Launched]) -> Pass:
    return Pass([kernel.name for kernel in kernels], busy_us(kernels), _span_us(kernels))


def _span_us(kernels: Sequence[Launched]) -> float:
    return max(kernel.end for kernel in kernels) - min(kernel.start for kernel in kernels)


def _passes(kernels: list[K], marks: list[Mark], warnings: list[RunWarning]) -> list[tuple[Mark | None, list[K]]]:
    """Try the profiler's steps, the marks that each hold the whole model, those that come again, and then repeats."""
    steps = _within([mark for mark in marks if mark.kind == "step"], kernels)
    if len(steps) > 1:
        return steps
    kernels = steps[0][1] if steps else kernels
    marks = [mark for mark in marks if mark.kind != "step"]
    whole = _whole(marks, kernels)
    if whole and WARM_UP.search(whole[-1].name):  # and what follows it is not marked
        kernels = [kernel for kernel in kernels if kernel.launched > whole[-1].end] or kernels
        whole = []
    if len(whole) > 1:
        return _within(whole, kernels)
    if again := _recurring(marks, kernels):
        return again

    around = None
    for mark, own in _within(whole, kernels):
        if not _is_most(own, kernels):
            around, kernels = mark, own
    if steps or any(mark.kind == "model" for mark in whole):  # what repeats in there is a loop of the model's own
        return [(around, kernels)]
    runs = passes.repeats(
        _calls(kernels),
        lambda call: call[-1].signature,
        lambda call: _sets_up(call[-1]),
        lambda calls: _span_us([kernel for call in calls for kernel in call]),
    )
    if len(runs) > 1:
        warnings.append(passes.unmarked(len(runs), "step=all"))
    return [(around, [kernel for call in run for kernel in call]) for run in runs]


def _calls(kernels: list[K]) -> list[list[K]]:
    """Group the kernels by their op. Its last one stands for it, since a first call may try out others."""
    calls = collections.defaultdict(list)
    for kernel in kernels:
        calls[id(kernel.call)].append(kernel)
    return list(calls.values())


def _sets_up(kernel: Launched) -> bool:
    return passes.is_setup(str(kernel.signature), kernel.op_class)


def _whole(marks: list[Mark], kernels: list[K]) -> list[Mark]:
    """Find the innermost marks that each hold every kind of matmul, convolution and lookup in the trace."""
    working = [call[-1] for call in _calls(kernels) if not _sets_up(call[-1])] if marks else []
    heavy = [kernel for kernel in working if kernel.op_class in (*op_classes.MATMULS, "lookup")] or working
    heavy.sort(key=lambda kernel: kernel.launched)
    times = [kernel.launched for kernel in heavy]
    names = [kernel.signature for kernel in heavy]
    kinds = len(set(names))
    return _innermost([mark for mark in marks if kinds and len(set(names[_slice(mark, times)])) == kinds])


def _innermost(marks: list[Mark]) -> list[Mark]:
    return [
        mark for mark, after in zip(marks, [*marks[1:], None], strict=False) if not after or after.start >= mark.end
    ]


def _recurring(marks: list[Mark], kernels: list[K]) -> list[tuple[Mark | None, list[K]]]:
    """Find marks of one name that hold most of the time, though their work differs."""
    by_name = collections.defaultdict(list)
    for mark in marks:
        by_name[NUMBERED.sub("", mark.name)].append(mark)
    for same in (same for same in by_name.values() if len(same) > 1):
        found = _within(_innermost(same), kernels)
        if len(found) > 1 and _is_most([kernel for _, own in found for kernel in own], kernels):
            return found
    return []


def _is_most(part: Sequence[Launched], kernels: Sequence[Launched]) -> bool:
    own_us, all_us = (sum(kernel.end - kernel.start for kernel in group) for group in (part, kernels))
    return own_us >= MOST_OF_IT * all_us


def _named(marks: list[Mark], name: str, kernels: list[K]) -> list[Mark]:
    """Find the marks of that name, or else those that have it in theirs."""
    times = [kernel.launched for kernel in kernels]
    marks = [mark for mark in marks if times[_slice(mark, times)]]
    found = [mark for mark in marks if name.lower() == mark.name.lower()]
    found = found or [mark for mark in marks if name.lower() in mark.name.lower()]
    if not found:
        names = list(dict.fromkeys(mark.name for mark in marks))
        hint = nearest(name, names) if names else "give a pass's number, or all"
        raise WorkbenchError(f"step={name} is no annotation with a kernel in it: {hint}")
    return _innermost(found)


def _slice(mark: Mark, times: list[float]) -> slice:
    return slice(bisect.bisect_left(times, mark.start), bisect.bisect_left(times, mark.end))


def _within(marks: list[Mark], kernels: list[K]) -> list[tuple[Mark | None, list[K]]]:
    """Pair each mark that has any with the kernels that were launched in it."""
    times = [kernel.launched for kernel in kernels]
    return [(mark, own) for mark in marks if (own := kernels[_slice(mark, times)])]
