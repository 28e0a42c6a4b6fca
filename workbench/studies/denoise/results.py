"""What a run stores of its plan: the summary, and a gr00t-tt-perf/1 file for the original benchmark's scripts."""

import collections
import datetime
import importlib.util
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from workbench.core import record
from workbench.core.host import files
from workbench.core.record import Row
from workbench.core.timing import Timing
from workbench.core.work import Work
from workbench.runner import terminal
from workbench.runner.run import Run
from workbench.studies.denoise.job import Job
from workbench.studies.denoise.params import Params
from workbench.studies.denoise.planning import Planned
from workbench.studies.denoise.port import STEP
from workbench.studies.denoise.tables import Resolved

MIB = 1 << 20
REFERENCE_GBS = (512, 400)  # a p150's data sheet, and what a matmul reaches on it


def write_results(run: Run[Params], planned: Planned, stages: Iterable[str] = ()) -> None:
    """Write into the run's folder, and into an explicit `out` too. A headless run prints its bytes and shapes."""
    run.require_open()
    job = planned.job
    run.summary |= _on_target(job, planned.work)
    result = payload(run, job, planned.work, planned.tables(strict=False), list(stages))
    terminal.show(*lines(result["meta"]))
    text = json.dumps(record.plain(result), indent=1, allow_nan=False)
    folders = [run.folder, *filter(None, [run.params.out])]
    now = datetime.datetime.now()
    while (folders[-1] / (name := f"bench_denoise_{job.config.version}_{now:%Y%m%d-%H%M%S}.json")).exists():
        now += datetime.timedelta(seconds=1)  # never over an earlier run's
    for folder in folders:
        files.write_atomic(folder / name, text + "\n")


def _on_target(job: Job, work: Work) -> Row:
    floor = work.floor(job.target.ceilings())
    return {
        "version": job.config.version,
        "target": job.params.target,
        "target_bytes": work.total_bytes,
        "target_bytes_by_dtype": work.bytes_by(lambda _, name: work.plan[name].dtype),
        "target_bytes_by_category": work.bytes_by(lambda _, name: work.plan[name].category),
        "target_floor_ms": floor.ms,
        "target_unfused_ms": floor.unfused_ms,
    } | {f"floor_ms_{gbs}": work.total_bytes / gbs / 1e6 for gbs in REFERENCE_GBS}


def lines(meta: dict[str, Any]) -> list[str]:
    nbytes = meta["bytes"]
    by_dtype = ", ".join(f"{dtype} {mib:,.1f}" for dtype, mib in nbytes["by_dtype_mib"].items())
    floors = ", ".join(f"{nbytes[f'floor_ms_{gbs}']:.2f} ms at {gbs} GB/s" for gbs in REFERENCE_GBS)
    shown = [
        f"weights streamed: {nbytes['total_mib']:,.1f} MiB, in {nbytes['n_steps']} steps over {nbytes['n_tensors']} "
        f"tensors; {nbytes['shared_per_step_mib']:,.1f} MiB are read on every step",
        f"MiB by dtype, each tensor once: {by_dtype}",
        f"predicted time to read them: {floors}",
    ]
    if estimate := meta["estimate"]:
        shown.append(
            f"config tables: {estimate['n_matmuls']} matmuls a step, of which {estimate['n_probes']} are not yet "
            f"timed; the others take {estimate['matmul_table_us_per_step']} µs"
        )
    for row in meta["sdpa"]:
        q_chunk, k_chunk = row["chunks"]
        shown.append(f"attention {row['cls']}: {row['sq']} x {row['sk']} x {row['d']}, chunks {q_chunk} x {k_chunk}")
    return shown


def _original_port_is_importable() -> bool:
    """Only looked for: importing a package named models would run whatever the user keeps under that name."""
    spec = importlib.util.find_spec("models")
    folders = (spec and spec.submodule_search_locations) or []
    return any(Path(folder, "experimental/gr00t/tt").is_dir() for folder in folders)


def payload(run: Run[Params], job: Job, planned: Work, resolved: Resolved | None, stages: list[str]) -> dict[str, Any]:
    version, nbytes = job.config.version, byte_model(planned, job.config.steps)
    stage: dict[str, Any] = {"metric": "ms", "value": None, "total_mib": round(nbytes["total_mib"], 2)}
    stage |= {f"floor_ms_{gbs}": round(nbytes[f"floor_ms_{gbs}"], 3) for gbs in REFERENCE_GBS}
    meta = {name: run.record[name] for name in ("implementation", "weights")} | {
        "run": run.folder.name,
        "version": version,
        "policy": job.policy.name,
        "trace_layout": run.params.trace_layout,
        "layout": run.record["params"]["layout"],
        "embodiment": run.record["params"]["embodiment"],
        "embodiment_id": job.weights.slot,
        "bytes": nbytes,
        "n_steps": job.config.steps,
        "trace_b_categories": sorted({spec.category for spec in planned.plan.values()}),
        "sdpa": [row.model_dump() | {"mask": f"{which} keys"} for which, row in resolved.sdpa.items()]
        if resolved
        else [],
        "estimate": resolved.estimate(version) if resolved else None,
    }
    if run.params.dry_run:
        meta["gr00t_tt_importable"] = _original_port_is_importable()
    if stages:
        meta |= {
            "denoise_stage": "denoise" if "denoise" in stages else stages[-1],
            "stage_names": stages,
            "shape_key": f"{version}:{job.config.rows}x{len(job.sample.features)}",
            "samples_ms": [],
        }
    rows = [row for row in run.rows if not row.get("rung")]
    if row := next((row for row in rows if row.get("median_ms") and row["status"] == "ok"), None):
        p90 = Timing(row["samples_ms"]).p90_ms  # a number here, however few the samples
        stage |= {"value": row["median_ms"], "p90": p90, "min": row["min_ms"], "dtype": row["dtype"]}
        stage["effective_gbs"] = round(row["effective_gbs"], 1)
        # These floors are a p150's: no other device's time is divided by them.
        on_target = "p150" in run.record["device"]["name"] and row["total_bytes"] == planned.total_bytes
        for gbs in REFERENCE_GBS:
            stage[f"x_floor_{gbs}"] = round(row["median_ms"] / nbytes[f"floor_ms_{gbs}"], 3) if on_target else None
        meta["samples_ms"] = row["samples_ms"]
    return {
        "schema": "gr00t-tt-perf/1",
        "bench": "bench_denoise",
        "version": version,
        "implementation": run.record["implementation"],
        "dry_run": run.params.dry_run,
        "args": run.record["params"],
        "method": {
            "denoise": "Host clock around one replay and its wait, after warm-up passes over every stage.",
            "bytes": f"Weights that the denoise streams on {job.target.name}, with tile padding.",
            "floors": "Predicted: those bytes at 512 and at 400 GB/s.",
        },
        "device": None if run.params.dry_run else run.record["device"],
        "stages": {"denoise": stage},
        "rows": _matmuls(resolved) if resolved else [],
        "meta": meta,
    }


def byte_model(planned: Work, steps: int) -> dict[str, Any]:
    """As in the original, the two `by_` maps count each tensor once, so they do not add up to the total."""
    per_step, by_dtype, by_category = (
        dict.fromkeys(range(steps), 0),
        collections.Counter[str](),
        collections.Counter[str](),
    )
    for name, spec in planned.plan.items():
        by_dtype[spec.dtype] += spec.nbytes
        by_category[spec.category] += spec.nbytes
        if step := STEP.search(name):
            per_step[int(step[1])] += spec.nbytes
    shared, total = by_dtype.total() - sum(per_step.values()), planned.total_bytes
    return {
        "n_tensors": len(planned.plan),
        "n_steps": steps,
        "shared_per_step_bytes": shared,
        "shared_per_step_mib": shared / MIB,
        "step_tables_bytes": per_step,
        "total_bytes": total,
        "total_mib": total / MIB,
        "by_dtype_mib": {name: n / MIB for name, n in sorted(by_dtype.items())},
        "by_category_mib": {name: n / MIB for name, n in sorted(by_category.items())},
    } | {f"floor_ms_{gbs}": total / gbs / 1e6 for gbs in REFERENCE_GBS}


def _matmuls(resolved: Resolved) -> list[dict[str, Any]]:
    def where(name: str) -> str:
        block = name.removeprefix("dit.block.").partition(".")[0]
        return ("cross", "self")[int(block) % 2] if block.isdecimal() else "head/encoders"

    return [
        {
            "where": where(name),
            "name": name,
            "K": cost.dims[1],
            "N": cost.dims[2],
            "dtype": cost.dtype,
            "act": cost.act,
            "kind": "mcast_1d",
            "cores": row.cores,
            "config": row.config,
            "table_us": row.us,
            "probe": row.us is None,
            "bytes": cost.weights[name],
        }
        for name, (cost, row) in resolved.matmuls.items()
    ]
