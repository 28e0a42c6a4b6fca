"""Headless execution. It outlives the kernel, so a run that crashes still gets its record closed and its report."""

import contextlib
import copy
import logging
import os
import re
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import nbformat
import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from papermill.engines import NBClientEngine
from papermill.exceptions import PapermillExecutionError
from papermill.parameterize import parameterize_notebook

from workbench.core import record
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.host import files, progress
from workbench.report import page
from workbench.runner import parameters
from workbench.runner.jupyter import kernel

GRACE_S = 5


# A kernel's control thread still answers the request to shut down while its main thread, at exit, closes the sockets.
# If it loses, it prints a traceback about them. Exit handlers run newest first, so this one runs after the notebook's
# own, and before ipykernel's.
QUIET_EXIT = "import atexit, os; atexit.register(os.dup2, os.open(os.devnull, os.O_WRONLY), 2)"
KERNEL_ARGUMENTS = (
    "--IPKernelApp.capture_fd_output=False",  # or what is written to the terminal is copied into the notebook
    "--IPKernelApp.log_level=CRITICAL",
    f"--IPKernelApp.code_to_run=exec({QUIET_EXIT!r}, dict())",
)


class RunFailed(WorkbenchError, PapermillExecutionError):
    """The notebook did not reach its end. It has papermill's fields, which are None where no cell raised."""

    def __init__(self, message: str, notebook: Any = None) -> None:
        index, output = _failed_cell(notebook) if notebook else (None, {})
        cell = {} if index is None else notebook.cells[index]
        PapermillExecutionError.__init__(
            self,
            cell_index=index,
            exec_count=cell.get("execution_count"),
            source=cell.get("source"),
            ename=output.get("ename", "RunFailed"),
            evalue=output.get("evalue", message),
            traceback=list(output.get("traceback", [])),
        )
        self.args = (message,)

    def __str__(self) -> str:
        return str(self.args[0])


class OverSockets(AsyncKernelManager):
    """Talks to the kernel through files. A TCP port may be taken between being chosen and being bound."""

    def __init__(self, **options: Any) -> None:
        self.sockets = tempfile.TemporaryDirectory(prefix="wb", dir="/tmp")  # a socket's path holds about 100 bytes
        super().__init__(transport="ipc", ip=f"{self.sockets.name}/k", **options)


class OwnPython(OverSockets):
    """Looks for no installed kernel, so that python3 is this process's interpreter, whatever else has that name."""

    def __init__(self, **options: Any) -> None:
        super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **options)


def execute(notebook: Any, path: Path, given: Mapping[str, Any], kernel_name: str = "python3", **options: Any) -> Any:
    """Run a notebook with the parameters `given`, and print its finding. `options` are papermill's."""
    _require_current(notebook, path)
    declared = parameters.declared(notebook)
    given = parameters.check_names(given, [*declared, "rounds"])
    given = {name: parameters.like_default(value, declared.get(name)) for name, value in given.items()}
    if given.get("resume"):  # go on with the parameters of that run, but for those given now
        earlier = record.load(Path(str(given["resume"])).expanduser())["params"]
        given = {name: value for name, value in earlier.items() if name in declared} | given
    logging.getLogger("papermill").setLevel(logging.INFO if options.get("log_output") else logging.CRITICAL)

    executed, folder, error = _run_once(notebook, path, given, kernel_name, options)
    if folder:
        run = record.load(folder)
        if run["status"] == "running":
            error = _later_rounds(run, folder, executed, notebook, path, given, kernel_name, options)
        for warning in run["warnings"][:10]:
            progress.say(f"warning: {warning}")
        print(*filter(None, [run["finding"], f"report: {folder / 'report.html'}"]), sep="\n", flush=True)
    if error:
        raise RunFailed(error, executed)
    return executed


def _require_current(notebook: Any, path: Path) -> None:
    """Refuse a copy of a shipped notebook whose cells use names that its study no longer has."""
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    study = re.search(r"start_run\(.(\w+)., (?!wb\.)\w+\.Params", code)
    shipped = files.shipped("notebooks") / f"{study and study[1]}.ipynb"
    if shipped.is_file() and notebook.metadata.get("workbench") != nbformat.read(shipped, 4).metadata.workbench:
        raise WorkbenchError(
            f"{path.name} is a copy of an earlier release's notebook: "
            "run workbench init in a new folder, and move your changes into its notebook"
        )


def _later_rounds(
    run: record.Record,
    folder: Path,
    executed: Any,
    notebook: Any,
    path: Path,
    given: Mapping[str, Any],
    kernel_name: str,
    options: Mapping[str, Any],
) -> str | None:
    """Add each round's times to `run`, which is ok only once the last has ended. Gives what went wrong."""
    rounds = run["params"]["rounds"]
    again = {**given, "rounds": 1, "out": str(folder / "rounds"), "resume": None}
    try:
        for number in range(2, rounds + 1):
            run |= {"status": "failed", "error": f"round {number}: interrupted"}  # stored only if that comes true
            progress.say(f"round {number} of {rounds}")
            _, other, error = _run_once(notebook, path, again, kernel_name, {**options, "output_path": None})
            if error or not other:
                run["error"] = f"round {number}: {error or 'it started no run'}"
                return run["error"]
            _add_round(run, record.load(other))
        run |= {"status": "ok", "error": None}
        return None
    finally:
        record.save(folder, run)
        page.write(folder, executed)


def _run_once(
    notebook: Any, path: Path, given: Mapping[str, Any], kernel_name: str, options: Mapping[str, Any]
) -> tuple[Any, Path | None, str | None]:
    """The executed notebook, its run folder if it got as far as making one, and what went wrong."""
    notebook = copy.deepcopy(notebook)
    if given:
        notebook = parameterize_notebook(notebook, dict(given), kernel_name=kernel_name, language="python")
    options = {"kernel_manager_class": OverSockets, **options}
    status = "failed"
    error = None
    with (
        tempfile.NamedTemporaryFile() as handoff,
        _variables({progress.HANDOFF: handoff.name, kernel.NOTEBOOK: str(path.absolute())}),
        _forwarding_signals() as received,
    ):
        try:
            NBClientEngine.execute_notebook(notebook, kernel_name, extra_arguments=list(KERNEL_ARGUMENTS), **options)
            error = _cell_error(notebook)
        except DeadKernelError:
            status, error = "crashed", "the kernel died: a crash in native code, a kill, or no memory left"
        except Exception as failure:
            error = one_line(failure)
        if received and error:
            status = "failed"
            error = f"interrupted by {received[0].name}"
        folder = os.fsdecode(handoff.read())
    if not folder:
        return notebook, None, error
    run = record.load(Path(folder))
    ended_well = run.get("finished") and run["status"] in ("ok", "running")  # running: more rounds are to come
    if (error and ended_well) or (run["status"] == "running" and not ended_well):
        run |= {"status": status, "error": error or "the notebook ended without calling run.finish"}
    if run["status"] == "running":
        run["environment"]["pid"] = os.getpid()  # whose death would leave it so
    record.save(Path(folder), run)
    error = None if run["status"] == "running" else run.get("error")
    page.write(Path(folder), notebook)
    return notebook, Path(folder), error


def _add_round(run: record.Record, other: record.Record) -> None:
    again = record.by_label(other["rows"], run["row_key"])
    for label, row in record.by_label(run["rows"], run["row_key"]).items():
        if (first := record.time_ms(row)) and (ms := record.time_ms(again.get(label, {}))):
            row.setdefault("rounds_ms", [first]).append(ms)


def _failed_cell(notebook: Any) -> tuple[int | None, Mapping[str, Any]]:
    """Its index, and its error output."""
    for index, cell in enumerate(notebook.cells):
        for output in cell.get("outputs", ()):
            if output.output_type == "error" and (output.ename, output.evalue) != ("SystemExit", ""):  # run.stop
                return index, output
    return None, {}


def _cell_error(notebook: Any) -> str | None:
    index, output = _failed_cell(notebook)
    if index is None:
        return None
    if len(output["traceback"]) == 1 and output["ename"] in ("WorkbenchError", "WrongReplay", "Rejected", "Skipped"):
        return one_line(output["evalue"])
    return one_line(f"{output['ename']}: {output['evalue']}".removesuffix(": "))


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
    """`workbench run`: the same execution, in this process's own Python, with no help from papermill's plug-in."""
    from papermill.iorw import load_notebook_node

    try:
        notebook = load_notebook_node(str(path))
    except (OSError, ValueError, nbformat.ValidationError) as error:
        raise WorkbenchError(f"cannot read {path}: {one_line(error)}") from None
    execute(notebook, path, given, "python3", progress_bar=False, kernel_manager_class=OwnPython)
