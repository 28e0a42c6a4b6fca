"""Measure a device's read bandwidth and its matmul rates."""

from collections.abc import Callable
from typing import Any

import torch

from workbench.backends.torch import cpu_products
from workbench.backends.torch.float32 import float32_precision
from workbench.backends.torch.ops import DTYPES
from workbench.core import timing


def probe(session: Any, what: str) -> float | None:
    if what == "read":
        size = min(max(8 * (session.device.facts["cache_bytes"] or 0), 1 << (31 if session.cuda else 29)), 1 << 31)
        x = torch.ones(size // 4 // 4096, 4096, device=session.torch_device)
        row = torch.ones(4096, device=session.torch_device)
        return size / min(_best_ms(session, x.sum), _best_ms(session, lambda: x @ row)) / 1e6
    if what not in (*session.native_dtypes(), "int8"):
        return None
    # A CPU without bf16 instructions can be a hundred times slower in it: grow only while a product is quick.
    rates = []
    for n in (4096, 8192) if session.cuda else (256, 1024, 2048):
        with float32_precision(what):
            ms = min(_best_ms(session, fn) for fn in _matmuls(session, n, what))
        rates.append(2 * n**3 / ms / 1e9)
        if ms > 20:
            break
    return max(rates)


def _matmuls(session: Any, n: int, dtype: str) -> list[Callable[[], Any]]:
    """One square product in each way that this device has."""
    if dtype == "int8":
        a, b = torch.randint(-128, 128, (2, n, n), dtype=torch.int8, device=session.torch_device)
        return [lambda: torch._int_mm(a, b.T)]
    a, b = (torch.randn(n, n, device=session.torch_device).to(DTYPES[dtype]) for _ in range(2))
    if dtype == "fp8_e4m3":
        one = torch.ones((), device=session.torch_device)
        return [lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)]
    if session.cuda or not cpu_products.has_onednn(b.dtype):
        return [lambda: a @ b.T]
    packed = cpu_products.pack(b)
    return [lambda: a @ b.T, lambda: cpu_products.onednn(a, packed, None, None)]


def _best_ms(session: Any, fn: Callable[[], Any]) -> float:
    trace = session.capture(fn, calls=5 if session.cuda else 1, verify=False)
    best = min(timing.time_replays(trace, warmup=1, reps=30, budget_s=0.7 if session.cuda else 0.4).samples_ms)
    trace.release()
    return best
