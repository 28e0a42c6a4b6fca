"""Taps by hooks: the first float tensor that goes into and comes out of each submodule.

With every tap forced to the reference's value, what a tap then shows is the error of that module alone. An input is
tapped too where its parent's own code computed it, so that a fault between two modules is not lost.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from workbench import arrays, formats, hardware, localise
from workbench.accuracy import check_close
from workbench.devices.torch_session import float32_precision
from workbench.errors import WorkbenchError, one_line
from workbench.record import Row
from workbench.studies.your_model.subject import Subject

INPUT = " (input)"
ROOT = "(whole model)"
ROUNDING = {"bf16": 2.0**-8, "fp16": 2.0**-11, "float32": 4e-6}  # float32's allows for the order of sums
FACTOR = 6  # a module may be many ops, each of which rounds; the sound port rounds once


class Recorder:
    """With no `given` taps it finds its own. Otherwise it takes the same ones, and with `force` goes on from theirs."""

    def __init__(self, given: Mapping[str, np.ndarray] | None, force: bool) -> None:
        self.given, self.force = given, force
        self.taps: dict[str, np.ndarray] = {}
        self.calls: collections.Counter[str] = collections.Counter()
        self.seen: dict[int, tuple[Callable[[], Any], int]] = {}

    def visit(self, name: str, tree: Any) -> Any:
        """What takes the place of a module's inputs or outputs; None leaves them."""
        self.calls[name] += 1
        tap = name if self.calls[name] == 1 else f"{name} #{self.calls[name]}"
        x = next((x for x in arrays.tensors(tree) if torch.is_tensor(x) and x.is_floating_point() and x.numel()), None)
        if x is None:
            return None
        if self.given is None:
            # A module that passes its input on is still tapped: its port may not.
            if not (self._is_known(x) and name.endswith(INPUT)):
                self.taps[tap] = np.array(arrays.to_numpy(x), np.float32, ndmin=1)
        elif tap in self.given:
            self.taps[tap] = np.array(arrays.to_numpy(x), np.float32, ndmin=1)
            if self.force and self.given[tap].shape == self.taps[tap].shape:
                forced = torch.empty_like(x).copy_(torch.from_numpy(self.given[tap]).reshape(x.shape))
                # pytree keeps a library's own containers; the inner map reaches into dataclasses.
                return pytree.tree_map(functools.partial(arrays.map_tensors, lambda t: forced if t is x else t), tree)
        return None

    def _is_known(self, x: torch.Tensor) -> bool:
        """Is it an earlier tap, passed on unchanged?"""
        reference, version = self.seen.get(id(x), (lambda: None, -1))
        self.seen[id(x)] = (weakref.ref(x), x._version)
        return reference() is x and version == x._version


def tap(subject: Subject, given: Mapping[str, np.ndarray] | None = None, force: bool = True) -> dict[str, np.ndarray]:
    """Run once, and give the taps in execution order."""
    recorder, handles = Recorder(given, force), []

    def before(name: str, _: Any, args: Any, kwargs: Any) -> Any:
        return recorder.visit(name + INPUT, (args, kwargs))

    def after(name: str, _: Any, __: Any, output: Any) -> Any:
        return recorder.visit(name, output)

    inputs = pytree.tree_map_only(torch.Tensor, torch.clone, (subject.args, subject.kwargs))
    try:
        for name, module in subject.module.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                handles.append(
                    module.register_forward_pre_hook(functools.partial(before, name or ROOT), with_kwargs=True)
                )
                handles.append(module.register_forward_hook(functools.partial(after, name or ROOT)))
        with torch.no_grad(), float32_precision("float32"):
            subject(*inputs)
    except Exception as error:
        raise WorkbenchError(f"the model fails in {subject.name}: {one_line(error)}") from error
    finally:
        for handle in handles:
            handle.remove()
    return recorder.taps


def rows(reference: Subject, tested: Subject) -> list[Row]:
    """One for each tap, with the status `wrong` on a module that errs more than rounding explains."""
    expected = tap(reference)
    for name, again in tap(reference, expected, force=False).items():
        if not (np.array_equal(again, expected[name], equal_nan=True) or check_close(again, expected[name], 1e-3)):
            raise WorkbenchError(
                f"{name} differs between two calls: make its noise, or its state, an input of the model"
            )
    hardware.require_memory(6 * sum(x.nbytes for x in expected.values()), "the taps")
    rounded = {name: formats.round_to(x, tested.dtype) for name, x in expected.items()}
    device = next((x.device for x in arrays.tensors((tested.args, tested.kwargs))), "cpu")
    rounded_weights = reference.cast("", tested.dtype, device).cast("float32", "float32", device)
    return localise.localise(
        tap(tested, expected, force=False),
        expected,
        local=tap(tested, rounded),
        exact=tap(reference, rounded),
        sound={name: formats.round_to(x, tested.dtype) for name, x in tap(rounded_weights, rounded).items()},
        floor=ROUNDING[tested.dtype],
        factor=FACTOR,
    )
