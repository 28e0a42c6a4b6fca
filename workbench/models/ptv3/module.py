"""PTv3 as a torch module, in which each tap is the output of the submodule of that name."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from workbench.models.ptv3 import network, weights
from workbench.models.ptv3.config import Config
from workbench.models.ptv3.network import CENTRE, TOP_K
from workbench.models.ptv3.torch_ops import TorchPointOps


class Step(nn.Module):
    def forward(self, run: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return run(*inputs)


class PTv3(nn.Module):
    """It takes the host's tables, and returns the taps that `outputs` names.

    Tiny errors reorder the top-k, so the queries are an input, and that tap holds the k best scores instead.
    With `relative_centres`, a box's centre is given within its cell, where a small error of it shows.
    """

    def __init__(
        self, folded: weights.Weights, config: Config, outputs: Sequence[str], relative_centres: bool = False
    ) -> None:
        super().__init__()
        self.config = config
        self.outputs = outputs
        self.relative_centres = relative_centres
        self.steps = network.modules(config, det="nms_exempt" in folded)
        self.tables = {name: torch.from_numpy(x) for name, x in folded.items() if name in weights.TABLES}
        self.stored = nn.ParameterDict()  # with their outputs first, as torch has them
        for name in folded.keys() - self.tables.keys():
            self.stored[name.replace(".", "/")] = nn.Parameter(torch.from_numpy(np.asarray(folded[name]).T), False)
        for tap in self.steps:
            parent: nn.Module = self
            for name in tap.split("."):
                if not hasattr(parent, name):
                    parent.add_module(name, Step())
                parent = parent.get_submodule(name)
        self.eval()

    def forward(self, tables: dict[str, Tensor]) -> dict[str, Tensor]:
        ops = TorchPointOps({})
        ops.weights = self.tables | {name.replace("/", "."): w.t() for name, w in self.stored.items()}
        net = network.Net(ops, self.config, tables)

        def step(tap: str, *inputs: Tensor) -> Tensor:
            run = {TOP_K: _best_scores, CENTRE: _within_cell if self.relative_centres else None}.get(tap)
            return self.get_submodule(tap)(functools.partial(run or self.steps[tap].run, net), *inputs)

        taps = network.walk(network.graph(self.steps), step, tables)
        return {tap: taps[tap] for tap in self.outputs}


def _best_scores(net: network.Net, heat: Tensor) -> Tensor:
    return heat.flatten().topk(net.config.top_k).values[:, None]


def _within_cell(net: network.Net, offset: Tensor, top: Tensor) -> Tensor:
    return offset + 0.5
