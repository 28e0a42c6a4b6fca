"""Build a static site from a folder of runs: an index, each run's report, and trends. It works from disk."""

import argparse
import contextlib
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from workbench import files, record
from workbench.errors import WorkbenchError
from workbench.results import anonymous, report, runs, trends

MARKER = ".workbench-site"


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("workbench site", description=__doc__)
    parser.add_argument("runs", nargs="?", type=Path, default=runs.default_root(), help="by default outputs/")
    parser.add_argument("--out", type=Path, default=files.project_root() / "site", help="by default site/")
    parser.add_argument("--anonymous", action="store_true", help="leave out host names, user names and paths")
    args = parser.parse_args(words)
    count = build(args.runs.expanduser(), args.out.expanduser(), args.anonymous)
    print(f"{count} runs: {args.out.absolute() / 'index.html'}")
    return 0


def build(root: Path, site: Path, hide: bool) -> int:
    found = runs.read_all(root, lambda message: print(message, file=sys.stderr))
    if site.exists() and not (site / MARKER).exists() and (site.is_file() or any(site.iterdir())):
        raise WorkbenchError(f"{site} holds other files: give an empty or a new folder as --out")
    files.write_atomic(site / MARKER, "`workbench site` replaces index.html and reports/.\n")
    shutil.rmtree(site / "reports", ignore_errors=True)  # an earlier build may show what this one must hide

    scrubber = anonymous.Scrubber(run for _, run in found) if hide else None
    entries, taken = [], set[str]()
    for number, (folder, run) in enumerate(found):
        name = str(number) if hide or folder.name in taken else folder.name
        taken.add(name)
        files.write_atomic(site / f"reports/{name}.html", _report(folder, run, scrubber))
        entries.append(trends.Entry(run, f"reports/{name}.html"))
    groups = trends.series(entries)  # before scrubbing, which makes different inputs look alike
    for entry in entries if scrubber else ():
        assert scrubber
        for verdict in entry.regressions:
            verdict.row = scrubber.scrub(entry.run, verdict.row)
        entry.run = scrubber.scrub(entry.run, entry.run)
    charts = [chart for group in groups if (chart := trends.chart(group))]
    page = report.TEMPLATES.get_template("site.html").render(
        entries=entries[::-1], charts=charts, size=(trends.WIDTH, trends.HEIGHT)
    )
    files.write_atomic(site / "index.html", page)
    return len(entries)


def _report(folder: Path, run: record.Record, scrubber: anonymous.Scrubber | None) -> str | bytes:
    """The run's own report, or one made again from its notebook and its record."""
    if not scrubber:
        with contextlib.suppress(OSError):
            return (folder / "report.html").read_bytes()
    shown = scrubber.scrub(run, run) if scrubber else run
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        notebook = json.loads((folder / "notebook.ipynb").read_bytes())
        return report.render(shown, {"cells": scrubber.scrub(run, notebook["cells"])} if scrubber else notebook)
    return report.render(shown)
