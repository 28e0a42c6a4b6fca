"""Pi0.5 against its peers on one device.

Each runs in a process of its own, and is checked against float32.
With 3 views, JAX should be within 1.5 times torch. A CPU runs the cells that it can time.
"""

import argparse
import dataclasses
import sys
from typing import Any

import workbench as wb
from workbench.studies import pi05_views

ANYWHERE = [("torch_bf16", "plain"), ("torch_bf16", "compiled"), ("jax_bf16", "plain")]
ON_CUDA = [("torch_fp8", "compiled"), ("torch_fp8", "plain"), ("jax_fp8", "plain")]


class Params(pi05_views.Params):
    row_key = ("frontend", "kernels", "num_views")


def ratios(rows: list[dict[str, Any]]) -> tuple[list[str], dict[str, float]]:
    """Of whole inferences, from host images to host actions."""
    ms = {(row["frontend"], row["kernels"]): row["p50_ms"] for row in rows if row.get("p50_ms")}
    said, found = [f"{name} {kernels} takes {time:.4g} ms." for (name, kernels), time in ms.items()], {}
    for precision in ("bf16", "fp8"):
        on_torch = [time for (name, _), time in ms.items() if name == f"torch_{precision}"]
        if on_torch and (jax := ms.get((f"jax_{precision}", "plain"))):
            found[f"jax_over_torch_{precision}"] = jax / min(on_torch)
            said.append(f"In {precision}, JAX takes {jax / min(on_torch):.2f} times as long as the fastest torch.")
    return said, found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    for name in ("device", "size", "checkpoint", "reps", "resume", "out"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--views", type=int, default=3)
    values = Params.defaults() | {"frontends": "torch_bf16,torch_fp8,jax_bf16,jax_fp8"} | vars(parser.parse_args())
    run = wb.start_run("pi05_peers", Params, values)
    # A worker cannot import this file's class.
    job = dataclasses.replace(pi05_views.prepare(run), params=pi05_views.Params.parse(values))
    baseline = pi05_views.float32_answers(job)

    def check_and_measure(frontend: str, kernels: str, num_views: int) -> tuple[Any, ...]:
        trial = pi05_views.Trial(job, baseline, frontend, num_views, kernels=kernels)
        checked = wb.check_port(*trial.to_compare(), dtype=trial.dtype, slack=trial.slack)
        if not (checked and trial.has_a_clock):
            return checked, trial.accuracy(), trial.columns({})
        floor = {"work": trial.work, "ceilings": trial.ceilings} if trial.ceilings else {}
        measured = wb.measure(trial.whole(), check=checked, reps=job.params.reps, budget_s=30, **floor)
        return measured, trial.accuracy(), trial.columns({"whole": measured.timing})

    ways = ON_CUDA + ANYWHERE if job.device.kind == "cuda" else ANYWHERE
    cells = [{"frontend": name, "kernels": kernels, "num_views": values["views"]} for name, kernels in ways]
    rows = wb.sweep(check_and_measure, cells, run=run, strict=True, worker="fresh", timeout_s=job.timeout_s).rows()
    print(run.table("frontend", "kernels", "p50_ms", "x_floor", "worst_cos", "status", "reason").to_string(index=False))
    said, found = ratios(rows)
    opening = f"The built-in model ran on {job.device.name} as {job.title}; views={values['views']}."
    print(run.finish(" ".join([opening, *said]), **found))


if __name__ == "__main__":
    try:
        main()
    except wb.WorkbenchError as error:
        sys.exit(f"error: {error}")
