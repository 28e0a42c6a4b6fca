"""Measure a device's read bandwidth and its matmul rates."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from workbench.backends import probing
from workbench.backends.torch import cpu_matmuls
from workbench.backends.torch.float32 import float32_precision
from workbench.backends.torch.ops import DTYPES
from workbench.core import timing

ROW = 4096  # values, in the matrix that a GPU reads


def probe(session: Any, what: str) -> float | None:
    if what not in ("read", "int8", *session.native_dtypes()):
        return None
    if what == "read":
        return _gpu_read_gbs(session) if session.cuda else probing.cpu_read_gbs(session)
    with contextlib.nullcontext() if session.cuda else _on_one_thread(), float32_precision(what):
        rate = probing.matmul_tflops(session, lambda side: _best_ms(session, _matmuls(session, side, what)))
    return rate if session.cuda else max(rate, _onnxruntimes(session, what))


def _onnxruntimes(session: Any, dtype: str) -> float:
    """Its kernels are the fastest on some CPUs: on an EPYC, by a quarter in float32, and a hundred times in int8."""
    try:
        from workbench.backends.onnx import ceilings
    except ImportError:
        return 0.0
    return ceilings.probe(session, dtype) or 0.0


@contextlib.contextmanager
def _on_one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _gpu_read_gbs(session: Any) -> float:
    x = torch.ones(probing.read_bytes(session) // (4 * ROW), ROW, dtype=torch.float32, device=session.torch_device)
    row = x[0].clone()
    return x.nbytes / _best_ms(session, [x.sum, lambda: x @ row]) / 1e6


def _matmuls(session: Any, n: int, dtype: str) -> list[Callable[[], Any]]:
    """One square matmul in each way that this device has."""
    own = {"device": session.torch_device, "generator": torch.Generator(session.torch_device)}  # not the user's
    if dtype == "int8":
        a, b = torch.randint(-128, 128, (2, n, n), dtype=torch.int8, **own)
        return [lambda: torch._int_mm(a, b.T)]
    a, b = (torch.randn(n, n, **own).to(DTYPES[dtype]) for _ in range(2))
    if dtype == "fp8_e4m3":
        one = torch.ones((), device=session.torch_device)
        return [lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)]
    if session.cuda or not cpu_matmuls.has_onednn(b.dtype):
        return [lambda: a @ b.T]
    packed = cpu_matmuls.pack(b)
    return [lambda: a @ b.T, lambda: cpu_matmuls.onednn(a, packed, None, None)]


def _best_ms(session: Any, ways: list[Callable[[], Any]]) -> float:
    if not session.cuda:
        return probing.best_ms(ways)
    samples = []
    for fn in ways:
        trace = session.capture(fn, calls=5, verify=False)
        samples += timing.time_replays(trace, warmup=1, reps=30, budget_s=0.7).samples_ms
        trace.release()
    return min(samples)
