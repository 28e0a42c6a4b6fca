"""How many environments a policy sustains. docs/studies.md describes these names."""

from workbench.core.errors import require

require("onnx", "onnxruntime")
require("onnxruntime", "onnxruntime")

# ruff: noqa: E402
from workbench.studies.sonic_scaling.bench import benches
from workbench.studies.sonic_scaling.params import Params
from workbench.studies.sonic_scaling.port import Engine, Policy
from workbench.studies.sonic_scaling.search import largest_batch, overtakes
from workbench.studies.sonic_scaling.workload import load

__all__ = ["Engine", "Params", "Policy", "benches", "largest_batch", "load", "overtakes"]
