"""A profile's table of ops, with each op against its floor, and the sums and warnings that follow from it."""

import collections
from collections.abc import Sequence

import pandas as pd

from workbench.core import display, op_classes, wording
from workbench.core.display import Table
from workbench.core.errors import RunWarning
from workbench.core.record import Row
from workbench.core.roofline import Ceilings
from workbench.core.timeline import TimedOp
from workbench.profiles.modules import TOP

NUMBERS = "device_us flops floor_us gain_us gap_us dram_bytes dram_share matrix_share".split()
COLUMNS = ["op", "op_class", "module", *NUMBERS[:5], "binds", "dtype", "shapes", "nth", "kernels", *NUMBERS[5:]]
NOTICEABLE = 0.1  # of the floor
SUMS = ("calls", "device_us", "floored_us", "floor_us", "gain_us")


def of_ops(ops: Sequence[TimedOp], ceilings: Ceilings | None) -> Table:
    """Make a row for each op. `nth` tells apart those that have one name and the same shapes."""
    seen: collections.Counter[tuple[str, str | None]] = collections.Counter()
    rows = []
    for op in ops:
        seen[op.op, op.shapes] += 1
        row: Row = dict.fromkeys(COLUMNS)
        row |= {name: getattr(op, name) for name in ("op", "op_class", "module", "device_us", "gap_us", "shapes")}
        row |= {"nth": seen[op.op, op.shapes], "kernels": op.kernels}
        rows.append(row | _against_floor(op, ceilings) | dict(op.details))
    return Table(rows).astype(dict.fromkeys(NUMBERS, float))


def _against_floor(op: TimedOp, ceilings: Ceilings | None) -> Row:
    cost = op.cost
    if cost is None:
        return {}
    nbytes = cost.weight_bytes + cost.activation_bytes
    row: Row = {"flops": cost.flops, "dram_bytes": nbytes, "dtype": cost.dtype}
    if len(cost.dims) == 3 and op.op_class == "matmul":
        row |= dict(zip("mkn", cost.dims, strict=True))
    if ceilings is None:
        return row
    memory_us = ceilings.memory_ms(nbytes) * 1e3
    compute_us = cost.compute_ms(ceilings) * 1e3 / op.peak_share
    floor_us = max(memory_us, compute_us)
    row |= {"floor_us": floor_us, "gain_us": max(op.device_us - floor_us, 0.0)}
    row["binds"] = "memory" if memory_us >= compute_us else "compute"
    if op.device_us:
        row |= {"dram_share": memory_us / op.device_us, "matrix_share": compute_us / op.device_us}
    return row


def summed(ops: pd.DataFrame, by: str | list[str]) -> Table:
    """Sum the ops of each group, with the most time first. `x_floor` is of the ops that have a floor."""
    ops = ops.assign(calls=1, floored_us=ops.device_us.where(ops.floor_us.notna()))
    sums = ops.groupby(by, sort=False, dropna=False)[list(SUMS)].sum(min_count=1)
    table = Table({"ops": sums.calls, "device_ms": sums.device_us / 1e3, "share": sums.device_us / ops.device_us.sum()})
    table["floor_ms"] = sums.floor_us / 1e3
    table["x_floor"] = sums.floored_us / sums.floor_us.where(sums.floor_us > 0)
    table["gain_ms"] = sums.gain_us / 1e3
    return table.sort_values("device_ms", ascending=False, kind="stable").reset_index()


def down_to(modules: pd.Series, depth: int | None) -> pd.Series:
    """Cut each module's path to its first `depth` parts."""
    return modules.map(lambda path: ".".join(path.split(".")[:depth]) or TOP)


def totals(ops: pd.DataFrame) -> Row:
    """Return the floor, and the time of the ops that it is of."""
    floored = ops[ops.floor_us.notna()]
    floor_ms = float(floored.floor_us.sum()) / 1e3 or None
    floored_ms = float(floored.device_us.sum()) / 1e3 or None
    return {
        "floor_ms": floor_ms,
        "floored_ms": floored_ms,
        "x_floor": floored_ms / floor_ms if floor_ms and floored_ms else None,
        "ops": len(ops),
        "ops_without_floor": int(ops.floor_us.isna().sum()),
        "gaps_ms": ops.gap_us.sum() / 1e3,
    }


def warnings_of(ops: pd.DataFrame, on_chip_bytes: int = 0) -> list[RunWarning]:
    """Name the ops that have no floor, and those that beat theirs."""
    found = []
    ops = ops.reindex(columns=[*COLUMNS, "stale_shapes", "line"])
    lacking = ops[ops.floor_us.isna() & ops.stale_shapes.isna()]
    if len(lacking):
        names = wording.some(summed(lacking, "op").op)
        amount = f"{wording.plural(len(lacking), 'op')} ({wording.ms(lacking.device_us.sum() / 1e3)})"
        found.append(
            RunWarning("no_floor", f"there is no floor for {amount}, unknown or not described in full: {names}")
        )
    cached = ops[(ops.dram_share > 1) & (ops.dram_bytes <= on_chip_bytes)]
    if cached.floor_us.sum() > NOTICEABLE * ops.floor_us.sum():
        text = f"{wording.some(summed(cached, 'op').op)} found their data in a cache, and so beat memory's floor"
        found.append(RunWarning("warm_cache", text))
    beaten = ops[(ops.matrix_share > 1) | ((ops.dram_share > 1) & (ops.dram_bytes > on_chip_bytes))]
    if len(beaten):
        names = wording.some(
            f"line {row['line']:.0f} ({row['op']})" if row["line"] else row["op"] for row in display.records(beaten)
        )
        text = f"{names} took less than the floor: the rates may be another card's, or were measured on a busy host"
        found.append(RunWarning("under_floor", text))
    return found


def side_by_side(a: pd.DataFrame, b: pd.DataFrame, by: list[str]) -> Table:
    """Set the sums of two tables of ops against each other, with the largest change first."""
    sides = [summed(ops, by).set_index(by)[["ops", "device_ms"]] for ops in (a, b)]
    joined = sides[0].join(sides[1], how="outer", lsuffix="_a", rsuffix="_b").fillna(0)
    table = Table({"a_ms": joined.device_ms_a, "b_ms": joined.device_ms_b})
    table["change_ms"] = table.b_ms - table.a_ms
    table["ratio"] = table.b_ms / table.a_ms.where(table.a_ms > 0)
    table["a_ops"] = joined.ops_a.astype(int)
    table["b_ops"] = joined.ops_b.astype(int)
    return table.sort_values("change_ms", key=abs, ascending=False, kind="stable").reset_index()


def model_identity(ops: pd.DataFrame) -> str:
    """Say what was profiled, in words that tuning a model seldom changes, and another model seldom shares."""
    flops = ops.flops.sum()
    if flops:
        return f"matmuls of {wording.flops(float(f'{flops:.2g}'))}"
    if matmuls := int(ops.op_class.isin(op_classes.MATMULS).sum()):
        return wording.plural(matmuls, "matmul")
    return f"{wording.plural(len(ops), 'op')} with no matmul"
