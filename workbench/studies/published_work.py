"""The work behind each published latency, at true size and on shapes alone.

Where a source leaves a size open, the smallest usual one is taken, so that the floor stays a bound.
"""

import dataclasses
import functools

from workbench.backends.counting import CountingOps
from workbench.core.display import Table
from workbench.core.ops import TensorSpec
from workbench.core.work import Work
from workbench.models.gr00t import checkpoint, config, network, sample
from workbench.models.gr00t.weights import Weights
from workbench.models.pi05 import costs
from workbench.models.pi05.config import SIZES
from workbench.models.pi05.layout import PRECISIONS, Layout
from workbench.models.pi05.weights import Synthetic
from workbench.studies import published
from workbench.studies.published import Latency

PROMPT_TOKENS = 13


def table(model: str) -> Table:
    """Return the published latencies of pi05, or of a model such as gr00t-n16, each against its predicted floor."""
    return published.table(model, pi05 if model == "pi05" else gr00t)


def gr00t(row: Latency) -> Work | None:
    """The denoise, which is all that is counted of an action head or of a whole inference; or one step of its DiT."""
    version = row.model.removeprefix("gr00t-")
    if version not in config.FULL or row.precision is None:
        return None
    work = _denoise(version, row.precision, tiled=row.device.startswith(("Blackhole", "Wormhole")))
    if row.scope != "dit_one_step":
        return work
    blocks = [cost for cost in work.costs if cost.name.startswith("dit.block.")]
    return Work(blocks[: len(blocks) // config.FULL[version].steps])


@functools.cache
def _denoise(version: str, precision: str, tiled: bool) -> Work:
    """`precision` is that of the DiT's matrices. All else is in 16 bits."""
    c = config.FULL[version]
    weights = Weights(checkpoint.Synthetic(c), 0, None)
    others = "fp16" if precision == "fp16" else "bf16"
    plan = {}
    for name, recipe in weights.recipes.items():
        is_matrix = name.startswith("dit.block.") and len(recipe.shape) == 2
        plan[name] = TensorSpec(recipe.shape, precision if is_matrix else others, tiled=tiled and is_matrix)
    layouts = sample.LAYOUTS[version]
    observed = sample.synthetic(c, min(layouts, key=lambda name: sum(layouts[name])), 0)
    varying, fixed = network.host_inputs(c, observed, weights.query_base(), False)
    ops = CountingOps(plan, others)
    hoisted = network.context(ops, c, fixed, varying["features"], varying["state"])
    ops.work((), hoisted)
    return ops.work((hoisted, varying["noise"]), network.denoise(ops, c, fixed, hoisted, varying["noise"]))


def pi05(row: Latency) -> Work | None:
    """One inference with a horizon of 10. The precision is one of the study's, or nvfp4 for every layer's matrices."""
    if row.views is None or row.precision not in (*PRECISIONS, "nvfp4"):
        return None
    return _inference(row.views, row.precision)


@functools.cache
def _inference(views: int, precision: str) -> Work:
    layout = Layout(Synthetic(SIZES["full"]), range(PROMPT_TOKENS), views)
    if precision != "nvfp4":
        return costs.work(layout, precision)
    return costs.work(_AllInNvfp4(layout.weights, range(PROMPT_TOKENS), views), "fp8")


class _AllInNvfp4(Layout):
    def plan(self, precision: str) -> dict[str, TensorSpec]:
        plan = super().plan(precision)
        narrow = {name: spec for name, spec in plan.items() if spec.dtype == "fp8_e4m3"}
        return plan | {name: dataclasses.replace(spec, dtype="nvfp4") for name, spec in narrow.items()}
