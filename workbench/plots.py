"""The plots that several studies share, and the style of all. A function returns a figure, which a cell shows."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from cycler import cycler
from matplotlib import ticker
from matplotlib.figure import Figure

from workbench.roofline import Ceilings

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
    "#8A8F98",
)
COLOURS = (BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY)
MARKERS = "osD^vPX"
STYLE = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.edgecolor": GREY,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "grid.color": "#ECEEF1",
    "font.size": 9.5,
    "legend.frameon": False,
    "text.parse_math": False,  # a user's label with a $ in it stays text
}


class Plot(Figure):
    """Shows itself, with no pyplot state behind it."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        png = io.BytesIO()
        self.savefig(png, format="png", dpi=160)
        return png.getvalue(), {"width": int(self.get_figwidth() * 96)}

    def __repr__(self) -> str:
        return "; ".join(filter(None, (ax.get_title("left") for ax in self.axes))) or "a plot"


def figure(columns: int = 1, height: float = 3.4, rows: int = 1, **options: Any) -> tuple[Plot, Any]:
    """A figure as wide as the report, and its axes."""
    matplotlib.rcParams.update(STYLE)  # type: ignore[arg-type]
    fig = Plot(figsize=(9, height), layout="constrained")
    return fig, fig.subplots(rows, columns, **options)


def log_scale(ax: Any, which: str = "xy", base: int = 10) -> None:
    """Logarithmic axes with plain numbers on them. Use this in place of `set_xscale`, whose labels need mathtext."""
    for name in which:
        getattr(ax, f"set_{name}scale")("log", base=base)
        axis = getattr(ax, f"{name}axis")

        def minor(value: float, _: int, axis: Any = axis) -> str:
            low, high = sorted(axis.get_view_interval())
            digit = f"{value:e}"[0]
            return f"{value:,g}" if high < 4 * low or (high < 50 * low and digit in "25") else ""

        axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1 else f"{value:g}"))
        axis.set_minor_formatter(ticker.FuncFormatter(minor))


def bars(
    ax: Any,
    values: Mapping[str, float],
    unit: str,
    colours: Sequence[str] | str = BLUE,
    intervals: Sequence[tuple[float, float]] = (),
    **options: Any,
) -> None:
    """Horizontal bars, first on top, each with its value. `intervals` are error bars for the first ones."""
    if intervals:
        spread = [(v - low, high - v) for v, (low, high) in zip(values.values(), intervals, strict=False)]
        options["xerr"] = np.array(spread + [(0, 0)] * (len(values) - len(spread))).T
    drawn = ax.barh(list(values), list(values.values()), 0.62, color=colours, **options)
    ax.bar_label(drawn, [f"{v:,.0f}" if v >= 100 else f"{v:.3g}" for v in values.values()], padding=4)
    ax.invert_yaxis()
    ax.set_xlabel(unit)
    ax.margins(x=0.14)
    ax.grid(axis="y", visible=False)


def samples(timing: Any) -> Plot | None:
    """Every sample in order, where drift and outliers show, beside their distribution."""
    if not timing.samples_ms:
        return None
    fig, (ax, side) = figure(2, 2.8, sharey=True, width_ratios=(5, 1))
    for label, values, marker in (
        ("host clock", timing.samples_ms, "o"),
        ("device clock", timing.device_samples_ms, "s"),
    ):
        if values:
            ax.plot(range(1, len(values) + 1), values, marker, markersize=4, label=label)
            side.hist(values, bins=min(len(values), 20), orientation="horizontal")
    interval = "its 95% interval" if len(timing.samples_ms) >= 6 else "range (too few for an interval)"
    ax.axhline(timing.median_ms, color="black", linewidth=1, label="median")
    ax.axhspan(*timing.ci_ms, color=BLUE, alpha=0.12, linewidth=0, label=interval)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    ax.set(xlabel="replay", ylabel="ms", title="Every sample, in order")
    side.set_xlabel("count")
    fig.legend(loc="outside lower center", ncols=4)
    return fig


def roofline(
    roofs: Sequence[Ceilings],
    dtype: str,
    predicted: Mapping[str, float] | None = None,
    measured: Mapping[str, tuple[float, float]] | None = None,
) -> Plot:
    """`predicted` gives FLOP per byte, and is drawn hollow on the first roof; `measured` gives that and TFLOP/s."""
    predicted, measured = predicted or {}, measured or {}
    fig, ax = figure(height=3.9)
    marks = [*predicted.values(), *(x for x, _ in measured.values())]
    marks += [roof.tflops[dtype] * 1e3 / roof.gbs for roof in roofs]
    x = np.geomspace(min(marks) / 4, max(marks) * 4, 400)
    for roof, line in zip(roofs, ("-", "--", ":"), strict=False):
        label = f"{roof.source}: {roof.gbs:,.0f} GB/s, {roof.tflops[dtype]:.3g} TFLOP/s in {dtype}"
        ax.plot(x, np.minimum(x * roof.gbs / 1e3, roof.tflops[dtype]), line, color="black", linewidth=1.2, label=label)
    for i, (label, at) in enumerate(sorted(predicted.items(), key=lambda item: item[1])):
        # Ops of like intensity would hide each other, so the rings nest.
        height, style = min(at * roofs[0].gbs / 1e3, roofs[0].tflops[dtype]), {"ms": 6 + 3.5 * i, "mew": 1.5}
        ax.plot(at, height, "o", color=COLOURS[i % 7], mfc="none", label=f"{label}: {at:.3g} (predicted)", **style)
    for i, (label, point) in enumerate(measured.items()):
        ax.plot(*point, MARKERS[(i + 1) % 7], color=COLOURS[i % 7], ms=7, label=label)
    log_scale(ax)
    ax.margins(y=0.15)
    ax.set(xlabel="FLOP per byte", ylabel="TFLOP/s", title=f"Roofline of {roofs[0].device}")
    for handle in fig.legend(loc="outside right upper", fontsize=8.5).get_lines():
        handle.set_markersize(7)
    return fig
