"""The denoise notebook, through real papermill."""

import csv
import json
import shutil
import subprocess
import sys

import pytest
from gr00t_files import write_checkpoint
from support import ROOT, call, chromium, examples, papermill, run_cells, said_twice


@pytest.fixture
def golden_run(tmp_path):
    folder = write_checkpoint(tmp_path / "<img src=x> model", "n17")
    return papermill(
        "denoise", tmp_path / "out", device="cpu", checkpoint=folder, sample=folder / "sample.npz", reps=12
    )


@pytest.mark.slow
def test_a_run_on_a_checkpoint(golden_run):
    record, (timed, emulated) = golden_run.record, golden_run.record["rows"]
    assert (golden_run.code, record["status"], record["params"]["version"]) == (0, "ok", "n17")
    assert (record["device"]["mode"], record["implementation"]) == ("real", "builtin")
    assert record["weights"].startswith("checkpoint")
    assert record["summary"]["reference_max_abs"] < 1e-5
    assert record["finding"] in golden_run.stdout
    assert list(record["outputs"]) == ["actions"]

    assert (timed["numerics"], len(timed["samples_ms"])) == ("native", 12)
    assert timed["x_floor"] == pytest.approx(timed["median_ms"] / timed["floor_ms"])
    assert timed["effective_gbs"] == pytest.approx(timed["total_bytes"] / timed["median_ms"] / 1e6)
    assert record["summary"]["median_ms"] == timed["median_ms"]
    assert (emulated["numerics"], emulated["dtype"], emulated["median_ms"]) == ("emulated", "bfp8_b", None)
    errors = {row["policy"]: row["rel_l2"] for row in record["summary"]["policies"]}
    assert len(set(errors.values())) == 4
    assert 0 < emulated["rel_l2"] == errors["mixed_dit"] < errors["bfp4_dit"]
    assert len(list(csv.DictReader((golden_run.folder / "rows.csv").open()))) == 2

    (legacy,) = golden_run.out.glob("bench_denoise_n17_*.json")
    assert legacy.read_text() == (golden_run.folder / legacy.name).read_text()
    stage = json.loads(legacy.read_text())["stages"]["denoise"]
    assert (stage["value"], stage["x_floor_512"]) == (timed["median_ms"], None)  # a CPU's time, a p150's floor

    assert "<img src=x>" not in golden_run.report
    assert said_twice(golden_run) == []
    assert "<code>tune</code>" not in golden_run.report  # that step did not run
    check_in_a_browser(golden_run)


def check_in_a_browser(result):
    from playwright.sync_api import sync_playwright

    requests, complaints, url = [], [], (result.folder / "report.html").as_uri()
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium()).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))  # a blocked load shows here
        page.goto(url)
        assert " ".join(page.locator(".finding, .more").all_inner_texts()) == result.record["finding"]
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) >= 5
        assert all(widths)
        assert not page.locator(".highlight").first.is_visible()
    assert [request for request in requests if not request.startswith("data:")] == [url]
    assert complaints == []


@pytest.mark.slow
def test_a_dry_run_from_a_wheel_needs_no_framework_and_no_plug_in(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    site = tmp_path / "site"
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), site, "zip")
    (site / "workbench_papermill.py").write_text("Engine = None")
    for name in ("torch", "ttnn", "jax"):
        (site / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")

    def run(*flags):
        return call(
            ["workbench", "run", "denoise", *flags], tmp_path / "outputs", {"PYTHONPATH": str(site)}, cwd=tmp_path
        )

    result = run("--version", "n16", "--dry-run")
    assert (result.code, result.record["device"]["mode"], result.record["environment"]["commit"]) == (0, "none", None)
    summary = result.record["summary"]
    assert (summary["target_bytes"], summary["median_ms"]) == (4_048_453_632, None)
    assert (round(summary["floor_ms_512"], 2), round(summary["floor_ms_400"], 2)) == (7.91, 10.12)
    legacy = json.loads(next(result.folder.glob("bench_denoise_n16_*.json")).read_text())
    assert (legacy["dry_run"], legacy["meta"]["bytes"]["n_tensors"], len(legacy["rows"])) == (True, 535, 134)
    assert all(row["probe"] and row["table_us"] is None for row in legacy["rows"])
    shapes = {(row["cls"], row["sk"]) for row in legacy["meta"]["sdpa"]}
    assert shapes == {("dit_self", 64), ("dit_cross_text", 64), ("dit_cross_image_n16", 96)}

    assert 'torch is not installed: run pip install ".[torch]"' in run("--size", "tiny", "--device", "cpu").error


@pytest.mark.slow
def test_the_documented_port(tmp_path, monkeypatch):
    (tmp_path / "my_denoise.py").write_text(examples("studies")[0])
    monkeypatch.syspath_prepend(tmp_path)
    result = run_cells("denoise", tmp_path, device="cpu", size="tiny", port="my_denoise:Port")
    (row,) = result.record["rows"]
    assert (result.code, result.record["implementation"]) == (0, "my_denoise:Port")
    assert row["total_bytes"] == 4 * 2 * 96 * 128 * 4  # steps, matrices, their size, bytes a value
    assert "my_denoise:Port" in result.record["finding"]
    assert json.loads(next(tmp_path.glob("bench_*.json")).read_text())["implementation"] == "my_denoise:Port"


@pytest.mark.slow
def test_a_port_with_wrong_actions_fails_the_run(tmp_path):
    (tmp_path / "bad.py").write_text(
        "from workbench.studies.denoise.builtin import BuiltinPort\n"
        "class Port(BuiltinPort):\n"
        "    def actions(self): return 1.5 * super().actions()[-1]\n"
    )
    port = f"{tmp_path}/bad.py:Port"
    result = run_cells("denoise", tmp_path, device="cpu", size="tiny", port=port, trace_layout="single", reps=3)
    assert "status wrong: relative L2 error 0.5" in result.error
    assert result.record["status"] == "failed"


@pytest.mark.slow
def test_the_ladder_and_the_profile_on_a_cpu(tmp_path):
    result = run_cells("denoise", tmp_path, device="cpu", size="tiny", ladder=True, reps=3, warmup=1)
    rungs = {row["rung"]: row for row in result.record["rows"] if "rung" in row}
    assert [row["status"] for row in rungs.values()] == ["ok", "skipped", "ok"]
    eager, compiled = rungs["eager"], rungs["compiled"]
    assert eager["x_faster_than_compiled"] == pytest.approx(compiled["median_ms"] / eager["median_ms"])
    assert min(eager["cosine"], compiled["cosine"]) > 0.999
    kernels = {row["op_class"]: row["kernels"] for row in result.record["summary"]["breakdown"]["classes"]}
    assert [kernels[name] for name in ("q, qkv", "attention", "attention out", "ff1", "ff2")] == [16] * 5
