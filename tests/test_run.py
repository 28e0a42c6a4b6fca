"""A run's life: in a script, and in a kernel whose cells are run in any order."""

import json
import os
import re

import matplotlib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jupyter_client.manager import start_new_kernel
from support import call, papermill, write_notebook

import workbench as wb
from workbench.core import record
from workbench.core.host import provenance
from workbench.runner.jupyter import cells


def test_a_finished_run_never_changes(tmp_path):
    run = wb.start_run("study", values={"out": tmp_path, "device": "cpu"})
    trace = run.open_session().capture(lambda x: x + 1, np.ones(4))
    run.finish("done")
    stored = {path: path.read_bytes() for path in run.folder.iterdir()}
    changes = [run.add_row, run.save, run.open_session, run.claim, lambda: run.warn("x"), lambda: run.finish("again")]
    for change in (*changes, lambda: run.write_file("a", ""), lambda: wb.time_replays(trace)):
        with pytest.raises(wb.WorkbenchError, match=r"the cell that calls wb\.start_run"):
            change()
    run.abandon()
    assert {path: path.read_bytes() for path in run.folder.iterdir()} == stored


class Keyed(wb.Params):
    row_key = ("key",)


fields = st.dictionaries(st.sampled_from(["key", "a", "b"]), st.integers(0, 3) | st.text(max_size=2))


@given(st.lists(fields, max_size=8))
def test_rows_added_one_by_one_are_stored_as_if_all_at_once(tmp_path_factory, rows):
    run = wb.start_run("study", Keyed, {"out": tmp_path_factory.mktemp("runs")})
    for row in rows:
        run.add_row(**row)
    assert record.load(run.folder)["rows"] == run.rows
    assert (run.folder / "rows.csv").read_bytes() == record.to_csv(run.rows).encode()


def test_adding_a_row_encodes_only_that_row(tmp_path, monkeypatch):
    run = wb.start_run("study", Keyed, {"out": tmp_path})
    run.add_rows({"key": i} for i in range(100))
    encoded = []
    monkeypatch.setattr(record, "_csv_cell", encoded.append)
    run.add_row(key=100)
    assert encoded == [100, "ok", "key", "status"]


def test_a_missing_parameter_asks_for_the_parameters_cell():
    from workbench.studies import denoise

    with pytest.raises(wb.WorkbenchError, match="run the parameters cell"):
        denoise.Params.parse({"version": "n17"})


def test_plots_leave_matplotlib_alone_and_names_as_text():
    before = dict(matplotlib.rcParams)
    wb.plots.figure()
    plot = wb.plots.time_against_floor(wb.table([{"name": r"$\nonsense$", "median_ms": 1.0}]))
    assert plot._repr_png_()
    assert dict(matplotlib.rcParams) == before


def test_the_names_of_a_cell():
    found = cells.names("import os\nx = f(y)\ndef g(a):\n    b = a\n    return b + z + x")
    assert (found.sets, found.reads) == ({"x", "g"}, {"f", "y", "z"})


PARAMETERS = "version = 'n16'\nlayout = 'gr1'\nout = None"
START = """
import workbench as wb
class Params(wb.Params):
    version: str = 'n15'
    layout: __import__('typing').Literal['gr1']
run = wb.start_run('study', Params, globals())
"""


class Kernel:
    def __init__(self, client, home):
        self.client, self.home = client, home

    def run(self, code, **metadata):
        """The error's text, if any. What the cell showed is in `shown`."""
        message = self.client.session.msg("execute_request", {"code": code, "silent": False}, metadata=metadata)
        self.client.shell_channel.send(message)
        self.shown = []
        while (reply := self.client.get_iopub_msg(timeout=120))["content"].get("execution_state") != "idle" or (
            reply["parent_header"].get("msg_id") != message["header"]["msg_id"]
        ):
            if reply["msg_type"] in ("stream", "display_data", "error"):
                self.shown.append(reply["content"])
        return next((output["evalue"] for output in self.shown if "evalue" in output), None)

    def records(self):
        found = [record.load(path) for path in self.home.glob("outputs/*/*/record.json")]
        return sorted(found, key=lambda run: run["started"])


@pytest.fixture
def kernel(tmp_path):
    notebook = write_notebook(tmp_path / "study-Copy1.ipynb", PARAMETERS, START, "print(layouts)")
    env = os.environ | {"JPY_SESSION_NAME": str(notebook)}
    manager, client = start_new_kernel(cwd=tmp_path, env=env)
    yield Kernel(client, tmp_path)
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_a_kernels_leftovers_never_reach_a_record(kernel):
    assert "run the parameters cell" in kernel.run(START)
    predict = "found = wb.predict(wb.Work([wb.OpCost('linear', 'bf16', 8)]), name=run.params.version)"
    for cell in (PARAMETERS, START, predict, "run.add(found)"):
        assert kernel.run(cell) is None

    kernel.run(PARAMETERS.replace("n16", "n17").replace("gr1", "grl"))
    assert "layout" in kernel.run(START)
    assert "wb.start_run" in kernel.run("run.add(found)")

    kernel.run(PARAMETERS.replace("n16", "n17"))
    assert "division" in kernel.run(START + "1 / 0")
    assert "its start failed" in kernel.run("run.add_row(name='any')")

    kernel.run(START)
    assert "from an earlier run" in kernel.run("run.add(found)")
    for cell in (predict, "run.add(found)", "run.add(found)", "found.about.model", "run.finish('ok', model='n17')"):
        assert kernel.run(cell) is None
    stored = [(run["status"], [row["model"] for row in run["rows"]]) for run in kernel.records()]
    assert stored == [("failed", ["n16"]), ("failed", []), ("ok", ["n17"])]
    kernel.run("version = 'n15'")
    assert kernel.shown == []
    kernel.run("found.about.model")
    assert re.search(r"of n17.*wb\.start_run", kernel.shown[0]["data"]["text/plain"])

    kernel.run(PARAMETERS + "\nout = __import__('numpy').ones(3)")
    assert "is no path" in kernel.run(START)
    kernel.run(PARAMETERS.replace("version", "verison"))
    assert "verison is not a parameter of this study: did you mean version?" in kernel.run(START)
    kernel.run("version = 'n15'\nlayout = 'gr1'\nout = None\nlayouts = 2")
    assert kernel.run(START) is None
    assert kernel.records()[-1]["params"] == {"version": "n15", "layout": "gr1", "out": None, "layouts": 2}


@pytest.mark.slow
def test_what_a_kernel_shows_and_its_report_keeps(kernel):
    kernel.run(PARAMETERS)
    kernel.run(START)
    kernel.run("print('scratch work')", cellId="scratch")
    kernel.run("a typo")
    kernel.run(
        "run.warn('take care'); __import__('workbench').core.host.progress.say('half way')", deletedCells=["scratch"]
    )
    assert [re.sub("'", "", output["data"]["text/plain"]) for output in kernel.shown] == [
        "half way",
        "Warning: take care.",
    ]
    assert kernel.run("run.stop('enough'); print('never')") is None
    (run,) = kernel.records()
    report = (kernel.home / "outputs/study" / run["id"] / "report.html").read_text()
    assert (run["status"], run["finding"], run["implementation"]) == ("ok", "enough", "study-Copy1.ipynb")
    assert not re.search(r"scratch work|SyntaxError|<pre class=.text.>(half way|never)", report)


@pytest.mark.slow
def test_an_added_parameter_is_recorded_and_its_command_repeats_the_run(tmp_path):
    start = "import workbench as wb\nrun = wb.start_run('mine', wb.Params, globals())"
    stop = "run.stop(f'{depth + 1} {sum(widths)} {fast}')"
    path = write_notebook(
        tmp_path / "a.ipynb", "depth = 1\nwidths = [1]\nfast = True\nout = None", start, stop, "1 / 0"
    )
    first = papermill(path, tmp_path / "first", depth=2, widths="3,4", fast=False).ok
    assert (first["finding"], first["params"]["widths"]) == ("3 7 False", [3, 4])
    again = call([*provenance.command(first).split(), "--out", tmp_path / "again"], tmp_path / "again")
    assert again.ok["finding"] == first["finding"]
    assert json.loads((again.folder / "notebook.ipynb").read_text())["cells"][-1]["outputs"] == []
