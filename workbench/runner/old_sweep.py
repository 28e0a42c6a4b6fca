"""Rows measured in a worker process, so that a crash, a hang or an out-of-memory kill costs one row."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workbench.core import record
from workbench.core.errors import RunWarning, WorkbenchError, one_line, status_of
from workbench.core.host import lock, progress
from workbench.core.host.hardware import Device
from workbench.core.record import Row
from workbench.runner import terminal
from workbench.runner.jupyter import kernel
from workbench.runner.run import Run
from workbench.runner.worker import Worker, WorkerFailed, health_check

HEALTH_TIMEOUT_S = 120
RESET = {"tt": "tt-smi -r", "cuda": "nvidia-smi --gpu-reset -i {uuid}", "cpu": "a look at what is loading the host"}

Measure = Callable[[Row], Mapping[str, Any]]


def run_sweep(
    run: Run[Any],
    cells: Sequence[Row],
    setup: Callable[[], Measure],
    *,
    timeout_s: float = 600,
    fresh: bool = False,
    label: str = "sweep",
    keep: bool = True,
    health: Callable[[str], object] = health_check,
    line: Callable[[Row], str] | None = None,
) -> list[Row]:
    """Add a row for each cell: the cell's own fields, and those that `measure(cell)` returns.

    `setup()` runs once in each worker, opens its own session, and returns `measure`; it may be any function or
    closure that cloudpickle can send. With `fresh`, each cell gets a new worker. A cell that the run already has a
    row for, or that the run in its `resume` parameter finished, is not measured again. Without `keep`, the rows are
    only returned. `line` gives what a headless run prints for each row that it has measured.
    """
    device = run.hold()
    earlier = resumed_rows(run) if keep else []
    worker: Worker | None = None
    rows = []
    try:
        for cell in progress.track(cells, label):
            if keep and (done := _find(run.rows, cell)):
                rows.append(done)
                continue
            if done := _find(earlier, cell):
                rows.append(run.add_row(**done))
                continue
            try:
                if worker is None:
                    _require_free_card(device.lock_key)
                    worker = Worker()
                    _start(worker, setup, timeout_s, fatal=not fresh)
                result = worker.call(cell, timeout_s)
            except WorkerFailed as failure:
                result = {"status": failure.status, "reason": str(failure)}
            if worker and worker.device and worker.device != run.device:
                run.use_device(worker.device)
            row = {**cell, "status": "ok", **result}
            rows.append(run.add_row(**row) if keep else row)
            if line:
                terminal.show(line(rows[-1]))
            if worker and (fresh or rows[-1]["status"] in ("error", "timeout")):  # its state cannot be trusted
                worker.close()
                worker = None
            if rows[-1]["status"] == "timeout" and device.mode == "real":
                _require_health(run, health, device)
    finally:
        if worker:
            worker.close()
    return rows


def run_in_process(run: Run[Any], cells: Sequence[Row], measure: Measure, *, label: str = "sweep") -> list[Row]:
    """As `run_sweep`, for cells that share what this process holds. An exception costs its own row; a crash, all."""
    rows = []
    for cell in progress.track(cells, label):
        run.require_open()
        try:
            result = measure(cell)
        except Exception as error:  # frameworks and ports raise their own kinds
            result = {"status": status_of(error), "reason": one_line(error)}
        rows.append(run.add_row(**{**cell, **result}))
    return rows


def _require_free_card(key: str) -> None:
    if lock.driver_holds(key):
        raise WorkbenchError(
            "this process has opened the card, and the driver keeps it until the process exits, so the sweep's "
            "worker would wait for ever: restart the kernel, and run the sweep before anything else opens the card"
        )


def _start(worker: Worker, setup: Callable[[], Measure], timeout_s: float, fatal: bool) -> None:
    try:
        # Imports and opening a device are not the row's time.
        worker.start(setup, max(timeout_s, HEALTH_TIMEOUT_S))
    except WorkerFailed as failure:
        if fatal:  # every row would fail in the same way
            raise WorkbenchError(str(failure)) from None
        raise


def _find(rows: Sequence[Row], cell: Row) -> Row | None:
    wanted = record.plain(cell).items()
    return next((row for row in rows if all(row.get(name) == value for name, value in wanted)), None)


def resumed_rows(run: Run[Any]) -> list[Row]:
    """The rows of the run that the `resume` parameter names, once it is clear that they belong to this one."""
    folder = getattr(run.params, "resume", None)
    if folder is None:
        return []
    earlier = record.load(folder)
    free = {"out", "resume", "budget_s", "timeout_s", "rounds", *run.params.free_on_resume}
    then, now = (
        {name: r.get(name) for name in ("study", "weights", "implementation")}
        | {
            "device": r["device"].get("name") if r["device"].get("kind") != "tt" else None
        }  # a card's is known once open
        | {"device kind": r["device"].get("kind"), "device mode": r["device"].get("mode")}
        | {name: value for name, value in r["params"].items() if name not in (*free, "device")}
        for r in (earlier, run.record)
    )
    if "source" not in earlier and not run.params.study:  # such a record called a user's weights synthetic
        then["weights"] = now["weights"]
    if then["implementation"] != now["implementation"] and then.get("port") == now.get("port"):
        # A mended port is the usual reason to resume.
        run.warn(f"the resumed rows are of {then.pop('implementation')}", "resumed")
    for name in now:
        if earlier["rows"] and then.get(name, now[name]) != now[name]:
            raise WorkbenchError(
                f"cannot resume {folder}: its {name} was {json.dumps(then[name])}, not {json.dumps(now[name])}"
            )
    if run.device and not run.rows:  # if no row is missing, no worker will say what the device is
        run.record["device"] = earlier["device"] if earlier["rows"] else run.record["device"]
    kinds = earlier.get("warning_kinds") or ["other"] * len(earlier["warnings"])
    for kind, text in zip(kinds, earlier["warnings"], strict=False):
        if text not in run.record["warnings"]:
            run.record["warnings"].append(RunWarning(kind, text))
    return earlier["rows"]


def _require_health(run: Run[Any], health: Callable[[str], object], device: Device) -> None:
    spec = device.spec
    worker = Worker()
    try:
        worker.start(lambda: health(spec), HEALTH_TIMEOUT_S)
    except WorkerFailed as failure:
        reset = RESET[device.kind].format_map(device.facts)  # with no -i, nvidia-smi resets every GPU
        text = f"{spec} failed its health check after a hang ({failure}). Reset it ({reset})"
        if hasattr(run.params, "resume"):
            command = f"workbench run {run.record['study']} --resume {run.folder}"
            parameter = f"resume = {str(run.folder)!r}"
            text += f", then go on with: {parameter if kernel.interactive() else command}"
        raise WorkbenchError(text) from None
    finally:
        worker.close()
