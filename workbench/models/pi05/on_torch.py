"""Pi0.5's `Ops` in torch."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from workbench.backends.torch import cpu_matmuls
from workbench.backends.torch.ops import TorchOps, to_fp8
from workbench.core.ops import Norm, Tensor
from workbench.models.pi05.layout import Layout
from workbench.models.pi05.quantized import Quantized, Scheme


def make_ops(session: Any, layout: Layout, scheme: Scheme, tuned: bool = True) -> "TorchPi05":
    """The one place where torch's `Ops` for this model is chosen."""
    # Without bf16 instructions, a device is faster if each matrix is upcast as it is used.
    rates = {} if session.cuda or scheme.precision == "float32" else session.ceilings().tflops
    upcast = rates.get("float32", 0) > rates.get("bf16", 0) or "bf16" not in session.native_dtypes()
    ops = TorchPi05 if session.cuda or not tuned else CpuPi05
    return ops(layout, scheme, session.torch_device, "fp8_e4m3" in session.native_dtypes(), upcast)


def norm_to_fp8(x: Tensor, scale: Tensor, gain: Tensor | None, shift: Tensor | None, kind: str, eps: float) -> Tensor:
    y = x.float()
    if kind == "layer":
        y = y - y.mean(-1, keepdim=True)
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    y = y if gain is None else y * gain
    return to_fp8(y if shift is None else y + shift, scale)


class TorchPi05(Quantized, TorchOps):
    xp = torch

    def __init__(
        self, layout: Layout, scheme: Scheme, device: Any = "cpu", native_fp8: bool = False, upcast: bool = False
    ) -> None:
        TorchOps.__init__(self, {}, "float32" if scheme.precision == "float32" else "bf16", device)
        self.operands = torch.float32 if upcast else self.dtype
        self.load(layout, scheme, native_fp8)

    def facts(self, trace: Any) -> dict[str, Any]:
        return {"upcast": self.operands != self.dtype}

    def put(self, array: Any) -> Tensor:
        return torch.as_tensor(np.asarray(array, np.float32)).to(self.device)

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        return x.to(dtype)

    def round_e4m3(self, x: Tensor) -> Tensor:
        return to_fp8(x).float()

    def keep_matrix(self, name: str, w: Tensor) -> None:
        self.weights[name] = w.contiguous().T  # [in, out] and column-major, as cuBLASLt wants FP8

    def gemm(self, x: Tensor, weight: str, bias: str | None, scale: Tensor | None = None) -> Tensor:
        x = x.to(self.operands)
        b = self.weights[bias].to(self.operands) if bias else None
        if scale is None:
            return self.multiply(x, weight, b).to(self.dtype)
        y = self.multiply(x, weight, None).float() * scale
        return (y if b is None else y + b).to(self.dtype)

    def multiply(self, x: Tensor, weight: str, bias: Tensor | None) -> Tensor:
        return functional.linear(x, self.weights[weight].T.to(self.operands), bias)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None) -> Tensor:
        return super().attention(*(x.to(self.operands) for x in (q, k, v)), scale, mask).to(self.dtype)  # type: ignore[call-arg]

    # Native FP8. Here quantising is several small kernels; `kernels=compiled` makes one of them.

    def quantize(self, x: Tensor, scale: Tensor, norm: Norm | None = None) -> Tensor:
        if norm is None:
            return to_fp8(x, scale)
        gain, shift = (self.weights[name] if name else None for name in (norm.scale, norm.shift))
        return norm_to_fp8(x, scale, gain, shift, norm.kind, norm.eps)

    @property
    def calibrating(self) -> bool:
        return self.measured is not None or self.channels is not None

    def linear(self, x: Tensor, weight: str, bias: str | None = None, *, norm: Norm | None = None, **rest: Any) -> Any:
        if norm and self.weights[weight].dtype == torch.float8_e4m3fn and not self.calibrating:
            x, norm = self.quantize(x, self.input_scale(weight), norm), None
        return super().linear(x, weight, bias, norm=norm, **rest)

    def fp8_gemm(self, x: Tensor, scale: Tensor, weight: str, bias: str | None) -> Tensor:
        x8 = x if x.dtype == torch.float8_e4m3fn else self.quantize(x, scale)
        rows, b = x8.reshape(-1, x.shape[-1]).contiguous(), self.weights[bias] if bias else None
        y = torch._scaled_mm(rows, self.weights[weight], scale, self.scales[weight], bias=b, out_dtype=self.dtype)
        return y.reshape(*x.shape[:-1], -1)


class CpuPi05(TorchPi05):
    """Each matmul on oneDNN, where that measures faster. A matrix that needs no upcast is packed, once."""

    def multiply(self, x: Tensor, weight: str, bias: Tensor | None) -> Tensor:
        matrix = self.weights[weight]
        if matrix.is_mkldnn:
            return cpu_matmuls.onednn(x, matrix, bias, None)
        as_stored = matrix.dtype == self.operands
        matrix = matrix.T.to(self.operands)
        if not cpu_matmuls.prefers_onednn(x, matrix, packed=as_stored):
            return functional.linear(x, matrix, bias)
        if as_stored:
            matrix = self.weights[weight] = cpu_matmuls.pack(matrix)
        return cpu_matmuls.onednn(x, matrix, bias, None)
