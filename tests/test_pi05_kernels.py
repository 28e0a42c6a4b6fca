"""Pi0.5's other ways to run on torch."""

import dataclasses

import pytest
import torch

from workbench.models.pi05 import inputs, network
from workbench.models.pi05.compiled import CompiledNetwork
from workbench.models.pi05.config import SIZES
from workbench.models.pi05.layout import Layout
from workbench.models.pi05.on_torch import TorchPi05
from workbench.models.pi05.quantized import Scheme
from workbench.models.pi05.weights import Synthetic

CONFIG = dataclasses.replace(SIZES["tiny"], steps=2)


def infer(ops_class, precision, model=network):
    ops = ops_class(Layout(Synthetic(CONFIG), [2, 5, 108], 2), Scheme(precision), native_fp8=True)
    frames = torch.as_tensor(inputs.synthetic(1, 2, CONFIG.image))
    noise = torch.randn(CONFIG.horizon, CONFIG.action_dim, generator=torch.Generator().manual_seed(0))
    if ops.scales:
        ops.calibrate(frames, 100)
    return model.infer(ops, CONFIG, frames[0], noise) - noise, ops


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_one_traced_step_serves_every_step(monkeypatch, precision):
    graphs, compile_ = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda fn, **options: compile_(fn, backend=backend, **options))
    assert torch.equal(infer(TorchPi05, precision, CompiledNetwork())[0], infer(TorchPi05, precision)[0])
    assert len(graphs) == 3
