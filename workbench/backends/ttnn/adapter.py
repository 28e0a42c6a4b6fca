"""A ttnn port, as tt-metal's own models are written."""

import functools
import math
from collections.abc import Iterable, Mapping

import numpy as np

from workbench.backends import emulation
from workbench.backends.adapter import INPUT, Arrays, Reference
from workbench.backends.emulation import Formats, Weight
from workbench.backends.function import FunctionAdapter
from workbench.backends.ttnn import taps
from workbench.backends.ttnn.traces import EagerTrace, NotTraceable
from workbench.core import fidelity, formats, wording
from workbench.core.errors import RunWarning, near_miss
from workbench.core.trace import Trace


class TtnnAdapter(FunctionAdapter):
    """Its formats and its math fidelity are read from its ops, and its objects are tapped by their paths."""

    @functools.cached_property
    def fidelity(self) -> str:  # type: ignore[override]
        return fidelity.lowest(cost.fidelity for cost in self.work.costs) or "HiFi4"

    def capture(self) -> Trace | None:
        try:
            return super().capture()
        except NotTraceable as error:
            text = f"{error}, so it ran eagerly, and the host's ops are timed and not counted"
            self.notes.append(RunWarning("fallback", text))
        reset = self.state.reset_between_samples(self._rehearse)
        with self.explained():
            inputs = self.traced_inputs()[0]
            trace = EagerTrace(self.session, self, inputs)
            trace.reset_state = reset
            self.session.traces.add(trace)
            trace.build(inputs, None, verify=True)
        return trace

    def zeros(self) -> Arrays:
        return self._run()

    def fitted(self, x: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """Crop what fills whole tiles, in either order of the channels. More than that is another answer."""
        shapes = [wanted.shape, *([np.moveaxis(wanted, 1, -1).shape] if wanted.ndim > 2 else [])]
        return super().fitted(x, wanted) if x.size <= max(map(_values_in_tiles, shapes)) else x

    def own_rounding(self, weights: Mapping[str, Weight]) -> tuple[Formats, str]:
        """Give each matrix the format of its module's products in the port, and the rest the narrowest."""
        names = taps.module_names(self.fn, {name.rpartition(".")[0] for name in weights}, self.names)
        chosen = emulation.uniform(weights, self.dtype)
        by_module: dict[str, list[str]] = {}
        for cost in self.work.costs:
            owner = str(cost.name).removeprefix("fn.").rpartition(".")[0]
            if cost.flops and owner in names:
                by_module.setdefault(names[owner], []).append(cost.dtype)
        for name, weight in weights.items():
            if weight.is_matrix and (used := by_module.get(name.rpartition(".")[0])):
                chosen[name] = _narrowest(used)
        return chosen, _narrowest(["bf16", *(str(cost.details.get("output_dtype")) for cost in self.work.costs)])

    def judge_by(self, chosen: Formats, activations: str, reference: Reference) -> None:
        super().judge_by(chosen, activations, reference)
        weights = reference.weights()
        asked = {str(dtype) for name, dtype in chosen.items() if weights[name].is_matrix}
        if unused := sorted(asked - set(self.formats)):
            text = (
                f"the policy asks for {wording.some(unused)}, and the port multiplies in {wording.some(self.formats)}"
            )
            self.notes.append(RunWarning("parameter", f"{text}: it has to apply the policy to its own weights"))

    def taps(self, like: Reference, injected: Arrays | None = None) -> Arrays:
        wanted, origins = like.tapped
        if self.tap_parameter:
            found = super().taps(like, injected)
            self._note_unknown([tap for tap in found if tap not in wanted], wanted)
            return found

        modules = {origin.module for origin in origins.values()}
        names = taps.module_names(self.fn, modules, self.names)
        recorded, outputs = self._record({}, functools.partial(taps.tapping, self.fn, names))
        called = [tap for tap in recorded if INPUT not in tap and " #" not in tap]
        self._note_unknown([name for name in called if name not in modules], modules)
        return self._conformed({tap: x for tap, x in recorded.items() if tap in wanted}, outputs, like, {})

    def _note_unknown(self, unknown: list[str], known: Iterable[str]) -> None:
        if not unknown:
            return
        text = f"the reference has no module {wording.some(unknown)}, so that is not compared: give tap_names"
        if close := near_miss(unknown[0], known, cutoff=0.8):
            text += f", as {{{unknown[0]!r}: {close!r}}}"
        self.notes.append(RunWarning("no_taps", text))


def _narrowest(dtypes: Iterable[str]) -> str:
    return min((name for name in dtypes if name in formats.STORAGE), key=lambda name: formats.STORAGE[name][0])


def _values_in_tiles(shape: tuple[int, ...]) -> int:
    *batch, rows, channels = (1, 1, *shape)
    return math.prod(batch) * formats.round_up(rows, formats.TILE) * formats.round_up(channels, formats.TILE)
