"""Build a static site from a folder of runs: an index, each run's report, and trends. It works from disk."""

import argparse
import contextlib
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from workbench.core import record, wording
from workbench.core.errors import WorkbenchError
from workbench.core.host import files
from workbench.report import anonymous, headline, page, profile_gate, runs, trends

MARKER = ".workbench-site"
PROFILES = (".csv", ".json", ".gz")
TO_INDEX = '<p class="kicker"><a href="../index.html">← All runs</a></p>'


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("workbench site", description=__doc__)
    parser.add_argument("runs", nargs="?", type=Path, default=runs.default_root(), help="by default outputs/")
    parser.add_argument("--out", type=Path, default=files.project_root() / "site", help="by default site/")
    parser.add_argument("--anonymous", action="store_true", help="publish only figures, and no names or free text")
    args = parser.parse_args(words)
    count = build(args.runs.expanduser(), args.out.expanduser(), args.anonymous)
    print(f"{count} runs: {args.out.absolute() / 'index.html'}")
    return 0


def build(root: Path, site: Path, hide: bool) -> int:
    found = runs.read_all(root, lambda message: print(message, file=sys.stderr), follow_links=False)
    if site.exists() and not (site / MARKER).exists() and (site.is_file() or any(site.iterdir())):
        raise WorkbenchError(f"{site} holds other files: give an empty or a new folder as --out")
    files.write_atomic(site / MARKER, "`workbench site` replaces index.html and reports/.\n")
    shutil.rmtree(site / "reports", ignore_errors=True)  # an earlier build may show what this one must hide

    entries = []
    taken: set[str] = set()
    for number, (folder, run) in enumerate(found):
        name = str(number) if hide or folder.name in taken else folder.name
        taken.add(name)
        entries.append(trends.Entry(run, f"reports/{name}.html"))
    groups = trends.series(entries)  # while different inputs can still be told apart
    publisher = anonymous.Publisher()
    for entry, (folder, _) in zip(entries, found, strict=True):
        if hide:
            _hide(entry, publisher)
        text = page.render(entry.run) if hide else _own_report(folder, entry.run)
        files.write_atomic(site / entry.link, text.replace("<body>", f"<body>\n{TO_INDEX}", 1))
    charts = [chart for group in groups if (chart := trends.chart(group))]
    index = page.TEMPLATES.get_template("site.html").render(
        entries=entries[::-1],
        charts=charts,
        size=(trends.WIDTH, trends.HEIGHT),
        answers=headline.summary_cards,
        subject=_subject,
        who=wording.who,
        ms=wording.ms,
        floor_note=headline.FLOOR,
        time_ms=lambda run: record.time_ms(headline.row_of(run)),
    )
    files.write_atomic(site / "index.html", index)
    return len(entries)


def _subject(run: record.Record) -> str:
    """Say what a run was of: the file that it read, or its model, or else the parameters that set its work."""
    read = [Path(value).name for value in run["params"].values() if str(value).endswith(PROFILES)]
    work = ", ".join(str(value) for value in run["work"].values() if value is not None)
    return ", ".join(read) or headline.model_of(run) or work


def _hide(entry: trends.Entry, publisher: anonymous.Publisher) -> None:
    rows = record.by_label(entry.run["rows"], entry.run["row_key"])
    for verdict in (step.verdict for step in entry.steps):
        if verdict.row not in (trends.WHOLE, profile_gate.WHOLE):
            verdict.row = publisher.label(verdict.row, rows.get(verdict.row, {}), entry.run)
        verdict.reason = "the reason is left out"
    entry.run = publisher.publish(entry.run)


def _own_report(folder: Path, run: record.Record) -> str:
    """Return the run's own report, or one made again from its notebook and its record."""
    if (run.get("source") or {}).get("argv"):  # an earlier release's report has the script's whole command line
        return page.render(run)
    with contextlib.suppress(OSError, ValueError, WorkbenchError):
        return runs.own_file(folder, "report.html").read_text(encoding="utf-8")
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, WorkbenchError):
        return page.render(run, json.loads(runs.own_file(folder, "notebook.ipynb").read_bytes()))
    return page.render(run)
