"""A port on a device, and the built-in model under an emulated policy."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from workbench.core import arrays
from workbench.core.errors import Skipped, WorkbenchError, require
from workbench.core.policy import Policy
from workbench.core.record import Row
from workbench.core.session import Session
from workbench.core.trace import Trace
from workbench.runner.run import Run
from workbench.studies import upload_check
from workbench.studies.denoise.builtin import BuiltinPort
from workbench.studies.denoise.job import Job
from workbench.studies.denoise.params import Params
from workbench.studies.denoise.planning import Planned

if TYPE_CHECKING:
    from workbench.studies.denoise.tenstorrent import Tuner

SLOW_MS = 400  # of a first call
KERNELS = {"eager": "plain", "graph": "plain", "compiled": "compiled"}  # by rung


class Bench(Planned):
    """The job's port, uploaded and captured. Leaving it as a context releases its traces, and so its weights."""

    def __init__(self, job: Job, session: Session) -> None:
        super().__init__(job)
        self.session = session
        session.ceilings_for(self.timed_work)  # while the device's memory is still free
        self.stages: Mapping[str, Trace] = self.port.stages(session)
        traces = list(self.stages.values())
        if not traces or not all(isinstance(trace, Trace) for trace in traces):
            raise WorkbenchError("a port's stages must map names to traces from session.capture")
        self.trace = self.stages.get("denoise", traces[-1])

    @classmethod
    def open(cls, run: Run[Params], planned: Planned) -> Self:
        """Open the run's device, in the port's own way if it has one, and capture the port on it."""
        session = _open_session(run, planned)
        bench = cls(planned.job.on(session), session)
        if run.params.port and (caveat := upload_check.against_plan(bench.trace, bench.timed_work)):
            run.warn(caveat)
        return bench

    def rung(self, name: str) -> "Bench":
        """Capture the built-in model again: eager, as a graph, or compiled."""
        from workbench.backends.torch.session import TorchTrace

        if name == "graph" and self.session.device.kind != "cuda":
            raise Skipped("needs CUDA")
        params = self.job.params.model_copy(update={"kernels": KERNELS[name]})
        usual = self.session.trace_class
        try:
            self.session.trace_class = TorchTrace if name == "eager" else usual
            return Bench(dataclasses.replace(self.job, params=params), self.session)
        finally:
            self.session.trace_class = usual

    @functools.cached_property
    def actions(self) -> np.ndarray | None:
        """x after each step, [steps or 1, horizon, action_dim]. The mock gives None, as does a port without them."""
        if self.session.device.mode == "mock" or not hasattr(self.port, "actions"):
            return None
        path = arrays.to_numpy(self.port.actions())
        return path[None] if path.ndim == 2 else path

    @property
    def replays(self) -> dict[str, Any]:
        """The options of `wb.measure`. By default, work that is slow on this device gets fewer replays."""
        p = self.job.params
        warmup, reps = (1, 10) if (self.trace.first_call_ms or 0) > SLOW_MS else (10, 50)
        if p.warmup is not None:
            warmup = max(p.warmup, 1)
        return {"warmup": warmup, "reps": p.reps or reps, "budget_s": p.budget_s, "warm_with": [*self.stages.values()]}

    @property
    def columns(self) -> Row:
        """The fields that say what its row is of."""
        p = self.job.params
        return {
            "policy": self.job.policy.name,
            "kernels": None if p.port else p.kernels,
            **getattr(self.port, "facts", {}),
        }

    def tuner(self) -> "Tuner":
        """Release every trace, which each candidate would capture again, and list the config tables' candidates."""
        from workbench.studies.denoise import tenstorrent

        resolved = self.tables()
        if resolved is None:
            raise WorkbenchError("tune=true needs a port with config tables")
        for trace in list(self.session.traces):
            trace.release()
        assert isinstance(self.session, tenstorrent.TtnnSession)
        return tenstorrent.Tuner(self.session, resolved, self.job.config.heads)

    def release(self) -> None:
        for trace in self.stages.values():
            trace.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def _open_session(run: Run[Params], planned: Planned) -> Session:
    p = run.params
    device = run.claim()
    on_tenstorrent = device.kind == "tt"
    if p.tune and not on_tenstorrent:
        raise WorkbenchError(f"tune=true needs a Tenstorrent device, and this is {device.spec}")
    if (p.ladder or p.kernels != "plain") and on_tenstorrent:
        raise WorkbenchError(f"ladder and kernels choose among torch's kernels, and {device.spec} runs ttnn's")
    if on_tenstorrent and planned.job.target.kind != "tt":
        raise WorkbenchError(
            f"target={p.target} is not a Tenstorrent card, so it has no config tables for {device.spec}"
        )
    if on_tenstorrent:
        planned.tables()  # a missing row stops the run before any weight is uploaded
    if hasattr(planned.port, "open_session"):
        return run.adopt(planned.port.open_session())
    if on_tenstorrent:
        return run.open_session(target=p.target, trace_region_mb=p.trace_region_mb)
    return run.open_session()


def emulate(job: Job, policy: Policy | None, session: Session | None = None, steps: int | None = None) -> np.ndarray:
    """Return the built-in model's x after each step, under a policy or else in float32, on the session's GPU if any."""
    torch_ops = require("workbench.backends.torch.ops", "torch")
    from workbench.backends.torch import cpu_matmuls, cpu_ops
    from workbench.backends.torch.session import float32_precision

    job.weights.load()
    port = BuiltinPort(dataclasses.replace(job, policy=policy or job.policy.all_in("float32"), tiled=False))
    device = getattr(session, "torch_device", "cpu")
    tuned = str(device) == "cpu" and cpu_matmuls.has_bf16_instructions()
    emulating = cpu_ops.CpuEmulatingOps if tuned else torch_ops.EmulatingOps
    with float32_precision("float32"):  # NVIDIA's containers turn TF32 on
        return port.run_eagerly(emulating(job.weights, port.plan, port.activations, device), steps)
