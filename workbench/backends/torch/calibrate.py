"""Running a torch module on the user's batches, and seeing what goes into each matrix."""

import copy
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from workbench.backends.adapter import Arrays, named_outputs
from workbench.backends.runtimes import Use
from workbench.backends.torch.adapter import TorchAdapter
from workbench.core import arrays, objects
from workbench.core.errors import WorkbenchError

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def placed(reference: TorchAdapter, inputs: Inputs) -> Inputs:
    """Copy inputs to the reference's device, since a loader may use its buffers again. Halves become float32."""
    placed = reference.on(*inputs)
    return placed.args, placed.kwargs


def placed_labels(reference: TorchAdapter, labels: Any) -> Any:
    def place(x: Any) -> Any:
        is_numbers = torch.is_tensor(x) or (isinstance(x, np.ndarray) and x.dtype.kind in "biuf")
        return torch.as_tensor(x).to(reference.device, copy=True) if is_numbers else x

    return arrays.map_tensors(place, labels)


def run(adapter: TorchAdapter, inputs: Inputs) -> Any:
    """Return the outputs as the module gives them."""
    with adapter.running():  # which undoes any write to the state, and an output may be a view of that
        return objects.map_named(lambda _, x: arrays.copied(x), adapter(*copy.deepcopy(inputs)))


def named(_: TorchAdapter, outputs: Any) -> Arrays:
    return named_outputs(outputs)


def listed(_: TorchAdapter, outputs: Any) -> list[Any]:
    return arrays.tensors(outputs)


def like(template: Any, values: list[Any]) -> Any:
    """Put a port's outputs in the containers and the types of the reference's. A cache stays the reference's."""
    count = len(arrays.tensors(template))
    if len(values) != count:
        raise WorkbenchError(f"the model gives {count} tensors, and its port {len(values)}")
    remaining = iter(values)
    return arrays.map_tensors(lambda x: torch.as_tensor(next(remaining)).to(x), template)


def is_inputs_first(part: nn.Module) -> bool:
    return type(part).__name__ == "Conv1D"  # GPT-2's linear layer, in transformers


def _kind(part: nn.Module) -> str:
    if isinstance(part, nn.Linear) or is_inputs_first(part):
        return "linear"
    if isinstance(part, CONVOLUTIONS):
        return "convolution"
    return "table" if isinstance(part, nn.Embedding) else "other"


def uses(reference: TorchAdapter, batches: Iterable[Inputs]) -> dict[str, Use]:
    """Run the batches, and return the use of each weight whose module was called."""
    names = {id(x): name for name, x in reference.module.named_parameters()}
    found: dict[str, Use] = {}

    def see(name: str, part: nn.Module, args: tuple[Any, ...]) -> None:
        use = found.get(name, Use(_kind(part)))
        if _kind(part) == "table":
            found[name] = dataclasses.replace(use, kind="table")
        elif args and torch.is_tensor(args[0]) and not args[0].is_nested and args[0].numel():
            found[name] = use.seeing(arrays.to_numpy(args[0]))

    handles = []
    for part in reference.module.modules():
        if _kind(part) != "other" and id(part.weight) in names:
            handles.append(part.register_forward_pre_hook(functools.partial(see, names[id(part.weight)])))
    try:
        for inputs in batches:
            run(reference, inputs)
    finally:
        for handle in handles:
            handle.remove()
    return found
