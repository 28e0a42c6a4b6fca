"""One frontend with one number of views: built, calibrated, and run on the reference's cases."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from workbench.core import arrays, roofline, tolerances
from workbench.core.check import Check, check_close
from workbench.core.errors import Skipped, WorkbenchError
from workbench.core.record import Row
from workbench.core.session import Session, open_session
from workbench.core.timing import Timing, samples_needed
from workbench.core.trace import Trace
from workbench.models.pi05.costs import STAGES
from workbench.models.pi05.inputs import spaced
from workbench.runner import ports
from workbench.studies.pi05_views import floors
from workbench.studies.pi05_views.baselines import Baseline
from workbench.studies.pi05_views.builtin import Builtin
from workbench.studies.pi05_views.flash_rt import FlashRT
from workbench.studies.pi05_views.job import Job
from workbench.studies.pi05_views.params import DEFAULT_FRONTENDS, FLASH_RT
from workbench.studies.pi05_views.port import Port, Request

SWITCHES = ("awq", "split_gate_up", "tensor_scale")
FORMATS = {"bf16": "bf16", "fp8": "fp8_e4m3", "fp4": "nvfp4"}  # the narrowest, by precision


class Trial:
    """`changes` replace the request's own fields, such as `awq`."""

    def __init__(
        self,
        job: Job,
        baseline: Baseline,
        frontend: str,
        num_views: int,
        calibration_samples: int | None = None,
        **changes: Any,
    ) -> None:
        self.job = job
        self.request = dataclasses.replace(job.request(frontend, num_views), **changes)
        self.dtype = FORMATS[self.request.precision]
        self.cases = baseline.cases[num_views]
        self.work = job.work(self.request.precision, num_views)
        self.port = _load_port(job, self.request)
        self.calibration = self._calibrate(calibration_samples or job.params.calibration_samples)

        first, *others = self.cases
        start = time.perf_counter()
        self.paths = [self._infer(first.images, first.noise)]  # for each case, [steps or 1, horizon, action_dim]
        self.first_call_ms = (time.perf_counter() - start) * 1e3
        self.paths += [self._infer(case.images, case.noise) for case in others]
        self.numerics = getattr(self.port, "numerics", "native")
        self.has_a_clock = job.mode == "real" and self.numerics == "native"
        self.ceilings = self._ceilings(baseline) if self.has_a_clock else None

    def _calibrate(self, count: int) -> Row:
        if self.request.precision == "bf16":
            return {"calibration_samples": 0, "calibrate_ms": 0.0}
        chosen = spaced(list(self.job.observations[self.request.num_views]), count)
        start = time.perf_counter()
        self.port.calibrate(chosen, self.job.params.percentile)
        ms = (time.perf_counter() - start) * 1e3
        return {"calibration_samples": len(chosen), "calibrate_ms": ms if self.job.mode == "real" else None}

    def _infer(self, images: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """The port gets copies, since it may integrate in place."""
        actions = np.array(arrays.to_numpy(self.port.infer(images.copy(), noise.copy())), np.float32)
        if actions.shape not in (noise.shape, (1, *noise.shape), (self.job.config.steps, *noise.shape)):
            raise WorkbenchError(f"the port's infer gave the shape {list(actions.shape)}, not {list(noise.shape)}")
        return actions.reshape(-1, *noise.shape)

    def _ceilings(self, baseline: Baseline) -> roofline.Ceilings | None:
        """No probe measures NVFP4, so that needs a data sheet. None where the device's rate for it is unknown."""
        assert self.job.device
        card = roofline.card_of(self.job.device.name, self.job.device.kind)
        known = filter(None, (baseline.ceilings, card.ceilings() if card else None))
        return next((found for found in known if self.dtype == "bf16" or self.dtype in found.tflops), None)

    def to_compare(self) -> tuple[Row, Row]:
        """Return float32's final actions for each case, and the port's."""
        names = [f"output of case {i + 1}" for i in range(len(self.cases))]
        expected = {name: case.path[-1] for name, case in zip(names, self.cases, strict=True)}
        return expected, {name: path[-1] for name, path in zip(names, self.paths, strict=True)}

    @property
    def slack(self) -> float:
        """How much more error a sampler may have than one pass, since it feeds its own result back."""
        limits = tolerances.of(self.dtype)
        return limits.sampler / limits.output

    def sees_last_camera(self) -> Check:
        changed = self.cases[0].images.copy()
        changed[-1] = 255 - changed[-1]
        if np.array_equal(self._infer(changed, self.cases[0].noise), self.paths[0]):
            return Check(False, f"the actions do not change with the image of camera {len(changed)}")
        return Check(True)

    def accuracy(self) -> Row:
        """The cosine and the largest difference are of the first case. Errors are RMS over all of them."""
        pairs = list(zip(self.paths, self.cases, strict=True))
        checks = [check_close(path[-1], case.path[-1]) for path, case in pairs]
        steps = min(len(self.paths[0]), len(self.cases[0].path))
        squares = np.square([path[-steps:] - case.path[-steps:] for path, case in pairs])
        return {
            "reference": self.cases[0].source,
            "cos_vs_fp32_ref": checks[0].cosine,
            "maxdiff_vs_ref": checks[0].max_abs,
            "worst_cos": min(check.cosine or 0.0 for check in checks),
            "cosines": [check.cosine for check in checks],
            "error_by_dim": np.sqrt(squares[:, -1].mean((0, 1))),
            "error_by_step": np.sqrt(squares.mean((0, 2, 3))) if steps > 1 else None,
        }

    def whole(self) -> Trace:
        """Return an inference from host images to host actions, as a trace."""
        assert self.job.device
        case = self.cases[0]
        return Trace(Session(self.job.device), lambda: arrays.to_numpy(self.port.infer(case.images, case.noise)), ())

    def parts(self) -> dict[str, Trace]:
        """Return the traces that the port gives: its `replay`, without the transfers, and each stage."""
        stages: Mapping[str, Trace] = getattr(self.port, "stages", dict)()
        for stage in stages.keys() - STAGES:
            raise WorkbenchError(f"the port has a stage {stage!r}: choose from {', '.join(STAGES)}")
        replay = getattr(self.port, "trace", None)
        return ({"replay": replay} if replay else {}) | dict(stages)

    def columns(self, timings: Mapping[str, Timing]) -> Row:
        """Return the fields that only this study has. `timings` are of `whole` and of the parts, if it was timed."""
        job = self.job
        row = dict(getattr(self.port, "facts", {})) | self.calibration | floors.stage_fields(self.work, self.ceilings)
        row |= {"size": job.size, "observations": str(job.params.observations or "synthetic")}
        row |= {"numerics": self.numerics, "dtype": self.work.dtype, "keep": self.paths[0][-1]}
        row |= {"total_bytes": self.work.total_bytes, "flops": self.work.flops}
        row["target_floor_ms"] = self.work.floor(job.target).ms
        if self.request.precision == "fp4":
            row |= {name: getattr(self.request, name) for name in SWITCHES}
        return row | self._times(timings)

    def _times(self, timings: Mapping[str, Timing]) -> Row:
        row: Row = dict.fromkeys(("p50_ms", "replay_p50_ms", "control_hz"))
        if whole := timings.get("whole"):
            p95_ms = _p95_ms(whole)
            slow_ms = p95_ms or max(whole.samples_ms)
            row |= {"p50_ms": whole.median_ms, "first_call_ms": self.first_call_ms}
            row |= {"control_hz": 1e3 / slow_ms, "actions_hz": self.job.config.horizon * 1e3 / slow_ms}
            row["control_at"] = "p95" if p95_ms else "the slowest sample"
        if replay := timings.get("replay"):
            row |= {"replay_p50_ms": replay.median_ms, "replay_p95_ms": _p95_ms(replay)}
            row |= {name: getattr(replay, name) for name in ("device_median_ms", "compile_ms", "capture_ms")}
            row["replay_samples_ms"] = replay.samples_ms
        for stage in STAGES:
            if alone := timings.get(stage):
                row |= {f"{stage}_ms": alone.median_ms, f"{stage}_samples_ms": alone.samples_ms}
        return row


def _p95_ms(timing: Timing) -> float | None:
    return timing.p95_ms if len(timing.samples_ms) >= samples_needed(95) else None


def _load_port(job: Job, request: Request) -> Port:
    factory: Callable[[Request], Port] = Builtin
    if job.params.port == FLASH_RT:
        if job.params.tokenizer:
            os.environ["FLASH_RT_PALIGEMMA_TOKENIZER"] = str(job.params.tokenizer)
        factory = functools.partial(FlashRT, seeds=job.seeds)
    elif job.params.port:
        factory = ports.load(job.params.port)
    elif job.params.frontends == DEFAULT_FRONTENDS:
        _skip_without_back_end(request)
    try:
        port = factory(request)
    except NotImplementedError as refusal:
        raise Skipped(str(refusal) or "the port does not cover this cell") from None
    ports.require_members(port, ["infer"] if request.precision == "bf16" else ["infer", "calibrate"], job.params.port)
    return port


def _skip_without_back_end(request: Request) -> None:
    """A cell that nobody asked for by name does not fail the run."""
    try:
        open_session(request.device, request.framework).close()
    except WorkbenchError as absent:
        raise Skipped(str(absent)) from None
