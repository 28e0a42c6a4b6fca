"""Which formats a runtime can run a matrix in. A search proposes no other."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np

from workbench.backends import frameworks
from workbench.backends.emulation import ALONG_OUTPUTS, Weight
from workbench.core import formats, wording
from workbench.core.errors import WorkbenchError, require
from workbench.core.roofline import Card

FLOATS = ("bf16", "fp16", "float32")  # that activations can have, with the preferred first
INTEGERS = ("int8", *formats.WEIGHT_ONLY)  # that both onnxruntime and torchao quantise to
EXPORTED = (*FLOATS, *INTEGERS)  # that a graph can hold
SHIPPED = ("float32", "fp16", *INTEGERS)  # onnxruntime has no kernels for bf16
ON_CPU = ("float32", *INTEGERS)  # those that have a fast kernel there
LEAST_GAIN = 1.5  # times finer that an input's scale must get, to be worth a pass that divides its outliers

Runtime = Literal["cpu", "tensorrt", "ttnn"]  # the first two are onnxruntime's providers


@dataclasses.dataclass(frozen=True)
class Use:
    """How a model uses a matrix, and what went into it on the calibration data."""

    kind: str = "other"  # or linear, convolution or table; a table may be a decoder's head too
    low: Any = 0.0  # for each input channel; a convolution has one value for all
    high: Any = 0.0
    input_rank: int = 0

    def seeing(self, x: np.ndarray) -> Self:
        """Return the same use, after one more input."""
        rows = x.reshape(-1, 1 if self.kind == "convolution" else x.shape[-1])
        low = np.minimum(self.low, rows.min(axis=0, initial=0))
        high = np.maximum(self.high, rows.max(axis=0, initial=0))
        return dataclasses.replace(self, low=low, high=high, input_rank=x.ndim)

    @functools.cached_property
    def has_range(self) -> bool:
        return bool(0 < np.max(self.high - self.low) < np.inf)

    def calibrated(self, symmetric: bool) -> formats.Calibrated:
        """Fit a scale to the input. As in SmoothQuant, a channel far above the rest shares that with its weights."""
        sizes = np.maximum(self.high, -self.low)
        excess = np.maximum(sizes / np.median(sizes[sizes > 0]), 1)
        divisors = 2 ** np.rint(np.log2(np.sqrt(excess))).astype(int)
        channels = {int(n): np.flatnonzero(divisors == n).tolist() for n in np.unique(divisors) if n > 1}
        plain = formats.Calibrated(_limit(self.low, self.high, symmetric))
        divided = formats.Calibrated(_limit(self.low / divisors, self.high / divisors, symmetric), channels)
        return divided if LEAST_GAIN * divided.step < plain.step else plain


def _limit(low: np.ndarray, high: np.ndarray, symmetric: bool) -> formats.Limit:
    ends = (float(low.min()), float(high.max()))
    return max(-ends[0], ends[1]) if symmetric else ends


def runtime_of(kind: str | None, choices: Sequence[str]) -> Runtime:
    """Name the runtime for a kind of device. With no device, the formats tell."""
    if kind == "tt" or any(dtype in ALONG_OUTPUTS for dtype in choices):
        return "ttnn"
    return "cpu" if kind == "cpu" or (kind is None and set(choices) <= set(ON_CPU)) else "tensorrt"


def formats_of(card: Card) -> list[str]:
    """List the formats that a card can keep weights in."""
    return [dtype for dtype in card.ceilings().tflops if dtype != "tf32"]


def on_ttnn(choices: Sequence[str], weight: Weight) -> list[str]:
    """List a matrix's formats. ttnn.embedding refuses float32, and untilizes a whole block-float table on each call."""
    return ["bf16"] if weight.is_table else list(choices)


def elsewhere(choices: Sequence[str], weight: Weight, use: Use, activations: str) -> list[str]:
    """List a matrix's formats in onnxruntime and torchao."""
    return [dtype for dtype in choices if can_run(dtype, weight, use, activations)] or [activations]


def can_run(dtype: str, weight: Weight, use: Use, activations: str) -> bool:
    if dtype in FLOATS:  # any other is converted before the matmul, and so streams no fewer bytes
        return dtype == activations
    if dtype == "int8":
        return use.kind != "other" and use.has_range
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
