"""Pi0.5's `Ops` in JAX."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from workbench.backends.jax.ops import JaxOps, contract
from workbench.core.formats import FP8_MAX
from workbench.core.ops import Tensor
from workbench.models.pi05.layout import Layout
from workbench.models.pi05.quantized import Quantized, Scheme

# Calibration runs op by op, where each small op inside these would be compiled on its own. name: static arguments
JITTED = {"patches": 1, "rotate": 3, "scale_of": 1, "round_fp8": 2, "round_nvfp4": (), "round_halves": ()}


def make_ops(session: Any, layout: Layout, scheme: Scheme) -> "JaxPi05":
    return JaxPi05(layout, scheme, session.jax_device, "fp8_e4m3" in session.native_dtypes())


@partial(jax.jit, static_argnames=("operands", "dtype"))
def _gemm(x: Tensor, w: Tensor, bias: Tensor | None, scale: Tensor | None, operands: Any, dtype: Any) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).astype(operands)
    if w.dtype != operands:  # made to wait for x, or XLA would upcast every matrix of the model before it starts
        w = w.astype(operands) + 0 * rows[0, 0]
    y = contract("mk,nk->mn", rows, w)
    y = y if scale is None else y * scale
    return (y if bias is None else y + bias).astype(dtype).reshape(*x.shape[:-1], -1)


class JaxPi05(Quantized, JaxOps):
    xp = jnp

    def __init__(self, layout: Layout, scheme: Scheme, device: Any = None, native_fp8: bool = False) -> None:
        JaxOps.__init__(self, {}, "float32" if scheme.precision == "float32" else "bf16", device)
        for name, static in JITTED.items():
            setattr(self, name, jax.jit(getattr(self, name), static_argnums=static))
        self.load(layout, scheme, native_fp8)

    def facts(self, trace: Any) -> dict[str, Any]:
        """XLA may give an FP8 matmul to cuBLASLt, to Triton, or to a wider kernel, and does not say which."""
        facts: dict[str, Any] = {"upcast": self.operands != self.dtype}
        if self.native_fp8 and self.scales:
            facts["cublaslt_fp8_calls"] = trace.program.as_text().count("__cublas$lt$matmul$f8")
        return facts

    def put(self, array: Any) -> Tensor:
        return jax.device_put(np.asarray(array, np.float32), self.device)

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        return x.astype(dtype)

    def round_e4m3(self, x: Tensor) -> Tensor:
        # By arithmetic, because XLA may drop a cast to a narrow type and back as "excess precision".
        x = jnp.clip(x, -FP8_MAX, FP8_MAX)
        step = (jnp.maximum(abs(x), 2.0**-6).view(jnp.int32) & 0x7F800000).view(jnp.float32) / 8
        return jnp.round(x / step) * step

    def keep_matrix(self, name: str, w: Tensor) -> None:
        # Kept [out, in], as cuBLASLt wants FP8. Waiting stops float32 copies from queueing up.
        self.weights[name] = w.block_until_ready()

    def gemm(self, x: Tensor, weight: str, bias: str | None, scale: Tensor | None = None) -> Tensor:
        return _gemm(x, self.weights[weight], self.weights[bias] if bias else None, scale, self.operands, self.dtype)

    def fp8_gemm(self, x: Tensor, scale: Tensor, weight: str, bias: str | None) -> Tensor:
        x8 = jnp.clip(x.astype(jnp.float32) / scale, -FP8_MAX, FP8_MAX).astype(jnp.float8_e4m3fn)
        b = self.weights[bias] if bias else None
        return _gemm(x8, self.weights[weight], b, scale * self.scales[weight], x8.dtype, self.dtype)
