"""The port on the device in hand: which format it runs in, its floors, its time and its row."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench import roofline, timing
from workbench.errors import WorkbenchError
from workbench.record import Row
from workbench.run import Run
from workbench.studies import breakdown
from workbench.studies.denoise import streams, tables
from workbench.studies.denoise.builtin import BuiltinPort
from workbench.studies.denoise.job import Job, Port, load_port
from workbench.studies.denoise.params import Params
from workbench.trace import Trace


@dataclasses.dataclass
class Bench:
    session: Any
    job: Job  # in the formats that this device has
    port: Port
    stand_in: bool  # the device lacks a format of the policy that was asked for
    streamed: streams.Streams
    roofs: list[roofline.Ceilings]  # measured first, then the data sheet's if there is one

    @property
    def floor(self) -> roofline.Floor | None:
        return self.streamed.floor(self.roofs[0]) if self.roofs else None

    def time(self, stages: Mapping[str, Trace]) -> timing.Timing:
        """Warm up with whole passes, then time the denoise alone."""
        p, traces = self.job.params, list(stages.values())
        return timing.time_replays(
            timed_stage(stages),
            max(p.warmup, 1),
            p.reps,
            budget_s=p.budget_s,
            warm_with=traces,
            percentile=90,
            floor_ms=self.floor.ms if self.floor else None,
            working_set_bytes=sum(spec.nbytes for spec in self.streamed.plan.values()),
        )

    def tune(self, path: Path) -> list[Row]:
        from workbench.studies.denoise import tenstorrent

        resolved = tables.resolve(self.port, self.job, streams.count(self.port, self.job).costs, strict=True)
        if resolved is None:
            raise WorkbenchError("tune=true needs a port with config tables")
        for trace in list(self.session.traces):  # or each trial would capture them again
            trace.release()
        return tenstorrent.tune(self.session, resolved, self.job.config.heads, path)

    def row(self, times: timing.Timing) -> Row:
        total, floor, ms = self.streamed.total_bytes, self.floor, times.median_ms
        return {
            "policy": self.job.policy.name,
            "dtype": self.streamed.dtype,
            "numerics": "native",
            "kernels": None if self.job.params.port else self.job.params.kernels,
            **times.row(),
            "total_bytes": total,
            "flops": sum(self.streamed.flops.values()),
            "floor_ms": floor and floor.ms,
            "binds": floor and floor.binds,
            "datasheet_floor_ms": self.streamed.floor(self.roofs[1]).ms if self.roofs[1:] else None,
            "x_floor": ms and floor and ms / floor.ms,
            "effective_gbs": ms and total / ms / 1e6,
            **(self.port.facts if isinstance(self.port, BuiltinPort) else {}),
        }


def timed_stage(stages: Mapping[str, Trace]) -> Trace:
    traces = list(stages.values())
    if not traces or not all(isinstance(trace, Trace) for trace in traces):
        raise WorkbenchError("a port's stages must map names to traces from session.capture")
    return stages.get("denoise", traces[-1])


def where_time_goes(
    run: Run[Params], job: Job, planned: Port, bench: Bench | None, stages: Mapping[str, Trace]
) -> breakdown.Breakdown | str:
    """From the ops CSV if there is one, or else from a profiled replay. Gives the reason where there is neither."""
    p = run.params
    stage, subject = ("single", "the whole head") if p.trace_layout == "single" else ("denoise", "the denoise")
    view: breakdown.Breakdown | str
    if p.ops_csv:
        costs = streams.count(planned, job, stage).costs
        view = breakdown.of_ops_csv(p.ops_csv, subject, costs, streams.op_class, job.target)
    elif bench is None or bench.session.device.kind == "tt":
        view = "for a Tenstorrent card, give ops_csv, the file that its profiler writes"
    elif not p.profile:
        view = "profile=true takes one"
    else:
        view = breakdown.of_trace(timed_stage(stages), subject, bench.streamed.costs, streams.op_class, bench.roofs[0])
    run.summary["breakdown"] = None if isinstance(view, str) else view
    run.save()
    return view


def open_bench(run: Run[Params], job: Job, planned: Port) -> Bench:
    p, device = run.params, run.claim()
    if p.tune and device.kind != "tt":
        raise WorkbenchError(f"tune=true needs a Tenstorrent device, and this is {device.spec}")
    if (p.ladder or p.kernels != "plain") and device.kind == "tt":
        raise WorkbenchError(f"ladder and kernels choose among torch's kernels, and {device.spec} runs ttnn's")
    if p.kernels == "fused" and device.kind != "cuda":
        raise WorkbenchError(f"kernels=fused needs an NVIDIA GPU, and this is {device.spec}")
    if hasattr(planned, "open_session"):
        session = run.adopt(planned.open_session())
    else:
        options = {"target": p.target, "trace_region_mb": p.trace_region_mb} if device.kind == "tt" else {}
        session = run.open_session(None, **options)
    if device.kind == "tt" and job.target.kind != "tt":
        raise WorkbenchError(
            f"target={p.target} is not a Tenstorrent card, so it has no config tables for {device.spec}"
        )

    available = _formats(session)
    stand_in = not job.policy.dtypes <= set(available)
    policy = job.policy.all_in(available[0]) if stand_in else job.policy
    job = dataclasses.replace(job, policy=policy, tiled=session.device.kind == "tt")
    port = load_port(job)
    streamed = streams.count(port, job, "single" if p.trace_layout == "single" else "denoise")
    tables.resolve(port, job, streams.count(port, job).costs, strict=True)
    measured, card = session.ceilings(list(streamed.flops)), roofline.card_of(session.device.name)
    roofs = [measured, *([card.ceilings()] if card else [])] if measured else []
    return Bench(session, job, port, stand_in, streamed, roofs)


def _formats(session: Any) -> list[str]:
    """What the device multiplies in, the best general format first."""
    if session.device.kind == "tt":
        return ["bf16", "bfp8_b", "bfp4_b", "float32"]
    if session.device.kind == "cuda":
        native = session.native_dtypes() if hasattr(session, "native_dtypes") else ("bf16", "float32")
        return [dtype for dtype in ("bf16", "fp8_e4m3", "float32") if dtype in native]
    # Without bf16 instructions a CPU only imitates the format, slowly.
    rates = session.ceilings(("float32", "bf16")).tflops
    return ["bf16", "float32"] if rates["bf16"] > 1.2 * rates["float32"] else ["float32"]
