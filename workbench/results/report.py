"""report.html: one file, finding first, that loads nothing."""

import functools
import json
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2
import mistune
import pygments
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from workbench import files, record

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(files.PACKAGE / "templates"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
CODE_STYLE = Markup(HtmlFormatter(style="friendly").get_style_defs(".highlight"))
# Cached, since a site renders the same cells for many runs.
markdown = functools.cache(mistune.create_markdown(escape=True, plugins=["table"]).__call__)
highlight = functools.cache(lambda source: pygments.highlight(source, PythonLexer(), HtmlFormatter()))


def write(folder: Path, notebook: Mapping[str, Any] | None = None) -> None:
    """Write a run's report, and its notebook.ipynb if it has one."""
    if notebook:
        files.write_atomic(folder / "notebook.ipynb", json.dumps(notebook, indent=1) + "\n")
    files.write_atomic(folder / "report.html", render(record.load(folder), notebook))


def render(run: record.Record, notebook: Mapping[str, Any] | None = None) -> str:
    cells: list[Mapping[str, Any]] = list(notebook["cells"]) if notebook else []
    title = run["study"]
    if (
        cells
        and cells[0]["cell_type"] == "markdown"
        and (heading := re.match(r"# (.*)\n*", "".join(cells[0]["source"])))
    ):
        title, cells[0] = heading[1], {**cells[0], "source": heading.string[heading.end() :]}
    rows = None
    if run["rows"] and (not notebook or not run.get("finding")):  # no cell has shown them
        from workbench import display

        rows = Markup(display.html_table(run["rows"]))
    return TEMPLATES.get_template("report.html").render(
        run=run,
        title=title,
        blocks=[block for section in _sections(cells) for block in section],
        rows=rows,
        label=record.label,
        command=command(run),
        code_style=CODE_STYLE,
    )


def command(run: record.Record) -> str:
    """The shell command that repeats a run."""
    words = ["workbench", "run", run["study"]]
    for name, value in run["params"].items():
        if value is not None and name not in ("out", "resume"):
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            flag = f"--{name.replace('_', '-')}"
            words += [flag] if value is True else [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return shlex.join(words)


def _sections(cells: list[Mapping[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """The blocks under each heading. A section whose code showed nothing did not apply to this run, and is left out."""
    sections: list[list[dict[str, Any]]] = [[]]
    for cell in cells:
        if cell["cell_type"] == "markdown" and "".join(cell["source"]).startswith("## "):
            sections.append([])
        sections[-1] += _blocks(cell)
    for index, blocks in enumerate(sections):
        if index == 0 or {block["kind"] for block in blocks} != {"prose", "code"}:
            yield blocks


def _blocks(cell: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    source = "".join(cell["source"])
    if cell["cell_type"] == "markdown":
        yield {"kind": "prose", "html": Markup(markdown(source))}
    if cell["cell_type"] != "code" or not source.strip():
        return
    yield {"kind": "code", "html": Markup(highlight(source))}
    for output in cell.get("outputs", ()):
        data = {kind: "".join(value) for kind, value in output.get("data", {}).items() if not isinstance(value, dict)}
        if output["output_type"] == "error":
            yield {"kind": "error", "text": re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(output["traceback"]))}
        elif output.get("name") == "stdout":  # stderr is progress
            yield {"kind": "text", "text": "".join(output["text"])}
        elif "image/png" in data:
            yield {"kind": "image", "png": data["image/png"].strip(), "text": data.get("text/plain", "")}
        elif "text/html" in data:
            yield {"kind": "output", "html": Markup(data["text/html"])}
        elif "text/markdown" in data:
            yield {"kind": "output", "html": Markup(markdown(data["text/markdown"]))}
        elif "text/plain" in data:
            yield {"kind": "text", "text": data["text/plain"]}
