"""How often `workbench gate` is wrong, beside two noisy processes.

The work is numpy's, so that a worker starts in a fraction of a second. The turns and the verdict are the command's.
"""

import argparse
import collections
import functools
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import workbench as wb
from workbench.core.host import hardware
from workbench.runner import gate

NOISE = """
import random, time, numpy
x = numpy.ones(1 << 23)
while True:
    end = time.time() + random.expovariate(2)
    while time.time() < end:
        x.sum()
    time.sleep(random.expovariate(5))
"""


def aligned(rows: int) -> np.ndarray:
    """Allocate as torch and onnxruntime do. numpy's own alignment changes a process's speed by a fifth, at random."""
    memory = np.zeros(rows * 128 + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + rows * 128].reshape(rows, 128)


def version(layers: int) -> Callable[[dict[str, Any]], dict[str, Any]]:
    w = aligned(128)
    y = aligned(64)
    w[:] = np.random.default_rng(0).standard_normal(w.shape) / 11

    def model() -> np.ndarray:
        for _ in range(layers):
            np.tanh(np.matmul(w[:64], w, out=y), out=y)
        return y

    return gate.turns_of(wb.Session(hardware.resolve("cpu")).capture(model))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--noisy", type=int, default=2, help="processes to start beside it")
    parser.add_argument("--budget-s", type=float, default=60)
    args = parser.parse_args()
    held = wb.Session(hardware.resolve("cpu"))  # its lock passes to the workers
    noisy = [subprocess.Popen([sys.executable, "-c", NOISE]) for _ in range(args.noisy)]
    try:
        for name, layers in (("identical code", 20), ("10% more work", 22)):
            pair = functools.partial(version, 20), functools.partial(version, layers)
            outcomes = [gate.gate(*pair, args.budget_s) for _ in range(args.trials)]
            verdicts = dict(collections.Counter(outcome.verdict for outcome in outcomes))
            rounds = statistics.median(len(outcome.before_ms) for outcome in outcomes)
            print(f"{name}: {verdicts} in {args.trials} trials, of {rounds:g} rounds at the median", flush=True)
    finally:
        held.close()
        for process in noisy:
            process.kill()


if __name__ == "__main__":
    main()
