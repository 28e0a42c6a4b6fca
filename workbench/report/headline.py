"""What a report leads with: one sentence, three cards, and the main table."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from workbench.core import record, wording
from workbench.core.record import Record, Row

MAIN_COLUMNS = ("median_ms", "device_us", "x_floor", "floor_ms", "unfused_ms", "floor_us", "rel_l2", "verdict", "ratio")
MOST_ROWS = 20
FLOOR = (
    "A floor is the least time that the work could take on a device: the longer of moving its data through memory "
    "once, and of doing its matmuls at the peak rate. It is predicted, not measured."
)


@dataclasses.dataclass(frozen=True)
class Card:
    question: str
    value: str
    detail: str = ""
    bad: bool = False


def lead(finding: str | None) -> tuple[str, str]:
    """A finding's first sentence, and the rest."""
    first, *rest = wording.sentences(finding or "")
    return first, " ".join(rest)


def summary_cards(run: Record) -> list[Card]:
    """Say how fast, how far from the floor, and whether it is right. Empty for a run that asks none of these."""
    row = row_of(run)
    if not row and not any(is_checked(other) for other in run["rows"]):
        return []
    return [_time(run, row), _floor(row), _verdict(run, row)]


def is_profile(run: Record) -> bool:
    """Tell whether a run's rows are the ops of one pass."""
    return any(row.get("clock") == "profiler" for row in run["rows"][:1])


def subject(run: Record) -> str:
    """Name the result that the cards are of, where the run has others that they could be taken for."""
    row = {} if is_profile(run) else row_of(run)  # a profile's finding names its profiler
    has_others = sum(bool(record.time_ms(other) or other.get("floor_ms")) for other in run["rows"]) > 1
    label = row.get("of") or (record.label(row, run["row_key"]) if has_others else "")
    return "; ".join(filter(None, [label, row.get("measured_by")]))


def row_of(run: Record) -> Row:
    """Return the result that the run named as its `headline`; or else its first that is, or could have been, timed."""
    summary = run.get("summary") or {}
    if isinstance(named := summary.get("headline"), dict):
        return named
    native = [row for row in run["rows"] if row.get("numerics") != "emulated"]
    if "device_ms" in summary:  # a profile, whose rows are the ops of one replay
        return _whole_profile(summary)
    return next((row for row in native if "median_ms" in row or _number(row, "floor_ms") or record.time_ms(row)), {})


def own_row(run: Record) -> Row | None:
    """Find the row of the model under test. None where the run's headline is a sum of rows, or no row at all."""
    named = row_of(run)
    names = [*run["row_key"], "median_ms"]
    return next((row for row in run["rows"] if named and all(row.get(k) == named.get(k) for k in names)), None)


def model_of(run: Record) -> str:
    """Name the models that a run's results are of, where it says so."""
    summary = run.get("summary") or {}
    of_rows = [summary.get("profiled"), *(row.get("model") for row in run["rows"])]
    names = [summary["model"]] if summary.get("model") else of_rows
    return wording.some((name for name in names if isinstance(name, str)), 3)


def _whole_profile(summary: Row) -> Row:
    ms, floor_ms = _number(summary, "device_ms"), _number(summary, "floor_ms")
    multiple = ms / floor_ms if ms and floor_ms else None
    return {"median_ms": ms, "floor_ms": floor_ms, "x_floor": multiple, "measured_by": summary.get("measured_by")}


def _number(row: Mapping[str, Any], name: str) -> float | None:
    value = row.get(name)
    return value if isinstance(value, int | float) else None


def is_checked(row: Row) -> bool:
    compared = any(_number(row, name) is not None for name in ("rel_l2", "cos_vs_fp32_ref"))
    return compared or row.get("checked") is True


def _time(run: Record, row: Row) -> Card:
    ms = record.time_ms(row)
    if ms is None:
        return Card("Time", "not timed", _why_untimed(run, row))
    low, high = _number(row, "ci_low_ms"), _number(row, "ci_high_ms")
    return Card("Time", wording.ms(ms), f"median; {wording.ms_range((low, high))}" if low and high else "")


def _why_untimed(run: Record, row: Row) -> str:
    if row.get("status") == "wrong":
        return "a wrong result has no time"
    if row.get("numerics") == "emulated":
        return "an emulation has no time"
    by_mode = {"none": "no device was used", "mock": "the mock has no clock", "simulated": "a simulator has no clock"}
    return by_mode.get(run["device"].get("mode"), "")


def _floor(row: Row) -> Card:
    floor_ms = _number(row, "floor_ms")
    if floor_ms is None:
        return Card("Against the floor", "no floor")
    floor = f"predicted {row['binds']} floor" if row.get("binds") else "predicted floor"
    if multiple := _number(row, "x_floor"):
        return Card("Against the floor", f"{multiple:,.2f}×", f"its {floor} of {wording.ms(floor_ms)}")
    where = f" on {row['floor_device']}" if row.get("floor_device") else ""
    return Card("Floor", wording.ms(floor_ms), floor + where)


def _verdict(run: Record, row: Row) -> Card:
    rows = run["rows"]
    if wrong := sum(other["status"] == "wrong" for other in record.failed(rows)):
        return Card("Result", "wrong", f"in {wrong:,} of {wording.plural(len(rows), 'row')}", bad=True)
    if undecided := sum(other["status"] == "undecided" for other in record.failed(rows)):
        return Card("Result", "undecided", f"in {undecided:,} of {wording.plural(len(rows), 'row')}", bad=True)
    if run["status"] != "ok":
        return Card("Result", "unknown", "the run did not end well", bad=True)
    native = [other for other in rows if other.get("numerics") != "emulated" and is_checked(other)]
    native = [other for other in native if other["status"] == "ok"]
    if not native and not is_checked(row):
        emulated = any(map(is_checked, rows))
        return Card("Result", "emulated only" if emulated else "not checked")
    if (error := _number(row, "rel_l2")) is not None:
        value = "emulated only" if row.get("numerics") == "emulated" else "right"
        dtype = f" in {row['dtype']}" if row.get("dtype") else ""
        return Card("Result", value, f"relative error {wording.share(error)}{dtype}, against the reference")
    return Card("Result", "right", f"in {wording.plural(len(native), 'row')} that were checked")


def main_table(run: Record) -> list[Row]:
    """The rows' keys and answers. Of many rows: those that failed, and then those that were timed."""
    labelled = list(record.by_label(run["rows"], run["row_key"]).items())
    if len(labelled) > MOST_ROWS:
        labelled.sort(key=lambda item: (item[1]["status"] not in record.FAILING, record.time_ms(item[1]) is None))
    rows = [row | {"row": label, "median_ms": _host_time(row)} for label, row in labelled[:MOST_ROWS]]
    columns = [name for name in MAIN_COLUMNS if any(row.get(name) is not None for row in rows)]
    if not columns:  # a study with figures of its own
        columns = list(dict.fromkeys(name for row in rows for name in row if _number(row, name) is not None))
    if len({row["floor_device"] for row in rows if row.get("floor_device")}) > 1:
        columns.insert(columns.index("floor_ms") + 1, "floor_device")
    shown = (*columns[: len(MAIN_COLUMNS)], "status")
    return [{"row": row["row"]} | {name: row.get(name) for name in shown} for row in rows]


def _host_time(row: Row) -> float | None:
    return None if "device_us" in row else record.time_ms(row)
