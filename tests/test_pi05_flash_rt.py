"""FlashRT cannot run without its kernels. Its frontends are stood in for by classes with the wheel's signatures."""

import ast
import dataclasses
import subprocess
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import support
import torch

from workbench.models.pi05 import inputs
from workbench.studies.pi05_views import Request, flash_rt
from workbench.studies.pi05_views.port import seeded_noise


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--retries=1", "-q"]
    subprocess.run([*pip, "flash-rt==0.2.0", "-d", folder], capture_output=True, timeout=300)
    wheel = zipfile.ZipFile(support.needed(next(folder.glob("*.whl"), None), "the flash-rt wheel"))
    return lambda module: wheel.read(module.replace(".", "/") + ".py").decode()


def stand_in(source, module, name, calls):
    """Each method takes what the real one names. A catch-all for keywords would hide a misspelt one, and is dropped."""
    tree = ast.parse(source(module))
    (found,) = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name]
    homes = {alias.name: node.module for node in tree.body if isinstance(node, ast.ImportFrom) for alias in node.names}
    bases = tuple(stand_in(source, homes[base.id], base.id, calls) for base in found.bases)
    used = {node.attr for node in ast.walk(found) if isinstance(node, ast.Attribute)}
    methods = {key: None for key in ("_g_noise", "g_noise", "_noise_out") if key in used}
    for node in found.body:
        if isinstance(node, ast.FunctionDef) and node.name in ("__init__", "set_prompt", "calibrate", "infer"):
            args = node.args
            required = len(args.args) - len(args.defaults)
            words = [a.arg + "=None" * (i >= required) for i, a in enumerate(args.args)]
            words += ["*", *(f"{a.arg}=None" for a in args.kwonlyargs)] if args.kwonlyargs else []
            body = f"calls.__setitem__({node.name!r}, dict(locals(), drawn=np.random.randn(10, 32)))"
            methods[node.name] = eval(f"lambda {', '.join(words)}: {body}", {"calls": calls, "np": np})
    return type(name, bases, methods)


@pytest.fixture
def package(source, monkeypatch):
    state = types.SimpleNamespace(arch="thor", calls={}, calibrator=types.SimpleNamespace(CACHE_DIR=None))
    hardware = ast.parse(source("flash_rt.hardware.__init__")).body
    functions = {node.name: [a.arg for a in node.args.args] for node in hardware if isinstance(node, ast.FunctionDef)}
    assert functions["detect_arch"] == [] and functions["resolve_pipeline_class"] == ["config", "framework", "arch"]
    assert "return CACHE_DIR / " in source("flash_rt.core.quant.calibrator")
    (table,) = [ast.literal_eval(n.value) for n in hardware if ast.unparse(n).startswith("_PIPELINE_MAP:")]

    class Module:
        def __init__(self, name):
            self.name = f"flash_rt.{name}"

        def detect_arch(self):
            return state.arch

        def resolve_pipeline_class(self, *key):
            return stand_in(source, *table[key], state.calls)

        def __getattr__(self, name):
            return stand_in(source, self.name, name, state.calls)

    monkeypatch.setattr(flash_rt, "_module", lambda n: state.calibrator if n == "core.quant.calibrator" else Module(n))
    return state


def request(framework, precision, folder):
    return Request(framework, precision, 1, "cuda:0", None, folder, [2, 5, 108], "pick_up", True, True, False)


@pytest.mark.parametrize("precision", ["fp4", "fp8", "bf16"])
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_thor(package, tmp_path, framework, precision):
    (tmp_path / "params").mkdir()
    asked = request(framework, precision, tmp_path / "params" if framework == "jax" else tmp_path)
    if (framework, precision) == ("jax", "bf16"):
        with pytest.raises(NotImplementedError, match="always quantises"):
            flash_rt.FlashRT(asked, [1, 2])
        return
    port, calls = flash_rt.FlashRT(asked, [1, 2]), package.calls
    assert calls["__init__"].get("weight_cache") is (False if framework == "jax" else None)
    assert "repeats the last token" in port.facts["warnings"][0]  # its prompt has three
    cache = package.calibrator.CACHE_DIR
    assert not any(cache.iterdir()) and not cache.is_relative_to(Path.home() / ".flash_rt")
    assert calls["__init__"]["checkpoint_dir"] == str(tmp_path) and calls["set_prompt"]["prompt_text"] == [2, 5, 108]
    assert calls["__init__"].get("fp4_layers") == (tuple(range(17)) if precision == "fp4" else None)

    buffer = "g_noise" if framework == "jax" else "_g_noise"
    assert hasattr(port.pipe, buffer)
    setattr(port.pipe, buffer, types.SimpleNamespace(download_new=np.ones) if framework == "jax" else torch.ones(320))
    frames, noise = inputs.synthetic(2, 1, 28), seeded_noise(2, (10, 32))
    port.calibrate(list(frames), 99.9)
    assert port.infer(frames[0], noise).shape == (10, 32)
    assert calls["calibrate"]["percentile"] == 99.9 and len(calls["calibrate"]["observations"]) == 2
    assert np.array_equal(calls["infer"]["drawn"].astype(np.float16), noise)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_rtx(package, tmp_path, monkeypatch, framework):
    package.arch = "rtx_sm120"
    monkeypatch.setattr(flash_rt, "noise_of", lambda seed, _: seeded_noise(seed, (10, 32)))  # it needs a GPU
    fp8 = request(framework, "fp8", tmp_path)
    port = flash_rt.FlashRT(fp8, [1])
    assert hasattr(port.pipe, "_noise_out") and package.calls["set_prompt"]["prompt_text"] == "pick up"
    for changes, words in (({"precision": "fp4"}, "only on Thor"), ({"prompt": None}, "as text")):
        with pytest.raises(NotImplementedError, match=words):
            flash_rt.FlashRT(dataclasses.replace(fp8, **changes), [1])
