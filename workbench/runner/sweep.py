"""Call a trial for each configuration. One that is refused, wrong or crashes is a row, and costs no other."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from workbench.analysis import sweep_result
from workbench.analysis.sweep_result import Sweep
from workbench.core import record, wording
from workbench.core.check import Check
from workbench.core.errors import WorkbenchError, one_line, status_of
from workbench.core.host import hardware, lock, progress
from workbench.core.record import Row
from workbench.core.result import About, Result
from workbench.runner import resuming
from workbench.runner.jupyter import kernel
from workbench.runner.run import Run
from workbench.runner.worker import Worker, WorkerFailed, health_check

MOST_CONFIGS = 100_000
START_TIMEOUT_S = 120  # the least for a worker's imports and setup, which are not a trial's time
RESET = {"tt": "tt-smi -r", "cuda": "nvidia-smi --gpu-reset -i {uuid}", "cpu": "a look at what is loading the host"}
TAKEN = ("status", "reason", "verdict", "warnings", "outputs", "rel_l2", "median_ms", "floor_ms", "flops")

Trial = Callable[..., Any]


def sweep(
    trial: Trial,
    configs: Iterable[Mapping[str, Any]] | None = None,
    /,
    *,
    run: Run[Any] | None = None,
    strict: bool = False,
    worker: bool | str = False,
    setup: Callable[[], object] | None = None,
    timeout_s: float | None = None,
    resume: Sweep | str | os.PathLike[str] | None = None,
    **axes: Any,
) -> Sweep:
    """Call `trial` for each combination of the axes' values, and gather a row for each.

    >>> def trial(port, batch):
    ...     checked = wb.check_port(model, ports[port], x[:batch])
    ...     return checked, wb.measure(ports[port], x[:batch], check=checked)
    >>> wb.sweep(trial, port=list(ports), batch=[1, 8, 32])

    trial: takes a value of each axis, by name. It returns a call's result, a dict of more columns, or a tuple of those.
    configs: dicts of its arguments, where not every combination is wanted. Each is combined with the axes.
    run: records each row as soon as it has ended, so that a later run can resume from it.
    strict: every configuration must be right, or the run that records it fails. By default one is enough.
    worker: True runs the trials in another process, so that a crash costs one row; "fresh" takes a new one for each.
    setup: is called before the first trial, in each worker. If it fails, so does the sweep.
    timeout_s: the most that one trial may take. It implies a worker.
    resume: an earlier sweep, or the folder of a run, whose rows are not measured again. By default it is the
        parameter `resume` of `run`.
    """
    if worker not in (False, True, "fresh"):
        raise WorkbenchError(f'worker is {worker!r}, and must be True, False or "fresh"')
    combined = _combinations(configs, axes)
    names = tuple(dict.fromkeys(name for config in combined for name in config))
    earlier = resume.trials if isinstance(resume, Sweep) else resuming.rows_of(resume, run)
    in_worker = bool(worker or timeout_s)
    runner = _InWorker(trial, setup, timeout_s, worker == "fresh", run) if in_worker else _InProcess(trial, setup)

    trials, returned = [], []
    with contextlib.closing(runner):
        for config in progress.track(combined, "sweep"):
            if run:
                run.require_open()
            labels = record.plain(config)
            done = next((row for row in earlier if labels.items() <= row.items()), None)
            row, parts = (done, ()) if done else runner.attempt(config)
            row = labels | row | labels | ({} if strict else {"optional": True})
            trials.append(row)
            returned.append(parts)
            if run:
                run.add_named([row], names)
            if row["status"] == "timeout" and not done:
                runner.after_hang()

    found = Sweep(
        about=_about(trial, returned, runner.device),
        warnings=sweep_result.warnings_of(trials, names),
        axes=names,
        trials=trials,
        returned=returned,
    )
    if run:
        run.note(found)
    return found


def _combinations(configs: Iterable[Mapping[str, Any]] | None, axes: Mapping[str, Any]) -> list[Row]:
    """Cross the axes. A value that is no collection, such as one name, is an axis by itself."""
    if configs is None and not axes:
        raise WorkbenchError("a sweep needs an axis, as in wb.sweep(trial, batch=[1, 8])")
    lists = {name: _values(name, given) for name, given in axes.items()}
    starts = [{}] if configs is None else [dict(config) for config in itertools.islice(configs, MOST_CONFIGS + 1)]
    if len(starts) * math.prod(map(len, lists.values())) > MOST_CONFIGS:
        raise WorkbenchError(f"a sweep has at most {MOST_CONFIGS:,} configurations")
    combined = [
        start | dict(zip(lists, values, strict=True))
        for start in starts
        for values in itertools.product(*lists.values())
    ]
    for name in {name for config in combined for name in config}.intersection(TAKEN):
        raise WorkbenchError(f"{name} is a column of every row, so give that axis another name")
    return list({repr(config): config for config in combined}.values())


def _values(axis: str, given: Any) -> list[Any]:
    is_one = isinstance(given, str | os.PathLike) or not isinstance(given, Iterable)
    values = [given] if is_one else list(itertools.islice(given, MOST_CONFIGS + 1))
    if not values:
        raise WorkbenchError(f"the axis {axis} has no values")
    if any(callable(value) or len(str(value)) > 200 for value in values):
        raise WorkbenchError(f"the values of {axis} name its rows, so give names, and look each one up in the trial")
    return values


def _about(trial: Trial, returned: Sequence[Sequence[Any]], device: hardware.Device | None) -> About:
    results = [part for parts in returned for part in parts if isinstance(part, Result)]
    devices = [device, *(result.about.device for result in results)]
    used = next((device for device in devices if device and device.mode != "none"), hardware.NO_DEVICE)
    models = [result.about.model for result in results] or [getattr(trial, "__name__", "The sweep")]
    return About(wording.some(models, 3), used, None)


def _call(trial: Trial, config: Row) -> tuple[Row, tuple[Any, ...]]:
    returned = trial(**config)
    parts = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
    return sweep_result.row_of(parts), tuple(part for part in parts if isinstance(part, Result | Check))


class _InProcess:
    device: hardware.Device | None = None

    def __init__(self, trial: Trial, setup: Callable[[], object] | None) -> None:
        self.trial = trial
        if setup:
            setup()

    def attempt(self, config: Row) -> tuple[Row, tuple[Any, ...]]:
        try:
            return _call(self.trial, config)
        except Exception as error:  # frameworks and ports raise their own kinds
            return {"status": status_of(error), "reason": one_line(error)}, ()

    def after_hang(self) -> None:
        pass

    def close(self) -> None:
        pass


class _InWorker:
    """The worker inherits the locks that this process holds."""

    def __init__(
        self,
        trial: Trial,
        setup: Callable[[], object] | None,
        timeout_s: float | None,
        fresh: bool,
        run: Run[Any] | None,
    ) -> None:
        self.trial = trial
        self.setup = setup
        self.timeout_s = timeout_s or math.inf
        self.fresh = fresh
        self.run = run
        self.device = run.hold() if run else None
        self.worker: Worker | None = None

    def attempt(self, config: Row) -> tuple[Row, tuple[Any, ...]]:
        worker = self.worker or self._start()
        try:
            row, parts = worker.call(config, self.timeout_s)
        except WorkerFailed as failure:
            row, parts = {"status": failure.status, "reason": str(failure)}, ()
        self.device = worker.device or self.device
        if self.run and self.device and self.device != self.run.device:
            self.run.use_device(self.device)
        if self.fresh or row["status"] in ("error", "timeout"):  # after which its state cannot be trusted
            self.close()
        return row, parts

    def _start(self) -> Worker:
        if self.device and lock.driver_holds(self.device.lock_key):
            raise WorkbenchError(
                "this process has opened the card, and the driver keeps it until the process exits, so the sweep's "
                "worker would wait for ever: restart the kernel, and run the sweep before anything else opens the card"
            )
        trial, setup = self.trial, self.setup

        def begin() -> Callable[[Row], Any]:
            if setup:
                setup()
            return lambda config: _call(trial, config)

        self.worker = Worker()
        try:
            self.worker.start(begin, max(self.timeout_s, START_TIMEOUT_S))
        except WorkerFailed as failure:  # every trial would fail in the same way
            raise WorkbenchError(str(failure)) from None
        return self.worker

    def after_hang(self) -> None:
        """Stop the sweep unless the device can still add two small tensors."""
        device = self.device
        if device is None or device.mode != "real":
            return
        try:
            with contextlib.closing(Worker()) as worker:
                worker.start(lambda: health_check(device.spec), START_TIMEOUT_S)
        except WorkerFailed as failure:
            reset = RESET[device.kind].format_map(device.facts)  # with no -i, nvidia-smi resets every GPU
            text = f"{device.spec} failed its health check after a hang ({failure}). Reset it ({reset})"
            raise WorkbenchError(text + self._how_to_resume()) from None

    def _how_to_resume(self) -> str:
        if not self.run or not hasattr(self.run.params, "resume"):
            return ""
        command = f"workbench run {self.run.record['study']} --resume {self.run.folder}"
        parameter = f"resume = {str(self.run.folder)!r}"
        return f", then go on with: {parameter if kernel.interactive() else command}"

    def close(self) -> None:
        if self.worker:
            self.worker.close()
        self.worker = None
