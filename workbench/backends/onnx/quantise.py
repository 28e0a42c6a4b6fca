"""An ONNX graph under a policy. onnxruntime's quantisers make the numbers; this only points them at the nodes."""

import copy
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter
from onnxruntime import quantization
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.transformers import float16, onnx_model

from workbench.backends import runtimes
from workbench.backends.emulation import Formats
from workbench.backends.onnx import calibrate, graphs, loading
from workbench.backends.onnx.calibrate import Reader
from workbench.core import formats, wording
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.host import files

KNOWN = (*runtimes.FLOATS, *runtimes.INTEGERS)
HALVES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}
QDQ = ("QuantizeLinear", "DequantizeLinear")
CONTRIB = "com.microsoft"
PER_CHANNEL_OPSET = 13
HALF_QDQ_OPSET = 19
INT8_PRODUCTS = 4  # MatMulNBits's accuracy_level


def quantise(model: Any, chosen: Formats, activations: str, int8_products: bool) -> tuple[Any, list[RunWarning]]:
    """Return a copy of a float32 graph with its matrices in the chosen formats, and where it falls short of them."""
    runtimes.require_formats(chosen, KNOWN, "onnxruntime")
    stored_as = {name: initializer for initializer, name in graphs.weight_names(model).items()}
    if _opset(model) < PER_CHANNEL_OPSET:
        model = version_converter.convert_version(model, PER_CHANNEL_OPSET)
    rewrite = _Rewrite(copy.deepcopy(model))
    working = "fp16" if activations == "fp16" else "float32"

    left = []
    for name, dtype in chosen.items():
        initializer = stored_as.get(name, "")
        kind = calibrate.kind_of(rewrite.readers.get(initializer, []))
        if dtype in HALVES and dtype != working and initializer:
            rewrite.narrow(initializer, HALVES[dtype])
        elif dtype in formats.WEIGHT_ONLY and kind in ("linear", "table"):
            rewrite.pack(initializer, formats.STORAGE[dtype][0], int8_products)
        elif isinstance(dtype, formats.Calibrated) and kind in ("linear", "convolution"):
            rewrite.mark(initializer, dtype.limit)
        elif dtype not in runtimes.FLOATS:
            left.append(name)
    model = rewrite.finished()
    if working == "fp16":
        model = _in_fp16(model)

    texts = []
    if left:
        texts.append(f"in the graph, no plain product or look-up reads {wording.some(left, 3)}, which stay in floats")
    if activations == "bf16":
        texts.append("onnxruntime has no kernels for bf16, so the graph stores that and computes in float32")
    return model, [RunWarning("fallback", text) for text in texts]


def save(model: Any, path: Path) -> None:
    if model.ByteSize() > loading.MAX_BYTES:
        raise WorkbenchError("the quantised graph is over the 2 GiB that an ONNX file can hold")
    files.write_atomic(path, model.SerializeToString())


def _weight_only_quantiser() -> Any:
    """Import it with a handler in place, since it would otherwise turn on logging for the whole process."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        from onnxruntime.quantization import matmul_nbits_quantizer
    finally:
        logging.root.removeHandler(handler)
    return matmul_nbits_quantizer


def _opset(model: Any) -> int:
    return next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def _in_fp16(model: Any) -> Any:
    blocked = list(float16.DEFAULT_OP_BLOCK_LIST)
    if _opset(model) < HALF_QDQ_OPSET:
        blocked += QDQ
    graph = onnx_model.OnnxModel(float16.convert_float_to_float16(model, keep_io_types=True, op_block_list=blocked))
    graph.topological_sort()  # the converter puts its casts last
    return graph.model


class _Rewrite:
    """Collects the nodes that replace each matrix's readers, and then swaps them in."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self.readers = calibrate.readers(model)
        self.first: list[Any] = []  # nodes that read only initializers
        self.replaced: dict[str, list[Any]] = {}  # by the old node's output
        self.ranges: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self.marked: list[str] = []

    def _add(self, name: str, values: np.ndarray) -> str:
        self.model.graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def _inputs_first(self, name: str) -> np.ndarray:
        values = numpy_helper.to_array(self.stored[name])
        return np.ascontiguousarray(values.T if self.readers[name][0].outputs_first else values)

    def _replace(self, old: Any, nodes: Sequence[Any]) -> None:
        """Keep the old node's name and notes, by which `check_port` finds its module."""
        for node in nodes:
            node.name = f"{old.name or old.output[0]}_{node.op_type}"
            node.metadata_props.extend(old.metadata_props)
        self.replaced[old.output[0]] = list(nodes)

    def narrow(self, name: str, dtype: Any) -> None:
        narrow = self._add(f"{name}_narrow", numpy_helper.to_array(self.stored[name]).astype(dtype))
        self.first.append(helper.make_node("Cast", [narrow], [name], f"{name}_Cast", to=TensorProto.FLOAT))

    def pack(self, name: str, bits: int, int8_products: bool) -> None:
        """Quantise a matrix in groups. A table and the head that is tied to it share the result."""
        values = self._inputs_first(name)
        nbits = _weight_only_quantiser()
        config = nbits.DefaultWeightOnlyQuantConfig(block_size=formats.GROUP, is_symmetric=False, bits=bits)
        packed, scales, zeros = nbits.DefaultWeightOnlyQuantizer(config).qbits_block_quant(values)
        constants = [self._add(f"{name}_scales", scales), self._add(f"{name}_zero_points", zeros)]
        rows = blocks = f"{name}_Q{bits}"
        kinds = {reader.kind for reader in self.readers[name]}
        self._add(rows, packed.reshape(len(packed), -1) if "table" in kinds else packed)
        if kinds == {"table", "linear"}:
            blocks = f"{rows}_blocks"
            shape = self._add(f"{blocks}_shape", np.array(packed.shape))
            self.first.append(helper.make_node("Reshape", [rows, shape], [blocks], f"{blocks}_Reshape"))

        layout: dict[str, Any] = {"domain": CONTRIB, "bits": bits, "block_size": formats.GROUP}
        sizes = {"K": values.shape[0], "N": values.shape[1]}
        if int8_products:
            sizes["accuracy_level"] = INT8_PRODUCTS
        for node, kind, _ in self.readers[name]:
            if kind == "table":
                operands = [rows, node.input[1], *constants]
                axes = {"gather_axis": 0, "quantize_axis": 1}
                self._replace(node, [helper.make_node("GatherBlockQuantized", operands, node.output, **layout | axes)])
            else:
                self._replace(node, _product(node, "MatMulNBits", [node.input[0], blocks, *constants], layout | sizes))

    def mark(self, name: str, limit: float) -> None:
        """Mark a matrix's products for the static quantiser, and give their inputs the calibrated range."""
        readers: list[Reader] = self.readers[name]
        matrix = name if readers[0].kind == "convolution" else self._add(f"{name}_in_out", self._inputs_first(name))
        for node, kind, _ in readers:
            # The quantiser rounds a tensor for all its readers, such as a residual, so the product gets its own.
            operand = f"{node.output[0]}_operand"
            if kind == "convolution":
                product = [helper.make_node("Conv", [operand, *node.input[1:]], node.output)]
                product[0].attribute.extend(node.attribute)
            else:
                product = _product(node, "MatMul", [operand, matrix], {})
            self._replace(node, [helper.make_node("Identity", [node.input[0]], [operand]), *product])
            self.model.graph.value_info.append(helper.make_tensor_value_info(operand, TensorProto.FLOAT, None))
            self.ranges[operand] = (np.array(-limit, np.float32), np.array(limit, np.float32))
            self.marked.append(product[0].name)

    def finished(self) -> Any:
        graph = self.model.graph
        nodes = [new for old in graph.node for new in self.replaced.get(old.output[0], [old])]
        _keep_only(graph, copy.deepcopy(_needed([*self.first, *nodes], [y.name for y in graph.output])))
        domains = {entry.domain for entry in self.model.opset_import}
        if CONTRIB not in domains and any(node.domain == CONTRIB for node in graph.node):
            self.model.opset_import.append(helper.make_opsetid(CONTRIB, 1))
        return _statically_quantised(self.model, self.marked, self.ranges) if self.marked else self.model


def _product(old: Any, op: str, operands: Sequence[str], attributes: Mapping[str, Any]) -> list[Any]:
    """Return the nodes that stand for a MatMul, or for a Gemm with its bias."""
    if len(old.input) < 3 or not old.input[2]:
        return [helper.make_node(op, operands, old.output, **attributes)]
    product = f"{old.output[0]}_product"
    bias = helper.make_node("Add", [product, old.input[2]], old.output)
    return [helper.make_node(op, operands, [product], **attributes), bias]


def _needed(nodes: Sequence[Any], outputs: Iterable[str]) -> list[Any]:
    wanted = set(outputs)
    kept = []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(graphs.reads(node))
            kept.append(node)
    return kept[::-1]


def _keep_only(graph: Any, nodes: Sequence[Any]) -> None:
    """Give a graph those nodes, and drop the initializers that they no longer read."""
    del graph.node[:]
    graph.node.extend(nodes)
    made = {name for node in nodes for name in node.output}
    read = {name for node in nodes for name in graphs.reads(node)} | {y.name for y in graph.output}
    dropped = {tensor.name for tensor in graph.initializer} - (read - made)
    for listed in (graph.initializer, graph.input, graph.value_info):
        for i in reversed([i for i, entry in enumerate(listed) if entry.name in dropped]):
            del listed[i]


def _statically_quantised(model: onnx.ModelProto, nodes: Sequence[str], ranges: Mapping[str, Any]) -> Any:
    """Put QuantizeLinear and DequantizeLinear on the products' operands alone.

    They are symmetric about 128, since signed weights saturate on an x86 CPU without VNNI.
    """
    ops = ["MatMul", "Conv"]
    symmetric = {"ActivationSymmetric": True, "WeightSymmetric": True}
    quantiser = quantization.QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=False,
        weight_qType=quantization.QuantType.QUInt8,
        activation_qType=quantization.QuantType.QUInt8,
        tensors_range=TensorsData(quantization.CalibrationMethod.MinMax, dict(ranges)),
        nodes_to_quantize=list(nodes),
        nodes_to_exclude=[],
        op_types_to_quantize=ops,
        extra_options=symmetric | {"QuantizeBias": False, "OpTypesToExcludeOutputQuantization": ops},
    )
    quantiser.quantize_model()
    quantiser.model.topological_sort()
    _inherit_notes(quantiser.model.model.graph)
    return quantiser.model.model


def _inherit_notes(graph: Any) -> None:
    """Put each new node in the module of its product. Otherwise its input would seem to leave that module."""
    reader: dict[str, Any] = {}
    for node in reversed(graph.node):
        if node.op_type in QDQ and not node.metadata_props and node.output[0] in reader:
            node.metadata_props.extend(reader[node.output[0]].metadata_props)
        reader |= dict.fromkeys(node.input, node)
