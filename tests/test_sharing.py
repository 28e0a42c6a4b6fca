"""What is shared gives nothing away, and is true."""

import json
import shlex
import sys

import nbformat
import pytest
from records import run, store, timed
from support import call, papermill, write_notebook

import workbench as wb
from workbench.tools import cli


def published(tmp_path):
    assert cli.main(["site", str(tmp_path / "outputs"), "--out", str(tmp_path / "site")]) == 0
    return "".join(path.read_text() for path in (tmp_path / "site").rglob("*.html"))


def test_only_a_runs_own_parameters_are_kept_of_a_command_line(tmp_path):
    script = "import workbench as wb\nwb.start_run('s', values={'device': 'cpu', 'budget_s': 1e-3}).finish('done')"
    (tmp_path / "bench.py").write_text(script)
    typed = "--token SECRET --key=SECRET -pSECRET --pass -SECRET SECRET=1 --fast --device cpu --budget-s=1e-3 SECRET"
    result = call([sys.executable, "bench.py", *typed.split()], tmp_path / "outputs", cwd=tmp_path)
    kept = "bench.py --token … --key=… … --pass … … --fast --device cpu --budget-s=1e-3 …"
    assert result.ok["source"]["argv"] == shlex.split(kept)
    assert "SECRET" not in published(tmp_path) + "".join(path.read_text() for path in result.folder.iterdir())


def test_the_site_leaves_out_a_token_that_an_earlier_release_stored(tmp_path):
    source = {"file": "bench.py", "commit": None, "argv": ["bench.py", "--token", "SECRET"], "about": None}
    folder = store(tmp_path / "outputs/study/1", run(timed("x", 10), source=source))
    (folder / "report.html").write_text("<body>python bench.py --token SECRET")
    text = published(tmp_path)
    assert "bench.py --token" in text and "SECRET" not in text


@pytest.mark.parametrize("name", ["report.html", "notebook.ipynb", "record.json"])
def test_the_site_follows_no_link_out_of_a_run(tmp_path, name):
    private = store(tmp_path / "private", run(finding="SECRET"))
    (private / "report.html").write_text("SECRET")
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("SECRET")]), private / "notebook.ipynb")
    folder = store(tmp_path / "outputs/study/1", run(timed("x", 10)))
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to(private / name)
    assert "SECRET" not in published(tmp_path)


def test_a_run_without_its_report_has_failed(tmp_path):
    started = wb.start_run("s", values={"out": tmp_path})
    (started.folder / "report.html").mkdir()
    with pytest.raises(wb.WorkbenchError, match=r"report\.html"):
        started.finish("done")
    stored = json.loads((started.folder / "record.json").read_text())
    assert (stored["status"], stored["finding"], started.record["status"]) == ("failed", "done", "failed")


@pytest.mark.slow
def test_a_headless_run_without_its_report_has_failed(tmp_path):
    code = "import workbench as wb\nrun = wb.start_run('s', wb.Params, globals())\n"
    code += "(run.folder / 'report.html').mkdir()\nrun.finish('done')"
    result = papermill(write_notebook(tmp_path / "study.ipynb", "out = None", code), tmp_path / "runs")
    assert "report.html" in result.error
    assert result.record["status"] == "failed"
