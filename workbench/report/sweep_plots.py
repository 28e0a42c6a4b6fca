"""What a sweep shows: time along a numeric axis, and time against error."""

import itertools
from collections.abc import Sequence
from typing import Any

from workbench.analysis.sweep_result import Sweep
from workbench.core import record
from workbench.core.record import Row
from workbench.report import plots

EXACT = 1e-8  # where an error of zero is drawn
MOST_LINES = 14


@plots.styled
def overview(sweep: Sweep) -> plots.Plot | None:
    timed = [row for row in sweep.trials if row.get("median_ms")]
    checked = [row for row in sweep.trials if row.get("rel_l2") is not None]
    axis = next(iter(sweep.sizes or sweep.numeric_axes), None)
    others = [name for name in sweep.axes if name != axis]
    lines = {name: group for name, group in sweep.grouped(others).items() if any(map(_has_a_time, group))}
    has_lines = axis is not None and 0 < len(lines) <= MOST_LINES
    has_errors = 1 < len(lines) <= MOST_LINES and any(row in checked for row in timed)
    if not has_lines and not has_errors:
        return plots.time_against_floor(sweep.table()) if lines else _errors(checked, sweep.axes)

    panels = has_lines + has_errors
    fig, axes = plots.figure(1, 2.7 * panels + 0.3 + 0.1 * len(lines), panels, plots.NARROW, squeeze=False)
    styles = zip(itertools.cycle(plots.COLOURS), itertools.cycle(plots.MARKERS[:6]))
    for (name, group), (colour, marker) in zip(lines.items(), styles, strict=False):
        style = {"color": colour, "marker": marker, "markersize": 5}
        label = plots.wrapped(name or "measured")
        if axis and has_lines:
            _along(axes[0, 0], axis, group, label, style)
        if has_errors:
            points = [(max(row["rel_l2"], EXACT), row["median_ms"]) for row in group if row in timed and row in checked]
            x, y = zip(*points, strict=True) if points else ((), ())
            axes[-1, 0].plot(x, y, linestyle="", label=None if has_lines else label, **style)
    if axis and has_lines:
        _finish_along(axes[0, 0], axis, sorted({row[axis] for row in sweep.trials}))
    if has_errors:
        exact = f" (drawn at {EXACT:.0e} where it is less)" * any(row["rel_l2"] < EXACT for row in checked)
        axes[-1, 0].set(title="Time against error", xlabel=f"relative L2 error{exact}", ylabel="ms")
        plots.log_scale(axes[-1, 0])
    fig.legend(loc="outside lower center", ncols=3 if max(map(len, lines)) < 14 else 2, fontsize=9)
    return fig


def _has_a_time(row: Row) -> bool:
    return bool(row.get("median_ms") or (row["status"] == "ok" and row.get("floor_ms")))


def _along(ax: Any, axis: str, rows: Sequence[Row], label: str, style: dict[str, Any]) -> None:
    rows = sorted(rows, key=lambda row: row[axis])
    timed = [row for row in rows if row.get("median_ms")]
    sizes = [row[axis] for row in timed]
    floors = [row for row in rows if row.get("floor_ms")]
    if timed:
        ax.plot(sizes, [row["median_ms"] for row in timed], label=label, **style)
        ends = ([row.get(end) or row["median_ms"] for row in timed] for end in ("ci_low_ms", "ci_high_ms"))
        ax.vlines(sizes, *ends, color=style["color"])
    line = {"color": style["color"], "label": None if timed else f"{label} (no time)"}
    ax.plot([row[axis] for row in floors], [row["floor_ms"] for row in floors], ":", **line)


def _finish_along(ax: Any, axis: str, sizes: Sequence[float]) -> None:
    plots.log_scale(ax, "xy" if sizes[0] > 0 else "y")
    if len(sizes) <= 8:
        ax.set_xticks(sizes, [f"{size:,}" for size in sizes])
        ax.set_xticks([], minor=True)
    if any(line.get_linestyle() == ":" and len(line.get_xdata()) for line in ax.lines):
        ax.plot([], [], ":", color=plots.GREY, label="floor (predicted)")
    ax.set(title=f"Time against {axis}", xlabel=axis, ylabel="ms")


def _errors(rows: Sequence[Row], axes: Sequence[str]) -> plots.Plot | None:
    if not 0 < len(rows) <= plots.MOST_BARS:
        return None
    fig, ax = plots.figure(height=1.2 + 0.35 * len(rows), width=plots.NARROW)
    errors = {plots.wrapped(record.label(row, axes)): 100 * row["rel_l2"] for row in rows}
    plots.bars(ax, errors, "relative L2 error, %", [plots.BLUE if row["status"] == "ok" else plots.RED for row in rows])
    ax.set_title("Error against the reference")
    return fig
