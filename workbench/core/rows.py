"""The one way from a timing, a work and a check to a row, and the rules that every row keeps."""

from workbench.core import kept, roofline, session
from workbench.core.check import Check
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.host.hardware import Device
from workbench.core.record import Row
from workbench.core.roofline import Ceilings, Floor
from workbench.core.timing import Timing, floor_warnings, samples_needed
from workbench.core.work import Work

ENOUGH_FOR_A_MEDIAN = 6  # the fewest samples that give it a 95% interval
ABOUT_SAMPLES = ("few_samples", "noise", "drift", "budget")  # kinds of warning
NUMERICS = ("native", "emulated")
TIMES = """median_ms p50_ms p90_ms p95_ms min_ms mean_ms ci_low_ms ci_high_ms device_median_ms first_call_ms compile_ms
capture_ms us ms_per_tick samples_ms device_samples_ms x_floor effective_gbs""".split()


def make_row(
    timing: Timing | None = None,
    work: Work | None = None,
    check: Check | None = None,
    *,
    ceilings: Ceilings | str | None = None,
    numerics: str = "native",
    keep: object = None,
    **fields: object,
) -> Row:
    """A row from whichever of the three there are, with `fields` added. `Run.add_measurement` stores one.

    The floor is at `ceilings`, or a card's name; by default at those measured on the device that was timed. The
    time is divided by it only if it is that device's. `keep` is the outputs, which the run keeps under the row's label.
    """
    if numerics not in NUMERICS:
        raise WorkbenchError(f"numerics is {numerics!r}, and must be native or emulated")
    timing = timing or Timing([])
    checked = check is not None and not (check.passed and check.is_self_check)
    row: Row = {**fields, "numerics": numerics, "status": fields.get("status", "ok"), "checked": checked}
    if check is not None:
        row |= check.row()
        if not check.passed:
            row |= {"status": check.status, "reason": check.reason}
    row |= timing.row()
    for percentile in (90, 95):
        if len(timing.samples_ms) < samples_needed(percentile):
            row[f"p{percentile}_ms"] = None
    if len(timing.samples_ms) >= ENOUGH_FOR_A_MEDIAN:  # and no percentile is left that lacks samples
        timing = timing.without("few_samples")
    if not may_have_time(row, timing.device):
        timing = timing.without(*ABOUT_SAMPLES)
    warnings = list(timing.warnings)

    if work is not None:
        row |= {"total_bytes": work.total_bytes, "flops": work.flops, "uncounted": work.uncounted or None}
        row |= dict.fromkeys(("floor_ms", "unfused_ms", "binds", "x_floor", "effective_gbs"))
        row.setdefault("dtype", work.dtype)
        try:
            floor = _floor(work, ceilings, timing)
        except WorkbenchError as error:
            if ceilings is not None:
                raise
            floor = None
            warnings.append(RunWarning("no_floor", f"there is no floor: {error}"))
        if floor is not None:
            row |= floor.row()
            warnings += [RunWarning("loose_floor", note) for note in floor.notes]
        if timing.median_ms and may_have_time(row, timing.device):
            row["effective_gbs"] = work.total_bytes / timing.median_ms / 1e6
            if floor is not None and timing.device and floor.is_of(timing.device):
                row |= _against(floor, work, timing.median_ms, timing.device)
                warnings += _floor_warnings(floor, work, timing)

    own_warnings = fields.get("warnings") or []
    assert isinstance(own_warnings, list)
    row |= {name: value for name, value in fields.items() if name != "status"}
    row["warnings"] = [*warnings, *own_warnings]
    if keep is not None:
        row["outputs"] = kept.take(keep, row.get("dtype"))
    return without_false_times(row, timing.device)


def as_headline(row: Row) -> Row:
    """Return the fields of a row that a run's summary repeats."""
    return {name: x for name, x in row.items() if not name.endswith(("samples_ms", "warnings", "outputs"))}


def may_have_time(row: Row, device: Device | None) -> bool:
    """Only a real device has one, computing in the row's own format, with a result that is not wrong."""
    real = device is None or device.mode == "real"
    return real and row.get("numerics") != "emulated" and row.get("status") != "wrong"


def without_false_times(row: Row, device: Device | None) -> Row:
    if may_have_time(row, device):
        return row
    return row | {name: None for name in TIMES if name in row}


def _floor(work: Work, ceilings: Ceilings | str | None, timing: Timing) -> Floor | None:
    device = timing.device
    if ceilings is None and device is not None and device.mode == "real":
        if timed_on := session.holding(device):
            ceilings = timed_on.ceilings_for(work, timing.median_ms)
        else:
            with session.open_session(device.spec, timing.framework) as again:
                ceilings = again.ceilings_for(work, timing.median_ms)
    return None if ceilings is None else work.floor(ceilings)


def _against(floor: Floor, work: Work, median_ms: float, device: Device) -> Row:
    card = roofline.card_of(device.name, device.kind)
    return {
        "x_floor": median_ms / floor.ms if floor.ms else None,
        "datasheet_floor_ms": work.floor(card.ceilings()).ms if card else None,
    }


def _floor_warnings(floor: Floor, work: Work, timing: Timing) -> list[RunWarning]:
    assert timing.device
    cache = None if timing.cold else timing.device.facts.get("cache_bytes")
    cached = bool(cache and work.working_set_bytes <= cache)
    bound_ms = floor.compute_ms if cached else floor.ms  # data in a cache need not cross memory
    return floor_warnings(timing.samples_ms, bound_ms, work.working_set_bytes, cache)
