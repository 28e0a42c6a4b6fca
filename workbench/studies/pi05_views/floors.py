"""Bytes, FLOPs and the floors that they predict, for one cell or a whole table."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from workbench import counting
from workbench.errors import WorkbenchError
from workbench.models.pi05 import costs
from workbench.models.pi05.layout import Layout
from workbench.models.pi05.weights import Weights
from workbench.record import Row
from workbench.roofline import Ceilings

WIDER = {"nvfp4": "fp8_e4m3", "fp8_e4m3": "bf16", "bf16": "float32"}


def memory_bytes(layout: Layout, precision: str) -> int:
    """Emulated formats are held in bf16. The rest is room to round the largest matrix in float32."""
    sizes = [math.prod(recipe.shape) for recipe in layout.recipes.values()]
    return sum(sizes) * (4 if precision == "float32" else 2) + 8 * 4 * max(sizes)


def widened(roof: Ceilings) -> Ceilings:
    """Each format at the rate of the fastest that holds its values, as a narrow one can always be widened."""
    rates = dict(roof.tflops)
    for narrow, wide in reversed(WIDER.items()):
        if wide in rates:
            rates[narrow] = max(rates.get(narrow, 0), rates[wide])
    return dataclasses.replace(roof, tflops=rates)


def predict(layout: Layout, precision: str, roof: Ceilings | None) -> Row:
    """The stages run one after another, so the floor is the sum of theirs."""
    row: dict[str, Any] = {"prefix_tokens": layout.recipes["prefix.rope.cos"].shape[0]}
    for stage, ops in costs.count(layout, precision).items():
        nbytes, flops = counting.total_bytes(ops), counting.flops_by_dtype(ops)
        row |= {f"{stage}_bytes": nbytes, f"{stage}_flops": sum(flops.values())}
        if roof:
            floor = widened(roof).floor(nbytes, flops)
            row |= {f"{stage}_floor_ms": floor.ms, f"{stage}_binds": floor.binds}

    def total(what: str) -> Any:
        return sum(row[f"{stage}_{what}"] for stage in costs.STAGES)

    row |= {"total_bytes": total("bytes"), "flops": total("flops")}
    if roof:
        row |= {"floor_ms": total("floor_ms"), "floor_device": roof.device, "floor_source": roof.source}
    return row


def table(
    weights: Weights, tokens: Sequence[int], views: Sequence[int], precisions: Sequence[str], roof: Ceilings
) -> list[Row]:
    if not roof.tflops.keys() & {"bf16", "float32"}:
        raise WorkbenchError(f"{roof.device} needs a bf16 or float32 rate in params/devices/ to be a target")
    layouts = {n: Layout(weights, tokens, n) for n in views}
    return [{"precision": p, "num_views": n} | predict(layouts[n], p, roof) for p in precisions for n in views]
