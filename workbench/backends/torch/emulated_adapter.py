"""A torch module in number formats that its device lacks."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from workbench.backends import emulation
from workbench.backends.emulation import Formats, Weight
from workbench.backends.state import Tick
from workbench.backends.torch import (
    emulate,
    op_rounding,
)
from workbench.backends.torch import taps as hooks
from workbench.backends.torch.adapter import TorchAdapter
from workbench.core.work import Work


class Emulated(TorchAdapter):
    """It has an error and counted work, and no time. It runs the float32 module itself, and rounds op by op."""

    numerics = "emulated"

    def __init__(self, exact: TorchAdapter, chosen: Formats, activations: str) -> None:
        name = f"emulated {exact.name}"
        fields = {field.name: getattr(exact, field.name) for field in dataclasses.fields(exact)}
        fields["name"] = name
        super().__init__(**fields)
        self.exact = exact
        self.chosen = chosen
        self.activations = activations
        self.emulation = op_rounding.Emulation(exact.module, chosen, activations)

    def running(self, *args: Any, **options: Any) -> Any:
        if self.activations not in ("float32", emulation.REORDERED):
            self.wide = self.exact.wide_inputs()
        return super().running(*args, **options)

    def at(self, tick: Tick) -> Self:
        exact = self.exact.at(tick)
        other = self._with_inputs(tick, exact.args, exact.kwargs)
        other.exact = exact
        return other

    def count(self, tiled: bool = False) -> Work:
        with hooks.no_fast_path():  # which no other device has
            work = self.exact.at(self.tick).count()
        names = emulate.first_names(self.exact.module)  # the count names a tied weight by its shortest path
        work = emulation.renamed(work, lambda name: names.get(name, name))
        self.notes += emulation.unconverted(work, self.exact.weights())
        return emulation.recount(work, self.exact.weights(), self.chosen, self.activations, tiled)

    def capture(self) -> None:
        return None

    def require_weights_read(self) -> None:
        self.exact.require_weights_read()

    def __call__(self, args: Any, kwargs: Any) -> Any:
        return self.emulation.run(self.fn, args, kwargs, self.wide, self.fidelity)

    def own_rounding(self, weights: Mapping[str, Weight]) -> tuple[Formats, str]:
        if self.port is None or self.chosen.keys() == weights.keys():
            return self.chosen, self.activations
        return super().own_rounding(weights)
