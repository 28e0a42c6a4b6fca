"""Which two runs to compare, from what the user typed or left out."""

from pathlib import Path

from workbench.core import record, wording
from workbench.core.errors import WorkbenchError
from workbench.core.record import Record
from workbench.report import comparable, compare, runs

SHORTEST_ID = 6  # the random end of a run's id


def choose(a: Path | None, b: Path | None, root: Path) -> tuple[Path, Path]:
    """By default B is the newest run under `root`, and A the last `ok` one before it that is like it."""
    if a is not None:
        a = locate(a, root)
    b = _newest(root, but=a) if b is None else locate(b, root)
    return a or _last_like(b, root), b


def locate(typed: Path, root: Path) -> Path:
    """A path that exists, or else a run's id, or an end of one, under `root`."""
    path = typed.expanduser()
    is_site_report = path.suffix == ".html" and not (path.parent / "record.json").exists()
    if path.exists() and not is_site_report:
        return path
    word = path.parent.name if path.name in ("report.html", "record.json") else path.name.removesuffix(".html")
    folders = list(runs.folders(root))
    found = [folder for folder in folders if folder.name == word]
    if not found and len(word) >= SHORTEST_ID:
        found = [folder for folder in folders if _is_named(folder.name, word)]
    if len(found) > 1:
        raise WorkbenchError(f"{word} fits several runs: {wording.some(map(str, found))}")
    if not found:
        raise WorkbenchError(f"{typed} is neither a run's folder or report, nor the id of a run under {root}")
    return found[0]


def _is_named(run_id: str, word: str) -> bool:
    return run_id.startswith(word) or run_id.endswith(word) or (len(run_id) >= SHORTEST_ID and word.endswith(run_id))


def _measurements(root: Path) -> list[tuple[Path, Record]]:
    found = runs.read_all(root, lambda _: None) if root.is_dir() else []
    return [(folder, run) for folder, run in found if run["study"] != "compare"]


def _newest(root: Path, but: Path | None) -> Path:
    for folder, _ in reversed(_measurements(root)):
        if but is None or folder.resolve() not in (but.resolve(), but.resolve().parent):
            return folder
    raise WorkbenchError(f"there is no run under {root} to take as b: give the two runs to compare as a and b")


def _last_like(path: Path, root: Path) -> Path:
    b = compare.read(path)
    started = b.get("started")
    own = Path(b.get("folder", path)).resolve()
    candidates = _measurements(root)
    if "folder" in b and root.resolve() not in own.parents:
        candidates = sorted(candidates + _measurements(own.parent), key=lambda found: found[1]["started"])
    alike = []
    for folder, run in candidates:
        is_earlier = folder.resolve() != own and (not started or run["started"] <= started)
        if is_earlier and run["status"] == "ok" and not comparable.differences(run, b):
            alike.append((folder, run))
    if not alike:
        raise WorkbenchError(f"no earlier run under {root} is like {path.name}: give the one to compare it with as a")
    sharing = [folder for folder, run in alike if _share_a_time(run, b)]
    return sharing[-1] if sharing else alike[-1][0]


def _share_a_time(a: Record, b: Record) -> bool:
    return any(pair.a and pair.b and record.time_ms(pair.a) for pair in comparable.pairs(a, b))
