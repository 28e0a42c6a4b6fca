import contextlib
import subprocess
import sys

import numpy as np
import pytest

import workbench as wb
from workbench.backends.onnx import providers
from workbench.backends.onnx import session as ort_session
from workbench.backends.onnx.providers import CPU, CUDA
from workbench.core.host import hardware

WEIGHT = np.random.default_rng(0).standard_normal((6, 4), np.float32)
X, X2 = np.random.default_rng(1).standard_normal((2, 5, 6), np.float32)
no_gpu = pytest.mark.skipif(bool(hardware.present("cuda")), reason="this host has a GPU")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "m.onnx").write_bytes(providers.matmul_model(WEIGHT))
    return tmp_path / "m.onnx"


@pytest.mark.parametrize("bind", [False, True])
def test_a_file_is_captured_replayed_and_timed(path, bind):
    with wb.open_session("cpu", framework="onnxruntime") as session:
        trace = session.capture(str(path), X, bind=bind)
        first, second = trace.replay(), trace.replay(X2)
        assert len(wb.time_replays(trace, warmup=1, reps=4).samples_ms) == 4
    np.testing.assert_allclose(first, X @ WEIGHT, atol=1e-5)
    np.testing.assert_allclose(second, X2 @ WEIGHT, atol=1e-5)


def test_a_loaded_model_is_a_function(path):
    with wb.open_session("cpu", framework="onnxruntime") as session:
        model = session.load(path)
        assert model.providers == [CPU]
        y = session.capture(lambda x: model({"x": x}) + 1, X).replay(X2)
        np.testing.assert_allclose(y, X2 @ WEIGHT + 1, atol=1e-5)
        with pytest.raises(wb.WorkbenchError, match="takes x, and got 2 inputs"):
            model(X, X)
        with pytest.raises(wb.WorkbenchError, match=r"tensor\(double\)"):
            model(X.astype(float))


def test_torch_still_imports_after_a_session():
    code = "import workbench as wb; wb.open_session('cpu', framework='onnxruntime').close(); import torch"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_nodes_on_the_cpu_are_named(path):
    with wb.open_session("cpu", framework="onnxruntime") as session:
        nodes = ort_session.cpu_nodes(session.load(path).runtime)
    assert ort_session.fallback_warnings(nodes) == ["1 nodes fell back to the CPU: (MatMul)"]


def test_a_pointer_file_is_named(tmp_path):
    (tmp_path / "m.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    with wb.open_session("cpu", framework="onnxruntime") as session, pytest.raises(wb.WorkbenchError, match="LFS"):
        session.load(tmp_path / "m.onnx")


@no_gpu
def test_without_a_gpu_the_cause_is_given_and_nothing_is_printed(capfd):
    assert "driver" in providers.why_no_cuda()
    assert capfd.readouterr() == ("", "")


@no_gpu
@pytest.mark.skipif(
    CUDA not in ort_session.ort.get_available_providers(), reason="this onnxruntime is built without CUDA"
)
def test_a_session_that_silently_took_the_cpu_is_refused(path):
    with wb.open_session("cpu", framework="onnxruntime") as session:
        session.cuda = True
        with pytest.raises(wb.WorkbenchError, match="CUDA"):
            session.load(path)


@pytest.mark.parametrize(
    ("wheels", "built_with", "log", "cause"),
    [
        (["onnxruntime", "onnxruntime-gpu"], [CPU], "", "both onnxruntime and onnxruntime-gpu"),
        (["onnxruntime"], [CPU], "", "built without CUDA"),
        (["onnxruntime-gpu"], [CUDA, CPU], "error: libcudnn.so.9: cannot open shared object file", "cuDNN is missing"),
        (["onnxruntime-gpu"], [CUDA, CPU], "error: libcublasLt.so.13: cannot open shared object", "libcublasLt.so.13"),
        (["onnxruntime-gpu"], [CUDA, CPU], "\x1b[1;31mCUDA failure 35\n\x1b[m", "CUDA failure 35"),
    ],
)
def test_causes_on_a_host_with_a_gpu(wheels, built_with, log, cause):
    assert cause in providers.diagnose(wheels, built_with, None, log)


def test_tensorrt_counts_as_attached():
    assert providers.on_gpu([providers.TENSORRT, CPU])
    assert not providers.on_gpu([CPU])


GRAPHS = {
    "size by value": "(float[5, 6] x) => (int64[2, n] y) "
    "{ c = Constant<value = float {0.9}>() m = Greater(x, c) y = NonZero(m) }",
    "a sequence": "(float[5, 6] x) => (seq(float[a, b]) y) { y = SplitToSequence(x) }",
    "one name for two axes": "(float[n, n] x) => (float[n, n] y) { y = Tanh(x) }",
}


@pytest.mark.parametrize("kind", GRAPHS)
def test_binding_takes_any_graph(kind):
    import onnx.parser

    graph = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {GRAPHS[kind]}').SerializeToString()
    with wb.open_session("cpu", framework="onnxruntime") as session:
        model = session.load(graph)
        trace = session.capture(model, X, bind=True)
        assert wb.check_close(trace.replay(X2), model(X2))
        warnings = wb.time_replays(trace, warmup=1, reps=3).warnings
    assert any("without I/O binding" in text for text in warnings) == (kind != "one name for two axes")


@pytest.mark.parametrize(("options", "dtype", "flag"), [({}, "", 0), ({"tf32": True}, "", 1), ({}, "tf32", 1)])
def test_cuda_keeps_float32_unless_tf32_is_asked_for(path, monkeypatch, options, dtype, flag):
    asked = []
    with wb.open_session("cpu", framework="onnxruntime", **options) as session:
        monkeypatch.setattr(ort_session.ort, "InferenceSession", lambda *args, **_: asked.append(args[2]) or 1 / 0)
        session.cuda = True
        with session.float32_matmuls(dtype) if dtype else contextlib.nullcontext(), pytest.raises(wb.WorkbenchError):
            session.load(path)
    assert asked[0][0][1]["use_tf32"] == flag
