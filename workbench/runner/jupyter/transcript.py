"""The cells that an interactive kernel has run, with their outputs. The notebook on disk may be unsaved, or stale."""

import contextlib
import json
from pathlib import Path
from typing import Any

import nbformat

from workbench.core.host import files, progress
from workbench.core.record import Record
from workbench.runner.jupyter.cells import names

OUTPUTS = ("stream", "display_data", "execute_result", "error")


class Transcript:
    def __init__(self, shell: Any) -> None:
        self.kernel = shell.kernel
        self.cells: dict[str, Any] = {}  # by cell id: its latest execution
        self.requests: dict[str, Any] = {}  # the same cells, by the id of the message that ran them
        shell.events.register("pre_run_cell", self.begin_cell)
        # Every kind of output passes through here, and no public hook sees them all.
        send = self.kernel.session.send

        def send_and_keep(*args: Any, **options: Any) -> Any:
            message = send(*args, **options)
            cell = message and self.requests.get(message["parent_header"].get("msg_id"))
            if (
                cell
                and message["header"]["msg_type"] in OUTPUTS
                and progress.MARK not in message["content"].get("metadata", {})
            ):
                cell.outputs.append({"output_type": message["header"]["msg_type"], **_saved(message["content"])})
            return message

        self.kernel.session.send = send_and_keep

    def restart(self) -> None:
        self.cells = {}
        self.requests = {}
        self.begin_cell()

    def begin_cell(self, *_: object) -> None:
        request = self.kernel.get_parent()
        for deleted in request["metadata"].get("deletedCells", ()):  # JupyterLab names them with the next request
            self.cells.pop(deleted, None)
        cell = nbformat.v4.new_code_cell(request["content"].get("code", ""))
        cell.id = request["metadata"].get("cellId") or cell.id
        cell.execution_count = len(self.requests) + 1
        self.cells[cell.id] = self.requests[request["header"]["msg_id"]] = cell

    def notebook(self, path: Path | None, run: Record) -> dict[str, Any]:
        """The saved notebook's prose and order, with the code and outputs that really ran."""
        saved = nbformat.v4.new_notebook()
        with contextlib.suppress(KeyError, OSError, ValueError):
            saved = nbformat.read(path or files.catalogue("notebooks", "*.ipynb")[run["study"]], 4)
        cells = []
        for cell in saved.cells:
            if "parameters" in cell.metadata.get("tags", ()):  # it ran before the run began
                values = "\n".join(f"{name} = {value!r}" for name, value in run["params"].items())
                cells.append(nbformat.v4.new_code_cell(values, metadata=cell.metadata))
            elif cell.get("id") in self.cells:
                self.cells[cell.id].metadata = cell.metadata
                cells.append(self.cells[cell.id])
            elif cell.cell_type == "code":
                cells.append(nbformat.v4.new_code_cell(""))  # not run: it only marks where the report may end
            else:
                cells.append(cell)
        place = len(cells)
        for cell in self.cells.values():  # a cell that is not saved yet goes after the one that ran before it
            if not any(cell is known for known in cells):
                if _failed(cell) and run["status"] == "ok":  # scratch work, which had no part in the result
                    continue
                cells.insert(place, cell)
            place = 1 + next(i for i, known in enumerate(cells) if known is cell)
        return {**saved, "nbformat_minor": max(saved.nbformat_minor, 5), "cells": _without_outdated(cells)}


def _without_outdated(cells: list[Any]) -> list[Any]:
    """Drop the outputs of each cell that ran before a cell above it, whose results it reads, last did.

    A cell that reads `run` may change its rows, so it counts as setting it.
    """
    set_at: dict[str, float] = {}
    current = []
    for cell in cells:
        if count := cell.get("execution_count"):
            used = names(cell.source)
            newest = max((set_at.get(name, 0) for name in used.reads), default=0)
            if newest > count:
                cell = nbformat.from_dict({**cell, "outputs": [_outdated()] if cell.outputs else []})
            set_at |= dict.fromkeys(used.sets | (used.reads & {"run"}), max(count, newest))
        current.append(cell)
    return current


def _outdated() -> dict[str, Any]:
    text = "Not shown: this cell ran before the values that it reads were computed again."
    return {"output_type": "display_data", "data": {"text/plain": text}, "metadata": {}}


def _failed(cell: Any) -> bool:
    return any(output["output_type"] == "error" for output in cell.outputs)


def _saved(content: dict[str, Any]) -> dict[str, Any]:
    """A message's content as a notebook stores it: images in base64."""
    from jupyter_client.jsonutil import json_default

    return json.loads(json.dumps({k: v for k, v in content.items() if k != "transient"}, default=json_default))
