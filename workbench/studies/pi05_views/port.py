"""What the study asks of the thing under test."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from workbench.models.pi05.weights import Weights


@dataclasses.dataclass(frozen=True)
class Request:
    """One cell. A port's factory takes it, and raises NotImplementedError for a cell that it does not cover."""

    framework: str  # torch or jax
    precision: str  # bf16, fp8 or fp4
    num_views: int
    device: str  # as `open_session` takes it; the lock is already held
    weights: Weights  # the dimensions, and every tensor under its openpi key
    checkpoint: Path | None  # this framework's own, if one was given
    tokens: list[int]
    prompt: str | None  # the text, if the tokens came from one
    awq: bool
    split_gate_up: bool
    tensor_scale: bool
    kernels: str = "plain"  # of the built-in model on torch


class Port(Protocol):
    """Images are uint8 [views, height, width, 3]. A port may also have these, which are read after `infer`:

    `numerics`  "emulated" if its time is not its format's; the row then has none
    `trace`     a `Trace` of the inference without its transfers, for the replay-only time
    `stages()`  a `Trace` for any of "vision", "prefix" and "expert"
    `facts`     more fields for the row, and its `warnings`
    """

    def calibrate(self, observations: Sequence[np.ndarray], percentile: float) -> None:
        """Called once, before `infer`, and not for bf16. Return when the device has finished."""

    def infer(self, images: np.ndarray, noise: np.ndarray) -> Any:
        """Raw actions on the host, [horizon, 32], or else x after each flow step, [steps, horizon, 32]."""


def seeded_noise(seed: int, shape: tuple[int, int]) -> np.ndarray:
    """What FlashRT draws on Thor after `np.random.seed(seed)`, so that it too can be given matched noise."""
    return np.random.RandomState(seed).randn(*shape).astype(np.float16).astype(np.float32)
