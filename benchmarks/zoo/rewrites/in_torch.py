"""Two transformers in torch: plain functions with fused weights, and torch's own layers."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from zoo.rewrites.blocks import Block, Weights

ACTIVATIONS = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "relu": functional.relu,
}
Stem = Callable[..., Tensor]  # from the outer weights and the inputs to the first block's


def fused(block: Block, dtype: torch.dtype) -> Weights:
    w = dict(block.weights)
    for joined, parts in (("qkv", "q k v"), ("wide", "gate up")):
        for suffix in ("", "_b"):
            if found := [w.pop(name + suffix) for name in parts.split() if name + suffix in w]:
                w[joined + suffix] = torch.cat(found)
    return {name: x.to(dtype) for name, x in w.items()}


def norm(x: Tensor, w: Weights, name: str, block: Block) -> Tensor:
    if block.rms:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + block.eps)).to(x.dtype) * w[name]
    return functional.layer_norm(x, x.shape[-1:], w[name], w[f"{name}_b"], block.eps)


def rotate(x: Tensor, block: Block) -> Tensor:
    size = x.shape[-1]
    angles = torch.arange(x.shape[-2])[:, None] * block.rope_base ** (-torch.arange(0, size, 2) / size)
    a, b = (x[..., 0::2], x[..., 1::2]) if block.interleaved else x.chunk(2, -1)
    turned = torch.complex(a.float(), b.float()) * torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(turned).flatten(-2).to(x.dtype)


def attend(x: Tensor, w: Weights, block: Block) -> Tensor:
    width = w["o"].shape[1]
    kv_width = (len(w["qkv"]) - width) // 2
    parts = functional.linear(x, w["qkv"], w.get("qkv_b")).split([width, kv_width, kv_width], -1)
    q, k, v = (part.unflatten(-1, (-1, width // block.heads)).transpose(1, 2) for part in parts)
    if block.rope_base:
        q, k = rotate(q, block), rotate(k, block)
    groups = width // kv_width
    k, v = (t.repeat(1, groups, 1, 1) if block.tiled_groups else t.repeat_interleave(groups, 1) for t in (k, v))
    scores = q @ k.mT * block.scale
    if block.causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    mixed = scores.float().softmax(-1).to(x.dtype) @ v
    return functional.linear(mixed.transpose(1, 2).flatten(2), w["o"], w.get("o_b"))


def feed_forward(x: Tensor, w: Weights, block: Block) -> Tensor:
    hidden = functional.linear(x, w["wide"], w.get("wide_b"))
    if "gate" in block.weights:
        gate, up = hidden.chunk(2, -1)
        hidden = ACTIVATIONS[block.act](gate) * up
    else:
        hidden = ACTIVATIONS[block.act](hidden)
    return functional.linear(hidden, w["down"], w.get("down_b"))


def functions(stem: Stem, outer: Block, blocks: Sequence[Block], dtype: torch.dtype) -> Callable[..., Tensor]:
    """`outer` has the weights before and after the blocks."""
    ends = {name: x.to(dtype) for name, x in outer.weights.items()}
    layers = [(fused(block, dtype), block) for block in blocks]

    def port(*inputs: Tensor) -> Tensor:
        x = stem(ends, *inputs)
        for w, block in layers:
            x = x + attend(norm(x, w, "n1", block), w, block)
            x = x + feed_forward(norm(x, w, "n2", block), w, block)
        return norm(x, ends, "last", outer)

    return port


class Stock(nn.Module):
    """The blocks as torch's own TransformerEncoderLayer."""

    def __init__(self, stem: Stem, outer: Block, blocks: Sequence[Block], dtype: torch.dtype) -> None:
        super().__init__()
        self.stem = stem
        self.outer = outer
        self.masked = blocks[0].masked
        self.ends = nn.ParameterDict({name: x.clone() for name, x in outer.weights.items()})
        self.stack = nn.ModuleList(map(_stock_layer, blocks))
        self.to(dtype).eval()

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        x = self.stem(self.ends, x)
        for layer in self.stack:
            x = layer(x, src_key_padding_mask=attention_mask == 0 if self.masked else None)
        return norm(x, self.ends, "last", self.outer) if "last" in self.ends else x


def _stock_layer(block: Block) -> nn.Module:
    w = fused(block, torch.float32)
    settings = {"layer_norm_eps": block.eps, "batch_first": True, "norm_first": not block.post_norm}
    layer = nn.TransformerEncoderLayer(len(w["o"]), block.heads, len(w["wide"]), 0, ACTIVATIONS[block.act], **settings)
    names = {"self_attn.in_proj_": "qkv", "self_attn.out_proj.": "o", "linear1.": "wide", "linear2.": "down"}
    names |= {"norm1.": "n1", "norm2.": "n2"}
    state = {f"{theirs}weight": w[ours] for theirs, ours in names.items()}
    layer.load_state_dict(state | {f"{theirs}bias": w[f"{ours}_b"] for theirs, ours in names.items()})
    return layer
