"""A ttnn port, as tt-metal's own models are written."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from workbench.backends import emulation
from workbench.backends.adapter import INPUT, Arrays, Reference
from workbench.backends.emulation import Formats, Weight
from workbench.backends.function import FunctionAdapter
from workbench.backends.recording import Value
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

    def outputs(self, trace: Trace | None = None) -> Arrays | None:
        """Give `from_device` a replay's own tensors, and not the host's copies of them."""
        if trace is None or not (self.from_device and self.has_values):
            return super().outputs(trace)
        with self.explained():
            trace.replay()
            return self.read(trace.outputs)

    def zeros(self) -> Arrays:
        with self.running():
            return self.read(self(*self.inputs()))

    def fitted(self, x: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """Crop what fills whole tiles, in either order of the channels. More than that is another answer."""
        shapes = [wanted.shape, *([np.moveaxis(wanted, 1, -1).shape] if wanted.ndim > 2 else [])]
        return super().fitted(x, wanted) if x.size <= max(map(_values_in_tiles, shapes)) else x

    def own_rounding(self, weights: Mapping[str, Weight]) -> tuple[Formats, str]:
        """Give each matrix the format of its module's matmuls in the port, and the rest the narrowest."""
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

    def record(self, known: Collection[str]) -> tuple[list[Value], Arrays]:
        modules = {tap.partition(INPUT)[0].partition(" #")[0].partition("[")[0] for tap in known}
        names = {} if self.tap_parameter else taps.module_names(self.fn, modules, self.names)
        numbered = self.numbering(self.names if self.tap_parameter else {})
        recorder = taps.Recorder()

        def tap(name: str, x: Any) -> Any:
            recorder.name(numbered(name), x)
            return x

        with self.running():
            inputs = self.inputs()
            with recorder.recording(), taps.tapping(self.fn, names, tap):
                result = self(*inputs, tap)
            outputs = self.read(result)
        if not self.is_fidelity_stated:
            recorder.add_fidelities(self.work.costs)
        called = [tap for value in recorder.values for tap in value.taps if INPUT not in tap and " #" not in tap]
        self._note_unknown([name for name in called if name not in modules], modules)
        return recorder.values, outputs

    def _note_unknown(self, unknown: list[str], known: Iterable[str]) -> None:
        if not unknown:
            return
        text = f"the reference has no module {wording.some(unknown)}, so that is paired by its values alone"
        if close := near_miss(unknown[0], known, cutoff=0.8):
            text += f"; tap_names could name it, as {{{unknown[0]!r}: {close!r}}}"
        self.notes.append(RunWarning("no_taps", text))


def _narrowest(dtypes: Iterable[str]) -> str:
    return min((name for name in dtypes if name in formats.STORAGE), key=lambda name: formats.STORAGE[name][0])


def _values_in_tiles(shape: tuple[int, ...]) -> int:
    *batch, rows, channels = (1, 1, *shape)
    return math.prod(batch) * formats.round_up(rows, formats.TILE) * formats.round_up(channels, formats.TILE)
