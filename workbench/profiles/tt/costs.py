"""What an op of a profile must at least do, from the shapes, formats and memory that its own row gives.

Only tensors in DRAM count. Where the row does not say how much of a tensor is touched, the least is taken, so that
the floor stays a bound.
"""

import math
import re
from collections.abc import Sequence

from workbench.core.op_classes import OTHER, bare, class_of
from workbench.core.work import OpCost
from workbench.profiles.tt.ops_csv import Op, Program, Tensor


def has_stale_shapes(op: Op) -> bool:
    """The profiler describes a program once, and ttnn runs one elementwise program on tensors of any size.

    So a later call carries the first call's shapes. One that is much quicker than the first had smaller tensors.
    """
    program = op.program
    in_dram = any(tensor.in_dram for tensor in (*program.inputs, *program.outputs))
    return class_of(program.code) == "elementwise" and in_dram and op.device_ns < 0.8 * op.first_ns


def cost_of(program: Program) -> OpCost | None:
    """None where the op is unknown, or its row does not say enough."""
    op_class = class_of(program.code)
    name = bare(program.code)
    if op_class == OTHER or not program.inputs or not program.outputs:
        return None
    if op_class == "matmul":
        return None if "sparse" in name else _matmul(program)  # which blocks were active is not in the file
    if op_class == "convolution":
        return _convolution(program)
    if op_class == "attention" and name != "softmax":
        return None if "decode" in name else _attention(program)  # nor is the position in the cache
    return _cost(program, program.inputs[0].dtype, traffic=_traffic(program, op_class, name))


def _dram(tensors: Sequence[Tensor], most_values: float = math.inf) -> int:
    return int(sum(min(t.values, most_values) * t.value_bytes for t in tensors if t.in_dram))


def _cost(
    program: Program,
    dtype: str,
    traffic: int,
    flops: int = 0,
    weights: int = 0,
    dims: tuple[int, ...] = (),
) -> OpCost:
    return OpCost(
        op=program.code,
        dtype=dtype,
        flops=flops,
        weights={"weights": weights} if weights else {},
        activation_bytes=traffic,
        dims=dims,
        op_class=class_of(program.code),
        fidelity=program.fidelity or "LoFi",  # the fastest, where the row has none
    )


def _traffic(program: Program, op_class: str, name: str) -> int:
    first = program.inputs[0]
    result = program.outputs[0]
    if op_class == "lookup":  # every index may name the same row
        return _dram([result])
    if op_class == "collective":  # the other tensors are buffers, and the links are not modelled
        return _dram([first, result], min(first.values, result.values))
    if name.endswith("cache"):  # only the new rows are touched
        return _dram(program.inputs[1:2])
    if name == "fillpad":
        return 0
    if re.search("slice|partial|unpadding", name):
        return _dram([first, result], min(first.values, result.values))
    if name in ("move", "copy", "typecast", "accumulation"):  # a second input is where the result goes
        return _dram([first, result])
    if name.startswith("rotary"):  # its tables may be longer than the sequence
        return _dram([first, result])
    return _dram([*program.inputs, *program.outputs])


def _matmul(program: Program) -> OpCost | None:
    if len(program.inputs) < 2:
        return None
    x, weight = program.inputs[:2]
    result = program.outputs[0]
    transposed = program.attribute("transpose_a") in ("true", "1")
    k = x.padded[-2] if transposed else x.padded[-1]
    n = result.padded[-1]
    if not n:
        return None
    return _cost(
        program,
        weight.dtype,
        traffic=_dram([x, result]),
        flops=2 * result.values * k,
        weights=_dram([weight]),
        dims=(result.values // n, k, n),
    )


def _convolution(program: Program) -> OpCost | None:
    """The input has its halo and padded channels, so the matmuls are counted from the attributes."""
    window = re.search(r"window_hw=\D*(\d+)\D+(\d+)", program.attributes)
    channels = re.findall(r"\d+", program.attribute("input_tensor_shape") or "")
    if len(program.inputs) < 2 or not window or not channels:
        return None
    x, weight = program.inputs[:2]
    result = program.outputs[0]
    groups = program.attribute("groups") or "1"
    if not groups.isdecimal() or not int(groups):
        return None
    k = int(window[1]) * int(window[2]) * int(channels[-1]) // int(groups)
    dims = (math.prod(result.logical[:-1]), k, result.logical[-1])
    return _cost(program, weight.dtype, _dram([x, result]), 2 * math.prod(dims), _dram([weight]), dims)


def _attention(program: Program) -> OpCost | None:
    if len(program.inputs) < 2:
        return None
    q, k = program.inputs[:2]
    result = program.outputs[0]
    batch, heads, queries, width = q.padded
    keys = k.padded[-2]
    pairs = queries * keys
    read = program.inputs[:3]
    if program.attribute("is_causal") in ("true", "1"):
        pairs = queries * min(queries, keys) // 2
    if program.attribute("chunk_start_idx") or k.padded[0] != batch:  # the keys are some pages of a cache
        pairs = queries * queries // 2
        read = (q,)
    reach = program.attribute("sliding_window_size") or ""
    if reach.isdecimal() and int(reach):
        pairs = min(pairs, queries * min(int(reach), keys) // 2)
    if "windowed" in bare(program.code):  # the windows' lengths are not in the file
        return None
    flops = 2 * batch * heads * pairs * (width + result.padded[-1])
    return _cost(program, k.dtype, _dram([*read, result]), flops, dims=(queries, keys, width))
