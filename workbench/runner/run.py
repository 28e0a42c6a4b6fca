"""One run of a study: its parameters, its device, its rows and its folder."""

import atexit
import contextlib
import dataclasses
import datetime
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from workbench.core import kept, record, rows, session, wording
from workbench.core.check import Check
from workbench.core.errors import RunWarning, WorkbenchError, nearest, one_line
from workbench.core.host import files, hardware, lock, progress, provenance
from workbench.core.record import Row
from workbench.core.result import Result
from workbench.core.roofline import Ceilings
from workbench.core.timing import Timing
from workbench.core.work import Work
from workbench.runner import ports
from workbench.runner.jupyter import kernel
from workbench.runner.jupyter.watcher import START_AGAIN
from workbench.runner.parameters import Params

if TYPE_CHECKING:
    from workbench.core.display import Note, Table

P = TypeVar("P", bound=Params)
R = TypeVar("R", bound=Result)
C = TypeVar("C", bound=contextlib.AbstractContextManager)


class Run(Generic[P]):
    """Every change is on disk before its method returns. A run that has ended never changes."""

    def __init__(self, study: str, params: P, implementation: str, added: Mapping[str, object] | None = None) -> None:
        """`added` holds the parameters that the user added to the notebook, which `params` does not know."""
        now = datetime.datetime.now(datetime.UTC)
        root = params.out or files.project_root() / "outputs"
        self.params = params
        self.folder = root / study / f"{now:%Y%m%dT%H%M%SZ}-{secrets.token_hex(3)}"
        self.device: hardware.Device | None = None
        self.rows: list[Row] = []
        self.summary: dict[str, Any] = {}
        self.work: dict[str, Any] = {}  # what two runs must share to be compared, besides `params.work`
        self._began = time.monotonic()
        self._lock: lock.Lock | None = None
        self._sessions: list[session.Session] = []
        self._held = contextlib.ExitStack()
        self._labels: set[str] = set()
        self._by_cell: dict[str, tuple[str, list[Row]]] = {}  # each cell's latest execution, and the rows that it added
        self._cell_rows: list[Row] = []
        self._writer = record.Writer(self.folder)
        unset = Params.model_fields.keys() - params.model_fields_set
        settings = params.model_dump(mode="json", by_alias=True, exclude=unset) | dict(added or {})
        self.record: record.Record = {
            "schema": record.SCHEMA,
            "study": study,
            "id": self.folder.name,
            "started": now.isoformat(timespec="milliseconds"),
            "status": "running",
            "finding": None,
            "params": settings,
            "device": {"kind": None, "name": None, "mode": "none", "facts": {}},
            "implementation": implementation,
            "weights": wording.SYNTHETIC if params.study else wording.USERS,
            "source": provenance.without_secrets(kernel.source(), settings),
            "environment": record.environment(),
            "summary": self.summary,
            "row_key": list(params.row_key),
            "rows": self.rows,
            "warnings": [],
        }
        self.save()

    # The device.

    def open_session(self, framework: str | None = None, **options: Any) -> session.Session:
        """Open the run's device. The session is closed when the run ends."""
        self.require_open()
        return self.adopt(session.open_session(self.params.device, framework, **options))

    def adopt(self, opened: session.Session) -> session.Session:
        """Make a session that was opened elsewhere, as by a port, the run's own."""
        self.use_device(opened.device)
        self._sessions.append(opened)
        return opened

    def closing(self, held: C) -> C:
        """Enter a context, and leave it when the run gives back its device."""
        self._held.enter_context(held)
        return held

    def claim(self, kinds: Sequence[str] = hardware.KINDS) -> hardware.Device:
        """Lock the run's device without opening it, for workers or a port that open it themselves."""
        self.use_device(hardware.resolve(self.params.device, kinds))
        return self.hold()

    def hold(self) -> hardware.Device:
        """Make sure of the lock, which an interrupt gives back."""
        self.require_open()
        if self.device is None:
            return self.claim()
        self._lock = lock.acquire(self.device.lock_key) if self.device.mode == "real" else None
        return self.device

    def use_device(self, device: hardware.Device) -> None:
        self.require_open()
        if self.device is None and self.params.device == "auto" and device.mode != "none":
            progress.say(f"device=auto took {device.spec}: {device.name}")
        self.device = device
        self.record["device"] = dataclasses.asdict(device)
        self.save()

    def close(self) -> None:
        """Give back the device."""
        self._lock = None
        self._held.close()
        while self._sessions:
            opened = self._sessions.pop()
            opened.advice = START_AGAIN
            opened.close()

    # What is recorded.

    def use_checkpoint(self, path: Path, parts: Sequence[Path]) -> None:
        """Say that the weights are real ones, held in the files `parts`."""
        self.require_open()
        self.record["weights"] = f"checkpoint {path} (fingerprint {files.fingerprint(parts)})"
        self.save()

    def add(self, result: R, **labels: object) -> R:
        """Record the result of a call, and return it. `labels` name its rows, which replace any of the same names.

        >>> run.add(wb.measure(model, x), batch=8)
        """
        self.require_open()
        if not isinstance(result, Result):
            raise WorkbenchError(
                f"run.add takes the result of a call such as wb.measure, not a {type(result).__name__}"
            )
        if kernel.is_of_an_earlier_run(result.about.when):
            raise WorkbenchError("this result is from an earlier run: run the cell that makes it again")
        labels = record.plain(labels)
        self.note(result, labels)
        self._forget_cell()
        shared = {} if result.axes else {"model": result.about.model}
        added = [shared | row | labels for row in result.rows()]
        for row in added[1:] if not result.axes else ():  # a layer is of its port's variant
            row.setdefault("variant", added[0].get("variant"))
        names = [*result.axes, *(name for name, value in labels.items() if not isinstance(value, list | dict))]
        if not result.axes and not self.params.row_key:
            names = ["model", "variant", *names]
        names += [name for name in ("role", "tap") if any(name in row for row in added)]
        is_named = bool(labels or result.axes or self.params.row_key)
        self._cell_rows += self.add_named(added, names, replace=is_named)
        return result

    def note(self, result: Result, labels: Row | None = None) -> None:
        """Record all of a result but its rows. A sweep's headline does not replace a measurement's."""
        device = result.about.device
        if device.mode != "none" and (self.device is None or self.device.mode == "none"):
            self.device = device
            self.record["device"] = dataclasses.asdict(device)
        elif device.mode != "none" and self.device and device.name != self.device.name and not result.axes:
            raise WorkbenchError(f"this run is on {self.device.name}, and the result is of {device.name}")
        summary = record.plain(result.summary())
        if "headline" in summary:
            summary["headline"] |= ({} if result.axes else {"model": result.about.model}) | (labels or {})
        self.summary.update(summary | self.summary if result.axes else summary)
        self.work |= result.identity()
        for name, content in result.files().items():
            self.write_file(name, content)
        self.save()

    def _forget_cell(self) -> None:
        """Drop the rows that the running cell added when it last ran."""
        cell, execution = kernel.running_cell()
        earlier, self._cell_rows = self._by_cell.get(cell, (execution, []))
        if earlier != execution:
            self._drop(self._cell_rows, measured_again=True)
            self._cell_rows = []
        self._by_cell[cell] = (execution, self._cell_rows)

    def add_measurement(
        self,
        timing: Timing | None = None,
        work: Work | None = None,
        check: Check | None = None,
        *,
        ceilings: Ceilings | str | None = None,
        numerics: str = "native",
        keep: object = None,
        **fields: object,
    ) -> Row:
        """Add the row that `make_row` gives."""
        self.require_open()
        if timing and timing.taken_at and timing.taken_at < self._began and kernel.interactive():
            raise WorkbenchError("this timing is older than the run: run the cell that calls wb.time_replays again")
        row = rows.make_row(timing, work, check, ceilings=ceilings, numerics=numerics, keep=keep, **fields)
        return self.add_row(**row)

    def add_row(self, **fields: Any) -> Row:
        """Add a row, in place of an earlier one with the same key. Its `warnings` move to the run's."""
        return self.add_rows([fields])[0]

    def add_rows(self, rows: Iterable[Mapping[str, Any]]) -> list[Row]:
        return self.add_named(rows, ())

    def add_named(self, rows: Iterable[Mapping[str, Any]], names: Sequence[str], replace: bool = True) -> list[Row]:
        """Add rows that the fields `names` tell apart, beside those of the study's own key."""
        self.require_open()
        key = list(dict.fromkeys([*self.record["row_key"], *names]))
        self.record["row_key"] = sorted(key, key=lambda name: name in ("role", "tap"))
        has_key = bool(names or self.params.row_key)
        added = [self._take(record.plain(row), replace and has_key) for row in rows]
        self._writer.save_added(self._stamped())
        return added

    def _take(self, row: Row, replace: bool) -> Row:
        if row.setdefault("status", "ok") not in record.ROW_STATUSES:
            raise WorkbenchError(f"unknown row status {row['status']!r}: {nearest(row['status'], record.ROW_STATUSES)}")
        row = rows.without_false_times(row, self.device)
        label = self.label_of(row)
        if replace and label and label in self._labels:
            self._drop([old for old in self.rows if self.label_of(old) == label], measured_again="warnings" in row)
        self._labels.add(label)
        for warning in row.pop("warnings", None) or ():
            self._keep(RunWarning(RunWarning.kind_of(warning), f"{label}: {warning}" if label else warning, label))
        if isinstance(row.get("outputs"), kept.Outputs):
            self.keep_outputs(label or "outputs", row.pop("outputs"))
        self.rows.append(row)
        return row

    def _drop(self, old: Sequence[Row], measured_again: bool) -> None:
        gone = set(map(id, old))
        self.rows[:] = [row for row in self.rows if id(row) not in gone]
        if measured_again:  # the old warnings were about the old samples
            labels = set(map(self.label_of, old))
            self.record["warnings"] = [x for x in self.record["warnings"] if getattr(x, "row", None) not in labels]

    def label_of(self, row: Mapping[str, Any]) -> str:
        return record.label(row, self.record["row_key"])

    def warn(self, text: str, kind: str | None = None) -> None:
        self.require_open()
        self._keep(RunWarning(kind or RunWarning.kind_of(text), text))
        self.save()

    def _keep(self, warning: RunWarning) -> None:
        if warning not in self.record["warnings"]:
            self.record["warnings"].append(warning)

    def write_file(self, name: str, content: str | bytes) -> Path:
        """Put a file in the run's folder."""
        self.require_open()
        files.write_atomic(self.folder / name, content)
        return self.folder / name

    def keep_outputs(self, label: str, outputs: object, computed_in: str | None = None) -> None:
        """Keep a tree of tensors, so that `compare` can tell whether a later run's answers under `label` changed.

        `computed_in` names a narrower format that float32 outputs were computed in, whose rounding is no change.
        A tensor of over 65,536 values is sampled. The mock computes only zeros, so nothing of it is kept.
        """
        self.require_open()
        if self.device is not None and self.device.mode == "mock":
            return
        tensors = kept.take(outputs, computed_in)
        if not tensors:
            self.warn(f"{label}: no output was kept, since the outputs hold no tensor", "not_kept")
            return
        self.record.setdefault("outputs", {})[str(label)] = kept.save(self.folder, str(label), tensors)
        self.save()

    def table(self, *columns: str) -> "Table":
        """The rows as a DataFrame: the columns named, or all but the samples."""
        from workbench.core import display

        display.refuse_misspelt(columns, self.rows)
        frame = display.table(self.rows, *columns)
        frame.attrs["row_key"] = self.record["row_key"]
        return frame

    def save(self) -> None:
        """Store what was changed by hand in `record`, `summary`, `work` or a row."""
        self.require_open()
        self._writer.save(self._stamped())

    def _stamped(self) -> record.Record:
        shared = {name: value for name, value in self.record["params"].items() if name in self.params.work}
        self.record["work"] = shared | self.work
        return self.record

    # The end.

    def require_open(self) -> None:
        """Refuse to go on with a run that has ended."""
        if self.record.get("finished"):
            raise WorkbenchError(f"this run has finished, and does not change: {START_AGAIN}")
        if self.record["status"] != "running":
            raise WorkbenchError(f"this run is over ({self.record['error']}): {START_AGAIN}")

    def finish(self, finding: str, **summary: Any) -> "Note":
        """Close the device, store the finding and write the report. Raises if a row is wrong, or did not end."""
        from workbench.core import display

        self.require_open()
        self.close()
        self.summary.update(summary)
        error = self._failure()
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        ending = {"finding": finding, "status": "failed" if error else "ok", "error": error, "finished": now}
        if not error and self.params.rounds > 1 and kernel.headless():  # the engine says ok after the last
            ending |= {"status": "running", "error": f"only the first of its {self.params.rounds} rounds has ended"}
        self._writer.save(self._stamped() | ending)  # first, so that a full disk leaves the run open
        self.record |= ending
        if not kernel.headless():  # there the engine writes it, with this cell too
            self.write_report()
            kernel.link("report", self.folder / "report.html")
        if error:
            kernel.show(display.Note(finding))
            raise WorkbenchError(error)
        return display.Note(finding)

    def stop(self, finding: str, **summary: Any) -> NoReturn:
        """Finish the run here, as a dry run does. No later cell runs, and a script exits with the status 0."""
        kernel.stop(self.finish(finding, **summary))

    def _failure(self) -> str | None:
        failed = record.failed(self.rows)
        if not failed:
            return None
        first = failed[0]
        text = f"{len(failed)} of {len(self.rows)} rows failed; "
        text += f"{self.label_of(first) or 'the first'} has the status {first['status']}"
        if first.get("reason"):
            text += f": {first['reason']}"
        return one_line(text)

    def abandon(self, reason: str = "the run was left unfinished") -> None:
        """The notebook was started again, its start failed, or the process is ending."""
        self.close()
        if self.record["status"] != "running" or kernel.headless():  # the engine knows better what went wrong
            return
        self.record |= {"status": "failed", "error": reason}
        if self.folder.exists():
            with contextlib.suppress(WorkbenchError):
                self._writer.save(self._stamped())
                self.write_report()

    def write_report(self) -> None:
        from workbench.report import page

        try:
            page.write(self.folder, kernel.cells_that_ran())
        except WorkbenchError as error:
            self.record |= {"status": "failed", "error": self.record.get("error") or str(error)}
            raise

    def __repr__(self) -> str:
        return f"{self.record['study']} run {self.folder.name}: {self.record['status']}, {len(self.rows)} rows"

    def _repr_html_(self) -> str:
        from workbench.core import display

        facts = f"{wording.who(self.record)}, on {wording.where(self.record)}, with {wording.weights(self.record)}"
        return display.Hint(f"{self!r} ({facts}).")._repr_html_() + (display.html_table(self.rows) if self.rows else "")


def start_run(study: str, params: type[P] = Params, values: Mapping[str, Any] | None = None) -> Run[P]:  # type: ignore[assignment]
    """Check the parameters in `values` (a notebook's `globals()`), and make the run's folder.

    >>> run = wb.start_run("my_model")
    >>> result = run.add(wb.measure(model, x))
    >>> run.finish(result.sentence())
    """
    kernel.begin()  # first, so that cells below a start that fails cannot go on with the run before
    given = kernel.parameters(values or {}, list(params.model_fields))
    parsed = params.parse(given.known)
    run = Run(study, parsed, _implementation(parsed), given.added)
    kernel.attach(run, given.known)
    atexit.register(run.abandon)
    if parsed.rounds > 1 and not kernel.headless():
        run.warn(f"rounds={parsed.rounds} needs papermill or workbench run; this is one round", "parameter")
    return run


def _implementation(params: Params) -> str:
    if params.port:
        return ports.describe(params.port) if ":" in params.port else params.port
    return wording.BUILTIN if params.study else provenance.implementation(kernel.source())
