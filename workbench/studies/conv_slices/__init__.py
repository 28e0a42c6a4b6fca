"""What notebooks/conv_slices.ipynb and users' builders need. docs/studies.md describes each name."""

from collections.abc import Mapping
from typing import Any

from workbench.core.errors import require
from workbench.studies.conv_slices.bench import Bench
from workbench.studies.conv_slices.best import challengers, winners, write_best
from workbench.studies.conv_slices.job import Builder, Job, Params, prepare
from workbench.studies.conv_slices.shapes import Shape

__all__ = [
    "Bench",
    "Builder",
    "Job",
    "Params",
    "Shape",
    "challengers",
    "prepare",
    "ttnn_configs",
    "winners",
    "write_best",
]


def ttnn_configs(entry: Mapping[str, Any], config: str | None = None) -> tuple[Any, Any]:
    """Turn an entry of best.yaml into ttnn's `Conv2dConfig` and slice config. `config` takes another accepted name."""
    return require(f"{__name__}.ttnn_builder", "ttnn").configs_of(entry, config)
