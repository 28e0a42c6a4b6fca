"""The rows of an earlier run, which a sweep does not measure again."""

import json
import os
from pathlib import Path
from typing import Any

from workbench.core import record
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.record import Record, Row
from workbench.runner.run import Run

FREE = ("out", "resume", "budget_s", "timeout_s", "rounds", "device")  # parameters that change no result


def rows_of(given: str | os.PathLike[str] | None, run: Run[Any] | None) -> list[Row]:
    """Read a run's rows, by default those that the parameter `resume` names, once it is clear that they fit `run`."""
    given = given or (getattr(run.params, "resume", None) if run else None)
    if not given:
        return []
    folder = Path(given).expanduser()
    earlier = record.load(folder)
    if run and earlier["rows"]:
        _require_same(earlier, run, folder)
        _take_over(earlier, run)
    return earlier["rows"]


def _conditions(stored: Record, run: Run[Any]) -> dict[str, Any]:
    device = stored["device"]
    found = {name: stored.get(name) for name in ("study", "weights")}
    found["device"] = None if device.get("kind") == "tt" else device.get("name")  # a card's is known once it is open
    found |= {"device kind": device.get("kind"), "device mode": device.get("mode")}
    free = (*FREE, *run.params.free_on_resume)
    return found | {name: value for name, value in stored["params"].items() if name not in free}


def _require_same(earlier: Record, run: Run[Any], folder: Path) -> None:
    run.hold()
    then, now = _conditions(earlier, run), _conditions(run.record, run)
    if "source" not in earlier and not run.params.study:  # such a record called a user's weights synthetic
        del then["weights"]
    for name in now:
        if then.get(name, now[name]) != now[name]:
            raise WorkbenchError(
                f"cannot resume {folder}: its {name} was {json.dumps(then[name])}, not {json.dumps(now[name])}"
            )


def _take_over(earlier: Record, run: Run[Any]) -> None:
    if earlier["implementation"] != run.record["implementation"]:  # a mended port is the usual reason to resume
        run.warn(f"the resumed rows are of {earlier['implementation']}", "resumed")
    if not run.rows:  # if no row is missing, no worker will say what the device is
        run.record["device"] = earlier["device"]
    kinds = earlier.get("warning_kinds") or ["other"] * len(earlier["warnings"])
    for kind, text in zip(kinds, earlier["warnings"], strict=False):
        if text not in run.record["warnings"]:
            run.record["warnings"].append(RunWarning(kind, text))
