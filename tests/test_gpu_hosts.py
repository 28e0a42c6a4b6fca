"""What a GPU host needs, as far as a CPU can show it. tests/test_stub_cuda.py has the rest."""

import os
import subprocess

import numpy as np
import pytest
import torch
from support import ROOT, defaults

import workbench as wb
from workbench.backends.onnx import providers as ort_providers
from workbench.backends.onnx import session as ort_session
from workbench.backends.torch.float32 import Flags, float32_precision
from workbench.core import roofline
from workbench.core.host import hardware, settings
from workbench.core.host.hardware import Device
from workbench.studies.pi05_views.params import DEFAULT_FRONTENDS

BACKENDS = torch.backends


@pytest.mark.parametrize(("exit_status", "extra"), [(0, "'.[all-cuda]'"), (9, "'.[all]'")])
def test_make_installs_jax_for_cuda_only_where_a_gpu_answers(tmp_path, exit_status, extra):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nexit {exit_status}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    for name in ("environment.yml", "pyproject.toml"):
        (tmp_path / name).touch()
    command = ["make", "--dry-run", "--file", ROOT / "Makefile", "env", "CONDA="]
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    wanted = "'.[all]'" if os.path.exists("/dev/tenstorrent") else extra
    assert wanted in subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)


def test_the_frontends_that_may_be_skipped_are_the_notebooks_defaults():
    assert settings.split(defaults("pi05_views")["frontends"]) == DEFAULT_FRONTENDS


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(BACKENDS.cudnn.conv, "fp32_precision", "ieee"),
        lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
        lambda: setattr(BACKENDS.cudnn, "allow_tf32", False),
        lambda: torch.set_float32_matmul_precision("medium"),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "tf32"])
def test_either_set_of_tf32_flags_is_overruled_and_then_put_back(choose, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)  # until then, cuDNN's flags are left alone

    def readings():
        found = [flag.fp32_precision for flag in (BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.mkldnn.matmul)]
        for flag in (BACKENDS.cuda.matmul, BACKENDS.cudnn):
            try:
                found.append(flag.allow_tf32)
            except RuntimeError:
                found.append("contradicted")
        return found

    with Flags.current().applied():
        choose()
        before = readings()
        with float32_precision(dtype):
            inside = readings()
        assert readings() == before
    assert inside == {"tf32": ["tf32", "tf32", "ieee", True, True], "float32": ["ieee"] * 3 + [False] * 2}[dtype]


@pytest.mark.parametrize(
    ("name", "sheet"),
    [("NVIDIA H200", "NVIDIA H200 SXM"), ("NVIDIA H200 NVL", None), ("NVIDIA H200 MIG 1g.18gb", None)],
)
def test_a_data_sheet_is_only_for_the_whole_card_of_that_name(name, sheet):
    card = roofline.card_of(name)
    assert (card and card.name) == sheet


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("libcudart.so.13: undefined symbol: cudaGetDeviceProperties_v2", "undefined symbol: cudaGetDeviceProperties"),
        ("CUDA failure 803: system has unsupported display driver ; GPU=0 ; " + "file=x " * 80, "unsupported display"),
        ("CUDA error cudaErrorNoKernelImageForDevice:no kernel image is available", "no code for this GPU"),
    ],
)
def test_the_cause_at_the_end_of_onnxruntimes_line_is_kept(ending, cause):
    log = f"2026-01-01 [E:onnxruntime:Default, provider_bridge_ort.cc] {'/source/path ' * 40}{ending}\n[W:] Failed."
    assert cause in ort_providers.diagnose(["onnxruntime-gpu"], [ort_providers.CUDA], None, log)


def test_cuda_has_attached_only_once_a_kernel_of_onnxruntimes_own_has_run(monkeypatch):
    class Blackwell(ort_providers.ort.InferenceSession):
        def __init__(self, model, providers):
            super().__init__(model, providers=[ort_providers.CPU])

        def get_providers(self):
            return [ort_providers.CUDA]

        def run(self, names, feeds):
            assert super().run(names, feeds)[0] == pytest.approx(np.tanh(feeds["x"]))
            raise RuntimeError("no kernel image is available for execution on the device")

    monkeypatch.setattr(ort_providers.ort, "InferenceSession", Blackwell)
    monkeypatch.setattr(ort_providers.ort, "get_available_providers", lambda: [ort_providers.CUDA])
    monkeypatch.setattr(ort_providers.ort, "preload_dlls", lambda: None, raising=False)
    monkeypatch.setattr(ort_providers, "driver_trouble", lambda: None)
    assert "no code for this GPU" in ort_providers.why_no_cuda()


def test_a_capture_that_fails_in_onnxruntimes_first_run_falls_back(monkeypatch):
    def refuse(binding):
        raise RuntimeError("operation not permitted when stream is capturing")

    x = np.ones((2, 2), np.float32)
    with wb.open_session("cpu", "onnxruntime") as session, wb.open_session("cpu", "onnxruntime") as host:
        model = host.load(ort_providers.matmul_model(x))

        def create(source, sizes, cuda_graph=False):
            runtime = host.create(source, sizes)
            if cuda_graph:
                runtime.run_with_iobinding = refuse
            return runtime

        session.cuda = True
        session.create = create
        monkeypatch.setattr(ort_session, "cpu_nodes", lambda _: [])
        trace = session.capture(model, x)
        assert (trace.replay() == 2).all()
    (warning,) = trace.warnings
    assert "without a CUDA graph" in warning
    assert "stream is capturing" in warning


def test_jax_starts_only_on_the_locked_gpu_and_its_settings_are_put_back(monkeypatch):
    import jax

    from workbench.backends.jax.session import JaxSession

    def devices(kind):
        raise RuntimeError(f"it saw GPUs {jax.config.values['jax_cuda_visible_devices']}")

    monkeypatch.setattr(jax, "devices", devices)
    monkeypatch.setattr(JaxSession, "first_spec", None)
    with pytest.raises(wb.WorkbenchError, match=r"it saw GPUs 3\)"):
        JaxSession(Device("cuda", "a GPU", index=3, facts={"driver_cuda": "13.0"}))
    assert jax.config.values["jax_cuda_visible_devices"] == "all"


@pytest.mark.parametrize(("driver", "advice"), [("13.0", "onnxruntime-gpu>=1.29"), ("12.6", "for this JetPack")])
def test_an_arm_host_gets_advice_that_changes_its_onnxruntime(driver, advice):
    from workbench.tools import doctor

    gpu = hardware.Device("cuda", "a Jetson", facts={"integrated": True, "driver_cuda": driver})
    assert advice in doctor.cuda_advice("onnxruntime", gpu)
