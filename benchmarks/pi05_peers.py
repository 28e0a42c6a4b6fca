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
from workbench.studies.pi05_views import baselines, findings, steps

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
    baseline = baselines.compute(job)

    def cell_row(cell: dict[str, Any]) -> dict[str, Any]:
        own = dataclasses.replace(job, params=job.params.model_copy(update={"kernels": cell["kernels"]}))
        request = own.request(cell["frontend"], cell["num_views"])
        cases = baseline.cases[request.num_views]
        port = steps.load_port(own, request)
        steps.calibrate(own, port, request)
        answers = steps.infer(own, port, cases)
        check = steps.check(own, port, answers, cases)
        whole = steps.timed_traces(own, port, cases[0], check).get("whole")
        timing = whole and wb.time_replays(whole, own.params.warmup, own.params.reps, budget_s=30)
        fields = {"p50_ms": timing and timing.median_ms, "worst_cos": steps.accuracy(answers.paths, cases)["worst_cos"]}
        ceilings = steps.ceilings(own, baseline, request, port)
        work = steps.count(own, request) if ceilings else None
        return wb.make_row(timing, work, check, ceilings=ceilings, numerics=steps.numerics(port), **fields)

    ways = ON_CUDA + ANYWHERE if job.device.kind == "cuda" else ANYWHERE
    cells = [{"frontend": name, "kernels": kernels, "num_views": values["views"]} for name, kernels in ways]
    rows = wb.run_sweep(run, cells, lambda: cell_row, timeout_s=job.timeout_s, fresh=True, label="cells")
    print(run.table("frontend", "kernels", "p50_ms", "x_floor", "worst_cos", "status", "reason").to_string(index=False))
    said, found = ratios(rows)
    opening = f"The built-in model ran on {job.device.name} as {findings.model_name(job)}; views={values['views']}."
    print(run.finish(" ".join([opening, *said]), **found))


if __name__ == "__main__":
    try:
        main()
    except wb.WorkbenchError as error:
        sys.exit(f"error: {error}")
