"""Adapters run the reference, and the port that is tested against it. Each framework has one subclass."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from workbench.backends import emulation
from workbench.backends.emulation import Formats, Weight
from workbench.backends.recording import Value
from workbench.backends.state import Tick
from workbench.core import arrays
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.record import Row
from workbench.core.trace import Trace
from workbench.core.work import Work

Arrays = dict[str, np.ndarray]  # outputs, or taps in execution order
Graph = Mapping[str, Sequence[str]]  # tap: the taps that its module reads
ROOT = "(whole model)"
INPUT = " (input)"  # after a module's name: the tap is what it was given
IN_OBJECT = "->"  # in an output's name: it was found among the attributes of an object, such as a cache
DECISION = "(a decision)"  # among a tap's sources: integers or booleans that were computed from floats
MOST_DEPTH = 3


class Origin(NamedTuple):
    """Where a tap of the reference was taken."""

    module: str
    made_by: str  # the module whose code computed it: for an input, the caller
    is_input: bool = False
    path: str = ""  # its place among the module's inputs or outputs

    @property
    def is_output(self) -> bool:
        """Tell whether it is an output of the whole model."""
        return self.module == ROOT and not self.is_input


Visit = Callable[[str, Origin, np.ndarray], np.ndarray | None]  # of a tap. It may return an array to go on from


class Adapter:
    """What is tested. The defaults are those of a port that cannot be run here."""

    numerics = "native"
    has_values = True  # the mock computes only zeros
    may_omit_outputs = False
    runs_here = False  # so that it can be given other inputs
    shares_draws = False  # if it draws random numbers as the reference does, it gets the same ones
    assumed_dtype = False  # its format was guessed from its values
    open_question = ""  # what else was guessed, on which a wrong result may rest, and what to give to decide it
    fidelity: str | None = None  # the lowest math fidelity of its matmuls, if it is for Tenstorrent
    is_fidelity_stated = False  # by the user, in place of what its ops say
    declared: tuple[Formats, str] | None = None  # by a policy: the formats of its weights, and of its activations

    def __init__(self, name: str, dtype: str) -> None:
        self.name = name
        self.dtype = dtype
        self.notes: list[RunWarning] = []  # what the user should know of how it was run

    @property
    def labels(self) -> Row:
        return {"variant": self.name, "dtype": self.dtype, "numerics": self.numerics}

    def count(self, tiled: bool = False) -> Work | None:
        """With `tiled`, weights are padded as on Tenstorrent."""
        return None

    def capture(self) -> Trace | None:
        """None where there is nothing to time."""
        return None

    def outputs(self, trace: Trace | None = None) -> Arrays | None:
        """Those of a replay of `trace`, or else of a plain call. None where there are no values."""
        return None

    def zeros(self) -> Arrays | None:
        """Return its outputs where only their shapes mean anything, as on the mock."""
        return None

    def at(self, tick: Tick) -> Self:
        """Return the same model on the inputs of `tick`, in the state that the ticks before it leave."""
        raise NotImplementedError

    @property
    def has_state(self) -> bool:
        """Tell whether any call so far has changed what it holds."""
        return False

    @property
    def draws_noise(self) -> bool:
        return False

    def free_axes(self) -> list[dict[str, int]]:
        """List the sizes that it declares free: for each, by an input's path, the axis that has it."""
        return []

    def outputs_in_eval_mode(self) -> Arrays | None:
        """Return None, unless it is in train mode."""
        return None

    @property
    def replays_eagerly(self) -> bool:
        """Tell whether its trace is only the plain call, so that checking one would add nothing."""
        return False

    def fitted(self, x: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """Return one of its outputs in the layout of the reference's."""
        return x.reshape(wanted.shape) if x.squeeze().shape == wanted.squeeze().shape else x

    @property
    def is_foreign(self) -> bool:
        """Tell whether it is other code than the reference's, and not just that in another format."""
        return True

    def record(self, known: Collection[str]) -> tuple[list[Value], Arrays]:
        """Return the values of one run, and its outputs. A value has any of the `known` taps that the port calls it."""
        raise NotImplementedError

    def record_compiled(self) -> tuple[list[Value], Arrays] | None:
        """Do the same for its compiled code, which `record` runs uncompiled. None if it has none."""
        return None

    def rounding(self, weights: Mapping[str, Weight]) -> tuple[Formats, str]:
        """The formats, of the reference's `weights` and of activations, that explain this port's error."""
        return self.declared or self.own_rounding(weights)

    def judge_by(self, chosen: Formats, activations: str, reference: "Reference") -> None:
        """Allow it the error that a policy's formats explain. It has put its own weights in those."""
        self.assumed_dtype = False
        self.declared = (chosen, activations)
        self.notes = [note for note in self.notes if note.kind != "assumed_dtype"]

    def own_rounding(self, weights: Mapping[str, Weight]) -> tuple[Formats, str]:
        dtype = emulation.REORDERED if self.dtype == "float32" else self.dtype
        return emulation.uniform(weights, dtype), emulation.activations_of(dtype)

    def in_float32(self, reference: "Reference") -> tuple["Reference", "Adapter"] | None:
        """The same pair without the rounding, under which a small fault would hide. None where it cannot be had."""
        return None

    def other_settings(self, reference: "Reference") -> dict[str, str]:
        """By the reference's module, how this port's is known to be set up otherwise."""
        return {}

    def __repr__(self) -> str:
        return f"{self.name} ({self.numerics})"


class Reference(Adapter):
    """An adapter that can also be the reference: it can go on from another's taps, and emulate formats."""

    runs_here = True
    came_in_train_mode = False  # and runs in eval mode
    rounds_each_op = False  # in its emulations
    tick: Tick
    args: tuple[Any, ...]  # of that tick, in the form that it takes
    kwargs: dict[str, Any]

    def walk(self, visit: Visit, known: Collection[str] | None = None) -> None:
        """Run, and give `visit` each tap in turn. `known` are those that an earlier walk has found."""
        raise NotImplementedError

    @functools.cached_property
    def tapped(self) -> tuple[Arrays, dict[str, Origin]]:
        """Its own taps, and where each is from."""
        taps: Arrays = {}
        origins: dict[str, Origin] = {}

        def keep(tap: str, origin: Origin, x: np.ndarray) -> None:
            taps[tap] = x
            origins[tap] = origin

        self.walk(keep)
        return taps, origins

    @property
    def has_fast_path(self) -> bool:
        return False

    def tapped_outputs(self) -> Arrays:
        """Its outputs in that run, which is not compiled and takes no fast path."""
        taps, origins = self.tapped
        roots = [tap for tap, origin in origins.items() if origin.is_output]
        return {output_name(origins[tap].path): taps[tap] for tap in roots}

    @functools.cached_property
    def traced(self) -> Graph:
        """What each tap was computed from: other taps, and any decision. By default they are a chain."""
        names = list(self.tapped[0])
        return self._with_decisions({name: names[max(i - 1, 0) : i] for i, name in enumerate(names)})

    def _with_decisions(self, graph: Graph) -> Graph:
        """Where the ops between taps are not seen, take each tap of integers that reads floats for a decision."""
        kinds = {tap: x.dtype.kind for tap, x in self.tapped[0].items()}
        choices = [tap for tap in graph if kinds.get(tap, "f") in "biu" and "f" in map(kinds.get, graph[tap])]
        return {**graph, **{tap: [*graph[tap], DECISION] for tap in choices}}

    def graph(self) -> Graph:
        """Return the taps that each tap reads."""
        taps = self.tapped[0]
        return {tap: [name for name in self.traced.get(tap, ()) if name in taps] for tap in taps}

    def decisions(self) -> set[str]:
        """Return the taps that a discrete choice on floats goes into, such as a threshold, a top-k or an argmax."""
        return {tap for tap, sources in self.traced.items() if DECISION in sources}

    def lookalikes(self, found: Arrays) -> dict[str, str]:
        """Say, by tap, where a port's values are those of the module with another usual setting."""
        return {}

    def weights(self) -> dict[str, Weight]:
        return {}

    def module_types(self) -> dict[str, str]:
        """Return the class of each module, by its path."""
        return {}

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.args, self.kwargs

    def require_weights_read(self) -> None:
        """Refuse a call that only hands out what an earlier one computed."""

    def unshare(self) -> None:
        """Copy any weights that it still reads from the user's memory."""

    def weight_values(self) -> Arrays:
        return {}

    def named_inputs(self) -> dict[str, Any]:
        return {str(i): x for i, x in enumerate(self.args)} | self.kwargs

    def on(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        """Return the same model in the same state, on other inputs."""
        return self.at(Tick((args, kwargs), self.tick.before))

    def _with_inputs(self, tick: Tick, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        """Return a shallow copy, which shares its notes and its emulations, and has forgotten its taps."""
        other = copy.copy(self)
        other._emulations = self._emulations
        other.tick = tick
        other.args = args
        other.kwargs = kwargs
        for name in ("tapped", "traced", "flat", "_walker", "work"):
            vars(other).pop(name, None)
        return other

    def emulated(self, chosen: Formats, activations: str = "bf16") -> "Reference":
        """The same model, with each weight rounded to its chosen format. The arithmetic stays float32."""
        return self

    def emulate_like(self, tested: Adapter) -> "Reference":
        """Emulate it in the formats of `tested`, for what a correct port would give."""
        return self.emulation_in(*tested.rounding(self.weights()), tested.fidelity)

    def emulation_in(self, chosen: Formats, activations: str, fidelity: str | None) -> "Reference":
        key = (*chosen.items(), activations, fidelity)
        if key not in self._emulations:
            self._emulations[key] = self.emulated(chosen, activations)
        emulated = self._emulations[key]
        if emulated.numerics == "native":
            return self
        emulated.fidelity = fidelity
        return emulated.at(self.tick)

    @functools.cached_property
    def _emulations(self) -> dict[object, "Reference"]:
        return {}

    def in_format(self, name: str, dtype: str) -> "Reference":
        """The same model with every matrix in `dtype`, emulated."""
        emulated = self.in_formats(name, emulation.uniform(self.weights(), dtype), emulation.activations_of(dtype))
        emulated.dtype = dtype
        return emulated

    def in_formats(self, name: str, chosen: Formats, activations: str) -> "Reference":
        """Emulated. Its dtype is the format that holds most of its weights."""
        emulated = self.emulated(chosen, activations)
        if not chosen:
            raise WorkbenchError(f"the model has no parameters that can be reached, so it cannot be emulated as {name}")
        emulated.name = name
        emulated.dtype = emulation.main_format(self.weights(), chosen) or activations
        return emulated


def output_name(path: str) -> str:
    """['boxes'][0] is boxes.0."""
    return path.replace("][", ".").strip("[]").replace("'", "")


def named_outputs(tree: Any, prefix: str = "", depth: int = 0) -> Arrays:
    """Host copies of every tensor and number in a model's result, also of those inside other objects."""
    found = {}
    for path, leaf in arrays.leaves(tree).items():
        name = prefix + output_name(path)
        if arrays.is_tensor(leaf) or (depth == 0 and isinstance(leaf, int | float)):
            found[name] = np.array(arrays.to_numpy(leaf))
        elif hasattr(leaf, "__dict__") and not callable(leaf) and depth < MOST_DEPTH:
            found |= named_outputs(vars(leaf), name + IN_OBJECT, depth + 1)
    return {name: x for name, x in found.items() if x.size}
