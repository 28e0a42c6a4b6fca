"""What every profiler's reader gives: the ops of one pass, in running order, with their times and their work."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from workbench.core import record
from workbench.core.errors import RunWarning
from workbench.core.host.hardware import Device
from workbench.core.roofline import Ceilings
from workbench.core.work import OpCost, Reread

SCHEMA = "workbench-profile/1"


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
    captured: bool = False  # its gaps are not known, as when a graph's ops were profiled outside it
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
