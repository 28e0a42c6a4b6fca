"""The work of any torch module or function, from the ops that one call dispatches.

The first attempt computes only constants and integers, and passes shapes through all else. If the code needs a value
that this leaves out, it is run in full. Either way, whatever the call wrote or stored is undone.
"""

import contextlib
import copy
import logging
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.modules import module as hooks
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils.weak import WeakIdKeyDictionary

from workbench.backends import reach, state
from workbench.backends.reads import Reads, Traffic, View
from workbench.backends.torch import float32, rules, watch
from workbench.backends.torch.rules import tensors
from workbench.backends.torch.storage import (
    Things,
    format_of,
    is_plain,
    is_strided,
    key_of,
    memory_of,
    offset_of,
    on_meta,
    packed_bytes,
    plain_tensors,
    stored_bytes,
)
from workbench.core import arrays, masks
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.session import Session
from workbench.core.work import OpCost, Work

LARGEST_LITERAL = 64  # values; a larger tensor that is made from a list or an array is a weight
SMALL_BYTES = 16 << 20  # of weights and inputs
OUTSIDE = "a kernel outside torch"


class NeedsValues(Exception):
    """Shapes are not enough."""


def count(module: Callable[..., Any], /, *inputs: Any, **named_inputs: Any) -> Work:
    """Count one call of a module or a function, which is left as it is."""
    if not callable(module):
        raise WorkbenchError(f"cannot count a {type(module).__name__}: give a torch module or a function")
    held = reach.walk(module)
    if any(torch.nn.parameter.is_lazy(thing) for _, thing in held):
        module = copy.deepcopy(module)
        with torch.no_grad(), torch.random.fork_rng([]):
            module(*inputs, **named_inputs)
        held = reach.walk(module)
    inputs, named_inputs = _beside_weights(held, (inputs, named_inputs))
    with contextlib.suppress(Exception):  # a fault of the code's own is raised again below
        if _is_quicker_to_run(held + reach.walk((inputs, named_inputs))):
            return _count(module, inputs, named_inputs, held, real=True, needs_values=False)
        return _count(module, inputs, named_inputs, held, real=False)
    try:
        return _count(module, inputs, named_inputs, held, real=True)
    except Exception as error:
        raise WorkbenchError(
            f"cannot count {reach.title(module)}, since calling it fails: {one_line(error)}"
        ) from error


def _is_quicker_to_run(things: Things) -> bool:
    """Fake tensors import torch's compiler, which takes longer than running a small model does."""
    found = plain_tensors(things)
    is_small = sum(map(stored_bytes, found)) <= SMALL_BYTES and not any(x.is_meta for x in found)
    return is_small and "torch._dynamo" not in sys.modules


def count_on(session: Session, fn: Callable[..., Any], inputs: Sequence[Any]) -> Work:
    return count(fn, *arrays.map_tensors(session.upload, tuple(inputs)))


def _beside_weights(held: Things, inputs: Any) -> Any:
    """A module on a GPU may be counted with inputs that are still on the host."""
    devices = {thing.device for _, thing in held if isinstance(thing, torch.nn.Parameter)}
    if any(x.is_cuda for x in tensors(inputs)):  # the rest are on the host on purpose
        return inputs
    if len(devices) != 1 or (device := devices.pop()).type in ("cpu", "meta"):
        return inputs
    return pytree.tree_map_only(torch.Tensor, lambda x: x.to(device) if x.is_floating_point() else x, inputs)


def _count(
    fn: Callable[..., Any], inputs: Any, named_inputs: Any, held: Things, real: bool, needs_values: bool = True
) -> Work:
    given = reach.walk((inputs, named_inputs))
    ops = _Ops(reach.title(fn), held, given, real)
    with contextlib.ExitStack() as stack:
        stack.enter_context(state.left_as_found(thing for _, thing in held + given))
        stack.enter_context(_plain_and_quiet())
        stack.callback(ops.undo_writes)
        stack.callback(hooks.register_module_forward_pre_hook(ops.enter).remove)
        stack.callback(hooks.register_module_forward_hook(ops.leave, always_call=True).remove)
        if any(x.is_meta for x in plain_tensors(held + given)):  # a mode would turn torch's fast paths off
            stack.enter_context(_FusedAttention())
        with ops:
            outputs = fn(*inputs, **named_inputs)
        results = [x for x in plain_tensors(reach.walk(outputs)) if memory_of(x) in ops.made]
        ops.note_blanks(results)
    weights = {(key_of(x), x.storage_offset() if is_strided(x) else 0): stored_bytes(x) for x in plain_tensors(held)}
    packed = [thing for _, thing in held if isinstance(thing, torch.ScriptObject)]
    return Work(
        ops.costs,
        input_bytes=ops.reads.input_bytes,
        output_bytes=sum(map(stored_bytes, results)),
        uncounted=list(dict.fromkeys(ops.uncounted)),
        parameter_bytes=sum(weights.values()) + sum(map(packed_bytes, rules.unpack(packed))) + ops.unnamed_bytes,
        ran=(real and needs_values) or ops.branched,
    )


@contextlib.contextmanager
def _plain_and_quiet() -> Iterator[None]:
    """Compiled code runs op by op, and no random number is used up."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    fake_log = logging.getLogger(FakeTensor.__module__)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.enter_context(torch.jit.optimized_execution(False))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(watch.uncompiled())
        stack.callback(setattr, fake_log, "disabled", fake_log.disabled)
        fake_log.disabled = True
        yield


class _FusedAttention(TorchFunctionMode):
    """The meta device has no fused attention, and would write out float32 scores, as no card does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            return self.attention(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    @staticmethod
    def attention(
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        **rest: Any,
    ) -> Any:
        if not query.is_meta or query.dim() != 4 or query.size(-1) != value.size(-1):
            usual = torch.nn.functional.scaled_dot_product_attention
            return usual(query, key, value, attn_mask, dropout_p, is_causal, **rest)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, 0.0, is_causal, attn_mask=attn_mask)[0]


class _Ops(TorchDispatchMode):
    """An `OpCost` for each op. A weight is any tensor that is no input, and that the call did not make."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch would import its compiler, which takes two seconds, only to turn it off. `uncompiled` does that."""
        return False

    def __init__(self, title: str, held: Things, given: Things, real: bool) -> None:
        super().__init__()
        self.title = title
        self.shapes_only = None if real else FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.modules = {id(thing): path for path, thing in held if isinstance(thing, torch.nn.Module)}
        self.inside: list[str] = []
        self.names: dict[Hashable, list[tuple[int, str]]] = {}  # by memory: each weight's offset in it, and its path
        for path, thing in held:
            if isinstance(thing, torch.ScriptObject) or is_plain(thing):
                self.names.setdefault(key_of(thing), []).append((offset_of(thing), path))
        self.inputs = {key_of(x) for x in plain_tensors(given)} - self.names.keys()
        self.unnamed: list[object] = []  # kept alive, so that their addresses stay theirs
        self.unnamed_bytes = 0
        self.made = WeakIdKeyDictionary()
        self.blank = WeakIdKeyDictionary()  # allocated, and written by no op
        self.stale = WeakIdKeyDictionary()  # would have been written, had values been computed
        self.saved: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}
        self.branched = False
        self.reads = Reads()
        self.costs: list[OpCost] = []
        self.uncounted: list[str] = []

    def enter(self, module: torch.nn.Module, _: object) -> None:
        self.inside.append(self.modules.get(id(module), self.inside[-1] if self.inside else ""))

    def leave(self, *_: object) -> None:
        del self.inside[-1:]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = tensors((args, kwargs))
        if any(map(is_traceable_wrapper_subclass, operands)):
            return NotImplemented  # the subclass turns it into ops on the plain tensors that it stores
        name = op.__name__.partition(".")[0]
        if getattr(op, "namespace", "") in ("prim", "profiler"):
            return op(*args, **kwargs)
        if name == "cond":
            with self:
                return (args[1] if args[0] else args[2])(*args[3])
        if rules.is_composite(op) and all(map(is_strided, operands)):  # only inference mode leaves these whole
            with self:
                return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        self.branched |= name in ("_local_scalar_dense", "equal", "nonzero")
        if name == "lift_fresh" and args[0].numel() <= LARGEST_LITERAL:
            self.made[memory_of(args[0])] = True
        if name in rules.FREE or getattr(op, "is_view", False) or torch.Tag.inplace_view in getattr(op, "tags", ()):
            return self.view_op(op, args, kwargs, operands)

        written = watch.written_by(op, args, kwargs)
        result = self.call(op, name, args, kwargs, operands, written)
        for tensor in tensors(result):
            if all(tensor is not operand for operand in operands + written):
                self.made[memory_of(tensor)] = True
        for tensor in written:
            self.blank.pop(memory_of(tensor), None)
        if name in rules.BLANK:
            self.blank[memory_of(result)] = True
        else:
            self.record(op, name, args, kwargs, result)
        return result

    def view_op(self, op: Any, args: Any, kwargs: Any, operands: list[torch.Tensor]) -> Any:
        for tensor in watch.written_by(op, args, kwargs):
            self.save(tensor)
        result = op(*args, **kwargs)
        if operands and memory_of(operands[0]) in self.made:
            self.made.update({memory_of(view): True for view in tensors(result)})
        return result

    def call(
        self, op: Any, name: str, args: Any, kwargs: Any, operands: list[torch.Tensor], written: list[torch.Tensor]
    ) -> Any:
        if self.shapes_only is None or (name not in rules.RULES and all(map(self.is_cheap, operands))):
            for tensor in written:
                self.save(tensor)
            return op(*args, **kwargs)
        self.stale.update({memory_of(tensor): True for tensor in written})
        if any(tensor.is_meta for tensor in operands):
            args, kwargs = pytree.tree_map_only(torch.Tensor, on_meta, (args, kwargs))
            return op(*args, **kwargs)
        with self.shapes_only:
            args, kwargs = pytree.tree_map_only(torch.Tensor, self.without_values, (args, kwargs))
            return op(*args, **kwargs)

    def without_values(self, x: torch.Tensor) -> torch.Tensor:
        if isinstance(x, FakeTensor):
            return x
        if not is_strided(x) or x.is_quantized:
            raise NeedsValues
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)

    def has_values(self, x: torch.Tensor) -> bool:
        return not (isinstance(x, FakeTensor) or x.is_meta or memory_of(x) in self.stale)

    def is_cheap(self, x: torch.Tensor) -> bool:
        """Constants, indices and masks are computed, since lookups and branches depend on them."""
        return self.has_values(x) and (memory_of(x) in self.made or x.dtype in (torch.int64, torch.int32, torch.bool))

    def save(self, x: torch.Tensor) -> None:
        if memory_of(x) not in self.made and id(x) not in self.saved and self.has_values(x):
            self.saved[id(x)] = (x, x.detach(), x.clone())

    def undo_writes(self) -> None:
        for tensor, layout, values in reversed(self.saved.values()):
            with torch.inference_mode(tensor.is_inference()):
                layout.data.copy_(values)
                if (tensor.shape, tensor.stride()) != (layout.shape, layout.stride()):
                    tensor.data = layout

    def note_blanks(self, read: list[torch.Tensor]) -> None:
        if any(memory_of(x) in self.blank and x.numel() for x in read):
            self.uncounted.append(OUTSIDE)

    def record(self, op: Any, name: str, args: Any, kwargs: Any, result: Any) -> None:
        operands = rules.read_by(name, tensors((args, kwargs)))
        self.note_blanks(operands)
        packed = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, torch.ScriptObject)]
        if packed and self.shapes_only:
            raise NeedsValues

        traffic = Traffic(activation_bytes=sum(map(stored_bytes, tensors(result))))
        stored = [(x, self.view(x)) for x in operands if memory_of(x) not in self.made]
        stored += [pair for part in packed for pair in self.packed_views(part)]
        picks = rules.picks(name, args)
        visible = self.visible(op, name, args, kwargs)
        for tensor, view in stored:
            if visible is not None and any(tensor is cached for cached in args[1:3]):
                keys = np.flatnonzero(visible.flatten(0, -2).any(0).cpu())
                self.reads.read(traffic, view, {tensor.dim() - 2: keys})
                continue
            is_table = picks and (tensor is args[0] or (packed and tensor.dim() == 2 and tensor.is_quantized))
            self.reads.read(traffic, view, self.indices(picks, view) if is_table else None)
        for tensor in operands:
            if memory_of(tensor) in self.made:
                traffic.activation_bytes += stored_bytes(tensors(result)[0] if picks and tensor is args[0] else tensor)

        rule = (rules.PACKED_RULES if packed else rules.RULES).get(name.removesuffix("_"))
        matrices = [x for x, view in stored if not view.is_input and sum(size > 1 for size in view.shape) > 1]
        place = self.place(traffic.weights)
        if rule is None and _may_multiply(op, name, bool(matrices or packed)):
            self.uncounted.append(f"{name} in {place}")
        dtype = format_of(name, rules.unpack(packed), operands + tensors(result))
        flops = rule(args, result) if rule else 0
        if flops and dtype == "float32" and float32.multiplies_in_tf32(name, operands[0].device):
            dtype = "tf32"
        masked = rules.masked_flops(op, name, args, kwargs)
        if visible is not None:
            masked = max(masked, flops - flops * int(visible.sum()) // visible.numel())
        dims = () if packed else rules.dims_of(name, args, result)
        self.costs.append(traffic.cost(name, dtype, flops, name=place, dims=dims, masked_flops=masked))

    def visible(self, op: Any, name: str, args: Any, kwargs: Any) -> torch.Tensor | None:
        """Return which keys each query of an attention sees, where its mask has values."""
        mask = rules.mask_of(op, name, args, kwargs)
        if mask is None or not self.has_values(mask) or mask.dim() < 2 or mask.size(-1) != args[1].size(-2):
            return None
        return mask if mask.dtype == torch.bool else mask > -masks.ENDLESS

    def indices(self, picks: Mapping[int, torch.Tensor], table: View) -> dict[int, np.ndarray]:
        found = {}
        for axis, index in picks.items():
            if self.has_values(index):
                found[axis] = index.cpu().numpy()
            elif index.is_meta:  # there are no values to be had
                found[axis] = np.arange(index.numel()).reshape(index.shape) % table.shape[axis]
            else:
                raise NeedsValues
        return found

    def name_of(self, weight: torch.Tensor | torch.ScriptObject) -> str:
        key = key_of(weight)
        if key not in self.names:  # as the constants of frozen TorchScript
            self.unnamed.append(weight)
            self.unnamed_bytes += sum(map(stored_bytes, rules.unpack(weight)))
            owner = self.inside[-1] if self.inside else ""
            self.names[key] = [(0, f"{owner}.constant_{len(self.unnamed)}".lstrip("."))]
        before = [entry for entry in self.names[key] if entry[0] <= offset_of(weight)]
        return max(before or self.names[key], key=lambda entry: entry[0])[1]

    def view(self, x: torch.Tensor) -> View:
        key = key_of(x)
        is_input = key in self.inputs
        name = "" if is_input else self.name_of(x)
        if not is_strided(x):
            return View.whole(key, name, (x.numel(),) if x.is_nested else x.shape, stored_bytes(x), is_input)
        return View(key, name, is_input, x.element_size(), tuple(x.shape), x.stride(), x.storage_offset())

    def packed_views(self, packed: torch.ScriptObject) -> list[tuple[torch.Tensor, View]]:
        owner = self.name_of(packed)
        views = []
        for index, x in enumerate(rules.unpack(packed)):
            name = f"{owner}.{'weight' if x.dim() > 1 else 'bias'}".lstrip(".")
            views.append((x, View.whole((key_of(packed), index), name, x.shape, packed_bytes(x))))
        return views

    def place(self, weights: Mapping[str, int]) -> str:
        """The module that is running. TorchScript does not say, but the path of a weight does."""
        running = self.inside[-1] if self.inside else ""
        weight = next(iter(weights), "")
        if running:
            owner = weight.rpartition(".")[0]
            is_script = owner.startswith(f"{running}.") and owner in self.modules.values()
            return owner if is_script else running
        owner = weight.rpartition(".")[0]
        return (owner if owner and owner in self.modules.values() else weight) or self.title


def _may_multiply(op: Any, name: str, reads_matrix: bool) -> bool:
    if torch.Tag.pointwise in getattr(op, "tags", ()):
        return False
    is_torchs = getattr(op, "namespace", "") in ("aten", "prims", "quantized", "quantized_decomposed")
    if not is_torchs:
        return True
    if rules.NO_MATMUL.search(name) or str(getattr(op, "tags", "")).count("reduction"):
        return False
    return reads_matrix or bool(rules.LIKE_A_MATMUL.search(name))
