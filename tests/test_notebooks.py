"""What holds for every shipped notebook."""

import json
import re

import nbformat
import pytest
from support import ROOT, call, run_cells, text_faults

import workbench as wb
from workbench.core.result import Result
from workbench.runner import parameters
from workbench.runner.jupyter import cells

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
SMALL = {
    "denoise": {"size": "tiny", "reps": 6, "error_budget": 0.02},
    "sonic_scaling": {"size": "tiny", "batch": "2,16", "max_batch": 32, "engines": "ort_cpu,torch_cpu"},
    "ptv3_taps": {"size": "tiny", "crop": 4, "det": True, "threads": 1},
    "conv_slices": {"size": "tiny", "only": "dl5,z0", "cfg": "auto,h2"},
    "your_model": {"reps": 6, "warmup": 1, "target": "thor", "sweep": "batch=1,4", "dtype": "float32"},
    "pi05_views": {"size": "tiny", "views": "1,2", "frontends": "torch_bf16", "reps": 6, "accuracy_samples": 1},
}


def code_of(path):
    found = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    return ["".join(cell["source"]) for cell in found if "parameters" not in cell["metadata"].get("tags", ())]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_uses_at_most_ten_documented_names_beside_wb(path):
    code = "\n".join(code_of(path))
    imports = re.findall(r"(?:from|import) workbench.*", code)
    assert all(re.fullmatch(r"import workbench as wb|from workbench.studies import \w+ as study", x) for x in imports)
    used = set(re.findall(r"\bstudy\.(\w+)", code))
    assert len(used) <= 10
    assert used <= set(re.findall(r"`study\.(\w+)", (ROOT / "docs/studies.md").read_text()))
    assert set(re.findall(r"\bwb\.(\w+)", code)) <= set(wb.__all__)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_no_cell_overwrites_a_parameter(path):
    declared = parameters.declared(json.loads(path.read_text())).keys() | wb.Params.model_fields.keys()
    takes_them = "globals()" in "".join(code_of(path))
    assert not takes_them or {name for source in code_of(path) for name in cells.names(source).sets} & declared == set()


def test_an_earlier_releases_copy_is_refused_in_one_line(tmp_path):
    notebook = nbformat.read(ROOT / "notebooks/denoise.ipynb", 4)
    notebook.metadata["workbench"] = {}
    nbformat.write(notebook, tmp_path / "mine.ipynb")
    assert "workbench init" in call(["papermill", tmp_path / "mine.ipynb", "-p", "out", tmp_path], tmp_path).error


def plots_of(study, out, **params):
    shown = []
    run_cells(study, out, shown.append, **params)
    drawn = [thing.plot() if isinstance(thing, Result) else thing for thing in shown]
    return [plot for plot in drawn if isinstance(plot, wb.plots.Plot)]


@pytest.mark.parametrize("study", SMALL)
@pytest.mark.slow
def test_no_plot_of_a_study_has_clipped_or_overlapping_text(tmp_path, study):
    plots = plots_of(study, tmp_path, device="cpu", **SMALL[study])
    assert plots
    for plot in plots:
        plot.png()
        assert text_faults(plot) == [], plot


@pytest.mark.slow
def test_nor_has_a_plot_of_a_profile(tmp_path, shared):
    path = shared / "samples/profiles/bh_p100_dlv3.csv"
    plots = plots_of("tt_profile", tmp_path, ops_csv=path) + plots_of("profile", tmp_path)
    assert len(plots) >= 3
    assert [text_faults(plot) for plot in plots] == [[]] * len(plots)
