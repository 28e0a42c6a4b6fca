"""From results to tables, the summary and the finding."""

from collections.abc import Sequence
from typing import Any

from workbench import display
from workbench.record import FAILING, Row
from workbench.run import Run
from workbench.studies.sonic_scaling import search
from workbench.studies.sonic_scaling.measure import Result
from workbench.studies.sonic_scaling.params import Params
from workbench.studies.sonic_scaling.port import Policy


def timed(run: Run[Params], *columns: str) -> display.Table:
    return display.table([row for row in run.rows if row["status"] != "skipped"], *columns)


def not_run(run: Run[Params]) -> display.Table | display.Note:
    """One line for each engine and cause, not for each batch."""
    names = ("engine", "dtype", "status", "reason")
    lines = dict.fromkeys(tuple(row.get(name) for name in names) for row in run.rows if row["status"] != "ok")
    rows = [dict(zip(names, line, strict=True)) for line in lines]
    return display.table(rows) if rows else display.Note("Every engine ran, and passed its check.")


def crossover(result: Result, results: Sequence[Result]) -> int | None:
    cpu = next((r for r in results if r.builtin and r.labels["engine"] == "ort_cpu"), None)
    return search.overtakes(result.medians_ms, cpu.medians_ms) if cpu and result.labels["device"] != "cpu" else None


def deadlines(results: Sequence[Result]) -> display.Table:
    rows: list[Row] = []
    for result in results:
        if found := result.deadline:
            best = found.best
            rows.append(
                {
                    "engine": result.name,
                    "host copies": result.labels["host_copies"],
                    "envs within the deadline": found.max_envs,
                    "their p95, ms": best and best.p95_ms,
                    "ticks": best and len(best.samples_ms),
                    "limited by": found.limited_by,
                    "envs at 50 Hz by throughput": max((row["envs_at_50hz"] for row in result.timed), default=None),
                    "overtakes ort_cpu at batch": crossover(result, results),
                }
            )
    return display.table(rows)


def conclude(run: Run[Params], policy: Policy, results: Sequence[Result]) -> tuple[str, dict[str, Any]]:
    """With a port the headline is the port's alone, so that ours never passes for it."""
    p = run.params
    own = [result for result in results if result.builtin != bool(p.port)]
    searched = [(result, result.deadline) for result in own if result.deadline]
    # The fair crossover is that of an engine which, like the CPU's, starts and ends on the host.
    gpus = sorted(
        (r for r in own if r.labels["device"] != "cpu" and r.timed), key=lambda r: not r.labels["host_copies"]
    )
    overtakes = crossover(gpus[0], results) if gpus else None
    summary: dict[str, Any] = {"hz": p.hz, "max_envs_within_deadline": None, "gpu_overtakes_cpu_at_batch": overtakes}
    subject = policy.name[0].upper() + policy.name[1:] if policy.sonic else policy.name
    who = run.record["implementation"]
    if not searched:
        # An engine that failed is the cause, and not one that was skipped after it.
        rows = sorted(reversed(run.rows), key=lambda row: row["status"] not in FAILING)
        cause = next((row["reason"] for row in rows if row.get("reason")), "the device is not real")
        return f"{subject} has no answer at {p.hz:g} Hz ({who}): {cause}.", summary

    result, found = max(searched, key=lambda pair: (pair[1].max_envs, -pair[0].medians_ms.get(1, 0)))
    summary |= {"max_envs_within_deadline": found.max_envs, "engine": result.name, "limited_by": found.limited_by}
    copies = "" if result.labels["device"] == "cpu" else ", host copies included"
    how = f"{result.name} ({who}{copies if result.labels['host_copies'] else ', host copies left out'})"
    if found.best:
        summary |= {"deadline_p95_ms": found.best.p95_ms, "deadline_ticks": len(found.best.samples_ms)}
        least = "" if found.limited_by == "deadline" else "at least "
        text = (
            f"{subject} sustains {least}{found.max_envs:,} environment{'s' * (found.max_envs != 1)} at {p.hz:g} Hz on "
            f"{how}: the p95 tick is {found.best.p95_ms:.3g} ms of the {p.deadline_ms:.3g} ms allowed"
            f"{f', and {found.limited_by} ended the search' if least else ''}."
        )
    else:
        why = "it does not fit in memory"
        if found.limited_by == "deadline":  # a trial of batch 1, or else the quick look that made one pointless
            which, ms = ("p95", found.trials[-1].p95_ms) if found.trials else ("median", found.ladder[0].median_ms)
            why = f"its {which} tick is {ms:.3g} ms, of {p.deadline_ms:.3g} ms allowed"
        text = f"{subject} misses {p.hz:g} Hz even with one environment on {how}: {why}."
    if result.timed:
        peak = max(result.timed, key=lambda row: row["env_steps_per_s"])
        summary |= {"env_steps_per_s": peak["env_steps_per_s"], "envs_at_50hz": peak["envs_at_50hz"]}
        text += (
            f" By throughput alone it would count as {peak['envs_at_50hz']:,} at 50 Hz "
            f"(batch {peak['batch']:,}, {display.number(peak['ms_per_tick'])} ms a tick)."
        )
    if overtakes:
        text += f" {gpus[0].name} overtakes the CPU from batch {overtakes:,}."
    elif gpus and any(r.labels["engine"] == "ort_cpu" for r in results):
        text += f" {gpus[0].name} does not overtake the CPU at the batches tried."
    elif not gpus and not p.port:
        text += " No GPU engine ran."
    return text, summary
