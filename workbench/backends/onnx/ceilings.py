"""Measure a CPU's ceilings with onnxruntime, for a host that may have no torch."""

import numpy as np
import onnx  # noqa: F401  # first, as in session.py
import onnxruntime as ort

from workbench.backends import probing
from workbench.backends.onnx import providers
from workbench.core.session import Session

TYPES = {"float32": (np.float32, np.float32), "int8": (np.uint8, np.int8)}  # of the input, and of the weights


def probe(session: Session, what: str) -> float | None:
    if what == "read":
        return probing.cpu_read_gbs(session)
    if what not in TYPES:
        return None

    def ms_of(side: int) -> float:
        x, weight = (np.ones((side, side), dtype) for dtype in TYPES[what])
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        runtime = ort.InferenceSession(providers.matmul_model(weight), options, [providers.CPU])
        return probing.best_ms([lambda: runtime.run(None, {"x": x})])

    return probing.matmul_tflops(session, ms_of)
