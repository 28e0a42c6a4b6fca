"""What a trace costs, against the same denoise captured by hand.

The target is within 5%. The two take turns in one process. On a CPU, which has no graphs, the peer is the bare call.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import workbench as wb
from workbench.studies import denoise


class Params(denoise.Params):
    row_key = ("way",)


def by_hand(trace: wb.Trace) -> Callable[[], Any]:
    """torch's own recipe, on the trace's function and inputs. The call waits, and gives the outputs."""
    fn, inputs = trace.fn, trace.inputs
    if trace.session.device.kind == "cpu":
        return lambda: fn(*inputs)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            fn(*inputs)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        outputs = fn(*inputs)

    def replay() -> Any:
        graph.replay()
        torch.cuda.synchronize()
        return outputs

    return replay


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    for name in ("device", "version", "size", "kernels", "out"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--reps", default=10, help="in each turn")
    args = parser.parse_args()
    run = wb.start_run("trace_overhead", Params, Params.defaults() | {"policy": "bf16"} | vars(args))
    run.claim(("cuda", "cpu"))
    session = run.open_session("torch")
    job = denoise.prepare(run).on(session)
    bench = denoise.Bench(job, session)
    trace = bench.trace
    replay = by_hand(trace)
    ours = []
    bare = []
    if not (check := wb.check_close(replay()[-1], trace.replay()[-1])):
        raise wb.WorkbenchError(f"the two ways give different actions: {check.reason}")
    for _ in range(max(args.turns, 1)):
        ours += wb.time_replays(trace, warmup=1, reps=run.params.reps).samples_ms
        replay()
        for _ in range(run.params.reps):
            start = time.perf_counter()
            replay()
            bare.append((time.perf_counter() - start) * 1e3)
    for way, samples in (("trace", ours), ("by hand", bare)):
        run.add_measurement(wb.Timing(samples, device=session.device), bench.work, check, way=way)
    ratio = statistics.median(ours) / statistics.median(bare)
    finding = (
        f"On {session.device.name}, the trace of {job.title} takes {statistics.median(ours):.4g} ms, which is "
        f"{ratio - 1:+.1%} against the same model run by hand."
    )
    print(run.finish(finding, ratio=ratio, within_target=ratio <= 1.05))


if __name__ == "__main__":
    try:
        main()
    except wb.WorkbenchError as error:
        sys.exit(f"error: {error}")
