"""The result in words, and the record's summary."""

import re
from collections.abc import Sequence

from workbench import wording
from workbench.interleave import Comparison
from workbench.precision.search import Found
from workbench.record import Record, Row
from workbench.studies.your_model import verdict
from workbench.studies.your_model.sides import ROOT

HEADLINE = "dtype numerics median_ms p90_ms min_ms total_bytes flops floor_ms unfused_ms binds x_floor rel_l2".split()


def summary(
    row: Row,
    taps: Sequence[Row],
    speed: Comparison | None = None,
    target: Row | None = None,
    found: Found | None = None,
) -> Row:
    bad = verdict.first_bad(taps) or {}
    result: Row = {name: row.get(name) for name in HEADLINE}
    result["headline"] = {name: value for name, value in row.items() if not name.endswith("samples_ms")}
    result |= {f"first_bad_{name}": bad.get(name) for name in ("tap", "module", "node")}
    if speed is not None and row["status"] == "ok":
        result |= {"speed": speed.verdict, "time_ratio": speed.ratio}
        result |= {"time_ratio_low": speed.ci[0], "time_ratio_high": speed.ci[1]}
    if target is not None:
        if not row.get("floor_ms"):
            result["headline"] |= {name: target[name] for name in ("floor_ms", "binds", "floor_device")}
        result |= {"target_floor_ms": target["floor_ms"], "target_bytes": target["total_bytes"]}
        result |= {name: target[name] for name in ("memory_bytes", "fits", "peak_l1_bytes")}
    if found is not None:
        result["search"] = found.summary()
    return result


def plan_finding(record: Record, target: Row, searched: str = "") -> str:
    parts = [searched, _on_target(target, _name(record)), _sweep(record, "floor_ms"), "Nothing was timed."]
    return " ".join(filter(None, parts))


def finding(
    record: Record,
    row: Row,
    taps: Sequence[Row],
    reference: Row | None = None,
    speed: Comparison | None = None,
    target: Row | None = None,
    searched: str = "",
) -> str:
    """`row` is the tested side's, and `reference` the reference's, unless the two are one.

    The first sentence leads the report: a fault, or else the search, or else the time.
    """
    parts = [_time(record, row, taps, reference, speed)]
    if reference is not None and reference.get("median_ms"):
        parts.append(_speed(record, row, reference, speed))
    if record["device"]["mode"] == "mock":
        parts.append("The mock computes no values, so nothing was compared.")
    elif reference is None and not taps:
        parts.append("It is its own reference: give a port, or a smaller dtype, to check it against.")
    elif row["numerics"] == "emulated" and not record["params"].get("port") and not verdict.first_bad(taps):
        parts += [_error(record, row, reference), _largest(taps)]
    else:
        parts += [_error(record, row, reference), _taps(taps)]
    if target is not None:
        parts.append(_on_target(target, "It"))
    parts.append(_sweep(record, "median_ms"))
    parts.insert(len(parts) if row["status"] == "wrong" else 0, searched)
    return " ".join(filter(None, parts))


def _name(record: Record) -> str:
    if record["implementation"] == wording.BUILTIN:
        return "The example model"
    name = re.sub(r"@[0-9a-f]+(-dirty)?$", "", record["implementation"])
    return name.replace("the dump", "The dump", 1)


def _format(row: Row) -> str:
    """That of a row's weights."""
    variant = row["variant"].removeprefix("port in ").partition(" on ")[0]
    return f"the {variant}" if variant.startswith("policy ") else row["dtype"]


def _time(record: Record, row: Row, taps: Sequence[Row], reference: Row | None, speed: Comparison | None) -> str:
    name = _name(record)
    where = f"in {_format(row)} on {wording.where(record)}"
    if record["params"].get("device_taps"):
        where = f"when judged as {_format(row)}"
    elif row["numerics"] == "emulated":
        where = f"in {_format(row)} (emulated)"
    if bad := verdict.first_bad(taps):
        return f"{name} is wrong {where}: {_blame(bad)}. There, {bad['reason']}."
    if row["status"] == "wrong":
        return f"{name} is wrong {where}: {row['reason']}."
    if not row.get("median_ms"):
        result = "runs"
        if row.get("rel_l2") is not None:
            result = f"errs by {_share(row['rel_l2'])}"
        elif any(tap["status"] == "ok" for tap in taps):
            result = "has no bad tap"
        return f"{name} {result} {where}, which gives no time."
    text = f"{name} takes {wording.timed(row)} {where}"
    if row.get("x_floor"):
        text += f", {wording.against_floor(row)}"
    if reference is not None and speed is not None:
        text += f", and {_against(speed, _other(record, reference))}"
    return f"{text}."


def _other(record: Record, reference: Row) -> str:
    where = " on the host's CPU" if record["device"]["kind"] == "tt" else ""
    return f"the {reference['dtype']} reference{where}"


def _against(speed: Comparison, other: str) -> str:
    low, high = speed.ci
    if speed.verdict == "faster":
        return f"is {1 / speed.ratio:.3g} times as fast as {other} (99% interval {1 / high:.3g} to {1 / low:.3g})"
    if speed.verdict == "slower":
        return f"takes {speed.ratio:.3g} times as long as {other} (99% interval {low:.3g} to {high:.3g})"
    interval = f"the ratio of their times has a 99% interval of {low:.3g} to {high:.3g}"
    if speed.verdict == "same":
        return f"is as fast as {other}, within 4% ({interval})"
    return f"cannot be told from {other} in speed ({interval})"


def _speed(record: Record, row: Row, reference: Row, speed: Comparison | None) -> str:
    other = _other(record, reference).replace("the", "The", 1)
    if speed is not None:
        own, others = (wording.ms(timing.median_ms or 0) for timing in (speed.b, speed.a))
        pairs = len(speed.a.samples_ms)
        return f"Over {pairs} pairs of replays, taken in turns, it takes {own} and the reference {others}."
    if row.get("median_ms"):
        return f"{other} takes {wording.timed(reference)}; there was no time to find out which is faster."
    return f"{other} takes {wording.timed(reference)}."


def _error(record: Record, row: Row, reference: Row | None) -> str:
    if row.get("rel_l2") is not None:
        against = reference["dtype"] if reference else "float32"
        text = f"The output's error against {against} is {_share(row['rel_l2'])}, on {wording.weights(record)}"
        if _warned(record, "large_error"):
            text += ", which the format explains, but which may be too large to use"
        if _warned(record, "padding"):
            text += "; padded places were left out"
        if _warned(record, "not_compared"):
            text += "; some outputs were not compared"
        return f"{text}."
    if row.get("flipped") is not None:
        return f"Of the integer outputs, {row['flipped']:.2%} differ from the reference's."
    return "The output's error could not be measured." if row["checked"] else "It gives no output to check."


def _share(error: float) -> str:
    return f"{error:.2%}" if error >= 1e-4 else f"{error:.1e}"


def _warned(record: Record, kind: str) -> bool:
    return any(getattr(warning, "kind", None) == kind for warning in record["warnings"])


def _taps(taps: Sequence[Row]) -> str:
    compared = sum(tap["status"] != "skipped" for tap in taps)
    moved = sum("moved_to" in tap for tap in taps)
    if wrong := sum(tap["status"] == "wrong" for tap in taps):
        text = f"Of {wording.plural(compared, 'tap')}, {wrong:,} erred more than the format explains."
    elif compared:
        text = f"None of {wording.plural(compared, 'tap')} errs more than the format explains."
    else:
        return "No tap could be compared."
    if moved:
        text += f" At {wording.plural(moved, 'tap')} work has moved to another module, and the sides agree again after."
    if left_out := len(taps) - compared - moved:
        text += f" {wording.plural(left_out, 'tap')} could not be compared."
    return text


def _largest(taps: Sequence[Row]) -> str:
    """An emulation is its own measure of what the format explains, so its taps say only where the error arises."""
    measured = [tap for tap in taps if tap.get("local_rel_l2")]
    if not measured:
        return ""
    worst = max(measured, key=lambda tap: tap["local_rel_l2"])
    return f"The largest local error is {worst['local_rel_l2']:.2%}, at {worst['tap']}."


def _blame(bad: Row) -> str:
    module = bad.get("module")
    if module == ROOT:
        module = "the model's own code"
    if bad.get("node"):
        return f"the first bad node is {bad['node']}" + (f", in {module}" if module else "")
    text = f"the first bad module is {bad['tap']}"
    if bad["tap"] == ROOT:
        text = "the first bad tap is the output, which the model's own code computes"
    elif module and module != bad["tap"]:
        text = f"the first bad tap is {bad['tap']}, which {module} computes"
    return f"{text}, judged in {bad['judged_in']}" if bad.get("judged_in") else text


def _on_target(target: Row, name: str) -> str:
    text = (
        f"{name} has a predicted {target['binds']} floor of {wording.ms(target['floor_ms'])} on "
        f"{target['floor_device']} in {_format(target)}, "
        f"and an unfused estimate of {wording.ms(target['unfused_ms'])}. "
        f"It reads {wording.size(target['total_bytes'])} of weights, does {wording.flops(target['flops'])}, "
        f"and needs at least {wording.size(target['memory_bytes'])} of memory"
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
    first = f"Those figures are at {next(row['point'] for row in record['rows'] if row.get('point'))}."
    if column == "floor_ms":
        ends = [f"{wording.ms(row[column])} at {row['point']}" for row in (rows[0], rows[-1])]
        return f"{first} Over the sweep, the floor goes from {ends[0]} to {ends[1]}."
    ends = [f"{wording.timed(row)} at {row['point']}" for row in (rows[0], rows[-1])]
    return f"{first} Over the sweep, it goes from {ends[0]} to {ends[1]}."
