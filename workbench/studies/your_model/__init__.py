"""Time, floor and taps for your own model: the steps of notebooks/your_model.ipynb."""

import importlib
from typing import Any

from workbench import files
from workbench.studies.your_model import budget, findings, plots
from workbench.studies.your_model.job import Job, load_sides, prepare
from workbench.studies.your_model.params import Params
from workbench.studies.your_model.steps import (
    compare_speed,
    keep_notes,
    sweep_cells,
    target_row,
    with_throughput,
)
from workbench.studies.your_model.verdict import check_outputs, compare_taps, with_taps

__path__.append(files.released_modules(__name__))

__all__ = [
    "Job",
    "Params",
    "budget",
    "check_outputs",
    "compare_speed",
    "compare_taps",
    "findings",
    "keep_notes",
    "load_sides",
    "plots",
    "prepare",
    "sweep_cells",
    "target_row",
    "with_taps",
    "with_throughput",
]


def __getattr__(name: str) -> Any:
    if name in ("Subject", "load"):  # released names, which need torch
        return getattr(importlib.import_module(f"{__name__}.subject"), name)
    raise AttributeError(f"module {__name__} has no attribute {name}")
