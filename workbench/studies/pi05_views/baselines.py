"""The float32 answers that every cell is held to, and the device's ceilings. Both come from one worker."""

import contextlib
import dataclasses

import numpy as np

from workbench.core import arrays, roofline
from workbench.core.errors import WorkbenchError
from workbench.core.host import hardware, progress
from workbench.core.session import open_session
from workbench.models.pi05 import network
from workbench.models.pi05.quantized import Scheme
from workbench.runner.worker import Worker, WorkerFailed
from workbench.studies.pi05_views import flash_rt, floors
from workbench.studies.pi05_views.job import Job
from workbench.studies.pi05_views.params import FLASH_RT
from workbench.studies.pi05_views.port import seeded_noise


@dataclasses.dataclass(frozen=True)
class Case:
    images: np.ndarray
    noise: np.ndarray
    path: np.ndarray  # x after each flow step; the user's reference has only the last
    source: str = "computed"


@dataclasses.dataclass(frozen=True)
class Baseline:
    cases: dict[int, list[Case]]  # by number of views; the first is the one that is timed
    ceilings: roofline.Ceilings | None


def float32_answers(job: Job) -> Baseline | None:
    """Compute them in a worker, which leaves the device free for each trial's. A dry run has none."""
    if job.device is None:
        return None
    p, given = job.params, job.reference
    cases: dict[int, list[Case]] = {}
    images = {n: [x[i % len(x)] for i in range(p.accuracy_samples)] for n, x in job.observations.items()}
    if given and (views := len(given.images)) in images:
        images[views][0] = given.images
        if p.port != FLASH_RT:
            cases[views] = [Case(given.images, given.noise, given.actions[None], "user")]
            del images[views]
    progress.say("computing the float32 reference")
    timeout_s = max(job.timeout_s, 600) * len(p.views)  # a short limit for a trial must not stop the run here
    with contextlib.closing(Worker()) as worker:
        try:
            worker.start(lambda: lambda _: _run(job, images), timeout_s)
            computed = worker.call({}, timeout_s)
        except WorkerFailed as failure:
            raise WorkbenchError(f"no float32 reference: {failure}") from None
    cases |= computed.cases
    if computed.ceilings:
        return Baseline(cases, computed.ceilings)
    card = roofline.card_of(job.device.name, job.device.kind)
    return Baseline(cases, card.ceilings() if card else None)


def _run(job: Job, images: dict[int, list[np.ndarray]]) -> Baseline:
    assert job.device
    config, own = job.config, job.device.kind != "tt"
    with open_session(job.device.spec if own else "cpu", "torch") as session:
        from workbench.backends.torch.session import float32_precision
        from workbench.models.pi05.on_torch import make_ops

        if job.params.port == FLASH_RT:
            noises = [flash_rt.noise_of(seed, flash_rt.architecture()) for seed in job.seeds]
        else:
            noises = [seeded_noise(seed, (config.horizon, config.action_dim)) for seed in job.seeds]
        dtypes = ["float32", "bf16"]
        if any(not name.endswith("bf16") for name in job.params.frontends):
            dtypes.append("fp8_e4m3")
        answer = Baseline({}, session.ceilings(dtypes) if own else None)
        ops = None
        for views, frames in images.items():
            layout = job.layout(views)
            if ops is None:
                hardware.require_memory(floors.memory_bytes(layout, "float32"), "it", session.free_bytes())
                ops = make_ops(session, layout, Scheme("float32"))
            ops.move_to(layout)
            with float32_precision("float32"):
                pairs = arrays.map_tensors(session.upload, list(zip(frames, noises, strict=True)))
                paths = [arrays.to_numpy(network.infer(ops, config, *pair)) for pair in pairs]
            if not np.isfinite(paths).all():
                raise WorkbenchError(f"its actions for {views} views are NaN or infinite")
            answer.cases[views] = list(map(Case, frames, noises, paths))
    return answer
