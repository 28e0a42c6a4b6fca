"""The steps of one cell, which the notebook runs in a worker: build, calibrate, check, and what to time."""

import dataclasses
import functools
import os
import secrets
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from workbench.analysis.profile import Profile, read_profile
from workbench.core import arrays, display, roofline, tolerances, wording
from workbench.core.check import Check, check_close, worst
from workbench.core.errors import Skipped, WorkbenchError
from workbench.core.record import Row
from workbench.core.rows import make_row
from workbench.core.session import Session, open_session
from workbench.core.timing import Timing, samples_needed
from workbench.core.trace import Trace
from workbench.core.work import Work
from workbench.models.pi05 import costs
from workbench.models.pi05.costs import STAGES
from workbench.runner import ports
from workbench.studies import profiles
from workbench.studies.pi05_views import floors
from workbench.studies.pi05_views.baselines import Baseline, Case
from workbench.studies.pi05_views.builtin import Builtin
from workbench.studies.pi05_views.flash_rt import FlashRT
from workbench.studies.pi05_views.job import Job
from workbench.studies.pi05_views.params import DEFAULT_FRONTENDS, FLASH_RT
from workbench.studies.pi05_views.port import Port, Request

SWITCHES = {"awq": "AWQ", "split_gate_up": "split gate/up", "tensor_scale": "per-tensor scale"}
NEEDS_RATE = {"fp8": "fp8_e4m3", "fp4": "nvfp4"}  # by precision


def count(job: Job, request: Request) -> Work:
    return costs.work(job.layout(request.num_views), request.precision)


def load_port(job: Job, request: Request) -> Port:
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


def calibrate(job: Job, port: Port, request: Request, observations: Sequence[np.ndarray] | None = None) -> Row:
    """On the job's observations by default. Gives the row's fields for it."""
    if request.precision == "bf16":
        return {"calibration_samples": 0, "calibrate_ms": 0.0}
    chosen = list(job.observations[request.num_views] if observations is None else observations)
    start = time.perf_counter()
    port.calibrate(chosen, job.params.percentile)
    ms = (time.perf_counter() - start) * 1e3
    return {"calibration_samples": len(chosen), "calibrate_ms": ms if job.mode == "real" else None}


@dataclasses.dataclass(frozen=True)
class Answers:
    paths: list[np.ndarray]  # for each case, [steps or 1, horizon, action_dim]
    first_call_ms: float


def infer(job: Job, port: Port, cases: Sequence[Case]) -> Answers:
    start = time.perf_counter()
    first = _infer(job, port, cases[0].images, cases[0].noise)
    first_call_ms = (time.perf_counter() - start) * 1e3
    return Answers([first, *(_infer(job, port, case.images, case.noise) for case in cases[1:])], first_call_ms)


def _infer(job: Job, port: Port, images: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The port gets copies, since it may integrate in place."""
    actions = np.array(arrays.to_numpy(port.infer(images.copy(), noise.copy())), np.float32)
    if actions.shape not in (noise.shape, (1, *noise.shape), (job.config.steps, *noise.shape)):
        raise WorkbenchError(f"the port's infer gave the shape {list(actions.shape)}, not {list(noise.shape)}")
    return actions.reshape(-1, *noise.shape)


def accuracy(paths: Sequence[np.ndarray], cases: Sequence[Case]) -> Row:
    """The cosine and the largest difference are of the first case. Errors are RMS over all of them."""
    checks = [check_close(path[-1], case.path[-1]) for path, case in zip(paths, cases, strict=True)]
    steps = min(len(paths[0]), len(cases[0].path))
    squares = np.square([path[-steps:] - case.path[-steps:] for path, case in zip(paths, cases, strict=True)])
    return {
        "reference": cases[0].source,
        "cos_vs_fp32_ref": checks[0].cosine,
        "maxdiff_vs_ref": checks[0].max_abs,
        "worst_cos": min(check.cosine or 0.0 for check in checks),
        "cosines": [check.cosine for check in checks],
        "error_by_dim": np.sqrt(squares[:, -1].mean((0, 1))),
        "error_by_step": np.sqrt(squares.mean((0, 2, 3))) if steps > 1 else None,
    }


def check_actions(paths: Sequence[np.ndarray], expected: Sequence[np.ndarray], precision: str) -> Check:
    """Check the final actions of each case against float32's, and return the worst."""
    tolerance = tolerances.of(NEEDS_RATE.get(precision, precision)).sampler
    pairs = enumerate(zip(paths, expected, strict=True), 1)
    return worst({f"case {i}": check_close(path[-1], wanted[-1], tolerance) for i, (path, wanted) in pairs})


def check(job: Job, port: Port, answers: Answers, cases: Sequence[Case], precision: str = "fp4") -> Check | None:
    """Check every case, then `min_cosine`, and that the last camera matters. None on the mock, which computes zeros.

    With no `precision`, the limit is that of the coarsest.
    """
    if job.mode == "mock":
        return None
    found = check_actions(answers.paths, [case.path for case in cases], precision)
    cosine = accuracy(answers.paths, cases)["worst_cos"]
    changed = cases[0].images.copy()
    changed[-1] = 255 - changed[-1]
    reason = found.reason
    if not np.isfinite(answers.paths).all():
        reason = "the actions have values that are NaN or infinite"
    elif cosine < job.params.min_cosine:
        reason = f"a cosine of {cosine:.4f} to float32 is under min_cosine={job.params.min_cosine:g}"
    elif np.array_equal(_infer(job, port, changed, cases[0].noise), answers.paths[0]):
        reason = f"the actions do not change with the image of camera {len(changed)}"
    return dataclasses.replace(found, passed=not reason, reason=reason)


def numerics(port: Port) -> str:
    return getattr(port, "numerics", "native")


def timed_traces(job: Job, port: Port, case: Case, verdict: Check | None) -> dict[str, Trace]:
    """`whole` goes from host images to host actions; a port may also give its `replay`, and its stages.

    There are none for a cell that can have no time.
    """
    if not verdict or job.mode != "real" or numerics(port) != "native":
        return {}
    assert job.device
    traces = {"whole": Trace(Session(job.device), lambda: arrays.to_numpy(port.infer(case.images, case.noise)), ())}
    if replay := getattr(port, "trace", None):
        traces["replay"] = replay
    for stage, trace in getattr(port, "stages", dict)().items():
        if stage not in STAGES:
            raise WorkbenchError(f"the port has a stage {stage!r}: choose from {', '.join(STAGES)}")
        traces[stage] = trace
    return traces


def budget_s(job: Job, trace_name: str) -> float | None:
    """That trace's share of the cell's budget."""
    share = {"whole": 0.6, "replay": 0.2}.get(trace_name, 0.2 / len(STAGES))
    return job.params.budget_s and job.params.budget_s * share


def ceilings(job: Job, baseline: Baseline, request: Request, port: Port) -> roofline.Ceilings | None:
    """Those of the device that the cell is timed on, or, for a cell that cannot be timed, the target's.

    No probe measures NVFP4, so that needs a data sheet. None where this device's rate for the format is unknown.
    """
    if job.mode != "real" or numerics(port) != "native":
        return job.target
    assert job.device
    card = roofline.card_of(job.device.name, job.device.kind)
    for found in (baseline.ceilings, card.ceilings() if card else None):
        if found and (request.precision == "bf16" or NEEDS_RATE[request.precision] in found.tflops):
            return found
    return None


def cell_fields(job: Job, request: Request, port: Port, answers: Answers, cases: Sequence[Case]) -> Row:
    """What a row says of the cell, of its accuracy, and whatever the port adds."""
    errors = accuracy(answers.paths, cases)
    row: Row = {"size": job.size, "observations": str(job.params.observations or "synthetic")}
    row |= dict.fromkeys(errors) if job.mode == "mock" else errors
    if request.precision == "fp4":
        row |= {name: getattr(request, name) for name in SWITCHES}
    return dict(getattr(port, "facts", {})) | row


def time_fields(job: Job, answers: Answers, timings: Mapping[str, Timing]) -> Row:
    row: Row = dict.fromkeys(("p50_ms", "replay_p50_ms", "control_hz"))
    if whole := timings.get("whole"):
        enough = len(whole.samples_ms) >= samples_needed(95)
        slow_ms = whole.p95_ms if enough and whole.p95_ms else max(whole.samples_ms)
        row |= {"p50_ms": whole.median_ms, "first_call_ms": answers.first_call_ms}
        row |= {"control_hz": 1e3 / slow_ms, "actions_hz": job.config.horizon * 1e3 / slow_ms}
        row["control_at"] = "p95" if enough else "the slowest sample"
    if replay := timings.get("replay"):
        row |= {"replay_p50_ms": replay.median_ms, "replay_samples_ms": replay.samples_ms}
        row["replay_p95_ms"] = replay.p95_ms if len(replay.samples_ms) >= samples_needed(95) else None
        row |= {name: getattr(replay, name) for name in ("device_median_ms", "compile_ms", "capture_ms")}
    for stage in STAGES:
        if alone := timings.get(stage):
            row |= {f"{stage}_ms": alone.median_ms, f"{stage}_ci_ms": alone.ci_ms}
            row[f"{stage}_samples_ms"] = alone.samples_ms
    return row


def planned_fields(job: Job, work: Work) -> Row:
    """Return the fields of a dry-run row."""
    untimed = dict.fromkeys(("p50_ms", "replay_p50_ms", "control_hz"))
    return {"size": job.size, **untimed, **floors.stage_fields(work, job.target)}


def profile_fields(job: Job, trace: Trace | None, work: Work, roof: roofline.Ceilings | None) -> Row:
    """Profile a cell, and save that in the run's folder. The fields are lists, with an entry for each op class."""
    if not (trace and roof and job.params.profile):
        return {}
    found = profiles.attempt(trace, work, "Pi0.5")
    if isinstance(found, str):
        return {"no_profile": found}
    name = f"profile-{secrets.token_hex(3)}.json"
    found.save(job.folder / name)
    classes = profiles.breakdown(found)["classes"]
    return {"saved_profile": name} | {f"profile_{field}": [row[field] for row in classes] for field in classes[0]}


def profile_on_target(job: Job) -> Profile | None:
    """Read the file that `ops_csv` names, as a profile of the bf16 model with the most views."""
    p = job.params
    work = costs.work(job.layout(p.views[-1]), "bf16") if p.ops_csv else None
    return read_profile(p.ops_csv, target=p.target, work=work) if p.ops_csv else None


def profiled_row(rows: Sequence[Row]) -> Row | str:
    """Return the fastest profiled cell with the most views, or the reason why there is none."""
    profiled = [row for row in rows if row.get("profile_ms")]
    reasons = (row["no_profile"] for row in rows if "no_profile" in row)
    reason = next(reasons, "only a timed torch cell has one, with profile=true; ops_csv reads a Tenstorrent card's")
    return min(profiled, key=lambda row: (-row["num_views"], row["p50_ms"])) if profiled else reason


def profile(job: Job, rows: Sequence[Row]) -> Profile | str:
    """Read the profile that was saved for `profiled_row`."""
    row = profiled_row(rows)
    if isinstance(row, str):
        return display.Note(f"No profile: {row}.")
    name = f"{row['frontend']} with {wording.plural(row['num_views'], 'view')}"
    return read_profile(job.folder / row["saved_profile"], name=name)


class Trial:
    """One frontend with one number of views: built, calibrated, and run on the reference's cases."""

    def __init__(self, job: Job, baseline: Baseline, config: Row) -> None:
        self.job = job
        self.request = job.request(config["frontend"], config["num_views"])
        self.cases = baseline.cases[self.request.num_views]
        self.work = count(job, self.request)
        self.port = load_port(job, self.request)
        self.calibration = calibrate(job, self.port, self.request)
        self.answers = infer(job, self.port, self.cases)  # the built-in port captures its trace in the first call
        self.check = check(job, self.port, self.answers, self.cases, self.request.precision)
        self.ceilings = ceilings(job, baseline, self.request, self.port)
        self.traces = timed_traces(job, self.port, self.cases[0], self.check)

    def budget_s(self, trace_name: str) -> float | None:
        return budget_s(self.job, trace_name)

    def row(self, timings: Mapping[str, Timing]) -> Row:
        """Return the trial's row, from a timing for each of its traces."""
        job = self.job
        fields = self.calibration | cell_fields(job, self.request, self.port, self.answers, self.cases)
        fields |= floors.stage_fields(self.work, self.ceilings) | time_fields(job, self.answers, timings)
        fields |= profile_fields(job, self.traces.get("replay"), self.work, self.ceilings)
        fields |= {"numerics": numerics(self.port), "dtype": self.work.dtype, "keep": self.answers.paths[0][-1]}
        counted = self.work if self.ceilings else None  # with no rate for its format, it has no floor
        return make_row(timings.get("whole"), counted, self.check, ceilings=self.ceilings, **fields)


def planned_rows(job: Job) -> list[Row]:
    """Predict each frontend's floor on the target, for a dry run."""
    rows = []
    for config in job.cells():
        work = count(job, job.request(config["frontend"], config["num_views"]))
        rows.append(make_row(work=work, ceilings=job.target, **config, **planned_fields(job, work)))
    return rows
