"""The study's tables and plots."""

from workbench import display, plots, roofline
from workbench.record import Row
from workbench.studies import published
from workbench.studies.denoise.job import Job
from workbench.studies.denoise.measure import Bench
from workbench.studies.denoise.streams import REFERENCE_GBS, Streams
from workbench.studies.denoise.tables import Resolved
from workbench.timing import Timing


def overview(job: Job) -> display.Note:
    c, sample = job.config, job.sample
    return display.Note(
        f"{job.title}: {c.blocks} blocks of width {c.width}, {c.steps} steps, {c.rows} query rows, embodiment slot "
        f"{job.weights.slot}; {len(sample.features)} backbone tokens, of which {sample.image_mask.sum()} are image."
    )


def bytes_split(job: Job, planned: Streams) -> plots.Plot:
    fig, axes = plots.figure(3, 2.9, width_ratios=(1.5, 1, 1))
    splits = {
        "Bytes by op class": planned.by_class(),
        "By format": planned.by_dtype(),
        "By category": planned.by_category(),
    }
    for ax, (title, split) in zip(axes, splits.items(), strict=True):
        plots.bars(ax, {name: n / 1e6 for name, n in split.items()}, "MB for one inference")
        ax.set(title=title, ylim=(max(map(len, splits.values())) - 0.5, -0.5))
        ax.margins(x=0.3)
    fig.supxlabel(f"{planned.total_bytes:,} bytes on {job.target.name} under {job.policy.name}", fontsize=9.5)
    return fig


def floors(streamed: Streams, roofs: list[roofline.Ceilings], reference: bool = False) -> display.Table:
    rows = [
        {
            "ceilings": f"{roof.device}, {roof.source}",
            "GB/s": roof.gbs,
            f"TFLOP/s in {streamed.dtype}": roof.tflops.get(streamed.dtype),
            "memory ms": streamed.floor(roof).memory_ms,
            "compute ms": streamed.floor(roof).compute_ms,
            "predicted floor ms": streamed.floor(roof).ms,
            "binds": streamed.floor(roof).binds,
        }
        for roof in roofs
    ]
    for gbs in REFERENCE_GBS if reference else ():
        ms = streamed.total_bytes / gbs / 1e6
        rows.append(
            {"ceilings": f"bytes alone at {gbs} GB/s", "GB/s": float(gbs), "memory ms": ms, "predicted floor ms": ms}
        )
    return display.table(rows)


def device_floors(bench: Bench | None) -> display.Table | display.Note:
    if bench and bench.roofs:
        return floors(bench.streamed, bench.roofs)
    return display.Note(f"{bench.session.device.name} gives no times." if bench else "A dry run opens no device.")


def timing_table(row: Row) -> display.Table | None:
    names = "dtype median_ms ci_low_ms ci_high_ms p90_ms min_ms device_median_ms first_call_ms compile_ms capture_ms"
    return display.table([row], *names.split(), "effective_gbs", "rel_l2", "status") if row else None


def policy_table(policies: list[Row]) -> display.Table | display.Note:
    if not policies:
        return display.Note("Not run: emulation needs the built-in model, and a device that computes values.")
    return display.table(policies, "policy", "dtype", "numerics", "total_bytes", "rel_l2", "cosine", "pcc", "max_abs")


def estimate(job: Job, resolved: Resolved | None) -> display.Note:
    if resolved is None:
        return display.Note(f"No config table applies to this port under {job.policy.name} on {job.target.name}.")
    e = resolved.estimate(job.config.version)
    return display.Note(
        f"Of the {e['n_matmuls']} matmuls in a step, {e['n_probes']} are probes that no card has timed; the others "
        f"sum to {e['matmul_table_us_per_step']:g} µs. The original port's plan estimates {e['plan_3_5_step_ms']} ms "
        "a step at true size on a p150, which is not a measurement."
    )


def time_against_floor(bench: Bench | None, times: Timing) -> plots.Plot | None:
    if bench is None or times.median_ms is None or times.ci_ms is None:
        return None
    values = {"measured, host clock": times.median_ms}
    if times.device_median_ms:
        values["measured, device clock"] = times.device_median_ms
    measured = len(values)
    for roof in bench.roofs:
        floor = bench.streamed.floor(roof)
        values |= {
            f"compute floor, {roof.source} rate": floor.compute_ms,
            f"memory floor, {roof.source} rate": floor.memory_ms,
        }
    fig, ax = plots.figure(height=1.1 + 0.36 * len(values))
    colours = [plots.BLUE] * measured + [plots.GREY] * (len(values) - measured)
    plots.bars(ax, values, "ms (floors are predicted)", colours, intervals=[times.ci_ms])
    ax.set_title(f"Time against the floor, in {bench.streamed.dtype}")
    return fig


def roofline_plot(job: Job, planned: Streams, bench: Bench | None, ms: float | None) -> plots.Plot | None:
    """Of the device that was timed, or else of the target."""
    streamed, roofs = (bench.streamed, bench.roofs) if bench and bench.roofs else (planned, [job.target.ceilings()])
    roofs, flops = [roof for roof in roofs if streamed.dtype in roof.tflops], sum(streamed.flops.values())
    whole = {"whole denoise (measured)": (flops / streamed.total_bytes, flops / ms / 1e9)} if ms and flops else {}
    return plots.roofline(roofs, streamed.dtype, streamed.intensities(), whole) if roofs else None


def accuracy(job: Job, policies: list[Row], device_row: Row, weights: str) -> plots.Plot | None:
    if not policies:
        return None
    fig, (trade, by_step) = plots.figure(2, 3.6)
    # In float32 the device's error is rounding noise, far below this scale.
    native = [device_row] if device_row["dtype"] != "float32" and "rel_l2_step0" in device_row else []
    for i, row in enumerate(policies + native):
        label = f"{row['policy']}, emulated" if row["numerics"] == "emulated" else f"{row['dtype']} on the device"
        style = {"color": plots.COLOURS[i % 7], "marker": plots.MARKERS[i % 7]}
        by_step.plot(
            range(1, job.config.steps + 1),
            [row[f"rel_l2_step{k}"] for k in range(job.config.steps)],
            label=label,
            **style,
        )
        if row["numerics"] == "emulated":
            trade.plot(row["total_bytes"] / 1e6, row["rel_l2"], markersize=8, **style)
    trade.set(title="Bytes against accuracy", xlabel=f"MB streamed on {job.target.name}", xlim=(0, None))
    trade.set_ylabel(f"relative L2 error, {weights.split()[0]} weights")
    by_step.set(title="Error after each step", xlabel="Euler step", xticks=range(1, job.config.steps + 1))
    for ax in (trade, by_step):
        plots.log_scale(ax, "y")
    fig.legend(loc="outside lower center", ncols=min(len(policies + native), 4))
    return fig


def published_figures(job: Job) -> display.Table:
    frame = published.latencies(f"gr00t-{job.config.version}").rename(columns={"ms": "published ms"})
    frame = frame.groupby(["device", "scope", "kind", "source"], sort=False).apply(
        lambda rows: "; ".join(f"{row.backend} {row['published ms']:g}" for _, row in rows.iterrows()),
        include_groups=False,
    )
    return display.table(frame.reset_index(name="published ms"), "device", "scope", "published ms", "kind", "source")
