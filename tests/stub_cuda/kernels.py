"""The fused kernels under the oldest Triton that they support: compiled for each kind of GPU, and never run."""

import kernel_checks as checks
import pytest
import torch
import triton

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}  # the most that a block may have
BF16 = {"m": 51, "k": 1536, "n": 6144, "norm": checks.LAYER, "act": "gelu_tanh"}
FP8 = {"m": 10, "k": 4096, "n": 1024, "residual": torch.bfloat16, "dtype": "fp8_e4m3", "static": True}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_and_fits(capability):
    assert triton.__version__.startswith("3.6.")
    compiled = checks.compile_small_kernels(capability)
    for case in [BF16, FP8] if capability >= 89 else [BF16]:
        compiled += checks.compile_linear(case, capability=capability)
    assert len({kernel["name"] for kernel in compiled}) == 5
    for kernel in compiled:
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel
        assert kernel["spilled"] == 0, kernel
        assert kernel["waits_first"] == (capability >= 90), kernel
