"""Where the shapes come from: YAML files, a torch module, or an ONNX file."""

import collections
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from workbench.backends import frameworks
from workbench.core.errors import WorkbenchError, require
from workbench.core.host import files, settings
from workbench.runner import factories
from workbench.runner.parameters import Live
from workbench.studies.conv_slices.shapes import Shape

Found = Iterator[tuple[str, Shape | None]]  # in running order; None for a transposed or a 3-D convolution


def read(source: str | None, warn: Callable[[str], object] = print) -> dict[str, Shape]:
    """Read the parameter `shapes`. By default it is every file in params/conv_shapes/."""
    if isinstance(source, Live):
        shapes = _distinct(_of_module(*source.value), warn)
    elif source and frameworks.is_onnx(source):
        shapes = _distinct(_of_graph(settings.find(source)), warn)
    elif source and ":" in source and not settings.find(source).exists():
        model, args, kwargs = factories.call_model(source, {}, {})
        shapes = _distinct(_of_module(model, kwargs or args), warn)
    else:
        paths = [settings.find(source)] if source else files.catalogue("params", "conv_shapes/*.yaml").values()
        shapes = _of_files(list(paths))
    if not shapes:
        raise WorkbenchError(f"{source or 'params/conv_shapes/'} has no shapes")
    return shapes


def _of_files(paths: Sequence[Path]) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for path in paths:
        for name, shape in files.read_data(path, dict[str | int, Shape]).items():
            if str(name) in shapes:
                raise WorkbenchError(f"{path}: another file already has a shape named {name}")
            shapes[str(name)] = shape
    return shapes


def _distinct(found: Found, warn: Callable[[str], object]) -> dict[str, Shape]:
    """Keep each shape once, under the name of its first use."""
    first: dict[str, Shape] = {}
    shapes = {}
    uses: collections.Counter[str] = collections.Counter()
    for name, shape in found:
        if shape is None:
            warn(f"{name} is not swept, since it is a transposed or a 3-D convolution")
        elif shape.dims in first:
            first[shape.dims].repeats += 1
        else:
            uses[name] += 1
            first[shape.dims] = shapes[name if uses[name] == 1 else f"{name}#{uses[name]}"] = shape
    return shapes


def _shape(x: Sequence[int], weight: Sequence[int], pads: Sequence[int], **fields: Any) -> Shape | None:
    """`x` has its channels first, and `pads` are before and after each axis. One axis is taken for the width."""
    if len(weight) > 4:
        return None
    is_line = len(weight) == 3
    size, kernel = ((1, *axes[2:]) if is_line else tuple(axes[2:]) for axes in (x, weight))
    for name in ("stride", "dilation"):
        fields[name] = (1, *fields[name]) if is_line else tuple(fields[name])
    fields |= {"height": size[0], "width": size[1], "k": kernel, "padding": (0, 0, *pads) if is_line else tuple(pads)}
    return Shape(batch=x[0], cin=x[1], cout=weight[0], **fields)


def _of_module(model: Any, inputs: Any) -> Found:
    from workbench.backends.torch import convolutions

    for name, (x, weight, bias, stride, padding, dilation, is_transposed, _, groups) in convolutions.calls(
        model, inputs
    ):
        axes = weight.ndim - 2
        pads = [side for side in (padding * axes)[:axes] for _ in range(2)]
        fields = {"stride": (stride * axes)[:axes], "dilation": (dilation * axes)[:axes], "groups": groups}
        yield name, None if is_transposed else _shape(x.shape, weight.shape, pads, bias=bias is not None, **fields)


def _of_graph(path: Path) -> Found:
    onnx = require("onnx", "onnxruntime")
    from workbench.backends.onnx import loading

    model = loading.read_header(path)[0]
    for value in model.graph.input:
        for batch in value.type.tensor_type.shape.dim[:1]:
            batch.dim_value = batch.dim_value or 1
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    sizes = {x.name: [axis.dim_value for axis in x.type.tensor_type.shape.dim] for x in values}
    sizes |= {x.name: list(x.dims) for x in graph.initializer}
    for node in graph.node:
        name = (node.name or node.output[0]).strip("/").removesuffix("/Conv").replace("/", ".")
        if node.op_type == "ConvTranspose":
            yield name, None
        elif node.op_type in ("Conv", "ConvInteger", "QLinearConv"):
            weight_at, bias_at = (3, 8) if node.op_type == "QLinearConv" else (1, 2)
            x, weight = (sizes.get(node.input[i]) for i in (0, weight_at))
            if not x or not weight or not all(x):
                raise WorkbenchError(
                    f"{path}: the size of the input of {name} is not known: "
                    "fix the free axes with python -m onnxruntime.tools.make_dynamic_shape_fixed"
                )
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            has_bias = node.op_type != "ConvInteger" and any(node.input[bias_at:])
            yield name, _of_node(x, weight, attributes, has_bias)


def _of_node(x: list[int], weight: list[int], attributes: dict[str, Any], has_bias: bool) -> Shape | None:
    axes = len(weight) - 2
    strides, dilations = (attributes.get(name, [1] * axes) for name in ("strides", "dilations"))
    ends = attributes.get("pads", [0] * 2 * axes)
    pads = []
    for i in range(axes):
        sides = [ends[i], ends[axes + i]]
        if attributes.get("auto_pad", b"").startswith(b"SAME"):
            reach = (x[2 + i] - 1) // strides[i] * strides[i] + dilations[i] * (weight[2 + i] - 1) + 1
            total = max(reach - x[2 + i], 0)
            sides = sorted([total // 2, total - total // 2], reverse=attributes["auto_pad"] == b"SAME_LOWER")
        pads += sides
    fields = {"stride": strides, "dilation": dilations, "groups": attributes.get("group", 1), "bias": has_bias}
    return _shape(x, weight, pads, **fields)
