"""PTv3 over `Ops`, as a graph of modules that can each run alone. A map is [y * side + x, channels]."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

from workbench.core.ops import Activation, Norm, Ops, Tensor
from workbench.models.ptv3.config import BEV_LEVEL, HEAD_WIDTH, LEVELS, Config

TOP_K = "det.topk_indices"
HEAT = "det.heat_nms"
CENTRE = "det.head.center"
DECODER = "bbox_head.decoder.0"
ATTENTION_SCALE = HEAD_WIDTH**-0.5

Graph = Mapping[str, tuple[str, ...]]  # tap: the taps that its module reads


class PointOps(Ops, Protocol):
    def take(self, x: Tensor) -> Tensor:
        """An input of the trace, in the activations' format."""

    def gather_or_zero(self, x: Tensor, index: Tensor) -> Tensor:
        """`gather`, where the index len(x) gives zeros."""

    def sparse_conv(self, x: Tensor, neighbours: Tensor, weight: str, bias: str) -> Tensor:
        """Each row's 27 neighbours, side by side, times a [27 * in, out] matrix."""

    def group_max(self, x: Tensor, members: Tensor) -> Tensor:
        """The maximum over the rows of x that each row of `members` lists."""

    def windowed_attention(self, qkv: Tensor, window: int) -> Tensor:
        """[rows, 3 * channels] to [rows, channels], within each run of `window` rows."""

    def full_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Every [rows, channels] query against every key."""

    def softmax(self, x: Tensor) -> Tensor: ...

    def conv2d(self, x: Tensor, weight: str, bias: str, side: int, dilation: int, act: Activation | None) -> Tensor:
        """3 x 3 and size-preserving. The weight is [9 * in, out], rows ordered by y, x, channel."""

    def suppress(self, heat: Tensor, exempt: Tensor, side: int) -> Tensor:
        """Zero each value under its 3 x 3 maximum, but where `exempt` is 1."""

    def top_k(self, heat: Tensor, k: int) -> Tensor:
        """class * cells + cell of the k largest values, in descending order."""

    def divmod(self, index: Tensor, divisor: int) -> tuple[Tensor, Tensor]: ...

    def cell_centre(self, corner: Tensor, offset: Tensor) -> Tensor:
        """corner + 0.5 + offset, in float32: bf16 would round a box's centre to a whole cell."""


@dataclasses.dataclass(frozen=True)
class Net:
    """What every module is given."""

    ops: PointOps
    config: Config
    tables: Mapping[str, Tensor]

    def linear(
        self, x: Tensor, name: str, act: Activation | None = None, norm: str = "", residual: Tensor = None
    ) -> Tensor:
        return self.ops.linear(
            x, f"{name}.weight", f"{name}.bias", norm=_norm(norm) if norm else None, act=act, residual=residual
        )

    def conv(self, x: Tensor, name: str, act: Activation | None = "relu", dilation: int = 1) -> Tensor:
        return self.ops.conv2d(x, f"{name}.weight", f"{name}.bias", self.config.side, dilation, act)

    def lookup(self, table: str, index: Tensor) -> Tensor:
        return self.ops.gather(self.ops.weight(table), index)


def _norm(name: str) -> Norm:
    return Norm("layer", 1e-5, f"{name}.weight", f"{name}.bias")


def embed(net: Net) -> Tensor:
    return net.linear(net.tables["feat"], "encoder.embedding.stem.0", "gelu")


def pool(name: str, level: int, net: Net, x: Tensor) -> Tensor:
    ops = net.ops
    x = ops.group_max(net.linear(x, f"{name}.proj"), net.tables[f"siblings_{level - 1}"])
    # This BatchNorm follows the maximum, so it cannot be folded.
    x = ops.add(ops.mul(x, ops.weight(f"{name}.norm.0.weight")), ops.weight(f"{name}.norm.0.bias"))
    return ops.activation(x, "gelu")


def block(name: str, level: int, curve: int, net: Net, x: Tensor, context: Tensor = None) -> Tensor:
    """Position encoding by a sparse convolution of `context` (x by default), attention, then an MLP."""
    ops, tables = net.ops, net.tables
    near = ops.sparse_conv(
        x if context is None else context, tables[f"neighbours_{level}"], f"{name}.cpe.0.weight", f"{name}.cpe.0.bias"
    )
    x = ops.add(x, ops.norm(net.linear(near, f"{name}.cpe.1"), _norm(f"{name}.cpe.2")))
    qkv = net.linear(ops.gather(x, tables[f"order_{level}_{curve}"]), f"{name}.attn.qkv", norm=f"{name}.norm1.0")
    mixed = ops.gather(ops.windowed_attention(qkv, net.config.window), tables[f"inverse_{level}_{curve}"])
    x = net.linear(mixed, f"{name}.attn.proj", residual=x)
    hidden = net.linear(x, f"{name}.mlp.0.fc1", "gelu", norm=f"{name}.norm2.0")
    return net.linear(hidden, f"{name}.mlp.0.fc2", residual=x)


def unpool(name: str, level: int, net: Net, coarse: Tensor, skip: Tensor) -> Tensor:
    spread = net.ops.gather(net.linear(coarse, f"{name}.proj.0", "gelu"), net.tables[f"cluster_{level}"])
    return net.linear(skip, f"{name}.proj_skip.0", "gelu", residual=spread)


def block_after_unpool(stage: str, level: int, net: Net, x: Tensor, skip: Tensor) -> Tensor:
    """Its convolution reads the skip path alone. That is projected again, so that the module needs only taps."""
    return block(f"{stage}.block0", level, 0, net, x, net.linear(skip, f"{stage}.up.proj_skip.0", "gelu"))


def classify(net: Net, x: Tensor) -> Tensor:
    return net.ops.softmax(net.linear(x, "seg3d_head.classifier"))


def project(net: Net, x: Tensor) -> Tensor:
    x = net.ops.group_max(net.linear(x, "bev_neck.bev_projector.point_proj.0", "relu"), net.tables["columns"])
    return net.conv(net.ops.gather_or_zero(x, net.tables["cells"]), "bev_neck.bev_projector.bev_refine.0")


def conv(name: str, net: Net, x: Tensor) -> Tensor:
    return net.conv(x, name)


def residual_convs(name: str, dilation: int, net: Net, x: Tensor) -> Tensor:
    y = net.conv(net.conv(x, f"{name}.conv1", "relu", dilation), f"{name}.conv2", None, dilation)
    return net.ops.activation(net.ops.add(x, y), "relu")


def heatmap(net: Net, shared: Tensor) -> Tensor:
    return net.conv(net.conv(shared, "bbox_head.heatmap_head.0.conv"), "bbox_head.heatmap_head.1", None)


def peaks(net: Net, logits: Tensor) -> Tensor:
    return net.ops.suppress(net.ops.activation(logits, "sigmoid"), net.ops.weight("nms_exempt"), net.config.side)


def select(net: Net, heat: Tensor) -> Tensor:
    return net.ops.top_k(heat, net.config.top_k)


def query_scores(net: Net, heat: Tensor, top: Tensor) -> Tensor:
    return net.ops.gather(heat, net.ops.divmod(top, net.config.cells)[1])


def _attend(net: Net, name: str, q: Tensor, keys: Tensor) -> Tensor:
    parts = (net.linear(x, f"{name}.{part}_proj") for part, x in zip("qkv", (q, keys, keys), strict=True))
    return net.linear(net.ops.full_attention(*parts), f"{name}.out_proj", residual=q)


def self_attention(net: Net, shared: Tensor, top: Tensor) -> Tensor:
    ops = net.ops
    label, cell = ops.divmod(top, net.config.cells)
    q = ops.add(ops.add(ops.gather(shared, cell), net.lookup("class_codes", label)), net.lookup("query_codes", cell))
    return ops.norm(_attend(net, f"{DECODER}.self_attn", q, q), _norm(f"{DECODER}.norm1"))


def cross_attention(net: Net, q: Tensor, shared: Tensor) -> Tensor:
    keys = net.ops.add(shared, net.ops.weight("key_codes"))
    return net.ops.norm(_attend(net, f"{DECODER}.cross_attn", q, keys), _norm(f"{DECODER}.norm2"))


def feed_forward(net: Net, q: Tensor) -> Tensor:
    q = net.linear(net.linear(q, f"{DECODER}.ffn.0", "relu"), f"{DECODER}.ffn.3", residual=q)
    return net.ops.norm(q, _norm(f"{DECODER}.norm3"))


def box_head(head: str, net: Net, q: Tensor) -> Tensor:
    name = f"bbox_head.prediction_heads.0.heads.{head}"
    return net.linear(net.linear(q, f"{name}.0", "relu"), f"{name}.3")


def centre(net: Net, offset: Tensor, top: Tensor) -> Tensor:
    return net.ops.cell_centre(net.lookup("cell_corners", net.ops.divmod(top, net.config.cells)[1]), offset)


@dataclasses.dataclass(frozen=True)
class Module:
    part: str  # encoder, seg, dense or query
    run: Callable[..., Tensor]  # run(net, *inputs)
    inputs: tuple[str, ...]
    level: int | None = None  # where its rows are voxels


def modules(config: Config, det: bool = False) -> dict[str, Module]:
    """Every module under the name of its tap, in execution order."""
    found: dict[str, Module] = {}

    def add(tap: str, part: str, run: Callable[..., Tensor], *inputs: str, level: int | None = None) -> str:
        found[tap] = Module(part, run, inputs, level)
        return tap

    x, skips = add("encoder.embedding", "encoder", embed, level=0), []
    for s in range(LEVELS):
        stage = f"encoder.enc.enc{s}"
        if s:
            x = add(f"{stage}.down", "encoder", partial(pool, f"{stage}.down", s), x, level=s)
        for i in range(config.enc_depths[s]):
            x = add(f"{stage}.block{i}", "encoder", partial(block, f"{stage}.block{i}", s, i % 2), x, level=s)
        skips.append(x)
    for s in reversed(range(LEVELS - 1)):
        stage = f"seg3d_head.dec.dec{s}"
        x = add(f"{stage}.up", "seg", partial(unpool, f"{stage}.up", s), x, skips[s], level=s)
        if config.dec_depths[s]:
            x = add(f"{stage}.block0", "seg", partial(block_after_unpool, stage, s), x, skips[s], level=s)
        for i in range(1, config.dec_depths[s]):
            x = add(f"{stage}.block{i}", "seg", partial(block, f"{stage}.block{i}", s, i % 2), x, level=s)
    add("pred_probs", "seg", classify, x, level=0)
    if not det:
        return found

    fuse, neck = partial(unpool, "bev_neck.fusion", BEV_LEVEL), "bev_neck.bev_encoder"
    x = add("bev_neck.fusion", "dense", fuse, skips[BEV_LEVEL + 1], skips[BEV_LEVEL], level=BEV_LEVEL)
    x = add("bev_neck.bev_projector", "dense", project, x)
    x = add(f"{neck}.stem", "dense", partial(conv, f"{neck}.stem.0"), x)
    for i, dilation in enumerate(config.dilations):
        name = f"{neck}.blocks.{i}"
        x = add(name if i + 1 < len(config.dilations) else neck, "dense", partial(residual_convs, name, dilation), x)
    shared = add("det.shared", "dense", partial(conv, "bbox_head.shared_conv"), x)
    heat = add(HEAT, "dense", peaks, add("det.dense_heatmap", "dense", heatmap, shared))
    add(TOP_K, "dense", select, heat)
    add("det.query_heatmap_score", "query", query_scores, heat, TOP_K)
    q = add("det.norm1", "query", self_attention, shared, TOP_K)
    q = add("det.norm2", "query", cross_attention, q, shared)
    q = add("det.norm3", "query", feed_forward, q)
    add(CENTRE, "query", centre, add("det.center_offset", "query", partial(box_head, "center"), q), TOP_K)
    for head in list(config.box_heads)[1:]:
        add(f"det.head.{head}", "query", partial(box_head, head), q)
    return found


def graph(of: Mapping[str, Module], *parts: str) -> Graph:
    """List all the modules, or those of some parts."""
    return {tap: module.inputs for tap, module in of.items() if not parts or module.part in parts}


def walk(of: Graph, step: Callable[..., Tensor], given: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
    """Run each module by `step(tap, *inputs)`. It reads a tap that is `given` in place of the one just computed."""
    taps: dict[str, Tensor] = {}
    for tap, inputs in of.items():
        taps[tap] = step(tap, *(given[name] if given and name in given else taps[name] for name in inputs))
    return taps
