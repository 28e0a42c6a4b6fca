"""The steps that PTv3 adds to `Ops`, in torch; and the network on the host, one module at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from workbench.backends.torch.cpu_ops import CpuOps
from workbench.backends.torch.ops import EmulatingOps, TorchOps
from workbench.core import arrays
from workbench.core.ops import Activation, Tensor
from workbench.models.ptv3 import network, weights
from workbench.models.ptv3.config import HEAD_WIDTH, Config

CPU_CHUNK = 1 << 22  # gathered values at a time: a whole frame's would take half a gigabyte a convolution


class TorchPointOps(TorchOps):
    def take(self, x: Tensor) -> Tensor:
        return self.upload(x)

    def gather_or_zero(self, x: Tensor, index: Tensor) -> Tensor:
        return self.gather(functional.pad(x, (0, 0, 0, 1)), index)

    def sparse_conv(self, x: Tensor, neighbours: Tensor, weight: str, bias: str) -> Tensor:
        x = functional.pad(x, (0, 0, 0, 1))
        rows = len(neighbours) if x.is_cuda else max(CPU_CHUNK // (27 * x.shape[1]), 1024)
        return torch.cat(
            [self.linear(self.gather(x, part).flatten(1), weight, bias) for part in neighbours.split(rows)]
        )

    def group_max(self, x: Tensor, members: Tensor) -> Tensor:
        return self.gather(x, members).amax(dim=1)

    def windowed_attention(self, qkv: Tensor, window: int) -> Tensor:
        heads = qkv.shape[-1] // 3 // HEAD_WIDTH
        q, k, v = self.split_heads(qkv.unflatten(0, (-1, window)), [heads] * 3)
        return self.attention(q, k, v, network.ATTENTION_SCALE).flatten(0, 1)

    def full_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (self.split_heads(x, [x.shape[-1] // HEAD_WIDTH])[0] for x in (q, k, v))
        return self.attention(q, k, v, network.ATTENTION_SCALE)

    def softmax(self, x: Tensor) -> Tensor:
        return self.store(x.softmax(dim=-1))

    def conv2d(self, x: Tensor, weight: str, bias: str, side: int, dilation: int, act: Activation | None) -> Tensor:
        kernel = self.weight(weight).T.unflatten(1, (3, 3, -1)).permute(0, 3, 1, 2)
        y = _rows(functional.conv2d(_image(x, side), kernel, self.weight(bias), padding=dilation, dilation=dilation))
        return self.activation(y, act) if act else self.store(y)

    def suppress(self, heat: Tensor, exempt: Tensor, side: int) -> Tensor:
        highest = _rows(functional.max_pool2d(_image(heat, side), 3, 1, 1))
        return heat * ((heat >= highest) | (exempt > 0))

    def top_k(self, heat: Tensor, k: int) -> Tensor:
        return heat.T.flatten().topk(k).indices

    def divmod(self, index: Tensor, divisor: int) -> tuple[Tensor, Tensor]:
        return index // divisor, index % divisor

    def cell_centre(self, corner: Tensor, offset: Tensor) -> Tensor:
        return corner.float() + 0.5 + offset.float()


class CpuPointOps(TorchPointOps, CpuOps):
    pass


class EmulatingPointOps(TorchPointOps, EmulatingOps):
    pass


def emulating(folded: weights.Weights, dtype: str, device: Any = "cpu") -> EmulatingPointOps:
    return EmulatingPointOps(folded, weights.plan(folded, dtype), weights.activation_format(dtype), device)


def _image(rows: Tensor, side: int) -> Tensor:
    return rows.reshape(1, side, side, -1).permute(0, 3, 1, 2)  # channels last, without a copy


def _rows(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).flatten(0, 2)


class HostModel:
    """Arrays in and out, on the CPU. In float32 it is the reference; in a coarser format, a correct port emulated."""

    def __init__(
        self, folded: weights.Weights, config: Config, inputs: Mapping[str, Any], dtype: str = "float32"
    ) -> None:
        self.ops = TorchPointOps(folded) if dtype == "float32" else emulating(folded, dtype)
        self.net = network.Net(self.ops, config, {name: self.ops.upload(x) for name, x in inputs.items()})
        self.modules = network.modules(config, det="cells" in inputs)

    def step(self, tap: str, *inputs: np.ndarray) -> np.ndarray:
        return arrays.to_numpy(self.modules[tap].run(self.net, *map(self.ops.upload, inputs)))
