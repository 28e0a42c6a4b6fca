"""A profile's plots. Each takes a DataFrame: a profile's `ops`, or one of its tables of sums."""

import re

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from workbench.core import roofline, wording
from workbench.profiles import modules, tables
from workbench.report import plots

MOST_LEVELS = 5
MOST_OPS = 12
LEAST_BAR = 0.005  # of the longest
BINS = 240  # of the strip of busy and idle time
LETTERS = 62  # that fit across the plot
COLOURS = {
    "matmul": plots.BLUE,
    "convolution": plots.SKY,
    "attention": plots.GREEN,
    "elementwise": plots.ORANGE,
    "copy": plots.RED,
    "norm": plots.PURPLE,
}
REST = "other classes"


@plots.styled
def overview(ops: pd.DataFrame, with_gaps: bool = True) -> plots.Plot:
    """Draw busy against idle, time by module where the ops have modules, and time against the floor by op."""
    sums = tables.summed(ops, "op").head(MOST_OPS)
    sums = sums[sums.device_ms >= LEAST_BAR * sums.device_ms.max()]
    levels = _levels(ops)
    heights = [0.8] * with_gaps + [0.32 * len(levels) + 0.2] * bool(levels) + [0.4 * len(sums) + 0.1]
    height = sum(heights) + 0.9 * len(heights)
    fig, axes = plots.figure(rows=len(heights), height=height, width=plots.NARROW, height_ratios=heights)
    panels = list(np.atleast_1d(axes))
    if with_gaps:
        _busy_and_idle(panels.pop(0), ops)
    if levels:
        _icicle(panels.pop(0), ops, levels)
    _against_floor(panels[0], sums)
    return fig


def _busy_and_idle(ax: Axes, ops: pd.DataFrame) -> None:
    steps = np.column_stack([ops.gap_us, ops.device_us]).ravel() / 1e3
    clock = np.concatenate([[0], steps.cumsum()])
    busy = np.concatenate([[0], (steps * np.tile([0, 1], len(ops))).cumsum()])
    edges = np.linspace(0, clock[-1] or 1, BINS + 1)
    shares = 100 * np.diff(np.interp(edges, clock, busy)) / np.diff(edges)
    ax.stairs(shares, edges, fill=True, color=plots.BLUE)
    title = f"Busy (blue) for {wording.ms(busy[-1])}, idle for {wording.ms(clock[-1] - busy[-1])}"
    ax.set(xlim=(0, edges[-1]), ylim=(0, 100), yticks=[0, 100], xlabel="ms", ylabel="% busy", title=title)
    ax.set_facecolor("#ECEEF1")
    ax.grid(visible=False)


def _levels(ops: pd.DataFrame) -> list[pd.Series]:
    """Return each op's path down to each level. Like layers are joined, and a level that splits nothing is left out."""
    parts = modules.merged(ops)
    levels: list[pd.Series] = []
    for depth in range(1, int(parts.map(len).max()) + 1):
        level = parts.map(lambda own, depth=depth: ".".join(part.name for part in own[:depth]))
        if levels and level.nunique() == levels[-1].nunique():
            levels.pop()
        levels.append(level)
    return levels[:MOST_LEVELS]


def _icicle(ax: Axes, ops: pd.DataFrame, levels: list[pd.Series]) -> None:
    total = ops.device_us.sum() / 1e3
    used = set()

    def draw(own: pd.DataFrame, depth: int, left: float, parent: str) -> None:
        sums = own.groupby(levels[depth]).device_us.sum().sort_values(ascending=False) / 1e3
        for path, ms in sorted(sums.items(), key=lambda item: item[0] == parent):  # its own ops come last
            inside = own[levels[depth][own.index] == path]
            if (path != parent or not depth) and ms > total / 1000:
                main = inside.groupby("op_class").device_us.sum().idxmax()
                label = main if main in COLOURS else REST
                bar = ax.barh(depth, ms, 0.94, left, color=COLOURS.get(main, plots.GREY), alpha=0.55, edgecolor="white")
                if label not in used:
                    bar.set_label(label)
                used.add(label)
                name = path.removeprefix(parent).strip(".") or modules.TOP
                if re.fullmatch(r"[\d\[\],…-]+", name):  # a place in a Sequential says nothing
                    name += f" {inside.groupby('op').device_us.sum().idxmax()}" * (inside.op.nunique() < 3)
                ax.text(left + ms / 2, depth, _fitted(name, ms / total), ha="center", va="center", fontsize=8.5)
                if depth + 1 < len(levels):
                    draw(inside, depth + 1, left, path)
            left += ms

    draw(ops, 0, 0.0, "")
    title = "Time by module (ms), coloured by main op"
    ax.set(xlim=(0, total), ylim=(len(levels) - 0.5, -0.5), yticks=[], title=title)
    ax.legend(loc="upper right", bbox_to_anchor=(1, 0), borderaxespad=2, ncols=4, fontsize=8.5, handlelength=1)
    ax.spines["left"].set_visible(False)
    ax.grid(visible=False)


def _fitted(name: str, share: float) -> str:
    room = int(LETTERS * share)
    return next((text for text in (f"{name}: {share:.0%}", name, name.rpartition(".")[2]) if len(text) <= room), "")


def _against_floor(ax: Axes, sums: pd.DataFrame) -> None:
    """Draw a bar for each op, under its name and its figures, which then have the plot's whole width."""
    places = np.arange(len(sums))
    floors = sums.floor_ms.astype(float)
    has_floors = bool(floors.notna().any())
    ax.barh(places, sums.device_ms, 0.4, color=plots.SKY)
    ax.barh(places, floors.fillna(0), 0.16, color="black")
    names = sums.op.str.replace("DeviceOperation", "").str.removeprefix("_scaled_dot_product_")
    for place, name, ms, floor in zip(places, names, sums.device_ms, floors, strict=True):
        label = f"{name if len(name) <= 32 else name[:31] + '…'}: {wording.ms(ms)}"
        if has_floors:
            label += ", no floor" if np.isnan(floor) else f", floor {wording.ms(floor)}"
        ax.annotate(label, (0, place - 0.2), (2, 1), textcoords="offset points", va="bottom", fontsize=9)
    title = "Time by op, against its floor (black)" if has_floors else "Time by op"
    ax.set(
        xlabel="ms", xlim=(0, 1.02 * sums.device_ms.max() or 1), ylim=(len(sums) - 0.6, -0.8), yticks=[], title=title
    )


@plots.styled
def ops_on_roofline(ops: pd.DataFrame, card: roofline.Card) -> plots.Plot | None:
    """Each op that multiplies, under the whole card's roof at each fidelity in use. A dot's area is its time."""
    if "flops" not in ops or not (ops.flops > 0).any():
        return None
    ops = ops[ops.flops > 0]
    fidelities = sorted(set(ops.fidelity.dropna())) if "fidelity" in ops else []
    roofs = {name: card.ceilings(name).rate("bf16") for name in fidelities or ["LoFi"]}
    intensity = ops.flops / ops.dram_bytes.where(ops.dram_bytes > 0)
    corners = [peak * 1e3 / card.gbs for peak in roofs.values()]
    marks = [*intensity.dropna(), *corners]
    x = np.geomspace(min(marks) / 2, max(marks) * 2, 300)

    fig, ax = plots.figure(height=4.4, width=plots.NARROW)
    for (name, peak), line in zip(roofs.items(), ("-", "--", ":", "-."), strict=False):
        label = f"{name}: {peak:.0f} TFLOP/s, {card.gbs:.0f} GB/s"
        ax.plot(x, np.minimum(x * card.gbs / 1e3, peak), line, color="black", linewidth=1.1, label=label)
    longest = ops.device_us.max()
    points = ops.assign(intensity=intensity.fillna(x[-1]), tflops=ops.flops / ops.device_us / 1e6)
    for op_class, own in points.groupby("op_class"):
        area = 12 + 160 * own.device_us / longest
        ax.scatter(own.intensity, own.tflops, area, alpha=0.55, linewidths=0, label=f"{op_class} (measured)")
    plots.log_scale(ax)
    unit = "FLOP per byte of DRAM traffic"
    if intensity.isna().any():
        unit += "\n(ops with none are at the right edge)"
    ax.set(xlabel=unit, ylabel="TFLOP/s", title=f"Roofline of {card.name}")
    fig.legend(loc="outside lower center", ncols=2)
    return fig


@plots.styled
def gaps(ops: pd.DataFrame) -> plots.Plot | None:
    """Each op's time and the gap before it, in running order."""
    if not (ops.gap_us > 0).any():
        return None
    fig, ax = plots.figure(height=3, width=plots.NARROW)
    order = np.arange(1, len(ops) + 1)
    ax.plot(order, ops.device_us, ".", color=plots.BLUE, ms=4, label="the op")
    ax.plot(order, ops.gap_us.where(ops.gap_us > 0), "x", color=plots.ORANGE, ms=4, label="the gap before it")
    plots.log_scale(ax, "y")
    ax.set(xlabel="op, in running order", ylabel="µs", title="Ops and the gaps between them")
    fig.legend(loc="outside lower center", ncols=2)
    return fig
