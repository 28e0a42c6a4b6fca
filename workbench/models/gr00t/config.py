"""Dimensions, and the checkpoint keys that follow from them."""

import dataclasses

PREFIX = "action_head."
TIME_CODE = 256  # width of the DiT's sinusoidal time code, at every size


@dataclasses.dataclass(frozen=True)
class Config:
    version: str
    blocks: int = 32
    heads: int = 32
    head_dim: int = 48
    ff: int = 6144
    features: int = 2048  # the backbone's width
    hidden: int = 1024  # of the state encoder and the action decoder
    output: int = 1024  # of the DiT
    horizon: int = 50
    action_dim: int = 128
    state_dim: int = 128
    future_tokens: int = 0
    vl_layers: int = 0  # self-attention over the backbone's tokens
    vl_heads: int = 32
    vl_ff: int = 8192
    slots: int = 32
    positions: int = 1024  # 0: no position table
    steps: int = 4
    buckets: int = 1000
    vlln: bool = True
    text_every: int = 2  # one cross-attention block in this many reads text, the others image; 0: all read all

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def rows(self) -> int:
        """Queries: the state, the future tokens, then the actions."""
        return 1 + self.future_tokens + self.horizon

    @property
    def title(self) -> str:
        return f"N{self.version[1]}.{self.version[2]}"

    def keys_of(self, block: int) -> str:
        """What a block attends to: self, all, text or image."""
        if block % 2:
            return "self"
        return "all" if not self.text_every else "image" if block % (2 * self.text_every) else "text"


FULL = {
    "n15": Config(
        "n15", blocks=16, horizon=16, action_dim=32, state_dim=64, future_tokens=32, vl_layers=4, text_every=0
    ),
    "n16": Config("n16"),
    "n17": Config("n17", horizon=40, action_dim=132, state_dim=132, vl_layers=4),
}
# The first is the default.
EMBODIMENTS = {
    "n15": {"gr1": 24, "oxe_droid": 17, "agibot_genie1": 26, "new_embodiment": 31},
    "n16": {"gr1": 20, "robocasa_panda_omron": 13, "behavior_r1_pro": 24, "unitree_g1": 8, "new_embodiment": 10},
    "n17": {
        "oxe_droid_relative_eef_relative_joint": 24,
        "simpler_env_google": 0,
        "simpler_env_widowx": 1,
        "libero_sim": 2,
        "new_embodiment": 10,
        "real_g1_relative_eef_relative_joints": 25,
        "real_r1_pro_sharpa_relative_eef": 26,
        "xdof_relative_eef_relative_joint": 27,
    },
}


def tiny(version: str) -> Config:
    """The same structure, small enough for tests and the simulator."""
    full = FULL[version]
    sizes = {
        "blocks": 4,
        "heads": 2,
        "ff": 128,
        "features": 64,
        "hidden": 64,
        "output": 64,
        "vl_heads": 2,
        "vl_ff": 128,
    }
    return dataclasses.replace(full, vl_layers=min(full.vl_layers, 1), **sizes)  # type: ignore[arg-type]


def key_shapes(c: Config) -> dict[str, tuple[int, ...]]:
    """Every tensor of the head, by its key after `action_head.`."""
    shapes: dict[str, tuple[int, ...]] = {}

    def linear(name: str, inputs: int, outputs: int) -> None:
        shapes.update({f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)})

    def slotted(name: str, inputs: int, outputs: int) -> None:
        shapes.update({f"{name}.W": (c.slots, inputs, outputs), f"{name}.b": (c.slots, outputs)})

    def norm(name: str) -> None:
        shapes.update({f"{name}.weight": (c.features,), f"{name}.bias": (c.features,)})

    def block(name: str, width: int, source: int, ff: int) -> None:
        for part, inputs in (("to_q", width), ("to_k", source), ("to_v", source), ("to_out.0", width)):
            linear(f"{name}.attn1.{part}", inputs, width)
        linear(f"{name}.ff.net.0.proj", width, ff)
        linear(f"{name}.ff.net.2", ff, width)

    d = c.width
    linear("model.timestep_encoder.timestep_embedder.linear_1", TIME_CODE, d)
    linear("model.timestep_encoder.timestep_embedder.linear_2", d, d)
    for i in range(c.blocks):
        linear(f"model.transformer_blocks.{i}.norm1.linear", d, 2 * d)
        block(f"model.transformer_blocks.{i}", d, d if i % 2 else c.features, c.ff)
    linear("model.proj_out_1", d, 2 * d)
    linear("model.proj_out_2", d, c.output)
    slotted("state_encoder.layer1", c.state_dim, c.hidden)
    slotted("state_encoder.layer2", c.hidden, d)
    slotted("action_encoder.W1", c.action_dim, d)
    slotted("action_encoder.W2", 2 * d, d)
    slotted("action_encoder.W3", d, d)
    slotted("action_decoder.layer1", c.output, c.hidden)
    slotted("action_decoder.layer2", c.hidden, c.action_dim)
    for j in range(c.vl_layers):
        norm(f"vl_self_attention.transformer_blocks.{j}.norm1")
        norm(f"vl_self_attention.transformer_blocks.{j}.norm3")
        block(f"vl_self_attention.transformer_blocks.{j}", c.features, c.features, c.vl_ff)
    if c.vlln:
        norm("vlln")
    if c.positions:
        shapes["position_embedding.weight"] = (c.positions, d)
    if c.future_tokens:
        shapes["future_tokens.weight"] = (c.future_tokens, d)
    return shapes
