"""What a first call costs with no cached ceilings, and how steady its floor is beside two busy processes.

The targets: 5 s and 0.6 GB more, once for the device; and, over five first runs under load, an `x_floor` that is
never under 1 and floors within 1.5 times of each other.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

import torch

RUNS = 5
SMALL = 128  # the width of a model whose own memory does not hide that of the ceilings
LARGE = 2048  # and of one with 134 MB of weights, beyond the cache. One row waits for memory, and 256 for the matmuls
PROGRAMS = {
    "torch": "import torch; model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(8)))",
    "ONNX": "model = f'{folder}/{width}.onnx'",
}
MEASURE = """
import json, numpy, workbench as wb
x = numpy.ones((rows, width), "float32")
result = wb.measure(model, x if isinstance(model, str) else torch.from_numpy(x), warmup=2, reps=6)
peak_kb = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
print(json.dumps([result.floor.ms, result.x_floor, peak_kb * 1024 / 1e9]))
"""


def run(framework: str, folder: str, cache: str, width: int, rows: int = 1) -> tuple[float, float, float, float]:
    """Return the floor, `x_floor`, and the peak GB and the seconds of a fresh process."""
    program = f"folder, width, rows = {folder!r}, {width}, {rows}; {PROGRAMS[framework]}{MEASURE}"
    start = time.perf_counter()
    environment = os.environ | {"WORKBENCH_CACHE": cache}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, check=True)
    return *json.loads(done.stdout), time.perf_counter() - start


def first_calls(folder: str) -> None:
    for framework, other in (("torch", "ONNX"), ("ONNX", "torch")):
        with tempfile.TemporaryDirectory() as cache:
            first, again, elsewhere = (run(name, folder, cache, SMALL) for name in (framework, framework, other))
        print(f"{framework}: the first call takes {first[3] - again[3]:.1f} s and {first[2] - again[2]:.2f} GB more")
        print(f"  its floor is {first[0]:.4g} ms, and then {elsewhere[0]:.4g} ms in {other}")


def under_load(folder: str) -> None:
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        for rows in (1, 256):
            found = []
            for number in range(RUNS):
                with tempfile.TemporaryDirectory() as cache:
                    found.append(run(list(PROGRAMS)[number % 2], folder, cache, LARGE, rows))
            floors, ratios, *_ = zip(*found, strict=True)
            print(f"{rows} rows, torch and ONNX in turn: floors of {', '.join(f'{ms:.3g}' for ms in floors)} ms")
            print(f"  within {max(floors) / min(floors):.2f} times; x_floor {min(ratios):.2f} to {max(ratios):.2f}")
    finally:
        for process in busy:
            process.kill()


def export(folder: str, width: int) -> None:
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(8)))
    free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "rows"}}}
    torch.onnx.export(model, (torch.ones(1, width),), f"{folder}/{width}.onnx", dynamo=False, **free)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for width in (SMALL, LARGE):
            export(folder, width)
        first_calls(folder)
        under_load(folder)


if __name__ == "__main__":
    main()
