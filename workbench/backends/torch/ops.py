"""`Ops` in plain torch, and the same with number formats emulated."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from workbench.backends import emulation
from workbench.backends.torch import cpu_matmuls
from workbench.backends.torch.rounding import round_activation, round_weight
from workbench.core import formats
from workbench.core.errors import WorkbenchError
from workbench.core.ops import Activation, Norm, Plan, Tensor

DTYPES = {
    "float32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
}


def _geglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return functional.gelu(gate, approximate="tanh") * up


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "geglu": _geglu,
}


def to_fp8(x: Tensor, scale: Tensor | None = None) -> Tensor:
    """The nearest E4M3 values of x / scale. They saturate, where a plain cast would give NaN."""
    scaled = x if scale is None else x.float() / scale
    return scaled.clamp(-formats.FP8_MAX, formats.FP8_MAX).to(torch.float8_e4m3fn)


def quantize_fp8(x: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """E4M3 values and their per-tensor scale, taken from the largest value unless given."""
    if scale is None:
        scale = (x.abs().amax().float() / formats.FP8_MAX).clamp(min=1e-12)
    return to_fp8(x, scale), scale


class TorchOps:
    """Activations are in `dtype`. So are the weights, but for those that `plan` puts in fp8_e4m3."""

    def __init__(
        self, weights: Mapping[str, Any], dtype: str = "float32", device: Any = "cpu", plan: Plan | None = None
    ) -> None:
        self.dtype = DTYPES[dtype]
        self.device = torch.device(device)
        self.plan = plan or {}
        self.scales: dict[str, Tensor] = {}
        self.weights = {name: self.upload_weight(name, array) for name, array in weights.items()}

    def upload(self, array: Any) -> Tensor:
        """Floats take the activation dtype. Strides are kept, so a transposed view costs no copy."""
        x = torch.as_tensor(array)
        return x.to(self.device, self.dtype if x.is_floating_point() else x.dtype)

    def upload_weight(self, name: str, array: Any) -> Tensor:
        if name not in self.plan or self.plan[name].dtype != "fp8_e4m3":
            return self.upload(array)
        shape = tuple(array.shape)
        if len(shape) != 2 or (self.device.type == "cuda" and any(n % 16 for n in shape)):
            raise WorkbenchError(f"FP8 matmuls need a matrix whose sides are multiples of 16, and {name} is {shape}")
        w, self.scales[name] = quantize_fp8(torch.as_tensor(array).to(self.device))
        return w.T.contiguous().T  # cuBLASLt wants it column-major

    def weight(self, name: str) -> Tensor:
        return self.weights[name]

    def matmul(self, x: Tensor, weight: str, bias: str | None) -> Tensor:
        """The matmul inside `linear`: the step that quantised and emulated variants replace."""
        w, b = self.weight(weight), self.weight(bias) if bias else None
        if weight not in self.scales:
            return functional.linear(x, w.T, b)
        x8, scale = quantize_fp8(x.reshape(-1, x.shape[-1]).contiguous())
        late = b is not None and self.dtype == torch.float32  # cuBLASLt adds no bias to a float32 result
        y = torch._scaled_mm(x8, w, scale, self.scales[weight], bias=None if late else b, out_dtype=self.dtype)
        return (y + b if late else y).reshape(*x.shape[:-1], -1)

    def store(self, x: Tensor) -> Tensor:
        """What a step's result is once written to memory: the step that emulation replaces."""
        return x

    def linear(
        self,
        x: Tensor,
        weight: str,
        bias: str | None = None,
        *,
        norm: Norm | None = None,
        act: Activation | None = None,
        gate: Tensor | float | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        y = self.matmul(self.norm(x, norm) if norm else x, weight, bias)
        y = self.activation(y, act) if act else self.store(y)
        if gate is not None:
            y = self.mul(y, gate)
        return y if residual is None else self.add(residual, y)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        scale, shift = (self.weight(name) if name else None for name in (norm.scale, norm.shift))
        if norm.kind == "layer":
            return self.store(functional.layer_norm(x, x.shape[-1:], scale, shift, norm.eps))
        y = functional.rms_norm(x, x.shape[-1:], scale, norm.eps)
        return self.store(y if shift is None else y + shift)

    def activation(self, x: Tensor, act: Activation) -> Tensor:
        return self.store(ACTIVATIONS[act](x))

    def split_heads(self, x: Tensor, heads: Sequence[int]) -> list[Tensor]:
        return list(x.unflatten(-1, (sum(heads), -1)).transpose(-2, -3).split(list(heads), dim=-3))

    def attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None) -> Tensor:
        if q.ndim == 3:  # the fused kernels need a batch axis
            return self.attention(q[None], k[None], v[None], scale, mask)[0]
        grouped = k.shape[-3] != q.shape[-3]
        y = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=grouped)
        return self.store(y.transpose(-2, -3).flatten(-2))

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self.store(a + b)

    def mul(self, a: Tensor, b: Tensor | float) -> Tensor:
        return self.store(a * b)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(parts), dim=axis)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x.reshape(tuple(shape))

    def gather(self, x: Tensor, index: Tensor) -> Tensor:
        return functional.embedding(index, x)


class EmulatingOps(TorchOps):
    """Float32 arithmetic on weights rounded as `plan` says, with each step's result rounded to `activations`.

    A matrix in one of `emulation.BOTH_OPERANDS` also gets its input in that format.
    Math fidelity and approximate functions are not modelled.
    With everything in float32 it is the reference, and holds no copy of the weights.
    """

    def __init__(self, weights: Mapping[str, Any], plan: Plan, activations: str = "bf16", device: Any = "cpu") -> None:
        self.activations = DTYPES[activations]
        self.weight_scales: dict[str, float] = {}
        self.scratch = torch.empty(0)
        super().__init__(weights, "float32", device, plan)

    def upload(self, array: Any) -> Tensor:
        x = super().upload(array)
        return self.store(x) if x.is_floating_point() else x

    def upload_weight(self, name: str, array: Any) -> Tensor:
        values, self.weight_scales[name] = round_weight(super().upload(array), self.plan[name].dtype)
        return values

    def weight(self, name: str) -> Tensor:
        values = self.weights[name].float()
        return values if self.weight_scales[name] == 1 else values * self.weight_scales[name]

    def matmul(self, x: Tensor, weight: str, bias: str | None) -> Tensor:
        if self.plan[weight].dtype == "fp8_e4m3":
            x8, scale = quantize_fp8(x)
            x = x8.float() * scale
        elif self.plan[weight].dtype in emulation.BOTH_OPERANDS:
            x = round_activation(self.plan[weight].dtype, x)
        matrix = self._widened(weight)
        b = self.weight(bias) if bias else None
        if self.device.type == "cpu" and cpu_matmuls.prefers_onednn(x, matrix, packed=False):
            return cpu_matmuls.onednn(x, matrix, b, None)
        return functional.linear(x, matrix, b)

    def _widened(self, name: str) -> Tensor:
        """[out, in] in float32. One buffer serves every matrix, since fresh memory would cost more than the matmul."""
        stored = self.weights[name].T
        if stored.dtype == torch.float32:
            return stored
        if self.scratch.numel() < stored.numel():
            self.scratch = torch.empty(stored.numel(), device=self.device)
        matrix = self.scratch[: stored.numel()].view(stored.shape).copy_(stored)
        return matrix if self.weight_scales[name] == 1 else matrix.mul_(self.weight_scales[name])

    def store(self, x: Tensor) -> Tensor:
        return x.to(self.activations).float()
