"""What every profiler's reader gives: the ops of one pass, in running order, with their times and their work."""

import collections
import dataclasses
import json
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

from workbench.core import record, wording
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.host.hardware import Device
from workbench.core.roofline import Ceilings
from workbench.core.work import OpCost, Reread

T = TypeVar("T")
SCHEMA = "workbench-profile/1"
EVERY = "all"  # as `step`


@dataclasses.dataclass(frozen=True)
class TimedOp:
    """One op, with all its kernels."""

    op: str
    op_class: str
    device_us: float
    gap_us: float = 0.0  # for which the device stood idle before it
    module: str = ""
    shapes: str | None = None
    cost: OpCost | None = None  # None where the op is unknown, or the file does not say enough
    kernels: int = 1
    peak_share: float = 1.0  # of the device's matrix units, for an op that was given only some cores
    details: Mapping[str, object] = dataclasses.field(default_factory=dict)  # more columns for `Profile.ops`


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Timeline:
    ops: list[TimedOp]
    device: Device
    measured_by: str
    busy_us: float  # kernels that overlap count once
    part: str  # which of the file's ops these are
    ceilings: Ceilings | None = None
    passes_us: Sequence[float] = ()  # the busy time of each like pass
    left_out: Mapping[str, int] = dataclasses.field(default_factory=dict)  # ops of the pass with no time, by cause
    plain_us: float | None = None  # a pass with no profiler attached
    captured: bool = False  # the ops are replayed from a graph or a trace, though they may be profiled outside it
    warnings: list[RunWarning] = dataclasses.field(default_factory=list)

    def to_json(self) -> str:
        warnings = [(RunWarning.kind_of(text), text) for text in self.warnings]
        return json.dumps({"schema": SCHEMA} | record.plain(vars(self) | {"warnings": warnings}))

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        def cost(fields: dict[str, Any]) -> OpCost:
            fields["dims"] = tuple(fields["dims"])
            fields["rereads"] = tuple(Reread(*read) for read in fields["rereads"])
            return OpCost(**fields)

        fields = {name: value for name, value in saved.items() if name != "schema"}
        fields["ops"] = [TimedOp(**op | {"cost": op["cost"] and cost(op["cost"])}) for op in saved["ops"]]
        fields["device"] = Device(**saved["device"])
        is_tt = fields["device"].kind == "tt"
        fields["ceilings"] = saved["ceilings"] and Ceilings(**saved["ceilings"] | {"tensix": is_tt})
        fields["warnings"] = [RunWarning(*warning) for warning in saved["warnings"]]
        return cls(**fields)


def gaps(spans: Iterable[tuple[float, float]]) -> tuple[list[float], float]:
    """Return the idle time before each span, and the length of their union. They come sorted by their starts."""
    idle = []
    busy = 0.0
    clock = None
    for start, end in spans:
        clock = start if clock is None else clock
        idle.append(max(start - clock, 0.0))
        busy += max(end - max(start, clock), 0.0)
        clock = max(clock, end)
    return idle, busy


def repeats(items: Sequence[T], signature: Callable[[T], Hashable]) -> list[Sequence[T]]:
    """Split a sequence that is one run of several ops, over and over. Any other stays whole."""
    names = list(map(signature, items))
    if len(set(names)) > 1:
        for period in range(2, len(names) // 2 + 1):
            if len(names) % period == 0 and names[period:] == names[:-period]:
                return [items[start : start + period] for start in range(0, len(items), period)]
    return [items]


def unmarked(count: int, whole: str) -> RunWarning:
    """Say that passes were told apart only by `repeats`. `whole` is the setting that takes them all."""
    text = f"the file marks no passes, and its ops repeat {count} times, so one repeat is shown"
    return RunWarning("profile", f"{text}: if they are the layers of one pass, set {whole}")


def choose(
    passes: Sequence[Sequence[T]], busy_us: Callable[[Sequence[T]], float], step: int | str | None
) -> tuple[Sequence[T], str, list[float]]:
    """Return one pass, the words for it, and the busy times of those like it.

    `step` counts from 1. By default it is the median of the passes that have the commonest number of kernels.
    """
    if str(step).lower() == EVERY or (len(passes) == 1 and step in (None, 1, "1")):
        words = f"all {len(passes):,} passes added up" if len(passes) > 1 else "its one pass"
        return [item for one in passes for item in one], words, []
    times = list(map(busy_us, passes))
    if step is None:
        size = collections.Counter(map(len, reversed(passes))).most_common(1)[0][0]
        like = sorted((index for index, one in enumerate(passes) if len(one) == size), key=times.__getitem__)
        index = like[(len(like) - 1) // 2]
    elif str(step).isdecimal() and 1 <= int(step) <= len(passes):
        index = int(step) - 1
    else:
        raise WorkbenchError(f"step={step} does not exist: choose from 1 to {len(passes)}, or all")
    spread = f"{wording.figure(min(times) / 1e3)} to {wording.ms(max(times) / 1e3)}"
    like_us = [us for us, one in zip(times, passes, strict=True) if len(one) == len(passes[index])]
    return passes[index], f"pass {index + 1} of {len(passes):,}, which are busy for {spread}", like_us
