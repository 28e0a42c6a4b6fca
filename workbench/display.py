"""What a notebook shows besides plots. Text is always escaped: none of it becomes markup."""

import html
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

MOST_ROWS = 1000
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


def html_table(rows: list[dict[str, Any]]) -> str:
    """As `table` shows them, without the cost of a DataFrame."""
    filled = dict.fromkeys(name for row in rows for name, value in row.items() if value is not None)
    names = [name for name in filled if not name.endswith("samples_ms")]
    return _html(names, [[row.get(name) for name in names] for row in rows])


def _html(names: Sequence[Any], lines: Sequence[Sequence[Any]]) -> str:
    sides = ["left" if any(isinstance(line[i], str | list) for line in lines) else "right" for i in range(len(names))]

    def cells(tag: str, values: Sequence[Any]) -> str:
        pairs = zip(values, sides, strict=True)
        return "".join(f'<{tag} style="text-align:{side}">{html.escape(number(v))}</{tag}>' for v, side in pairs)

    body = "".join(f"<tr>{cells('td', line)}</tr>" for line in lines)
    return f"<table><thead><tr>{cells('th', names)}</tr></thead><tbody>{body}</tbody></table>"


def table(rows: Rows, *columns: str) -> Table:
    """The columns named, or else all but samples. A column with no value in it is left out."""
    frame = Table(rows if isinstance(rows, pd.DataFrame) else list(rows))
    names = columns or [name for name in frame if not str(name).endswith("samples_ms")]
    return frame[[name for name in names if name in frame and frame[name].notna().any()]]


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
