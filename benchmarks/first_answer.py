"""The time to a first answer for a small MLP, in a fresh process: `wb.measure` against torch.utils.benchmark.

The target is 1.5 times the peer's time, once the ceilings are cached.
"""

import statistics
import subprocess
import sys
import time

ROUNDS = 5
MODEL = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 64))
x = torch.randn(8, 256)
"""
PROGRAMS = {
    "wb.measure": "import workbench as wb; print(wb.measure(model, x))",
    "torch.utils.benchmark": (
        "from torch.utils import benchmark; print(benchmark.Timer('model(x)', globals=globals()).blocked_autorange())"
    ),
}


def wall_s(program: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", MODEL + program], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    wall_s(PROGRAMS["wb.measure"])  # which caches the ceilings
    rounds = [list(map(wall_s, PROGRAMS.values())) for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"wb.measure: {ours:.2f} s; torch.utils.benchmark: {theirs:.2f} s; {ours / theirs:.2f} times (target: 1.5)")


if __name__ == "__main__":
    main()
