"""Check a device's ceilings and clock, and run each notebook on it at a tiny size, in a process of its own."""

import argparse
import contextlib
import io
import os
import tempfile
from collections.abc import Sequence

import pydantic

from workbench.core import wording
from workbench.core.errors import WorkbenchError, nearest, one_line
from workbench.core.host import hardware, settings
from workbench.core.record import FAILING, Row
from workbench.runner import parameters
from workbench.runner.remote import suite
from workbench.runner.run import Run, start_run
from workbench.runner.sweep import sweep
from workbench.studies.pi05_views.params import FROM_ENVIRONMENT
from workbench.tools import doctor
from workbench.tools.selftest import parts


class Params(parameters.Params):
    row_key = ("part",)
    work = ()

    only: settings.ListOf[str] | None = None
    timeout_s: pydantic.PositiveFloat = 300


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("workbench selftest", description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--device", help="auto (the default), cpu, cuda, cuda:1, tt, tt:1 or tt-mock")
    parser.add_argument("--only", help="the parts to run, such as clock,ceilings; notebook is every notebook-... part")
    parser.add_argument("--timeout-s", help="the limit for one part, in seconds; by default 300")
    parser.add_argument("--out", help="where the folder goes; by default outputs/")
    values = vars(parser.parse_args(words))
    params = Params.parse(values)
    chosen = _chosen(parts.of(hardware.resolve(params.device)), params.only)
    for variable in FROM_ENVIRONMENT.values():  # a real checkpoint would not be small
        os.environ.pop(variable, None)

    run = start_run("selftest", Params, values)
    run.record |= {"implementation": wording.BUILTIN, "weights": wording.SYNTHETIC}
    with contextlib.redirect_stdout(io.StringIO()) as text:
        doctor.main([])
    run.write_file("doctor.txt", text.getvalue())
    run.claim()
    try:
        _run_parts(run, chosen)
    finally:
        finding = _finding(run, len(chosen))
        summary = f"{_table(run.rows, chosen)}\n\n{finding}\n"
        run.write_file("summary.txt", summary)
        print(f"{summary}To report a fault, attach this folder: {run.folder}", flush=True)
    run.finish(finding)
    return 0


def _chosen(known: dict[str, parts.Part], only: list[str] | None) -> dict[str, parts.Part]:
    if only is None:
        return known
    chosen: dict[str, parts.Part] = {}
    for word in only:
        named = {name: part for name, part in known.items() if f"{name}-".startswith(f"{word}-")}
        if not named:
            raise WorkbenchError(f"this device has no part {word}: {nearest(word, known)}")
        chosen |= named
    return chosen


def _run_parts(run: Run[Params], chosen: dict[str, parts.Part]) -> None:
    device = run.hold()
    folder = run.folder
    with tempfile.TemporaryDirectory() as cache:

        def run_part(part: str) -> Row:
            return parts.run_in_worker(chosen[part], device, folder, cache)

        sweep(run_part, part=chosen, run=run, strict=True, worker="fresh", timeout_s=run.params.timeout_s)


def _table(rows: Sequence[Row], chosen: dict[str, parts.Part]) -> str:
    found = {row["part"]: row for row in rows}
    lines = []
    for name in chosen:
        row = found.get(name, {"status": "not run"})
        error = row.get("rel_l2")
        lines.append(
            {
                "part": name,
                "status": row["status"],
                "values": row.get("values"),
                "error": None if error is None else f"{error:.1e}",
                "seconds": row.get("wall_s"),
                "reason": one_line(row.get("reason") or "", 160),
            }
        )
    return suite.table(lines)


def _finding(run: Run[Params], wanted: int) -> str:
    assert run.device
    statuses = [row["status"] for row in run.rows]
    text = f"On {run.device.name}, {statuses.count('ok')} of {wording.plural(wanted, 'part')} passed"
    counts = {
        "failed": sum(status in FAILING for status in statuses),
        "skipped": statuses.count("skipped"),
        "not run": wanted - len(statuses),
    }
    text += "".join(f", {count} {what}" for what, count in counts.items() if count) + "."
    if run.device.mode == "mock":
        text += " The mock computes no values, so none was checked."
    return text
