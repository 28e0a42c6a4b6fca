"""The work of an op in the profiler's trace: it is run again on the meta device, and counted by the usual rules."""

import ast
import contextlib
import dataclasses
import functools
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from workbench.backends.torch import rules, storage
from workbench.backends.torch.rules import tensors
from workbench.core import op_classes
from workbench.core.work import OpCost

# The C++ names of types. Any other is torch's own name, as in c10::BFloat16.
TYPES = {
    "float": torch.float32,
    "double": torch.float64,
    "int": torch.int32,
    "long": torch.int64,
    "long int": torch.int64,
    "long long": torch.int64,
    "__int64": torch.int64,
    "short": torch.int16,
    "short int": torch.int16,
    "signed char": torch.int8,
    "unsigned char": torch.uint8,
    "c10::complex<float>": torch.complex64,
    "c10::complex<double>": torch.complex128,
}
# By their numbers, as an argument gives them.
SCALAR_TYPES = dict(enumerate("uint8 int8 int16 int32 int64 float16 float32 float64".split())) | {
    11: "bool",
    15: "bfloat16",
}
TF32_KERNEL = re.compile(r"tf32|xf32|tensorop|s1688|nvjet|fmha|triton", re.IGNORECASE)
# These only hold other ops, which say more of what was done.
CONTAINERS = ("_to_copy", "clone", "_native_multi_head_attention", "_transformer_encoder_layer_fwd")
FREE = (*rules.FREE, *rules.BLANK, "resize_", "set_", "result_type", "is_pinned", "record_stream", "detach_")


@dataclasses.dataclass(frozen=True)
class Recorded:
    """What the trace says of an op's arguments. Ops that say the same are counted once."""

    name: str
    key: str
    fields: Mapping[str, Any] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, name: str, args: Mapping[str, Any]) -> "Recorded":
        fields = {key.lower(): value for key, value in args.items() if key.startswith(("Input ", "Concrete "))}
        return cls(name, str(fields), fields)

    @property
    def dims(self) -> list[Any]:
        return self.fields.get("input dims") or []

    @property
    def shapes(self) -> str | None:
        listed = [part for dims in self.dims if dims for part in (dims if isinstance(dims[0], list) else [dims])]
        return ", ".join("x".join(map(str, dims)) for dims in listed) or None

    def column(self, name: str) -> list[Any]:
        return self.fields.get(name) or [None] * len(self.dims)


def _overloads(name: str) -> list[Any]:
    namespace, _, own = name.partition("::")
    try:
        packet = getattr(getattr(torch.ops, namespace), own)
        return [getattr(packet, overload) for overload in packet.overloads()]
    except (AttributeError, RuntimeError):
        return []


@functools.cache
def is_composite(name: str) -> bool:
    """Tell whether `wb.count` would see the ops inside this one, in place of it."""
    if name.removeprefix("aten::") in CONTAINERS:
        return True
    dispatched = [op for op in _overloads(name) if torch._C._dispatch_has_kernel(op.name())]
    return name.startswith("aten::") and any(map(rules.is_composite, dispatched[:1]))


@functools.cache
def is_free(name: str) -> bool:
    """Tell whether an op only describes or allocates memory."""
    views = [op.is_view or torch.Tag.inplace_view in op.tags for op in _overloads(name)]
    return name.removeprefix("aten::") in FREE or any(views)


@functools.cache
def class_of(name: str) -> str:
    known = op_classes.class_of(name)
    if known != op_classes.OTHER:
        return known
    return "elementwise" if any(torch.Tag.pointwise in op.tags for op in _overloads(name)) else op_classes.OTHER


@functools.lru_cache(maxsize=20_000)
def cost_of(recorded: Recorded, dtype_around: str) -> OpCost | None:
    """Count an op. None where it is unknown, or the trace has no shapes.

    The trace gives no type for a list of tensors, so those are taken to be in `dtype_around`.
    """
    name = recorded.name.rpartition("::")[2]
    op_class = class_of(recorded.name)
    rule = rules.RULES.get(name.removesuffix("_"))
    needs_rule = op_class in op_classes.MATMULS and "softmax" not in name
    if not recorded.dims or (rule is None and (needs_rule or op_class in (op_classes.OTHER, "collective"))):
        return None
    for op in _overloads(recorded.name):
        if len(op._schema.arguments) != len(recorded.dims):
            continue
        # Another overload's arguments, or another version's, fail in any number of ways.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            return _count(op, name, op_class, _arguments(op, recorded, dtype_around))
    return None


def in_tf32(cost: OpCost, kernel_names: str) -> OpCost:
    """Mark a float32 matmul as tf32, if its kernels ran on the tensor cores."""
    if cost.flops and cost.dtype == "float32" and TF32_KERNEL.search(kernel_names):
        return dataclasses.replace(cost, dtype="tf32")
    return cost


def _count(op: Any, name: str, op_class: str, values: list[Any]) -> OpCost:
    schema = op._schema.arguments
    args = [value for value, argument in zip(values, schema, strict=True) if not argument.kwarg_only]
    named = {argument.name: value for value, argument in zip(values, schema, strict=True) if argument.kwarg_only}
    outs = {argument.name for argument in schema if argument.is_out}
    result = None if name == "_local_scalar_dense" else op(*args, **named)
    written = tensors(result)
    read = rules.read_by(name, tensors((args, [value for key, value in named.items() if key not in outs])))
    rule = rules.RULES.get(name.removesuffix("_"))
    if op_class == "attention" and rule:  # the others are placeholders, which the meta kernel sizes in full
        written = written[:1]
    nbytes = [storage.stored_bytes(x) for x in read]
    if op_class == "lookup" and written and name.endswith(("_", "_impl")):  # only the rows that it names
        written = read[-1:]
        nbytes = nbytes[-1:]
    elif op_class == "lookup" and written:  # every index may name the same row
        nbytes = []
    elif name == "convolution" and not args[6]:  # a stride beyond the kernel skips a part of the input
        for size, stride in zip(args[1].shape[2:], args[3], strict=False):
            nbytes[0] = nbytes[0] * min(size, stride) // stride

    weights = {}
    weight = rules.weight_of(name, args)
    if weight is not None:
        weights["weight"] = storage.stored_bytes(weight)
    return OpCost(
        op=name,
        dtype=storage.format_of(name, [], read + written),
        flops=rule(args, result) if rule else 0,
        masked_flops=rules.masked_flops(op, name, args, named),
        weights=weights,
        activation_bytes=sum(nbytes) + sum(map(storage.stored_bytes, written)) - sum(weights.values()),
        dims=rules.dims_of(name, args, result),
        op_class=op_class,
        details=_details(name, args),
    )


def _details(name: str, args: list[Any]) -> dict[str, object]:
    if name == "convolution":
        return {"channels_last": any(x.dim() > 3 and x.stride(1) == 1 and not x.is_contiguous() for x in args[:2])}
    if name != "copy_":
        return {}
    to, source = args[:2]
    if torch.is_tensor(source) and source.dtype != to.dtype:
        return {"converts": " to ".join(storage.format_of("", [], [x]) for x in (source, to))}
    return {}


def _arguments(op: Any, recorded: Recorded, dtype_around: str) -> list[Any]:
    columns = [recorded.dims, *map(recorded.column, ("input strides", "input type", "concrete inputs"))]
    values = []
    for argument, dims, strides, kind, text in zip(op._schema.arguments, *columns, strict=True):
        wanted = str(argument.real_type)
        value: Any
        if "List[" in wanted and "Tensor" in wanted:
            pairs = zip(dims, strides or [None] * len(dims), strict=True)
            value = [_tensor(shape, steps, getattr(torch, dtype_around)) for shape, steps in pairs]
        elif (dtype := dtype_of(kind)) is not None:
            if "Tensor" not in wanted:
                raise TypeError(argument.name)
            value = _tensor(dims, strides, dtype)
        elif "Device" in wanted:
            value = torch.device("meta")
        elif text and "ScalarType" in wanted:
            value = getattr(torch, SCALAR_TYPES[int(text)])
        elif text and not re.search("Layout|MemoryFormat", wanted):
            value = float(text) if text.lstrip("-") in ("inf", "nan") else ast.literal_eval(text)
        elif argument.has_default_value() or wanted.startswith("Optional"):
            value = argument.default_value
            if kind == "ScalarList" or (kind == "Scalar" and argument.name in ("dim", "dtype")):
                raise ValueError(argument.name)  # an older trace has no values, and this one shapes the result
        else:
            value = {"number": 1, "float": 0.0, "str": "none"}[wanted]
        values.append(value)
    return values


@functools.cache
def dtype_of(kind: str | None) -> torch.dtype | None:
    found = TYPES.get(kind or "") or getattr(torch, (kind or "").removeprefix("c10::").lower(), None)
    return found if isinstance(found, torch.dtype) else None


def _tensor(dims: list[int], strides: list[int] | None, dtype: torch.dtype) -> torch.Tensor:
    if strides and len(strides) == len(dims):
        return torch.empty_strided(dims, strides, dtype=dtype, device="meta")
    return torch.empty(dims, dtype=dtype, device="meta")
