"""One run of a study: its parameters, its device, its rows and its folder."""

import atexit
import contextlib
import dataclasses
import datetime
import secrets
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from workbench import files, hardware, lock, ports, progress, record, session
from workbench.errors import WorkbenchError, nearest, one_line
from workbench.jupyter import kernel
from workbench.parameters import Params
from workbench.record import Row

if TYPE_CHECKING:
    from workbench.display import Note, Table

P = TypeVar("P", bound=Params)
# What only a real device, computing in the row's own format, may report.
TIMES = """median_ms p50_ms p90_ms p95_ms min_ms mean_ms ci_low_ms ci_high_ms device_median_ms first_call_ms compile_ms
capture_ms us ms_per_tick samples_ms device_samples_ms x_floor effective_gbs""".split()


class Run(Generic[P]):
    """Every change is on disk before its method returns."""

    def __init__(self, study: str, params: P, implementation: str) -> None:
        now = datetime.datetime.now(datetime.UTC)
        root = params.out or files.project_root() / "outputs"
        self.params, self.folder = params, root / study / f"{now:%Y%m%dT%H%M%SZ}-{secrets.token_hex(3)}"
        self.device: hardware.Device | None = None
        self.rows: list[Row] = []
        self.summary: dict[str, Any] = {}
        self.work: dict[str, Any] = {}  # what two runs must share to be compared, besides `params.work`
        self._lock: lock.Lock | None = None
        self._sessions: list[session.Session] = []
        self.record: record.Record = {
            "schema": record.SCHEMA,
            "study": study,
            "id": self.folder.name,
            "started": now.isoformat(timespec="milliseconds"),
            "status": "running",
            "finding": None,
            "params": params.model_dump(
                mode="json", by_alias=True, exclude=Params.model_fields.keys() - params.model_fields_set
            ),
            "device": {"kind": None, "name": None, "mode": "none", "facts": {}},
            "implementation": implementation,
            "weights": "synthetic",
            "environment": record.environment(),
            "summary": self.summary,
            "row_key": params.row_key,
            "rows": self.rows,
            "warnings": [],
        }
        self.save()

    def open_session(self, framework: str | None = None, **options: Any) -> session.Session:
        """Open the run's device. The session is closed when the run finishes."""
        return self.adopt(session.open_session(self.params.device, framework, **options))

    def adopt(self, opened: session.Session) -> session.Session:
        """Make a session that was opened elsewhere, as by a port, the run's own."""
        self.use_device(opened.device)
        self._sessions.append(opened)
        return opened

    def claim(self, kinds: Sequence[str] = hardware.KINDS) -> hardware.Device:
        """Lock the run's device without opening it, for workers or a port that open it themselves."""
        self.use_device(hardware.resolve(self.params.device, kinds))
        return self.hold()

    def hold(self) -> hardware.Device:
        """Make sure of the lock, which an interrupt gives back."""
        if self.device is None:
            return self.claim()
        self._lock = lock.acquire(self.device.lock_key) if self.device.mode == "real" else None
        return self.device

    def use_device(self, device: hardware.Device) -> None:
        if self.device is None and self.params.device == "auto" and device.mode != "none":
            progress.say(f"device=auto took {device.spec}: {device.name}")
        self.device = device
        self.record["device"] = dataclasses.asdict(device)
        self.save()

    def use_checkpoint(self, path: Path, parts: Sequence[Path]) -> None:
        """Say that the weights are real ones, held in the files `parts`."""
        self.record["weights"] = f"checkpoint {path} (fingerprint {files.fingerprint(parts)})"
        self.save()

    def add_row(self, **fields: Any) -> Row:
        """Add a row, in place of an earlier one with the same key. Its `warnings` move to the run's."""
        return self.add_rows([fields])[0]

    def add_rows(self, rows: Iterable[Mapping[str, Any]]) -> list[Row]:
        added = [self._take(record.plain(row)) for row in rows]
        self.save()
        return added

    def _take(self, row: Row) -> Row:
        if row.setdefault("status", "ok") not in record.ROW_STATUSES:
            raise WorkbenchError(f"unknown row status {row['status']!r}: {nearest(row['status'], record.ROW_STATUSES)}")
        if row.get("numerics") == "emulated" or (self.device and self.device.mode != "real"):
            row |= {name: None for name in TIMES if name in row}
        label = self.label_of(row)
        for warning in row.pop("warnings", None) or ():
            self.record["warnings"].append(f"{label}: {warning}" if label else warning)
        if label:
            self.rows[:] = [old for old in self.rows if self.label_of(old) != label]
        self.rows.append(row)
        return row

    def label_of(self, row: Mapping[str, Any]) -> str:
        return record.label(row, self.params.row_key)

    def warn(self, text: str) -> None:
        self.record["warnings"].append(text)
        self.save()

    def table(self, *columns: str) -> "Table":
        """The rows as a DataFrame: the columns named, or all but the samples."""
        from workbench import display

        return display.table(self.rows, *columns)

    def save(self) -> None:
        self.record["warnings"] = list(dict.fromkeys(self.record["warnings"]))
        self.record["work"] = {k: v for k, v in self.record["params"].items() if k in self.params.work} | self.work
        record.save(self.folder, self.record)

    def close(self) -> None:
        """Give back the device."""
        self._lock = None
        while self._sessions:
            self._sessions.pop().close()

    def abandon(self) -> None:
        """The notebook was started again, or the process is ending."""
        self.close()
        if self.record["status"] == "running" and not kernel.headless() and self.folder.exists():
            self.record |= {"status": "failed", "error": "the run was left unfinished"}
            with contextlib.suppress(WorkbenchError):
                self.save()
                self.write_report()

    def write_report(self) -> None:
        from workbench.results import report

        report.write(self.folder, kernel.cells_that_ran())

    def finish(self, finding: str, **summary: Any) -> "Note":
        """Close the device, store the finding and write the report. Raises if a row is wrong, or did not end."""
        from workbench import display

        self.close()
        self.summary.update(summary)
        bad = [row for row in self.rows if row["status"] in record.FAILING]
        self.record |= {"finding": finding, "status": "failed" if bad else "ok", "error": None}
        self.record["finished"] = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        if bad:
            first = f"{self.label_of(bad[0]) or 'the first'} has the status {bad[0]['status']}"
            reason = f": {bad[0]['reason']}" if bad[0].get("reason") else ""
            self.record["error"] = one_line(f"{len(bad)} of {len(self.rows)} rows failed; {first}{reason}")
        self.save()
        if not kernel.headless():  # there the engine writes it, with this cell too
            self.write_report()
            progress.say(f"report: {self.folder / 'report.html'}")
        if bad:
            raise WorkbenchError(self.record["error"])
        return display.Note(finding)

    def __repr__(self) -> str:
        return f"{self.record['study']} run {self.folder.name}: {self.record['status']}, {len(self.rows)} rows"


def start_run(study: str, params: type[P] = Params, values: Mapping[str, Any] | None = None) -> Run[P]:  # type: ignore[assignment]
    """Check the parameters in `values` (a notebook's `globals()`), and make the run's folder."""
    parsed = params.parse(values or {})
    implementation = ports.describe(parsed.port) if parsed.port is None or ":" in parsed.port else parsed.port
    run = Run(kernel.study_name() or study, parsed, implementation)
    kernel.attach(run)
    atexit.register(run.abandon)
    if parsed.rounds > 1 and not kernel.headless():
        run.warn(f"rounds={parsed.rounds} needs papermill or workbench run; this is one round")
    return run
