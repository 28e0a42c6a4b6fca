"""Running notebooks as users do."""

import ast
import contextlib
import dataclasses
import html
import importlib.util
import io
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import cloudpickle
import nbformat
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from workbench.core import wording
from workbench.core.errors import WorkbenchError
from workbench.runner import parameters

ROOT = Path(__file__).parents[1]
GOLDENS = ROOT / "tests/goldens"
BIN = Path(sys.executable).parent


@dataclasses.dataclass
class Result:
    code: int
    stdout: str
    stderr: str
    out: Path

    @property
    def folder(self):
        return max(self.out.glob("*/*/record.json"), key=lambda path: path.stat().st_mtime_ns).parent

    @property
    def record(self):
        return json.loads((self.folder / "record.json").read_text(), parse_constant=pytest.fail)

    @property
    def report(self):
        return (self.folder / "report.html").read_text()

    @property
    def error(self):
        """The one line of a failed command."""
        lines = [line for line in self.stderr.splitlines() if line.startswith("error: ")]
        if self.code == 0 or len(lines) != 1 or "Traceback" in self.stderr:
            pytest.fail(f"expected one line of error; the exit status was {self.code}, and stderr:\n{self.stderr}")
        return lines[0]

    @property
    def ok(self):
        """The record of a command that succeeded."""
        if self.code != 0 or self.record["status"] != "ok":
            pytest.fail(f"the exit status was {self.code}, and stderr:\n{self.stderr}")
        return self.record


def call(words, out, env=None, **options):
    options.setdefault("cwd", ROOT)
    done = subprocess.run(
        [str(BIN / words[0]), *map(str, words[1:])],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )
    return Result(done.returncode, done.stdout, done.stderr, Path(out))


def papermill(notebook, out, env=None, **params):
    """Run a study by name, or a notebook by path, through the real papermill command."""
    path = notebook if isinstance(notebook, Path) else ROOT / f"notebooks/{notebook}.ipynb"
    flags = [word for name, value in {"out": out, **params}.items() for word in ("-p", name, value)]
    return call(["papermill", path, *flags], out, env)


def _run_cell(source, namespace):
    """Return the value of its last line, which a kernel would show."""
    *body, last = ast.parse(source).body
    if not isinstance(last, ast.Expr):
        return exec(source, namespace)
    exec(compile(ast.Module(body, []), "<cell>", "exec"), namespace)
    return eval(compile(ast.Expression(last.value), "<cell>", "eval"), namespace)


def run_cells(notebook, out, show=lambda _: None, **params):
    """Run a notebook's cells in this process, which saves seconds of starting. `show` gets all that they display."""
    path = notebook if isinstance(notebook, Path) else ROOT / f"notebooks/{notebook}.ipynb"
    content = json.loads(path.read_text())
    declared = parameters.declared(content)
    given = parameters.check_names({"out": out, **params}, [*declared, "rounds"])
    namespace = declared | {name: parameters.like_default(value, declared.get(name)) for name, value in given.items()}
    error = ""
    try:
        with (
            contextlib.suppress(SystemExit),
            contextlib.redirect_stdout(io.StringIO()) as shown,
            mock.patch("IPython.display.display", lambda *things, **_: list(map(show, things))),
        ):
            for cell in content["cells"]:
                if cell["cell_type"] == "code" and "parameters" not in cell["metadata"].get("tags", ()):
                    show(_run_cell("".join(cell["source"]), namespace))
    except WorkbenchError as failure:
        if "run" not in namespace or not namespace["run"].record.get("finished"):
            raise
        error = f"error: {failure}"
    finally:
        if "run" in namespace:
            namespace["run"].abandon()
    return Result(int(bool(error)), shown.getvalue(), error, Path(out))


def defaults(study, **changes):
    """A notebook's default parameters, for `Params.parse`."""
    return parameters.declared(json.loads((ROOT / f"notebooks/{study}.ipynb").read_text())) | changes


def write_notebook(path, *sources, ours=True):
    """A notebook whose first cell holds its parameters."""
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    cells[0].metadata.tags = ["parameters"]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata | ({"workbench": {}} if ours else {})), path)
    return path


def needed(found, what):
    """Skip without something on a laptop; in CI its absence is a failure."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")
    return found


def chromium():
    return needed(
        shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome"), "Chromium"
    )


def in_subprocess(fn, env=None):
    """Call `fn` in a new process and return its result: ttnn keeps one mode and board for the life of each."""
    code = "import sys, cloudpickle as c; c.dump(c.load(sys.stdin.buffer)(), open(sys.argv[1], 'wb'))"
    with tempfile.NamedTemporaryFile() as result:
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | (env or {})
        command = [sys.executable, "-c", code, result.name]
        done = subprocess.run(command, input=cloudpickle.dumps(fn), env=variables, capture_output=True, timeout=1800)
        assert done.returncode == 0, (done.stdout[-2000:] + done.stderr[-4000:]).decode(errors="replace")
        return cloudpickle.load(result)


def needs_ttnn():
    needed(importlib.util.find_spec("ttnn"), "ttnn")


simulator = pytest.mark.skipif(not os.environ.get("TT_METAL_SIMULATOR"), reason="needs Tenstorrent's simulator")


def examples(page, heading=""):
    """The Python blocks of a page under docs/, from a heading on."""
    text = (ROOT / f"docs/{page}.md").read_text()
    return [block.split("```")[0] for block in text[text.index(heading) :].split("```python\n")[1:]]


def until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def advice_adds_up(profile):
    """What keeps the answers comes first, and gains no more than the time above the floor."""
    advice = profile.advice
    exact = advice[~advice.changes_answers.astype(bool)]
    assert advice.changes_answers.is_monotonic_increasing and exact.gain_ms.is_monotonic_decreasing
    assert exact.gain_ms.sum() <= (profile.span_ms - (profile.floor_ms or 0)) * (1 + 1e-9)
    assert advice.gain_ms.sum() <= profile.span_ms * (1 + 1e-9)
    assert list(advice.change.str.contains("changes the answers")) == list(advice.changes_answers)


def said_twice(result):
    """The sentences of the finding, the warnings and the meaning of a floor that a report's body has twice."""
    text = html.unescape(re.sub(r"<[^>]*>", "", result.report.partition("<body>")[2]))
    record = result.record
    once = [*wording.sentences(record["finding"]), *record["warnings"], "the longer of moving"]
    return [said for said in once if text.count(said) > 1]


def text_faults(fig):
    """The texts of a plot that are clipped by its edge, or that overlap another."""
    canvas = FigureCanvasAgg(fig)
    boxes = {}
    draw = Text.draw

    def noted(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip():
            boxes[text] = Text.get_window_extent(text, renderer).padded(-1)

    canvas.draw()  # which settles the layout
    with mock.patch.object(Text, "draw", noted):
        canvas.draw()
    clipped = [
        text.get_text() for text, box in boxes.items() if not all(fig.bbox.contains(*xy) for xy in box.corners())
    ]
    pairs = itertools.combinations(boxes, 2)
    return clipped + [(a.get_text(), b.get_text()) for a, b in pairs if boxes[a].overlaps(boxes[b])]
