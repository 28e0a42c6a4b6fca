"""How often wb.compare_traces is wrong on a noisy host.

Each trial compares a trace with identical work, which must not be called different, and with 10% more work, which
must be found. Two other processes make noise throughout, in bursts of random length. The argument, if any, is the
number of trials.
"""

import collections
import subprocess
import sys

import torch

import workbench as wb

NOISE = """
import random, time
while True:
    end = time.perf_counter() + random.uniform(0, 0.05)
    while time.perf_counter() < end: pass
    time.sleep(random.uniform(0, 0.05))
"""


def main(trials: int) -> None:
    run = wb.start_run("interleave_errors", values={"device": "cpu"})
    run.record["weights"] = None
    session, w = run.open_session("torch"), torch.randn(128, 128) / 11

    def work(layers: int) -> wb.Trace:
        def step(x: torch.Tensor) -> torch.Tensor:
            for _ in range(layers):
                x = torch.tanh(x @ w)
            return x

        return session.capture(step, torch.randn(128, 128))

    noise = [subprocess.Popen([sys.executable, "-c", NOISE]) for _ in range(2)]
    try:
        same, more = (
            collections.Counter(wb.compare_traces(work(10), work(layers)).verdict for _ in range(trials))
            for layers in (10, 11)
        )
    finally:
        for process in noise:
            process.kill()
    run.add_rows([{"work": "identical", **same}, {"work": "10% more", **more}])
    false = same["faster"] + same["slower"]
    print(
        run.finish(
            f"Of {trials} trials, identical work differed in {false}, and 10% more was found in {more['slower']}."
        )
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50)
