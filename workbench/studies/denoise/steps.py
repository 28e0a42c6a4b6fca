"""The notebook's steps: count a port's work, put it on a device, and find what it and each policy cost in accuracy."""

import dataclasses
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from workbench.analysis.profile import Profile
from workbench.core import arrays, display, formats
from workbench.core.check import Check, check_close
from workbench.core.errors import WorkbenchError, require
from workbench.core.host import progress
from workbench.core.ops import Plan
from workbench.core.policy import Policy, policy_files, read_policy
from workbench.core.record import Row
from workbench.core.rows import make_row
from workbench.core.session import Session
from workbench.core.trace import Trace
from workbench.core.work import OpCost, Work
from workbench.runner import ports
from workbench.runner.run import Run
from workbench.studies import profiles
from workbench.studies.denoise import tables
from workbench.studies.denoise.builtin import BuiltinPort
from workbench.studies.denoise.job import Job
from workbench.studies.denoise.params import Params
from workbench.studies.denoise.port import STEP, Port

# An op's class, by the name of its matrix.
CLASSES = {r"\.Wq": "q, qkv", r"\.Wo": "attention out", r"\.ff1\.": "ff1", r"\.ff2\.": "ff2", r"\.Wkv": "hoisted kv"}
SLOW_MS = 400  # of a first call
SUBJECTS = {"denoise": "the denoise", "single": "the whole head"}


@dataclasses.dataclass(frozen=True, repr=False)
class Actions:
    """x after each step, [steps, horizon, action_dim]. The mock gives none, nor does a port with no `actions`."""

    found: np.ndarray | None = None
    expected: np.ndarray | None = None
    check: Check | None = None
    sample_check: Check | None = None  # of the float32 model itself

    @property
    def errors(self) -> Row:
        return error_by_step(self.found, self.expected)

    def _repr_html_(self) -> str:
        unchecked = display.Note("The actions were not compared: this device, or this port, gives no values.")
        return (unchecked if self.check is None else self.check)._repr_html_()


def load_port(job: Job) -> Port:
    factory = ports.load(job.params.port) if job.params.port else BuiltinPort
    port = factory(job)
    ports.require_members(port, ("upload_plan", "stages"), job.params.port)
    return port


def count(port: Port, job: Job | None = None, stage: str = "denoise") -> Work:
    """Count a stage: as the port itself does if it can, or else from its upload plan. `job` defaults to `port.job`."""
    job = job or port.job  # type: ignore[attr-defined]
    plan = {name: dataclasses.replace(s, dtype=formats.canonical(s.dtype)) for name, s in port.upload_plan().items()}
    if not plan:
        raise WorkbenchError("the port's upload plan is empty")
    if hasattr(port, "stage_work"):
        work = port.stage_work(stage)
    else:
        chunk_bytes = formats.nbytes(job.sample.noise.shape, "bf16")  # any port reads the noise, and writes the actions
        costs = port.costs(stage) if hasattr(port, "costs") else _costs_of_plan(plan, job)
        work = Work(costs, input_bytes=chunk_bytes, output_bytes=chunk_bytes)
    costs = [dataclasses.replace(cost, op_class=op_class(cost)) for cost in work.costs]
    return dataclasses.replace(work, costs=costs, plan=plan)


def op_class(cost: OpCost) -> str:
    if cost.op != "linear":
        return cost.op
    for pattern, label in CLASSES.items():
        if re.search(pattern, cost.name):
            return label
    return "other matrices"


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


def config_tables(port: Port, job: Job, strict: bool = True) -> tables.Resolved | None:
    """The table row of each op, where Tenstorrent's config tables apply. Without `strict`, a missing one is derived."""
    return tables.resolve(port, job, count(port, job).costs, strict)


def open_session(run: Run[Params], job: Job, planned_port: Port) -> Session:
    """The run's device, opened in the port's own way if it has one."""
    p = run.params
    device = run.claim()
    on_tenstorrent = device.kind == "tt"
    if p.tune and not on_tenstorrent:
        raise WorkbenchError(f"tune=true needs a Tenstorrent device, and this is {device.spec}")
    if (p.ladder or p.kernels != "plain") and on_tenstorrent:
        raise WorkbenchError(f"ladder and kernels choose among torch's kernels, and {device.spec} runs ttnn's")
    if on_tenstorrent and job.target.kind != "tt":
        raise WorkbenchError(
            f"target={p.target} is not a Tenstorrent card, so it has no config tables for {device.spec}"
        )
    if on_tenstorrent:
        config_tables(planned_port, job)  # a missing row stops the run before any weight is uploaded
    if hasattr(planned_port, "open_session"):
        return run.adopt(planned_port.open_session())
    if on_tenstorrent:
        return run.open_session(target=p.target, trace_region_mb=p.trace_region_mb)
    return run.open_session()


def timed_trace(stages: Mapping[str, Trace]) -> Trace:
    """The stage named denoise, or else the last."""
    traces = list(stages.values())
    if not traces or not all(isinstance(trace, Trace) for trace in traces):
        raise WorkbenchError("a port's stages must map names to traces from session.capture")
    return stages.get("denoise", traces[-1])


def replays(p: Params, trace: Trace) -> tuple[int, int]:
    """The warm-up passes and the timed replays. By default, work that is slow on this device gets fewer of each."""
    warmup, reps = (1, 10) if (trace.first_call_ms or 0) > SLOW_MS else (10, 50)
    if p.warmup is not None:
        warmup = max(p.warmup, 1)
    return warmup, p.reps or reps


def timing_options(job: Job, stages: Mapping[str, Trace]) -> dict[str, Any]:
    """Return how `wb.measure` is to time the denoise: alone, after whole passes over every stage."""
    warmup, reps = replays(job.params, timed_trace(stages))
    return {"warmup": warmup, "reps": reps, "budget_s": job.params.budget_s, "warm_with": list(stages.values())}


def labels(port: Port, job: Job) -> Row:
    """Return the fields that say what a row is of."""
    facts = getattr(port, "facts", {})
    return {"policy": job.policy.name, "kernels": None if job.params.port else job.params.kernels, **facts}


def device_actions(port: Port, session: Session) -> np.ndarray | None:
    """[steps or 1, horizon, action_dim]. None from the mock, which computes nothing, or a port with no `actions`."""
    if session.device.mode == "mock" or not hasattr(port, "actions"):
        return None
    path = arrays.to_numpy(port.actions())
    return path[None] if path.ndim == 2 else path


def float32_actions(job: Job, session: Session | None = None) -> np.ndarray:
    """The reference, [steps, horizon, action_dim]: x after each step. It is computed on the session's GPU, if any."""
    return emulated_actions(job, job.policy.all_in("float32"), session)


def emulated_actions(job: Job, policy: Policy, session: Session | None = None, steps: int | None = None) -> np.ndarray:
    torch_ops = require("workbench.backends.torch.ops", "torch")
    from workbench.backends.torch import cpu_ops, cpu_products
    from workbench.backends.torch.session import float32_precision

    job.weights.load()
    port = BuiltinPort(dataclasses.replace(job, policy=policy, tiled=False))
    device = getattr(session, "torch_device", "cpu")
    tuned = str(device) == "cpu" and cpu_products.has_bf16_instructions()
    emulating = cpu_ops.CpuEmulatingOps if tuned else torch_ops.EmulatingOps
    with float32_precision("float32"):  # NVIDIA's containers turn TF32 on
        return port.run_eagerly(emulating(job.weights, port.plan, port.activations, device), steps)


def sample_check(job: Job, expected: np.ndarray | None) -> Check | None:
    """The float32 model against the actions that the user's sample says it should give, if it has them."""
    if expected is None or job.sample.expected_actions is None:
        return None
    return check_close(expected[-1], job.sample.expected_actions)


def check(run: Run[Params], job: Job, port: Port, session: Session) -> Actions:
    """Compare the port's actions with the float32 model's, and that model's with the sample's own, if it has any."""
    found = device_actions(port, session)
    if found is None:
        return Actions()
    expected = float32_actions(job, session)
    of_sample = sample_check(job, expected)
    if of_sample is not None and not of_sample.passed:
        run.warn(f"the float32 model does not give the sample's expected_actions: {of_sample.reason}", "reference")
    return Actions(found, expected, check_close(found[-1], expected[-1], job.policy.tolerance), of_sample)


def error_by_step(actions: np.ndarray | None, expected: np.ndarray | None) -> Row:
    """The fields rel_l2_step<k>. A port that gives only the last step has none."""
    if actions is None or expected is None or actions.shape != expected.shape:
        return {}
    return {f"rel_l2_step{k}": check_close(actions[k], expected[k]).rel_l2 for k in range(len(expected))}


def emulate_policies(job: Job, expected: np.ndarray | None, session: Session | None = None) -> list[Row]:
    """A row for each policy, with its bytes and floor on the target. They describe the built-in model alone."""
    if expected is None or job.params.port:
        return []
    policies = {name: read_policy(name) for name in policy_files()} | {job.policy.name: job.policy}
    rows = []
    for policy in progress.track(policies.values(), "emulating policies"):
        work = count(BuiltinPort(dataclasses.replace(job, policy=policy)))
        actions = emulated_actions(job, policy, session)
        check = check_close(actions[-1], expected[-1], tolerance=math.inf)  # its error is the answer, and no fault
        fields = {"policy": policy.name, **error_by_step(actions, expected)}
        rows.append(make_row(None, work, check, ceilings=job.target.ceilings(), numerics="emulated", **fields))
    return sorted(rows, key=lambda row: -row["total_bytes"])


def profile(job: Job, trace: Trace, work: Work) -> Profile | str:
    """Find where the time goes on this device, or say why that is not known."""
    found = profiles.attempt(trace, work, SUBJECTS[job.timed_stage]) if job.params.profile else "profile=true takes one"
    return display.Note(f"No profile: {found}.") if isinstance(found, str) else found


def tune(port: Port, job: Job, session: Session, path: Path) -> list[Row]:
    """Time each config table row's candidates, and write the best to `path`. The session's traces are released."""
    from workbench.studies.denoise import tenstorrent

    resolved = config_tables(port, job)
    if resolved is None:
        raise WorkbenchError("tune=true needs a port with config tables")
    for trace in list(session.traces):  # or each trial would capture them again
        trace.release()
    assert isinstance(session, tenstorrent.TtnnSession)
    return tenstorrent.tune(session, resolved, job.config.heads, path)
