"""`Ops` tuned for a CPU: each matrix is packed once for oneDNN, where that measures faster than BLAS."""

from typing import Any

import torch

from workbench.backends import emulation
from workbench.backends.torch import cpu_matmuls
from workbench.backends.torch.ops import EmulatingOps, TorchOps
from workbench.core.ops import Activation, Norm, Tensor


class CpuOps(TorchOps):
    """A matrix is chosen for in its first matmul. Its packed form then takes its place, so it is held once."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self.on_onednn: dict[str, bool] = {}
        super().__init__(*args, **options)

    def packed(self, x: Tensor, weight: str) -> Tensor | None:
        """The matrix for oneDNN, or None where BLAS is to multiply by it."""
        if weight not in self.on_onednn:
            matrix = self.weights[weight].T
            self.on_onednn[weight] = cpu_matmuls.prefers_onednn(x, matrix, packed=True)
            if self.on_onednn[weight]:
                self.weights[weight] = cpu_matmuls.pack(matrix)
        return self.weights[weight] if self.on_onednn[weight] else None

    def weight(self, name: str) -> Tensor:
        return self.weights[name].to_dense().T if self.on_onednn.get(name) else self.weights[name]

    def matmul(self, x: Tensor, weight: str, bias: str | None) -> Tensor:
        matrix = self.packed(x, weight)
        if matrix is None:
            return super().matmul(x, weight, bias)
        return cpu_matmuls.onednn(x, matrix, self.weights[bias] if bias else None, None)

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
        matrix = self.packed(x, weight) if act in cpu_matmuls.FUSED else None
        if matrix is None:
            return super().linear(x, weight, bias, norm=norm, act=act, gate=gate, residual=residual)
        y = cpu_matmuls.onednn(self.norm(x, norm) if norm else x, matrix, self.weights[bias] if bias else None, act)
        if gate is not None:
            y = y * gate
        return y if residual is None else residual + y


class CpuEmulatingOps(EmulatingOps):
    """For a processor with bf16 instructions, and a network whose matmuls read only rounded activations.

    Where bf16 holds a matmul's operands exactly, those instructions give the same sums in float32, in half the time.
    """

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
        names = [weight, bias] if bias else [weight]
        exact = all(self.weights[name].dtype == torch.bfloat16 and self.weight_scales[name] == 1 for name in names)
        scaled_input = self.plan[weight].dtype in emulation.BOTH_OPERANDS
        if not exact or scaled_input or self.activations != torch.bfloat16 or act not in cpu_matmuls.FUSED:
            return super().linear(x, weight, bias, norm=norm, act=act, gate=gate, residual=residual)
        x = self.norm(x, norm) if norm else x
        y = cpu_matmuls.onednn(x.bfloat16(), self.weights[weight].T, self.weights[bias] if bias else None, act).float()
        if gate is not None:
            y = self.mul(y, gate)
        return y if residual is None else self.add(residual, y)
