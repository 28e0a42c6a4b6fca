"""The result in words, and the record's summary."""

from collections.abc import Sequence

from workbench import wording
from workbench.interleave import Comparison
from workbench.record import Record, Row
from workbench.studies.your_model import verdict
from workbench.studies.your_model.sides import ROOT

HEADLINE = "dtype numerics median_ms p90_ms min_ms total_bytes flops floor_ms unfused_ms binds x_floor rel_l2".split()


def summary(row: Row, taps: Sequence[Row], speed: Comparison | None = None, target: Row | None = None) -> Row:
    bad = verdict.first_bad(taps) or {}
    found = {name: row.get(name) for name in HEADLINE}
    found |= {"first_bad_tap": bad.get("tap"), "first_bad_module": bad.get("module"), "first_bad_node": bad.get("node")}
    if speed is not None and row["status"] == "ok":
        found |= {"speed": speed.verdict, "time_ratio": speed.ratio}
        found |= {"time_ratio_low": speed.ci[0], "time_ratio_high": speed.ci[1]}
    if target is not None:
        found |= {"target_floor_ms": target["floor_ms"], "target_bytes": target["total_bytes"]}
        found |= {name: target[name] for name in ("memory_bytes", "fits", "peak_l1_bytes")}
    return found


def plan_finding(record: Record, target: Row) -> str:
    return f"{_name(record)} was counted, and not run. {_on_target(target)}{_sweep(record, 'floor_ms')}"


def finding(
    record: Record,
    row: Row,
    taps: Sequence[Row],
    reference: Row | None = None,
    speed: Comparison | None = None,
    target: Row | None = None,
) -> str:
    """`row` is the tested side's, and `reference` the reference's, unless the two are one."""
    parts = [_time(record, row)]
    if reference is not None and reference.get("median_ms"):
        parts.append(_speed(record, row, reference, speed))
    if record["device"]["mode"] == "mock":
        parts.append("The mock computes no values, so nothing was compared.")
    elif reference is None and not taps:
        parts.append("It is its own reference: give a port, or a smaller dtype, to check it against.")
    else:
        parts += [_error(record, row, reference), _taps(taps)]
    if target is not None:
        parts.append(_on_target(target))
    return " ".join(parts) + _sweep(record, "median_ms")


def _name(record: Record) -> str:
    if record["implementation"] == wording.BUILTIN:
        return "The example model"
    return record["implementation"].replace("the dump", "The dump", 1)


def _time(record: Record, row: Row) -> str:
    name = _name(record)
    if record["params"].get("device_taps"):
        verdict_text = f"is wrong: {row['reason']}" if row["status"] == "wrong" else "has no time"
        return f"{name}, judged as {row['dtype']}, {verdict_text}."
    where = f"in {row['dtype']} on {wording.where(record)}"
    if row["numerics"] == "emulated":
        where = f"in emulated {row['dtype']}"
    if row["status"] == "wrong":
        return f"{name} is wrong {where}, and so has no time: {row['reason']}."
    if not row.get("median_ms"):
        return f"{name} runs {where}, which gives no time."
    against = f", {wording.against_floor(row)}" if row.get("x_floor") else ""
    return f"{name} takes {wording.timed(row)} {where}{against}."


def _speed(record: Record, row: Row, reference: Row, speed: Comparison | None) -> str:
    other = f"{reference['dtype']} reference"
    if record["device"]["kind"] == "tt":
        other += " on the host's CPU"
    if not row.get("median_ms"):
        return f"The {other} takes {wording.timed(reference)}."
    if speed is None:
        return f"The {other} takes {wording.timed(reference)}; there was no time to find out which is faster."
    interval = f"99% interval {speed.ci[0]:.3g} to {speed.ci[1]:.3g}"
    times = f"{wording.ms(speed.b.median_ms or 0)} against {wording.ms(speed.a.median_ms or 0)}"
    turns = f"over {len(speed.a.samples_ms)} pairs of replays, taken in turns, it takes {times}"
    if speed.verdict == "ambiguous":
        return f"Its speed cannot be told from that of the {other}: {turns} (their ratio has a {interval})."
    if speed.verdict == "same":
        return f"It is as fast as the {other}, within 4%: {turns} (their ratio has a {interval})."
    return f"It is {speed.verdict} than the {other}: {turns}, or {speed.ratio:.3g} times as long ({interval})."


def _error(record: Record, row: Row, reference: Row | None) -> str:
    if row.get("rel_l2") is not None:
        share = f"{row['rel_l2']:.2%}" if row["rel_l2"] >= 1e-4 else f"{row['rel_l2']:.1e}"
        against = reference["dtype"] if reference else "float32"
        text = f"Its output's error against {against} is {share}, on {wording.weights(record)}"
        if _warned(record, "not_compared"):
            text += "; some outputs were not compared"
        return f"{text}."
    if row.get("flipped") is not None:
        return f"Of its integer outputs, {row['flipped']:.2%} differ from the reference's."
    return "Its output's error could not be measured." if row["checked"] else "It gives no output to check."


def _warned(record: Record, kind: str) -> bool:
    return any(getattr(warning, "kind", None) == kind for warning in record["warnings"])


def _taps(taps: Sequence[Row]) -> str:
    compared = sum(tap["status"] != "skipped" for tap in taps)
    moved = sum("moved_to" in tap for tap in taps)
    if bad := verdict.first_bad(taps):
        text = _blame(bad)
    elif compared:
        text = f"None of {wording.plural(compared, 'tap')} errs more than the format explains."
    else:
        return "No tap could be compared."
    if moved:
        text += f" At {wording.plural(moved, 'tap')} work has moved to another module, and the sides agree again after."
    if left_out := len(taps) - compared - moved:
        text += f" {wording.plural(left_out, 'tap')} could not be compared."
    return text


def _blame(bad: Row) -> str:
    module = bad.get("module")
    if module == ROOT:
        module = "the model's own code"
    if bad.get("node"):
        return (
            f"The first bad node is {bad['node']}, in {module}." if module else f"The first bad node is {bad['node']}."
        )
    text = f"The first bad module is {bad['tap']}"
    if bad["tap"] == ROOT:
        text = "The first bad tap is the output, which the model's own code computes"
    elif module and module != bad["tap"]:
        text = f"The first bad tap is {bad['tap']}, which {module} computes"
    return f"{text}, judged in {bad['judged_in']}." if bad.get("judged_in") else f"{text}."


def _on_target(target: Row) -> str:
    text = (
        f"In {target['dtype']} it reads {wording.size(target['total_bytes'])} of weights and does "
        f"{wording.flops(target['flops'])}. On {target['floor_device']} its predicted {target['binds']} floor is "
        f"{wording.ms(target['floor_ms'])}, and the unfused estimate {wording.ms(target['unfused_ms'])}. "
        f"It needs at least {wording.size(target['memory_bytes'])} of memory"
    )
    text += {True: ", which fits.", False: ", which does not fit.", None: "; the card's is not known."}[target["fits"]]
    if target["peak_l1_bytes"] is not None:
        text += f" Its peak L1 is {wording.size(target['peak_l1_bytes'])} a core."
    if target["uncounted"]:
        text += f" The FLOPs of {wording.some(target['uncounted'])} were not counted."
    return text


def _sweep(record: Record, column: str) -> str:
    rows = [row for row in record["rows"] if row.get("point") and row.get(column)]
    if len(rows) < 2:
        return ""
    if column == "floor_ms":
        ends = [f"{wording.ms(row[column])} at {row['point']}" for row in (rows[0], rows[-1])]
        return f" Over the sweep, the floor goes from {ends[0]} to {ends[1]}."
    ends = [f"{wording.timed(row)} at {row['point']}" for row in (rows[0], rows[-1])]
    return f" Over the sweep, it goes from {ends[0]} to {ends[1]}."
