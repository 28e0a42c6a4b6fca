"""What a notebook shows besides plots. Text is always escaped: none of it becomes markup."""

import html
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from workbench.core import wording
from workbench.core.errors import WorkbenchError, near_miss

MOST_ROWS = 1000
PROSE = 30  # letters, from which a cell may wrap
UNITS = {"bytes": wording.size, "flops": wording.flops}  # by the last word of a column's name
Rows: TypeAlias = pd.DataFrame | Iterable[Mapping[str, Any]]


def number(value: Any) -> str:
    """Four significant digits, without an exponent for everyday sizes, and enough to tell 0.99999 from 1."""
    if value is None or value is pd.NA or (isinstance(value, float | np.floating) and math.isnan(value)):
        return "–"
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if isinstance(value, float | np.floating):
        x = float(value)
        return f"{x:,.0f}" if abs(x) >= 1000 else f"{x:.6f}" if 0.99 < x < 1 else f"{x:.4g}"
    return ", ".join(map(number, value)) if isinstance(value, list | tuple) else str(value)


def cell_text(column: Any, value: Any) -> str:
    """Write a value as `number` does, or in units if its column holds bytes or FLOPs."""
    in_units = UNITS.get(str(column).rpartition("_")[2])
    return (
        in_units(float(value))
        if in_units and isinstance(value, int | float | np.number) and value > 0
        else number(value)
    )


class Table(pd.DataFrame):
    """A DataFrame that shows up to `MOST_ROWS` rows whole, and hides an index that only counts them."""

    @property
    def _constructor(self) -> type["Table"]:
        return Table

    def _repr_html_(self) -> str:
        named = any(self.index.names) or not pd.api.types.is_integer_dtype(self.index)
        frame = self.reset_index().rename(columns={"index": ""}) if named else self
        shown = _html(list(frame.columns), list(frame.head(MOST_ROWS).itertuples(index=False)))
        if len(frame) > MOST_ROWS:
            shown += Note(f"These are the first {MOST_ROWS:,} of {len(frame):,} rows.")._repr_html_()
        return shown


def _shown(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """The columns that have a value, but for samples."""
    filled = {name for row in rows for name, value in row.items() if value is not None}
    in_order = dict.fromkeys(name for row in rows for name in row)
    return [name for name in in_order if name in filled and not name.endswith("samples_ms")]


def html_table(rows: Sequence[Mapping[str, Any]], first: Sequence[str] = ()) -> str:
    """As `table` shows them, without the cost of a DataFrame. The columns `first` lead."""
    shown = _shown(rows)
    names = list(dict.fromkeys([*(name for name in first if name in shown), *shown]))
    return _html(names, [[row.get(name) for name in names] for row in rows])


def markdown_text(text: str) -> str:
    """On one line, with nothing that Markdown would take for markup, or a forge for a mention."""
    return re.sub(r"[\\`*\[\]<>|~$&@#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def markdown_table(rows: Sequence[Mapping[str, Any]]) -> str:
    names = _shown(rows)
    rules = [":--" if any(isinstance(row.get(name), str | list) for row in rows) else "--:" for name in names]
    lines = [list(map(markdown_text, names)), rules]
    lines += [[markdown_text(cell_text(name, row.get(name))) for name in names] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _html(names: Sequence[Any], lines: Sequence[Sequence[Any]]) -> str:
    sides = ["left" if any(isinstance(line[i], str | list) for line in lines) else "right" for i in range(len(names))]
    head = [
        f'<th style="text-align:{side}">{html.escape(number(name))}</th>'
        for name, side in zip(names, sides, strict=True)
    ]
    body = [f"<tr>{''.join(map(_cell, names, sides, line))}</tr>" for line in lines]
    return f"<table><thead><tr>{''.join(head)}</tr></thead><tbody>{''.join(body)}</tbody></table>"


def _cell(column: Any, side: str, value: Any) -> str:
    text = cell_text(column, value)
    attributes = f'style="text-align:{side}"'
    if text != number(value):
        attributes += f' data-value="{value}"'  # which a report sorts by
    if len(text) > PROSE:
        attributes += ' class="prose"'
    return f"<td {attributes}>{html.escape(text)}</td>"


def table(rows: Rows, *columns: str) -> Table:
    """The columns named, or else all but samples. A column with no value in it is left out."""
    frame = Table(rows if isinstance(rows, pd.DataFrame) else list(rows))
    names = columns or [name for name in frame if not str(name).endswith("samples_ms")]
    return frame[[name for name in names if name in frame and frame[name].notna().any()]]


def refuse_misspelt(columns: Iterable[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """A column that these rows lack is left out, as other runs may have it. One that they all but have is a slip."""
    present = list(dict.fromkeys(name for row in rows for name in row))
    for column in columns:
        close = None if column in present else near_miss(column, present, cutoff=0.8)
        if close and re.sub(r"\d", "", close) != re.sub(r"\d", "", column):  # p90_ms is no slip for p95_ms
            raise WorkbenchError(f"the rows have no column {column}: did you mean {close}?")


def records(frame: Rows) -> list[dict[str, Any]]:
    """The rows of a DataFrame as dicts, with None for what a row lacks."""
    if not isinstance(frame, pd.DataFrame):
        return [dict(row) for row in frame]
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


class Note(str):
    """A sentence computed from results, shown as a paragraph."""

    def _repr_html_(self) -> str:
        return f'<p class="note">{html.escape(self)}</p>'


class Caution(str):
    """A warning. Its style is inline, since JupyterLab has no style sheet of ours."""

    def _repr_html_(self) -> str:
        style = "border-left:3px solid #E69F00;padding-left:0.6em"
        return f'<p class="warning" style="{style}">{html.escape(self)}</p>'


class Caption(str):
    """Small print under a result."""

    def _repr_html_(self) -> str:
        return f'<p class="caption" style="font-size:0.85em;opacity:0.7">{html.escape(self)}</p>'


class Hint(str):
    """For the notebook's user, such as how to turn on a step that did not run. A report leaves it out."""

    def _repr_html_(self) -> str:
        return f'<p class="hint" style="font-size:0.85em;opacity:0.7">{html.escape(self)}</p>'
