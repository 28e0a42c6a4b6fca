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
    ("ratios", "verdict", "code"),
    [
        ([1.1, 1.11, 1.095], "slower", 1),
        ([1.0, 1.001, 0.999], "same", 0),
        ([0.95, 0.965, 0.96], "not slower", 0),
        ([1.5, 1.0, 1.2], "unsettled", 3),
        ([1.2, 0.8, 1.0], "unsettled", 3),
        ([2.0, 2.0], "unsettled", 3),
    ],
)
def test_what_rounds_decide(monkeypatch, capsys, ratios, verdict, code):
    outcome = gate.Outcome(Answer("the model", "unchanged", ""), [1.0] * len(ratios), ratios, 0.05)
    monkeypatch.setattr(gate, "gate_models", lambda *_, **__: outcome)
    assert (outcome.verdict, cli.main(["gate", "a.py:net", "b.py:net"])) == (verdict, code)
    assert ("slower" in "".join(capsys.readouterr())) == ("slower" in verdict)


@pytest.mark.slow
@pytest.mark.parametrize("asked", [None, "2"])
def test_each_version_has_one_thread_unless_more_are_asked_for(tmp_path, monkeypatch, asked):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if asked:
        monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "import pathlib, torch\ndef net():\n"
        "    pathlib.Path('threads').write_text(str(torch.get_num_threads()))\n"
        "    return torch.nn.Tanh(), torch.ones(4)"
    )
    assert cli.main(["gate", "mine.py:net", "mine.py:net", "--device", "cpu", "--budget-s", "0"]) == 3
    assert (tmp_path / "threads").read_text() == (asked or "1")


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
    assert "the answers have changed" in shown.err

    (tmp_path / "old/settings.py").unlink()
    assert cli.main(["gate", *specs, "--device", "cpu", "--budget-s", "0"]) == 1
    assert "imports settings from the other version" in capsys.readouterr().err


@pytest.mark.parametrize(("ms", "code"), [(11.5, 0), (20, 1)])
def test_one_round_a_side_gates_only_on_a_large_change(tmp_path, capsys, ms, code):
    sides = [str(store(tmp_path / name, run(timed("x", time)))) for name, time in (("a", 10), ("b", ms))]
    assert cli.main(["compare", *sides, "--fail-on-regression"]) == code
    shown = capsys.readouterr().out
    assert "too few to gate on" in shown and "sees 26% or more" in shown
