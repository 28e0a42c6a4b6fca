"""A torch module as a float32 ONNX graph whose matrices keep their parameters' names."""

import contextlib
import copy
import functools
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from workbench.backends import frameworks
from workbench.backends.adapter import output_name
from workbench.backends.torch import calibrate, emulate
from workbench.backends.torch.adapter import TorchAdapter
from workbench.backends.torch.calibrate import Inputs
from workbench.core import arrays
from workbench.core.errors import WorkbenchError, one_line, require


def to_onnx(reference: TorchAdapter, batches: Sequence[Inputs]) -> Any:
    """Export with a free first axis, and any other free that varies among the batches. Caches are left out."""
    optimizer = require("onnxscript.optimizer", "quantise")
    example = max(batches, key=_axes_over_one)  # the exporter fixes an axis of size 1
    outputs = _tensor_names(calibrate.run(reference, example), "output")
    inputs = _tensor_names(reference.on(*example).named_inputs(), "input")

    module = _exportable(reference.own_copy())
    args, kwargs = copy.deepcopy(example)
    try:
        with _quiet():
            shapes = _free_axes((args, kwargs), batches).dynamic_shapes(module, args, kwargs)
            names = {"input_names": inputs, "output_names": outputs}
            given = args if kwargs else (*args, {})  # or the exporter would take a last dict for the keywords
            program = torch.onnx.export(
                module, given, kwargs=kwargs, dynamic_shapes=shapes, optimize=False, verbose=False, **names
            )
    except Exception as error:
        raise WorkbenchError(f"torch cannot export the model: {one_line(error.__cause__ or error, 300)}") from error

    assert program
    matrices = {name: own for name, own in emulate.first_names(module).items() if module.get_parameter(own).ndim > 1}

    def should_fold(node: Any) -> bool | None:
        return False if any(x is not None and x.name in matrices for x in node.inputs) else None

    optimizer.optimize_ir(program.model, should_fold=should_fold)
    stored = program.model.graph.initializers
    for name in [name for name in stored if matrices.get(name, name) not in stored]:  # a tied weight's other name
        stored[name].name = matrices[name]
    for node in program.model.graph:  # it has the paths and the lines of the user's source, which should not ship
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)
    return program.model_proto


def _exportable(fn: Any) -> Any:
    """Return the module of a copy, whose `forward` is now that copy, and gives a tuple of tensors."""
    module = frameworks.module_of(fn)
    usual = module.forward
    called = usual if fn is module else fn

    @functools.wraps(called)
    def forward(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        module.forward = usual  # which a method may call
        try:
            return tuple(arrays.tensors(called(*args, **kwargs)))
        finally:
            module.forward = forward

    module.forward = forward
    return module


def _axes_over_one(inputs: Inputs) -> int:
    return sum(size > 1 for x in arrays.tensors(inputs) for size in x.shape)


def _tensor_names(tree: Any, prefix: str) -> list[str]:
    names = [output_name(path) for path, leaf in arrays.leaves(tree).items() if arrays.is_tensor(leaf)]
    return [name if name[:1].isalpha() else f"{prefix}_{name}".rstrip("_") for name in names]


def _free_axes(example: Inputs, batches: Sequence[Inputs]) -> Any:
    """Mark the axes that may be free. The exporter fixes any that the model's code does."""
    shapes = torch.export.ShapesCollection()
    by_path = [arrays.leaves(batch) for batch in batches]
    for path, x in arrays.leaves(example).items():
        if torch.is_tensor(x):
            seen = [batch[path].shape for batch in by_path if path in batch]
            varying = [axis for axis, sizes in enumerate(zip(*seen, strict=False)) if len(set(sizes)) > 1]
            shapes[x] = dict.fromkeys([0, *varying] if x.ndim else [], torch.export.Dim.AUTO)
    return shapes


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's remarks on its own workings."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
