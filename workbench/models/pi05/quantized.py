"""FP8 and NVFP4 as FlashRT applies them, and their calibration, written once for torch and JAX.

A back end's class puts `Quantized` before its `Ops`, and fills in the few steps that the two spell differently.
Emulated operands are held in bf16, which has every value of both formats; their tensor's scale is kept apart.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np

from workbench.core import arrays
from workbench.core.errors import WorkbenchError
from workbench.core.formats import BLOCK, FP4_MAX, FP8_MAX
from workbench.core.ops import Tensor
from workbench.models.pi05 import network
from workbench.models.pi05.layout import Layout

AWQ_ALPHA = 0.5
AWQ_RANGE = (0.25, 4.0)
SMALLEST_SCALE = 1e-12


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The switches concern fp4 alone."""

    precision: str = "bf16"
    awq: bool = True
    split_gate_up: bool = True
    tensor_scale: bool = False


def awq_scales(channel_amax: np.ndarray) -> np.ndarray:
    """What each input channel is divided by, and its weights are multiplied by."""
    amax = np.maximum(channel_amax, 1e-6)
    return np.clip((amax / amax.mean()) ** AWQ_ALPHA, *AWQ_RANGE).astype(np.float32)


class Quantized:
    # What a back end gives.
    xp: Any  # torch or jax.numpy
    dtype: Any
    weights: dict[str, Tensor]
    upload: Callable[..., Tensor]
    split_heads: Callable[..., list[Tensor]]

    def put(self, array: Any) -> Tensor:
        """Float32 values on the device."""
        raise NotImplementedError

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        raise NotImplementedError

    def round_e4m3(self, x: Tensor) -> Tensor:
        """The nearest E4M3 values, saturated, still in float32."""
        raise NotImplementedError

    def keep_matrix(self, name: str, w: Tensor) -> None:
        """Store an [out, in] matrix the way that the matmuls want it."""
        raise NotImplementedError

    def gemm(self, x: Tensor, weight: str, bias: str | None, scale: Tensor | None = None) -> Tensor:
        """x @ weight * scale + bias."""
        raise NotImplementedError

    def fp8_gemm(self, x: Tensor, scale: Tensor, weight: str, bias: str | None) -> Tensor:
        """The same on the FP8 units, with x quantised by `scale`."""
        raise NotImplementedError

    # Weights.

    def load(self, layout: Layout, scheme: Scheme, native_fp8: bool) -> None:
        self.layout, self.scheme, self.step = layout, scheme, 0
        self.plan: Any = layout.plan(scheme.precision)
        matrices = [name for name, spec in self.plan.items() if spec.dtype in ("fp8_e4m3", "nvfp4")]
        self.native_fp8 = native_fp8 and all(n % BLOCK == 0 for name in matrices for n in self.plan[name].shape)
        self.fp4_matrices = [name for name in matrices if self.plan[name].dtype == "nvfp4"]
        if odd := [name for name in self.fp4_matrices if self.plan[name].shape[0] % BLOCK]:
            raise WorkbenchError(f"NVFP4 needs widths that are multiples of {BLOCK}, and {odd[0]}'s is not")
        self.scales: dict[str, Tensor] = {}  # of each quantised matrix
        self.input_scales: dict[str, Tensor] = {}  # of each site: a matrix, and in the expert a step
        self.smoothing: dict[str, Tensor] = {}  # AWQ's scales, for each matrix that is in NVFP4 by now
        self.measured: dict[str, Tensor] | None = None  # while scales are calibrated
        self.channels: dict[str, Tensor] | None = None  # while AWQ's statistics are collected
        self.one = self.put(1.0)
        self._upload(self.plan)

    def move_to(self, layout: Layout) -> None:
        """Take another number of views, on which only RoPE's tables depend."""
        self.layout, self.plan = layout, layout.plan(self.scheme.precision)
        self._upload(name for name in self.plan if ".rope." in name)

    def _upload(self, names: Iterable[str]) -> None:
        """Matrices bound for NVFP4 start in FP8, on which their statistics are collected."""
        for name, values in self.layout.make(names):
            if not self.layout.recipes[name].transposed:
                self.weights[name] = self.upload(values)
            elif self.plan[name].dtype in ("float32", "bf16"):
                self.keep_matrix(name, self.cast(self.put(values), self.dtype))
            else:
                w = self.put(values)
                self.scales[name] = self.scale_of(w, FP8_MAX)
                stored = self.xp.float8_e4m3fn if self.native_fp8 else self.xp.bfloat16
                self.keep_matrix(name, self.round_fp8(w, self.scales[name], stored))

    # Formats.

    def scale_of(self, x: Tensor, top: float) -> Tensor:
        return self.xp.clip(self.cast(abs(x).max(), self.xp.float32) / top, SMALLEST_SCALE, None)

    def round_fp8(self, x: Tensor, scale: Tensor, dtype: Any) -> Tensor:
        return self.cast(self.round_e4m3(self.cast(x, self.xp.float32) / scale), dtype)

    def round_nvfp4(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """E2M1 values times their blocks' E4M3 scales, and the tensor's scale. Ties go toward zero."""
        xp, scale = self.xp, self.scale_of(x, FP8_MAX * FP4_MAX) if self.scheme.tensor_scale else self.one
        blocks = (self.cast(x, xp.float32) / scale).reshape(*x.shape[:-1], -1, BLOCK)
        size = abs(blocks)
        block_scale = self.round_e4m3(xp.amax(size, axis=-1, keepdims=True) / FP4_MAX)
        size = xp.clip(size / xp.where(block_scale == 0, 1.0, block_scale), None, FP4_MAX)
        step = xp.where(size > 4, 2.0, xp.where(size > 2, 1.0, 0.5))
        return xp.copysign(xp.ceil(size / step - 0.5) * step * block_scale, blocks).reshape(x.shape), scale

    # The steps of the network.

    def patches(self, images: Tensor, size: int) -> Tensor:
        views, n = len(images), images.shape[1] // size
        x = self.cast(images, self.xp.float32) / 127.5 - 1 if images.dtype == self.xp.uint8 else images
        return self.cast(x, self.dtype).reshape(views, n, size, n, size * 3).swapaxes(2, 3).reshape(views, n * n, -1)

    def rotary(self, qkv: Tensor, heads: int, table: str) -> Sequence[Tensor]:
        return self.rotate(qkv, self.weights[f"{table}.cos"], self.weights[f"{table}.sin"], heads)

    def rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Sequence[Tensor]:
        qk, v = self.split_heads(qkv, (heads + 1, 1))
        qk = qk * cos + self.xp.roll(qk, qk.shape[-1] // 2, -1) * sin
        return qk[:heads], qk[heads:], v

    def matmul(self, x: Tensor, weight: str, bias: str | None) -> Tensor:
        if weight not in self.scales:
            return self.gemm(x, weight, bias)
        if weight in self.smoothing:
            return self._fp4_gemm(x, weight)
        if self.channels is not None and weight in self.fp4_matrices:
            self.channels[weight] = self.xp.amax(abs(x), axis=0)
        if self.measured is not None and not weight.startswith("vision"):
            # Used at once, so that later sites are measured on quantised inputs.
            scale = self.measured[self.site(weight)] = self.scale_of(x, FP8_MAX)
        else:
            scale = self.input_scale(weight)
        if self.native_fp8:
            return self.fp8_gemm(x, scale, weight, bias)
        return self.gemm(self.round_fp8(x, scale, self.xp.float32), weight, bias, scale * self.scales[weight])

    def site(self, weight: str) -> str:
        return f"{weight}@{self.step}" if weight.startswith("expert") else weight

    def input_scale(self, weight: str) -> Tensor:
        """The static scale of an FP8 matrix's input. The vision tower's are 1, and not calibrated."""
        if weight.startswith("vision"):
            return self.one
        if not self.input_scales:
            raise WorkbenchError(f"{self.scheme.precision} has no activation scales yet: calibrate it first")
        return self.input_scales[self.site(weight)]

    def _fp4_gemm(self, x: Tensor, weight: str) -> Tensor:
        rounded, scale = self.round_nvfp4(x / self.smoothing[weight])
        y = self.gemm(rounded, weight, None, scale * self.scales[weight])
        if self.scheme.split_gate_up and weight.endswith("gate_up"):  # two matmuls, which each write NVFP4
            return self.round_halves(y)
        return y

    def round_halves(self, y: Tensor) -> Tensor:
        halves = [self.round_nvfp4(half) for half in (y[:, : y.shape[1] // 2], y[:, y.shape[1] // 2 :])]
        return self.cast(self.xp.concatenate([half * scale for half, scale in halves], axis=1), self.dtype)

    # Calibration.

    def calibrate(self, observations: Sequence[Tensor], percentile: float) -> None:
        """Set every scale from the percentile, across samples, of each sample's largest value."""
        ops, config, rng = cast(network.Pi05Ops, self), self.layout.config, np.random.default_rng(0)
        self._upload(self.smoothing)
        self.smoothing, samples = {}, []
        for images in observations:
            self.measured = {}
            network.infer(ops, config, images, self.put(rng.standard_normal((config.horizon, config.action_dim))))
            samples.append({site: float(scale) for site, scale in self.measured.items()})
        self.measured = None
        scales = {site: np.percentile([sample[site] for sample in samples], percentile) for site in samples[0]}
        if broken := [site for site, scale in scales.items() if not np.isfinite(scale)]:
            raise WorkbenchError(f"calibration met values that are NaN or infinite at {broken[0]}")
        self.input_scales = {site: self.put(scale) for site, scale in scales.items()}
        if self.fp4_matrices:
            self._to_nvfp4(observations, percentile)

    def _to_nvfp4(self, observations: Sequence[Tensor], percentile: float) -> None:
        ops, config, samples = cast(network.Pi05Ops, self), self.layout.config, []
        for images in observations if self.scheme.awq else ():
            self.channels = {}
            network.prefix(ops, config, network.vision(ops, config, images))
            samples.append(arrays.map_tensors(arrays.to_numpy, self.channels))
        self.channels = None
        for name, values in self.layout.make(self.fp4_matrices):  # from the source, not from the FP8 copy
            amax = np.percentile([s[name] for s in samples], percentile, axis=0) if samples else np.ones(len(values.T))
            self.smoothing[name] = self.put(awq_scales(amax))
            rounded, self.scales[name] = self.round_nvfp4(self.put(values) * self.smoothing[name])
            self.keep_matrix(name, self.cast(rounded, self.xp.bfloat16))
