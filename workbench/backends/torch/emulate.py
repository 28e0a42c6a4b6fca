"""Number formats on a torch module: its weights, and which formats it computes in."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.backends import dumps, emulation
from workbench.backends.emulation import Formats, Weight
from workbench.backends.torch.taps import plain_name
from workbench.core import arrays

HALVES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
LOOKUPS = (nn.Embedding, nn.EmbeddingBag)


def weights(module: nn.Module) -> dict[str, Weight]:
    """Its float parameters. A tied one appears once."""
    tables = {id(part.weight) for part in module.modules() if isinstance(part, LOOKUPS)}
    owners = dict(module.named_modules(remove_duplicate=False))
    found = {}
    for name, x in module.named_parameters():
        if x.is_floating_point():
            owner = owners[name.rpartition(".")[0]]
            inputs_first = type(owner).__name__ == "Conv1D"  # GPT-2's linear layer, in transformers
            nbytes = x.numel() * x.element_size()
            found[name] = Weight(tuple(x.shape), nbytes, not inputs_first, id(x) in tables)
    return found


def first_names(module: nn.Module) -> dict[str, str]:
    """Return, for each name of a parameter, the one that `weights` gives it. A tied one has several."""
    first = {id(x): name for name, x in module.named_parameters()}
    return {name: first[id(x)] for name, x in module.named_parameters(remove_duplicate=False)}


def quantised(module: nn.Module) -> dict[str, str]:
    """The format of each submodule whose weights torch's own quantisation, or torchao, has packed."""
    found = {}
    for path, part in module.named_modules():
        if _is_packed(part):
            packed = getattr(part, "_packed_params", part)
            half = getattr(packed, "dtype", None) == torch.float16
            found[path] = "fp16" if half else "int8"
        for x in part.parameters(recurse=False):
            if dtype := _stored_as(x):
                found[path] = dtype
    return found


def quantised_rounding(
    module: nn.Module, main_format: str, wanted: Mapping[str, Weight], names: Mapping[str, str]
) -> tuple[Formats, str]:
    """Return the formats, of the reference's weights and of activations, that explain a quantised module's error."""
    owners = {dumps.renamed(plain_name(path), names): dtype for path, dtype in quantised(module).items()}
    own = {dumps.renamed(plain_name(name), names) for name, _ in module.named_parameters()}
    chosen = emulation.uniform(wanted, "bf16")
    for name, weight in wanted.items():
        dtype = owners.get(plain_name(name).rpartition(".")[0])
        if weight.is_matrix and (dtype or plain_name(name) not in own):
            chosen[name] = emulation.stand_in(dtype or main_format)
    return chosen, emulation.COARSE_INT8 if has_quantised_activations(module) else "bf16"


def has_quantised_activations(module: nn.Module) -> bool:
    return any(type(part).__name__ == "Quantize" and _is_packed(part) for part in module.modules())


def _is_packed(part: nn.Module) -> bool:
    if isinstance(part, torch.jit.ScriptModule):
        return "quantized" in part._c.qualified_name
    is_torchs = type(part).__module__.startswith("torch.ao.nn.") and ".quantized." in type(part).__module__
    return is_torchs and not type(part).__name__.startswith("Packed") and not type(part).__name__.endswith("Params")


def _stored_as(x: torch.Tensor) -> str | None:
    """torchao's weights say that they are floats, and hold their real values inside."""
    if not hasattr(x, "__tensor_flatten__"):
        return None
    if type(x).__name__ == "NVFP4Tensor":
        return "nvfp4"
    if type(x).__name__ == "MXTensor" and "float4" in str(x.elem_dtype):  # type: ignore[attr-defined]
        return "mxfp4"
    values = max(_inner_tensors(x), key=lambda inner: inner.nbytes)
    bits = 8 * values.nbytes / x.numel()
    if values.is_floating_point():
        return "fp8_e4m3" if bits <= 8 else None
    if bits < 8 or int(values.max()) - int(values.min()) < 16:
        return "int4"
    return "int8"


def _inner_tensors(x: torch.Tensor) -> Iterator[torch.Tensor]:
    if not hasattr(x, "__tensor_flatten__"):
        yield x
        return
    for name in x.__tensor_flatten__()[0]:
        yield from _inner_tensors(getattr(x, name))


class HalfWatch(TorchDispatchMode):
    """Notes whether any op gives a 16-bit float, as code that casts by itself does."""

    supports_higher_order_operators = True
    seen = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.seen |= any(x.dtype in HALVES for x in arrays.tensors(result))
        return result
