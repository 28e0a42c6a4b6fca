"""What happens around each cell once a run has started. docs/running.md lists the rules."""

import datetime
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from workbench.core import session, wording
from workbench.core.errors import one_line
from workbench.core.record import Record
from workbench.core.result import Result
from workbench.runner import imports
from workbench.runner.jupyter import cells

START_AGAIN = "to measure again, run the cell that calls wb.start_run, and then the cells below it"
MOST_WARNINGS = 6  # under one cell; the report's head lists them all


class Watched(Protocol):
    """What the watcher needs of a run."""

    folder: Path
    record: Record

    def close(self) -> None: ...

    def abandon(self, reason: str = ...) -> None: ...

    def write_report(self) -> None: ...


class Watcher:
    def __init__(self, shell: Any, headless: bool) -> None:
        self.shell = shell
        self.headless = headless
        self.transcript = None
        if not headless:  # there the engine has the cells, and nbformat would take a second to import
            from workbench.runner.jupyter.transcript import Transcript

            self.transcript = Transcript(shell)
        self.run: Watched | None = None
        self.starting = False  # the cell that is running called start_run
        self.parameters: Mapping[str, Any] = {}  # the kernel's variables that the run took
        self.cells: set[str] = set()  # those that ran as a part of it
        self.earlier: tuple[datetime.datetime, datetime.datetime] | None = None  # when the runs before it lived
        self.reported = False
        self.shown: set[int] = set()  # the warnings, by identity: a row that is measured again warns again
        shell.events.register("post_run_cell", self.after_cell)
        if not headless:
            imports.reload_edited(shell)
            shell.events.register("pre_run_cell", lambda _: imports.reload_edited(shell))

    def begin(self) -> None:
        if self.run:
            self.run.abandon()
            first = self.earlier[0] if self.earlier else datetime.datetime.fromisoformat(self.run.record["started"])
            self.earlier = first, datetime.datetime.now(datetime.UTC)
        self.run = None
        self.starting = True

    def follow(self, run: Watched, parameters: Mapping[str, Any]) -> None:
        self.parameters = parameters
        self.run = run
        self.cells = set()
        self.reported = False
        self.shown = set()
        if self.transcript:
            self.transcript.restart()

    def after_cell(self, result: Any) -> None:
        error = result and (result.error_before_exec or result.error_in_exec)
        starting = self.starting
        self.starting = False
        if not self.headless:
            imports.note_loaded()
        if error and (self.headless or isinstance(error, KeyboardInterrupt)):  # any other leaves the device open
            if self.run:
                self.run.close()
            session.close_all()
        if self.run is None:
            return
        if error and starting:
            self.run.abandon(f"its start failed: {one_line(error, 300)}")
        if result and not (error or self.headless):
            self._show_cautions(self.run.record, result.info, starting)
        self._show_warnings(self.run.record["warnings"], result and result.result)
        if self.transcript and self.run.record.get("finished") and not self.reported:  # now with this cell's output
            self.reported = True
            self.run.write_report()

    def _show_cautions(self, run: Record, info: Any, starting: bool) -> None:
        """Say so if the cell belongs to a run that has finished, or sets a parameter too late."""
        cell = info.cell_id or info.raw_cell
        if not self.reported and not starting:
            self.cells.add(cell)
        elif cell in self.cells:
            subject = run["summary"].get("model") or run["study"]
            _caution(f"This cell shows the finished run {run['id']}, of {subject}: {START_AGAIN}.")
        if run["status"] != "running" or starting:
            return
        for name in sorted(cells.constants(self.shell.transform_cell(info.raw_cell)) & self.parameters.keys()):
            if repr(self.shell.user_ns.get(name)) != repr(self.parameters[name]):
                _caution(f"The new {name} will not take effect until the cell that calls wb.start_run runs again.")

    def _show_warnings(self, warnings: list[str], result: Any) -> None:
        """Show the run's new warnings, but for those that the cell's own result has shown."""
        own = tuple(result.warnings) if isinstance(result, Result) else ()
        new = [warning for warning in warnings if id(warning) not in self.shown and not warning.endswith(own)]
        self.shown = set(map(id, warnings))
        for warning in new[:MOST_WARNINGS]:
            _caution(f"Warning: {warning}.")
        if len(new) > MOST_WARNINGS:
            rest = wording.plural(len(new) - MOST_WARNINGS, "more warning")
            _caution(f'{rest}: see run.record["warnings"], or the head of the report.')


def _caution(text: str) -> None:
    from IPython.display import display

    from workbench.core.display import Caution

    display(Caution(text))
