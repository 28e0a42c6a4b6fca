"""report.html: one file, finding first, that loads nothing."""

import base64
import functools
import hashlib
import html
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

from workbench.core import display, record, wording
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.host import files, progress
from workbench.core.host.provenance import command
from workbench.report import headline

LEFT_OUT = "no-report"  # a cell's tag
CONTENTS_FROM = 5  # sections
PARAGRAPH = re.compile(r'(<p class="(note|warning|hint)"[^>]*>)([^<]*)</p>')  # as `display` writes them
TEMPLATE_FOLDER = Path(__file__).parent / "templates"
TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATE_FOLDER), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
CODE_STYLES = [Markup(HtmlFormatter(style=name).get_style_defs(".highlight")) for name in ("friendly", "github-dark")]
TABLES_SCRIPT = (TEMPLATE_FOLDER / "tables.js").read_text()
TABLES_HASH = base64.b64encode(hashlib.sha256(TABLES_SCRIPT.encode()).digest()).decode()  # no other script may run
# Cached, since a site renders the same cells for many runs.
markdown = functools.cache(mistune.create_markdown(escape=True, plugins=["table"]).__call__)
highlight = functools.cache(lambda source: pygments.highlight(source, PythonLexer(), HtmlFormatter()))


def write(folder: Path, notebook: Mapping[str, Any] | None = None) -> None:
    """Write a run's report.html and report.md, and its notebook.ipynb if it has one. If that fails, so has the run."""
    run = record.load(folder)
    try:
        if notebook:
            files.write_atomic(folder / "notebook.ipynb", json.dumps(notebook, indent=1) + "\n")
        files.write_atomic(folder / "report.md", to_markdown(run))
        files.write_atomic(folder / "report.html", render(run, notebook))
    except Exception as error:
        cause = f"the report was not written: {one_line(error)}"
        if run["status"] in ("ok", "running"):
            record.save(folder, run | {"status": "failed", "error": cause})
        raise WorkbenchError(cause) from error


def to_markdown(run: record.Record) -> str:
    """The head of the report and its main table, to paste into a README or a pull request."""
    text = display.markdown_text
    first, rest = headline.lead(run["finding"])
    parts = [f"**{text(first)}**" if first else ""]
    if run["status"] != "ok":
        parts.append(f"**{text(run['status'].capitalize())}.** {text(run.get('error') or '')}")
    if cards := headline.summary_cards(run):
        figures = {card.question: card.value for card in cards}
        parts.append(display.markdown_table([figures, {card.question: card.detail for card in cards}]))
        parts.append(text(f"These figures are for {subject}.") if (subject := headline.subject(run)) else "")
    parts += [_floor_note(run), text(rest)]
    if table := headline.main_table(run):
        parts.append(display.markdown_table(table))
    if len(table) < len(run["rows"]):
        parts.append(f"These are {len(table)} of {len(run['rows']):,} rows; rows.csv has them all.")
    where = f" on {wording.where(run)}" if run["device"].get("name") else ""
    conditions = f"{headline.model_of(run) or run['study']}{where}: {wording.who(run)}"
    if run["weights"]:
        conditions += f", {wording.weights(run)}"
    if run["warnings"]:
        conditions += f"; the report has {wording.plural(len(run['warnings']), 'warning')}"
    parts.append(text(f"{conditions}."))
    return "\n\n".join(filter(None, parts)) + "\n"


def render(run: record.Record, notebook: Mapping[str, Any] | None = None) -> str:
    cells = _reached(notebook["cells"]) if notebook else []
    title, about = _title(run, cells)
    if cells and about is not None and cells[0]["cell_type"] == "markdown":
        cells[0] = {**cells[0], "source": about}
        about = None
    blocks = [block for section in _sections(cells, run) for block in section]
    if about:
        blocks.insert(0, {"kind": "prose", "html": Markup(markdown(about))})
    if run["rows"] and (not notebook or not run.get("finding")):  # no cell has shown them
        table = display.html_table(run["rows"], first=(*run["row_key"], *headline.MAIN_COLUMNS, "status"))
        rows = [{"kind": "heading", "text": "Rows"}, {"kind": "output", "html": Markup(table)}]
        blocks = [*rows, *blocks] if cells else [*blocks, *rows]
    headings = [block for block in blocks if block["kind"] == "heading"]
    for number, heading in enumerate(headings, 1):
        heading["id"] = f"section-{number}"
    return TEMPLATES.get_template("report.html").render(
        run=run,
        title=title,
        model=headline.model_of(run),
        floor_note=_floor_note(run),
        wording=wording,
        cell_text=display.cell_text,
        lead=headline.lead(run.get("finding")),
        answers=headline.summary_cards(run),
        subject=headline.subject(run),
        contents=headings if len(headings) >= CONTENTS_FROM else [],
        blocks=blocks,
        label=record.label,
        command=None if run.get("anonymous") else command(run),
        code_styles=CODE_STYLES,
        script=Markup(TABLES_SCRIPT),
        script_hash=TABLES_HASH,
    )


def _floor_note(run: record.Record) -> str:
    has_floor = "floor" in (run.get("finding") or "") or any(row.get("floor_ms") for row in run["rows"])
    return headline.FLOOR if has_floor or headline.summary_cards(run) else ""


def _title(run: record.Record, cells: list[Mapping[str, Any]]) -> tuple[str, str | None]:
    """The title, and the prose after it: from a notebook's first cell, or a script's docstring."""
    if cells and cells[0]["cell_type"] == "markdown":
        heading = re.match(r"# (.*)\n*", "".join(cells[0]["source"]))
        return (heading[1], heading.string[heading.end() :]) if heading else (run["study"], None)
    if about := (run.get("source") or {}).get("about"):
        title, _, rest = about.partition("\n\n")
        return " ".join(title.split()).removesuffix("."), rest
    return run["study"], None


def _reached(cells: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The cells that belong in a report: up to the last that ran, but for those that are tagged to stay out."""
    cells = [cell for cell in cells if LEFT_OUT not in cell["metadata"].get("tags", ())]
    code = [i for i, cell in enumerate(cells) if cell["cell_type"] == "code"]
    ran = [i for i in code if cells[i].get("execution_count") or cells[i].get("outputs")]
    return cells[: ran[-1] + 1] if ran and ran[-1] != code[-1] else cells


def _sections(cells: list[Mapping[str, Any]], run: record.Record) -> Iterator[list[dict[str, Any]]]:
    """Yield the blocks under each heading. A section whose code showed nothing new is left out."""
    sections: list[list[dict[str, Any]]] = [[]]
    for passage in _passages(cells):
        blocks = [block for cell in passage for block in _blocks(cell, run)]
        if blocks and blocks[0]["kind"] == "heading":
            sections.append([])
        elif len(sections) > 1 and _did_not_run(passage):
            continue
        sections[-1] += blocks
    for index, blocks in enumerate(sections):
        if index == 0 or {block["kind"] for block in blocks} - {"heading", "prose"} != {"code"}:
            yield blocks


def _passages(cells: list[Mapping[str, Any]]) -> list[list[Mapping[str, Any]]]:
    """Group each text cell with the code that follows it."""
    passages: list[list[Mapping[str, Any]]] = [[]]
    for cell in cells:
        if cell["cell_type"] == "markdown":
            passages.append([])
        passages[-1].append(cell)
    return passages


def _did_not_run(passage: list[Mapping[str, Any]]) -> bool:
    """Tell whether all that a passage showed is a hint on how to turn it on."""
    outputs = [output for cell in passage for output in cell.get("outputs", ())]
    shown = ["".join(output.get("data", {}).get("text/html", "")) for output in outputs]
    return bool(shown) and all(text.startswith('<p class="hint"') for text in shown)


def _blocks(cell: Mapping[str, Any], run: record.Record) -> Iterator[dict[str, Any]]:
    source = "".join(cell["source"])
    if cell["cell_type"] == "markdown":
        if heading := re.match(r"## (.*)\n*", source):
            yield {"kind": "heading", "text": heading[1]}
            source = source[heading.end() :]
        yield {"kind": "prose", "html": Markup(markdown(source))}
    if cell["cell_type"] != "code" or not source.strip():
        return
    yield {"kind": "code", "html": Markup(highlight(source))}
    for output in cell.get("outputs", ()):
        if progress.MARK in output.get("metadata", {}):
            continue
        data = {kind: "".join(value) for kind, value in output.get("data", {}).items() if not isinstance(value, dict)}
        if output["output_type"] == "error":
            if output["traceback"] and output["evalue"] != run.get("error"):  # run.stop leaves an empty one
                yield {"kind": "error", "text": re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(output["traceback"]))}
        elif output.get("name") == "stdout":  # stderr is progress
            yield {"kind": "text", "text": "".join(output["text"])}
        elif "image/png" in data:
            width = output.get("metadata", {}).get("image/png", {}).get("width")
            yield {
                "kind": "image",
                "png": data["image/png"].strip(),
                "width": width,
                "text": data.get("text/plain", ""),
            }
        elif "text/html" in data:
            if shown := PARAGRAPH.sub(lambda paragraph: _unsaid(paragraph, run), data["text/html"]):
                yield {"kind": "output", "html": Markup(shown)}
        elif "text/markdown" in data:
            yield {"kind": "output", "html": Markup(markdown(data["text/markdown"]))}
        elif "text/plain" in data:
            yield {"kind": "text", "text": data["text/plain"]}


def _unsaid(paragraph: re.Match[str], run: record.Record) -> str:
    """Return a cell's paragraph without what the report's head has said. A hint is for the notebook's user alone."""
    start, kind, text = paragraph[1], paragraph[2], html.unescape(paragraph[3])
    if kind == "hint" or "the head of the report" in text:
        return ""
    if kind == "warning":
        warning = text.removeprefix("Warning: ").removesuffix(".")
        return "" if any(said.endswith(warning) for said in run["warnings"]) else paragraph[0]
    finding = wording.sentences(run.get("finding") or "")
    left = " ".join(sentence for sentence in wording.sentences(text) if sentence not in finding)
    return f"{start}{html.escape(left)}</p>" if left else ""
