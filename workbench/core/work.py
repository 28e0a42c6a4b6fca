"""Counted work: a table of ops with their FLOPs and bytes, and the floor that it gives on any device."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from workbench.core import roofline, wording
from workbench.core.errors import RunWarning
from workbench.core.ops import Plan
from workbench.core.roofline import Ceilings, Floor

if TYPE_CHECKING:
    from workbench.core.display import Table

COLUMNS = ("name", "op", "op_class", "dtype", "flops", "weight_bytes", "activation_bytes")
FASTEST = "LoFi"


class Reread(NamedTuple):
    """Bytes of a weight or an input that an earlier op has read too. `last` and `now` number the call's reads."""

    nbytes: int
    last: int
    now: int
    is_input: bool = False
    weight: int = 0  # its place among the op's `weights`
    share: float | None = None  # of what earlier ops were charged for that weight, which holds in any format


@dataclasses.dataclass(frozen=True)
class OpCost:
    """One op. FLOPs are those of matmuls; a multiply-add counts 2."""

    op: str
    dtype: str  # what it multiplies in
    flops: int = 0
    weights: dict[str, int] = dataclasses.field(default_factory=dict)  # name: bytes that must come from memory
    activation_bytes: int = 0  # all else that it reads and writes, which could stay on chip
    dims: tuple[int, ...] = ()  # linear: M, K, N; attention: queries, keys, head width
    name: str = ""  # its matrix, module or node
    act: str | None = None
    op_class: str = ""  # the group that reports show it in; by default `op`
    fidelity: str | None = None  # Tenstorrent's math fidelity. Where it is not known, a floor takes the fastest
    details: Mapping[str, object] = dataclasses.field(default_factory=dict)  # more columns for `Work.ops`
    rereads: tuple[Reread, ...] = ()  # they are a part of `activation_bytes`
    masked_flops: int = 0  # the part of `flops` that a mask hides, and that a kernel may skip

    @property
    def weight_bytes(self) -> int:
        return sum(self.weights.values())

    @property
    def group(self) -> str:
        return self.op_class or self.op

    def compute_ms(self, ceilings: Ceilings) -> float:
        return ceilings.at_fidelity(self.fidelity or FASTEST).compute_ms(self.flops - self.masked_flops, self.dtype)

    def roofline_ms(self, ceilings: Ceilings) -> float:
        """The least time of this op alone, with its activations in memory."""
        return max(ceilings.memory_ms(self.weight_bytes + self.activation_bytes), self.compute_ms(ceilings))


@dataclasses.dataclass(frozen=True, repr=False)
class Work:
    """What one call does. Every counter gives one."""

    costs: list[OpCost]
    input_bytes: int = 0
    output_bytes: int = 0
    uncounted: list[str] = dataclasses.field(default_factory=list)  # ops with no rule, so that FLOPs may be missing
    plan: Plan = dataclasses.field(default_factory=dict)  # how each weight lies on the device, where that is known
    parameter_bytes: int | None = None  # every weight that is held, read or not
    ran: bool = False  # shapes were not enough, so the code was run, in whole or in part
    peak_l1_bytes: int | None = None  # Tenstorrent: the most on-chip memory that one core holds
    stages: Mapping[str, "Work"] = dataclasses.field(default_factory=dict)
    l1_limit_bytes: int | None = None  # and the most that a core can hold
    waits: list[str] = dataclasses.field(default_factory=list)  # where the host needs a value from the device

    @classmethod
    def in_stages(cls, stages: Mapping[str, "Work"]) -> Self:
        """Parts that cannot overlap, since each needs the whole result of the one before. Their floors add up."""
        parts = list(stages.values())
        return cls(
            costs=[cost for part in parts for cost in part.costs],
            input_bytes=sum(part.input_bytes for part in parts),
            output_bytes=sum(part.output_bytes for part in parts),
            uncounted=[op for part in parts for op in part.uncounted],
            waits=[place for part in parts for place in part.waits],
            plan={name: spec for part in parts for name, spec in part.plan.items()},
            stages=dict(stages),
        )

    @property
    def ops(self) -> "Table":
        """A DataFrame with a row for each op, in running order."""
        from workbench.core.display import Table

        rows = []
        for cost in self.costs:
            values = (cost.name, cost.op, cost.group, cost.dtype, cost.flops, cost.weight_bytes, cost.activation_bytes)
            rows.append(dict(zip(COLUMNS, values, strict=True)) | dict(cost.details))
        return Table(rows) if rows else Table(columns=COLUMNS)

    @property
    def warnings(self) -> list[RunWarning]:
        """What the count leaves out, and what will not fit."""
        found = []
        if self.uncounted:
            text = f"the FLOPs of {wording.some(self.uncounted)} were not counted, so the floor may be too low"
            found.append(RunWarning("loose_floor", text))
        if self.peak_l1_bytes and self.l1_limit_bytes and self.peak_l1_bytes > self.l1_limit_bytes:
            text = f"a core would need {self.peak_l1_bytes:,} bytes of L1, and has {self.l1_limit_bytes:,}"
            found.append(RunWarning("l1_overflow", text))
        return found

    @property
    def total_bytes(self) -> int:
        """The weights that are read."""
        return sum(cost.weight_bytes for cost in self.costs)

    @property
    def stored_bytes(self) -> int:
        """The weights that are read, each counted once."""
        largest: collections.Counter[str] = collections.Counter()
        for cost in self.costs:
            for name, nbytes in cost.weights.items():
                largest[name] = max(largest[name], nbytes)
        return largest.total()

    @property
    def floor_bytes(self) -> int:
        """What must cross memory: the weights that are read, the inputs and the outputs."""
        return self.total_bytes + self.input_bytes + self.output_bytes

    def reread_bytes(self, on_chip_bytes: int) -> int:
        """Return the least that must cross memory again, when the chip keeps the best bytes that it can hold.

        Taking the reads in order, and keeping what fits since each one's last, is optimal: it is Belady's rule.
        """
        # Only a matmul must read an input again. Other ops could be fused with the first reader.
        rereads = [read for cost in self.costs for read in cost.rereads if cost.flops or not read.is_input]
        held = np.zeros(max((read.now for read in rereads), default=0), np.int64)
        crossing = 0
        for read in rereads:
            between = held[read.last : read.now]
            kept = min(read.nbytes, on_chip_bytes - int(between.max()))
            between += kept
            crossing += read.nbytes - kept
        return crossing

    def streamed(self) -> "Work":
        """Return the same work on a chip with no cache, as Tenstorrent's: each read of a weight is charged in full."""
        charged: collections.Counter[str] = collections.Counter()
        costs = []
        for cost in self.costs:
            charged.update(cost.weights)
            names = list(cost.weights) or [cost.name]
            weights = collections.Counter(cost.weights)
            again = [read for read in cost.rereads if not read.is_input]
            for read in again:
                name = names[min(read.weight, len(names) - 1)]
                weights[name] += round((read.share or 0) * charged[name]) or read.nbytes
            activation_bytes = cost.activation_bytes - sum(read.nbytes for read in again)
            inputs = tuple(read for read in cost.rereads if read.is_input)
            changes = {"weights": dict(weights), "activation_bytes": activation_bytes, "rereads": inputs}
            costs.append(dataclasses.replace(cost, **changes) if again else cost)  # type: ignore[arg-type]
        return dataclasses.replace(self, costs=costs)

    @property
    def working_set_bytes(self) -> int:
        """What a cache would have to hold, for a replay to leave memory alone."""
        largest_op = max((cost.activation_bytes for cost in self.costs), default=0)
        return self.stored_bytes + max(self.input_bytes + self.output_bytes, largest_op)

    @property
    def flops(self) -> int:
        return sum(cost.flops for cost in self.costs)

    @property
    def flops_by_dtype(self) -> dict[str, int]:
        return _totals((cost.dtype, cost.flops) for cost in self.costs)

    @property
    def dtype(self) -> str | None:
        """The format that does most of the matmuls, or, where there are none, that holds most of the weights."""
        shares = self.flops_by_dtype or self.bytes_by(lambda cost, _: cost.dtype)
        return next(iter(shares), None)

    def bytes_by(self, label: Callable[[OpCost, str], str]) -> dict[str, int]:
        """`total_bytes`, split by `label(op, the weight's name)`, largest first."""
        return _totals((label(cost, name), n) for cost in self.costs for name, n in cost.weights.items())

    def floor(self, ceilings: Ceilings | str) -> Floor:
        """The floor and the unfused estimate, at `ceilings` or on the card of that name in params/devices/."""
        if isinstance(ceilings, str):
            ceilings = roofline.card(ceilings).ceilings()
        notes = ceilings.substitutions(self.flops_by_dtype)
        notes += [warning for warning in self.warnings if warning.kind == "loose_floor"]
        moved = self.streamed() if ceilings.tensix else self
        again = 0
        if ceilings.on_chip_bytes is not None:
            again = moved.reread_bytes(ceilings.on_chip_bytes)
        elif moved.reread_bytes(0) > moved.floor_bytes:
            notes.append(f"what {ceilings.device} holds on chip is not known, so weights that are read again are free")
        floor = Floor(
            memory_ms=ceilings.memory_ms(moved.floor_bytes + again),
            compute_ms=sum(cost.compute_ms(ceilings) for cost in self.costs),
            ceilings=ceilings,
            notes=tuple(notes),
            stages={name: stage.floor(ceilings) for name, stage in self.stages.items()},
        )
        one_by_one = sum(cost.roofline_ms(ceilings) for cost in self.costs)
        return dataclasses.replace(floor, unfused_ms=max(one_by_one, floor.ms))

    def least_ms(self, ceilings: Ceilings) -> float:
        """Return the floor, but only that of the matmuls if the data could stay on chip from call to call."""
        floor = self.floor(ceilings)
        held = self.stored_bytes + self.input_bytes + self.output_bytes
        return floor.compute_ms if held <= (ceilings.on_chip_bytes or 0) else floor.ms

    def in_tf32(self) -> "Work":
        """Return the same work with its float32 matmuls in TF32, which has float32's bytes."""
        costs = [dataclasses.replace(c, dtype="tf32") if c.flops and c.dtype == "float32" else c for c in self.costs]
        return dataclasses.replace(self, costs=costs)

    def by_class(self) -> "Table":
        """A row for each op class, with the most FLOPs first."""
        grouped = self.ops.groupby("op_class", sort=False)
        totals = grouped[["flops", "weight_bytes", "activation_bytes"]].sum()
        totals.insert(0, "ops", grouped.size())
        return totals.sort_values(["flops", "weight_bytes"], ascending=False).reset_index()

    def l1_use(self) -> str:
        limit = f" of {wording.size(self.l1_limit_bytes)}" if self.l1_limit_bytes else ""
        return f"a core's L1 peaks at {wording.size(self.peak_l1_bytes or 0)}{limit}"

    def __repr__(self) -> str:
        text = (
            f"{wording.plural(len(self.costs), 'op')} with {wording.flops(self.flops)}, "
            f"{wording.size(self.total_bytes)} of weights read, {wording.size(self.input_bytes)} in "
            f"and {wording.size(self.output_bytes)} out"
        )
        if self.peak_l1_bytes is not None:
            text += f"; {self.l1_use()}"
        if self.uncounted:
            text += f"; not counted: {wording.some(self.uncounted)}"
        return text

    def _repr_html_(self) -> str:
        from workbench.core.display import Note

        return Note(f"Counted: {self!r}.")._repr_html_() + self.by_class()._repr_html_()


def _totals(amounts: Iterable[tuple[str, int]]) -> dict[str, int]:
    totals: collections.Counter[str] = collections.Counter()
    for name, amount in amounts:
        if amount:
            totals[name] += amount
    return dict(totals.most_common())
