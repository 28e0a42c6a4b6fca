"""The result in words, and the record's summary."""

import dataclasses
from collections.abc import Sequence

from workbench.analysis.search_result import PrecisionSearch
from workbench.core import wording
from workbench.core.check import Check
from workbench.core.record import Record, Row
from workbench.core.work import OpCost, Work
from workbench.runner.run import Run
from workbench.studies import profiles
from workbench.studies.denoise import legacy, rungs, steps
from workbench.studies.denoise.job import Job
from workbench.studies.denoise.legacy import REFERENCE_GBS
from workbench.studies.denoise.params import Params
from workbench.studies.denoise.port import STEP

HEADLINE = """policy dtype numerics median_ms p90_ms min_ms total_bytes floor_ms unfused_ms binds x_floor
effective_gbs""".split()


def main_row(rows: Sequence[Row]) -> Row:
    return next(row for row in rows if row["numerics"] == "native" and not row.get("rung"))


def bytes_by_class(planned: Work) -> dict[str, int]:
    def label(cost: OpCost, name: str) -> str:
        if name == cost.name:
            return cost.group
        return "step tables" if STEP.search(name) else "biases"

    return planned.bytes_by(label)


def bytes_by_dtype(planned: Work) -> dict[str, int]:
    return planned.bytes_by(lambda _, name: planned.plan[name].dtype)


def bytes_by_category(planned: Work) -> dict[str, int]:
    return planned.bytes_by(lambda _, name: planned.plan[name].category)


def summary(
    job: Job,
    planned: Work,
    row: Row,
    policies: Sequence[Row] = (),
    view: object = None,
    sample_check: Check | None = None,
    found: PrecisionSearch | None = None,
) -> Row:
    floor = planned.floor(job.target.ceilings())
    result = {name: row.get(name) for name in HEADLINE} | {
        "version": job.config.version,
        "target": job.params.target,
        "target_bytes": planned.total_bytes,
        "target_bytes_by_dtype": bytes_by_dtype(planned),
        "target_bytes_by_category": bytes_by_category(planned),
        "target_floor_ms": floor.ms,
        "target_unfused_ms": floor.unfused_ms,
        "policies": list(policies),
        "breakdown": profiles.stored(view),
    }
    for gbs in REFERENCE_GBS:
        result[f"floor_ms_{gbs}"] = planned.total_bytes / gbs / 1e6
    if found:
        result |= found.summary()
    if sample_check is not None:
        result |= {"reference_max_abs": sample_check.max_abs, "reference_matches": sample_check.passed}
    return result


def _plan(job: Job, planned: Work) -> str:
    floor = planned.floor(job.target.ceilings())
    return f"streams {wording.size(planned.total_bytes)}, for a predicted {floor.binds} floor of {wording.ms(floor.ms)}"


def _search(job: Job, found: PrecisionSearch | None) -> str:
    return dataclasses.replace(found, synthetic=job.params.checkpoint is None).sentence() if found else ""


def plan_finding(job: Job, planned: Work, found: PrecisionSearch | None = None) -> str:
    subject = f"{job.config.steps}-step denoise of {job.title} ({job.params.port or 'built-in implementation'})"
    text = (
        f"Dry run, nothing measured: on {job.target.name} under {job.policy.name}, the {subject} {_plan(job, planned)}."
    )
    return f"{_search(job, found)} {text}".strip()


def run_finding(
    record: Record, job: Job, planned: Work, sample_check: Check | None = None, found: PrecisionSearch | None = None
) -> str:
    row = main_row(record["rows"])
    what = "context and denoise" if job.timed_stage == "single" else "denoise"
    who = wording.who(record)
    if job.params.kernels != "plain":
        who += f", {job.params.kernels} kernels"
    subject = f"{job.config.steps}-step {what} of {job.title} ({who})"
    where = wording.where(record)

    if row["status"] == "wrong":
        parts = [f"On {where}, the {subject} is wrong, and so has no time: {row['reason']}."]
    elif row["median_ms"] is None:
        parts = [f"The {subject} builds and runs on {where}, which gives no times."]
    else:
        against = f", {wording.against_floor(row)}" if row["x_floor"] else ""
        parts = [f"On {where}, the {subject} takes {wording.timed(row)} in {row['dtype']}{against}."]
    if sample_check is not None and not sample_check.passed:
        parts.append(f"But the float32 model itself misses the sample's expected actions: {sample_check.reason}.")
    planned_text = f"Under {job.policy.name} on {job.target.name} it {_plan(job, planned)}."
    parts += [rungs.sentence(record["rows"]), _search(job, found), _accuracy(record), planned_text]
    return wording.finding(parts)


def _accuracy(record: Record) -> str:
    """Of the policy that was asked for: on the device, or else emulated."""
    row = [row for row in record["rows"] if not row.get("rung")][-1]
    if row.get("rel_l2") is None:
        return "" if row["status"] == "wrong" else "Its actions were not compared with the reference."
    how = f"{row['policy']} emulated" if row["numerics"] == "emulated" else f"in {row['dtype']} on the device"
    return f"The actions' error against float32 is {row['rel_l2']:.2%} ({how}, {wording.weights(record)})."


def conclude(
    run: Run[Params],
    job: Job,
    planned: Work,
    found: PrecisionSearch | None,
    view: object,
    stages: Sequence[str] = (),
    policies: Sequence[Row] = (),
    sample_check: Check | None = None,
) -> str:
    """Return the finding. Complete the run's summary, and write its gr00t-tt-perf/1 file."""
    port = steps.load_port(job)
    if job.params.dry_run:
        run.use_device(job.target.device())
        run.add_measurement(work=planned, ceilings=job.target.ceilings(), policy=job.policy.name)
    legacy.write(run, job, planned, steps.config_tables(port, job, strict=False), list(stages))
    run.summary |= summary(job, planned, main_row(run.rows), policies, view, sample_check, found)
    if job.params.dry_run:
        run.summary["headline"] = run.rows[0]  # the searched policy if there is one, as the finding leads with
        return plan_finding(job, planned, found)
    return run_finding(run.record, job, planned, sample_check, found)
