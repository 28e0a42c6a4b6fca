"""The tables and plots that only this study has."""

import pandas as pd

from workbench import display, plots
from workbench.work import Work

MOST_BARS = 7


@plots.styled
def work_split(work: Work) -> plots.Plot:
    fig, axes = plots.figure(2, 2.8)
    splits = (
        ("Weights read, by module", work.bytes_by_module, 1e6, "MB"),
        ("Products, by op", work.flops_by_op, 1e9, "GFLOP"),
    )
    for ax, (title, split, scale, unit) in zip(axes, splits, strict=True):
        ranked = list(split.items())
        shown = {name.strip("_")[:30] or "its own": amount / scale for name, amount in ranked[:MOST_BARS]}
        if ranked[MOST_BARS:]:
            shown["the rest"] = sum(amount for _, amount in ranked[MOST_BARS:]) / scale
        plots.bars(ax, shown, unit)
        ax.set(title=title, ylim=(max(len(shown), 4) - 0.5, -0.5))
    return fig


def worst_taps(taps: pd.DataFrame) -> display.Table:
    """The wrong ones, and then those nearest to their limit."""
    if "limit" in taps:
        order = pd.DataFrame({"wrong": taps.status == "wrong", "share": taps.get("local_rel_l2", 0) / taps.limit})
        taps = taps.loc[order.sort_values(["wrong", "share"], ascending=False).index]
    return display.table(taps.head(8), "tap", "local_rel_l2", "limit", "rel_l2", "pcc", "status", "reason")
