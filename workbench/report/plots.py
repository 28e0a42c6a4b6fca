"""The plots that several studies share, and the style of all. A function returns a figure, which a cell shows."""

import io
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import matplotlib
import numpy as np
import pandas as pd
from cycler import cycler
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.text import Text

from workbench.core import display, record, wording
from workbench.core.roofline import Ceilings
from workbench.core.timing import Timing
from workbench.core.work import Work

Args = ParamSpec("Args")
Result = TypeVar("Result")
MOST_BARS = 40
MOST_TAP_NAMES = 70
NARROW = 5.4  # inches: a plot this wide can be read whole on a phone, where a wider one scrolls
LETTERS = 26  # in a line of a name beside such a plot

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
STYLE: Any = {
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
}
__all__ = """Plot bars error_by_depth figure log_scale roofline samples styled time_against_floor
work_on_roofline""".split()


def __dir__() -> list[str]:
    return __all__


class Plot(Figure):
    """Shows itself, with no pyplot state behind it."""

    def savefig(self, *args: Any, **options: Any) -> None:
        with matplotlib.rc_context(STYLE):  # ticks are made only now
            self._restyle()
            super().savefig(*args, **options)

    def _restyle(self) -> None:
        """Give the style to what a cell has drawn outside it. A name with a $ in it stays text."""
        for ax in self.axes:
            if title := ax.get_title("center"):
                ax.set_title("", loc="center")
                ax.set_title(title)
            if isinstance(ax.xaxis.get_major_locator(), ticker.AutoLocator) and ax.get_xlim()[1] >= 1000:
                ax.locator_params(axis="x", nbins=max(int(self.get_figwidth() - 1) // len(self.axes), 2))  # for room
            ax.get_xticklabels()  # which makes them
            ax.get_yticklabels()
        for legend in self.findobj(Legend):
            legend.set_frame_on(False)
        for text in self.findobj(Text):
            if "$" in text.get_text() and not text.get_text().startswith("$\\mathdefault"):
                text.set_parse_math(False)

    def png(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png", dpi=180)
        return png.getvalue()

    def _ipython_display_(self) -> None:
        """Once pandas has imported pyplot, IPython would draw any Figure in its own way, without the style."""
        from IPython.display import display

        png, size = self._repr_png_()
        display({"image/png": png, "text/plain": repr(self)}, raw=True, metadata={"image/png": size})

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.png(), {"width": int(self.get_figwidth() * 96)}

    def __repr__(self) -> str:
        titles = [ax.get_title("left") or ax.get_title() for ax in self.axes]
        return "; ".join(filter(None, titles)) or "a plot"


def figure(columns: int = 1, height: float = 3.4, rows: int = 1, width: float = 9, **options: Any) -> tuple[Plot, Any]:
    """Make a figure, by default as wide as the report, and its axes. matplotlib's settings stay as they are."""
    with matplotlib.rc_context(STYLE):
        fig = Plot(figsize=(width, height), layout="constrained")
        return fig, fig.subplots(rows, columns, **options)


def styled(draw: Callable[Args, Result]) -> Callable[Args, Result]:
    """Make a function that returns a plot draw in the report's style."""
    return matplotlib.rc_context(STYLE)(draw)


def log_scale(ax: Axes, which: str = "xy", base: int = 10) -> None:
    """Logarithmic axes with plain numbers on them."""
    for name in which:
        getattr(ax, f"set_{name}scale")("log", base=base)
        axis = getattr(ax, f"{name}axis")

        def minor(value: float, _: int, axis: Any = axis) -> str:
            low, high = sorted(axis.get_view_interval())
            digit = f"{value:e}"[0]
            return _plain(value) if high < 2.5 * low or (high < 30 * low and digit in "25") else ""

        axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: _plain(value)))
        axis.set_minor_formatter(ticker.FuncFormatter(minor))


def _plain(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:g}"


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
    ax.bar_label(drawn, [wording.figure(value) for value in values.values()], padding=4)
    ax.invert_yaxis()
    ax.set_xlabel(unit)
    ax.margins(x=0.2)
    ax.grid(axis="y", visible=False)


def wrapped(name: str) -> str:
    """Fit a name into two short lines, so that it leaves room for its plot."""
    lines = textwrap.wrap(name, LETTERS)
    return "\n".join(lines) if len(lines) <= 2 else f"{lines[0]}\n…{name[1 - LETTERS :]}"


def _numbers(frame: pd.DataFrame, column: str) -> np.ndarray:
    """A column as floats, with NaN where a row has none."""
    if column not in frame:
        return np.full(len(frame), np.nan)
    return pd.to_numeric(frame[column]).to_numpy(float, na_value=np.nan)


def _labels(frame: pd.DataFrame, by: Sequence[str]) -> list[str]:
    """What tells the rows apart: the columns `by`, or else their key, after their run if there are several."""
    columns = list(by)
    if not columns:
        several = [name for name in ("study", "run") if name in frame and frame[name].nunique() > 1]
        key = ["label"] if "label" in frame else frame.attrs.get("row_key", ())
        columns = [*several, *key]
    return list(record.by_label(display.records(frame), columns))


@styled
def time_against_floor(frame: pd.DataFrame, by: Sequence[str] = ()) -> Plot | None:
    """Each row's median with its interval, its floor and its unfused estimate. `by` names the columns of a label.

    `frame` is `run.table()`, or any part of `wb.load_runs()`. A row with neither a time nor a floor is left out.
    """
    frame = frame[~np.isnan(np.fmax(_numbers(frame, "median_ms"), _numbers(frame, "floor_ms")))]
    if frame.empty:
        return None
    title = "Time against the floor"
    if len(frame) > MOST_BARS:
        title += f":\nthe last {MOST_BARS} of {len(frame):,} rows"
        frame = frame.tail(MOST_BARS)
    median, floor, unfused, x_floor = (
        _numbers(frame, name) for name in ("median_ms", "floor_ms", "unfused_ms", "x_floor")
    )
    low = np.fmin(_numbers(frame, "ci_low_ms"), median)
    high = np.fmax(_numbers(frame, "ci_high_ms"), median)
    spread = np.stack([median - low, high - median])
    y = np.arange(len(frame))

    labels = list(map(wrapped, _labels(frame, by)))
    lines = 2 + any("\n" in label for label in labels)
    fig, ax = figure(height=1.6 + 0.2 * lines * len(frame), width=NARROW)
    ends = np.fmax(np.fmax(high, floor), unfused)
    wide_range = np.nanmax(ends) > 50 * np.nanmin(ends)
    if not np.isnan(median).all():
        label = "measured: median, 95% interval"
        if wide_range:  # a bar has no start on a logarithmic axis
            ax.errorbar(median, y, xerr=spread, fmt="o", color=BLUE, label=label)
        else:
            ax.barh(y, np.nan_to_num(median), 0.6, xerr=spread, color=SKY, label=label)
    if not np.isnan(floor).all():
        ax.plot(floor, y, "|", color="black", ms=18, mew=2.5, label="floor (predicted)")
    if not np.isnan(unfused).all():
        ax.plot(unfused, y, "D", color=RED, mfc="none", ms=6, mew=1.3, label="unfused estimate (predicted)")
    for i in y:
        labels[i] += f"\nfloor {wording.ms(floor[i])}" if np.isnan(median[i]) else f"\n{wording.ms(median[i])}"
        if not np.isnan(x_floor[i]):
            labels[i] += f", {x_floor[i]:,.2f}× floor"
    if wide_range:
        log_scale(ax, "x")
    else:
        ax.set_xlim(0, 1.05 * np.nanmax(ends))
    ax.set_yticks(y, labels, fontsize=9)
    ax.set(xlabel="ms", ylim=(len(frame) - 0.4, -0.6), title=title)
    ax.grid(axis="y", visible=False)
    fig.legend(loc="outside lower center", ncols=2, fontsize=9)
    return fig


@styled
def error_by_depth(frame: pd.DataFrame) -> Plot | None:
    """Each tap's error, in execution order. Of several runs the last is drawn whole, and the others' chained error.

    `frame` is `run.table()`, or any part of `wb.load_runs()`. None where no tap has an error to draw.
    """
    if "tap" not in frame:
        return None
    frame = frame[frame.tap.notna()]
    runs = dict(list(frame.groupby("run", sort=False))) if "run" in frame and len(frame) else {"": frame}
    *earlier, latest = runs
    taps = runs[latest]
    errors = np.concatenate([_numbers(taps, "rel_l2"), _numbers(taps, "local_rel_l2")])
    if np.isnan(errors).all():
        return None
    limits = _numbers(taps, "limit")
    least = limits[limits > 0].min() / 10 if (limits > 0).any() else errors[errors > 0].min(initial=1e-6)
    place = {tap: i for i, tap in enumerate(taps.tap)}
    fig, ax = figure(height=2.1 + 0.19 * min(len(taps), MOST_TAP_NAMES), width=NARROW)
    size = 4.5 if len(taps) <= MOST_TAP_NAMES else 2.5

    def draw(rows: pd.DataFrame, column: str, style: str, **options: Any) -> None:
        values = _numbers(rows, column)
        if not np.isnan(values).all():
            ax.plot(np.maximum(values, least), rows.tap.map(place), style, **options)

    for name in earlier:
        draw(
            runs[name],
            "rel_l2",
            "-",
            color=GREY,
            lw=0.8,
            label="chained, in earlier runs" if name == earlier[0] else None,
        )
    draw(taps, "rel_l2", "o-", color=BLUE, ms=size, lw=1, label="chained")
    draw(taps, "local_rel_l2", "s", color=ORANGE, ms=size, label="local")
    draw(taps, "sound_rel_l2", "+", color="black", ms=size + 1, mew=0.8, label="rounding alone (emulated)")
    draw(taps, "limit", "|", color=RED, ms=2.4 * size, mew=1.8, label="limit of the local error")
    _name_taps(ax, list(taps.tap), list(taps.get("status", ["ok"] * len(taps))))
    log_scale(ax, "x")
    unit = "relative L2 error"
    if (errors < least).any():
        unit += f"\n(drawn at {least:.0e} where it is less)"
    ax.set(ylim=(len(taps) - 0.4, -0.6), xlabel=unit, title="Error along the depth")
    fig.legend(loc="outside lower center", ncols=2)
    return fig


def _name_taps(ax: Axes, taps: Sequence[str], statuses: Sequence[str]) -> None:
    """As many as there is room for, and the first wrong one among them."""
    wrong = [i for i, status in enumerate(statuses) if status == "wrong"]
    for i in wrong:
        ax.axhspan(i - 0.5, i + 0.5, color=RED, alpha=0.15, lw=0)
    step = -(-len(taps) // MOST_TAP_NAMES)
    named = range(wrong[0] % step if wrong else 0, len(taps), step)
    short = [tap if len(tap) <= 32 else f"…{tap[-31:]}" for tap in taps]
    names = [short[i] if statuses[i] == "ok" else f"{short[i]} ({statuses[i]})" for i in named]
    ax.set_yticks(named, names, fontsize=8.5)


@styled
def samples(timing: Timing) -> Plot | None:
    """Every sample in order, where drift and outliers show, beside their distribution."""
    if timing.ci_ms is None:
        return None
    fig, (ax, side) = figure(2, 3, width=NARROW, sharey=True, width_ratios=(5, 1))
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
    fig.legend(loc="outside lower center", ncols=2)
    return fig


@styled
def roofline(
    roofs: Sequence[Ceilings],
    dtype: str,
    predicted: Mapping[str, float] | None = None,
    measured: Mapping[str, tuple[float, float]] | None = None,
) -> Plot:
    """`predicted` gives FLOP per byte, and is drawn hollow on the first roof; `measured` gives that and TFLOP/s."""
    predicted = predicted or {}
    measured = measured or {}
    fig, ax = figure(height=3.3 + 0.2 * (len(roofs) + len(predicted) + len(measured)), width=NARROW)
    marks = [*predicted.values(), *(x for x, _ in measured.values())]
    marks += [roof.rate(dtype) * 1e3 / roof.gbs for roof in roofs]
    x = np.geomspace(min(marks) / 4, max(marks) * 4, 400)
    for roof, line in zip(roofs, ("-", "--", ":"), strict=False):
        label = f"{roof.source}: {roof.gbs:,.0f} GB/s, {roof.rate(dtype):.3g} TFLOP/s in {roof.charged_as(dtype)}"
        ax.plot(x, np.minimum(x * roof.gbs / 1e3, roof.rate(dtype)), line, color="black", linewidth=1.2, label=label)
    for i, names in enumerate(_alike(predicted)):
        low, high = (f"{predicted[name]:.3g}" for name in (names[0], names[-1]))
        at = float(np.mean([predicted[name] for name in names]))
        label = textwrap.fill(f"{'; '.join(names)}: {low if low == high else f'{low} to {high}'} (predicted)", 60)
        label = label.lstrip("_")  # or the legend would drop it
        height = min(at * roofs[0].gbs / 1e3, roofs[0].rate(dtype))
        ax.plot(at, height, MARKERS[i % 7], color=COLOURS[i % 7], mfc="none", ms=9, mew=1.8, label=label)
    for i, (label, point) in enumerate(measured.items()):
        ax.plot(*point, "*", color=COLOURS[(i + 3) % 7], ms=12, label=label)
    log_scale(ax)
    ax.margins(y=0.15)
    ax.set(xlabel="FLOP per byte", ylabel="TFLOP/s", title=textwrap.fill(f"Roofline of {roofs[0].device}", 44))
    fig.legend(loc="outside lower center", fontsize=9)
    return fig


def _alike(intensities: Mapping[str, float]) -> list[list[str]]:
    """The names in rising order, in groups whose marks would hide one another."""
    groups: list[list[str]] = []
    for name in sorted(intensities, key=intensities.__getitem__):
        if groups and intensities[name] < 1.25 * intensities[groups[-1][0]]:
            groups[-1].append(name)
        else:
            groups.append([name])
    return groups


def work_on_roofline(work: Work, ceilings: Ceilings, measured_ms: float | None = None) -> Plot | None:
    """Each op class, with its activations' traffic; and the whole, where it was timed on that device."""
    if not work.flops or work.dtype is None:
        return None
    classes = work.by_class().query("flops > 0").set_index("op_class")
    intensities = classes.flops / (classes.weight_bytes + classes.activation_bytes)
    whole = {}
    if measured_ms:
        whole["the whole (measured)"] = (work.flops / work.floor_bytes, work.flops / measured_ms / 1e9)
    return roofline([ceilings], work.dtype, intensities.to_dict(), whole)
