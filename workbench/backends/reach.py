"""What a module or a function holds: it names the weights, and shows where state may be."""

import collections
import contextlib
import functools
import queue
import sys
import types
from collections.abc import Collection, Iterator

from workbench.core.session import Session

ATOMS = (str, bytes, int, float, complex, type, types.ModuleType, types.NoneType, Session)
SEQUENCES = (list, tuple, set, frozenset, collections.deque)
# These are no part of a weight's name.
WRAPPERS = ("_modules", "_parameters", "_buffers", "_orig_mod", "_packed_params", "__wrapped__", "_fun")


def walk(root: object, skip: Collection[str] = ()) -> list[tuple[str, object]]:
    """Every object that `root` leads to, once, under its shortest dotted path. Members in `skip` are not followed."""
    found: dict[int, tuple[str, object]] = {}
    waiting = collections.deque([("", root)])
    while waiting:
        path, thing = waiting.popleft()
        if isinstance(thing, ATOMS) or id(thing) in found:
            continue
        found[id(thing)] = (path, thing)
        for name, member in _members(thing):
            if isinstance(member, ATOMS) or name in skip:
                continue
            if name in WRAPPERS or not name:
                waiting.appendleft((path, member))
            else:
                waiting.append((f"{path}.{name}".lstrip("."), member))
    return list(found.values())


def _members(thing: object) -> Iterator[tuple[str, object]]:
    if isinstance(thing, dict):
        yield from ((str(key), value) for key, value in list(dict.items(thing)))
    elif isinstance(thing, SEQUENCES):
        yield from ((str(index), value) for index, value in enumerate(thing))
    elif isinstance(thing, types.MethodType):
        yield "", thing.__func__
        yield "", thing.__self__
    elif isinstance(thing, functools.partial):
        yield from (("", part) for part in (thing.func, thing.args, thing.keywords))
    elif isinstance(thing, types.FunctionType):
        yield from variables(thing)
    elif _is_script_module(thing):  # its attributes live in C++
        yield from script_attributes(thing).items()
        yield from thing.named_children()  # type: ignore[attr-defined]
    elif _holds_models(thing) and isinstance(getattr(thing, "__dict__", None), dict):
        yield "", vars(thing)


def _holds_models(thing: object) -> bool:
    """Loggers, threads and the like do not, and lead to state that is not the model's."""
    package = str(type(thing).__module__).partition(".")[0]
    is_foreign = package in sys.stdlib_module_names or package in ("IPython", "ipykernel")
    return isinstance(thing, types.SimpleNamespace | queue.Queue) or not is_foreign


def variables(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            yield name, cell.cell_contents
    yield "", function.__defaults__
    yield "", getattr(function, "__wrapped__", None)
    if "site-packages" in code.co_filename or str(function.__module__).partition(".")[0] in sys.stdlib_module_names:
        return
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    for part in (code, *inner):
        yield from ((name, function.__globals__[name]) for name in part.co_names if name in function.__globals__)


def _is_script_module(thing: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, torch.jit.ScriptModule)


def script_attributes(module: object) -> dict[str, object]:
    torch = sys.modules["torch"]
    attributes = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
    return {name: value for name, value in attributes if not isinstance(value, torch.ScriptModule)}


def title(fn: object) -> str:
    """What to call the ops that belong to no submodule."""
    fn = getattr(fn, "__wrapped__", fn)
    name = getattr(fn, "original_name", None) or getattr(fn, "__name__", None) or type(fn).__name__
    return str(name).strip("<>")
