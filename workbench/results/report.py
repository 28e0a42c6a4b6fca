"""report.html: one file, finding first, that loads nothing."""

import functools
import json
import re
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
from workbench.provenance import command

LEFT_OUT = "no-report"  # a cell's tag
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
    cells = _reached(notebook["cells"]) if notebook else []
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


def _reached(cells: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The cells that belong in a report: up to the last that ran, but for those that are tagged to stay out."""
    cells = [cell for cell in cells if LEFT_OUT not in cell["metadata"].get("tags", ())]
    code = [i for i, cell in enumerate(cells) if cell["cell_type"] == "code"]
    ran = [i for i in code if cells[i].get("execution_count") or cells[i].get("outputs")]
    return cells[: ran[-1] + 1] if ran and ran[-1] != code[-1] else cells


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
        if output["output_type"] == "error" and output["traceback"]:  # run.stop leaves an empty one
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
