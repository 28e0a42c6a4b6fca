"""Every run under a folder."""

import os
import platform
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from workbench.core import record
from workbench.core.errors import WorkbenchError
from workbench.core.host import files
from workbench.core.host import settings as host_settings
from workbench.core.record import Record

if TYPE_CHECKING:
    import pandas as pd


def default_root() -> Path:
    return files.project_root() / "outputs"


def read(path: Path) -> Record:
    """A run's record. One that is still open, though its process on this host is gone, has crashed."""
    run = record.load(path)
    here = run["environment"].get("host") == platform.node()
    if run["status"] == "running" and here and not psutil.pid_exists(run["environment"].get("pid", 1)):
        run |= {"status": "crashed", "error": "its process was killed before it could close the record"}
    return run


def own_file(folder: Path, name: str) -> Path:
    """Return a file of a run's folder, and refuse a link that leads out of it."""
    path = folder / name
    if not Path(os.path.realpath(path)).is_relative_to(folder.resolve()):
        raise WorkbenchError(f"{path} is a link to a file outside its run's folder")
    return path


def read_all(root: Path, on_damage: Callable[[str], object], follow_links: bool = True) -> list[tuple[Path, Record]]:
    """Each run's folder and record, oldest first. A damaged one is named and skipped."""
    if not root.is_dir():
        raise WorkbenchError(f"{root} is not a folder of runs")
    runs = []
    for folder in folders(root):
        try:
            run = read(folder if follow_links else own_file(folder, "record.json"))
        except WorkbenchError as error:
            on_damage(f"skipped: {error}")
            continue
        runs.append((folder, run))
    return sorted(runs, key=lambda run: (run[1]["started"], run[0]))


def folders(root: Path) -> Iterator[Path]:
    for folder, children, names in os.walk(root):
        if "record.json" in names:
            children.clear()  # a run's further rounds belong to it
            yield Path(folder)


def load_runs(root: str | Path | None = None) -> "pd.DataFrame":
    """One line for each row of each run, with the run's own facts and its parameters (as `params.<name>`) beside it."""
    import pandas as pd

    lines = []
    for folder, run in read_all(host_settings.find(root) if root else default_root(), warnings.warn):
        facts = {name: run[name] for name in ("study", "started", "implementation", "weights")} | {
            "run": folder.name,
            "run_status": run["status"],
            "device": run["device"].get("name"),
            "mode": run["device"].get("mode"),
            "host": run["environment"].get("host"),
            "commit": run["environment"].get("commit"),
        }
        settings = {f"params.{name}": value for name, value in run["params"].items()} | {"folder": str(folder)}
        for row in run["rows"]:
            lines.append(facts | {"label": record.label(row, run["row_key"])} | row | settings)
    frame = pd.DataFrame(lines)
    return (
        frame.assign(started=pd.to_datetime(frame.started, errors="coerce", format="ISO8601", utc=True))
        if lines
        else frame
    )
