"""The loop of editing and measuring, in one real kernel that runs the shipped notebooks' cells."""

import contextlib
import json
import os
import shutil

import pytest
from jupyter_client.manager import start_new_kernel
from support import ROOT
from test_run import Kernel

pytestmark = pytest.mark.slow

NET = """
import copy, torch
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.LayerNorm(32), torch.nn.Linear(32, 4))
wrong = copy.deepcopy(net)
wrong[1].eps = 0.5
"""
MINE = """
import torch

def model():
    return torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh()), torch.randn(8, 16)

def port(model):
    model[0].weight.data *= {}
    return model
"""


class Notebook(Kernel):
    def cells(self, study):
        cells = json.loads((ROOT / f"notebooks/{study}.ipynb").read_text())["cells"]
        return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]

    def run_all(self, study, typed, last=None):
        """Run every cell, with `typed` added to the parameters. Return the first error."""
        parameters, *rest = self.cells(study)
        for cell in (f"{parameters}\n{typed}", *rest[:last]):
            if error := self.run(cell):
                return error
        return None

    @property
    def text(self):
        return " ".join(output["data"]["text/plain"] for output in self.shown if "data" in output)


@contextlib.contextmanager
def opened(study, home):
    path = shutil.copy(ROOT / f"notebooks/{study}.ipynb", home)
    manager, client = start_new_kernel(cwd=home, env=os.environ | {"JPY_SESSION_NAME": str(path)})
    try:
        yield Notebook(client, home)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with opened("your_model", tmp_path_factory.mktemp("editing")) as kernel:
        yield kernel


QUICK = "device = 'cpu'\nreps = 3\nwarmup = 1\ndtype = 'float32'\n"


def test_a_model_and_a_wrong_port_from_a_cell_are_used_and_the_finding_is_shown(notebook):
    notebook.run(NET)
    error = notebook.run_all("your_model", QUICK + "model = net\nport = wrong\ninputs = torch.randn(8, 16)")
    assert "rows failed" in error
    assert "the first bad module is 1 (LayerNorm)" in notebook.text
    assert any("<a href=" in output.get("data", {}).get("text/html", "") for output in notebook.shown)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("prot = 'mine.py:port'", "did you mean port?"),
        ("dtyp = 'bf16'", "did you mean dtype?"),
        ("reps = object()", "reps"),
        ("target = print", "target"),
    ],
)
def test_a_slip_or_a_value_that_cannot_be_taken_is_refused(notebook, typed, message):
    assert message in notebook.run_all("your_model", QUICK + typed, last=1)


def test_run_all_measures_an_edited_file_and_compare_runs_twice(notebook):
    typed = QUICK + "model = 'mine.py:model'\nport = 'mine.py:port'"
    (notebook.home / "mine.py").write_text(MINE.format(1))
    assert notebook.run_all("your_model", typed) is None
    (notebook.home / "mine.py").write_text(MINE.format(2))
    assert "rows failed" in notebook.run_all("your_model", typed)
    before, after = notebook.records()[-2:]
    assert after["summary"]["first_bad_tap"] == "0"

    parameters, *cells, finish = notebook.cells("compare")
    with opened("compare", notebook.home) as other:
        other.run(f"{parameters}\na = {before['id']!r}\nb = {after['id']!r}\nfail_on_change = True")
        assert not any(other.run(cell) for cell in (*cells, *cells[1:]))
        assert other.run(finish)
        assert "The outputs of port in float32 changed" in other.text


HELPED = """
import torch
from helper import SCALE

def model():
    return torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh()), torch.randn(8, 16)

def port(model):
    model[0].weight.data *= SCALE
    return model

def version():
    return {}
"""


def test_files_that_a_cell_imported_before_the_first_run_are_taken_as_they_are_on_disk(tmp_path):
    (tmp_path / "mine.py").write_text(HELPED.format(1))
    (tmp_path / "helper.py").write_text("SCALE = 1")
    with opened("your_model", tmp_path) as fresh:
        assert fresh.run("import mine") is None
        (tmp_path / "helper.py").write_text("SCALE = 2")
        typed = QUICK + "model = 'mine.py:model'\nport = 'mine.py:port'"
        assert "rows failed" in fresh.run_all("your_model", typed)
        (tmp_path / "mine.py").write_text(HELPED.format(2))
        assert fresh.run("assert mine.version() == 2") is None


def test_the_tour_takes_any_module_in_place_of_its_first_cell(tmp_path):
    with opened("tour", tmp_path) as tour:
        own = NET + "model = net.eval()\ndata = list(torch.randn(8, 16, 16))"
        shown = ""
        for cell in (own, *tour.cells("tour")[1:]):
            assert tour.run(cell) is None, cell
            shown += tour.text
        assert "the first bad module is 2 (Linear)" in shown and "take effect" not in shown
        assert tour.records()[0]["status"] == "ok"


def test_a_late_parameter_says_that_it_has_no_effect(notebook):
    assert notebook.run_all("your_model", QUICK, last=1) is None
    notebook.run("reps = 9")
    assert "The new reps will not take effect" in notebook.text


def test_a_report_leaves_out_what_was_measured_again():
    import nbformat

    from workbench.runner.jupyter import transcript

    def cell(source, count):
        shown = nbformat.v4.new_output("stream", text=f"of run {count}")
        return nbformat.v4.new_code_cell(source, execution_count=count, outputs=[shown])

    cells = [cell("timing = measure()", 4), cell("plot(timing)", 2), cell("print(other)", 3)]
    kept = ["of run" in str(cell.outputs) for cell in transcript._without_outdated(cells)]
    assert kept == [True, False, True]
