import functools

from workbench.record import Row
from workbench.rows import make_row
from workbench.run import Run
from workbench.studies.pi05_views import ablations, floors, steps
from workbench.studies.pi05_views.baselines import Baseline
from workbench.studies.pi05_views.job import Job
from workbench.studies.pi05_views.params import Params
from workbench.studies.pi05_views.steps import accuracy as accuracy
from workbench.sweep import run_sweep
from workbench.timing import time_replays


def sweep(run: Run[Params], job: Job, baseline: Baseline | None) -> list[Row]:
    if baseline is not None:
        measure = functools.partial(cell_row, job, baseline)
        return run_sweep(run, job.cells(), lambda: measure, timeout_s=job.timeout_s, fresh=True, label="cells")
    for cell in job.cells():
        work = steps.count(job, job.request(cell["frontend"], cell["num_views"]))
        run.add_measurement(work=work, ceilings=job.target, **cell, **steps.planned_fields(job, work))
    return list(run.rows)


def cell_row(job: Job, baseline: Baseline, cell: Row) -> Row:
    """As `measure_cell` in today's notebook."""
    request = job.request(cell["frontend"], cell["num_views"])
    cases = baseline.cases[request.num_views]
    work = steps.count(job, request)
    port = steps.load_port(job, request)
    fields = steps.calibrate(job, port, request)
    answers = steps.infer(job, port, cases)
    check = steps.check(job, port, answers, cases)
    traces = steps.timed_traces(job, port, cases[0], check)
    timings = {}
    for name, trace in traces.items():
        timings[name] = time_replays(trace, job.params.warmup, job.params.reps, budget_s=steps.budget_s(job, name))
    ceilings = steps.ceilings(job, baseline, request, port)
    fields |= steps.cell_fields(job, request, port, answers, cases) | floors.stage_fields(work, ceilings)
    fields |= steps.time_fields(job, answers, timings) | steps.profile_fields(job, traces.get("replay"), work, ceilings)
    counted = work if ceilings else None
    return make_row(timings.get("whole"), counted, check, ceilings=ceilings, numerics=steps.numerics(port), **fields)


def ablate(run: Run[Params], job: Job, baseline: Baseline | None) -> list[Row]:
    variants = ablations.ablate(job, baseline, run.rows, run.warn) if baseline else []
    if variants:
        run.summary["ablations"] = variants
    return variants
