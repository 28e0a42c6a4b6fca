"""What `check_port` returns: its verdict, its tables and its sentence."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

from workbench.analysis import layers, trials
from workbench.backends.adapter import ROOT
from workbench.core import kept, wording
from workbench.core.check import Check
from workbench.core.errors import RunWarning
from workbench.core.record import Row
from workbench.core.result import Result
from workbench.core.rows import make_row

if TYPE_CHECKING:
    from workbench.core.display import Table

OUTPUT_COLUMNS = ("output", "status", "rel_l2", "limit", "max_abs", "pcc", "cosine", "flipped", "reason")
LAYER_COLUMNS = ("tap", "module", "type", "status", "rel_l2", "local_rel_l2", "limit", "port", "reason")
INPUT_COLUMNS = ("input", "made_up", "status", "rel_l2", "max_abs", "pcc", "reason")
SHOWN_LAYERS = 8


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class PortCheck(Result):
    """It is true only if its `verdict` is "right"."""

    labels: Row  # the variant that was tested, its format, and whether that was emulated
    check: Check | None  # of the outputs and the layers together; None where nothing was compared
    output_checks: Mapping[str, Check] = dataclasses.field(default_factory=dict)
    layer_rows: list[Row] = dataclasses.field(default_factory=list)
    input_rows: list[Row] = dataclasses.field(default_factory=list)
    decided_on: str = trials.EXAMPLE  # the input whose outputs are reported
    answers: kept.Outputs | None = None  # the port's outputs, which a run keeps
    why_unchecked: str = "it gives no output to compare"

    @property
    def verdict(self) -> str:
        """One of "right", "wrong", "undecided" and "not checked"."""
        if self.check is None:
            return "not checked"
        return "right" if self.check.passed else self.check.status

    @property
    def reason(self) -> str:
        """Why it is not right; empty if it is."""
        return self.why_unchecked if self.check is None else self.check.reason

    @property
    def first_bad(self) -> str | None:
        """The path of the first module whose error its format does not explain. In the model's own code, the tap."""
        bad = self._blamed_row or {}
        return self._first_bad_tap if bad.get("module") in (None, ROOT) else bad["module"]

    @property
    def _blamed_row(self) -> Row | None:
        return layers.first_bad(self.layer_rows) or next((row for row in self.layer_rows if "lost" in row), None)

    @property
    def _first_bad_tap(self) -> str | None:
        bad = self._blamed_row
        return bad and bad.get("blamed", bad["tap"])  # type: ignore[return-value]

    @property
    def outputs(self) -> "Table":
        """A DataFrame with a row for each output."""
        rows = []
        for name, check in self.output_checks.items():
            fields = {"output": name or "output", "status": check.status, "reason": check.reason or None}
            rows.append(fields | check.row() | {"limit": check.limit})
        return _frame(rows, OUTPUT_COLUMNS)

    @property
    def inputs(self) -> "Table":
        """A DataFrame with a row for each input that was compared, with its worst output."""
        return _frame(self.input_rows, INPUT_COLUMNS)

    @property
    def layers(self) -> "Table":
        """A DataFrame with a row for each tap, in execution order."""
        return _frame(self.layer_rows, LAYER_COLUMNS)

    def assert_right(self) -> None:
        """Fail a test, with the finding as its message, unless the verdict is "right"."""
        __tracebackhide__ = True
        if not self:
            raise AssertionError(self.sentence())

    def __bool__(self) -> bool:
        return self.verdict == "right"

    def sentence(self) -> str:
        modes = [note for note in self.warnings if RunWarning.kind_of(note) == "train_mode"]
        return " ".join([self._finding(), *(f"{note[0].upper()}{note[1:]}." for note in modes)])

    def _finding(self) -> str:
        subject = self.about.model
        where = f"in {wording.format_of(self.labels)}"
        where += " (emulated)" if self.labels["numerics"] == "emulated" else ""
        if self.check is None:
            return f"{subject} was not checked {where}: {self.why_unchecked}."
        if self.decided_on != trials.EXAMPLE and not self.check.passed:
            where += f", on {self.decided_on}"
        if self.check.undecided:
            return f"{subject} is undecided {where}: {self.check.reason}."
        if bad := layers.first_bad(self.layer_rows):
            blame = _blame(bad, self.labels["dtype"])
            return " ".join(
                filter(
                    None, [f"{subject} is wrong {where}: {blame}.", _why(bad), self._first_token(), self._failures()]
                )
            )
        if not self.check.passed:
            return " ".join(filter(None, [f"{subject} is wrong {where}: {self.check.reason}.", self._failures()]))
        return f"{subject} is right {where}{self._error()}. {self._layers()}".strip()

    def _first_token(self) -> str:
        first = self.check.first_difference if self.check is not None else None
        return f"Its integers first differ at {list(first)}, and not by a near tie." if first else ""

    def _failures(self) -> str:
        failed = sum(row.get("status") == "wrong" for row in self.input_rows)
        if not failed or len(self.input_rows) == 1:
            return ""
        return f"Its outputs are wrong on {failed:,} of the {len(self.input_rows):,} inputs that were compared."

    def _error(self) -> str:
        assert self.check is not None
        made_up = sum(row["made_up"] for row in self.input_rows)
        given = len(self.input_rows) - made_up
        inputs = f", at worst over {given:,} inputs" if given > 1 else ", on the one input that was compared"
        if made_up:
            inputs = f", and it holds on {wording.plural(made_up, 'more input')} made from the example"
        if self.check.rel_l2 is not None:
            limit = f", within a limit of {wording.share(self.check.limit)}" if self.check.limit else ""
            return f": its output's error is {wording.share(self.check.rel_l2)}{limit}{inputs}"
        first = f", from {list(self.check.first_difference)} on" if self.check.first_difference else ""
        is_tied = any(RunWarning.kind_of(note) == "near_tie" for note in self.warnings)
        if self.check.flipped is not None:
            cause = ", by a near tie" if is_tied else ", which no near tie was shown to cause"
            return f": {self.check.flipped:.2%} of its integer outputs differ{first and first + cause}{inputs}"
        if is_tied:
            return f": its outputs differ only by a near tie{first}{inputs}"
        return f": its outputs pass{inputs}"

    def _layers(self) -> str:
        compared = [row for row in self.layer_rows if row["status"] != "skipped"]
        if not compared:
            return "No layer could be compared." if self.layer_rows else ""
        format_ = wording.format_of(self.labels)
        text = f"All {wording.plural(len(compared), 'layer')} are within {format_}'s rounding error"
        if tolerated := sum("tolerated" in row for row in compared):
            text = f"In {tolerated:,} of {wording.plural(len(compared), 'layer')}, the error is over {format_}'s own"
        folded = sum("moved_to" in row for row in self.layer_rows)
        if folded:
            text += f"; the port folds {folded:,} more into later ones"
        if left_out := len(self.layer_rows) - len(compared) - folded:
            text += f"; the port has no value for {left_out:,} more"
        return f"{text}."

    def table(self) -> "Table | None":
        """Return the wrong layers, and then those nearest to their limit; with no layers, the outputs."""
        from workbench.core import display

        worst = worst_layers(self.layer_rows)
        return display.table(self.outputs) if worst is None and self.output_checks else worst

    def rows(self) -> list[Row]:
        own = make_row(check=self.check, keep=self.answers, warnings=list(self.warnings), **self.labels)
        return [own | {"role": "checked"}, *self.layer_rows]

    def columns(self) -> Row:
        return self.rows()[0] | {"verdict": self.verdict, "first_bad": self.first_bad}

    def summary(self) -> Row:
        bad = layers.first_bad(self.layer_rows) or {}
        blame = {"first_bad_module": bad.get("module"), "first_bad_node": bad.get("port")}
        return {
            "verdict": self.verdict,
            "inputs_compared": len(self.input_rows),
            "first_bad_tap": self._first_bad_tap,
        } | blame


def worst_layers(rows: list[Row]) -> "Table | None":
    from workbench.core import display

    def badness(row: Row) -> tuple[bool, float]:
        return row["status"] in ("wrong", "undecided"), (row.get("local_rel_l2") or 0) / (row.get("limit") or 1)

    worst = sorted((row for row in rows if any(badness(row))), key=badness, reverse=True)
    return display.table(worst[:SHOWN_LAYERS], "tap", "type", *LAYER_COLUMNS[3:]) if worst else None


def _frame(rows: list[Row], columns: tuple[str, ...]) -> "Table":
    """Build a DataFrame that has those columns first, even if it has no rows."""
    from workbench.core.display import Table

    return Table(rows, columns=list(dict.fromkeys([*columns, *(name for row in rows for name in row)])))


def _blame(bad: Row, dtype: str) -> str:
    module = bad.get("module")
    named = f"{module} ({bad['type']})" if bad.get("type") else module
    if module == ROOT:
        named = "the model's own code"
    tap = bad.get("blamed", bad["tap"])
    text = f"the first bad module is {named}"
    if module is None and bad.get("covers"):
        text = f"the fault is in the span from {bad['covers'][0]} to {bad['covers'][-1]}"
    elif tap == ROOT:
        text = "the first bad tap is the output, which the model's own code computes"
    elif module != tap:
        text = f"the first bad tap is {tap}, which {named} computes"
    if bad.get("port") and bad["port"] != bad["tap"]:
        start = {None: "up to", bad["port"]: "at"}.get(bad.get("port_from"), f"after {bad.get('port_from')} and up to")
        text += f"; in the port, {start} {bad['port']}"
    return text if bad.get("judged_in") in (None, dtype) else f"{text}, judged in {bad['judged_in']}"


def _why(bad: Row) -> str:
    has_more = bad.get("covers") and bad.get("module")
    covers = f"; it may be in {wording.some(bad['covers'], 3)}, for which the port has no value" if has_more else ""
    return f"There, {bad['reason']}{covers}."
