"""`Ops` in plain JAX. XLA does the fusing."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from workbench.core.ops import Activation, Norm, Tensor

DTYPES = {"float32": jnp.float32, "fp16": jnp.float16, "bf16": jnp.bfloat16, "fp8_e4m3": jnp.float8_e4m3fn}


def _geglu(x: Tensor) -> Tensor:
    gate, up = jnp.split(x, 2, axis=-1)
    return jax.nn.gelu(gate, approximate=True) * up


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "geglu": _geglu,
}


def contract(subscripts: str, a: Tensor, b: Tensor) -> Tensor:
    """A matmul summed in float32. Float32 operands stay so: a GPU would round them to TF32."""
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


# These are jitted so that, outside a trace, a step is one dispatch and not a dozen.


@partial(jax.jit, static_argnames="act")
def _activation(x: Tensor, act: Activation) -> Tensor:
    return ACTIVATIONS[act](x.astype(jnp.float32)).astype(x.dtype)


@partial(jax.jit, static_argnames=("kind", "eps"))
def _norm(x: Tensor, scale: Tensor | None, shift: Tensor | None, kind: str, eps: float) -> Tensor:
    y = x.astype(jnp.float32)
    if kind == "layer":
        y = y - y.mean(-1, keepdims=True)
    y = y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + eps)
    y = y if scale is None else y * scale
    return (y if shift is None else y + shift).astype(x.dtype)


@partial(jax.jit, static_argnames=("scale", "operands"))
def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, operands: Any) -> Tensor:
    *batch, heads, rows, d = q.shape
    # The query heads that share a KV head become more rows of one matmul.
    grouped = q.reshape(*batch, k.shape[-3], -1, d)
    scores = contract("...qd,...kd->...qk", grouped.astype(operands), k.astype(operands)) * scale
    if mask is not None:
        scores = (scores.reshape(*batch, heads, rows, -1) + mask).reshape(scores.shape)
    y = contract("...qk,...kd->...qd", jax.nn.softmax(scores).astype(operands), v.astype(operands))
    return y.astype(q.dtype).reshape(*batch, heads, rows, -1).swapaxes(-2, -3).reshape(*batch, rows, -1)


class JaxOps:
    """Weights and activations are in `dtype`; sums, norms and the softmax in float32."""

    def __init__(self, weights: Mapping[str, Any], dtype: str = "float32", device: Any = None) -> None:
        self.dtype, self.device = DTYPES[dtype], device or jax.devices("cpu")[0]
        # XLA's narrow matmuls on a CPU are slower than an upcast and a float32 one, and give the same sums.
        self.operands = jnp.float32 if self.device.platform == "cpu" else self.dtype
        self.weights = {name: self.upload(array) for name, array in weights.items()}

    def upload(self, array: Any) -> Tensor:
        """Floats take the activation dtype."""
        x = np.asarray(array)
        return jax.device_put(x.astype(self.dtype if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype), self.device)

    def weight(self, name: str) -> Tensor:
        return self.weights[name]

    def matmul(self, x: Tensor, weight: str, bias: str | None) -> Tensor:
        """The matmul inside `linear`: the step that quantised variants replace."""
        y = contract("...k,kn->...n", x.astype(self.operands), self.weight(weight).astype(self.operands))
        return (y + self.weight(bias) if bias else y).astype(self.dtype)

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
        y = self.activation(y, act) if act else y
        y = y if gate is None else self.mul(y, gate)
        return y if residual is None else residual + y

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        scale, shift = (self.weight(name) if name else None for name in (norm.scale, norm.shift))
        return _norm(x, scale, shift, norm.kind, norm.eps)

    def activation(self, x: Tensor, act: Activation) -> Tensor:
        return _activation(x, act)

    def split_heads(self, x: Tensor, heads: Sequence[int]) -> list[Tensor]:
        x = x.reshape(*x.shape[:-1], sum(heads), -1).swapaxes(-2, -3)
        return jnp.split(x, np.cumsum(heads)[:-1].tolist(), axis=-3)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None) -> Tensor:
        return _attention(q, k, v, mask, scale, self.operands)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def mul(self, a: Tensor, b: Tensor | float) -> Tensor:
        # JAX would first round a Python number to the tensor's dtype, and bias every product.
        return (a.astype(jnp.float32) * b).astype(a.dtype) if isinstance(b, float) else a * b

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return jnp.concatenate(list(parts), axis)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x.reshape(tuple(shape))

    def gather(self, x: Tensor, index: Tensor) -> Tensor:
        return jnp.take(x, index, axis=0)
