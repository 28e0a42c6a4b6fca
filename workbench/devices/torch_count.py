"""Bytes and FLOPs of any torch module, from a pass over shapes on the meta device."""

import copy
import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from workbench import formats
from workbench.errors import WorkbenchError
from workbench.work import OpCost, Work

aten = torch.ops.aten


Count = Work
LOOKUPS = (aten.embedding.default, aten.index_select.default, aten.index.Tensor)


class _Ops(TorchDispatchMode):
    """An `OpCost` for each op. A weight is charged to the first that reads it; to later ones it is an activation."""

    def __init__(self, weights: Mapping[str, torch.Tensor], counter: FlopCounterMode) -> None:
        super().__init__()
        self.counter = counter
        self.names = {id(tensor): name for name, tensor in weights.items()}
        self.unread = {name: tensor.nbytes for name, tensor in weights.items()}
        self.views: list[torch.Tensor] = []  # kept alive, so that their ids stay theirs
        self.costs: list[OpCost] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        flops_before = self.counter.get_total_flops()
        result = op(*args, **(kwargs or {}))
        operands = _tensors((args, kwargs))
        results = _tensors(result)
        if op.is_view or op is aten._unsafe_view.default:
            if name := self.names.get(id(operands[0])):
                self.views += results
                self.names |= {id(view): name for view in results}
            return result

        weights: dict[str, int] = {}
        moved = sum(tensor.nbytes for tensor in results)
        for tensor in operands:
            read = result.nbytes if op in LOOKUPS and tensor is args[0] else tensor.nbytes
            moved += read
            if name := self.names.get(id(tensor)):
                first_read = min(read, self.unread[name])
                self.unread[name] -= first_read
                weights[name] = weights.get(name, 0) + first_read
        floats = [tensor for tensor in operands + results if tensor.is_floating_point()]
        self.costs.append(
            OpCost(
                op=op.overloadpacket.__name__,
                dtype=_format(floats[0].dtype) if floats else "float32",
                flops=self.counter.get_total_flops() - flops_before,
                weights=weights,
                activation_bytes=moved - sum(weights.values()),
                name=next(iter(weights), "").rpartition(".")[0],
            )
        )
        return result


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _format(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return formats.ALIASES.get(name, name)


def count(module: torch.nn.Module, *inputs: Any, **named_inputs: Any) -> Work:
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


def _count(module: torch.nn.Module, inputs: Any, named_inputs: Any, real: bool) -> Work:
    def stand_in(x: torch.Tensor) -> torch.Tensor:
        return x.detach().clone() if real else torch.empty_like(x, device="meta")

    if real:
        module = copy.deepcopy(module)
    weights = {name: x if real else stand_in(x) for name, x in _weights(module).items()}
    inputs, named_inputs = pytree.tree_map_only(torch.Tensor, stand_in, (inputs, named_inputs))
    counter = FlopCounterMode(
        display=False, custom_mapping={aten._scaled_dot_product_flash_attention_for_cpu: _attention}
    )
    with torch.no_grad(), torch.device("cpu" if real else "meta"), counter, _Ops(weights, counter) as ops:
        if real:
            outputs = module(*inputs, **named_inputs)
        else:
            outputs = torch.func.functional_call(module, weights, inputs, named_inputs)
    return Work(
        ops.costs,
        input_bytes=sum(tensor.nbytes for tensor in _tensors((inputs, named_inputs))),
        output_bytes=sum(tensor.nbytes for tensor in _tensors(outputs)),
        parameter_bytes=sum(tensor.nbytes for tensor in weights.values()),
        ran=real,
    )


def _attention(q: Any, k: Any, v: Any, *_: Any, **__: Any) -> int:
    """From shapes. torch counts its CPU kernel as nothing."""
    return 2 * math.prod(q[:-1]) * k[-2] * (q[-1] + v[-1])
