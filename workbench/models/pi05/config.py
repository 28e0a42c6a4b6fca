"""Dimensions, and the tensors that they imply under openpi's PyTorch keys."""

import dataclasses

PALIGEMMA = "paligemma_with_expert.paligemma.model."
VISION = PALIGEMMA + "vision_tower.vision_model."
PREFIX = PALIGEMMA + "language_model."
EXPERT = "paligemma_with_expert.gemma_expert.model."
PROJECTOR = PALIGEMMA + "multi_modal_projector.linear"
TOKEN_TABLE = PREFIX + "embed_tokens.weight"


@dataclasses.dataclass(frozen=True)
class Stack:
    layers: int
    width: int
    heads: int
    head_dim: int
    mlp: int


@dataclasses.dataclass(frozen=True)
class Config:
    """The two Gemma stacks have one KV head, and the same depth and heads."""

    vision: Stack
    prefix: Stack
    expert: Stack
    image: int = 224
    patch: int = 14
    vocabulary: int = 257_152
    action_dim: int = 32
    horizon: int = 10
    steps: int = 10

    @property
    def view_tokens(self) -> int:
        return (self.image // self.patch) ** 2


SIZES = {
    "full": Config(Stack(27, 1152, 16, 72, 4304), Stack(18, 2048, 8, 256, 16384), Stack(18, 1024, 8, 256, 4096)),
    # True token counts, so that a camera adds the same rows.
    "reduced": Config(Stack(3, 144, 2, 72, 544), Stack(4, 256, 4, 64, 1024), Stack(4, 128, 4, 64, 512)),
    "tiny": Config(Stack(1, 32, 2, 16, 64), Stack(2, 64, 2, 16, 128), Stack(2, 32, 2, 16, 64), image=28),
}


def shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Every tensor of a checkpoint, but for the unused language heads. Matrices are [out, in]."""
    found: dict[str, tuple[int, ...]] = {}

    def add(key: str, *shape: int, bias: bool = False) -> None:
        found[f"{key}.weight"] = shape
        if bias:
            found[f"{key}.bias"] = shape[:1]

    vision, prefix, expert = config.vision, config.prefix, config.expert
    add(VISION + "embeddings.patch_embedding", vision.width, 3, config.patch, config.patch, bias=True)
    add(VISION + "embeddings.position_embedding", config.view_tokens, vision.width)
    for i in range(vision.layers):
        layer = f"{VISION}encoder.layers.{i}."
        for name in ("layer_norm1", "layer_norm2"):
            add(layer + name, vision.width, bias=True)
        for name in ("q", "k", "v", "out"):
            add(f"{layer}self_attn.{name}_proj", vision.width, vision.width, bias=True)
        add(layer + "mlp.fc1", vision.mlp, vision.width, bias=True)
        add(layer + "mlp.fc2", vision.width, vision.mlp, bias=True)
    add(VISION + "post_layernorm", vision.width, bias=True)
    add(PROJECTOR, prefix.width, vision.width, bias=True)
    add(PREFIX + "embed_tokens", config.vocabulary, prefix.width)

    for root, stack in ((PREFIX, prefix), (EXPERT, expert)):
        norms = [root + "norm"]
        for i in range(stack.layers):
            layer, inner = f"{root}layers.{i}.", stack.heads * stack.head_dim
            add(layer + "self_attn.q_proj", inner, stack.width)
            add(layer + "self_attn.k_proj", stack.head_dim, stack.width)
            add(layer + "self_attn.v_proj", stack.head_dim, stack.width)
            add(layer + "self_attn.o_proj", stack.width, inner)
            add(layer + "mlp.gate_proj", stack.mlp, stack.width)
            add(layer + "mlp.up_proj", stack.mlp, stack.width)
            add(layer + "mlp.down_proj", stack.width, stack.mlp)
            norms += [layer + "input_layernorm", layer + "post_attention_layernorm"]
        for norm in norms:
            if root == PREFIX:
                add(norm, stack.width)
            else:
                add(norm + ".dense", 3 * stack.width, stack.width, bias=True)

    add("action_in_proj", expert.width, config.action_dim, bias=True)
    add("action_out_proj", config.action_dim, expert.width, bias=True)
    add("time_mlp_in", expert.width, expert.width, bias=True)
    add("time_mlp_out", expert.width, expert.width, bias=True)
    return found
