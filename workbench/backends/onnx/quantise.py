"""An ONNX graph under a policy, written in the ops that its runtime has fast kernels for."""

import copy
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, numpy_helper, version_converter
from onnxruntime.transformers import float16, onnx_model

from workbench.backends import runtimes
from workbench.backends.emulation import Formats
from workbench.backends.onnx import calibrate, graphs, int8, loading
from workbench.backends.onnx.rewriting import CONTRIB, Rewrite
from workbench.core import formats, wording
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.host import files

HALVES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}
QDQ = ("QuantizeLinear", "DequantizeLinear")
PER_CHANNEL_OPSET = 13
HALF_QDQ_OPSET = 19
INT8_PRODUCTS = 4  # MatMulNBits's accuracy_level


def prepared(model: Any) -> Any:
    """Return a copy in an opset that has a scale for each channel, whose nodes read their vectors directly."""
    is_old = _opset(model) < PER_CHANNEL_OPSET
    model = version_converter.convert_version(model, PER_CHANNEL_OPSET) if is_old else copy.deepcopy(model)
    vectors = {x.name: x.name for x in model.graph.initializer if len(x.dims) == 1}
    for node in model.graph.node:
        node.input[:] = [vectors.get(name, name) for name in node.input]
        if node.op_type == "Identity" and node.input[0] in vectors:  # an exporter stores equal ones once
            vectors[node.output[0]] = node.input[0]
    return model


def quantise(
    model: Any, chosen: Formats, activations: str, runtime: runtimes.Runtime, outputs: Mapping[str, formats.Calibrated]
) -> tuple[Any, list[RunWarning]]:
    """Return a copy of a prepared float32 graph in the chosen formats, and where it falls short of them.

    `outputs` has the scales of the convolutions' outputs, which only a CPU needs.
    """
    stored_as = {name: initializer for initializer, name in graphs.weight_names(model).items()}
    rewrite = Rewrite(copy.deepcopy(model))
    writer = int8.ForCpu(rewrite, outputs) if runtime == "cpu" else int8.ForTensorRT(rewrite)
    working = "fp16" if activations == "fp16" else "float32"

    left = []
    for name, dtype in chosen.items():
        initializer = stored_as.get(name, "")
        kind = calibrate.kind_of(rewrite.readers.get(initializer, []))
        if dtype in HALVES and dtype != working and initializer:
            _narrow(rewrite, initializer, HALVES[dtype])
        elif dtype in formats.WEIGHT_ONLY and kind in ("linear", "table"):
            _pack(rewrite, initializer, dtype)
        elif isinstance(dtype, formats.Calibrated) and kind != "other" and rewrite.has_stored_biases(initializer):
            writer.write(initializer, dtype)
        elif dtype not in runtimes.FLOATS:
            left.append(name)
    writer.finish()
    model = rewrite.finished()
    if working == "fp16":
        model = _in_fp16(model)

    texts = []
    if left:
        texts.append(f"in the graph, no plain matmul or look-up reads {wording.some(left, 3)}, which stay in floats")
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


def _narrow(rewrite: Rewrite, name: str, dtype: Any) -> None:
    narrow = rewrite.constant(f"{name}_narrow", numpy_helper.to_array(rewrite.stored[name]).astype(dtype))
    rewrite.derived(name, "Cast", narrow, to=TensorProto.FLOAT)


def _pack(rewrite: Rewrite, name: str, dtype: str) -> None:
    """Quantise a matrix in groups. A table and the head that is tied to it share the result."""
    values = np.ascontiguousarray(rewrite.outputs_first(name).T)
    bits = formats.STORAGE[dtype][0]
    nbits = _weight_only_quantiser()
    config = nbits.DefaultWeightOnlyQuantConfig(block_size=formats.GROUP, is_symmetric=False, bits=bits)
    packed, scales, zeros = nbits.DefaultWeightOnlyQuantizer(config).qbits_block_quant(values)
    constants = [rewrite.constant(f"{name}_scales", scales), rewrite.constant(f"{name}_zero_points", zeros)]
    kinds = {reader.kind for reader in rewrite.readers[name]}
    rows = blocks = rewrite.constant(f"{name}_Q{bits}", packed.reshape(len(packed), -1) if "table" in kinds else packed)
    if kinds == {"table", "linear"}:
        shape = rewrite.constant(f"{rows}_shape", np.array(packed.shape))
        blocks = rewrite.derived(f"{rows}_blocks", "Reshape", rows, shape)

    layout: dict[str, Any] = {"domain": CONTRIB, "bits": bits, "block_size": formats.GROUP}
    matmul = {"K": values.shape[0], "N": values.shape[1]}
    if isinstance(dtype, formats.Int8Products):
        matmul["accuracy_level"] = INT8_PRODUCTS
    for node, kind, _ in rewrite.readers[name]:
        new = rewrite.replace(node)
        if kind == "table":
            new.add("GatherBlockQuantized", rows, node.input[1], *constants, gather_axis=0, quantize_axis=1, **layout)
        else:
            new.add_bias(new.add("MatMulNBits", node.input[0], blocks, *constants, **layout | matmul))
