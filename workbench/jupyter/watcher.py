"""What happens around each cell once a run has started."""

from pathlib import Path
from typing import Any, Protocol

from workbench import session, wording
from workbench.errors import one_line
from workbench.jupyter.cells import Leftovers
from workbench.record import Record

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
            from workbench.jupyter.transcript import Transcript

            self.transcript = Transcript(shell)
        self.leftovers = Leftovers()
        self.run: Watched | None = None
        self.starting = False  # the cell that is running called start_run
        self.reported = False
        self.shown: set[int] = set()  # the warnings, by identity: a row that is measured again warns again
        shell.events.register("pre_run_cell", self.before_cell)
        shell.events.register("post_run_cell", self.after_cell)

    def begin(self) -> None:
        if self.run:
            self.run.abandon()
        self.run = None
        self.starting = True
        self.leftovers.start(self.shell.history_manager.input_hist_parsed[-1])

    def follow(self, run: Watched) -> None:
        self.run = run
        self.reported = False
        self.shown = set()
        if self.transcript:
            self.transcript.restart()

    def before_cell(self, info: Any) -> None:
        self.leftovers.before(self.shell.transform_cell(info.raw_cell))

    def after_cell(self, result: Any) -> None:
        error = result and (result.error_before_exec or result.error_in_exec)
        starting = self.starting
        self.starting = False
        self.leftovers.after(succeeded=not error)
        if error and (self.headless or isinstance(error, KeyboardInterrupt)):  # any other leaves the device open
            if self.run:
                self.run.close()
            session.close_all()
        if self.run is None:
            return
        if error and starting:
            self.run.abandon(f"its start failed: {one_line(error, 300)}")
        self._show_warnings(self.run.record["warnings"])
        if self.transcript and self.run.record.get("finished") and not self.reported:  # now with this cell's output
            self.reported = True
            self.run.write_report()

    def _show_warnings(self, warnings: list[str]) -> None:
        from IPython.display import display

        from workbench.display import Caution

        new = [warning for warning in warnings if id(warning) not in self.shown]
        self.shown = set(map(id, warnings))
        for warning in new[:MOST_WARNINGS]:
            display(Caution(f"Warning: {warning}."))
        if len(new) > MOST_WARNINGS:
            rest = wording.plural(len(new) - MOST_WARNINGS, "more warning")
            display(Caution(f'{rest}: see run.record["warnings"], or the head of the report.'))
