"""What a model keeps between calls, be it a buffer, a queue or a cache. Each call's changes are noted, and undone.

So a call can be repeated, a timed sample starts from the state that was given, and two sides each carry their own.
"""

import collections
import contextlib
import dataclasses
import functools
import pickle
import random
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from workbench.backends import reach, seeding
from workbench.core.errors import require

ABSENT = object()
HOOKS = ("_forward_hooks", "_forward_pre_hooks")  # what a user's hook collects is no state of the model
MOST_ARRAY_BYTES = 1 << 24  # a larger numpy array is taken for a weight


class Copy:
    """The values that some memory held. Unlike any other object, two are the same if they are equal."""


@functools.singledispatch
def contents(owner: Any) -> dict[Hashable, Any]:
    """List what an object holds that a call could change. A back end registers its own types."""
    return {}


@functools.singledispatch
def put(owner: Any, key: Any, value: Any) -> None:
    """Give an object back one entry of its `contents`."""
    raise NotImplementedError


@contents.register(dict)
def _of_dict(owner: dict) -> dict[Hashable, Any]:
    return dict(dict.items(owner))


@put.register(dict)
def _in_dict(owner: dict, key: Any, value: Any) -> None:
    if value is not ABSENT:
        owner[key] = value
    elif key in owner:
        del owner[key]


@contents.register(list | set | collections.deque)
def _of_sequence(owner: Any) -> dict[Hashable, Any]:
    return {None: tuple(owner)}


@put.register(list | set | collections.deque)
def _in_sequence(owner: Any, _: None, items: tuple[Any, ...]) -> None:
    owner.clear()
    (owner.update if isinstance(owner, set) else owner.extend)(items)


@contents.register(types.FunctionType)
def _of_function(owner: types.FunctionType) -> dict[Hashable, Any]:
    return {name: value for name, value in reach.variables(owner) if name}


@put.register(types.FunctionType)
def _in_function(owner: types.FunctionType, name: str, value: Any) -> None:
    cells = dict(zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True))
    if name not in cells:
        put(owner.__globals__, name, value)
    elif value is not ABSENT:
        cells[name].cell_contents = value


@contents.register(np.ndarray)
def _of_array(owner: np.ndarray) -> dict[Hashable, Any]:
    is_state = owner.flags.writeable and not owner.dtype.hasobject and owner.nbytes <= MOST_ARRAY_BYTES
    return {None: owner.tobytes()} if is_state else {}


@put.register(np.ndarray)
def _in_array(owner: np.ndarray, _: None, values: bytes) -> None:
    owner[...] = np.frombuffer(values, owner.dtype).reshape(owner.shape)


@contents.register(np.random.Generator | np.random.RandomState | random.Random)
def _of_generator(owner: Any) -> dict[Hashable, Any]:
    return {None: pickle.dumps(getattr(owner, "bit_generator", owner).__getstate__())}


@put.register(np.random.Generator | np.random.RandomState | random.Random)
def _in_generator(owner: Any, _: None, state: bytes) -> None:
    getattr(owner, "bit_generator", owner).__setstate__(pickle.loads(state))


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if hasattr(type(a), "tensor_id"):  # ttnn hands a tensor back in a new wrapper
        return a.is_allocated() and b.is_allocated() and _place(a) == _place(b)
    if type(a) is tuple:
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, int | float | str | bytes | Copy) and a == b


def _place(x: Any) -> tuple[Any, ...]:
    return x.tensor_id if x.device() is None else x.buffer_address(), tuple(x.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Change:
    owner: Any
    key: Hashable
    before: Any
    after: Any


class Changes(dict[tuple[int, Hashable], Change]):
    """By the owner's id and the key."""

    def undo(self) -> None:
        for change in reversed(self.values()):
            put(change.owner, change.key, change.before)

    def redo(self) -> None:
        for change in self.values():
            put(change.owner, change.key, change.after)

    def then(self, later: "Changes") -> "Changes":
        joined = Changes(self)
        for place, change in later.items():
            joined[place] = dataclasses.replace(change, before=self[place].before) if place in self else change
        return joined


class Snapshot:
    def __init__(self, owners: Iterable[Any]) -> None:
        self.held: dict[int, tuple[Any, dict[Hashable, Any]]] = {}
        for owner in owners:
            self.add(owner)

    def add(self, owner: Any) -> None:
        if id(owner) not in self.held:
            self.held[id(owner)] = (owner, contents(owner))

    def changes(self) -> Changes:
        found = Changes()
        for owner, before in self.held.values():
            after = contents(owner)
            for key in before | after:
                old, new = before.get(key, ABSENT), after.get(key, ABSENT)
                if not _same(old, new):
                    found[id(owner), key] = Change(owner, key, old, new)
        return found


def held_by(model: object) -> list[Any]:
    if "torch" in sys.modules:
        _torch()  # which registers its types
    return [thing for _, thing in reach.walk(model, skip=HOOKS)]


@contextlib.contextmanager
def left_as_found(things: Iterable[Any]) -> Iterator[None]:
    """Afterwards, each of these containers, functions and objects holds what it held before."""
    snapshot = Snapshot(things)
    try:
        yield
    finally:
        snapshot.changes().undo()


@dataclasses.dataclass(frozen=True, eq=False)
class Tick:
    """One call's inputs, as the user gave them, and the call before it in an episode."""

    inputs: Any
    before: "Tick | None" = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass
class Call:
    """What one call did. It is filled in when the call ends."""

    changes: Changes = dataclasses.field(default_factory=Changes)
    is_from_inputs: Callable[[Any], bool] = lambda _: False  # of a tensor, where the framework shows that


class State:
    """The state of one model. Outside `call`, the model is as it was given."""

    def __init__(self, model: object) -> None:
        self.model = model
        self.written: set[int] = set()  # the addresses that its ops were seen to write to
        self.is_compiled = False
        self.has_changed = False
        self.draws_noise = False
        self._after: dict[Tick, Changes] = {}  # of the latest two ticks

    @contextlib.contextmanager
    def call(
        self, carried: Changes, inputs: Any = None, watch_ops: bool = True, watch_escapes: bool = False
    ) -> Iterator[Call]:
        """Wrap a call that starts from the `carried` changes, with the same noise as every other.

        Only `watch_ops` finds the tensors that it writes to, and that runs compiled code uncompiled.
        `watch_escapes` finds only those that it hands to other libraries, such as numpy.
        """
        call = Call()
        with contextlib.ExitStack() as stack:
            stack.callback(carried.undo)
            carried.redo()
            things = held_by(self.model)
            snapshot = Snapshot(things)
            stack.callback(self._end, call, snapshot)
            has_drawn = stack.enter_context(seeding.seeded(0, load_torch=False))
            watch = None
            if "torch" in sys.modules:
                watch = _torch().Watch(things, inputs, snapshot, self.written)
                stack.enter_context(watch.watching(watch_ops, watch_ops or watch_escapes))
                call.is_from_inputs = watch.is_from_inputs
            yield call
            self.draws_noise |= has_drawn() or bool(watch and watch.drew)
            self.is_compiled |= bool(watch and watch.met_compiled_code)

    def _end(self, call: Call, snapshot: Snapshot) -> None:
        call.changes = snapshot.changes()
        call.changes.undo()
        self.has_changed |= bool(call.changes)

    def before(self, tick: Tick, run: Callable[[Tick], object]) -> Changes:
        """Return what the earlier ticks leave. `run(tick)` calls the model on one of them, and ends in `keep`."""
        missing = []
        earlier = tick.before
        while earlier is not None and earlier not in self._after:
            missing.append(earlier)
            earlier = earlier.before
        for earlier in reversed(missing):
            run(earlier)
        return Changes() if tick.before is None else self._after[tick.before]

    def keep(self, tick: Tick, changes: Changes) -> None:
        """Note all that has changed by the end of a tick, for the next to start from."""
        self._after = {known: left for known, left in self._after.items() if known is tick.before} | {tick: changes}

    def reset_between_samples(self, rehearse: Callable[[Changes], Call]) -> Callable[[], None] | None:
        """Return what brings back the given state after a call, if anything has to. `rehearse` makes a watched call.

        What only the first call stores, and not from its inputs, is set-up, such as packed weights. That is kept.
        """
        first = rehearse(Changes())
        second = rehearse(first.changes).changes if first.changes else Changes()
        moving = {id(change.owner) for change in second.values()}

        def is_set_up(change: Change) -> bool:
            stored = held_by(change.after)
            is_stored_object = not isinstance(change.after, Copy | bytes)
            return is_stored_object and not any(id(x) in moving or first.is_from_inputs(x) for x in stored)

        set_up = Changes({at: x for at, x in first.changes.items() if at not in second and is_set_up(x)})
        state = Changes({at: x for at, x in first.changes.then(second).items() if at not in set_up})
        set_up.redo()
        if not state and not self.draws_noise:
            return None

        def reset() -> None:
            state.undo()
            if self.draws_noise:
                seeding.seed(0)

        reset()
        return reset


def _torch() -> Any:
    return require("workbench.backends.torch.watch", "torch")
