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

from workbench import hardware
from workbench.errors import one_line

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"


def on_gpu(providers: Sequence[str]) -> bool:
    return CUDA in providers or TENSORRT in providers


def matmul_model(weight: Any) -> bytes:
    """y = x @ weight, the smallest graph that needs a provider's libraries."""
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", None]) for name in "xy")
    node = onnx.helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = onnx.helper.make_graph([node], "matmul", [x], [y], [onnx.numpy_helper.from_array(weight, "w")])
    return onnx.helper.make_model(
        graph, ir_version=7, opset_imports=[onnx.helper.make_opsetid("", 13)]
    ).SerializeToString()


def why_no_cuda(index: int = 0) -> str | None:
    """Try to attach CUDA, and read the session's own providers. None means that it attached."""
    log, model = io.StringIO(), matmul_model(np.eye(2, dtype=np.float32))
    if CUDA in ort.get_available_providers():  # only what the wheel was built with
        with _captured(log):
            try:
                if hasattr(ort, "preload_dlls"):  # finds CUDA and cuDNN in NVIDIA's wheels
                    with contextlib.redirect_stdout(io.StringIO()):
                        ort.preload_dlls()
                if on_gpu(ort.InferenceSession(model, providers=[(CUDA, {"device_id": index})]).get_providers()):
                    return None
            except Exception as error:  # onnxruntime's errors share no base class
                log.write(str(error))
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
    return one_line(re.sub(r"\x1b\[[0-9;]*m", "", log), 300) or "onnxruntime gave no reason"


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
