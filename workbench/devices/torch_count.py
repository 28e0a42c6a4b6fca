"""Bytes and FLOPs of any torch module, from a pass over shapes on the meta device."""

import collections
import copy
import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from workbench.errors import WorkbenchError

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class Count:
    """`total_bytes` is the least that one call must read: each weight that it uses, once; of an embedding, its rows."""

    total_bytes: int
    flops: int
    parameter_bytes: int  # every parameter and buffer, used or not
    bytes_by_module: dict[str, int]  # by the top-level child; "" is the module's own
    flops_by_op: dict[str, int]
    ran: bool = False  # it branches on values or is TorchScript, so a copy had to be run


class _Reads(TorchDispatchMode):
    """How much of each weight the ops read."""

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.names = {id(tensor): name for name, tensor in weights.items()}
        self.views: list[torch.Tensor] = []  # kept alive, so that their ids stay theirs
        self.nbytes: collections.Counter[str] = collections.Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for tensor in pytree.tree_leaves((args, kwargs)):
            if (name := self.names.get(id(tensor))) is None:
                continue
            if op.is_view:
                views = pytree.tree_leaves(result)
                self.views += views
                self.names |= {id(view): name for view in views}
            elif op in (aten.embedding.default, aten.index_select.default, aten.index.Tensor) and tensor is args[0]:
                self.nbytes[name] += result.nbytes
            else:
                self.nbytes[name] += tensor.nbytes
        return result


def count(module: torch.nn.Module, *inputs: Any, **named_inputs: Any) -> Count:
    """Count one call of `module`, which is left as it is. FLOPs are those of torch's own counter."""
    if any(hasattr(part, "_packed_params") for part in module.modules()):
        raise WorkbenchError("cannot count a module with packed, quantised weights: count its float original")
    try:
        return _count(module, inputs, named_inputs, real=False)
    except (RuntimeError, NotImplementedError):
        return _count(module, inputs, named_inputs, real=True)


def _weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers, and tensors that are plain attributes. A tied one appears once."""
    plain = [
        (f"{path}.{name}".lstrip("."), value)
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, torch.Tensor)
    ]
    return dict(itertools.chain(module.named_parameters(), module.named_buffers(), plain))


def _count(module: torch.nn.Module, inputs: Any, named_inputs: Any, real: bool) -> Count:
    def stand_in(x: torch.Tensor) -> torch.Tensor:
        return x.detach().clone() if real else torch.empty_like(x, device="meta")

    if real:
        module = copy.deepcopy(module)
    weights = {name: x if real else stand_in(x) for name, x in _weights(module).items()}
    inputs, named_inputs = pytree.tree_map_only(torch.Tensor, stand_in, (inputs, named_inputs))
    counter = FlopCounterMode(
        display=False, custom_mapping={aten._scaled_dot_product_flash_attention_for_cpu: _attention}
    )
    with torch.no_grad(), torch.device("cpu" if real else "meta"), counter, _Reads(weights) as reads:
        if real:
            module(*inputs, **named_inputs)
        else:
            torch.func.functional_call(module, weights, inputs, named_inputs)
    for depth in (1, 2):  # a wrapper with one child says nothing
        by_module: collections.Counter[str] = collections.Counter()
        for name, nbytes in reads.nbytes.items():
            by_module[".".join(name.split(".")[:-1][:depth])] += min(nbytes, weights[name].nbytes)
        if len(by_module) > 1:
            break
    by_op = {str(op).removeprefix("aten."): n for op, n in counter.get_flop_counts().get("Global", {}).items()}
    held = sum(tensor.nbytes for tensor in weights.values())
    return Count(by_module.total(), counter.get_total_flops(), held, dict(by_module), by_op, real)


def _attention(q: Any, k: Any, v: Any, *_: Any, **__: Any) -> int:
    """From shapes. torch counts its CPU kernel as nothing."""
    return 2 * math.prod(q[:-1]) * k[-2] * (q[-1] + v[-1])
