"""A torch model's boundaries: every tensor that a submodule returns, and each input that its caller's code computed."""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from workbench.backends import reach
from workbench.backends.adapter import DECISION, INPUT, ROOT, Origin
from workbench.backends.dumps import renamed
from workbench.backends.torch import modes, watch
from workbench.core import arrays

Visit = Callable[[str, Origin, torch.Tensor], torch.Tensor | None]  # it may return a tensor to go on from


def plain_name(path: str) -> str:
    """A module's or a weight's path, as it would be without torch.compile's wrappers."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def submodules(model: object, names: Mapping[str, str]) -> dict[nn.Module, str]:
    """Name the modules that take hooks, which TorchScript's do not. `names` gives the reference's name for any."""
    roots = modes.outermost(model)
    paths = {id(thing): path for path, thing in reach.walk(model)} if len(roots) > 1 else {}
    found = {}
    for root in roots:
        for path, part in root.named_modules(prefix=paths.get(id(root), "")):
            name = renamed(plain_name(path), names)
            if name and not isinstance(part, torch.jit.ScriptModule) and "_orig_mod" not in part._modules:
                found[part] = name
    return found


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
        self.graph: dict[str, list[str]] = {}

    def of(self, x: torch.Tensor) -> frozenset[str]:
        return self.taps.get(x, frozenset())

    def visit(self, tap: str, _: Origin, x: torch.Tensor) -> torch.Tensor:
        self.graph[tap] = list(self.of(x))
        marked = x.clone()
        self.taps[marked] = frozenset([tap])
        return marked

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        operands = watch.tensors((args, kwargs))
        read = frozenset().union(*map(self.of, operands))
        results = watch.tensors(result)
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


class Boundaries:
    """Gives `visit` the `known` taps of a call. With none known, it leaves out inputs that were tapped already."""

    def __init__(self, visit: Visit, known: Collection[str] | None = None) -> None:
        self.visit = visit
        self.known = known
        self._calls: collections.Counter[str] = collections.Counter()
        self._running: list[tuple[str, list[tuple[torch.Tensor, torch.Tensor, int]]]] = []
        self._versions = WeakIdKeyDictionary()  # of the tensors that have been tapped

    def run(self, call: Callable[[Any, Any], Any], modules: Mapping[nn.Module, str], args: Any, kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for part, name in modules.items():
                before = functools.partial(self._before, name)
                stack.enter_context(part.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
                stack.enter_context(part.register_forward_hook(functools.partial(self._after, name)))
            stack.enter_context(no_fast_path())
            args, kwargs = self._before(ROOT, None, args, kwargs)
            return self._after(ROOT, None, args, call(args, kwargs))

    def _before(self, name: str, _: object, args: Any, kwargs: Any) -> tuple[Any, Any]:
        caller = self._running[-1][0] if self._running else ROOT
        swaps = self._visit_all(Origin(name, caller, is_input=True), dict(enumerate(args)) | kwargs)
        self._running.append((name, [(old, new, version_of(new)) for old, new in swaps]))
        return _replaced((args, kwargs), swaps)

    def _after(self, name: str, _: object, __: Any, output: Any) -> Any:
        for old, new, version in self._running.pop()[1]:
            if version_of(new) != version:  # the module wrote to its input, and the caller may count on that
                old.copy_(new)
        return _replaced(output, self._visit_all(Origin(name, name), output))

    def _visit_all(self, origin: Origin, tree: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Visit this call's taps, and return each tensor that is replaced with what takes its place."""
        call = origin.module + INPUT if origin.is_input else origin.module
        self._calls[call] += 1
        if self._calls[call] > 1:
            call += f" #{self._calls[call]}"
        tensors = {path: x for path, x in arrays.leaves(tree).items() if torch.is_tensor(x) and x.numel()}
        floats = [path for path, x in tensors.items() if x.is_floating_point() or x.is_quantized]
        first = next(iter(floats or tensors), "")

        swaps = []
        for path, x in tensors.items():
            tap = call if path == first else call + path
            # An output is tapped even if the module only passes it on, since its port may not.
            is_new = not origin.is_input or self._versions.get(x) != version_of(x)
            if is_new if self.known is None else tap in self.known:
                self._versions[x] = version_of(x)
                new = self.visit(tap, origin._replace(path=path), x)
                if new is not None and not x.is_nested:
                    swaps.append((x, new))
        return swaps


def version_of(x: torch.Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _replaced(tree: Any, swaps: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
    new = {id(old): injected for old, injected in swaps}
    return arrays.map_tensors(lambda x: new.get(id(x), x), tree) if new else tree
