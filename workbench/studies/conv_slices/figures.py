"""The study's tables and plots."""

import collections
import re

import numpy as np
from matplotlib import colors, patches

from workbench import display, plots, roofline
from workbench.record import Row
from workbench.studies.conv_slices.job import Job

MARKS = {"rejected": "×", "wrong": "W", "error": "E", "timeout": "T"}
DIVERGING = colors.LinearSegmentedColormap.from_list("speedup", [plots.RED, "white", plots.BLUE])


def shape_table(job: Job) -> display.Table:
    return display.table(
        {"shape": name, **shape.model_dump(), "GFLOP": shape.flops / 1e9, "MB": shape.nbytes / 1e6}
        for name, shape in job.shapes.items()
    )


def speedup_map(job: Job, rows: list[Row]) -> plots.Plot:
    names, configs = list(job.shapes), list(dict.fromkeys(row["config"] for row in rows))
    base = {r["shape"]: r["us"] for r in rows if r["config"] == job.baseline and r["status"] == "ok"}
    timed, roomy = any(row["us"] for row in rows), len(configs) <= 18
    fig, ax = plots.figure(height=1.7 + 0.28 * len(names))
    scale = colors.Normalize(-1, 1, clip=True)  # in octaves
    for row in rows:
        x, y, colour, text = (
            configs.index(row["config"]),
            names.index(row["shape"]),
            "#E3E5E8",
            MARKS.get(row["status"], ""),
        )
        if row["status"] == "ok" and row["us"] and base.get(row["shape"]):
            speedup = base[row["shape"]] / row["us"]
            colour, text = (
                colors.to_hex(DIVERGING(0.5 + 0.8 * (scale(np.log2(speedup)) - 0.5))),
                f"{speedup:.2f}" if roomy else "",
            )
        elif row["status"] != "rejected":
            colour = "#BFE3F5" if row["status"] == "ok" else plots.ORANGE
        ax.add_patch(patches.Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=colour, edgecolor="white"))
        differs = row["status"] == "ok" and row["identical"] is False
        ax.text(x, y, text + ("*" if differs else ""), ha="center", va="center", fontsize=8.5)
    ax.set_xticks(range(len(configs)), configs, rotation=0 if len(configs) <= 10 else 90)
    ax.set_yticks(range(len(names)), names)
    ax.set(xlim=(-0.5, len(configs) - 0.5), ylim=(len(names) - 0.5, -0.5))
    ax.set_title(f"Speed-up over {job.baseline}" if timed else "Accepted configurations, in blue (nothing was timed)")
    ax.set_xlabel(
        "× rejected     * right, but not bit-identical to the baseline     W wrong     E error     T time-out"
    )
    ax.grid(False)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    if timed:
        shades = colors.ListedColormap(DIVERGING(np.linspace(0.1, 0.9, 65)))
        bar = fig.colorbar(ax.imshow([[np.nan]], shades, scale, aspect="auto", visible=False), aspect=30, pad=0.01)
        bar.set_ticks([-1, 0, 1], labels=["≤ 0.5×", "1×", "≥ 2×"])
    return fig


def refusals(rows: list[Row]) -> display.Table | display.Note:
    """Rows that are not ok, grouped by their reason without its numbers."""
    groups = collections.defaultdict(list)
    for row in rows:
        if row["status"] != "ok":
            groups[row["status"], re.sub(r"\d+", "", row["reason"] or "")].append(row)
    if not groups:
        return display.Note("Every configuration ran, and none was wrong.")
    return display.table(
        {
            "status": first["status"],
            "rows": len(rest) + 1,
            "for example": f"{first['shape']} {first['config']}",
            "reason": first["reason"],
        }
        for first, *rest in sorted(groups.values(), key=len, reverse=True)
    )


def winner_table(winners: list[Row]) -> display.Table | display.Note:
    if not winners:
        return display.Note("Nothing was timed, so there are no winners.")
    rows = [
        w | {"99% interval": f"{w['speedup_low']:.2f}–{w['speedup_high']:.2f}" if "speedup" in w else None}
        for w in winners
    ]
    return display.table(
        rows, "shape", "kind", "fastest", "against", "speedup", "99% interval", "verdict", "us", "saved_us"
    )


def against_roofline(job: Job, winners: list[Row], measured: roofline.Ceilings | None) -> plots.Plot | None:
    best = [w for w in winners if w["kind"] == "acceptable"]
    if not measured or not best:
        return None
    dtype, card = max(measured.tflops, key=measured.tflops.__getitem__), roofline.card_of(measured.device)
    if card and card.kind == "tt":  # the measured rate is at bf16's own fidelity, which `fid` may undercut
        faster = roofline.FIDELITY_PASSES[roofline.FIDELITY[dtype]] / roofline.FIDELITY_PASSES[job.params.fid]
        measured = roofline.Ceilings(
            measured.device, "measured", measured.gbs, {dtype: measured.tflops[dtype] * faster}
        )
    fig, ax = plots.figure(height=1.5 + 0.26 * len(best))
    floors = [measured.floor(job.shapes[w["shape"]].nbytes, {dtype: job.shapes[w["shape"]].flops}) for w in best]
    y, floor_us = np.arange(len(best)), np.array([floor.ms * 1e3 for floor in floors])
    served, chosen = (np.array([w.get(name, np.nan) for w in best]) for name in ("served_us", "us"))
    ax.hlines(y, floor_us, np.fmax(served, chosen), color="#D0D4DA", zorder=1)
    ax.plot(
        floor_us,
        y,
        "|",
        color="black",
        ms=12,
        mew=2,
        label=f"predicted floor: {measured.gbs:,.0f} GB/s, {measured.tflops[dtype]:.3g} TFLOP/s",
    )
    ax.plot(served, y, "o", color=plots.ORANGE, mfc="none", ms=8, mew=1.5, label="served")
    ax.plot(chosen, y, "o", color=plots.BLUE, ms=5, label="best acceptable")
    ax.set_yticks(
        y,
        [
            f"{w['shape']}: {w['us'] / us:.1f}× the {floor.binds} floor"
            for w, us, floor in zip(best, floor_us, floors, strict=True)
        ],
    )
    ax.set(xlabel="µs", title="Each shape against its roofline", ylim=(len(best) - 0.4, -0.6))
    plots.log_scale(ax, "x")
    fig.legend(loc="outside lower center", ncols=3)
    return fig
