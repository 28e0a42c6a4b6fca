"""A variant's row, the plots and the finding."""

from typing import Any

import numpy as np

from workbench import arrays, display, localise, plots, roofline, timing
from workbench.accuracy import Check, check_close
from workbench.devices.torch_count import Count, count
from workbench.devices.torch_session import float32_precision
from workbench.record import Row
from workbench.run import Run
from workbench.studies.your_model.subject import Params, Subject


def count_of(subject: Subject) -> Count:
    return count(subject.module, *subject.args, **subject.kwargs)


def time(
    run: Run[Params], session: Any, subject: Subject, ceilings: roofline.Ceilings
) -> tuple[Row, timing.Timing, Any]:
    """The row, the timing and the outputs."""
    p, counted = run.params, count_of(subject)
    floor = ceilings.floor(
        counted.total_bytes, {subject.dtype: counted.flops} if subject.dtype in ceilings.tflops else {}
    )
    with float32_precision("float32"):
        trace = session.capture(subject, subject.args, subject.kwargs)
    outputs = [arrays.to_numpy(x) for x in arrays.tensors(trace.replay(subject.args, subject.kwargs))]
    options = {"budget_s": p.budget_s, "floor_ms": floor.ms, "working_set_bytes": counted.total_bytes}
    times = timing.time_replays(trace, p.warmup, p.reps, percentile=90, **options)  # type: ignore[arg-type]
    trace.release()
    assert times.median_ms
    row = {"variant": subject.name, "dtype": subject.dtype, "numerics": "native"} | times.row()
    row |= {"total_bytes": counted.total_bytes, "flops": counted.flops, "floor_ms": floor.ms, "binds": floor.binds}
    return row | {"x_floor": times.median_ms / floor.ms if floor.ms else None}, times, outputs


def judge(outputs: list[np.ndarray], expected: list[np.ndarray], tolerance: float) -> Row:
    """By the worst output. Of integers, such as labels, a share up to `tolerance` may flip."""
    if len(outputs) != len(expected):
        return {"status": "wrong", "reason": f"it gives {len(outputs)} tensors, and the reference {len(expected)}"}

    def check(actual: np.ndarray, wanted: np.ndarray) -> Check:
        if wanted.dtype.kind in "fc" or actual.shape != wanted.shape:
            return check_close(actual, wanted, tolerance)
        flips = float(np.mean(actual != wanted))
        return Check(flips <= tolerance, f"{flips:.1%} of an integer output differs")

    checks = [check(a, b) for a, b in zip(outputs, expected, strict=True) if b.size]
    if not checks:
        return {"reason": "the model returns no tensor, so its output was not checked"}
    worst = max(checks, key=lambda check: (not check.passed, check.rel_l2 or 0))
    return worst.row() | ({} if worst.passed else {"status": "wrong", "reason": worst.reason})


def work_plot(counted: Count) -> plots.Plot:
    fig, axes = plots.figure(2, 2.8)
    splits = (
        ("Bytes read, by module", counted.bytes_by_module, 1e6, "MB"),
        ("Products, by op", counted.flops_by_op, 1e9, "GFLOP"),
    )
    for ax, (title, split, scale, unit) in zip(axes, splits, strict=True):
        ranked = sorted(split.items(), key=lambda item: -item[1])
        shown = dict(ranked[:7]) | ({"the rest": sum(n for _, n in ranked[7:])} if ranked[7:] else {})
        plots.bars(ax, {name.strip("_")[:30] or "its own": n / scale for name, n in shown.items()}, unit)
        ax.set(title=title, ylim=(max(len(shown), 4) - 0.5, -0.5))
    return fig


def time_plot(rows: list[Row]) -> plots.Plot:
    fig, ax = plots.figure(height=1.2 + 0.7 * len(rows))
    values = {f"{r['variant']}, measured": r["median_ms"] for r in rows}
    values |= {f"{r['variant']}, predicted {r['binds']} floor": r["floor_ms"] for r in rows}
    colours = [plots.BLUE] * len(rows) + [plots.GREY] * len(rows)
    plots.bars(ax, values, "ms", colours, [(r["ci_low_ms"], r["ci_high_ms"]) for r in rows])
    ax.set_title("Time against the floor")
    return fig


def error_plot(taps: list[Row]) -> plots.Plot | display.Note:
    def column(name: str) -> list[float]:
        return [row.get(name) or np.nan for row in taps]

    if not any(row.get("rel_l2") or row.get("local_rel_l2") for row in taps):
        return display.Note(f"None of the {len(taps)} taps differs from the reference.")
    fig, ax = plots.figure()
    ax.plot(column("rel_l2"), ".-", markersize=3, linewidth=1, label="along the chain")
    ax.plot(column("local_rel_l2"), "s", markersize=3, label="local: on the reference's inputs")
    ax.plot(column("limit"), color=plots.GREY, linewidth=1, drawstyle="steps-mid", label="limit of the local error")
    for i in [i for i, row in enumerate(taps) if row["status"] == "wrong"][:1]:
        ax.axvline(i, color=plots.RED, linewidth=1, label=f"first bad: {taps[i]['tap'][-40:]}")
    plots.log_scale(ax, "y")
    ax.set(title="Error along the depth", xlabel="tap, in execution order", ylabel="relative L2 error")
    fig.legend(loc="outside lower center", ncols=2)
    return fig


def worst_taps(taps: list[Row]) -> display.Table:
    ranked = sorted(
        taps, key=lambda row: (row["status"] != "wrong", -(row.get("local_rel_l2") or 0) / row.get("limit", 1))
    )
    return display.table(ranked[:8], "tap", "local_rel_l2", "limit", "rel_l2", "pcc", "status", "reason")


def conclude(run: Run[Params], row: Row, taps: list[Row]) -> tuple[str, Row]:
    """The finding and the summary."""
    bad, record = localise.first_bad(taps), run.record
    name = "The example model" if record["implementation"] == "builtin" else record["implementation"]
    text = f"{name} takes {row['median_ms']:,.4g} ms in {row['dtype']} on {record['device']['name']}"
    if row["x_floor"]:
        text += f", {row['x_floor']:.2f} times its predicted {row['binds']} floor of {row['floor_ms']:,.3g} ms"
    if row.get("rel_l2") is not None:
        text += f". Its output's error against float32 is {row['rel_l2']:.2%}, on {record['weights']} weights"
    if row.get("reason"):
        text += f". But {'the output is wrong: ' * (row['status'] == 'wrong')}{row['reason']}"
    compared = sum(tap["status"] != "skipped" for tap in taps)
    text += (
        f". The first bad module is {bad}." if bad else f". None of {compared} taps errs more than rounding explains."
    )
    headline = "dtype median_ms p90_ms min_ms total_bytes flops floor_ms binds x_floor rel_l2".split()
    return text, {name: row.get(name) for name in headline} | {"first_bad_tap": bad}
