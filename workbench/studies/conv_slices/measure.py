"""What a worker does: build one configuration, time it, and check what its last replay left."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from workbench import arrays, interleave, roofline, session, sweep, timing
from workbench.accuracy import check_close
from workbench.errors import WorkbenchError, WrongReplay, one_line
from workbench.record import Row
from workbench.run import Run
from workbench.studies.conv_slices import shapes
from workbench.studies.conv_slices.job import Job, Params, load_builder
from workbench.trace import Trace

EMPTY = dict.fromkeys(("us", "identical", "rel_max_diff", "reason"))


class Rejected(Exception):
    """The device refused a configuration, which is a result."""


class Case:
    """One shape's data, and what its outputs are compared with."""

    def __init__(self, name: str, shape: shapes.Shape) -> None:
        self.name, self.shape = name, shape
        self.x, self.weight = shapes.data(name, shape)
        self.baseline: np.ndarray | None = None

    @functools.cached_property
    def reference(self) -> np.ndarray:
        return shapes.reference(self.shape, self.x, self.weight)

    def rows_of(self, output: Any) -> np.ndarray:
        """Every output row, without the channels that a device pads."""
        y = arrays.to_numpy(output)
        return np.array(y.reshape(-1, y.shape[-1])[:, : self.shape.cout], np.float32, order="C")


class Bench:
    def __init__(self, job: Job, scratch: Path | None = None) -> None:
        self.job, self.scratch, self.builder = job, scratch, load_builder(job.params, job.device)
        options = {"target": job.params.target} if job.device.kind == "tt" else {}
        own = getattr(self.builder, "open_session", None)
        self.session = own() if own else session.open_session(job.device.spec, None, **options)
        self.case = functools.lru_cache(1)(lambda name: Case(name, job.shapes[name]))

    @contextlib.contextmanager
    def captured(self, case: Case, config: str) -> Iterator[Trace]:
        try:
            trace = self.builder.capture(self.session, case.shape, config, case.x, case.weight, self.job.calls)
        except RuntimeError as error:
            raise Rejected(self.session.reason(error)) from None
        try:
            yield trace
        finally:
            trace.release()

    def measure(self, cell: Row) -> Row:
        case, config, p = self.case(cell["shape"]), cell["config"], self.job.params
        mock = self.session.device.mode == "mock"
        if config != self.job.baseline and case.baseline is None and not mock:
            self._recover_baseline(case)
        try:
            with self._as_baseline(case, config), self.captured(case, config) as trace:
                if mock:
                    return dict(EMPTY)
                # On a CPU, the calls that checked the trace have warmed it.
                times = timing.time_replays(trace, int(self.job.device.kind != "cpu"), p.replays, budget_s=p.budget_s)
                y = case.rows_of(trace.outputs if times.samples_ms else trace.replay())
                if config == self.job.baseline:
                    case.baseline = y
        except Rejected as refusal:
            return EMPTY | {"status": "rejected", "reason": str(refusal)}
        # Five replays are too few for a percentile, and the winners are timed again.
        warnings = [text for text in times.warnings if "throttled" in text or "timed under" in text]
        row = times.row() | {
            "flops": case.shape.flops,
            "us": times.median_ms and times.median_ms * 1e3,
            "warnings": warnings,
        }
        return EMPTY | judge(y, case.baseline, case.reference, 0.1 if p.fid == "LoFi" else 0.03) | row

    @contextlib.contextmanager
    def _as_baseline(self, case: Case, config: str) -> Iterator[None]:
        """A marker outlives a baseline that fails in any way, even by killing its worker: no one tries it again."""
        if config != self.job.baseline:
            yield
            return
        self._marker(case.name).touch()
        yield
        self._marker(case.name).unlink()

    def _marker(self, name: str) -> Path:
        assert self.scratch
        return self.scratch / str(list(self.job.shapes).index(name))

    def _recover_baseline(self, case: Case) -> None:
        """In a new worker, or after a resume."""
        if not self._marker(case.name).exists():
            with (
                contextlib.suppress(Rejected, WrongReplay),
                self._as_baseline(case, self.job.baseline),
                self.captured(case, self.job.baseline) as trace,
            ):
                case.baseline = case.rows_of(trace.replay())

    def retime(self, cell: Row) -> Row:
        """A winner in turn with what is served: the fastest of many noisy rows is partly luck."""
        case = self.case(cell["shape"])
        with self.captured(case, self.job.served(case.name)) as served, self.captured(case, cell["config"]) as winner:
            result = interleave.compare_traces(served, winner, budget_s=self.job.params.budget_s or 5)
        served_us = float(np.median(result.a.samples_ms)) * 1e3
        return {"verdict": result.verdict, "ratio": result.ratio, "ci": result.ci, "served_us": served_us}

    def ceilings(self, _: Row) -> Row:
        dtypes = {"cpu": ("float32", "bf16"), "cuda": ("tf32", "bf16", "float32"), "tt": ("bf16",)}[
            self.job.device.kind
        ]
        return {"ceilings": self.session.ceilings(dtypes)}


def judge(y: np.ndarray, baseline: np.ndarray | None, reference: np.ndarray, tolerance: float) -> Row:
    """Differing from the baseline is no fault; failing against float32 is."""
    check = check_close(y, reference, tolerance)
    row: Row = {"rel_l2": check.rel_l2}
    if not check.passed:
        row |= {"status": "wrong", "reason": one_line(f"against float32, {check.reason}")}
    if baseline is not None and baseline.shape == y.shape:
        row["identical"] = bool(np.array_equal(y.view(np.uint32), baseline.view(np.uint32)))
        row["rel_max_diff"] = 0.0 if row["identical"] else float(np.abs(y - baseline).max() / np.abs(baseline).max())
    return row


def sweep_all(run: Run[Params], job: Job) -> list[Row]:
    def failed_baselines(rows: list[Row]) -> list[str]:
        failed = {
            (r["shape"], r["dims"]) for r in rows if r["config"] == job.baseline and r["status"] not in ("ok", "wrong")
        }
        return [name for name, shape in job.shapes.items() if (name, shape.dims) in failed]

    earlier = sweep.resumed_rows(run)
    if earlier and (then := earlier[0]["config"]) != job.baseline:
        raise WorkbenchError(f"cannot resume {job.params.resume}: its baseline was {then}, not {job.baseline}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in failed_baselines(earlier + run.rows):
            Path(scratch, str(list(job.shapes).index(name))).touch()
        rows = sweep.run_sweep(
            run, job.cells(), lambda: Bench(job, Path(scratch)).measure, timeout_s=job.params.timeout_s
        )
    for row in rows:
        row |= {name: None for name in EMPTY if name not in row}  # a worker that died gave none
    for name in failed_baselines(rows):
        run.warn(f"{name}: the baseline {job.baseline} gave no result, so nothing was compared with it")
    run.save()
    return rows


def measure_ceilings(run: Run[Params], job: Job) -> roofline.Ceilings | None:
    if job.device.mode != "real":
        return None
    (row,) = sweep.run_sweep(run, [{}], lambda: Bench(job).ceilings, label="ceilings", keep=False)
    return roofline.Ceilings(**row["ceilings"]) if row["status"] == "ok" else None
