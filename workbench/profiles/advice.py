"""What to try, and what it can gain. Each op's time is counted once, however many rules have advice for it."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

import pandas as pd

from workbench.core import wording
from workbench.core.display import Table
from workbench.core.timeline import Timeline
from workbench.profiles import modules, tables

COLUMNS = ["issue", "gain_ms", "change", "evidence", "ops", "changes_answers"]
LEAST_SHARE = 0.005  # of the busy time, for a gain to be listed
NEAR_ROOF = 0.65  # of the bandwidth or the peak rate, beyond which tuning has little to give
MODULE_PARTS = 3  # the last of a path, which name a module in the advice
CAUTION = "This changes the answers: check it with wb.check_port"


@dataclasses.dataclass(frozen=True)
class Rule:
    """One change, with the ops that it is for."""

    issue: str
    ops: pd.DataFrame
    change: str
    cause: str = ""  # as "no program config". Rules that share ops are joined by these
    fact: str = ""  # for the evidence
    removes: bool = False  # the ops need not run at all, so one with no floor can gain its whole time
    narrower_floor_us: pd.Series | None = None  # each op's floor afterwards, for a change that moves the answers


@dataclasses.dataclass(frozen=True)
class Advice:
    issue: str
    ops: pd.DataFrame
    gain_us: float
    evidence: str
    change: str
    of_gaps: bool = False  # it is about the idle time before the ops
    changes_answers: bool = False

    def phrase(self) -> str:
        caution = ", by changing the answers" if self.changes_answers else ""
        return f"{self.issue} ({wording.ms(self.gain_us / 1e3)}{caution})"


def ranked(of_gaps: Iterable[Advice], rules: Iterable[Rule], ops: pd.DataFrame, timeline: Timeline) -> list[Advice]:
    """Put what keeps the answers first, and then the most gain first.

    Such advice shares out the time above the floor. Advice that changes the answers lowers the floor itself.
    """
    rules = [rule for rule in rules if len(rule.ops)]
    exact = _joined([rule for rule in rules if rule.narrower_floor_us is None], ops)
    # Kernels that overlap cannot all gain their own time.
    room_us = max(timeline.busy_us - ops.floor_us.clip(upper=ops.device_us).sum(), 0.0)
    total_us = sum(one.gain_us for one in exact)
    if total_us > room_us * (1 + 1e-9):
        exact = [dataclasses.replace(one, gain_us=one.gain_us * room_us / total_us) for one in exact]

    left_us = ops.device_us.copy()  # what no earlier advice gains
    for one in exact:
        left_us[one.ops.index] -= one.ops.gain_us.fillna(0)
    lossy = []
    for rule in (rule for rule in rules if rule.narrower_floor_us is not None):
        gains = (left_us[rule.ops.index] - rule.narrower_floor_us).clip(lower=0).fillna(0)
        left_us[gains.index] -= gains
        is_on_top = any(one.ops.index.isin(rule.ops.index).any() for one in exact)
        evidence = "; ".join(filter(None, [took(rule.ops), rule.fact, "the gain is on top of the above" * is_on_top]))
        lossy.append(Advice(rule.issue, rule.ops, gains.sum(), evidence, f"{rule.change}. {CAUTION}", False, True))
    found = [one for one in (*of_gaps, *exact, *lossy) if one.gain_us > 0]
    return sorted(found, key=lambda one: (one.changes_answers, -one.gain_us))


def _joined(rules: list[Rule], ops: pd.DataFrame) -> list[Advice]:
    """Make one piece of advice for the ops that have the same rules."""
    rules_of = collections.defaultdict(list)
    for number, rule in enumerate(rules):
        for index in rule.ops.index:
            rules_of[index].append(number)
    groups = collections.defaultdict(list)
    for index, applying in rules_of.items():
        groups[tuple(applying)].append(index)

    found = []
    for numbers, indices in groups.items():
        same = [rules[number] for number in numbers]
        own = ops.loc[indices]
        removes = any(rule.removes for rule in same)
        gain_us = own.gain_us.fillna(own.device_us if removes else 0).sum()
        causes = _listed([rule.cause for rule in same if rule.cause])
        facts = [took(own), *(rule.fact for rule in same)]
        if removes and own.floor_us.sum() > LEAST_SHARE * gain_us:
            facts.append("their floor would go with them")
        issue = f"{same[0].issue} with {causes}" if causes else same[0].issue
        change = "; ".join(rule.change for rule in same)
        found.append(Advice(issue, own, gain_us, "; ".join(filter(None, facts)), change))
    return found


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def table(found: Iterable[Advice], ops: pd.DataFrame) -> Table:
    paths = modules.merged(ops).map(
        lambda parts: modules.joined(parts[-MODULE_PARTS:]).removeprefix("*.") if parts else ""
    )
    rows = [
        (one.issue, one.gain_us / 1e3, one.change, one.evidence, _named(one.ops, paths), one.changes_answers)
        for one in found
    ]
    return Table(rows, columns=COLUMNS)


def _named(ops: pd.DataFrame, paths: pd.Series) -> str:
    sums = tables.summed(ops.assign(op=ops.op.str.removesuffix("DeviceOperation")), "op")
    text = wording.some((f"{count:,} {op}" for op, count in zip(sums.op, sums.ops, strict=True)), 3)
    if "line" in ops:
        lines = wording.some(map(str, ops.nlargest(len(ops), "device_us").line), 3)
        return f"{text}, on {'lines' if len(ops) > 1 else 'line'} {lines}"
    placed = ops.assign(module=paths).query("module != ''")
    return f"{text}, in {wording.some(tables.summed(placed, 'module').module, 2)}" if len(placed) else text


def took(ops: pd.DataFrame) -> str:
    """Say how long the ops take, and how near they come to the device's ceilings."""
    us = ops.device_us.sum()
    text = f"{'it takes' if len(ops) == 1 else 'they take'} {wording.ms(us / 1e3)}"
    if ops.floor_us.isna().any() or not ops.floor_us.sum() or not us:
        return text
    bandwidth, peak = ((ops[share] * ops.device_us).sum() / us for share in ("dram_share", "matrix_share"))
    shares = [f"{bandwidth:.0%} of the bandwidth"] * int(bandwidth <= 1)  # more came from a cache
    shares += [f"{peak:.0%} of the peak rate"] * int(ops.flops.sum() > 0)
    return f"{text}, at {' and '.join(shares)}" if shares else text


def floor_with(ops: pd.DataFrame, bytes_share: float = 1, compute_share: float = 1) -> pd.Series:
    """Return each op's floor if it moved only a share of its bytes, and multiplied in a share of the time."""
    shares = pd.concat([ops.dram_share * bytes_share, ops.matrix_share * compute_share], axis=1)
    return shares.max(axis=1) * ops.device_us
