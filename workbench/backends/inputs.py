"""What `inputs` and `data` mean, in every call: which part is the model's arguments, and which its labels."""

import inspect
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.backends import frameworks
from workbench.core import arrays, wording
from workbench.core.errors import WorkbenchError, require

LABEL_KEYS = ("labels", "label")
LABEL_PARAMETERS = (*LABEL_KEYS, "target", "targets", "y")
ANYTHING = inspect.signature(lambda *args, **kwargs: None)


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Parameters:
    """What a model can be called with."""

    def __init__(self, model: Any) -> None:
        self.is_graph = frameworks.is_onnx(model)
        signature = _of_graph(model) if self.is_graph else signature_of(model)
        self.signature = signature.replace(parameters=[x for x in signature.parameters.values() if x.name != "tap"])

    def arguments(self, inputs: Any) -> Arguments:
        """Read a tuple as positional arguments, and a dict as keywords, unless it is the model's one argument."""
        if isinstance(inputs, Arguments):
            return inputs
        if inputs is None:
            return Arguments((), {})
        if isinstance(inputs, list):  # as a loader gives
            return self.separate(inputs)[0]
        if isinstance(inputs, Mapping) and (self._are_keywords(inputs) or not self._binds(inputs)):
            return Arguments((), dict(inputs))
        return Arguments(tuple(inputs) if type(inputs) is tuple or self._binds_each(inputs) else (inputs,), {})

    def separate(self, batch: Any, key: Any = None, like: Arguments | None = None) -> tuple[Arguments, Any]:
        """Split a batch into arguments and labels. `key` says where those are; `like` is a call that the user made."""
        members = dict(batch) if isinstance(batch, Mapping) else arrays.children(batch) or {}
        if key is None:
            key = self._place_of_labels(batch, like)
        if key is None:
            return self.arguments(tuple(batch) if isinstance(batch, list) else batch), None
        if isinstance(key, int) and key < 0:
            key += len(members)
        if key not in members:
            raise WorkbenchError(f"labels={key!r} is no member of a batch, which has {wording.some(map(str, members))}")
        labels = members.pop(key)
        if isinstance(batch, Mapping):
            return self.arguments(members), labels
        rest = tuple(members.values())
        return self.arguments(rest[0] if len(rest) == 1 and isinstance(rest[0], Mapping) else rest), labels

    def _place_of_labels(self, batch: Any, like: Arguments | None) -> int | str | None:
        """Find labels that the model has not asked for, by a required parameter or by the user's own call."""
        if isinstance(batch, Mapping):
            asked = {*(like.kwargs if like else ()), *self._required()}
            return next((key for key in LABEL_KEYS if key in batch and key not in asked), None)
        if not isinstance(batch, tuple | list) or isinstance(batch, Arguments) or len(batch) < 2:
            return None
        last = len(batch) - 1
        if like is not None and len(like.args) in (last, len(batch)):
            return last if len(like.args) == last else None
        if last == 1 and isinstance(batch[0], Mapping) and self._are_keywords(batch[0]):
            return last
        try:
            *_, name = self.signature.bind_partial(*batch).arguments
        except TypeError:
            return last
        if self.signature.parameters[name].default is inspect.Parameter.empty:
            return None
        if name in LABEL_PARAMETERS:
            return last
        if isinstance(batch, list) and not ("mask" in name and _is_mask(batch[-1])):
            raise WorkbenchError(
                f"the last of each batch may be labels, or the model's {name}: "
                "give each batch as a tuple of the model's arguments, or as a dict"
            )
        return None

    def batches(self, data: Any) -> Iterator[Any]:
        """Iterate over `data`. One batch may stand for a list of one."""
        if arrays.is_tensor(data) or isinstance(data, Mapping | Arguments) or self._is_one_batch(data):
            return iter([data])
        if isinstance(data, str) or not (hasattr(data, "__iter__") or hasattr(data, "__getitem__")):
            kind = type(data).__name__
            raise WorkbenchError(f"data must be an iterable of batches, such as a list or a DataLoader, not {kind}")
        rest = iter(data)
        first = list(itertools.islice(rest, 1))
        if not first and rest is data:
            raise WorkbenchError("data has no batches; a generator can be read only once")
        return itertools.chain(first, rest)

    def _is_one_batch(self, data: Any) -> bool:
        """Tell a tuple of arguments from a tuple of batches, whose members are alike and each a whole call."""
        if not isinstance(data, tuple) or not data:
            return False
        kinds = {(type(x), len(getattr(x, "shape", ())), str(getattr(x, "dtype", ""))) for x in data}
        return len(kinds) > 1 or (arrays.is_tensor(data[0]) and not self._binds(data[0]))

    def _required(self) -> list[str]:
        named = [x for x in self.signature.parameters.values() if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        return [x.name for x in named if x.default is x.empty]

    def _are_keywords(self, inputs: Mapping[Any, Any]) -> bool:
        return self.is_graph or (all(isinstance(key, str) for key in inputs) and self._binds(**inputs))

    def _binds_each(self, inputs: Any) -> bool:
        """Tell whether a named tuple holds the arguments, and is not itself the only one."""
        return isinstance(inputs, tuple) and self._binds(*inputs)

    def _binds(self, /, *args: Any, **kwargs: Any) -> bool:
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True


def signature_of(model: Any) -> inspect.Signature:
    if frameworks.is_module(model):
        model = getattr(model, "_orig_mod", model).forward
    if hasattr(type(model), "schema"):  # TorchScript
        return _positional({x.name: x.has_default_value() for x in model.schema.arguments[1:]})
    try:
        return inspect.signature(model)
    except (TypeError, ValueError):  # a built-in function has none
        return ANYTHING


def _of_graph(path: Any) -> inspect.Signature:
    header = require("workbench.backends.onnx.loading", "onnxruntime").read_header(Path(path).expanduser())[0]
    names = [x.name for x in require("workbench.backends.onnx.graphs", "onnxruntime").inputs(header)]
    return _positional({name if name in LABEL_KEYS else f"input_{i}": False for i, name in enumerate(names)})


def _positional(are_optional: Mapping[str, bool]) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    defaults = {name: None if is_optional else inspect.Parameter.empty for name, is_optional in are_optional.items()}
    return inspect.Signature([inspect.Parameter(name, kind, default=x) for name, x in defaults.items()])


def _is_mask(x: Any) -> bool:
    return arrays.is_tensor(x) and len(x.shape) > 1 and len(np.unique(arrays.to_numpy(x))) <= 2
