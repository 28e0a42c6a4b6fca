"""A port before any device is opened: its work, and its config tables."""

import dataclasses
import functools
import math
import re

from workbench.core import formats
from workbench.core.errors import WorkbenchError
from workbench.core.ops import Plan
from workbench.core.work import OpCost, Work
from workbench.runner import ports
from workbench.studies.denoise import tables
from workbench.studies.denoise.builtin import BuiltinPort
from workbench.studies.denoise.job import Job
from workbench.studies.denoise.port import STEP, Port

# An op's class, by the name of its matrix.
CLASSES = {r"\.Wq": "q, qkv", r"\.Wo": "attention out", r"\.ff1\.": "ff1", r"\.ff2\.": "ff2", r"\.Wkv": "hoisted kv"}


class Planned:
    """The job's port, which is the user's or else the built-in one."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.port: Port = (ports.load(job.params.port) if job.params.port else BuiltinPort)(job)
        ports.require_members(self.port, ("upload_plan", "stages"), job.params.port)

    @functools.cached_property
    def work(self) -> Work:
        """The work of the denoise alone."""
        return self._count("denoise")

    @functools.cached_property
    def timed_work(self) -> Work:
        """With `trace_layout=single`, the context's work too."""
        return self._count("single") if self.job.params.trace_layout == "single" else self.work

    def tables(self, strict: bool = True) -> tables.Resolved | None:
        """Return each op's row of Tenstorrent's config tables, if they apply. Only `strict` refuses a missing one."""
        return tables.resolve(self.port, self.job, self.work.costs, strict)

    def _count(self, stage: str) -> Work:
        """Count a stage as the port itself does if it can, or else from its upload plan."""
        port = self.port
        plan = {
            name: dataclasses.replace(x, dtype=formats.canonical(x.dtype)) for name, x in port.upload_plan().items()
        }
        if not plan:
            raise WorkbenchError("the port's upload plan is empty")
        if hasattr(port, "stage_work"):
            work = port.stage_work(stage)
        else:
            chunk_bytes = formats.nbytes(self.job.sample.noise.shape, "bf16")  # the noise in, and the actions out
            costs = port.costs(stage) if hasattr(port, "costs") else _costs_of_plan(plan, self.job)
            work = Work(costs, input_bytes=chunk_bytes, output_bytes=chunk_bytes)
        costs = [dataclasses.replace(cost, op_class=_op_class(cost)) for cost in work.costs]
        return dataclasses.replace(work, costs=costs, plan=plan)


def _op_class(cost: OpCost) -> str:
    if cost.op != "linear":
        return cost.op
    return next((label for pattern, label in CLASSES.items() if re.search(pattern, cost.name)), "other matrices")


def _costs_of_plan(plan: Plan, job: Job) -> list[OpCost]:
    """Each matrix is taken to multiply the denoise's rows."""
    rows = formats.round_up(job.config.rows) if job.tiled else job.config.rows
    costs = []
    for name, spec in plan.items():
        step = STEP.search(name)
        if step and int(step[1]) >= job.config.steps:
            raise WorkbenchError(f"the port's {name} is for step {step[1]}, but there are only {job.config.steps}")
        cost = OpCost("elementwise", spec.dtype, weights={name: spec.nbytes})
        if len(spec.shape) == 2 and spec.shape[0] > 1:
            dims = (rows, *spec.shape)
            traffic = formats.nbytes((rows, sum(spec.shape)), "bf16")
            cost = OpCost("linear", spec.dtype, 2 * math.prod(dims), cost.weights, traffic, dims, name)
        costs += [cost] * (1 if step else job.config.steps)
    return costs
