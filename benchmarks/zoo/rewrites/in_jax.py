"""A transformer and two convolutional networks in JAX, under jit, with their channels last."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from zoo.rewrites.blocks import Block

ACTIVATIONS = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
}
TYPES = {torch.float32: jnp.float32, torch.bfloat16: jnp.bfloat16}
Arrays = dict[str, Any]


def arrays(block: Block, dtype: torch.dtype) -> Arrays:
    return {name: jnp.asarray(x.numpy(), TYPES[dtype]) for name, x in block.weights.items()}


def dense(x: Any, w: Arrays, name: str) -> Any:
    y = jnp.einsum("...i,oi->...o", x, w[name])
    return y + w[f"{name}_b"] if f"{name}_b" in w else y


def norm(x: Any, w: Arrays, name: str, block: Block) -> Any:
    wide = x.astype(jnp.float32)
    wide = wide if block.rms else wide - wide.mean(-1, keepdims=True)
    y = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + block.eps) * w[name]
    return (y if block.rms else y + w[f"{name}_b"]).astype(x.dtype)


def conv(x: Any, w: Arrays, name: str, stride: int, padding: tuple[int, int]) -> Any:
    kernel = jnp.moveaxis(w[name], (0, 1), (-1, -2))
    axes = x.ndim - 2
    layout = ("NHWC", "HWIO", "NHWC") if axes == 2 else ("NWC", "WIO", "NWC")
    groups = x.shape[-1] // kernel.shape[-2]
    settings = {"dimension_numbers": layout, "feature_group_count": groups}
    y = jax.lax.conv_general_dilated(x.astype(kernel.dtype), kernel, (stride,) * axes, [padding] * axes, **settings)
    return y + w[f"{name}_b"]


def rotate(x: Any, block: Block) -> Any:
    size = x.shape[-1]
    angles = jnp.arange(x.shape[1])[:, None, None] * block.rope_base ** (-jnp.arange(0, size, 2) / size)
    a, b = (x[..., 0::2], x[..., 1::2]) if block.interleaved else jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def transformer_block(x: Any, w: Arrays, block: Block) -> Any:
    y = norm(x, w, "n1", block)
    size = len(w["q"]) // block.heads
    q, k, v = (dense(y, w, name).reshape(*x.shape[:2], -1, size) for name in "qkv")
    if block.rope_base:
        q, k = rotate(q, block), rotate(k, block)
    if block.tiled_groups:
        k, v = (jnp.tile(t, (1, 1, block.heads // t.shape[2], 1)) for t in (k, v))
    mixed = jax.nn.dot_product_attention(q, k, v, scale=block.scale, is_causal=block.causal)
    x = x + dense(mixed.reshape(*x.shape[:2], -1), w, "o")
    y = norm(x, w, "n2", block)
    act = ACTIVATIONS[block.act]
    hidden = act(dense(y, w, "gate")) * dense(y, w, "up") if "gate" in w else act(dense(y, w, "up"))
    return x + dense(hidden, w, "down")


def transformer(stem: Callable[..., Any], outer: Block, blocks: Sequence[Block], dtype: torch.dtype) -> Any:
    ends = arrays(outer, dtype)
    stacked = jax.tree.map(lambda *layers: jnp.stack(layers), *(arrays(block, dtype) for block in blocks))

    @jax.jit
    def port(x: Any) -> Any:
        x, _ = jax.lax.scan(lambda x, w: (transformer_block(x, w, blocks[0]), None), stem(ends, x), stacked)
        return norm(x, ends, "last", outer)

    return port


def _folded(block: Block) -> Block:
    """Fold each BatchNorm into its convolution."""
    w = block.weights
    folded = {}
    for name in [name.removesuffix("_var") for name in w if name.endswith("_var")]:
        gain = w[f"{name}_gain"] * torch.rsqrt(w[f"{name}_var"] + block.eps)
        folded[name] = w[name] * gain[:, None, None, None]
        folded[f"{name}_b"] = w[f"{name}_shift"] - w[f"{name}_mean"] * gain
    return Block(folded)


def resnet(outer: Block, blocks: Sequence[Block], dtype: torch.dtype) -> Any:
    ends = arrays(_folded(outer), dtype)
    layers = [(arrays(_folded(block), dtype), block) for block in blocks]

    @jax.jit
    def port(image: Any) -> Any:
        x = jax.nn.relu(conv(image.transpose(0, 2, 3, 1), ends, "stem", 2, (3, 3)))
        x = jax.lax.reduce_window(
            x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), ((0, 0), (1, 1), (1, 1), (0, 0))
        )
        for w, block in layers:
            padding = block.padding if block.stride > 1 else (1, 1)
            y = ACTIVATIONS[block.act](conv(x, w, "first", block.stride, padding))
            y = conv(y, w, "second", 1, (1, 1))
            x = jax.nn.relu(y + (conv(x, w, "skip", block.stride, (0, 0)) if "skip" in w else x))
        return x.transpose(0, 3, 1, 2)

    return port


def convnext(outer: Block, blocks: Sequence[Block], dtype: torch.dtype) -> Any:
    ends = arrays(outer, dtype)
    layers = [(arrays(block, dtype), block) for block in blocks]

    @jax.jit
    def port(image: Any) -> Any:
        x = norm(conv(image.transpose(0, 2, 3, 1), ends, "stem", 4, (0, 0)), ends, "first", outer)
        for w, block in layers:
            y = norm(conv(x, w, "depthwise", 1, block.padding), w, "n1", block)
            x = x + w["gamma"] * dense(ACTIVATIONS[block.act](dense(y, w, "up")), w, "down")
        return x.transpose(0, 3, 1, 2)

    return port
