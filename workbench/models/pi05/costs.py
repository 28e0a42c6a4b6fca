"""Bytes and FLOPs for each stage, from running the network on shapes."""

from workbench.counting import CountingOps, OpCost, Shape
from workbench.models.pi05 import network
from workbench.models.pi05.layout import Layout
from workbench.ops import Tensor

STAGES = ("vision", "prefix", "expert")


class Counting(CountingOps):
    step = 0

    def patches(self, images: Tensor, size: int) -> Shape:
        views, height, width, channels = images.shape
        return self.elementwise("copy", (views, height * width // size**2, size**2 * channels), images)

    def rotary(self, qkv: Tensor, heads: int, table: str) -> list[Shape]:
        reads = self.reads(f"{table}.cos", f"{table}.sin")
        self.costs.append(OpCost("elementwise", self.dtype, 0, reads, self.traffic(qkv, qkv)))
        return self.split_heads(qkv, (heads, 1, 1))


def count(layout: Layout, precision: str) -> dict[str, list[OpCost]]:
    config, plan = layout.config, layout.plan(precision)
    vision, prefix, expert = counters = [Counting(plan, plan["vision.patch"].dtype) for _ in STAGES]
    tokens = network.vision(vision, config, Shape((layout.views, config.image, config.image, 3)))
    network.expert(expert, config, network.prefix(prefix, config, tokens), Shape((config.horizon, config.action_dim)))
    return {stage: ops.costs for stage, ops in zip(STAGES, counters, strict=True)}
