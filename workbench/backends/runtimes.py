"""Which formats a runtime can run a matrix in. A search proposes no other."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.backends import frameworks
from workbench.backends.emulation import ALONG_OUTPUTS, Weight
from workbench.core import formats, wording
from workbench.core.errors import WorkbenchError, require

FLOATS = ("bf16", "fp16", "float32")  # that activations can have, with the preferred first
INTEGERS = ("int8", *formats.WEIGHT_ONLY)  # that both onnxruntime and torchao quantise to
SHIPPED = ("float32", "fp16", *INTEGERS)  # onnxruntime has no kernels for bf16


@dataclasses.dataclass(frozen=True)
class Use:
    """How a model uses a matrix."""

    kind: str = "other"  # or linear, convolution or table
    input_limit: float = 0  # the largest size of its input in the calibration data; 0 if that was not seen
    input_rank: int = 0


def is_for_ttnn(choices: Sequence[str]) -> bool:
    return any(dtype in ALONG_OUTPUTS for dtype in choices)


def on_ttnn(choices: Sequence[str], weight: Weight) -> list[str]:
    """List a matrix's formats. ttnn.embedding refuses float32, and untilizes a whole block-float table on each call."""
    return ["bf16"] if weight.is_table else list(choices)


def elsewhere(choices: Sequence[str], weight: Weight, use: Use, activations: str) -> list[str]:
    """List a matrix's formats in onnxruntime and torchao."""
    return [dtype for dtype in choices if can_run(dtype, weight, use, activations)] or [activations]


def can_run(dtype: str, weight: Weight, use: Use, activations: str) -> bool:
    if dtype in FLOATS:  # any other is converted before the product, and so streams no fewer bytes
        return dtype == activations
    if dtype == "int8":
        return use.kind in ("linear", "convolution") and use.input_limit > 0
    if dtype in formats.WEIGHT_ONLY:
        inputs = weight.matrix[weight.outputs_first]
        return use.kind in ("linear", "table") and inputs % formats.GROUP == 0
    return not weight.is_table  # the user asked for it by name, for a runtime of their own


def require_formats(chosen: Mapping[str, str], known: Sequence[str], runtime: str) -> None:
    if lacking := {name: dtype for name, dtype in chosen.items() if dtype not in known}:
        raise WorkbenchError(
            f"{runtime} has no {wording.some(lacking.values())}, which the policy gives {wording.some(lacking, 2)}: "
            f"search with formats among {', '.join(SHIPPED)}"
        )


def calibration_of(model: Any) -> Any:
    """Return the module that runs and calibrates a model of that framework."""
    if frameworks.is_onnx(model):
        return require("workbench.backends.onnx.calibrate", "onnxruntime")
    if frameworks.has_module(model):
        return require("workbench.backends.torch.calibrate", "torch")
    raise WorkbenchError("the search needs a torch module, a method of one, or an ONNX file, in float32")
