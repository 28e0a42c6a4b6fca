"""Eight networks from transformers, small and with seeded weights, and how each is carried over to its port."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import nn

from zoo.rewrites import in_jax, in_torch
from zoo.rewrites.blocks import Block, Fault, Weights, flipped, lost, scrambled, setting, swapped

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 160}
FAULTY_BLOCK = 1


class Hidden(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.net(*inputs).last_hidden_state


@dataclasses.dataclass
class Pair:
    net: nn.Module
    inputs: tuple[torch.Tensor, ...]
    build: Callable[..., Any]  # from the outer weights, the blocks and a dtype
    outer: Block
    blocks: list[Block]
    paths: list[str]  # of the blocks
    parts: Mapping[str, str]  # a pattern for the modules of each part of a block
    faults: list[Fault]

    @functools.cached_property
    def model(self) -> nn.Module:
        return Hidden(self.net).eval()

    def port(self, dtype: torch.dtype, fault: Fault | None = None) -> Any:
        blocks = list(self.blocks)
        for i in range(len(blocks)) if fault else ():
            blocks[i] = fault.plant(blocks[i]) if fault.everywhere or i == FAULTY_BLOCK else blocks[i]
        return self.build(self.outer, blocks, dtype)

    def holds(self, module: str | None, fault: Fault) -> bool:
        """Tell whether a module is in the part, of the first block, that has the fault."""
        first = 0 if fault.everywhere and "stride" not in fault.name else FAULTY_BLOCK
        return bool(re.fullmatch(rf"net\.{self.paths[first]}\.({self.parts[fault.part]})(\..*)?", module or ""))


def seeded(net: nn.Module) -> nn.Module:
    """Give every weight a part to play: transformers starts biases at 0, gains at 1, and matrices near 0."""
    for name, x in net.state_dict().items():
        if x.ndim > 1:
            x.normal_(0, 1 if "embed" in name and x.ndim == 2 else x[0].numel() ** -0.5)
        elif name.endswith(("bias", "running_mean")):
            x.normal_(0, 0.2)
        elif x.is_floating_point():
            x.uniform_(0.5, 1.5)
    return net.eval().requires_grad_(False)


def carried(module: nn.Module, **paths: str) -> Weights:
    weights = {}
    for name, path in paths.items():
        part = module.get_submodule(path)
        weights[name] = part.weight.data
        if getattr(part, "bias", None) is not None:
            weights[f"{name}_b"] = part.bias.data
    return weights


def tokens(rows: int = 1) -> torch.Tensor:
    return torch.randint(200, (rows, 24))


def usual_faults(act: str, has_biases: bool) -> list[Fault]:
    faults = [scrambled("o", "attention"), swapped("k", "v", "attention"), setting("heads", "attention", heads=8)]
    faults += [scrambled("down", "mlp"), setting("activation", "mlp", act=act)]
    faults += [lost("n2", "n2", 1), setting("epsilon", "n1", eps=0.1)]
    return faults + ([lost("v_b", "attention"), lost("up_b", "mlp")] if has_biases else [swapped("gate", "up", "mlp")])


def rope_faults(interleaved: bool) -> list[Fault]:
    return [
        setting("RoPE's pairs", "attention", interleaved=interleaved),
        setting("RoPE's base", "attention", rope_base=500.0),
        setting("mask", "attention", causal=False),
        setting("scale", "attention", scale=1.0),
    ]


def bert() -> Pair:
    config = transformers.BertConfig(**SIZES, vocab_size=200, num_hidden_layers=3)
    net = seeded(transformers.BertModel(config, add_pooling_layer=False))
    outer = carried(net.embeddings, words="word_embeddings", places="position_embeddings", first="LayerNorm")
    outer["places"] = outer["places"] + net.embeddings.token_type_embeddings.weight[0]
    names = {name[0]: f"attention.self.{name}" for name in ("query", "key", "value")}
    names |= {"o": "attention.output.dense", "n1": "attention.output.LayerNorm"}
    names |= {"up": "intermediate.dense", "down": "output.dense", "n2": "output.LayerNorm"}
    blocks = [Block(carried(x, **names), 4, eps=1e-12, masked=True, post_norm=True) for x in net.encoder.layer]

    def stem(w: Any, ids: Any) -> Any:
        return in_torch.norm(w["words"][ids] + w["places"][: ids.shape[1]], w, "first", blocks[0])

    mask = (torch.arange(24) < torch.tensor([[24], [15]])).long()
    parts = {"attention": r"attention(?!\.output\.LayerNorm)", "mlp": r"intermediate|output(?!\.LayerNorm)"}
    parts |= {"n1": names["n1"], "n2": names["n2"]}
    faults = [*usual_faults("relu", True), setting("mask", "attention", masked=False)]
    paths = [f"encoder.layer.{i}" for i in range(3)]
    return Pair(
        net, (tokens(2), mask), functools.partial(in_torch.Stock, stem), Block(outer), blocks, paths, parts, faults
    )


def decoder(net: nn.Module, build: Callable[..., Any], inputs: torch.Tensor, **settings: Any) -> Pair:
    """Carry over a network in the manner of Llama."""
    config = net.config
    names = {name: f"self_attn.{name}_proj" for name in "qkvo"}
    names |= {name: f"mlp.{name}_proj" for name in ("gate", "up", "down")}
    norms = {"n1": "input_layernorm", "n2": "post_attention_layernorm"}
    settings |= {"heads": config.num_attention_heads, "scale": config.head_dim**-0.5, "eps": config.rms_norm_eps}
    settings |= {"causal": True, "rms": True, "rope_base": config.rope_parameters["rope_theta"]}
    blocks = [Block(carried(layer, **names, **norms), **settings) for layer in net.layers]
    outer = Block(carried(net, words="embed_tokens", last="norm"), **settings)
    paths = [f"layers.{i}" for i in range(len(blocks))]
    return Pair(net, (inputs,), build, outer, blocks, paths, {"attention": "self_attn", "mlp": "mlp", **norms}, [])


def look_up(w: Any, ids: Any) -> Any:
    return w["words"][ids]


def llama() -> Pair:
    config = transformers.LlamaConfig(**SIZES, vocab_size=200, num_hidden_layers=3, num_key_value_heads=2)
    pair = decoder(
        seeded(transformers.LlamaModel(config)), functools.partial(in_jax.transformer, look_up), tokens(), act="silu"
    )
    pair.faults = [*usual_faults("gelu", False), *rope_faults(True), setting("groups", "attention", tiled_groups=True)]
    return pair


def gemma() -> Pair:
    """The port keeps the order of channels that Meta's Llama has, and adds the 1 to each norm's gain beforehand."""
    config = transformers.GemmaConfig(**SIZES, vocab_size=200, num_hidden_layers=3, num_key_value_heads=1, head_dim=16)
    net = seeded(transformers.GemmaModel(config))
    net.embed_tokens.weight.data /= 8
    for name, x in net.named_parameters():
        x.data -= 1 if "norm" in name else 0
    build = functools.partial(in_torch.functions, lambda w, ids: 8 * w["words"][ids])
    pair = decoder(net, build, tokens(), act="gelu_tanh", interleaved=True)

    def converted(block: Block) -> Block:
        w = block.weights
        turned = {name: w[name].unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2) for name in "qk" if name in w}
        return block.having(**turned, **{name: 1 + w[name] for name in ("n1", "n2", "last") if name in w})

    pair.outer, pair.blocks = converted(pair.outer), list(map(converted, pair.blocks))
    pair.faults = [*usual_faults("silu", False), *rope_faults(False)]
    return pair


def gpt2() -> Pair:
    net = seeded(transformers.GPT2Model(transformers.GPT2Config(n_embd=64, n_layer=3, n_head=4, vocab_size=200)))

    def block(layer: Any) -> Block:
        w = carried(layer, qkv="attn.c_attn", o="attn.c_proj", up="mlp.c_fc", down="mlp.c_proj", n1="ln_1", n2="ln_2")
        w = {name: x.T if x.ndim == 2 else x for name, x in w.items()}
        w |= zip("qkv", w.pop("qkv").chunk(3), strict=True)
        w |= zip(("q_b", "k_b", "v_b"), w.pop("qkv_b").chunk(3), strict=True)
        return Block(w, 4, 0.25, act="gelu_tanh", causal=True)

    build = functools.partial(in_torch.functions, lambda w, ids: w["words"][ids] + w["places"][: ids.shape[1]])
    outer = Block(carried(net, words="wte", places="wpe", last="ln_f"))
    parts = {"attention": "attn", "mlp": "mlp", "n1": "ln_1", "n2": "ln_2"}
    faults = [*usual_faults("relu", True), *rope_faults(False)[2:]]
    return Pair(net, (tokens(2),), build, outer, list(map(block, net.h)), [f"h.{i}" for i in range(3)], parts, faults)


def vit() -> Pair:
    config = transformers.ViTConfig(**SIZES, num_hidden_layers=3, image_size=32, patch_size=8)
    net = seeded(transformers.ViTModel(config, add_pooling_layer=False))
    outer = carried(net, patch="embeddings.patch_embeddings.projection", last="layernorm")
    outer |= {"token": net.embeddings.cls_token.data, "places": net.embeddings.position_embeddings.data}
    norms = {"n1": "layernorm_before", "n2": "layernorm_after"}
    names = {name: f"attention.{name}_proj" for name in "qkvo"} | {"up": "mlp.fc1", "down": "mlp.fc2"}
    blocks = [Block(carried(layer, **names, **norms), 4, eps=1e-12) for layer in net.layers]

    def stem(w: Any, image: Any) -> Any:
        patches = nn.functional.unfold(image, 8, stride=8).mT @ w["patch"].flatten(1).T + w["patch_b"]
        return torch.cat([w["token"].expand(len(image), -1, -1), patches], 1) + w["places"]

    parts = {"attention": "attention", "mlp": "mlp", **norms}
    build = functools.partial(in_torch.Stock, stem)
    paths = [f"layers.{i}" for i in range(3)]
    inputs = (torch.randn(2, 3, 32, 32),)
    return Pair(net, inputs, build, Block(outer, eps=1e-12), blocks, paths, parts, usual_faults("silu", True))


def whisper() -> Pair:
    sizes = {"d_model": 64, "encoder_layers": 3, "encoder_attention_heads": 4, "encoder_ffn_dim": 160}
    config = transformers.WhisperConfig(**sizes, num_mel_bins=16, max_source_positions=24)
    net = seeded(transformers.models.whisper.modeling_whisper.WhisperEncoder(config))
    outer = Block(carried(net, first="conv1", second="conv2", places="embed_positions", last="layer_norm"))
    norms = {"n1": "self_attn_layer_norm", "n2": "final_layer_norm"}
    names = {name: f"self_attn.{name}_proj" for name in "qkv"} | {"o": "self_attn.out_proj", "up": "fc1", "down": "fc2"}
    blocks = [Block(carried(layer, **names, **norms), 4, 0.25) for layer in net.layers]

    def stem(w: Any, mel: Any) -> Any:
        gelu = in_jax.ACTIVATIONS["gelu"]
        x = gelu(in_jax.conv(mel.transpose(0, 2, 1), w, "first", 1, (1, 1)))
        return gelu(in_jax.conv(x, w, "second", 2, (1, 1))) + w["places"]

    parts = {"attention": "self_attn", "mlp": "fc1|fc2|activation_fn", **norms}
    faults = [*usual_faults("relu", True), setting("scale", "attention", scale=1 / 16)]
    faults.append(setting("mask", "attention", causal=True))
    build = functools.partial(in_jax.transformer, stem)
    return Pair(net, (torch.randn(2, 16, 48),), build, outer, blocks, [f"layers.{i}" for i in range(3)], parts, faults)


def with_statistics(module: nn.Module, **paths: str) -> Weights:
    weights = {}
    for name, path in paths.items():
        part = module.get_submodule(path)
        norm = part.normalization
        weights |= {
            name: part.convolution.weight.data,
            f"{name}_gain": norm.weight.data,
            f"{name}_shift": norm.bias.data,
        }
        weights |= {f"{name}_mean": norm.running_mean, f"{name}_var": norm.running_var}
    return weights


def resnet() -> Pair:
    config = transformers.ResNetConfig(depths=[1, 2], hidden_sizes=[16, 32], layer_type="basic", embedding_size=16)
    net = seeded(transformers.ResNetModel(config))
    paths = [f"encoder.stages.{stage}.layers.{layer}" for stage, layer in ((0, 0), (1, 0), (1, 1))]

    def block(path: str) -> Block:
        skip = {"skip": "shortcut"} if path == paths[1] else {}
        weights = with_statistics(net.get_submodule(path), first="layer.0", second="layer.1", **skip)
        return Block(weights, act="relu", stride=2 if skip else 1)

    parts = {"first": r"layer\.0", "second": r"layer\.1", "skip": "shortcut"}
    faults = [scrambled("first", "first"), flipped("second", "second"), lost("second_mean", "second")]
    faults += [lost("skip_gain", "skip", 1), lost("first_shift", "first"), swapped("skip_mean", "skip_shift", "skip")]
    faults += [setting("epsilon", "first", eps=0.1), setting("padding of a stride", "first", padding=(0, 1))]
    outer = Block(with_statistics(net, stem="embedder.embedder"))
    return Pair(net, (torch.randn(1, 3, 64, 64),), in_jax.resnet, outer, list(map(block, paths)), paths, parts, faults)


def convnext() -> Pair:
    config = transformers.ConvNextConfig(depths=[3], hidden_sizes=[32], num_stages=1)
    net = seeded(transformers.ConvNextModel(config))
    paths = [f"encoder.stages.0.layers.{i}" for i in range(3)]

    def block(layer: Any) -> Block:
        weights = carried(layer, depthwise="dwconv", n1="layernorm", up="pwconv1", down="pwconv2")
        return Block(weights | {"gamma": layer.layer_scale_parameter.data}, eps=1e-6, padding=(3, 3))

    parts = {"convolution": "dwconv", "n1": "layernorm", "mlp": "pwconv1|act|pwconv2"}
    faults = [
        scrambled("depthwise", "convolution"),
        flipped("depthwise", "convolution"),
        lost("depthwise_b", "convolution"),
    ]
    faults += [setting("padding", "convolution", padding=(2, 4)), setting("epsilon", "n1", eps=0.1), lost("n1_b", "n1")]
    faults += [scrambled("up", "mlp"), lost("down_b", "mlp"), setting("activation", "mlp", act="relu")]
    outer = Block(carried(net.embeddings, stem="patch_embeddings", first="layernorm"), eps=1e-6)
    blocks = [block(net.get_submodule(path)) for path in paths]
    return Pair(net, (torch.randn(1, 3, 48, 48),), in_jax.convnext, outer, blocks, paths, parts, faults)


HALVES: dict[str, Sequence[Callable[[], Pair]]] = {
    "development": (bert, llama, gpt2, resnet),
    "unseen": (vit, whisper, gemma, convnext),
}
