"""Each study's torch path, on whichever card the stub stands for."""

import os

import pytest
from on_stub import warnings_of

CAPABILITY = int(os.environ["STUB_CAPABILITY"])
HAS_BF16 = CAPABILITY >= 80
HAS_FP8 = CAPABILITY >= 89
QUICK = {"size": "tiny", "warmup": 1, "reps": 3}


def graphed(run):
    """The rows that were timed. Each must be a CUDA graph's, and have a floor of this device."""
    assert (run["status"], run["device"]["kind"]) == ("ok", "cuda")
    assert warnings_of(run, "fallback") == []
    timed = [row for row in run["rows"] if row.get("median_ms")]
    for row in timed:
        assert row["device_median_ms"] is not None
        assert row["floor_device"] == os.environ["STUB_NAME"]
    return timed


@pytest.mark.parametrize(("version", "policy"), [("n16", "mixed_dit"), ("n17", "fp8")])
def test_denoise(study, version, policy):
    (row,) = graphed(study("denoise", version=version, policy=policy, **QUICK))
    widest = "bf16" if HAS_BF16 else "float32"
    assert row["dtype"] == ("fp8_e4m3" if policy == "fp8" and HAS_FP8 else widest)


def test_conv_slices(study):
    configs = ["auto", "h2cl", "fp32"] + ["bf16clat"] * HAS_BF16
    run = study("conv_slices", size="tiny", only="dl5", cfg=configs, calls=2)
    assert [row["config"] for row in graphed(run)] == configs
    assert run["rows"][0]["dtype"] == ("tf32" if HAS_BF16 else "float32")


def test_pi05_by_default_skips_jax_and_times_only_native_formats(study, monkeypatch):
    monkeypatch.setattr("torch.compile", lambda *_, **__: pytest.fail("kernels=plain must need no compiler"))
    monkeypatch.setenv("STUB_THROTTLED", "1")
    run = study("pi05_views", views="2", ablate=False, calibration_samples=1, accuracy_samples=1, **QUICK)
    statuses = {row["frontend"]: row["status"] for row in run["rows"]}
    assert statuses == {"torch_fp4": "ok", "torch_fp8": "ok", "jax_fp4": "skipped", "torch_bf16": "ok"}
    timed = [row["frontend"] for row in graphed(run)]
    assert timed == ["torch_fp8"] * HAS_FP8 + ["torch_bf16"] * HAS_BF16
    assert len(warnings_of(run, "throttled")) == len(timed)


def test_sonic_scaling(study):
    run = study("sonic_scaling", size="tiny", engines="torch", batch="16", max_batch=32, repeats=3)
    assert {row["dtype"] for row in graphed(run)} == ({"tf32", "bf16"} if HAS_BF16 else {"float32"})


def test_ptv3_taps(study):
    run = study("ptv3_taps", size="tiny", det=True, rank=False, crop=4, no_teacher=True)
    graphed(run)
    assert {row["numerics"] for row in run["rows"]} == {"native" if HAS_BF16 else "emulated"}
    assert bool(run["summary"]["headline"]) == HAS_BF16


def test_your_model(study):
    run = study("your_model", warmup=1, reps=3)
    assert [row["dtype"] for row in graphed(run)] == ["bf16"] * HAS_BF16 + ["float32"]
