"""Emulate number formats op by op: each weight is rounded as it is read, and each result as it is made."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import attention
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.backends import emulation
from workbench.backends.emulation import COARSE_INT8, REORDERED, Formats, Weight
from workbench.backends.torch import emulate
from workbench.backends.torch.rounding import round_activation
from workbench.backends.torch.watch import address
from workbench.core import arrays, fidelity, objects
from workbench.core.errors import WorkbenchError, nearest

TYPES = {name: dtype for dtype, name in emulate.HALVES.items()}
QUICK = (*TYPES, REORDERED)  # to round to; a weight in any other format is rounded once, and kept
OPERANDS = {  # of each matmul, the places of its operands
    **dict.fromkeys(("mm", "bmm", "mv", "matmul", "linear"), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm"), (1, 2)),
    "convolution": (0,),
    "_native_multi_head_attention": (0, 1, 2),
}
LEAST_FILL = 1e8  # a mask's fill is not rounded, since it would become infinite
ACTIVATION = "activation"


class Emulation:
    """A float32 module, run as in other formats. The module is neither copied nor changed."""

    def __init__(self, module: nn.Module, chosen: Formats, activations: str) -> None:
        self.module = module
        self.activations = activations
        self.kept: dict[int, torch.Tensor] = {}
        state = dict(module.named_parameters()) | dict(module.named_buffers())
        self.state = state  # which keeps their ids in use
        known = emulate.weights(module)
        self.formats: dict[int, tuple[Weight, str]] = {}
        unnamed = dict.fromkeys(known, "float32")
        if activations in TYPES:
            unnamed |= dict.fromkeys(_statistics(module) & state.keys(), activations)
        for name, dtype in (unnamed | dict(chosen)).items():
            if name not in state:
                raise WorkbenchError(f"the model has no weight {name}: {nearest(name, state)}")
            x = state[name]
            self.formats[id(x)] = (known.get(name) or Weight(tuple(x.shape), x.nbytes), dtype)

    def run(
        self, fn: Callable[..., Any], args: Any, kwargs: Any, wide_inputs: Collection[str] = (), at: str | None = None
    ) -> Any:
        """Run the module or a method of it, `at` a math fidelity. The inputs at `wide_inputs` stay in float32."""
        mode = _Rounding(self, at)

        def enter(path: str, x: Any) -> Any:
            return x if path in wide_inputs or not _is_float(x) else mode.narrowed(x)

        args, kwargs = objects.map_named(enter, (args, kwargs))
        with self._unfused(), mode:
            return fn(*args, **kwargs)

    def weight(self, x: torch.Tensor) -> torch.Tensor:
        weight, dtype = self.formats[id(x)]
        if dtype == "float32":
            return x
        if dtype in QUICK:
            return _quickly(x.detach(), dtype)
        if id(x) not in self.kept:
            values = emulation.rounded_weight(arrays.to_numpy(x), weight, dtype)
            self.kept[id(x)] = torch.from_numpy(values).to(x.device, x.dtype)
        return self.kept[id(x)]

    @contextlib.contextmanager
    def _unfused(self) -> Iterator[None]:
        """Run fused layers as their ops, since a port may: attention then rounds its scores, and an RNN its state."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(attention.sdpa_kernel(attention.SDPBackend.MATH))
            parts = [part for part in self.module.modules() if not isinstance(part, torch.jit.ScriptModule)]
            if any(isinstance(part, nn.RNNBase) for part in parts):
                for library in (torch.backends.mkldnn, torch.backends.cudnn):
                    stack.callback(setattr, library, "enabled", library.enabled)
                    library.enabled = False  # type: ignore[attr-defined]
            for part in parts:
                if self.activations == COARSE_INT8:
                    stack.enter_context(part.register_forward_hook(_quantise_outputs))
                elif isinstance(part, nn.TransformerEncoderLayer):  # with a hook, it takes no fast path
                    stack.enter_context(part.register_forward_hook(lambda *_: None))
            yield


def _statistics(module: nn.Module) -> set[str]:
    """Return the names of the norms' buffers, which are cast along with the weights."""
    norms = [(path, part) for path, part in module.named_modules() if "Norm" in type(part).__name__]
    return {name for path, part in norms for name, x in part.named_buffers(path, recurse=False) if _is_float(x)}


def _quantise_outputs(_: nn.Module, __: Any, output: Any) -> Any:
    """Round as a statically quantised model does, between its modules."""
    return arrays.map_tensors(functools.partial(round_activation, COARSE_INT8), output)


class _Rounding(TorchDispatchMode):
    """Round whatever is computed from a weight or from a narrow input. The rest, such as rotary angles, stays wide."""

    supports_higher_order_operators = True

    def __init__(self, source: Emulation, at: str | None) -> None:
        super().__init__()
        self.operand_bits = fidelity.BITS[at] if at else ()
        self.source = source
        self.dtype = "bf16" if source.activations == COARSE_INT8 else source.activations
        self.narrow: dict[int, str] = {}  # by the address of a tensor's memory: ACTIVATION, or a matrix's format

    def narrowed(self, x: torch.Tensor) -> torch.Tensor:
        x = self._rounded(x)
        self.narrow[address(x)] = ACTIVATION
        return x

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(op, "overloadpacket"):  # a higher-order op, such as cond
            return op(*args, **kwargs)
        name = op.overloadpacket.__name__
        if name == "embedding" and self.source.formats.get(id(args[0]), (None, ""))[1] in QUICK:
            return self.narrowed(_quickly(op(*args, **kwargs), self.source.formats[id(args[0])][1]))
        args = [[self._read(x) for x in arg] if isinstance(arg, list | tuple) else self._read(arg) for arg in args]
        if op.is_view and name != "lift_fresh":
            return op(*args, **kwargs)

        kinds = {self._kind(x) for x in arrays.tensors(args)} - {None} if name != "lift_fresh" else set()
        if kinds and name in OPERANDS:
            self._round_operands(name, args, kinds)
            self._truncate_operands(name, args)
        result = op(*args, **kwargs)
        if not kinds:
            for x in arrays.tensors(result):
                self.narrow.pop(address(x), None)
            return result
        if name == "clone":
            self.narrow[address(result)] = kinds.pop() or ACTIVATION
            return result
        return arrays.map_tensors(functools.partial(self._store, op._schema.is_mutable), result)

    def _read(self, x: Any) -> Any:
        if id(x) not in self.source.formats:
            return x
        weight, dtype = self.source.formats[id(x)]
        x = self.source.weight(x)
        self.narrow[address(x)] = dtype if weight.is_matrix else ACTIVATION
        return x

    def _kind(self, x: torch.Tensor) -> str | None:
        if not _is_float(x):
            return None
        return self.narrow.get(address(x)) if address(x) else ACTIVATION

    def _round_operands(self, name: str, args: list[Any], kinds: set[str | None]) -> None:
        """Put a matmul's activations in their format, and then in the matrix's if it multiplies in that."""
        both = next(filter(None, map(emulation.input_format, kinds)), None)
        for i in OPERANDS[name]:
            kind = self._kind(args[i])
            if kind is None:
                args[i] = self._rounded(args[i])
            if both and kind in (None, ACTIVATION):
                args[i] = _round_image(both, args[i]) if name == "convolution" else round_activation(both, args[i])

    def _truncate_operands(self, name: str, args: list[Any]) -> None:
        """Drop the bits that Tenstorrent's matrix unit leaves out at a low fidelity."""
        places = (0, 1) if name == "convolution" else OPERANDS[name]
        for i, bits in zip(places, self.operand_bits, strict=False):
            if _is_float(args[i]):
                args[i] = (args[i].view(torch.int32) & fidelity.mask(bits)).view(torch.float32)

    def _store(self, in_place: bool, x: torch.Tensor) -> torch.Tensor:
        if not _is_float(x):
            return x
        if not in_place:
            return self.narrowed(x)
        self.narrow[address(x)] = ACTIVATION
        return x.copy_(self._rounded(x))

    def _rounded(self, x: torch.Tensor) -> torch.Tensor:
        if self.dtype == "float32" or not _is_float(x) or not x.numel():
            return x
        if self.dtype not in QUICK or not address(x):
            return round_activation(self.dtype, x)
        rounded = _quickly(x, self.dtype)
        low, high = torch.aminmax(x)
        if low > -LEAST_FILL and high < LEAST_FILL:
            return rounded
        return torch.where(x.abs() < LEAST_FILL, rounded, x)


def _round_image(dtype: str, x: torch.Tensor) -> torch.Tensor:
    if dtype == "int8":  # a convolution sums over places, so they must share a scale
        return round_activation(dtype, x.flatten(1)).reshape(x.shape)
    return round_activation(dtype, x.movedim(1, -1)).movedim(-1, 1)


def _quickly(x: torch.Tensor, dtype: str) -> torch.Tensor:
    """Round each value by itself, as `emulation.rounded` does, without leaving the device."""
    if dtype in TYPES:
        return x.to(TYPES[dtype]).to(x.dtype)
    dropped = 1 << (24 - emulation.SIGNIFICANT_BITS[dtype])
    return (x.view(torch.int32) + dropped // 2).bitwise_and_(-dropped).view(torch.float32)


def _is_float(x: Any) -> bool:
    return torch.is_tensor(x) and x.dtype == torch.float32 and x.layout == torch.strided
