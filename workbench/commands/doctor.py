"""List this host's devices, back ends, clashes and lock holders, and what to do about each. No device is opened."""

import argparse
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from workbench import hardware, lock, record
from workbench.errors import one_line

# back end: what to print after importing it, to say whether it is built for CUDA
CUDA_BUILD = {
    "torch": "torch.version.cuda is not None",
    "jax": "any(m.name.startswith('jax_cuda') for m in __import__('pkgutil').iter_modules())",
    "onnxruntime": "'CUDAExecutionProvider' in onnxruntime.get_available_providers()",
    "ttnn": "None",
}


def main(words: Sequence[str]) -> int:
    argparse.ArgumentParser("workbench doctor", description=__doc__).parse_args(words)
    versions = record.environment()["versions"]
    sections = {
        "Devices": devices(),
        "Back ends": back_ends(versions),
        "Versions": [", ".join(f"{name} {version}" for name, version in versions.items())],
        "Clashes": clashes(versions),
        "Locks": locks(),
    }
    for title, lines in sections.items():
        print(title, *(f"  {line}" for line in list(lines) or ["none"]), sep="\n", flush=True)
    return 0


def devices() -> Iterator[str]:
    absent = {
        "tt": "no card under /dev/tenstorrent; device=tt-mock checks a graph without one",
        "cuda": "no GPU; if there is one, check nvidia-smi and CUDA_VISIBLE_DEVICES",
    }
    for kind in hardware.KINDS:
        yield from [f"{device.spec}: {device.name}" for device in hardware.present(kind)] or [f"{kind}: {absent[kind]}"]
    yield f"device=auto takes {hardware.resolve('auto').spec}"


def back_ends(versions: dict[str, str]) -> list[str]:
    gpu = bool(hardware.present("cuda"))

    def examine(name: str) -> str:
        if importlib.util.find_spec(name) is None:
            where = " (its wheel needs Python 3.12 on x86-64 Linux)" if name == "ttnn" else ""
            return f'{name}: not installed; run pip install ".[{name}]" in a clone of device-workbench{where}'
        # In a process of its own, since a broken build may crash on import.
        code = f"import {name}; print({CUDA_BUILD[name]})"
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, stdin=subprocess.DEVNULL)
        found = f"{name} {versions.get(name) or versions.get(f'{name}-gpu') or '(built from source)'}"
        if done.returncode:
            cause = done.stderr.strip().splitlines()[-1:] or [f"exit status {done.returncode}"]
            return f"{found}: does not import ({one_line(cause[0], 200)}); install it again"
        if gpu and done.stdout.split()[-1] == "False":
            return f'{found}: cannot use this host\'s GPU; install its CUDA build, as pip install ".[cuda]" does'
        return f"{found}: ok"

    with ThreadPoolExecutor() as pool:
        return list(pool.map(examine, CUDA_BUILD))


def clashes(versions: dict[str, str]) -> Iterator[str]:
    if "onnxruntime" in versions and "onnxruntime-gpu" in versions:
        yield "onnxruntime and onnxruntime-gpu together can hide CUDA: uninstall both, and install one"
    if "ttnn" in versions and not versions["numpy"].startswith("1."):
        yield f'ttnn needs numpy 1, and this is {versions["numpy"]}: run pip install "numpy<2"'
    if not importlib.metadata.entry_points(group="papermill.engine", name="workbench"):
        yield "the papermill plug-in is not registered: pip install the package, or use workbench run"
    advice = dict.fromkeys(hardware.OBSERVERS, "times are flagged, and not compared") | {
        hardware.TT_MOCK: "ttnn opens the mock, never a card",
        "TT_METAL_SIMULATOR": "device=tt is the simulator, and gives no times",
        "WORKBENCH_LOCK": "no lock is taken if it is external",
    }
    for name, effect in advice.items():
        if os.environ.get(name, "0") not in ("", "0"):
            yield f"{name} is set, so {effect}: unset it if that is not meant"


def locks() -> Iterator[str]:
    for path in sorted({*lock.folder().glob("*.lock"), lock.path_of("cpu")}):
        if holder := lock.holder(path):
            yield f"{path.stem} is held by {holder}: wait, or ask them; it is freed when that process ends"
