"""Each example of your_model in docs/running.md runs as written, and gives what the page says."""

import re
import shlex
import sys

import pytest
from support import ROOT, Result, call, needs_ttnn
from your_models import run_notebook

from workbench.runner import imports
from workbench.tools.run import parse_flags

pytestmark = pytest.mark.slow
PAGE = (ROOT / "docs/running.md").read_text().partition("\n## Your own model\n")[2].partition("\n## ")[0]
INTRODUCTION, *SECTIONS = PAGE.split("\n### ")
SECTIONS = {text.partition("\n")[0]: text for text in SECTIONS}
FLOPS = 2 * 8 * (64 * 256 + 256 * 32)


def blocks(text, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", text, re.S))


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])  # other tests have a mine.py too
    sys.modules.pop("mine", None)
    monkeypatch.setattr(imports, "_set_aside", {})
    monkeypatch.setattr(imports, "_homes", {})

    def run(title):
        text = SECTIONS[title]
        assert len((blocks(text, "python") + blocks(text, "sh")).splitlines()) <= 15
        (tmp_path / "mine.py").write_text(blocks(INTRODUCTION, "python") + blocks(text, "python"))
        records = []
        for line in blocks(text, "sh").splitlines():
            words = shlex.split(line, comments=True)
            if words[0] == "python":
                exec(words[2], {})
                continue
            promised = line.partition("# fails: ")[2]
            if "tt-mock" in words:  # ttnn keeps its mode for the life of a process
                call([*words, "--out", tmp_path], tmp_path, {"PYTHONPATH": str(ROOT)}, cwd=tmp_path)
            else:
                run_notebook(tmp_path, **parse_flags(words[3:]))
            records.append(Result(0, "", "", tmp_path).record)
            assert records[-1]["status"] == ("failed" if promised else "ok"), records[-1].get("error")
            assert promised.lower() in records[-1]["finding"].lower()
        return records

    yield run
    sys.modules.pop("mine", None)


def compared(record):
    return [row["tap"] for row in record["rows"] if row.get("tap") and row["status"] == "ok"]


def test_a_changed_module(example):
    (record,) = example("A changed module")
    assert (record["rows"][0]["status"], record["rows"][0]["median_ms"]) == ("wrong", None)
    assert record["summary"]["rel_l2"] < 0.01  # so only the float32 run could tell


def test_an_onnx_export(example):
    exported, quantised = example("An ONNX export")
    assert {"0", "1", "2", "3"} <= set(compared(exported))
    assert exported["summary"]["rel_l2"] < 1e-5 < 1e-3 < quantised["summary"]["rel_l2"] < 0.05
    assert quantised["summary"]["dtype"] == "int8"
    assert quantised["summary"]["total_bytes"] < 0.35 * exported["summary"]["total_bytes"]
    for record in (exported, quantised):
        summary = record["summary"]
        assert summary["time_ratio_low"] <= summary["time_ratio"] <= summary["time_ratio_high"]
        assert 0 < summary["floor_ms"] < record["rows"][1]["median_ms"] * 1e3
    assert exported["summary"]["flops"] == FLOPS


def test_a_jax_version(example):
    (record,) = example("A JAX version")
    assert compared(record) == ["0", "1", "2", "3", "(whole model)"]
    assert (record["summary"]["flops"], record["summary"]["dtype"]) == (FLOPS, "float32")
    assert list(record["outputs"]) == ["port in float32"]


def test_a_ttnn_version(example):
    needs_ttnn()
    (record,) = example("A ttnn version, with no card")
    summary = record["summary"]
    assert (summary["dtype"], summary["median_ms"], summary["rel_l2"]) == ("bfp8_b", None, None)
    assert summary["peak_l1_bytes"] > 0
    assert summary["target_floor_ms"] > 0
    assert "nothing was compared" in record["finding"]


def test_a_dump(example):
    _, record = example("Taps dumped on a device")
    assert compared(record) == ["0", "1"]
    assert record["implementation"].startswith("the dump device.npz@")


def test_a_quantised_module(example):
    (record,) = example("A quantised module")
    assert record["summary"]["dtype"] == "int8"
    assert record["summary"]["flops"] == FLOPS
    assert 1e-3 < record["summary"]["rel_l2"] < 0.05


def test_a_target(example):
    thor, p150 = example("A card that you do not have")
    matrices = 64 * 256 + 256 * 32
    vectors = 3 * 256 + 32
    assert thor["summary"]["target_bytes"] == 2 * (matrices + vectors)
    assert thor["summary"]["floor_ms"] == pytest.approx(2 * (matrices + vectors + 8 * 96) / 273e6)
    assert (thor["summary"]["fits"], thor["device"]["mode"]) == (True, "none")
    assert p150["summary"]["target_bytes"] == matrices * 17 // 16 + 2 * 32 * vectors
    assert (p150["summary"]["numerics"], p150["summary"]["median_ms"]) == ("emulated", None)
    assert 0.003 < p150["summary"]["rel_l2"] < 0.03


def test_a_sweep(example):
    (record,) = example("A range of sizes")
    assert record["params"]["sweep"] == "batch=1,8,32"  # as the report's command repeats it
    rows = [row for row in record["rows"] if "batch" in row]
    assert [(row["batch"], row["flops"]) for row in rows] == [(n, FLOPS * n // 8) for n in (1, 8, 32)]
    assert all(row["per_s"] == pytest.approx(1e3 * row["batch"] / row["median_ms"]) for row in rows)
