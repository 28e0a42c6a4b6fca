"""What a search found."""

from typing import Any

from workbench.analysis.budget import Estimate
from workbench.analysis.search_result import PrecisionSearch
from workbench.analysis.searchable import Candidate
from workbench.report import plots

MOST_NAMES = 40
NAME_LENGTH = 32


@plots.styled
def overview(found: PrecisionSearch) -> plots.Plot:
    """Draw the format that each layer got, beside the policies that were tried."""
    rows = min(len(found.sensitivity), MOST_NAMES)
    fig, (left, right) = plots.figure(2, height=max(3.6, 1.8 + 0.16 * rows))
    _layers(left, found)
    _policies(right, found)
    fig.legend(loc="outside lower center", ncols=4)
    return fig


def _layers(ax: Any, found: PrecisionSearch) -> None:
    """Draw each layer's error alone, in running order, coloured by the format that it was given."""
    names = list(found.sensitivity)
    for i, dtype in enumerate(found.uniform):
        if places := [y for y, name in enumerate(names) if found.chosen.assignment[name] == dtype]:
            errors = [min(found.sensitivity[names[y]], 10) for y in places]
            colour = plots.COLOURS[i % len(plots.COLOURS)]
            ax.hlines(places, 0, errors, color=colour)
            ax.plot(errors, places, "o", color=colour, ms=5, label=f"given {dtype}")
    named = range(0, len(names), len(names) // (MOST_NAMES + 1) + 1)
    ax.set_yticks(named, [_short(names[y]) for y in named], fontsize=8)
    ax.set(title="Each layer's format", ylim=(max(len(names), 1) - 0.4, -0.6))
    ax.set_xlabel("error with it alone in its narrowest format")
    ax.locator_params(axis="x", nbins=4)
    ax.grid(axis="y", visible=False)


def _short(name: str) -> str:
    """Keep the last parts of a long name, whole."""
    name = name.removesuffix(".weight")
    return name if len(name) <= NAME_LENGTH else "…" + name[-NAME_LENGTH:].split(".", 1)[-1]


def _policies(ax: Any, found: PrecisionSearch) -> None:
    """Draw each policy's cost against the figure that the budget limits; of two, the metric's drop."""
    budget = found.budget
    is_log = budget.drop is None
    limit = budget.error if is_log else budget.drop
    assert limit is not None
    least = limit / 100 if is_log else -float("inf")  # an exact policy is drawn here
    widest = next(iter(found.uniform.values()))

    def limited(candidate: Candidate) -> Estimate:
        return candidate.scores.error if is_log else candidate.scores.drop or candidate.scores.error

    def point(candidate: Candidate) -> tuple[float, float]:
        return candidate.cost / widest.cost, max(limited(candidate).mean, least)

    ax.plot(*zip(*map(point, found.tried), strict=True), ".", color=plots.GREY, label="tried")
    uniform = {each.name: point(each) for each in found.uniform.values()}
    ax.plot(*zip(*uniform.values(), strict=True), "s", color="black", ms=4, label="one format throughout")
    for dtype, at in uniform.items():
        ax.annotate(dtype, at, (6, 4), textcoords="offset points")
    for i, model in enumerate(found.judged):
        x, y = point(model)
        mean, _, low, high, _ = limited(model)
        bars = None if low is None or high is None else [[mean - low], [high - mean]]
        style = {"fmt": "*PX"[i % 3], "color": plots.RED, "ms": 11, "capsize": 4}
        ax.errorbar(x, y, bars, label=f"{model.name}, on held-out data", **style)
    ax.axhline(limit, color=plots.RED, linestyle="--", linewidth=1, label="budget")

    if is_log:
        plots.log_scale(ax, "y")
    ax.margins(x=0.3, y=0.12)
    ax.set(title="The policies that were tried", xlabel=f"estimated time, over that of {widest.name}")
    ax.set_ylabel("relative L2 error" if is_log else "drop of the metric")
    ax.set_xlim(left=0)
    if is_log:  # an interval that reaches zero must not stretch the axis
        ax.set_ylim(bottom=max(ax.get_ylim()[0], least / 2))
