"""`workbench gate`, and what `compare` makes of one round. Every time that is asserted is made up."""

import pytest
from records import run, store, timed

from workbench.report.answers import Answer
from workbench.runner import gate
from workbench.tools import cli

MODEL = """
import numpy as np
import settings

def net():
    return lambda x: x * settings.GAIN, np.arange(8, dtype=np.float32)
"""


@pytest.mark.parametrize(
    ("ratios", "verdict", "fails"),
    [
        ([1.1, 1.11, 1.09], "slower", True),
        ([1.0, 1.001, 0.999], "same", False),
        ([0.95, 0.97, 0.96], "not slower", False),
        ([1.5, 1.0, 1.2], "ambiguous", True),
        ([1.2, 0.8, 1.0], "ambiguous", False),
        ([1.0, 1.0], "ambiguous", False),
    ],
)
def test_what_rounds_decide(ratios, verdict, fails):
    outcome = gate.Outcome(Answer("the model", "unchanged", ""), ratios, 0.05)
    assert (outcome.verdict, outcome.is_slower) == (verdict, fails)
    assert ("least change that this could have seen" in outcome.sentence()) == (len(ratios) > 2)


@pytest.mark.slow
def test_two_checkouts_are_each_run_with_their_own_files(tmp_path, capsys, monkeypatch):
    for name, gain in (("old", 1), ("new", 2)):
        (tmp_path / name / "bench").mkdir(parents=True)
        (tmp_path / name / "bench/mine.py").write_text(MODEL)
        (tmp_path / name / "settings.py").write_text(f"GAIN = {gain}")
    monkeypatch.chdir(tmp_path / "new")
    specs = [f"{tmp_path}/{name}/bench/mine.py:net" for name in ("old", "new")]
    assert cli.main(["gate", *specs, "--device", "cpu", "--budget-s", "0"]) == 1
    shown = capsys.readouterr()
    assert shown.out.startswith("The outputs of the model changed")
    assert "the answers have changed" in shown.err and "too few rounds" in shown.err

    (tmp_path / "old/settings.py").unlink()
    assert cli.main(["gate", *specs, "--device", "cpu", "--budget-s", "0"]) == 1
    assert "imports settings from the other version" in capsys.readouterr().err


@pytest.mark.parametrize(("ms", "code"), [(11.5, 0), (20, 1)])
def test_one_round_a_side_gates_only_on_a_large_change(tmp_path, capsys, ms, code):
    sides = [str(store(tmp_path / name, run(timed("x", time)))) for name, time in (("a", 10), ("b", ms))]
    assert cli.main(["compare", *sides, "--fail-on-regression"]) == code
    shown = capsys.readouterr().out
    assert "too few to gate on" in shown and "sees 26% or more" in shown
