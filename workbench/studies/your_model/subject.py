"""The user's module, as the float32 reference and as the version under test."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

import pydantic

from workbench import formats, hardware, parameters, ports
from workbench.errors import WorkbenchError, one_line, require
from workbench.parameters import checked
from workbench.run import Run

EXAMPLE = "workbench.studies.your_model.example:factory"


def _dtype(value: Any) -> str:
    return parameters.match(formats.canonical(value), ("bf16", "fp16", "float32"))


class Params(parameters.Params):
    study = "your_model"
    row_key = ("variant", "tap")
    work = ("model",)

    model: Annotated[str, pydantic.BeforeValidator(lambda spec: spec or EXAMPLE)]
    dtype: Annotated[str, checked(_dtype)]
    tolerance: pydantic.PositiveFloat
    warmup: pydantic.NonNegativeInt
    reps: pydantic.PositiveInt


@dataclasses.dataclass(frozen=True)
class Subject:
    """A module and its example inputs, in one dtype on one device."""

    name: str
    dtype: str
    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, args: Any, kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def cast(self, name: str, dtype: str, device: Any) -> "Subject":
        import torch
        from torch.utils import _pytree as pytree

        from workbench.devices.torch_ops import DTYPES

        def move(x: Any) -> Any:
            return x.detach().to(device, DTYPES[dtype] if x.is_floating_point() else x.dtype, copy=True)

        module = copy.deepcopy(self.module).eval().to(device, DTYPES[dtype])
        return Subject(name, dtype, module, *pytree.tree_map_only(torch.Tensor, move, (self.args, self.kwargs)))


def load(run: Run[Params]) -> tuple[Subject, Any]:
    """What the `model` factory gives, and the module of the `port` factory if there is one."""
    p, torch = run.params, require("torch", "torch")
    made = _call(p.model)
    if not (isinstance(made, tuple | list) and len(made) > 1 and isinstance(made[0], torch.nn.Module)):
        raise WorkbenchError(
            f"{p.model} must return a torch module and its example inputs, not {one_line(repr(made), 80)}"
        )
    inputs = made[1] if len(made) == 2 else made[1:]
    args = () if isinstance(inputs, Mapping) else tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    hardware.require_memory(16 * sum(x.numel() for x in made[0].parameters()), f"{p.model}, in four copies,")

    port = _call(p.port) if p.port else None
    port = port[0] if isinstance(port, tuple | list) else port
    if p.port and not isinstance(port, torch.nn.Module):
        raise WorkbenchError(f"{p.port} must return a torch module")
    if p.model != EXAMPLE:
        run.record |= {"implementation": ports.describe(p.port or p.model), "weights": "the factory's"}
    return Subject(p.model, "float32", made[0], args, dict(inputs) if isinstance(inputs, Mapping) else {}), port


def _call(spec: str) -> Any:
    factory = ports.load(spec)
    require("torch", "torch").manual_seed(0)  # random weights are then the same in a model, its port and the next run
    try:
        return factory()
    except Exception as error:
        raise WorkbenchError(f"{spec} failed: {one_line(error)}") from error


def variants(run: Run[Params], given: Subject, port: Any, device: Any) -> tuple[Subject, Subject]:
    """The float32 reference, and what is tested against it."""
    p = run.params
    tested = given if port is None else dataclasses.replace(given, module=port)
    return given.cast("float32", "float32", device), tested.cast(
        f"port in {p.dtype}" if p.port else p.dtype, p.dtype, device
    )
