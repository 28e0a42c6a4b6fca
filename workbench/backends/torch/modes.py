"""Train and eval mode."""

import inspect

import torch
from torch import nn

from workbench.backends import reach


def outermost(model: object) -> list[nn.Module]:
    """List the modules that a model holds, without those that are part of another."""
    modules = [thing for _, thing in reach.walk(model) if isinstance(thing, nn.Module)]
    inner = {id(part) for module in modules for part in module.modules() if part is not module}
    return [module for module in modules if id(module) not in inner]


def is_training(module: nn.Module) -> bool:
    return getattr(module, "training", False)  # frozen TorchScript has no mode


def depends_on_mode(module: nn.Module) -> bool:
    """Tell whether any part that is in train mode has code that reads that."""
    return any(map(_reads_mode, {type(part) for part in module.modules() if is_training(part)}))


def _reads_mode(kind: type) -> bool:
    if issubclass(kind, torch.jit.ScriptModule):
        return True
    methods = [inspect.unwrap(x) for base in kind.__mro__ if base is not nn.Module for x in vars(base).values()]
    return any("training" in x.__code__.co_names for x in methods if inspect.isfunction(x))


def to_eval(module: nn.Module) -> None:
    try:
        module.eval()
    except NotImplementedError:  # an exported program's mode is fixed
        return
