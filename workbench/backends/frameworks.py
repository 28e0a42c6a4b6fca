"""Which framework a live object is written in, and which device it is on. No framework is imported to find out."""

import functools
import inspect
import itertools
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from workbench.backends import reach
from workbench.core import arrays

PACKAGES = {"ttnn": "ttnn", "jax": "jax", "jaxlib": "jax", "torch": "torch"}  # a port may use torch beside its own


def is_module(x: object) -> bool:
    """Tell whether it is a torch module. Many ttnn ports derive from that class too, and are none."""
    if not any(f"{kind.__module__}.{kind.__name__}" == "torch.nn.modules.module.Module" for kind in type(x).__mro__):
        return False
    return "ttnn" not in sys.modules or all(_package(type(thing)) != "ttnn" for _, thing in reach.walk(x))


def module_of(x: Any) -> Any:
    """Return the torch module that `x` is, or is a method of. A method that takes `tap` is a function."""
    if isinstance(x, functools.partial) and not arrays.tensors((x.args, x.keywords)):
        return module_of(x.func)
    if isinstance(x, types.MethodType) and is_module(x.__self__):
        return None if "tap" in inspect.signature(x).parameters else x.__self__
    return x if is_module(x) else None


def has_module(x: object) -> bool:
    return module_of(x) is not None


def bound_to(x: Any, module: Any) -> Any:
    """Return what is to `module` as `x` is to its own: the module, or the same method."""
    if isinstance(x, functools.partial):
        return functools.partial(bound_to(x.func, module), *x.args, **x.keywords)
    return types.MethodType(x.__func__, module) if isinstance(x, types.MethodType) else module


def runs_only_on_cpu(x: Any) -> bool:
    """Tell whether a module was quantised by torch's own tools, whose kernels are for CPUs alone."""
    if not has_module(x):
        return False
    parts = module_of(x).modules()
    names = (part._c.qualified_name if hasattr(part, "_c") else type(part).__module__ for part in parts)
    return any("torch.ao.nn." in name and ".quantized." in name for name in names)


def is_onnx(x: object) -> bool:
    return isinstance(x, str | os.PathLike) and os.fspath(x).lower().endswith(".onnx")


def is_ttnn_device(x: object) -> bool:
    return _package(type(x)) == "ttnn" and "Device" in type(x).__name__


def runnable(x: Any) -> Any:
    """Return the module of a program from torch.export, and anything else as it is."""
    return x.module() if type(x).__name__ == "ExportedProgram" else x


def same(model: object, port: object) -> bool:
    """Tell whether a port is the model itself: the same object, or the same file."""
    if is_onnx(model) and is_onnx(port):
        return os.path.realpath(os.path.expanduser(model)) == os.path.realpath(os.path.expanduser(port))  # type: ignore[call-overload]
    return model is port or (isinstance(model, types.MethodType) and model == port)


def title(x: object) -> str:
    """Name a model as its user would: by its class, its function or its file."""
    if isinstance(x, str | os.PathLike):
        return os.path.basename(x)
    if isinstance(x, functools.partial):
        return title(x.func)
    if isinstance(x, types.MethodType):
        return f"{title(x.__self__)}.{x.__name__}"
    return reach.title(getattr(x, "_orig_mod", x))


def of(model: object, inputs: object = ()) -> str | None:
    """Return the framework of a model. A function's is that of the tensors and packages that it uses, if any."""
    if has_module(model):
        return "torch"
    if is_onnx(model):
        return "onnxruntime"
    for used in (set(_packages_used(model)), {_package(type(x)) for x in arrays.tensors(inputs)}):
        for package, framework in PACKAGES.items():
            if package in used:
                return framework
    return None


def device_of(model: object, inputs: object, framework: str) -> Any:
    """Return where the weights, or else the inputs, already are: a device's name, an open ttnn device, or None."""
    if framework not in ("torch", "ttnn") or is_onnx(model):
        return None
    weights = itertools.islice(module_of(model).parameters(), 1) if has_module(model) else ()
    for thing in [*weights, *(thing for _, thing in reach.walk(model) + reach.walk(inputs))]:
        if framework == "ttnn" and is_ttnn_device(thing):
            return thing
        if arrays.is_tensor(thing) and _package(type(thing)) == framework:
            where = thing.device() if framework == "ttnn" else str(thing.device)  # type: ignore[attr-defined]
            if where is not None:
                return "cpu" if where == "meta" else where
    return "cpu" if framework == "torch" else None


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _packages_used(fn: object) -> Iterator[str]:
    for _, thing in reach.walk(fn):
        yield _package(type(thing))
        if isinstance(thing, types.FunctionType):
            yield str(thing.__module__).partition(".")[0]
            yield from thing.__code__.co_names  # what it imports itself
            for _, value in reach.variables(thing):
                if isinstance(value, types.ModuleType):
                    yield value.__name__.partition(".")[0]
