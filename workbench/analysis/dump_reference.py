"""Compare a port with a dump of its reference. Only the chained error is known, so a fault is where that jumps."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from workbench.analysis import verdict
from workbench.analysis.criteria import Criteria
from workbench.analysis.pairing import Finder
from workbench.backends import dumps
from workbench.backends.adapter import ROOT, Adapter, Origin, Reference, Visit
from workbench.backends.recording import Value
from workbench.core import tolerances
from workbench.core.check import Check
from workbench.core.record import Row

JUMP = 4  # an error that is this many times the largest before it is no longer rounding
LEAST = tolerances.of("float32").matmul


class Stored(Reference):
    """A reference that can be walked, and cannot go on from other values than its own."""

    def __init__(self, dump: Any) -> None:
        super().__init__("the reference's dump", "float32")
        self.taps = {tap: dumps.numbers(tap, x) for tap, x in dumps.rename(dumps.read(dump), {}, {}).items()}
        self.is_ordered = not dumps.is_unordered(dump)

    @functools.cached_property
    def output_taps(self) -> list[str]:
        """If none is named as an output, the last is one, or with no order, all."""
        named = [tap for tap in self.taps if tap.startswith((ROOT, "output")) and "(input)" not in tap]
        return named or (list(self.taps)[-1:] if self.is_ordered else list(self.taps))

    def walk(self, visit: Visit, known: Collection[str] | None = None) -> None:
        for tap, x in self.taps.items():
            visit(tap, Origin(ROOT if tap in self.output_taps else tap, tap), dumps.contiguous(x))


def values_of_dump(reference: Stored, port: Any, names: Mapping[str, str]) -> list[Value]:
    dumps.require_known(names, reference.taps)
    found = dumps.rename(dumps.read(port), names, {"output": ROOT} if ROOT in reference.taps else {})
    if not reference.is_ordered and not dumps.is_unordered(port):
        reference.taps = {tap: reference.taps[tap] for tap in found if tap in reference.taps} | reference.taps
        reference.is_ordered = True
    return dumps.values_of({tap: dumps.numbers(tap, x) for tap, x in found.items()})


def values_of_run(reference: Stored, port: Adapter) -> list[Value]:
    values, outputs = port.record(reference.taps)
    for value in values:
        value.taps = [tap for tap in value.taps if tap not in reference.output_taps]
    named = zip(reference.output_taps, outputs.values(), strict=False)
    return values + [Value(dumps.contiguous(x), "its output", [tap]) for tap, x in named]


def compare(
    reference: Stored, values: Sequence[Value], usual: float, criteria: Criteria
) -> tuple[dict[str, Check], list[Row]]:
    """Return the outputs' checks, and a row for each tap if there are inner ones. Each has the limit `usual`."""
    criteria.require_known(reference.output_taps)
    pairs = Finder(values, dict.fromkeys(reference.taps, usual), lambda *_: None).pair_all(reference, {})
    shared = [tap for tap, pair in pairs.items() if pair.is_named or pair.agrees]

    def check(tap: str) -> Check:
        found, wanted = pairs[tap].data, dumps.contiguous(reference.taps[tap])
        if limit := criteria.tolerance_of(tap) or criteria.noise_at_pcc:
            return criteria.with_pcc(verdict.within(found, wanted, limit))
        return verdict.check_output(found, wanted, usual)

    checks = {tap: check(tap) for tap in shared}
    rows: dict[str, Row] = {
        tap: {"tap": tap, "status": "skipped", "reason": "the port has no such value"} for tap in reference.taps
    }
    for tap in shared:
        rows[tap] = {"tap": tap, "status": "ok", "port": values[pairs[tap].index].where, **checks[tap].row()}
        if not checks[tap]:
            rows[tap] |= {"status": "skipped", "reason": "it is off, but with no model it cannot be told why"}
    for tap in _stays_off(shared, checks)[:1] if reference.is_ordered and not criteria.are_stated else ():
        rows[tap] |= {"status": "wrong", "reason": checks[tap].reason} | _span(tap, list(reference.taps), shared)
    lacking = Check(False, "the output was not compared, since the port lacks it: give tap_names", undecided=True)
    outputs = {tap: checks.get(tap, lacking) for tap in reference.output_taps}
    if criteria.metric and checks.keys() >= outputs.keys():
        found = {tap: pairs[tap].data for tap in outputs}
        outputs = verdict.by_metric(found, {tap: reference.taps[tap] for tap in outputs}, criteria)
    return outputs, list(rows.values()) if len(rows) > len(reference.output_taps) else []


def _span(wrong: str, taps: list[str], shared: Collection[str]) -> Row:
    """Name a wrong tap, unless the fault may be in one before it that has no partner."""
    before = taps[: taps.index(wrong)]
    start = max((i for i, tap in enumerate(before) if tap in shared), default=-1)
    unpaired = [tap for tap in before[start + 1 :] if "input" not in tap]
    return {"module": None, "blamed": None, "covers": [*unpaired, wrong]} if unpaired else {"module": wrong}


def _stays_off(shared: list[str], checks: Mapping[str, Check]) -> list[str]:
    """Return the failing taps, but for those that the next two taps show to hold something else."""
    found = []
    before = 0.0
    for i, tap in enumerate(shared):
        if checks[tap]:
            before = max(before, checks[tap].rel_l2 or 0)
            continue
        following = [checks[later] for later in shared[i + 1 : i + 3]]
        if not following or not all(check and (check.rel_l2 or 0) <= JUMP * before + LEAST for check in following):
            found.append(tap)
    return found
