"""The CPU's tuned path gives what the plain one does, and torch's rounding what `formats` defines."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.backends.torch import cpu_matmuls
from workbench.backends.torch.cpu_ops import CpuEmulatingOps, CpuOps
from workbench.backends.torch.ops import ACTIVATIONS, DTYPES, EmulatingOps, TorchOps
from workbench.backends.torch.rounding import round_weight
from workbench.core import formats
from workbench.core.ops import Norm


@pytest.mark.parametrize("dtype", ["float32", "bf16"])
@pytest.mark.parametrize("act", [None, *ACTIVATIONS])
def test_packed_matmuls_equal_plain_ones(monkeypatch, dtype, act):
    if not cpu_matmuls.has_onednn(DTYPES[dtype]):
        pytest.skip(f"oneDNN has no {dtype} on this processor")
    monkeypatch.setattr(cpu_matmuls, "_choices", {})
    monkeypatch.setattr(cpu_matmuls, "_best_times", lambda *_: [2.0, 1.0])
    rng = np.random.default_rng(0)
    weights = {"w": rng.standard_normal((40, 24), np.float32) / 6, "b": rng.standard_normal(24, np.float32)}
    plain, tuned = TorchOps(weights), CpuOps(weights, dtype)
    for shape in ((5, 40), (2, 70, 40)):
        x = rng.standard_normal(shape, np.float32)
        found, expected = (
            ops.linear(ops.upload(x), "w", "b", norm=Norm(), act=act, gate=0.5, residual=ops.upload(x[..., :1]))
            for ops in (tuned, plain)
        )
        assert wb.check_close(found, expected, 1e-5 if dtype == "float32" else 0.01)
    assert tuned.weights["w"].is_mkldnn
    assert torch.equal(tuned.weight("w"), plain.weight("w").to(DTYPES[dtype]))


@pytest.mark.parametrize("dtype", ["bf16", "bfp4_b", "fp8_e4m3", "float32"])
@pytest.mark.parametrize("act", [None, "gelu_tanh"])
def test_emulating_with_bf16_instructions_rounds_in_the_same_places(dtype, act):
    if not cpu_matmuls.has_bf16_instructions():
        pytest.skip("this processor has no bf16 instructions")
    rng = np.random.default_rng(0)
    weights = {"w": rng.standard_normal((64, 96), np.float32) / 8, "b": rng.standard_normal(96, np.float32)}
    plan = {"w": wb.TensorSpec((64, 96), dtype), "b": wb.TensorSpec((96,), "bf16")}
    x = rng.standard_normal((50, 64), np.float32)
    found, expected = (
        ops.linear(ops.upload(x), "w", "b", norm=Norm(), act=act, gate=0.3, residual=ops.upload(x[:, :1]))
        for ops in (CpuEmulatingOps(weights, plan), EmulatingOps(weights, plan))
    )
    assert (found != expected).float().mean() < 0.01  # a sum in another order can cross a rounding's edge
    assert wb.check_close(found, expected, 5e-4)


def test_blas_keeps_a_matmul_that_it_does_faster(monkeypatch):
    monkeypatch.setattr(cpu_matmuls, "_choices", {})
    monkeypatch.setattr(cpu_matmuls, "_best_times", lambda *_: [1.0, 2.0])
    ops = CpuOps({"w": np.ones((4, 4), np.float32)})
    assert ops.linear(torch.ones(1, 4), "w").tolist() == [[4.0] * 4]
    assert not ops.weights["w"].is_mkldnn


@given(
    st.sampled_from(["bf16", "fp8_e4m3", "bfp8_b", "bfp4_b"]),
    st.sampled_from([(3, 32), (40, 16), (5, 7)]),
    st.integers(-140, 100),
    st.integers(0, 2**32),
)
def test_rounding_on_torch_is_the_formats_own(dtype, shape, power, seed):
    rng = np.random.default_rng(seed)
    coarse = rng.integers(-300, 300, shape) * 2.0 ** rng.integers(-9, 1, shape)  # with many ties
    w = np.float32(np.where(rng.random(shape) < 0.5, coarse, rng.standard_normal(shape)) * 2.0**power)
    w[0] = 0
    values, scale = round_weight(torch.from_numpy(w.copy()), dtype)
    assert np.array_equal((values.float() * scale).numpy(), formats.round_scaled(w, dtype))
