import sys

import numpy as np
import pytest
import support
from safetensors.numpy import load_file

import workbench as wb
from workbench.studies import pi05_views

GOLDEN = support.GOLDENS / "pi05_tiny_golden.safetensors"
PORT = """
import os
from workbench.studies.pi05_views.builtin import Builtin

class Mine:
    def __init__(self, request):
        self.cell = (request.precision, request.num_views)
        if self.cell == ("fp8", 1):
            os.abort()
        if self.cell == ("fp8", 2):
            raise NotImplementedError("no FP8 yet")
        self.ours = Builtin(request)

    def calibrate(self, observations, percentile):
        self.facts = {"seen": [len(observations), percentile]}
        self.ours.calibrate(observations, percentile)

    def infer(self, images, noise):
        if self.cell == ("fp4", 2):
            images = images[[0, 0]]
        return self.ours.infer(images, noise)
"""


def start(tmp_path, **changes):
    values = support.defaults("pi05_views", out=tmp_path, device="cpu", size="tiny") | changes
    run = wb.start_run("pi05_views", pi05_views.Params, values)
    try:
        return run, pi05_views.prepare(run)
    finally:
        run.close()


@pytest.fixture(autouse=True)
def no_checkpoints_from_the_environment(monkeypatch):
    monkeypatch.delenv("PI05_CKPT", raising=False)
    monkeypatch.delenv("PI05_JAX_CKPT", raising=False)


@pytest.mark.slow
def test_the_notebook(tmp_path):
    flags = {"size": "tiny", "views": 2, "frontends": "torch_fp8,torch_bf16", "calibration_samples": 2}
    result = support.papermill("pi05_views", tmp_path, device="cpu", **flags)
    assert result.code == 0, result.stderr
    record = result.record
    fp8, bf16 = record["rows"]
    assert (fp8["numerics"], fp8["p50_ms"], fp8.get("floor_ms")) == ("emulated", None, None)
    assert 0 < fp8["target_floor_ms"] < bf16["target_floor_ms"]
    assert fp8["calibration_samples"] == 2 and fp8["calibrate_ms"] > 0
    assert 0.9 < fp8["cos_vs_fp32_ref"] < bf16["cos_vs_fp32_ref"] < 1
    assert len(bf16["samples_ms"]) == 60 and bf16["floor_device"] == record["device"]["name"]
    assert all(bf16[name] > 0 for name in ("p95_ms", "replay_p50_ms", "vision_ms", "prefix_ms", "expert_ms"))
    assert (len(fp8["error_by_dim"]), len(fp8["error_by_step"])) == (32, 10)
    assert [variant["calibration_samples"] for variant in record["summary"]["ablations"]] == [2, 1]
    assert "tiny" in record["finding"] and "synthetic weights" in record["finding"]
    assert record["summary"]["breakdown"]["classes"][0]["ms"] in bf16["profile_ms"]
    kernels = {row["op_class"]: row["kernels"] for row in record["summary"]["breakdown"]["classes"]}
    assert [kernels[f"{stage} MLP"] for stage in ("vision", "prefix", "expert")] == [2, 2, 40]
    assert dict(zip(bf16["profile_op_class"], bf16["profile_floor_ms"], strict=True))["expert MLP"] > 0
    assert result.report.count("<img") == 6
    assert support.said_twice(result) == []


@pytest.mark.slow
def test_a_port_outside_the_package_and_cells_that_fail_alone(tmp_path):
    (tmp_path / "my_pi05.py").write_text(PORT)
    port = f"{tmp_path}/my_pi05.py:Mine"
    result = support.run_cells(
        "pi05_views",
        tmp_path,
        device="cpu",
        size="tiny",
        views="1,2",
        frontends="torch_fp8,torch_fp4",
        port=port,
    )
    crashed, skipped, fine, blind = result.record["rows"]
    assert [row["status"] for row in (crashed, skipped, fine, blind)] == ["error", "skipped", "ok", "wrong"]
    assert fine["seen"] == [8, 99.9] and fine["p50_ms"] > 0 and fine.get("floor_ms") is None
    assert "camera 2" in blind["reason"] and blind["p50_ms"] is None
    assert "2 of 4 rows failed" in result.error and port in result.record["finding"]


def test_a_dry_run_counts_true_size(tmp_path):
    record = support.run_cells("pi05_views", tmp_path, dry_run="true").record
    rows = {(row["frontend"], row["num_views"]): row for row in record["rows"]}
    assert len(rows) == 12 and record["device"]["mode"] == "none"
    assert rows["torch_fp8", 2]["expert_floor_ms"] == pytest.approx(3.114e9 / 273e6, rel=0.01)
    assert rows["torch_fp4", 3]["unfused_ms"] > rows["torch_fp4", 2]["unfused_ms"] + 1
    assert rows["torch_fp4", 2]["floor_ms"] < rows["torch_fp8", 2]["floor_ms"] < rows["torch_bf16", 2]["floor_ms"]
    assert "Nothing was measured" in record["finding"]


def write_reference(path, **changes):
    golden = load_file(GOLDEN)
    images = golden["io.images"].transpose(0, 2, 3, 1)[:, None]
    data = dict(zip(("arg0_base_rgb", "arg1_left_wrist_rgb", "arg2_right_wrist_rgb"), images, strict=True)) | {
        "arg7_tokenized_prompt": np.pad(golden["io.tokens"], (0, 3))[None],
        "arg8_tokenized_prompt_mask": np.arange(8)[None] < 5,
        "arg9_noise": golden["io.noise"][None],
        "pytorch_raw_output": golden["io.expected_actions_3v"][None],
    }
    np.savez(path, **{key: value for key, value in (data | changes).items() if value is not None})
    return path


@pytest.mark.slow
def test_the_users_reference_and_a_checkpoint_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("PI05_CKPT", str(GOLDEN))
    run, job = start(tmp_path, views=3, reps=3, reference=write_reference(tmp_path / "reference.npz"))
    row = pi05_views.Trial(job, pi05_views.float32_answers(job), "torch_bf16", 3).accuracy()
    assert run.record["weights"].startswith("checkpoint") and row["reference"] == "user"
    assert row["cos_vs_fp32_ref"] > 0.99


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"views": "1,4"}, "views"),
        ({"frontends": "torch_fp5"}, "did you mean"),
        ({"prompt": "pick it up"}, "needs tokenizer"),
        ({"prompt": "2, 999999"}, "outside the vocabulary"),
        ({"jax_checkpoint": GOLDEN}, "not an Orbax checkpoint"),
        ({"port": "flashrt"}, "needs the flash_rt package"),
    ],
)
def test_bad_parameters(tmp_path, monkeypatch, changes, words):
    monkeypatch.setitem(sys.modules, "flash_rt", None)
    with pytest.raises(wb.WorkbenchError, match=words):
        start(tmp_path, **changes)


def test_a_reference_with_a_missing_key(tmp_path):
    with pytest.raises(wb.WorkbenchError, match=r"reference\.npz has no arg9_noise"):
        start(tmp_path, reference=write_reference(tmp_path / "reference.npz", arg9_noise=None))


SCALED = """
from workbench.studies.pi05_views.builtin import Builtin

class Scaled(Builtin):
    def infer(self, images, noise):
        return 1.1 * super().infer(images, noise)
"""


@pytest.mark.slow
def test_actions_of_the_right_direction_and_another_size_are_wrong(tmp_path):
    (tmp_path / "scaled.py").write_text(SCALED)
    options = {"device": "cpu", "size": "tiny", "views": 1, "frontends": "torch_bf16", "accuracy_samples": 1}
    (row,) = support.run_cells("pi05_views", tmp_path, port=f"{tmp_path}/scaled.py:Scaled", **options).record["rows"]
    assert (row["status"], row["p50_ms"], row["worst_cos"] > 0.99) == ("wrong", None, True)
