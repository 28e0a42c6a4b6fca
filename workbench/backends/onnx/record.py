"""Record the values of an ONNX port, and walk an ONNX reference node by node."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from workbench.backends.adapter import ROOT, Arrays, Origin, Visit
from workbench.backends.onnx import graphs, taps
from workbench.backends.recording import Value

ROUNDS = re.compile(r"Conv|Gemm|MatMul|LSTM|GRU|RNN|Attention|uantize|Integer|QLinear|Gather|Cast")


def values_of(model: Any, tensors: Arrays, names: Mapping[str, str]) -> list[Value]:
    """List a graph's activations. `names` has the reference's tap for any of them."""
    plain = taps.in_plain_layout(model, tensors)
    seen = graphs.after_quantising(model)  # its readers never see such a tensor itself
    values: dict[str, Value] = {}
    for name, node in graphs.activations(model).items():
        if name not in plain or (plain[name].dtype.kind != "f" and name not in names):
            continue
        x = plain.get(seen.get(name, name), plain[name])
        operands = [tensors[read] for read in node.input if read in tensors]
        is_plain = all(y.dtype == np.float32 or y.dtype.kind != "f" for y in (x, *operands))
        in_float32 = is_plain and name not in seen and not ROUNDS.search(node.op_type)
        data = np.ascontiguousarray(x, np.float32 if x.dtype == np.float16 else x.dtype)
        own = [names[name]] if name in names else []
        values[name] = Value(data, _title(node, name), own, taps.module_of(node), in_float32)
    return [value for name, value in values.items() if name not in seen.values() or value.taps]


def _title(node: Any, output: str) -> str:
    return node.name or f"the {node.op_type} of {output}"


class Walker:
    """Each node that the inputs reach is a graph of its own, with the constants that it reads."""

    def __init__(self, model: Any, load: Callable[[bytes], Any]) -> None:
        self.model = model
        self.load = load
        self.stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self.loaded: dict[int, Any] = {}

    def walk(self, feeds: Arrays, visit: Visit) -> None:
        known: dict[str, Any] = dict(feeds)
        live = graphs.activations(self.model)
        outputs = {y.name for y in self.model.graph.output}
        for i, node in enumerate(self.model.graph.node):
            reads = {name: known[name] for name in graphs.reads(node) if name in known}
            names = [name for name in node.output if name]
            if i not in self.loaded:
                self.loaded[i] = self.load(self._alone(node, reads, names))
            results = self.loaded[i].run(None, reads)
            for name, x in zip(names, results, strict=True):
                known[name] = x
                if name in live and isinstance(x, np.ndarray) and x.size and x.dtype.kind in "biuf":
                    module = taps.module_of(node) or _title(node, name)
                    origin = Origin(ROOT if name in outputs else module, module, path=name)
                    other = visit(name, origin, np.atleast_1d(x.astype(np.float32) if x.dtype == np.float16 else x))
                    known[name] = x if other is None else other.astype(x.dtype).reshape(x.shape)

    def _alone(self, node: Any, reads: Mapping[str, Any], outputs: list[str]) -> bytes:
        inputs = [_declared(name, x) for name, x in reads.items()]
        stored = [self.stored[name] for name in set(graphs.reads(node)) - reads.keys() if name in self.stored]
        graph = helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], stored)
        settings = {"ir_version": max(self.model.ir_version, 4), "functions": self.model.functions}
        return helper.make_model(graph, opset_imports=self.model.opset_import, **settings).SerializeToString()


def _declared(name: str, x: Any) -> Any:
    if isinstance(x, list):
        kind = helper.np_dtype_to_tensor_dtype(x[0].dtype) if x else onnx.TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, kind, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
