"""Taps by hooks: every tensor that a submodule returns, and each input that its caller's own code computed."""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from workbench.backends.adapter import INPUT, ROOT, Arrays, Origin
from workbench.backends.dumps import renamed
from workbench.core import arrays

DECISION = "(a decision)"  # among a tensor's sources: integers or booleans that were computed from floats


def plain_name(path: str) -> str:
    """A module's or a weight's path, as it would be without torch.compile's wrappers."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def unwrapping(port: nn.Module, reference: nn.Module) -> dict[str, str]:
    """The renaming for a port that holds the whole model in a submodule, as torch's QuantWrapper does."""
    wanted = {plain_name(path) for path, _ in reference.named_modules()}

    def shared(part: nn.Module) -> int:
        return len(wanted.intersection(plain_name(path) for path, _ in part.named_modules()))

    outermost = [(path, part) for path, part in port.named_modules() if plain_name(path).count(".") < 2]
    path, _ = max(outermost, key=lambda found: shared(found[1]))  # of equals the first, which is the port itself
    return {plain_name(path): ""} if plain_name(path) else {}


@contextlib.contextmanager
def no_fast_path() -> Iterator[None]:
    """The fast path of torch's transformer skips its submodules, and drops padded places from its tensors."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


class Sources(TorchDispatchMode):
    """Follows every op, to know from which taps each tensor was computed."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.taps = WeakIdKeyDictionary()

    def of(self, x: torch.Tensor) -> frozenset[str]:
        return self.taps.get(x, frozenset())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        operands = arrays.tensors((args, kwargs))
        read = frozenset().union(*map(self.of, operands))
        results = arrays.tensors(result)
        if any(x.is_floating_point() and self.of(x) for x in operands) and _decides(op, results):
            read |= {DECISION}
        for x in results:
            self.taps[x] = read
            if hasattr(op, "_schema") and op._schema.is_mutable and x._base is not None:
                self.taps[x._base] = self.of(x._base) | read
        return result


def _decides(op: Any, results: list[torch.Tensor]) -> bool:
    """Pooling and fused attention give integers too, which nothing goes by."""
    if any(word in op.__name__ for word in ("pool", "attention", "_like", "new_", "rnn")):
        return False
    return any(not x.is_floating_point() and not x.is_complex() for x in results)


class Recorder:
    """With no `origins` it finds its own taps. Otherwise it takes those, and goes on from the values in `injected`."""

    def __init__(
        self,
        origins: Mapping[str, Origin] | None = None,
        injected: Arrays | None = None,
        sources: Sources | None = None,
    ) -> None:
        self.discovering = origins is None
        self.origins = dict(origins or {})
        self.injected = injected or {}
        self.sources = sources
        self.taps: Arrays = {}
        self.graph: dict[str, list[str]] = {}
        self._by_call = collections.defaultdict(list)
        for tap, origin in self.origins.items():
            self._by_call[origin.call].append(tap)
        self._calls: collections.Counter[str] = collections.Counter()
        self._running: list[tuple[str, list[tuple[torch.Tensor, torch.Tensor, int]]]] = []
        self._versions = WeakIdKeyDictionary()  # of the tensors that have been tapped
        self._copies = WeakIdKeyDictionary()  # of each tensor, with its version: a module may only pass one on
        self.watched: Collection[str] = ()  # the modules whose calls are kept in `calls`
        self.calls: list[tuple[str, nn.Module, torch.Tensor]] = []  # each one's tap, module and only input

    def run(
        self, module: nn.Module, call: Callable[[Any, Any], Any], args: Any, kwargs: Any, names: Mapping[str, str]
    ) -> None:
        """`call(args, kwargs)` runs `module`. `names` gives the reference's name for any of its submodules."""
        with contextlib.ExitStack() as stack:
            for path, part in module.named_modules():
                name = renamed(plain_name(path), names)
                if name and not isinstance(part, torch.jit.ScriptModule) and "_orig_mod" not in part._modules:
                    before = functools.partial(self._before, name)
                    stack.enter_context(part.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
                    stack.enter_context(part.register_forward_hook(functools.partial(self._after, name)))
            stack.enter_context(no_fast_path())
            stack.enter_context(self.sources or contextlib.nullcontext())
            args, kwargs = self._before(ROOT, module, args, kwargs)
            self._after(ROOT, module, args, call(args, kwargs))

    def _before(self, name: str, part: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        caller = self._running[-1][0] if self._running else ROOT
        swaps = self._visit(Origin(name, caller, is_input=True), dict(enumerate(args)) | kwargs)
        self._running.append((name, [(old, new, _version(new)) for old, new in swaps]))
        args, kwargs = _replaced((args, kwargs), swaps)
        if name in self.watched and len(args) == 1 and not kwargs and torch.is_tensor(args[0]):
            tap = f"{name} #{self._calls[name] + 1}" if self._calls[name] else name
            self.calls.append((tap, part, args[0].clone()))
        return args, kwargs

    def _after(self, name: str, _: nn.Module, __: Any, output: Any) -> Any:
        for old, new, version in self._running.pop()[1]:
            if _version(new) != version:  # the module wrote to its input, and the caller may count on that
                old.copy_(new)
        return _replaced(output, self._visit(Origin(name, name), output))

    def _visit(self, origin: Origin, tree: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Record this call's taps, and give each injected tensor with what takes its place."""
        call = origin.module + INPUT if origin.is_input else origin.module
        self._calls[call] += 1
        if self._calls[call] > 1:
            call += f" #{self._calls[call]}"
        tensors = {path: x for path, x in arrays.leaves(tree).items() if torch.is_tensor(x) and x.numel()}
        floats = [path for path, x in tensors.items() if x.is_floating_point() or x.is_quantized]
        first = next(iter(floats or tensors), "")
        if self.discovering:
            self._discover(origin._replace(call=call), tensors, first)

        swaps = []
        for tap in self._by_call[call]:
            x = tensors.get(self.origins[tap].path)
            if x is None and tap == call:  # the port returns, or is given, the same in another container
                x = tensors.get(first)
            if x is None:
                continue
            self.taps[tap] = self._host_copy(x)
            if tap in self.injected and self.injected[tap].shape == self.taps[tap].shape and not x.is_nested:
                swaps.append((x, torch.empty_like(x).copy_(torch.tensor(self.injected[tap]).reshape(x.shape))))
                if self.sources:
                    self.graph[tap] = list(self.sources.of(x))
                    self.sources.taps[swaps[-1][1]] = frozenset([tap])
        return swaps

    def _host_copy(self, x: torch.Tensor) -> np.ndarray:
        version, values = self._copies.get(x, (None, None))
        if version != _version(x) or x.is_inference():
            values = np.array(arrays.to_numpy(x), ndmin=1)
            self._copies[x] = (_version(x), values)
        return values

    def _discover(self, origin: Origin, tensors: Mapping[str, torch.Tensor], first: str) -> None:
        for path, x in tensors.items():
            # An output is tapped even if the module only passes it on, since its port may not.
            if origin.is_input and self._versions.get(x) == _version(x):
                continue
            self._versions[x] = _version(x)
            tap = origin.call if path == first else origin.call + path
            self.origins[tap] = origin._replace(path=path)
            self._by_call[origin.call].append(tap)


def _version(x: torch.Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _replaced(tree: Any, swaps: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
    new = {id(old): injected for old, injected in swaps}
    return arrays.map_tensors(lambda x: new.get(id(x), x), tree) if new else tree
