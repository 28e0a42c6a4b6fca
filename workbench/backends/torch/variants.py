"""The versions of a user's torch module that the calls run: as it was given, in float32, and in another format."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from workbench.backends import frameworks, reach
from workbench.backends.adapter import Reference
from workbench.backends.inputs import Arguments
from workbench.backends.state import Tick
from workbench.backends.torch import emulate, modes, taps
from workbench.backends.torch.adapter import TorchAdapter
from workbench.backends.torch.session import TorchSession
from workbench.core.errors import RunWarning, WorkbenchError

NATIVE = {"cpu": ("float32", "bf16", "fp16"), "cuda": ("float32", "bf16", "fp16", "tf32")}  # as torch runs a module


def is_float32(model: Any) -> bool:
    """Tell whether a module has no smaller format of its own."""
    module = frameworks.module_of(model)
    return not emulate.quantised(module) and all(x.dtype not in emulate.HALVES for x in module.parameters())


def in_train_mode(model: Any) -> list[nn.Module]:
    """List the outermost modules of a model that are in train mode."""
    return [module for module in modes.outermost(model) if modes.is_training(module)]


def as_given(model: Any, inputs: Arguments, session: TorchSession) -> TorchAdapter:
    if is_float32(model):
        own = reference(model, inputs, session)
        own.under_autocast()
        return own
    given = _adapted(model, inputs, session)
    own_format = given.in_own_format(_place(given, session), "")
    assert own_format
    return own_format


def reference(model: Any, inputs: Arguments, session: TorchSession) -> TorchAdapter:
    given = _adapted(model, inputs, session)
    return given.cast("float32", "float32", _place(given, session))


def _adapted(model: Any, inputs: Arguments, session: TorchSession) -> TorchAdapter:
    given = TorchAdapter(reach.title(model), "float32", model, Tick(inputs), session)
    given.is_put_in_eval_mode = modes.is_training(given.module)
    return given.initialised()


def _place(given: TorchAdapter, session: TorchSession) -> torch.device:
    """Return the device for a module's copies. One with no values stays on the meta device."""
    return torch.device("meta") if any(x.is_meta for x in given.module.parameters()) else session.torch_device


def port_of(reference: Reference, port: Any, session: TorchSession, names: Mapping[str, str] | None) -> TorchAdapter:
    """Adapt a port as it was given, on the reference's inputs. `cast` gives a version that can run."""
    module = frameworks.module_of(port)
    wrapped = taps.unwrapping(module, reference.module) if isinstance(reference, TorchAdapter) else {}
    given = TorchAdapter("port", "float32", port, reference.tick, session, names=wrapped | dict(names or {}))
    given.is_put_in_eval_mode = modes.is_training(module) and reference.came_in_train_mode
    given = given.initialised()
    given.port = given
    given.source = reference
    return given


def in_dtype(given: TorchAdapter, dtype: str, session: TorchSession, always_emulate: bool = False) -> Reference:
    """Put a reference or a port in `dtype`: as torch itself runs it where the device has that, or else emulated.

    A reference whose own code cannot run in the format is emulated too. A port is what is tested, so it fails.
    """
    is_port = given.port is not None
    prefix = "port in " if is_port else ""
    if not is_port and (given.is_quantised or (dtype == "float32" and given.session is session)):
        return given
    native = set(NATIVE[session.device.kind])
    if session.device.kind == "cuda":
        native.intersection_update(session.native_dtypes())
    failure = None
    if dtype in native and not always_emulate:
        cast = dataclasses.replace(given, session=session).cast(prefix + dtype, dtype, _place(given, session))
        try:
            cast.try_out()
            if dtype == "float32":
                cast.under_autocast()
            return cast
        except WorkbenchError as error:
            if is_port or dtype == "float32":
                raise
            failure = error
    exact = given.cast(f"{prefix}float32", "float32", _place(given, session)) if is_port else given
    emulated = exact.in_format(prefix + dtype, dtype)
    if failure:
        exact.try_out()
        emulated.notes.append(RunWarning("emulated", f"{dtype} is emulated, and has no time, since {failure}"))
    return emulated
