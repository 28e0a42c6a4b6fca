"""Headless execution. It outlives the kernel, so a run that crashes still gets its record closed and its report."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import nbformat
from nbclient.exceptions import DeadKernelError
from papermill.engines import NBClientEngine
from papermill.parameterize import parameterize_notebook

from workbench import kernel, parameters, progress, record, report
from workbench.errors import WorkbenchError, one_line


class RunFailed(WorkbenchError):
    """The notebook did not reach its end."""


def execute(notebook: Any, path: Path, given: Mapping[str, Any], kernel_name: str = "python3", **options: Any) -> Any:
    """Run a notebook with the parameters `given`, and print its finding. `options` are papermill's."""
    given = parameters.check_names(given, parameters.declared(notebook))
    if given.get("resume"):  # go on with the parameters of that run, but for those given now
        earlier = record.load(Path(str(given["resume"])).expanduser())["params"]
        given = {name: value for name, value in earlier.items() if name in parameters.declared(notebook)} | given
    if given:
        notebook = parameterize_notebook(notebook, given, kernel_name=kernel_name, language="python")
    # Without this, the kernel would copy what is written to the terminal into the notebook.
    options["extra_arguments"] = ["--IPKernelApp.capture_fd_output=False", "--IPKernelApp.log_level=ERROR"]

    status, error = "failed", None
    with (
        tempfile.NamedTemporaryFile() as handoff,
        _variables({progress.HANDOFF: handoff.name, kernel.STUDY: path.stem}),
    ):
        try:
            NBClientEngine.execute_notebook(notebook, kernel_name, **options)
            error = _cell_error(notebook)
        except DeadKernelError:
            status, error = (
                "crashed",
                "the kernel died or was stopped: a signal, a crash in native code, or no memory left",
            )
        except KeyboardInterrupt:
            error = "interrupted"
        except Exception as failure:
            error = one_line(failure)
        folder = os.fsdecode(handoff.read())
    if folder:
        error = _close(Path(folder), notebook, status, error)
    if error:
        raise RunFailed(error)
    return notebook


def _close(folder: Path, notebook: Any, status: str, error: str | None) -> str | None:
    run = record.load(folder)
    if run["status"] == "running" or (error and run["status"] == "ok"):
        run |= {"status": status, "error": error or "the notebook ended without calling run.finish"}
        record.save(folder, run)
    report.write(folder, notebook)
    for warning in run["warnings"][:10]:
        progress.say(f"warning: {warning}")
    print(*filter(None, [run["finding"], f"report: {folder / 'report.html'}"]), sep="\n", flush=True)
    return run.get("error")


def _cell_error(notebook: Any) -> str | None:
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            if output.output_type == "error":
                ours = len(output.traceback) == 1 and output.ename in ("WorkbenchError", "WrongReplay")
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


def run_notebook(path: Path, given: Mapping[str, Any]) -> None:
    """`workbench run`: the same execution, with no help from papermill's plug-in."""
    from papermill.iorw import load_notebook_node

    try:
        notebook = load_notebook_node(str(path))
    except (OSError, ValueError, nbformat.ValidationError) as error:
        raise WorkbenchError(f"cannot read {path}: {one_line(error)}") from None
    execute(notebook, path, given, notebook.metadata.get("kernelspec", {}).get("name", "python3"), progress_bar=False)
