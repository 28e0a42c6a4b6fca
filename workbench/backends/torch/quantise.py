"""A torch module under a policy, with its weights quantised by torchao."""

import functools
import inspect
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from workbench.backends import frameworks, runtimes
from workbench.backends.emulation import Formats
from workbench.backends.runtimes import Use
from workbench.backends.torch import calibrate, copies, emulate
from workbench.backends.torch.adapter import TorchAdapter
from workbench.backends.torch.ops import DTYPES
from workbench.core import arrays, formats, wording
from workbench.core.errors import RunWarning, WorkbenchError, one_line, require

KNOWN = (*runtimes.EXPORTED, "fp8_e4m3")


def apply(reference: TorchAdapter, chosen: Formats, activations: str, uses: Mapping[str, Use]) -> Any:
    """Return a copy of the module or the method, which casts its float inputs to `activations` and computes in that.

    On a GPU it is compiled if it has int8 matmuls. Uncompiled, torchao's formats its input as text, and so waits.
    """
    runtimes.require_formats(chosen, KNOWN, "torchao")
    module = reference.cast(activations, activations, reference.device).module.requires_grad_(False)
    copies.unshare(module)
    for name, dtype in chosen.items():
        if dtype in runtimes.FLOATS and dtype != activations:
            _store_as(module, name, reference.module.get_parameter(name).detach().to(DTYPES[dtype]))
        elif dtype not in runtimes.FLOATS and _has_kernel(reference.module, name, dtype, uses):
            module = _quantise(module, name, dtype, uses[name])
    cast = functools.partial(_cast_inputs, DTYPES[activations])
    compiles = reference.device.type == "cuda" and "int8" in chosen.values()
    if frameworks.is_module(reference.fn):
        module.register_forward_pre_hook(cast, with_kwargs=True)
        if compiles:
            module.compile()
        return module

    def method(own: nn.Module, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast(own, args, kwargs)
        bound = frameworks.bound_to(template, own)
        return (torch.compile(bound) if compiles else bound)(*args, **kwargs)

    template = frameworks.bound_to(reference.fn, module)
    method.__name__ = frameworks.title(template).rpartition(".")[2]
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__signature__ = inspect.Signature([own, *inspect.signature(template).parameters.values()])  # type: ignore[attr-defined]
    return types.MethodType(method, module)


def shortfalls(module: nn.Module, chosen: Formats, uses: Mapping[str, Use]) -> list[RunWarning]:
    """Say where `apply` gives something other than the policy."""
    quantised = {name: dtype for name, dtype in chosen.items() if dtype not in runtimes.FLOATS}
    texts = []
    if left := [name for name, dtype in quantised.items() if not _has_kernel(module, name, dtype, uses)]:
        texts.append(f"torchao has no kernel for {wording.some(left, 3)}, which stay in floats")
    if any(_keeps_input(dtype, uses[name]) for name, dtype in quantised.items() if name not in left):
        texts.append(
            "torchao leaves some inputs in floats that the policy rounds, so its error is under the emulated one"
        )
    if "int4_weights" in quantised.values():
        texts.append("torchao holds int4_weights in a byte each, so only the ONNX file is as small as the policy")
    return [RunWarning("fallback", text) for text in texts]


def stored_bytes(module: nn.Module) -> int:
    """Count the bytes that the parameters and buffers really hold."""
    held = [inner for x in (*module.parameters(), *module.buffers()) for inner in emulate._inner_tensors(x)]
    return sum(x.nbytes for x in held)


def _has_kernel(module: nn.Module, name: str, dtype: str, uses: Mapping[str, Use]) -> bool:
    kind = uses.get(name, Use()).kind
    if kind == "convolution":
        return dtype == "int8" and module.get_parameter(name).ndim == 4
    return kind != "other"


def _keeps_input(dtype: str, use: Use) -> bool:
    return use.has_range and (isinstance(dtype, formats.Int8Products) or (dtype == "int8" and use.kind != "linear"))


def _config(ao: Any, dtype: str, use: Use, device: torch.device) -> Any:
    if dtype in formats.WEIGHT_ONLY:
        integers = torch.int8 if dtype == "int8_weights" else torch.int4
        return ao.IntxWeightOnlyConfig(integers, ao.PerGroup(formats.GROUP), ao.MappingType.ASYMMETRIC)
    keeping_settings = {"set_inductor_config": False}
    if isinstance(dtype, formats.Calibrated):
        shape = (1,) * use.input_rank
        return ao.Int8StaticActivationInt8WeightConfig(
            torch.full(shape, dtype.step, device=device),
            torch.full(shape, dtype.zero_point - formats.UINT8_MIDDLE, dtype=torch.int8, device=device),
            granularity=[ao.PerTensor(), ao.PerRow()],
            act_mapping_type=ao.MappingType.ASYMMETRIC if isinstance(dtype.limit, tuple) else ao.MappingType.SYMMETRIC,
            **keeping_settings,
        )
    return ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerTensor(), **keeping_settings)


def _slots(module: nn.Module, name: str) -> list[tuple[str, str]]:
    """List the path and the attribute of each module that holds a parameter. A tied one has several."""
    weight = module.get_parameter(name)
    names = [other for other, x in module.named_parameters(remove_duplicate=False) if x is weight]
    return [other.rpartition(".")[::2] for other in names]


def _quantise(module: nn.Module, name: str, dtype: str, use: Use) -> nn.Module:
    """Quantise one weight in place, and return the module, which is another if it was itself a Conv1D."""
    paths = [path for path, _ in _slots(module, name)]
    for path in paths:
        if calibrate.is_inputs_first(part := module.get_submodule(path)):
            if not path:
                module = _as_linear(part)
            else:
                module.set_submodule(path, _as_linear(part))
    first, *tied = map(module.get_submodule, paths)
    ao = require("torchao.quantization", "quantise")
    weight = module.get_parameter(name)
    if dtype == "int8" and use.kind != "linear":  # no config gives a whole filter, or a table's row, one scale
        values = ao.IntxUnpackedToInt8Tensor.from_hp(weight, (1, *weight.shape[1:]), torch.int8)
        first.weight = nn.Parameter(values, requires_grad=False)
    else:
        has_divisors = isinstance(dtype, formats.Calibrated) and dtype.divisors
        if has_divisors:
            divisors = torch.from_numpy(dtype.channel_divisors(weight.shape[1])).to(weight)  # type: ignore[attr-defined]
            first.weight = nn.Parameter(weight * divisors, requires_grad=False)
        try:
            ao.quantize_(first, _config(ao, dtype, use, weight.device), lambda part, _: part is first)
        except AssertionError as error:  # as for fp8, on a device that lacks it
            raise WorkbenchError(f"torchao cannot put {name} in {dtype}: {one_line(str(error))}") from None
        if has_divisors:
            first.weight.act_pre_scale = 1 / divisors
    for part in tied:
        part.weight = first.weight
    return module


def _as_linear(part: Any) -> nn.Linear:
    linear = nn.Linear(*part.weight.shape, device="meta")
    linear.weight = nn.Parameter(part.weight.T.contiguous(), requires_grad=False)
    linear.bias = part.bias
    return linear.eval()


class _Converted(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(self.dtype)


def _store_as(module: nn.Module, name: str, values: torch.Tensor) -> None:
    """Hold a weight in another float type than the activations', and convert it on each use."""
    activations = module.get_parameter(name).dtype
    stored = nn.Parameter(values, requires_grad=False)
    for path, attribute in _slots(module, name):
        owner = module.get_submodule(path)
        setattr(owner, attribute, stored)
        parametrize.register_parametrization(owner, attribute, _Converted(activations), unsafe=True)


def _cast_inputs(dtype: torch.dtype, _: nn.Module, args: Any, kwargs: Any) -> Any:
    def cast(x: Any) -> Any:
        return x if x.dtype == torch.float64 else copies.converted(x, dtype)

    return arrays.map_tensors(cast, (args, kwargs))
