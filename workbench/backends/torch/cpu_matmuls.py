"""Matmuls on a CPU, by whichever of torch's libraries is fastest here. That differs by processor."""

import time
from collections.abc import Callable

import torch
from torch.nn import functional

from workbench.core.ops import Activation

# What oneDNN applies to a matmul while it is still in registers: its name for each, and the variant.
FUSED: dict[Activation | None, tuple[str, str]] = {
    None: ("none", ""),
    "relu": ("relu", ""),
    "silu": ("swish", ""),
    "sigmoid": ("sigmoid", ""),
    "tanh": ("tanh", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
}
TRIALS = 5
# A trial finds its matrix in the cache, which flatters BLAS. The margin also keeps noise from changing the choice.
BLAS_MUST_WIN_BY = 1.15

_choices: dict[tuple[object, ...], bool] = {}


def has_onednn(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def has_bf16_instructions() -> bool:
    return has_onednn(torch.bfloat16) and torch.cpu._is_avx512_bf16_supported()


def pack(weight: torch.Tensor) -> torch.Tensor:
    """An [out, in] matrix in the order that oneDNN's kernel reads it, which a plain call works out each time."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)


def onednn(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, act: Activation | None) -> torch.Tensor:
    """act(x @ weight.T + bias), for a matrix that is packed or not."""
    name, variant = FUSED[act]
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, name, [], variant)


def prefers_onednn(x: torch.Tensor, weight: torch.Tensor, packed: bool) -> bool:
    """Is oneDNN faster than BLAS for this matmul? Each shape is measured once in a process."""
    if x.dtype != weight.dtype or not x.numel() or not has_onednn(weight.dtype):
        return False
    rows = x.numel() // x.shape[-1]
    key = (rows.bit_length(), weight.shape, weight.dtype, packed, torch.get_num_threads())
    if key not in _choices:
        sample = x.reshape(rows, -1)[:1024]
        theirs = pack(weight) if packed else weight
        blas_s, onednn_s = _best_times(
            lambda: functional.linear(sample, weight), lambda: onednn(sample, theirs, None, None)
        )
        _choices[key] = onednn_s < BLAS_MUST_WIN_BY * blas_s
    return _choices[key]


def _best_times(*ways: Callable[[], object]) -> list[float]:
    """They take turns, so that whatever else slows the host slows each."""
    best = [float("inf")] * len(ways)
    for _ in range(TRIALS):
        for i, way in enumerate(ways):
            start = time.perf_counter()
            way()
            best[i] = min(best[i], time.perf_counter() - start)
    return best
