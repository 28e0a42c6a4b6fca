"""A torch module as the reference, or as a port."""

import collections
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any, Self

import torch
from torch import nn

from workbench.backends import counting, crashes, emulation, frameworks, seeding
from workbench.backends.adapter import Adapter, Arrays, Graph, Reference, Visit, named_outputs
from workbench.backends.emulation import Formats, Weight
from workbench.backends.inputs import signature_of
from workbench.backends.recording import Value
from workbench.backends.state import Tick
from workbench.backends.stateful import Stateful
from workbench.backends.torch import (
    copies,
    differences,
    emulate,
    lookalikes,
    modes,
    op_rounding,
    wide_inputs,
)
from workbench.backends.torch import record as recorder
from workbench.backends.torch import taps as hooks
from workbench.backends.torch.emulate import HALVES
from workbench.backends.torch.float32 import float32_precision
from workbench.backends.torch.ops import DTYPES
from workbench.backends.torch.taps import plain_name
from workbench.core import arrays, objects, wording
from workbench.core.errors import RunWarning, WorkbenchError, one_line
from workbench.core.host import progress
from workbench.core.work import Work


@dataclasses.dataclass(eq=False, repr=False)
class TorchAdapter(Stateful):
    """A module, or a method of one, with its inputs, in one format on one device."""

    name: str
    dtype: str
    fn: Any  # what is called: `module`, or one of its methods
    tick: Tick
    session: Any = None
    port: "TorchAdapter | None" = None  # the user's port as it was given, if this is a version of one
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # its modules' names: the reference's

    input_type: torch.dtype | None = None  # in which it gets float inputs; with None they stay as they are
    wide: frozenset[str] = frozenset()  # the paths of the inputs that stay in float32 all the same
    on_host: frozenset[str] = frozenset()  # and of those that stay on the host
    source: Reference | None = None  # the reference, if this is a port of one
    is_put_in_eval_mode: bool = False  # its copies are, since the reference came in train mode
    had_doubles: bool = False  # the module was given with float64 weights

    rounds_each_op = True

    def __post_init__(self) -> None:
        super().__init__(self.name, self.dtype, self.fn)
        self.module: nn.Module = frameworks.module_of(self.fn)
        self.args, self.kwargs = self._placed(self.tick.inputs)

    def __call__(self, args: Any, kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return new copies, since a call may write to them."""
        return copy.deepcopy((self.args, self.kwargs))

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        return float32_precision(self.dtype if self.numerics == "native" else "float32")

    def failure(self, error: Exception) -> str:
        subject = f"the {self.name}" if self.port else f"the model in {self.name}"
        return f"{subject} fails{crashes.where(error, self.module)}: {one_line(error)}"

    def at(self, tick: Tick) -> Self:
        return self._with_inputs(tick, *self._placed(tick.inputs))

    def _placed(self, inputs: Any) -> Any:
        """Return copies of the inputs on its device, in the types that this version of the module takes."""
        if self.input_type is None:
            return inputs
        on_host = self.on_host | copies.kept_on_host(inputs)

        def place(path: str, x: Any) -> Any:
            if not torch.is_tensor(x) and isinstance(self.source, TorchAdapter | None):
                return x
            x = x.detach() if torch.is_tensor(x) else torch.tensor(arrays.to_numpy(x))
            x = x.to("cpu" if path in on_host else self.device, copy=True)
            # Doubles are times or map coordinates, which the model narrows.
            stays = path in self.wide or (x.dtype == torch.float64 and not self.had_doubles)
            return x if stays else copies.converted(x, self.input_type or x.dtype)

        return objects.map_named(place, inputs)

    def cast(self, name: str, dtype: str, device: Any) -> "TorchAdapter":
        """Return a copy on `device`, with its parameters and inputs in `dtype`."""
        if self.is_quantised:
            return self.in_own_format(device, "") or self
        own = self._moved(name, dtype, device, DTYPES[dtype], DTYPES[dtype])
        if rounded := copies.cast_tables(own.module, DTYPES[dtype], lambda _: own.try_out()):
            text = f"the model cannot run in {dtype} with {wording.some(rounded)} kept wider, so that was rounded too"
            own.notes.append(RunWarning("cast", text))
        self._keep_wide(own, device)
        return own._with_lengths_on_host()

    def _with_lengths_on_host(self) -> "TorchAdapter":
        """Keep integer vectors on the host, if all inputs came from there and the module cannot take them moved."""
        given = {path: x for path, x in objects.named(self.tick.inputs).items() if torch.is_tensor(x)}
        vectors = frozenset(path for path, x in given.items() if x.ndim < 2 and not x.is_floating_point())
        if self.device.type != "cuda" or not vectors or any(x.is_cuda for x in given.values()):
            return self
        try:
            self.try_out()
        except WorkbenchError:
            self.on_host = vectors
            self.args, self.kwargs = self._placed(self.tick.inputs)
        return self

    def _trial(self, inputs: Any) -> Any:
        with self.running():
            return self(*copy.deepcopy(inputs))

    def try_out(self) -> None:
        """Call it once, uncompiled."""
        self._trial((self.args, self.kwargs))

    @functools.cached_property
    def _wide_inputs(self) -> list[frozenset[str]]:
        """Holds the answer of `wide_inputs`, once there is one."""
        return []

    def wide_inputs(self) -> frozenset[str]:
        """Return the paths of the inputs that the model keeps in float32 when it is cast to 16 bits."""
        if isinstance(self.source, TorchAdapter):
            return self.source.wide_inputs()
        if not self._wide_inputs and not self.is_quantised and wide_inputs.candidates((self.args, self.kwargs)):
            self.cast("bf16", "bf16", self.device)
        return self._wide_inputs[0] if self._wide_inputs else frozenset()

    def _keep_wide(self, half: "TorchAdapter", device: Any) -> None:
        """Give a 16-bit version in float32 the inputs that the reference keeps so, if it can take them."""
        if half.input_type not in HALVES:
            return
        given = dataclasses.replace(half, input_type=torch.float32).inputs()
        if not wide_inputs.candidates(given):
            return
        if not isinstance(self.source, TorchAdapter):
            self._wide_inputs[:] = [wide_inputs.find(half._trial, given, half.input_type)]
        if wide := self.wide_inputs():
            inputs = dataclasses.replace(half, wide=wide).inputs()
            with contextlib.suppress(WorkbenchError):
                half._trial(inputs)
                half.wide = wide
                half.args, half.kwargs = inputs

    def own_copy(self, device: Any = None) -> Any:
        """Return a copy of the module, or of the method, that its user may change."""
        module = copies.duplicate(self.module)
        copies.move(module, device or self.device)
        return frameworks.bound_to(self.fn, module)

    def unshare(self) -> None:
        copies.unshare(self.module)

    def in_own_format(self, device: Any, prefix: str = "port in ") -> "TorchAdapter | None":
        """A copy of a module that has a small format of its own. None for one that is all float32."""
        packed = collections.Counter(emulate.quantised(self.module).values())
        types = [x.dtype for x in self.module.parameters() if x.is_floating_point()]
        halves = collections.Counter(HALVES[dtype] for dtype in types if dtype in HALVES)
        if not packed and not halves:
            return None
        dtype = (packed or halves).most_common(1)[0][0]
        own = self._moved(prefix + dtype, dtype, device, next(iter(types), torch.float32))
        self._keep_wide(own, device)
        return own._with_lengths_on_host()

    def under_autocast(self) -> None:
        """Take on the format of its matmuls, if its own code puts those of its float32 weights in 16 bits."""
        matmuls = self.work.flops_by_dtype
        if halves := [dtype for dtype in HALVES.values() if matmuls.get(dtype)]:
            self.name = self.name.replace(self.dtype, halves[0])
            self.dtype = halves[0]

    @property
    def is_quantised(self) -> bool:
        return bool(emulate.quantised(self.module))

    @property
    def has_fast_path(self) -> bool:
        return any(isinstance(part, nn.TransformerEncoder) for part in self.module.modules())

    def initialised(self) -> "TorchAdapter":
        """With the weights that lazy modules draw in their first call."""
        if not any(map(nn.parameter.is_lazy, self.module.parameters())):
            return self
        fn = frameworks.bound_to(self.fn, copies.duplicate(self.module))
        with seeding.seeded(0), torch.no_grad():
            args, kwargs = self.inputs()
            fn(*args, **kwargs)
        return dataclasses.replace(self, fn=fn)

    def _moved(
        self, name: str, dtype: str, device: Any, input_type: torch.dtype, weight_type: torch.dtype | None = None
    ) -> "TorchAdapter":
        """Return a copy on `device`, with its weights in `weight_type`. Large ones that need no change are shared."""
        shared = copies.shareable(self.module)
        copies.require_memory(self.module, shared, torch.device(device), weight_type, self.session)
        module = copies.duplicate(self.module, shared)
        copies.move(module, device)
        if weight_type:
            copies.cast_weights(module, weight_type)
        if self.is_put_in_eval_mode:
            modes.to_eval(module)
        had_doubles = any(x.dtype == torch.float64 for x in self.module.parameters())
        fields = {"input_type": input_type, "had_doubles": had_doubles, "wide": frozenset()}
        return dataclasses.replace(self, name=name, dtype=dtype, fn=frameworks.bound_to(self.fn, module), **fields)

    @functools.cached_property
    def device(self) -> torch.device:
        """That of its weights. One that has none runs on its session's."""
        return next((x.device for x in self.module.parameters()), self.session.torch_device)

    @functools.cached_property
    def work(self) -> Work:
        args, kwargs = self.inputs()
        with self.running(watch_ops=False, watch_escapes=True):
            return counting.count(self.fn, *args, **kwargs)

    def count(self, tiled: bool = False) -> Work:
        if tiled and self.dtype in DTYPES and not self.is_quantised:
            wide = self.cast(self.name, "float32", self.device)
            chosen = emulation.uniform(wide.weights(), self.dtype)
            return wide.emulated(chosen, emulation.activations_of(self.dtype)).count(tiled)
        return self.work

    def traced_inputs(self) -> tuple[Any, frozenset[str]]:
        return self.inputs(), copies.kept_on_host((self.args, self.kwargs))

    @property
    def replays_eagerly(self) -> bool:
        return self.session.device.kind == "cpu"

    def read(self, result: Any) -> Arrays:
        return named_outputs(result)

    def record(self, known: Collection[str]) -> tuple[list[Value], Arrays]:
        with self.running():
            ops = self.numerics == "native"
            values, result = recorder.record(self, self.inputs(), self.module, self.names, known, ops=ops)
            return values, self.read(result)

    def walk(self, visit: Visit, known: Collection[str] | None = None) -> None:
        progress.tick()
        with self.running():
            recorder.walk(self, self.inputs(), self.module, visit, known)

    @functools.cached_property
    def traced(self) -> Graph:
        with self.running():
            return recorder.graph_of(self, self.inputs(), self.module, self.tapped[0])

    def lookalikes(self, found: Arrays) -> dict[str, str]:
        calls = lookalikes.calls_in(self.module, found, lambda visit: self.walk(visit, self.tapped[0]))
        if not calls:
            return {}
        with self.running():
            return lookalikes.judge(calls, found)

    @property
    def is_foreign(self) -> bool:
        return self.port is not None

    def weights(self) -> dict[str, Weight]:
        return emulate.weights(self.module)

    def module_types(self) -> dict[str, str]:
        return {plain_name(path): type(part).__name__ for path, part in self.module.named_modules()}

    def weight_values(self) -> Arrays:
        state = self.module.state_dict()
        return {plain_name(name): arrays.to_numpy(x).copy() for name, x in state.items() if torch.is_tensor(x)}

    def named_inputs(self) -> dict[str, Any]:
        """Return the inputs by the names, and in the order, of the parameters of `forward`."""
        with contextlib.suppress(TypeError):
            signature = signature_of(self.fn)
            given = signature.bind_partial(*self.args).arguments
            if len(given) == len(self.args):
                in_order = {name: self.kwargs[name] for name in signature.parameters if name in self.kwargs}
                return dict(zip(given, self.args, strict=True)) | in_order | self.kwargs
        return super().named_inputs()

    def emulated(self, chosen: Formats, activations: str = "bf16") -> "TorchAdapter":
        return Emulated(self, chosen, activations)

    def own_rounding(self, weights: Mapping[str, Weight]) -> tuple[Formats, str]:
        if not self.is_quantised:
            return super().own_rounding(weights)
        return emulate.quantised_rounding(self.module, self.dtype, weights, self.names)

    def in_float32(self, reference: Reference) -> tuple[Reference, Adapter] | None:
        if self.port is None or self.dtype == "float32" or self.is_quantised or not isinstance(reference, TorchAdapter):
            return None
        try:
            return self._widened(self.port.at(reference.tick), reference)
        except WorkbenchError as error:
            text = f"the port was not checked in float32, so a small fault may hide under the rounding: {error}"
            self.notes.append(RunWarning("no_float32", text))
            return None

    def other_settings(self, reference: Reference) -> dict[str, str]:
        """Beside a large variance, a wrong epsilon changes less than float32's rounding does."""
        if self.port is None or not isinstance(reference, TorchAdapter):
            return {}
        return differences.other_epsilons(self.module, reference.module, self.names)

    def _widened(self, port: "TorchAdapter", reference: Reference) -> tuple[Reference, Adapter]:
        """Where the port holds the reference's weights already rounded, the reference gets them so too."""
        assert isinstance(reference, TorchAdapter)
        wide = port.cast("port in float32", "float32", self.device)
        with emulate.HalfWatch() as watch:
            wide._trial((wide.args, wide.kwargs))
        if watch.seen:
            raise WorkbenchError("its own code casts to 16 bits")

        chosen = differences.rounded_weights(port.module, reference.module, self.names, self.dtype in DTYPES)
        weights = reference.weights()
        tables = [name for name in chosen if name not in weights and ".running_" not in f".{name}"]
        if tables:
            text = f"the port holds {wording.some(tables)} in 16 bits; their error grows with the position"
            self.notes.append(RunWarning("cast", text))
        return reference.emulated(chosen, "float32") if chosen else reference, wide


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
