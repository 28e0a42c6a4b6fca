"""The one place where a call's argument becomes something that runs: the reference, and the variant that is tested."""

import copy
import dataclasses
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from workbench.backends import dumps, emulation, frameworks, state
from workbench.backends.adapter import ROOT, Adapter, Reference
from workbench.backends.function import Conversions, DumpAdapter, FunctionAdapter, with_dumps_inputs
from workbench.backends.inputs import Parameters
from workbench.backends.sessions import Sessions
from workbench.backends.state import Tick
from workbench.core import arrays, formats
from workbench.core import fidelity as fidelities
from workbench.core.errors import RunWarning, WorkbenchError, one_line, require
from workbench.core.policy import Policy, load_policy
from workbench.core.session import Session


@dataclasses.dataclass(frozen=True)
class Options:
    """How the tested variant is made."""

    dtype: str | None = None
    policy: Policy | None = None
    tap_names: Mapping[str, str] | None = None
    emulate: bool = False  # even a format that the device has, since nothing will be timed
    conversions: Conversions | None = None
    fidelity: str | None = None

    @classmethod
    def parse(
        cls,
        dtype: Any,
        policy: Any,
        tap_names: Any = None,
        emulate: bool = False,
        conversions: Conversions | None = None,
        fidelity: Any = None,
    ) -> "Options":
        if dtype is not None and policy is not None:
            raise WorkbenchError("give dtype or policy, not both")
        return cls(
            dtype=None if dtype is None else formats.canonical(dtype),
            policy=policy if isinstance(policy, Policy | None) else load_policy(policy),
            tap_names=None if tap_names is None else dumps.read_names(tap_names),
            emulate=emulate,
            conversions=conversions,
            fidelity=None if fidelity is None else fidelities.canonical(fidelity),
        )


@dataclasses.dataclass(frozen=True)
class SeededInputs:
    """Stands for an ONNX file's inputs, which are then drawn at random, with its free axes at `sizes`."""

    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    seed: int = 0


def is_dump(port: object) -> bool:
    return isinstance(port, Mapping) or (isinstance(port, str | os.PathLike) and not frameworks.is_onnx(port))


def to_run(
    model: Any, inputs: Any, sessions: Sessions, options: Options, reference: Any = None
) -> tuple[Adapter, Reference | None]:
    """Adapt what is timed, profiled or counted, and the reference that it is a port of, if there is one."""
    base = None
    if reference is None:
        tested = alone(model, inputs, sessions, options)
    else:
        base = reference_of(reference, inputs, sessions, stays=not sessions.is_chosen)
        tested = tested_against(base, None if frameworks.same(reference, model) else model, sessions, options)
        tested.notes += [note for note in base.notes if note.kind == "train_mode" and tested is not base]
    if isinstance(tested, Reference) and not is_dump(model):
        tested.require_weights_read()
    tested.notes += sessions.notes
    return tested, base


def alone(model: Any, inputs: Any, sessions: Sessions, options: Options) -> Adapter:
    """Adapt a model that has no reference: in the options' format, or else in its own."""
    model = frameworks.runnable(model)
    _require_function(model, options)
    if _runs_as_module(model, options.conversions) and not (options.dtype or options.policy):
        own = _torch().as_given(model, Parameters(model).arguments(inputs), sessions.beside("torch"))
        own.notes += _notes_on_mode(model)
        return own
    given = reference_of(model, inputs, sessions, conversions=options.conversions)
    adapter = in_format(given, sessions, options)
    if adapter is not given:
        adapter.notes += given.notes
    return adapter


def as_port(port: Any, inputs: Any, sessions: Sessions, options: Options) -> Adapter:
    """Adapt a port whose reference does not run."""
    if port is None:
        raise WorkbenchError("the model is a dump, so give a port")
    tested = alone(port, inputs, sessions, options)
    tested.names = options.tap_names or {}  # type: ignore[attr-defined]
    return tested


def reference_of(
    model: Any, inputs: Any, sessions: Sessions, stays: bool = False, conversions: Conversions | None = None
) -> Reference:
    """Adapt a model as the reference, in eval mode. A torch module is put in float32.

    One that `stays` runs where its weights are, so that a fault of the port's device is not its own too.
    """
    model = frameworks.runnable(model)
    if frameworks.is_onnx(model):
        return _read_onnx(model, inputs, sessions)
    require_callable(model, "model")
    framework = frameworks.of(model, inputs) or sessions.framework
    home = frameworks.device_of(model, inputs, "torch") if stays and framework == "torch" else None
    session = sessions.beside(framework, home)
    arguments = Parameters(model).arguments(inputs)
    notes = _notes_on_mode(model)
    came_in_train_mode = bool(_in_train_mode(model))
    if _runs_as_module(model, conversions):
        reference = _torch().reference(model, arguments, session)
    else:
        reference = _function(model, Tick(arguments), sessions, session, to_eval=True, conversions=conversions)
        reference.name = reference.dtype
    reference.came_in_train_mode = came_in_train_mode
    reference.notes += notes
    return reference


def _in_train_mode(model: Any) -> list[Any]:
    return _torch().in_train_mode(model) if "torch" in sys.modules else []


def _notes_on_mode(model: Any) -> list[RunWarning]:
    if not any(_torch().modes.depends_on_mode(module) for module in _in_train_mode(model)):
        return []
    return [RunWarning("train_mode", f"{frameworks.title(model)} came in train mode, and ran in eval mode")]


def _runs_as_module(model: Any, conversions: Conversions | None) -> bool:
    """A method with layouts of its own runs as a function."""
    return frameworks.is_module(model) or (frameworks.has_module(model) and not any(conversions or ()))


def tested_against(reference: Reference, port: Any, sessions: Sessions, options: Options) -> Adapter:
    """Adapt a port, which runs on the reference's inputs. With no port, the reference is put in the options' format."""
    port = frameworks.runnable(port)
    _require_function(port, options)
    tested = _adapted(reference, port, sessions, options)
    if options.fidelity:
        is_for_tt = is_dump(port) or sessions.framework == "ttnn"
        if not is_for_tt and not (tested.numerics == "emulated" and _is_torch(tested)):
            raise WorkbenchError("fidelity is for a ttnn port, its dump, or a torch module in a dtype such as bfp8_b")
        tested.fidelity = options.fidelity
        tested.is_fidelity_stated = True
    return tested


def _adapted(reference: Reference, port: Any, sessions: Sessions, options: Options) -> Adapter:
    if port is None:
        return in_format(reference, sessions, options)
    if is_dump(port):
        return with_dump(reference, port, options)[1]
    if frameworks.is_onnx(port):
        graph = _onnx().read(Path(port).expanduser(), reference.named_inputs(), sessions.main)
        graph.name_inputs = lambda inputs: reference.on(*inputs).named_inputs()
        graph.question_other_orders(reference)
        graph.has_same_names = isinstance(reference, type(graph))
        graph.names = options.tap_names or {}
        graph.name = f"port in {graph.dtype}"
        if options.policy and graph.dtype != "float32":
            return _judged_by_policy(graph, reference, options)
        return _emulated(graph, options, "port in ")
    if _runs_as_module(port, options.conversions):
        return _torch_port(reference, port, sessions, options)

    require_callable(port, "port")
    to_eval = reference.came_in_train_mode
    function = _function(port, reference.tick, sessions, sessions.main, to_eval, options.tap_names, options.conversions)
    if _runs_as_tf32(function, options):
        function.dtype = "tf32"
    elif options.dtype:
        function.judge_as(options.dtype, reference)
    function.name = f"port in {function.dtype}"
    return _judged_by_policy(function, reference, options)


def with_dump(reference: Reference, port: Any, options: Options) -> tuple[Reference, Adapter]:
    """Adapt a dump, and return it with the reference, which runs on the dump's own inputs if it holds any."""
    taps = dumps.read(port)
    reference, taps = with_dumps_inputs(reference, taps, options.tap_names or {})
    dumps.require_known(options.tap_names or {}, {*reference.tapped[0], *reference.named_inputs(), "input"})
    dump = DumpAdapter(taps, reference, options.dtype)
    dump.fidelity = options.fidelity
    return reference, _judged_by_policy(dump, reference, options)


def inputs_in(dump: Any) -> Any:
    """Return the only input of a model from a dump that holds it, as a torch tensor; otherwise None."""
    taps = dumps.read(dump)
    found = next((taps[name] for name in (f"{ROOT} (input)", "input") if name in taps), None)
    return None if found is None else require("torch", "torch").tensor(dumps.numbers("input", found))


def in_format(model: Reference, sessions: Sessions, options: Options) -> Adapter:
    """Put a float32 model in the options' format: natively where the device has it, and otherwise emulated."""
    if _is_torch(model) and not options.policy:
        return _torch().in_dtype(model, options.dtype or "float32", sessions.beside("torch"), options.emulate)
    return _emulated(model, options, "")


def _torch_port(reference: Any, module: Any, sessions: Sessions, options: Options) -> Adapter:
    port = _torch().port_of(reference, module, sessions.main, options.tap_names)
    own = port.in_own_format(sessions.main.torch_device)  # type: ignore[attr-defined]
    if options.policy and own:
        return _judged_by_policy(own, reference, options)
    if options.policy:
        return _emulated(port.cast("port in float32", "float32", port.session.torch_device), options, "port in ")
    if own is None or (options.dtype not in (None, own.dtype) and not own.is_quantised):
        return _torch().in_dtype(port, options.dtype or "float32", sessions.main, options.emulate)
    if options.dtype not in (None, own.dtype):
        text = f"the port is quantised to {own.dtype}, so it was not cast to {options.dtype}"
        own.notes.append(RunWarning("cast", text))
    return own


def _emulated(model: Reference, options: Options, prefix: str) -> Adapter:
    """Emulate the options' policy or dtype. With neither, the model stays as it is."""
    policy = options.policy
    dtype = options.dtype or model.dtype
    if policy is None and dtype == model.dtype:
        return model
    if model.dtype != "float32":
        raise WorkbenchError(f"it is already in {model.dtype}, and only a float32 model can be put in another format")
    if _runs_as_tf32(model, options):
        native = copy.copy(model)
        vars(native).pop("loaded", None)  # a graph keeps the setting that it was loaded under
        native.name = f"{prefix}tf32"
        native.dtype = "tf32"
        return native
    if policy is None:
        return model.in_format(prefix + dtype, dtype)
    chosen = _formats(policy, model)
    name = "file" if policy.name == "policy" else policy.name  # as a search's policy.yaml is called
    return model.in_formats(f"{prefix}policy {name}", chosen, emulation.activations_of(policy.others))


def _runs_as_tf32(model: Any, options: Options) -> bool:
    """Tell whether a float32 function or graph is asked for in TF32, on a device that has it."""
    asked = options.dtype == "tf32" and model.dtype == "float32" and not options.emulate
    return asked and "tf32" in model.session.native_dtypes()


def _judged_by_policy(port: Adapter, reference: Reference, options: Options) -> Adapter:
    """Allow a port that has put its own weights in the policy's formats the error that those explain."""
    if options.policy:
        activations = emulation.activations_of(options.policy.others)
        port.judge_by(_formats(options.policy, reference), activations, reference)
    return port


def _formats(policy: Policy, model: Reference) -> emulation.Formats:
    weights = model.weights()
    model.notes += [RunWarning("parameter", text) for text in policy.unused(weights)]
    chosen = {name: policy.dtype_of(name, weight.shape) for name, weight in weights.items()}
    if policy.block_matrices and policy.block_matrices not in chosen.values():
        text = f"the policy {policy.name} has block_matrices, which applies only to GR00T: name yours in overrides"
        model.notes.append(RunWarning("parameter", text))
    return chosen


def _read_onnx(path: Any, inputs: Any, sessions: Sessions) -> Reference:
    path = Path(path).expanduser()
    session = sessions.beside("onnxruntime")
    inputs = SeededInputs() if inputs is None else inputs
    if isinstance(inputs, SeededInputs):
        return _onnx().read(path, None, session, inputs.sizes, inputs.seed)
    args, kwargs = Parameters(path).arguments(inputs)
    return _onnx().read(path, {str(i): x for i, x in enumerate(args)} | kwargs, session)


def _function(
    fn: Any,
    tick: Tick,
    sessions: Sessions,
    session: Session,
    to_eval: bool,
    names: Mapping[str, str] | None = None,
    conversions: Conversions | None = None,
) -> FunctionAdapter:
    """A function may hold pointers, graphs and devices, so it is not copied. What it holds is put back instead."""
    sessions.until_the_end(state.left_as_found(state.held_by(fn)))
    for module in _in_train_mode(fn) if to_eval else ():
        _torch().modes.to_eval(module)
    is_ttnn = session.framework == "ttnn"
    adapter = require("workbench.backends.ttnn.adapter", "ttnn").TtnnAdapter if is_ttnn else FunctionAdapter
    return adapter(fn, tick, session, names, conversions)


def _require_function(port: Any, options: Options) -> None:
    if any(options.conversions or ()) and (not callable(port) or frameworks.is_module(port)):
        raise WorkbenchError("to_device and from_device are for a port that is a function, as in ttnn or JAX")


def require_callable(model: Callable[..., Any], what: str) -> None:
    if not callable(model):
        given = "a tensor" if arrays.is_tensor(model) else one_line(repr(model), 80)
        raise WorkbenchError(f"{what} must be a torch module, a function or the path of an ONNX file, and not {given}")


def _is_torch(adapter: Adapter) -> bool:
    return frameworks.is_module(getattr(adapter, "module", None))


def _torch() -> Any:
    return require("workbench.backends.torch.variants", "torch")


def _onnx() -> Any:
    return require("workbench.backends.onnx.adapter", "onnxruntime")
