"""The default model of notebooks/your_model.ipynb, and the shape of a factory."""

import torch
from torch import nn


def factory(batch: int = 4) -> tuple[nn.Module, tuple[torch.Tensor]]:
    """A small action head: a window of 32 observations through two transformer layers."""
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Linear(96, 256), *layers, nn.Linear(256, 29)).eval(), (torch.randn(batch, 32, 96),)
