"""The work of a JAX function, from its jaxpr. The arrays that it closes over are its weights.

Nothing is computed but what a lookup's indices, a branch or a loop's end depend on.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from workbench.backends import reach, state
from workbench.backends.reads import Reads, Traffic, View
from workbench.core import arrays, formats
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.session import Session
from workbench.core.work import OpCost, Work

MOST_OPS = 2_000_000
CALLS = "jit pjit closed_call core_call custom_jvp_call custom_vjp_call custom_vjp_call_jaxpr checkpoint remat2".split()
SAME_VALUES = "convert_element_type copy copy_p stop_gradient device_put name sharding_constraint".split()
RESHAPES = ("reshape", "squeeze", "expand_dims", "broadcast_in_dim")
# These multiply no matrices, whatever they read. Nor does an op whose result has its operands' broadcast shape.
NO_MATMUL = ("reduce", "arg", "cum", "scatter", "gather", "dynamic", "concatenate", "pad", "split", "top_k", "slice")
OPAQUE = (
    *("callback", "ffi_call", "pallas", "custom", "cudnn", "attention", "shard_map", "pmap", "dot", "matmul", "fft"),
    *("cholesky", "solve", "svd", "eig", "qr", "lu", "householder"),
)


@dataclasses.dataclass(eq=False)
class Value:
    """An array of the program: `make(*values of parents)[index]` gives it, if that is ever needed."""

    aval: Any
    view: View | None = None
    array: Any = None
    make: Callable[..., Sequence[Any]] | None = None
    parents: Sequence["Value"] = ()
    index: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def nbytes(self) -> int:
        return _nbytes(self.aval)

    def compute(self) -> Any:
        waiting = [self]
        while waiting:  # no recursion: an unrolled loop makes a long chain
            value = waiting[-1]
            missing = [parent for parent in value.parents if parent.array is None]
            if value.array is None and missing:
                waiting += missing
                continue
            if value.array is None and value.make:
                value.array = value.make(*(parent.array for parent in value.parents))[value.index]
            waiting.pop()
        return self.array


def count_on(session: Session, fn: Callable[..., Any], inputs: Sequence[Any]) -> Work:
    inputs = arrays.map_tensors(session.upload, tuple(inputs))
    given = arrays.tensors(inputs)

    def on_tensors(*tensors: Any) -> list[Any]:
        source = iter(tensors)
        return jax.tree.leaves(fn(*arrays.map_tensors(lambda _: next(source), inputs)))

    held = reach.walk(fn)
    try:
        with state.left_as_found(thing for _, thing in held):
            traced = jax.make_jaxpr(on_tensors)(*given)
    except (TypeError, IndexError) as error:  # JAX's tracer errors are of these two kinds
        raise WorkbenchError(
            f"cannot count {reach.title(fn)} ({one_line(error, 200)}): the function must return arrays, and must not "
            "read their values, as numpy calls, `if` and shapes that depend on values do"
        ) from error

    walker = _Walker({id(thing): path for path, thing in held if arrays.is_tensor(thing)}, reach.title(fn))
    arguments = []
    for index, (x, aval) in enumerate(zip(given, traced.in_avals, strict=True)):
        arguments.append(Value(aval, View.whole(("input", index), "", x.shape, _nbytes(aval), is_input=True), x))
    outputs = walker.run(traced, arguments, "")
    return Work(
        walker.costs,
        input_bytes=walker.reads.input_bytes,
        output_bytes=sum(value.nbytes for value in outputs),
        uncounted=list(dict.fromkeys(walker.uncounted)),
        parameter_bytes=sum(weight.nbytes for weight in walker.weights.values()),
    )


class _Walker:
    def __init__(self, names: dict[int, str], title: str) -> None:
        self.names = names
        self.title = title
        self.weights: dict[int, Value] = {}
        self.reads = Reads()
        self.costs: list[OpCost] = []
        self.uncounted: list[str] = []

    def weight(self, array: Any, aval: Any) -> Value:
        source = getattr(array, "val", array)  # newer JAX wraps a numpy constant
        if id(source) not in self.weights:
            name = self.names.get(id(source), f"constant_{len(self.weights)}")
            view = View.whole(id(source), name, aval.shape, _nbytes(aval)) if aval.shape else None
            self.weights[id(source)] = Value(aval, view, array)
        return self.weights[id(source)]

    def run(self, closed: Any, arguments: Sequence[Value], scope: str) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, array in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            known[variable] = self.weight(array, variable.aval)

        def look_up(atom: Any) -> Value:
            return self.weight(atom.val, atom.aval) if isinstance(atom, core.Literal) else known[atom]

        for equation in _needed(jaxpr):
            inner_scope = ".".join(filter(None, [scope, *str(equation.source_info.name_stack).split("/")]))
            results = self.step(equation, [look_up(atom) for atom in equation.invars], inner_scope)
            known.update(zip(equation.outvars, results, strict=True))
        return [look_up(atom) for atom in jaxpr.outvars]

    def step(self, equation: Any, operands: list[Value], scope: str) -> list[Value]:
        op = equation.primitive.name
        params = equation.params
        if len(self.costs) > MOST_OPS:
            raise WorkbenchError(f"cannot count {self.title}: it runs over the limit of {MOST_OPS:,} ops")
        if op in CALLS:
            body = next(params[name] for name in ("jaxpr", "call_jaxpr", "fun_jaxpr") if name in params)
            return self.run(body, operands, scope)
        if op == "cond":
            return self.run(params["branches"][int(operands[0].compute())], operands[1:], scope)
        if op == "while":
            return self.loop(params, operands, scope)
        if op == "scan":
            return self.scan(equation, operands, scope)

        make = functools.partial(_bind, equation)
        results = [Value(y.aval, None, None, make, operands, index) for index, y in enumerate(equation.outvars)]
        if operands and operands[0].view and len(results) == 1:
            results[0].view = _view_of(op, params, operands[0].view, operands, results[0].shape)
        reads_memory = any(value.view for value in operands)
        is_free = any(value.view for value in results) or (op in RESHAPES and not reads_memory)
        if not is_free:
            self.record(equation, operands, results, scope)
        return results

    def loop(self, params: dict[str, Any], operands: list[Value], scope: str) -> list[Value]:
        first = params["cond_nconsts"]
        second = first + params["body_nconsts"]
        carried = operands[second:]
        while self.run(params["cond_jaxpr"], operands[:first] + carried, scope)[0].compute():
            carried = self.run(params["body_jaxpr"], operands[first:second] + carried, scope)
        return carried

    def scan(self, equation: Any, operands: list[Value], scope: str) -> list[Value]:
        params = equation.params
        first = params["num_consts"]
        second = first + params["num_carry"]
        carried = operands[first:second]
        steps = {}
        for step in range(params["length"])[:: -1 if params["reverse"] else 1]:
            rows = [_row(stacked, step) for stacked in operands[second:]]
            results = self.run(params["jaxpr"], operands[:first] + carried + rows, scope)
            carried = results[: len(carried)]
            steps[step] = results[len(carried) :]
        stacks = []
        for index, y in enumerate(equation.outvars[len(carried) :]):
            rows = [steps[step][index] for step in sorted(steps)]
            stacks.append(Value(y.aval, make=lambda *parts: [jax.numpy.stack(parts)], parents=rows))
        return carried + stacks

    def record(self, equation: Any, operands: list[Value], results: list[Value], scope: str) -> None:
        op = equation.primitive.name
        traffic = Traffic(activation_bytes=sum(value.nbytes for value in results))
        for index, value in enumerate(operands):
            is_table = op == "gather" and index == 0
            if value.view and is_table:
                self.reads.read(traffic, value.view, _picks(equation.params, value.shape, operands[1].compute()))
            elif value.view:
                self.reads.read(traffic, value.view)
            else:
                traffic.activation_bytes += results[0].nbytes if is_table else value.nbytes

        name = scope or next(iter(traffic.weights), "") or _source_line(equation) or self.title
        flops = _flops(op, equation.params, operands, results)
        if flops is None and _may_multiply(op, operands, results):
            self.uncounted.append(f"{op} in {name}")
        dtype = _format(operands[:2] if flops else results + operands)
        self.costs.append(traffic.cost(op, dtype, flops or 0, name=name))


def _needed(jaxpr: Any) -> list[Any]:
    """XLA drops what no output depends on."""
    wanted = {atom for atom in jaxpr.outvars if isinstance(atom, core.Var)}
    needed = []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or wanted.intersection(equation.outvars):
            needed.append(equation)
            wanted.update(atom for atom in equation.invars if isinstance(atom, core.Var))
    return needed[::-1]


def _bind(equation: Any, *values: Any) -> Sequence[Any]:
    result = equation.primitive.bind(*values, **equation.params)
    return result if equation.primitive.multiple_results else [result]


def _row(stacked: Value, step: int) -> Value:
    shape = stacked.shape[1:]
    view = stacked.view and stacked.view.sliced(0, range(step, step + 1)).reshaped(shape)
    return Value(stacked.aval.update(shape=shape), view, make=lambda x: [x[step]], parents=[stacked])


def _view_of(op: str, params: dict[str, Any], view: View, operands: list[Value], shape: tuple[int, ...]) -> View | None:
    """The result as a part of the weight or input `view`, if XLA can read it in place."""
    if op in SAME_VALUES:
        return view
    if op == "transpose":
        return view.transposed(params["permutation"])
    if op in RESHAPES and math.prod(shape) == math.prod(view.shape):
        return view.reshaped(shape)
    if op == "slice":
        steps = params["strides"] or [1] * len(shape)
        for axis, bounds in enumerate(zip(params["start_indices"], params["limit_indices"], steps, strict=True)):
            view = view.sliced(axis, range(*bounds))
        return view
    if op == "dynamic_slice":
        for axis, size in enumerate(shape):
            start = int(np.clip(operands[1 + axis].compute(), 0, view.shape[axis] - size))
            view = view.sliced(axis, range(start, start + size))
        return view
    return None


def _picks(params: dict[str, Any], shape: tuple[int, ...], indices: Any) -> dict[int, np.ndarray]:
    """A gather's indices, on each axis that it does not read whole."""
    numbers = params["dimension_numbers"]
    indices = np.asarray(indices)
    starts = dict(zip(numbers.start_index_map, np.moveaxis(indices, -1, 0), strict=True))
    grid = np.indices(indices.shape[:-1], sparse=True)
    for axis, of_indices in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        starts[axis] = grid[of_indices]
    windows = {axis: size for axis, size in enumerate(params["slice_sizes"]) if size < shape[axis]}
    picks = {}
    for (axis, size), steps in zip(windows.items(), np.indices(tuple(windows.values()), sparse=True), strict=True):
        picks[axis] = np.add.outer(np.clip(starts.get(axis, 0), 0, shape[axis] - size), steps)
    return picks


def _flops(op: str, params: dict[str, Any], operands: list[Value], results: list[Value]) -> int | None:
    if op == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        if not contracted:  # einsum's way to write an elementwise product
            return 0
        return 2 * math.prod(results[0].shape) * math.prod(operands[0].shape[axis] for axis in contracted)
    if op in ("ragged_dot", "ragged_dot_general") and len(operands[0].shape) == 2:
        return 2 * math.prod(operands[0].shape) * results[0].shape[-1]
    if op == "conv_general_dilated":
        x, kernel = operands
        inputs_axis, kernel_axis, outputs_axis = params["dimension_numbers"]
        taps = math.prod(kernel.shape) // kernel.shape[kernel_axis[0]]
        if math.prod(params["lhs_dilation"]) == 1:
            return 2 * math.prod(results[0].shape) * taps
        places = math.prod(x.shape) // x.shape[inputs_axis[1]]  # transposed: the zeros between them cost nothing
        return 2 * places * results[0].shape[outputs_axis[1]] * taps
    return None


def _may_multiply(op: str, operands: list[Value], results: list[Value]) -> bool:
    if any(word == op or (len(word) > 2 and word in op) for word in OPAQUE):
        return not op.startswith("debug")
    if op.startswith(NO_MATMUL) or op in RESHAPES or not results:
        return False
    matrices = [x for x in operands if x.view and not x.view.is_input and len(x.shape) > 1]
    return any(len(x.shape) != len(results[0].shape) for x in matrices)


def _source_line(equation: Any) -> str:
    traceback = equation.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if "site-packages" not in frame.file_name and frame.file_name != __file__:
            return f"{frame.function_name.rpartition('<locals>.')[2]}:{frame.line_num}"
    return ""


def _nbytes(aval: Any) -> int:
    if not hasattr(aval, "dtype"):  # a token
        return 0
    is_nibble = str(aval.dtype).removeprefix("u").startswith(("int4", "float4"))
    return math.prod(aval.shape) * aval.dtype.itemsize // (2 if is_nibble else 1)


def _format(values: list[Value]) -> str:
    """The widest, since the narrower operand is widened."""
    dtypes = [value.aval.dtype for value in values if hasattr(value.aval, "dtype")]
    floats = [dtype for dtype in dtypes if "float" in str(dtype)]
    name = str(max(floats or dtypes, key=lambda dtype: dtype.itemsize, default="float32"))
    return formats.ALIASES.get(name, name)
