"""Headless execution. It outlives the kernel, so a run that crashes still gets its record closed and its report."""

import contextlib
import copy
import logging
import os
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import nbformat
import psutil
from nbclient.exceptions import DeadKernelError
from papermill.engines import NBClientEngine
from papermill.parameterize import parameterize_notebook

from workbench import parameters, progress, record
from workbench.errors import WorkbenchError, one_line
from workbench.jupyter import kernel
from workbench.results import report

GRACE_S = 5


class RunFailed(WorkbenchError):
    """The notebook did not reach its end."""


def execute(notebook: Any, path: Path, given: Mapping[str, Any], kernel_name: str = "python3", **options: Any) -> Any:
    """Run a notebook with the parameters `given`, and print its finding. `options` are papermill's."""
    declared = parameters.declared(notebook)
    given = parameters.check_names(given, [*declared, "rounds"])
    given = {name: parameters.like_default(value, declared.get(name)) for name, value in given.items()}
    if given.get("resume"):  # go on with the parameters of that run, but for those given now
        earlier = record.load(Path(str(given["resume"])).expanduser())["params"]
        given = {name: value for name, value in earlier.items() if name in declared} | given
    # Without this, the kernel would copy what is written to the terminal into the notebook.
    options["extra_arguments"] = ["--IPKernelApp.capture_fd_output=False", "--IPKernelApp.log_level=CRITICAL"]
    logging.getLogger("papermill").setLevel(logging.INFO if options.get("log_output") else logging.CRITICAL)

    executed, folder, error = _run_once(notebook, path, given, kernel_name, options)
    if folder:
        run = record.load(folder)
        for number in range(2, 0 if error else run["params"].get("rounds", 1) + 1):
            progress.say(f"round {number} of {run['params']['rounds']}")
            again = given | {"rounds": 1, "out": str(folder / "rounds"), "resume": None}
            _, other, error = _run_once(notebook, path, again, kernel_name, options | {"output_path": None})
            if error or not other:
                error = f"round {number}: {error}"
                run |= {"status": "failed", "error": error}
                break
            _add_round(run, record.load(other))
        if run["params"].get("rounds", 1) > 1:
            record.save(folder, run)
            report.write(folder, executed)
        for warning in run["warnings"][:10]:
            progress.say(f"warning: {warning}")
        print(*filter(None, [run["finding"], f"report: {folder / 'report.html'}"]), sep="\n", flush=True)
    if error:
        raise RunFailed(error)
    return executed


def _run_once(
    notebook: Any, path: Path, given: Mapping[str, Any], kernel_name: str, options: Mapping[str, Any]
) -> tuple[Any, Path | None, str | None]:
    """The executed notebook, its run folder if it got as far as making one, and what went wrong."""
    notebook = copy.deepcopy(notebook)
    if given:
        notebook = parameterize_notebook(notebook, dict(given), kernel_name=kernel_name, language="python")
    status, error = "failed", None
    with (
        tempfile.NamedTemporaryFile() as handoff,
        _variables({progress.HANDOFF: handoff.name, kernel.NOTEBOOK: str(path.absolute())}),
        _forwarding_signals() as received,
    ):
        try:
            NBClientEngine.execute_notebook(notebook, kernel_name, **options)
            error = _cell_error(notebook)
        except DeadKernelError:
            status, error = "crashed", "the kernel died: a crash in native code, a kill, or no memory left"
        except Exception as failure:
            error = one_line(failure)
        if received and error:
            status, error = "failed", f"interrupted by {received[0].name}"
        folder = os.fsdecode(handoff.read())
    if not folder:
        return notebook, None, error
    run = record.load(Path(folder))
    if run["status"] == "running" or (error and run["status"] == "ok"):
        run |= {"status": status, "error": error or "the notebook ended without calling run.finish"}
        record.save(Path(folder), run)
    report.write(Path(folder), notebook)
    return notebook, Path(folder), run.get("error")


def _add_round(run: record.Record, other: record.Record) -> None:
    again = record.by_label(other["rows"], run["row_key"])
    for label, row in record.by_label(run["rows"], run["row_key"]).items():
        if (first := record.time_ms(row)) and (ms := record.time_ms(again.get(label, {}))):
            row.setdefault("rounds_ms", [first]).append(ms)


def _cell_error(notebook: Any) -> str | None:
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            if output.output_type == "error" and (output.ename, output.evalue) != ("SystemExit", ""):  # run.stop
                ours = len(output.traceback) == 1 and output.ename in (
                    "WorkbenchError",
                    "WrongReplay",
                    "Rejected",
                    "Skipped",
                )
                return one_line(output.evalue if ours else f"{output.ename}: {output.evalue}".removesuffix(": "))
    return None


@contextlib.contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    os.environ.update(values)
    os.environ.setdefault("PYDEVD_DISABLE_FILE_VALIDATION", "1")
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]


@contextlib.contextmanager
def _forwarding_signals() -> Iterator[list[signal.Signals]]:
    """Ctrl-C interrupts the cell, so that it closes its device. A kernel that does not stop is then killed."""
    received: list[signal.Signals] = []
    others = psutil.Process().children()

    def send(number: int) -> None:
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if child not in others:
                    child.send_signal(number)

    def stop(number: int, _: object) -> None:
        send(signal.SIGKILL if received else signal.SIGINT)
        if not received:
            timer.start()
        received.append(signal.Signals(number))

    timer = threading.Timer(GRACE_S, send, [signal.SIGKILL])
    numbers = (
        (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    )
    # One that is ignored, as under nohup, stays so.
    before = {number: signal.signal(number, stop) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
    try:
        yield received
    finally:
        timer.cancel()
        for number, handler in before.items():
            signal.signal(number, handler)


def run_notebook(path: Path, given: Mapping[str, Any]) -> None:
    """`workbench run`: the same execution, with no help from papermill's plug-in."""
    from papermill.iorw import load_notebook_node

    try:
        notebook = load_notebook_node(str(path))
    except (OSError, ValueError, nbformat.ValidationError) as error:
        raise WorkbenchError(f"cannot read {path}: {one_line(error)}") from None
    execute(notebook, path, given, notebook.metadata.get("kernelspec", {}).get("name", "python3"), progress_bar=False)
