"""Copies of a user's torch module, in another float type. The module itself is never changed or run."""

import contextlib
import copy
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from workbench.backends import reach
from workbench.backends.torch import watch
from workbench.core import arrays, objects
from workbench.core.host import hardware

Slot = tuple[nn.Module, str]  # a module, and the name of one of its tensors
MOST_WRAPPERS = 4
LEAST_BYTES = 1 << 18  # a smaller weight is simply copied
LEAST_TOTAL = 1 << 27  # and so is a smaller model


def shareable(module: nn.Module) -> list[torch.Tensor]:
    """List the tensors whose memory a copy shares: the weights of a large model, or all that its own graph may read."""
    held = [thing for _, thing in reach.walk(module)]
    plain = [x for x in held if watch.address(x)]
    if any(isinstance(thing, torch.cuda.CUDAGraph) for thing in held):
        return plain
    large = [x for x in plain if isinstance(x, nn.Parameter) and x.nbytes >= LEAST_BYTES]
    return large if sum(x.nbytes for x in large) >= LEAST_TOTAL else []


def unshare(module: nn.Module) -> None:
    for x in shareable(module):
        x.data = x.data.clone()


def require_memory(
    module: nn.Module, shared: Sequence[torch.Tensor], device: torch.device, dtype: torch.dtype | None, session: Any
) -> None:
    """Refuse a copy on `device` in `dtype` that would not fit. Shared weights that need no change take no room."""
    stays = {id(x) for x in shared if x.device == device and dtype in (None, x.dtype)}
    nbytes = sum(x.numel() * (dtype or x.dtype).itemsize for x in module.parameters() if id(x) not in stays)
    if device.type != "meta":
        free = session.free_bytes() if device.type == "cuda" else None
        hardware.require_memory(nbytes, f"a copy of {reach.title(module)}", free)


def duplicate(module: nn.Module, shared: Sequence[torch.Tensor] = ()) -> nn.Module:
    """Return a deep copy, in which the `shared` tensors have the original's memory.

    What cannot be copied, such as a lock or an open file, is shared too.
    """
    memo: dict[int, Any] = {
        id(x): nn.Parameter(x.data, x.requires_grad) if isinstance(x, nn.Parameter) else x.data for x in shared
    }
    for _, x in reach.walk(module):
        if isinstance(x, torch.Tensor) and not x.is_leaf:  # deepcopy refuses these, which weight_norm leaves
            memo.setdefault(id(x), x.detach().clone())
    try:
        twin = copy.deepcopy(module, dict(memo))
    except Exception:
        twin = copy.deepcopy(module, memo | _uncopyable(module, memo))
    twins = {id(old): new for old, new in zip(module.modules(), twin.modules(), strict=True)}
    for part in module.modules():
        for name, value in vars(part).items():
            if isinstance(value, types.FunctionType):
                vars(twins[id(part)])[name] = _rebound(value, twins)
    return twin


def _uncopyable(module: nn.Module, memo: dict[int, Any]) -> dict[int, Any]:
    shared = {}
    for part in module.modules():
        for name, value in vars(part).items():
            if name in ("_modules", "_parameters", "_buffers"):
                continue
            try:
                copy.deepcopy(value, memo | {id(other): other for other in module.modules()})
            except Exception:
                shared[id(value)] = value
    return shared


def _rebound(value: Any, twins: dict[int, nn.Module], depth: int = 0) -> Any:
    """deepcopy shares functions, so a lambda or a compiled forward would go on running the original's weights."""
    if id(value) in twins:
        return twins[id(value)]
    if isinstance(value, types.MethodType) and id(value.__self__) in twins:
        return types.MethodType(value.__func__, twins[id(value.__self__)])
    if not isinstance(value, types.FunctionType) or not value.__closure__ or depth == MOST_WRAPPERS:
        return value
    cells = list(value.__closure__)
    for i, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # an empty cell
            content = _rebound(cell.cell_contents, twins, depth + 1)
            if content is not cell.cell_contents:
                cells[i] = types.CellType(content)
    if all(new is old for new, old in zip(cells, value.__closure__, strict=True)):
        return value
    twin = types.FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, tuple(cells))
    twin.__kwdefaults__ = value.__kwdefaults__
    vars(twin).update({name: _rebound(item, twins, depth + 1) for name, item in vars(value).items()})
    return twin


def kept_on_host(inputs: Any) -> frozenset[str]:
    """Return the paths of the inputs that the user left on the host, beside others on a GPU."""
    given = {path: x for path, x in objects.named(inputs).items() if torch.is_tensor(x)}
    is_placed = any(x.is_cuda for x in given.values())
    return frozenset(path for path, x in given.items() if is_placed and x.is_cpu)


def converted(x: Any, dtype: torch.dtype) -> Any:
    """A float tensor in `dtype`. A mask's fill stays finite: -inf would turn a wholly masked row into NaN."""
    if not torch.is_tensor(x) or not x.is_floating_point() or x.dtype == dtype:
        return x
    if x.is_nested or x.is_meta or x.element_size() <= dtype.itemsize:
        return x.to(dtype)
    return torch.where(x.isinf(), x, x.clamp(min=torch.finfo(dtype).min)).to(dtype)


def cast_weights(module: nn.Module, dtype: torch.dtype) -> None:
    """Put the module's parameters in `dtype`, in place."""
    weights = {id(x) for x in module.parameters()}
    for part in module.modules():
        if isinstance(part, nn.modules.batchnorm._NormBase):  # its kernel wants statistics of its weights' type
            weights.update(map(id, part.buffers()))
    module._apply(lambda x: x.to(dtype) if id(x) in weights and x.is_floating_point() else x)


def cast_tables(module: nn.Module, dtype: torch.dtype, trial: Callable[[nn.Module], object]) -> list[str]:
    """Put in `dtype` those tables that the module cannot run without rounding, and return their names.

    Tables, such as rotary frequencies, are the buffers and plain tensors. They keep a wider type wherever `trial`
    runs without an error. Complex ones are never touched.
    """
    wide: dict[tuple[type, str], dict[Slot, torch.Tensor]] = {}
    for (part, name), x in tables(module).items():
        if x.is_floating_point() and x.element_size() > dtype.itemsize:
            wide.setdefault((type(part), name), {})[part, name] = x
        else:
            setattr(part, name, converted(x, dtype))
    if not wide or _runs(trial, module):
        return []

    for group in wide.values():
        _store({slot: converted(x, dtype) for slot, x in group.items()})
    paths = {part: path for path, part in module.named_modules()}
    lost = []
    for group in wide.values():
        changed = [slot for slot, x in group.items() if not torch.equal(converted(x, dtype).to(x.dtype), x)]
        if changed and not _keep_wide(module, group, dtype, trial):
            lost += [f"{paths[part]}.{name}".lstrip(".") for part, name in changed]
    return lost


def tables(module: nn.Module) -> dict[Slot, torch.Tensor]:
    found = {}
    for part in module.modules():
        plain = [(name, x) for name, x in vars(part).items() if torch.is_tensor(x)]
        for name, x in [*part.named_buffers(recurse=False), *plain]:
            found[part, name] = x
    return found


def move(module: nn.Module, device: Any) -> None:
    """Move a module that is elsewhere. One that is there already may keep some of its tensors on the host."""
    if next((x.device for x in module.parameters()), None) == torch.device(device):
        return
    module.to(device)
    _store({slot: x.to(device) for slot, x in tables(module).items() if x.device != torch.device(device)})
    for part in module.modules():
        for name, value in vars(part).items():
            is_users = type(value) in (list, tuple, dict) and name not in ("_parameters", "_buffers")
            if is_users and any(torch.is_tensor(x) and x.device != torch.device(device) for x in arrays.tensors(value)):
                vars(part)[name] = arrays.map_tensors(lambda x: x.to(device) if torch.is_tensor(x) else x, value)


def _store(tensors: dict[Slot, torch.Tensor]) -> None:
    for (part, name), x in tensors.items():
        setattr(part, name, x)


def _keep_wide(
    module: nn.Module, group: dict[Slot, torch.Tensor], dtype: torch.dtype, trial: Callable[[nn.Module], object]
) -> bool:
    """Try the tables in their own type, with whatever is computed from them narrowed where it meets weights."""
    narrow = functools.partial(arrays.map_tensors, functools.partial(converted, dtype=dtype))
    owners = [part for part, _ in group]
    if any(isinstance(inner, torch.jit.ScriptModule) for part in owners for inner in part.modules()):
        return False
    handles = []
    for part in owners:
        handles.append(part.register_forward_hook(lambda _, __, output: narrow(output)))
        for inner in part.modules():
            if inner is not part and any(True for _ in inner.parameters(recurse=False)):
                handles.append(inner.register_forward_pre_hook(lambda _, args: narrow(args)))
    _store(group)
    if _runs(trial, module):
        return True
    for handle in handles:
        handle.remove()
    _store({slot: converted(x, dtype) for slot, x in group.items()})
    return False


def _runs(trial: Callable[[nn.Module], object], module: nn.Module) -> bool:
    try:
        trial(module)
    except Exception:  # mixed types raise RuntimeError in torch's kernels, and anything in a user's checks
        return False
    return True
