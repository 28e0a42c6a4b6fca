"""Faults smaller than the rounding: another GELU, or another framework's epsilon.

Rounding hides them in any one value. Over a whole tap it does not, since two roundings differ on average by just what
the unrounded values do. So each module is run again on the port's input with each usual setting, and the nearest wins.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from workbench.backends.adapter import Arrays, Origin, Visit
from workbench.backends.torch.emulate import HALVES
from workbench.backends.torch.taps import plain_name
from workbench.core import arrays

Version = Callable[[torch.Tensor], torch.Tensor]
Call = tuple[str, nn.Module, torch.Tensor]  # a tap, its module and its input

EPSILON_NAMES = ("eps", "epsilon", "variance_epsilon")
EPSILONS = (1e-12, 1e-6, 1e-5, 1e-3)  # BERT's, Flax's, torch's and Keras's
GELUS: dict[str, Version] = {
    "the exact GELU": functional.gelu,
    "the tanh GELU": functools.partial(functional.gelu, approximate="tanh"),
    "the sigmoid GELU": lambda x: x * torch.sigmoid(1.702 * x),
}
NEARER = 3  # times, that another setting must be
LEAST_VALUES = 8  # more must agree with it than with the reference's
LEAST_SHIFT = 2e-6  # float32 kernels differ by less


def epsilon_name(part: nn.Module) -> str | None:
    return next((name for name in EPSILON_NAMES if isinstance(vars(part).get(name), float)), None)


def better_match(part: nn.Module, x: torch.Tensor, found: np.ndarray) -> str | None:
    """Say which other setting of `part` gives `found` from `x`, if one does so far better than its own."""
    half = next((dtype for dtype in HALVES if _holds(dtype, found)), None)
    if "gelu" in type(part).__name__.lower() and not list(part.parameters()):
        own, others = _gelus(part, x, half)
    elif name := epsilon_name(part):
        own, others = _epsilons(part, name, x, half)
    else:
        return None

    def misses(versions: list[torch.Tensor]) -> np.ndarray:
        rounded = (y.to(half or y.dtype) for y in versions)
        return min((np.abs(arrays.to_numpy(y) - found) for y in rounded), key=np.sum)

    if own[0].shape != found.shape:
        return None
    own_misses = misses(own)
    if not own_misses.sum() > LEAST_SHIFT * np.abs(found).sum():
        return None
    other_misses = {label: misses(versions()) for label, versions in others.items()}
    label = min(other_misses, key=lambda label: other_misses[label].sum())
    best = other_misses[label]
    gained = np.count_nonzero(best < own_misses) - np.count_nonzero(best > own_misses)
    if NEARER * best.sum() < own_misses.sum() and gained >= LEAST_VALUES:
        return f"its values are those of {label}"
    return None


def _holds(dtype: torch.dtype, values: np.ndarray) -> bool:
    x = torch.tensor(values)
    return torch.equal(x.to(dtype).to(x.dtype), x)


Versions = tuple[list[torch.Tensor], dict[str, Callable[[], list[torch.Tensor]]]]  # its own, and each other setting's


def _gelus(part: nn.Module, x: torch.Tensor, half: torch.dtype | None) -> Versions:
    def versions(gelu: Version) -> list[torch.Tensor]:
        return [gelu(x.to(dtype, copy=True)) for dtype in (x.dtype, half) if dtype]

    probe = torch.linspace(-4, 4, 64, device=x.device)
    same = min(GELUS, key=lambda label: float((GELUS[label](probe) - part.forward(probe.clone())).abs().max()))
    others = {f"{label}, not {same}": functools.partial(versions, GELUS[label]) for label in GELUS if label != same}
    return versions(part.forward) + versions(GELUS[same]), dict(others)


def _epsilons(part: nn.Module, name: str, x: torch.Tensor, half: torch.dtype | None) -> Versions:
    own = vars(part)[name]

    def versions(epsilon: float) -> list[torch.Tensor]:
        """Run it in float32, then with rounded weights, and then wholly in 16 bits."""
        with _setting(part, name, epsilon):
            found = [part.forward(x.clone())]
            for dtype in (x.dtype, half) if half else ():
                with _weights_through(part, half, dtype), contextlib.suppress(RuntimeError):
                    found.append(part.forward(x.to(dtype, copy=True)))
        return found

    others = {f"an epsilon of {e:g}, not {own:g}": functools.partial(versions, e) for e in EPSILONS if e != own}
    return versions(own), dict(others)


@contextlib.contextmanager
def _setting(part: nn.Module, name: str, value: Any) -> Iterator[None]:
    before = vars(part)[name]
    vars(part)[name] = value
    try:
        yield
    finally:
        vars(part)[name] = before


@contextlib.contextmanager
def _weights_through(part: nn.Module, half: Any, dtype: torch.dtype) -> Iterator[None]:
    before = [(x, x.data) for x in (*part.parameters(), *part.buffers()) if x.is_floating_point()]
    for x, values in before:
        x.data = values.to(half).to(dtype)
    try:
        yield
    finally:
        for x, values in before:
            x.data = values


def candidates(module: nn.Module) -> dict[str, nn.Module]:
    """Return the GELUs and the norms, by path."""
    found = {}
    for path, part in module.named_modules():
        has_matrix = any(x.ndim > 1 for x in part.parameters())
        is_gelu = "gelu" in type(part).__name__.lower()
        if not has_matrix and not isinstance(part, torch.jit.ScriptModule) and (is_gelu or epsilon_name(part)):
            found[path] = part
    return found


def calls_in(module: nn.Module, found: Arrays, walk: Callable[[Visit], None]) -> list[Call]:
    """List the calls of each candidate in `module`, while `walk` runs it on the port's values in `found`."""
    given: dict[str, tuple[nn.Module, torch.Tensor]] = {}
    calls = []

    def keep(path: str, part: nn.Module, args: Any, kwargs: Any) -> None:
        if len(args) == 1 and not kwargs and torch.is_tensor(args[0]):
            given[path] = (part, args[0].clone())

    def inject(tap: str, origin: Origin, x: np.ndarray) -> np.ndarray | None:
        if tap not in found or found[tap].shape != x.shape:
            return None
        if not origin.is_input and origin.module in given:
            calls.append((tap, *given.pop(origin.module)))
        return found[tap]

    parts = {plain_name(path): part for path, part in candidates(module).items()}
    if not parts.keys() & found.keys():
        return []
    with contextlib.ExitStack() as stack:
        for path, part in parts.items():
            stack.enter_context(part.register_forward_pre_hook(functools.partial(keep, path), with_kwargs=True))
        walk(inject)
    return calls


def judge(calls: list[Call], found: Arrays) -> dict[str, str]:
    """Return the reason for each tap that another setting explains."""
    reasons = {}
    for tap, part, x in calls:
        if tap in found and found[tap].dtype.kind == "f" and (reason := better_match(part, x, found[tap])):
            reasons[tap] = reason
    return reasons
