"""Watch a torch call: the memory that it writes to, what it computes from its inputs, and the noise that it draws."""

import contextlib
import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.backends import reach, state
from workbench.core import objects

ESCAPES = ("numpy", "data_ptr", "__dlpack__")  # through these, other code than torch's gets at a tensor's memory
NOT_NOISE = ("attention", "rnn", "lstm", "gru")  # tagged as random, for a dropout that inference leaves out
HALVES = (torch.bfloat16, torch.float16)


def address(x: object) -> int:
    """Return where a tensor's memory starts, which its views share; 0 if it has no plain memory."""
    is_plain = type(x) in (torch.Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_nested  # type: ignore[attr-defined]
    return x.untyped_storage().data_ptr() if is_plain else 0  # type: ignore[attr-defined]


def tensors(tree: Any) -> list[torch.Tensor]:
    """List the tensors among an op's arguments or results."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    members = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list | tuple) else ()
    return [x for member in members for x in tensors(member)]


def written_by(op: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    if not hasattr(op, "_schema"):
        return []
    if op._schema.name in ("aten::native_batch_norm", "aten::cudnn_batch_norm") and args[5]:  # they do not say so
        return tensors(args[3:5])
    written = []
    for index, argument in enumerate(op._schema.arguments if op._schema.is_mutable else ()):
        if argument.alias_info and argument.alias_info.is_write:
            written += tensors(args[index] if index < len(args) else kwargs.get(argument.name))
    return written


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Compiled code shows no ops, and calls no hooks."""
    with contextlib.ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def eager_noise() -> contextlib.AbstractContextManager[Any]:
    """Inside, code that is compiled draws its noise as eager code does."""
    return importlib.import_module("torch._inductor.config").patch(fallback_random=True)


class Watch(TorchDispatchMode):
    """Adds to `snapshot` and to `written` the memory of each tensor among `things`, before the call writes to it.

    Random numbers are drawn in float32 on the CPU, so that they are the same in any format and on any device.
    """

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch would import its compiler, which takes two seconds, only to turn it off. `uncompiled` does that."""
        return False

    def __init__(self, things: list[Any], inputs: Any, snapshot: state.Snapshot, written: set[int]) -> None:
        super().__init__()
        self.held = {address(x): x.untyped_storage() for x in things if address(x)}
        self.snapshot = snapshot
        self.written = written
        self.from_inputs = {address(x) for x in objects.named(inputs).values()} - {0}
        self.drew = False
        self.met_compiled_code = False
        self.generators: dict[int, torch.Generator] = {}
        for known in written & self.held.keys():
            snapshot.add(self.held[known])

    @contextlib.contextmanager
    def watching(self, ops: bool, escapes: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            for name in ESCAPES if escapes else ():
                stack.enter_context(mock.patch.object(torch.Tensor, name, self._saving(getattr(torch.Tensor, name))))
            if ops:
                stack.enter_context(uncompiled())
                stack.enter_context(self._noting_compiled_code())
                stack.enter_context(self)
            yield

    def _noting_compiled_code(self) -> contextlib.AbstractContextManager[Any]:
        """Every function from torch.compile asks for the stance as it is entered, wherever it is called from."""
        frames = sys.modules.get("torch._dynamo.eval_frame")
        if frames is None:
            return contextlib.nullcontext()
        ask = frames._callback_from_stance

        def asked(compiler: Any) -> Any:
            self.met_compiled_code |= bool(compiler)
            return ask(compiler)

        return mock.patch.object(frames, "_callback_from_stance", asked)

    def save(self, x: torch.Tensor) -> None:
        if address(x) in self.held:
            self.written.add(address(x))
            with torch._C._DisableTorchDispatch():
                self.snapshot.add(self.held[address(x)])

    def _saving(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def saved(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            self.save(x)
            return method(x, *args, **kwargs)

        return saved

    def is_from_inputs(self, x: object) -> bool:
        return address(x) in self.from_inputs

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for x in written_by(op, args, kwargs):
            self.save(x)
        result = self._draw(op, args, dict(kwargs)) if _is_random(op) and "out" not in kwargs else op(*args, **kwargs)
        if self.from_inputs:
            made = {address(x) for x in tensors(result)} - {0}
            if any(map(self.is_from_inputs, tensors((args, kwargs)))):
                self.from_inputs |= made
            else:  # the address may have been another tensor's
                self.from_inputs -= made
        return result

    def _draw(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.drew = True
        like = next(iter(tensors(args)), None)
        dtype = kwargs.get("dtype") or (None if like is None else like.dtype)
        device = kwargs.get("device") or ("cpu" if like is None else like.device)
        if torch.device(device).type == "meta":
            return op(*args, **kwargs)
        if kwargs.get("dtype") in HALVES:
            kwargs["dtype"] = torch.float32
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        if kwargs.get("generator") is not None:  # the model's own starts again from its seed
            seed = kwargs["generator"].initial_seed()
            kwargs["generator"] = self.generators.setdefault(seed, torch.Generator().manual_seed(seed))

        drawn = op(*(_on_host(x) if torch.is_tensor(x) else x for x in args), **kwargs)
        if op._schema.name.endswith("_"):
            return args[0].copy_(drawn)
        moved = tuple(x.to(device, dtype if x.is_floating_point() else None) for x in tensors(drawn))
        return moved[0] if torch.is_tensor(drawn) else moved


@functools.cache
def _is_random(op: Any) -> bool:
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    return is_tagged and op.namespace == "aten" and not any(word in op.__name__ for word in NOT_NOISE)


def _on_host(x: torch.Tensor) -> torch.Tensor:
    """Return a contiguous copy, since draws fill memory in its order."""
    dtype = torch.float32 if x.dtype in HALVES else x.dtype
    return x.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


# What a call can change in torch's own objects.


@dataclasses.dataclass(eq=False)
class _Values(state.Copy):
    data: torch.Tensor

    def __eq__(self, other: Any) -> bool:
        return torch.equal(self.data, other.data)


@dataclasses.dataclass(eq=False)
class _View(state.Copy):
    """Which memory a tensor looks at. Assigning to its `data` changes that, and is no op."""

    data: torch.Tensor

    def __eq__(self, other: Any) -> bool:
        return (address(self.data), self.data.shape) == (address(other.data), other.data.shape)


def _as_bytes(memory: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)


@state.contents.register(torch.UntypedStorage)
def _of_memory(owner: torch.UntypedStorage) -> dict[Hashable, Any]:
    return {None: _Values(_as_bytes(owner).clone())}


@state.put.register(torch.UntypedStorage)
def _in_memory(owner: torch.UntypedStorage, _: None, values: _Values) -> None:
    _as_bytes(owner)[: len(values.data)].copy_(values.data)


@state.contents.register(torch.Tensor)
def _of_tensor(owner: torch.Tensor) -> dict[Hashable, Any]:
    return {None: _View(owner.data)} if address(owner) else {}


@state.put.register(torch.Tensor)
def _in_tensor(owner: torch.Tensor, _: None, view: Any) -> None:
    if view is not state.ABSENT:
        owner.data = view.data


@state.contents.register(torch.Generator)
def _of_generator(owner: torch.Generator) -> dict[Hashable, Any]:
    return {None: _Values(owner.get_state())}


@state.put.register(torch.Generator)
def _in_generator(owner: torch.Generator, _: None, values: _Values) -> None:
    owner.set_state(values.data)


@state.contents.register(torch.jit.ScriptModule)
def _of_script(owner: torch.jit.ScriptModule) -> dict[Hashable, Any]:
    attributes = reach.script_attributes(owner).items()
    return {name: x for name, x in attributes if isinstance(x, torch.Tensor | int | float | None)}


@state.put.register(torch.jit.ScriptModule)
def _in_script(owner: torch.jit.ScriptModule, name: str, value: Any) -> None:
    owner._c.setattr(name, value)
