"""The result in words, and the record's summary."""

from typing import Any

from workbench.hardware import Device
from workbench.record import Row
from workbench.run import Run
from workbench.studies.denoise import ladder
from workbench.studies.denoise.job import Job
from workbench.studies.denoise.params import Params
from workbench.studies.denoise.streams import REFERENCE_GBS, Streams

HEADLINE = "policy dtype numerics median_ms p90_ms min_ms total_bytes floor_ms binds x_floor effective_gbs".split()


def planned_device(job: Job) -> Device:
    return Device(job.target.kind, job.target.name, "none")


def planned_row(job: Job, planned: Streams) -> Row:
    """A dry run's only row."""
    floor = planned.floor(job.target.ceilings())
    known = {
        "policy": job.policy.name,
        "dtype": planned.dtype,
        "numerics": "native",
        "total_bytes": planned.total_bytes,
    }
    return dict.fromkeys(HEADLINE) | known | {"floor_ms": floor.ms, "binds": floor.binds}


def main_row(run: Run[Params]) -> Row:
    return next(row for row in run.rows if row["numerics"] == "native" and not row.get("rung"))


def summary(run: Run[Params], job: Job, planned: Streams, policies: list[Row]) -> dict[str, Any]:
    return (
        {name: main_row(run).get(name) for name in HEADLINE}
        | {
            "version": job.config.version,
            "target": run.params.target,
            "target_bytes": planned.total_bytes,
            "target_bytes_by_dtype": planned.by_dtype(),
            "target_bytes_by_category": planned.by_category(),
            "target_floor_ms": planned.floor(job.target.ceilings()).ms,
            "policies": policies,
        }
        | {f"floor_ms_{gbs}": planned.total_bytes / gbs / 1e6 for gbs in REFERENCE_GBS}
    )


def sentence(run: Run[Params], job: Job, planned: Streams) -> str:
    row, device, weights = main_row(run), run.record["device"], run.record["weights"].split()[0]
    what = "context and denoise" if run.params.trace_layout == "single" and not run.params.dry_run else "denoise"
    kernels = "" if run.params.kernels == "plain" or run.params.dry_run else f", {run.params.kernels} kernels"
    subject = f"{job.config.steps}-step {what} of {job.title} ({run.record['implementation']} implementation{kernels})"
    floor = planned.floor(job.target.ceilings())
    plan = f"streams {_size(planned.total_bytes)}, for a predicted floor of {_ms(floor.ms)} ({floor.binds} binds)"
    if device["mode"] == "none":
        return f"Dry run, nothing measured: on {job.target.name} under {job.policy.name}, the {subject} {plan}."
    if row["median_ms"] is None:
        parts = [f"The {subject} builds and runs on {device['name']}, which gives no times."]
    else:
        parts = [
            f"On {device['name']}, the {subject} takes {_ms(row['median_ms'])} in {row['dtype']}. It streams "
            f"{_size(row['total_bytes'])}, and is at {row['x_floor']:.2f} times its predicted floor of "
            f"{_ms(row['floor_ms'])}, where {row['binds']} binds."
        ]
    if run.summary.get("reference_matches") is False:
        miss = run.summary["reference_max_abs"]
        parts.append(f"But the float32 model itself misses the sample's expected actions, by up to {miss:.3g}.")
    if row["status"] == "wrong":
        parts.append(f"Its result is wrong: {row['reason']}.")
    parts += filter(None, [ladder.sentence(run.rows)])
    parts.append(f"Under {job.policy.name} on {job.target.name} it {plan}.")
    if (last := [row for row in run.rows if not row.get("rung")][-1]).get("rel_l2") is not None:
        how = f"{last['policy']} emulated" if last["numerics"] == "emulated" else f"in {last['dtype']} on the device"
        parts.append(f"The actions' error against float32 is {last['rel_l2']:.2%} ({how}, {weights} weights).")
    return " ".join(parts)


def _ms(ms: float) -> str:
    return f"{ms:,.0f} ms" if ms >= 100 else f"{ms:.3g} ms"


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e8 else f"{nbytes / 1e6:.3g} MB"
