"""The CUDA paths, under torch's real CUDA build and a runtime that computes nothing. `make stub` installs the first.

The tests themselves are in stub_cuda/. Each one here runs some of them, in one process of that environment.
"""

import os
import subprocess

import pytest
from support import ROOT, needed

FOLDER = ROOT / "tests/stub_cuda"
CARDS = {
    "t4": {"NAME": "Tesla T4 (stub)", "CAPABILITY": "75", "GB": "15"},
    "h100": {"NAME": "NVIDIA H100 80GB HBM3 (stub)", "CAPABILITY": "90", "GB": "80", "GPUS": "2"},
    "sm_120": {"NAME": "NVIDIA RTX PRO 4000 Blackwell (stub)", "CAPABILITY": "120", "GB": "24"},
}
# The oldest card differs in having no bf16, and the newest in its FP8.
CHOSEN = {
    "t4": ["studies.py", "-k", "mixed_dit or conv_slices or your_model"],
    "h100": ["studies.py", "faults.py"],
    "sm_120": ["studies.py", "-k", "fp8"],
}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def environment():
    folder = ROOT / (os.environ.get("WORKBENCH_STUB_ENV") or ".venv-stub")
    needed((folder / ".ready").exists(), "the stub's environment (make stub)")
    return folder


@pytest.fixture(scope="module")
def library(environment, tmp_path_factory):
    """One file stands for the runtime, cuBLAS, the driver and NVML."""
    (headers,) = environment.glob("lib/python*/site-packages/nvidia/cu13/include")
    path = tmp_path_factory.mktemp("stub") / "libcuda.so.1"
    flags = ["-std=c++17", "-Wall", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-isystem", headers]
    subprocess.run(["g++", *flags, *FOLDER.glob("*.cpp"), "-o", path], check=True)
    path.with_name("libnvidia-ml.so.1").symlink_to(path)
    return path


def run_tests(environment, tmp_path, words, variables):
    own = {"PYTHONPATH": str(ROOT), "WORKBENCH_CACHE": str(tmp_path / "cache"), "MPLBACKEND": "agg"}
    command = [environment / "bin/python", "-m", "pytest", f"--basetemp={tmp_path / 'runs'}", *words]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "CUDA_"))}
    done = subprocess.run(command, cwd=FOLDER, env=inherited | own | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20000:] + done.stderr[-4000:]


@pytest.mark.parametrize("card", CARDS)
def test_on_a_stub_card(environment, library, tmp_path, card):
    variables = {f"STUB_{name}": value for name, value in CARDS[card].items()}
    variables |= {"LD_PRELOAD": str(library), "LD_LIBRARY_PATH": str(library.parent)}
    variables["TORCH_DISABLE_NATIVE_JIT"] = "1"  # some of torch's own ops would launch Triton
    run_tests(environment, tmp_path, ["-p", "on_stub", *CHOSEN[card]], variables)
