"""What a worker holds: the open device, the builder, and one shape's data at a time."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.core import arrays, formats
from workbench.core.errors import Rejected, WrongReplay
from workbench.core.record import Row
from workbench.core.session import open_session
from workbench.core.trace import Trace
from workbench.studies.conv_slices import shapes
from workbench.studies.conv_slices.job import Job, load_builder


class _Case:
    def __init__(self, name: str, shape: shapes.Shape) -> None:
        self.shape = shape
        self.x, self.weight = shapes.data(name, shape)
        self.baseline: np.ndarray | None = None  # the baseline configuration's output

    @functools.cached_property
    def expected(self) -> np.ndarray:
        return shapes.reference(self.shape, self.x, self.weight)


class Bench:
    def __init__(self, job: Job) -> None:
        self.job = job

    def open(self) -> None:
        job = self.job
        self.builder = load_builder(job.params, job.device)
        if hasattr(self.builder, "open_session"):
            self.session = self.builder.open_session()
        else:
            options = {"target": job.params.target} if job.device.kind == "tt" else {}
            self.session = open_session(job.device.spec, None, **options)
        self._case = functools.lru_cache(1)(lambda name: _Case(name, job.shapes[name]))

    @contextlib.contextmanager
    def captured(self, name: str, config: str) -> Iterator[Trace]:
        """Give a trace of `job.calls` convolutions. It raises `Rejected` where the device refuses the configuration."""
        case = self._case(name)
        if config == self.job.baseline:
            self.job.failure_mark(name).touch()  # which stays even if the worker is killed
        try:
            trace = self.builder.capture(self.session, case.shape, config, case.x, case.weight, self.job.calls)
        except RuntimeError as error:
            self.session.require_working(error)
            raise Rejected(self.session.reason(error)) from None
        try:
            yield trace
        finally:
            trace.release()
        if config == self.job.baseline:
            self.job.failure_mark(name).unlink(missing_ok=True)

    def expected(self, name: str) -> np.ndarray:
        return self._case(name).expected

    def output(self, name: str, trace: Trace) -> np.ndarray | None:
        """Return what the last replay left, without the channels that a device pads. The mock has only its shape."""
        mode = self.session.device.mode
        output: Any = trace.replay() if mode == "simulated" else trace.outputs
        *leading, channels = tuple(output.shape)
        shape = self.job.shapes[name]
        if math.prod(leading) != shape.out_rows or not shape.cout <= channels <= formats.round_up(shape.cout):
            wanted = f"{shape.out_rows:,} rows of {shape.cout} channels"
            raise WrongReplay(f"the output is {[*leading, channels]}, not {wanted}")
        if mode == "mock":
            return None
        return np.array(arrays.to_numpy(output).reshape(-1, channels)[:, : shape.cout], np.float32, order="C")

    def against_baseline(self, name: str, config: str, y: np.ndarray) -> Row:
        """Differing from the baseline is no fault, but it is said. The baseline's own output is kept."""
        case = self._case(name)
        if config == self.job.baseline:
            case.baseline = y
        elif case.baseline is None and not self.job.failure_mark(name).exists():  # in a new worker, or after a resume
            with contextlib.suppress(Rejected, WrongReplay), self.captured(name, self.job.baseline) as trace:
                trace.replay()
                case.baseline = self.output(name, trace)
        if case.baseline is None:
            return {}
        difference = float(np.abs(y - case.baseline).max() / np.abs(case.baseline).max())
        row = {
            "identical": np.array_equal(y.view(np.uint32), case.baseline.view(np.uint32)),
            "rel_max_diff": difference,
        }
        return row | ({"keep": y} if config == self.job.baseline else {})
