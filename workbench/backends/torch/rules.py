"""The FLOPs of each torch op that multiplies matrices, and the part of a table that each lookup reads."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

Args = Sequence[Any]  # an op's arguments, in the order of its schema
Rule = Callable[[Args, Any], int]

FREE = ("_unsafe_view", "sym_size", "sym_stride", "sym_numel", "is_same_size", "_nested_tensor_size")
BLANK = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
# An op that is named like a matmul, and has no rule, is reported even if it reads no weight.
LIKE_A_MATMUL = re.compile(
    r"mm($|_)|matmul|conv(?!ert)|attention|rnn|lstm|gru|(?<![a-z])linear|dist$|linalg_|fft|solve"
)
# These multiply no matrices, whatever they read.
NO_MATMUL = re.compile(
    r"norm|copy|clone|cat$|stack|index|gather|scatter|embedding|pad|pool|upsample|softmax|repeat|flip|roll|tri[lu]$"
    r"|quantize|qparams|fill|_like$|^new_|prelu|where|take|sort|topk|cumsum|grid_sampler|dropout|to_dense|to_mkldnn"
    r"|^(add|mul|relu|add_relu|sigmoid|hardswish|leaky_relu|sum|mean|equal|nonzero|masked_select|_local_scalar_dense)_?$"
)


def tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@functools.cache
def is_composite(op: Any) -> bool:
    if not isinstance(op, torch._ops.OpOverload) or not torch._C._dispatch_has_kernel(op.name()):
        return False
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def read_by(name: str, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the operands whose values an op reads."""
    if name.endswith("_like") or name.startswith("new_"):  # they take only a shape
        return []
    if name in ("copy_", "fill_", "zero_", "index_put_", "index_copy_", "scatter_"):
        return operands[1:]
    return operands


def unpack(packed: object) -> list[torch.Tensor]:
    """The weights inside one of torch.ao's packed objects."""
    if isinstance(packed, torch.Tensor):
        return [packed]
    if isinstance(packed, list | tuple):
        return [tensor for part in packed for tensor in unpack(part)]
    if isinstance(packed, torch.ScriptObject):
        for method in ("unpack", "__getstate__"):
            if method in packed._method_names():  # type: ignore[attr-defined]
                return unpack(getattr(packed, method)())
    return []


def _rows(x: torch.Tensor) -> int:
    return x.numel() // max(x.size(-1), 1)


def _inner(x: torch.Tensor) -> int:
    return x.size(-1) * (2 if str(x.dtype).endswith("_x2") else 1)  # FP4 is packed in pairs


def _matmul(left: int) -> Rule:
    """Every value of the result is one row of the operand at `left` times one column."""

    def rule(args: Args, result: Any) -> int:
        a, b = args[left : left + 2]
        y = tensors(result)[0]
        if a.layout not in (torch.strided, torch._mkldnn):  # type: ignore[attr-defined]
            return 2 * a._nnz() * (b.size(-1) if b.dim() > 1 else 1)
        return 2 * y.numel() * _inner(a)

    return rule


def _through_matrices(first: int, last: int | None = None) -> Rule:
    """Each row of the input meets each matrix among those arguments once, as in a linear or a recurrent layer."""

    def rule(args: Args, _: Any) -> int:
        return 2 * _rows(args[0]) * sum(w.numel() for w in unpack(args[first:last]) if w.dim() == 2)

    return rule


def _packed_layers(args: Args, _: Any) -> int:
    packed = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, torch.ScriptObject)]
    return 2 * _rows(args[0]) * sum(w.numel() for w in unpack(packed) if w.dim() == 2)


def _convolution(args: Args, result: Any) -> int:
    transposed = args[6]
    return 2 * (args[0] if transposed else result).numel() * math.prod(args[1].shape[1:])


def _forward_convolution(args: Args, result: Any) -> int:
    weight = next(w for arg in args[1:] if isinstance(arg, torch.ScriptObject) for w in unpack(arg))
    return 2 * result.numel() * math.prod(weight.shape[1:])


def _plain_convolution(args: Args, result: Any) -> int:
    return 2 * result.numel() * math.prod(args[1].shape[1:])


def _transposed_convolution(args: Args, _: Any) -> int:
    return 2 * args[0].numel() * math.prod(unpack(args[1])[0].shape[1:])


def _attention(args: Args, _: Any) -> int:
    q, k, v = args[:3]  # [..., heads, rows, width]
    return 2 * _rows(q) * k.size(-2) * (q.size(-1) + v.size(-1))


def _fused_layer(args: Args, _: Any) -> int:
    """torch's fast path for self-attention, or for a whole encoder layer. A nested tensor has left its padding out."""
    x = args[0]
    lengths = [row.size(0) for row in x.unbind()] if x.is_nested else [x.size(1)] * x.size(0)
    matrices = [w for w in tensors(args[1:]) if not w.is_nested and w.dim() == 2 and w.is_floating_point()]
    width = x.size(-1)
    count = 2 if isinstance(args[1], torch.Tensor) else 4  # what follows them is a mask
    return sum(2 * n * sum(w.numel() for w in matrices[:count]) + 4 * n * n * width for n in lengths)


def _trilinear(args: Args, _: Any) -> int:
    shapes = []
    for operand, new_axes in zip(args[:3], args[3:6], strict=True):
        shape = list(operand.shape)
        for axis in sorted(new_axes):
            shape.insert(axis, 1)
        shapes.append(shape)
    return 2 * math.prod(map(max, *shapes))


def _grouped(args: Args, _: Any) -> int:
    a, b = args[:2]
    if a.dim() == 3 and b.dim() == 2:  # the groups share out b's columns
        return 2 * a.size(1) * b.numel()
    return 2 * _rows(a) * _inner(a) * b.size(-1)


def _named(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


# The matmuls of two operands, by the place of the left one.
LEFT = {
    **dict.fromkeys("mm bmm mv dot vdot matmul linear mkldnn_linear _linear_pointwise _mkl_linear".split(), 0),
    **dict.fromkeys("_int_mm _scaled_mm _scaled_mm_v2 _weight_int8pack_mm _dyn_quant_matmul_4bit".split(), 0),
    **dict.fromkeys("_weight_int4pack_mm _weight_int4pack_mm_for_cpu _sparse_mm".split(), 0),
    **dict.fromkeys("addmm baddbmm addmv _addmm_activation _sparse_addmm".split(), 1),
}
RULES: dict[str, Rule] = {
    **{name: _matmul(left) for name, left in LEFT.items()},
    "addbmm": lambda args, _: 2 * args[1].numel() * args[2].size(-1),
    **_named("_grouped_mm _scaled_grouped_mm", _grouped),
    "_trilinear": _trilinear,
    **_named("convolution _convolution convolution_overrideable", _convolution),
    **_named("cudnn_convolution cudnn_convolution_relu cudnn_convolution_add_relu", _plain_convolution),
    **_named("mkldnn_convolution _slow_conv2d_forward _convolution_pointwise", _plain_convolution),
    "conv_tbc": lambda args, result: 2 * result.numel() * args[1].size(0) * args[1].size(1),
    **_named("_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu", _attention),
    **_named("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention", _attention),
    **_named("_scaled_dot_product_fused_attention_overrideable flex_attention", _attention),
    **_named("_native_multi_head_attention _transformer_encoder_layer_fwd", _fused_layer),
    "mkldnn_rnn_layer": _through_matrices(1, 3),
    **_named("_cudnn_rnn miopen_rnn", _through_matrices(1, 2)),
}
# For the ops that take packed weights.
PACKED_RULES: dict[str, Rule] = {
    **_named("linear linear_relu linear_dynamic linear_relu_dynamic linear_leaky_relu linear_tanh", _packed_layers),
    **_named("linear_dynamic_fp16 linear_relu_dynamic_fp16 quantized_lstm quantized_gru", _packed_layers),
    **_named("quantized_lstm_cell_dynamic quantized_gru_cell_dynamic", _packed_layers),
    **_named("quantized_rnn_relu_cell_dynamic quantized_rnn_tanh_cell_dynamic", _packed_layers),
    **_named("conv1d conv2d conv3d conv1d_relu conv2d_relu conv3d_relu", _forward_convolution),
    **_named("conv1d_dynamic conv2d_dynamic conv3d_dynamic conv2d_add conv2d_add_relu", _forward_convolution),
    **_named("conv_transpose1d conv_transpose2d conv_transpose3d", _transposed_convolution),
}
# The gates of a cell whose matmuls are ops of their own.
RULES |= _named("_thnn_fused_lstm_cell _thnn_fused_gru_cell", lambda *_: 0)


def dims_of(name: str, args: Args, result: Any) -> tuple[int, ...]:
    """Return a matmul's M, K and N, or an attention's queries, keys and head width."""
    if name in LEFT and not args[LEFT[name]].is_nested and (y := tensors(result)[0]).dim() > 1:
        return (_rows(y), _inner(args[LEFT[name]]), y.size(-1))
    if RULES.get(name) is _attention and not args[0].is_nested:
        return (args[0].size(-2), args[1].size(-2), args[0].size(-1))
    return ()


def weight_of(name: str, args: Args) -> torch.Tensor | None:
    """Return the operand that is usually a matmul's weight, for a trace, which does not say."""
    if name in LEFT and "bmm" not in name:
        return args[LEFT[name] + 1]
    return args[1] if name in RULES and "conv" in name else None


def _by_name(op: Any, args: Args, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    names = [argument.name for argument in op._schema.arguments] if hasattr(op, "_schema") else []
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def mask_of(op: Any, name: str, args: Args, kwargs: Mapping[str, Any]) -> torch.Tensor | None:
    if RULES.get(name) is not _attention:
        return None
    given = _by_name(op, args, kwargs)
    return given.get("attn_mask", given.get("attn_bias"))


def masked_flops(op: Any, name: str, args: Args, kwargs: Mapping[str, Any]) -> int:
    """Return the FLOPs of the pairs that a causal attention hides."""
    if RULES.get(name) is not _attention or not _by_name(op, args, kwargs).get("is_causal") or args[0].is_nested:
        return 0
    queries, keys = args[0].size(-2), args[1].size(-2)
    square = min(queries, keys)
    seen = square * (square + 1) // 2 + (queries - square) * keys
    return _attention(args, None) * (queries * keys - seen) // max(queries * keys, 1)


ROW_LOOKUPS = """embedding _embedding_bag _embedding_bag_forward_only embedding_byte embedding_4bit
embedding_bag_byte embedding_bag_4bit""".split()


def picks(name: str, args: Args) -> dict[int, torch.Tensor]:
    """For a lookup in `args[0]`, its indices by axis. Any other op has none."""
    if name in ROW_LOOKUPS:
        return {0: args[1]}
    if name == "index_select" and args[0].dim():
        return {args[1] % args[0].dim(): args[2]}
    if name == "gather" and args[0].dim():
        index = args[2]
        grid = torch.meshgrid([torch.arange(size) for size in index.shape], indexing="ij")
        return dict(enumerate(grid)) | {args[1] % index.dim(): index}
    if name not in ("index", "_unsafe_index"):
        return {}
    found = {}
    axis = 0
    for index in args[1]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        for part in index.nonzero(as_tuple=True) if is_mask else [index]:
            if part is not None:
                found[axis] = part
            axis += 1
    return found
