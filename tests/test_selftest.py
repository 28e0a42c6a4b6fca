import importlib
import os
import sys

import cloudpickle
import pytest
from support import ROOT, needs_ttnn

import workbench as wb
from workbench.core import record
from workbench.runner.remote import suite
from workbench.tools import cli, doctor
from workbench.tools.run import find_notebook
from workbench.tools.selftest import parts

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # so that a worker need not import pytest


@pytest.fixture(autouse=True)
def quick_doctor(monkeypatch):
    monkeypatch.setattr(doctor, "back_ends", lambda _: [])  # it imports every framework


@pytest.mark.slow
def test_no_failure_hides_a_later_part(monkeypatch, tmp_path, capsys):
    broken = [
        parts.Part("crash", lambda *_: os.abort(), needs=()),
        parts.Part("raise", lambda *_: 1 / 0, needs=()),
        parts.Part("values", lambda *_: wb.check_close([1.0], [2.0]), needs=()),
        parts.Part("absent", lambda *_: None, needs=("no_such_framework",)),
    ]
    (real,) = [part for part in parts.PARTS if part.name == "notebook-your_model"]
    monkeypatch.setattr(parts, "PARTS", [*broken, real])
    assert cli.main(["selftest", "--device", "cpu", "--out", str(tmp_path)]) == 1

    (folder,) = tmp_path.glob("selftest/*")
    rows = record.load(folder)["rows"]
    assert [row["status"] for row in rows] == ["error", "error", "wrong", "skipped", "ok"]
    assert (rows[2]["values"], rows[4]["values"]) == ("differ", "match")
    shown = capsys.readouterr().out
    assert (folder / "summary.txt").read_text() in shown
    assert "1 of 5 parts passed, 3 failed, 1 skipped" in shown
    assert str(folder) in shown
    assert "Fatal Python error: Aborted" in (folder / "logs/crash.log").read_text()
    assert "ZeroDivisionError" in (folder / "logs/raise.log").read_text()
    assert "Devices" in (folder / "doctor.txt").read_text()


@pytest.mark.slow
def test_on_the_mock_values_are_said_to_be_unchecked(tmp_path, capsys):
    needs_ttnn()
    assert cli.main(["selftest", "--device", "tt-mock", "--only", "notebook-denoise", "--out", str(tmp_path)]) == 0
    (folder,) = tmp_path.glob("selftest/*")
    assert [row["values"] for row in record.load(folder)["rows"]] == ["unchecked"]
    assert "none was checked" in capsys.readouterr().out


def test_an_unknown_part_is_refused_before_anything_runs(tmp_path, capsys):
    assert cli.main(["selftest", "--device", "cpu", "--only", "celings", "--out", str(tmp_path)]) == 1
    assert "did you mean ceilings?" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("params/suites/*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_suite_has_only_valid_parameters(path):
    for _, study, values, _ in suite.expand(suite.read(path), None):
        assert find_notebook(study).exists()
        params = importlib.import_module(f"workbench.studies.{study}").Params
        assert values.keys() <= params.model_fields.keys()
        params.parse(params.defaults() | values)
