"""Measure a CPU's read bandwidth and its matmul rates with onnxruntime, for a host that may have no torch."""

import functools
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime as ort

from workbench.backends import probing
from workbench.backends.onnx import providers
from workbench.core.session import Session

TYPES = {"float32": (np.float32, np.float32), "int8": (np.uint8, np.int8)}  # of the input, and of the weights
ROW_TIMES_MATRIX = """<ir_version: 7, opset_import: ["" : 13]>
    read (float[1, k] row, float[n, k] matrix) => (float[1, n] y) { y = Gemm <transB = 1> (row, matrix) }"""


def probe(session: Session, what: str) -> float | None:
    if what == "read":
        return _read_gbs(session)
    if what not in TYPES:
        return None

    def ms_of(side: int) -> float:
        x, weight = (np.ones((side, side), dtype) for dtype in TYPES[what])
        runtime = _load(session, providers.matmul_model(weight))
        return probing.best_ms([lambda: runtime.run(None, {"x": x})], 2 * probing.MATMUL_S)[0]

    return probing.matmul_tflops(session, ms_of)


def _read_gbs(session: Session) -> float:
    """The matrix is an input, since onnxruntime would hold several copies of a weight."""
    x = np.ones((probing.read_rows(session), probing.ROW), np.float32)
    pieces = probing.pieces(session, len(x))
    row = x[:1].copy()
    runtime = _load(session, onnx.parser.parse_model(ROW_TIMES_MATRIX).SerializeToString())
    reads = [functools.partial(runtime.run, None, {"row": row, "matrix": x[piece]}) for piece in pieces]
    return probing.read_gbs(reads, pieces[0])


def _load(session: Session, model: bytes) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = probing.cores(session)
    return ort.InferenceSession(model, options, [providers.CPU])
