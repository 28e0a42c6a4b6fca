"""Run a JAX function equation by equation, through `jit`, `scan` and loops, to record its values or replace them."""

import collections
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import ad_checkpoint
from jax.extend import core

from workbench.backends.adapter import Origin, Visit
from workbench.backends.recording import Value, place_of
from workbench.core import arrays

LARGE = 1 << 12  # values, from which a constant is taken for a weight
VIEWS = ("reshape", "squeeze", "broadcast_in_dim", "copy", "copy_p", "stop_gradient")
LIBRARIES = ("jax", "jaxlib", "flax", "equinox", "einops")


class Traced(NamedTuple):
    """An array, and the taps that it was computed from. A weight, and what comes from weights alone, has None."""

    array: Any
    sources: frozenset[str] | None


See = Callable[[Any, Traced], Traced]  # of an equation, and one of its results


def run(call: Callable[..., Any], inputs: Any, see: See) -> Any:
    """Return the result of `call(args, kwargs, tap)`. Its taps become equations called `name`."""
    tensors = arrays.tensors(inputs)

    def on_tensors(*given: Any) -> Any:
        source = iter(given)
        args, kwargs = arrays.map_tensors(lambda _: next(source), inputs)
        return call(args, kwargs, lambda name, x: ad_checkpoint.checkpoint_name(x, str(name)))

    with jax.disable_jit():  # which writes out each jit and each scan
        traced, shapes = jax.make_jaxpr(on_tensors, return_shape=True)(*tensors)
    results = _evaluate(traced, [Traced(x, frozenset()) for x in tensors], see)
    return jax.tree.unflatten(jax.tree.structure(shapes), [x.array for x in results])


def _evaluate(jaxpr: Any, args: Sequence[Traced], see: See) -> list[Traced]:
    constants = [Traced(x, None if np.size(x) > LARGE else frozenset()) for x in getattr(jaxpr, "consts", ())]
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *args), strict=True))

    def read(variables: Sequence[Any]) -> list[Traced]:
        return [Traced(x.val, None) if isinstance(x, core.Literal) else known[x] for x in variables]

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, _results(equation, read(equation.invars), see), strict=True))
    return read(jaxpr.outvars)


def _results(equation: Any, operands: list[Traced], see: See) -> list[Traced]:
    name, params = equation.primitive.name, equation.params
    if name == "cond":
        return _evaluate(params["branches"][int(operands[0].array)], operands[1:], see)
    if name == "while":
        tested, looped = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carried = operands[looped:]
        while _evaluate(params["cond_jaxpr"], operands[:tested] + carried, lambda _, x: x)[0].array:
            carried = _evaluate(params["body_jaxpr"], operands[tested:looped] + carried, see)
        return carried
    inner = params.get("call_jaxpr", params.get("jaxpr"))
    if inner is not None and name not in ("scan", "pallas_call") and not name.startswith("shard"):
        return _evaluate(inner, operands, see)

    made = equation.primitive.bind(*(x.array for x in operands), **params)
    sources = [x.sources for x in operands if x.sources is not None]
    joined = frozenset().union(*sources) if sources or not any(np.ndim(x.array) for x in operands) else None
    results = [Traced(y, joined) for y in (made if equation.primitive.multiple_results else [made])]
    if name in VIEWS:
        return results
    return [see(equation, y) if name == "name" or _is_activation(y) else y for y in results]


def _is_activation(y: Traced) -> bool:
    return y.sources is not None and jax.numpy.issubdtype(y.array.dtype, np.floating) and y.array.size > 1


def _lines_of(equation: Any) -> Iterator[str]:
    """Give the lines of the model's own code that made an equation, from the innermost on."""
    for frame in equation.source_info.traceback.frames if equation.source_info.traceback else ():
        parts = Path(frame.file_name).parts
        if Path(frame.file_name).is_relative_to(Path(__file__).parents[1]):
            return
        is_library = "site-packages" in parts and parts[parts.index("site-packages") + 1] in LIBRARIES
        if not is_library and not frame.file_name.endswith(("contextlib.py", "functools.py")):
            yield f"{parts[-1]}:{frame.line_num}"


def _host_copy(x: Any) -> np.ndarray:
    return np.array(arrays.to_numpy(x), ndmin=1, order="C")


def record(call: Callable[..., Any], inputs: Any, numbered: Callable[[str], str]) -> tuple[list[Value], Any]:
    """Return a call's values, and its result. `numbered` gives a tap's name for its next call."""
    values: list[Value] = []
    latest: dict[int, tuple[Any, Value]] = {}  # by an array's id, which the array keeps in use

    def see(equation: Any, y: Traced) -> Traced:
        if id(y.array) not in latest:
            values.append(Value(_host_copy(y.array), place_of(_lines_of(equation)) or equation.primitive.name))
            latest[id(y.array)] = (y.array, values[-1])
        if equation.primitive.name == "name":
            latest[id(y.array)][1].taps.append(numbered(equation.params["name"]))
        return y

    return values, run(call, inputs, see)


def walk(call: Callable[..., Any], inputs: Any, visit: Visit, graph: dict[str, list[str]], only_taps: bool) -> Any:
    """Give `visit` each tap, or else each equation, under its Flax module or its line. Return the result."""
    calls: collections.Counter[str] = collections.Counter()

    def see(equation: Any, y: Traced) -> Traced:
        if only_taps != (equation.primitive.name == "name"):
            return y
        scope = str(equation.source_info.name_stack).replace("/", ".").partition(".")[2]
        place = equation.params["name"] if only_taps else scope or next(_lines_of(equation), equation.primitive.name)
        calls[place] += 1
        tap = place if calls[place] == 1 else f"{place} #{calls[place]}"
        graph[tap] = list(y.sources or ())
        other = visit(tap, Origin(place, place), _host_copy(y.array))
        array = y.array if other is None else jax.numpy.asarray(other, y.array.dtype).reshape(y.array.shape)
        return Traced(array, frozenset([tap]))

    return run(call, inputs, see)
