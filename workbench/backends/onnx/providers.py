"""Whether onnxruntime's CUDA provider really attaches, and if not, why."""

import contextlib
import ctypes
import importlib.metadata
import io
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from workbench.core.errors import one_line
from workbench.core.host import hardware

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"


def on_gpu(providers: Sequence[str]) -> bool:
    return CUDA in providers or TENSORRT in providers


# By the type of the weights: the op, and the types of its input and its output.
MATMULS = {
    "float32": ("MatMul", onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT),
    "int8": ("MatMulInteger", onnx.TensorProto.UINT8, onnx.TensorProto.INT32),
}


def matmul_model(weight: Any) -> bytes:
    """y = x @ weight, the smallest graph that needs a provider's libraries."""
    op, x_type, y_type = MATMULS[weight.dtype.name]
    x = onnx.helper.make_tensor_value_info("x", x_type, ["rows", None])
    y = onnx.helper.make_tensor_value_info("y", y_type, ["rows", None])
    node = onnx.helper.make_node(op, ["x", "w"], ["y"])
    graph = onnx.helper.make_graph([node], "matmul", [x], [y], [onnx.numpy_helper.from_array(weight, "w")])
    return onnx.helper.make_model(
        graph, ir_version=7, opset_imports=[onnx.helper.make_opsetid("", 13)]
    ).SerializeToString()


def trial_model() -> bytes:
    """A matmul needs cuBLAS, which has code for every GPU. Tanh needs a kernel of onnxruntime's own, which may not."""
    model = onnx.load_from_string(matmul_model(np.eye(2, dtype=np.float32)))
    model.graph.node[0].input[0] = "squashed"
    model.graph.node.insert(0, onnx.helper.make_node("Tanh", ["x"], ["squashed"]))
    return model.SerializeToString()


def why_no_cuda(index: int = 0) -> str | None:
    """Try to attach CUDA, read the session's own providers, and run it once. None means that all of it worked."""
    log = io.StringIO()
    if CUDA in ort.get_available_providers():  # only what the wheel was built with
        with _captured(log):
            try:
                if hasattr(ort, "preload_dlls"):  # finds CUDA and cuDNN in NVIDIA's wheels
                    with contextlib.redirect_stdout(io.StringIO()):
                        ort.preload_dlls()
                runtime = ort.InferenceSession(trial_model(), providers=[(CUDA, {"device_id": index})])
                if on_gpu(runtime.get_providers()):
                    runtime.disable_fallback()  # or a failed run would silently move to the CPU
                    runtime.run(None, {"x": np.ones((2, 2), np.float32)})
                    return None
            except Exception as error:  # onnxruntime's errors share no base class
                log.write(f"{error}\n")
    return (
        f"CUDA did not attach: {diagnose(_wheels(), ort.get_available_providers(), driver_trouble(), log.getvalue())}"
    )


def diagnose(wheels: Sequence[str], built_with: Sequence[str], driver: str | None, log: str) -> str:
    """The cause, from the installed wheels, the driver's trouble if it has any, and what onnxruntime logged."""
    if {"onnxruntime", "onnxruntime-gpu"} <= set(wheels) and (CUDA not in built_with or not driver):
        return (
            "both onnxruntime and onnxruntime-gpu are installed, and one overwrites the other; "
            "uninstall both, then install onnxruntime-gpu"
        )
    if driver:
        return driver
    if CUDA not in built_with:
        return "this onnxruntime is built without CUDA; uninstall it, then install onnxruntime-gpu"
    if missing := re.search(r"(lib[\w.+-]+): cannot open shared object", log):
        what = "cuDNN" if "cudnn" in missing[1] else "a CUDA library"
        return f'{what} is missing ({missing[1]}); run pip install "onnxruntime-gpu[cuda,cudnn]"'
    if re.search("no kernel image|NoKernelImage", log):
        return "this onnxruntime has no code for this GPU's architecture; install a build that has"
    return _cause(log) or "onnxruntime gave no reason"


def _cause(log: str) -> str:
    """An error's line starts with a time, source paths and C++ signatures, and ends with the cause."""
    plain = re.sub(r"\x1b\[[0-9;]*m", "", log)
    errors = [line for line in plain.splitlines() if "[E:" in line or "CUDA failure" in line]
    text = " ".join((errors[0] if errors else plain).split())
    if failure := re.search(r"CU[A-Z]+ failure [^;]*", text):  # its own details follow it
        return one_line(failure[0], 300)
    return text if len(text) <= 300 else "..." + text[-297:]


def _wheels() -> list[str]:
    found = []
    for name in ("onnxruntime", "onnxruntime-gpu"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            importlib.metadata.version(name)
            found.append(name)
    return found


def driver_trouble() -> str | None:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed (libcuda.so.1 is missing)"
    return None if hardware.present("cuda") else "the driver sees no GPU (check nvidia-smi and CUDA_VISIBLE_DEVICES)"


@contextlib.contextmanager
def _captured(log: io.StringIO) -> Iterator[None]:
    """onnxruntime gives the cause only on descriptor 2, from C++, or in a print."""
    with tempfile.TemporaryFile() as file, contextlib.redirect_stdout(log):
        saved = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            file.seek(0)
            log.write(file.read().decode(errors="replace"))
