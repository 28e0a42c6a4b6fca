"""The result in words, and the record's summary."""

from collections.abc import Sequence

from workbench import localise, wording
from workbench.record import Record, Row

HEADLINE = "dtype median_ms p90_ms min_ms total_bytes flops floor_ms unfused_ms binds x_floor rel_l2".split()


def summary(row: Row, taps: Sequence[Row]) -> Row:
    return {name: row.get(name) for name in HEADLINE} | {"first_bad_tap": localise.first_bad(taps)}


def finding(record: Record, row: Row, taps: Sequence[Row]) -> str:
    name = "The example model" if record["implementation"] == wording.BUILTIN else record["implementation"]
    where = f"in {row['dtype']} on {wording.where(record)}"
    if row["status"] == "wrong":
        parts = [f"{name} is wrong {where}, and so has no time: {row['reason']}."]
    else:
        against = f", {wording.against_floor(row)}" if row["x_floor"] else ""
        parts = [f"{name} takes {wording.timed(row)} {where}{against}."]
    if row.get("rel_l2") is not None:
        parts.append(f"Its output's error against float32 is {row['rel_l2']:.2%}, on {wording.weights(record)}.")
    elif not row["checked"]:
        parts.append("It returns no tensor, so its output was not checked.")
    if bad := localise.first_bad(taps):
        parts.append(f"The first bad module is {bad}.")
    else:
        compared = sum(tap["status"] != "skipped" for tap in taps)
        parts.append(f"None of {wording.plural(compared, 'tap')} errs more than rounding explains.")
    return " ".join(parts)
