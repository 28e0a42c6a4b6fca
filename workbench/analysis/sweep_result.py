"""Which variant is fastest, and still right? A sweep's result has one row for each configuration."""

import collections
import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from workbench.core import kept, record, rows, wording
from workbench.core.check import Check
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.record import Row
from workbench.core.result import Result

if TYPE_CHECKING:
    from workbench.core.display import Table

LEADING = "status verdict dtype rel_l2 median_ms floor_ms x_floor first_bad reason".split()
UNSHOWN = ("warnings", "outputs", "optional", "samples_ms", "device_samples_ms")
BY_SEVERITY = ("ok", "skipped", "rejected", "undecided", "wrong", "timeout", "error")


def row_of(returned: Sequence[Any]) -> Row:
    """Join what one trial returned. Its status is the worst, and a later part's column replaces an earlier one's."""
    parts = [_columns(part) for part in returned if part is not None]
    parts.sort(key=lambda part: part.get("role") != "predicted")  # a measured floor replaces another card's
    row: Row = {}
    for part in parts:
        row |= part
    worst = max(parts, key=lambda part: BY_SEVERITY.index(part.get("status", "ok")), default={})
    row |= {"status": worst.get("status", "ok"), "reason": worst.get("reason")}
    if row.get("verdict") == "right" and row["status"] in ("wrong", "undecided"):
        row["verdict"] = row["status"]
    row["warnings"] = list(dict.fromkeys(text for part in parts for text in part.get("warnings") or ()))
    if any(part.get("checked") for part in parts):
        row["checked"] = True
    row.pop("role", None)
    return record.plain(rows.without_false_times(row, None))


def _columns(part: Any) -> Row:
    if isinstance(part, Result):
        return {name: value for name, value in part.columns().items() if name not in ("variant", "model")}
    if isinstance(part, Check):
        return rows.make_row(check=part) | {"verdict": "right" if part else part.status}
    if isinstance(part, Mapping) and part.get("status", "ok") in BY_SEVERITY:
        return {"outputs" if name == "keep" else name: _kept(name, value) for name, value in part.items()}
    raise WorkbenchError(f"a trial returns results of calls and dicts of columns, and not a {type(part).__name__}")


def _kept(name: str, value: Any) -> Any:
    return kept.take(value) if name == "keep" else value


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Sweep(Result):
    trials: list[Row]
    returned: list[tuple[Any, ...]]  # by each trial; nothing for one that failed, or was resumed

    def results(self, **config: object) -> tuple[Any, ...]:
        """Return the results that the trial of one configuration gave, as for a wrong variant's layers."""
        wanted = record.plain(config).items()
        found = [own for row, own in zip(self.trials, self.returned, strict=True) if wanted <= row.items()]
        if len(found) != 1:
            raise WorkbenchError(f"{len(found)} configurations have {config}: give a value of {', '.join(self.axes)}")
        return found[0]

    def table(self, *columns: str) -> "Table":  # type: ignore[override]
        """Return a DataFrame of the axes and the columns that are named, or else of every column."""
        from workbench.core import display

        display.refuse_misspelt(columns, self.trials)
        others = [name for row in self.trials for name in row if name not in UNSHOWN]
        names = dict.fromkeys([*self.axes, *(columns or [*LEADING, *others])])
        frame = display.Table(self.trials, columns=list(names))
        frame.attrs["row_key"] = self.axes
        return frame

    def shown_table(self) -> "Table":
        from workbench.core import display

        return display.table(self.trials, *dict.fromkeys([*self.axes, *LEADING]))

    @property
    def numeric_axes(self) -> list[str]:
        """List the axes that have several values, all of them numbers."""
        values = {axis: [row.get(axis) for row in self.trials] for axis in self.axes}
        numeric = [axis for axis in self.axes if all(_is_number(value) for value in values[axis])]
        return [axis for axis in numeric if len(set(values[axis])) > 1]

    @property
    def sizes(self) -> list[str]:
        """List the numeric axes that change the work, as a batch does. Only rows of one size are rivals."""

        def changes_work(axis: str) -> bool:
            groups = self.grouped([other for other in self.axes if other != axis]).values()
            return any(len({row["flops"] for row in group if row.get("flops")}) > 1 for group in groups)

        return [axis for axis in self.numeric_axes if changes_work(axis)]

    def grouped(self, axes: Sequence[str]) -> dict[str, list[Row]]:
        groups = collections.defaultdict(list)
        for row in self.trials:
            groups[record.label(row, axes)].append(row)
        return groups

    def _ranked(self) -> dict[str, list[Row]]:
        """Return, for each size, its right rows from the fastest on."""
        groups = {size: list(filter(_may_win, group)) for size, group in self.grouped(self.sizes).items()}
        return {size: sorted(group, key=lambda row: row["median_ms"]) for size, group in groups.items() if group}

    @property
    def fastest(self) -> Row | None:
        """The fastest right row, at the last size that has one."""
        return next((group[0] for group in reversed(self._ranked().values())), None)

    def sentence(self) -> str:
        return " ".join(filter(None, [self._speed() or self._accuracy(), self._failures()]))

    def _speed(self) -> str:
        ranked = self._ranked()
        if not ranked:
            return ""
        variant = [axis for axis in self.axes if axis not in self.sizes]
        size, (best, *others) = list(ranked.items())[-1]
        if not variant:
            first_size, (first, *_) = next(iter(ranked.items()))
            start = f"{wording.timed(first)} at {first_size}, and " if len(ranked) > 1 else ""
            return f"{self.about.model} takes {start}{wording.timed(best)} at {size}."
        name = record.label(best, variant)
        kind = "right variant" if best.get("checked") else "variant, which was not checked,"
        text = f"{f'At {size}, the' if size else 'The'} fastest {kind} is {name}, at {wording.timed(best)}"
        if others and others[0].get("ci_low_ms", 0) <= best.get("ci_high_ms", 0):
            text += f", within the noise of {record.label(others[0], variant)}"
        elif others:
            text += f", before {record.label(others[0], variant)} at {wording.ms(others[0]['median_ms'])}"
        winners = {size: record.label(group[0], variant) for size, group in ranked.items()}
        elsewhere = [f"at {size} it is {other}" for size, other in winners.items() if other != name]
        return f"{text}{'; ' * bool(elsewhere)}{wording.some(elsewhere, 3)}."

    def _accuracy(self) -> str:
        checked = [row for row in self.trials if row.get("rel_l2") is not None]
        if not checked:
            return f"None of {wording.plural(len(self.trials), 'configuration')} was timed."
        ends = [pick(checked, key=lambda row: row["rel_l2"]) for pick in (min, max)]
        errors = dict.fromkeys(f"{wording.share(row['rel_l2'])} for {record.label(row, self.axes)}" for row in ends)
        return f"No right configuration was timed; the error is {', and up to '.join(errors)}."

    def _failures(self) -> str:
        parts = []
        for status in reversed(BY_SEVERITY[1:]):
            if names := [record.label(row, self.axes) for row in self.trials if row["status"] == status]:
                more = f" and {len(names) - 1} more" if names[1:] else ""
                parts.append(f"{len(names)} {status} ({names[0]}{more})")
        return f"Of {wording.plural(len(self.trials), 'configuration')}: {'; '.join(parts)}." if parts else ""

    def rows(self) -> list[Row]:
        return [dict(row) for row in self.trials]

    def summary(self) -> Row:
        return {"model": self.about.model} | ({"headline": rows.as_headline(self.fastest)} if self.fastest else {})


def warnings_of(trials: Sequence[Row], axes: Sequence[str]) -> list[str]:
    """Give each kind of warning once, with the rows that have it."""
    by_kind = collections.defaultdict(list)
    for row in trials:
        for text in row.get("warnings") or ():
            kind = RunWarning.kind_of(text)
            by_kind[text if kind == "other" else kind].append((record.label(row, axes), text))
    found: list[str] = []
    for (name, text), *others in by_kind.values():
        also = f" (and so for {len(others)} more)" if others else ""
        found.append(RunWarning(RunWarning.kind_of(text), f"{name}: {text}{also}"))
    return found


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _may_win(row: Row) -> bool:
    return row["status"] == "ok" and bool(row.get("median_ms"))
