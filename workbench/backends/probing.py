"""What every framework's probe of the ceilings shares: sizes that fit, and timing that other work hardly disturbs.

A thread pool waits for its slowest thread, so beside other work it shows a third of a CPU's rates. Here no thread
waits for another, and each sample is short enough to fall between two of the scheduler's switches.
"""

import concurrent.futures
import ctypes
import math
import os
import time
from collections.abc import Callable, Iterable

import numpy as np
import psutil

from workbench.core.host import hardware
from workbench.core.session import Session

LEAST_READ_BYTES = 128 << 20
MOST_READ_BYTES = {"cpu": 448 << 20, "cuda": 2 << 30}
CACHES_READ = {"cpu": 8, "cuda": 32}  # a GPU needs a longer read, to hide the start and the end of its kernel
CORE_READ_BYTES = 16 << 20  # at least, since a large CPU has a last cache for each few cores
SAMPLE_BYTES = 4 << 20
SIDES = {"cpu": (256, 512, 1024), "cuda": (2048, 4096, 8192)}
MATMUL_BYTES = 24  # for each value of a square: its operands and result, with their copies
LONG_MS = 10  # a matmul that takes this long has reached the peak
READ_S = 1.0
MATMUL_S = 0.15


def cores(session: Session) -> int:
    """Count the physical cores that this process may use. The ceilings are those of all, whatever a model is given."""
    usable = session.device.facts["cores"]
    return min(usable, psutil.cpu_count(logical=False) or usable)


def _spare_bytes(session: Session) -> int:
    free = session.free_bytes()
    return (hardware.free_memory() if free is None else free) // 2


def read_bytes(session: Session) -> int:
    """Size what is read: far beyond the cache, and within half of the free memory."""
    device = session.device
    cache = device.facts.get("cache_bytes") or 32 << 20
    wanted = min(max(CACHES_READ[device.kind] * cache, LEAST_READ_BYTES), MOST_READ_BYTES[device.kind])
    wanted = max(wanted, device.facts.get("cores", 0) * CORE_READ_BYTES)
    spare = _spare_bytes(session)
    hardware.require_memory(min(wanted, 4 * cache), "a read beyond the cache", spare)
    return min(wanted, spare)


def cpu_read_gbs(session: Session) -> float:
    """Let a thread on each core read on its own, and take what they reach together in the best 1% of the time."""
    cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [None] * cores(session)
    pieces = max(read_bytes(session) // len(cpus) // SAMPLE_BYTES, 1)
    with concurrent.futures.ThreadPoolExecutor(len(cpus)) as pool:
        logs = list(pool.map(lambda cpu: _read_on(cpu, pieces), cpus))
    moments = np.linspace(min(log[0] for log in logs), max(log[-1] for log in logs), 2000)
    done = sum(np.interp(moments, log, np.arange(len(log))) for log in logs)
    return float(np.percentile(np.diff(done) / np.diff(moments), 99)) * SAMPLE_BYTES / 1e9


def _read_on(cpu: int | None, pieces: int) -> list[float]:
    """Return the time at which each sample began. memcmp reads as fast as any BLAS, and lets go of the GIL."""
    if cpu is not None:
        os.sched_setaffinity(0, {cpu})  # of this thread alone
    memcmp = ctypes.CDLL(None).memcmp
    memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    memory = np.ones((pieces, 2, SAMPLE_BYTES // 2), np.uint8)
    halves = [(first.ctypes.data, second.ctypes.data) for first, second in memory]
    log = [time.perf_counter()]
    while log[-1] < log[0] + READ_S:
        memcmp(*halves[(len(log) - 1) % pieces], SAMPLE_BYTES // 2)
        log.append(time.perf_counter())
    return log


def matmul_tflops(session: Session, ms_of: Callable[[int], float]) -> float:
    """Time square matmuls of growing sides. On a CPU `ms_of` takes one core, and the others are as fast."""
    spare = _spare_bytes(session)
    sides = SIDES[session.device.kind]
    hardware.require_memory(MATMUL_BYTES * sides[0] ** 2, "a large matmul", spare)
    rates = []
    for side in (side for side in sides if MATMUL_BYTES * side**2 <= spare):
        ms = ms_of(side)
        rates.append(2 * side**3 / ms / 1e9)
        if ms > LONG_MS:  # a CPU without bf16 instructions can be a hundred times slower in it
            break
    return max(rates) * (cores(session) if session.device.kind == "cpu" else 1)


def best_ms(calls: Iterable[Callable[[], object]]) -> float:
    """Repeat each call for a while, at least twice, and return the best time of any."""
    best = math.inf
    for call in calls:
        deadline = time.perf_counter() + MATMUL_S
        done = 0
        while done < 2 or time.perf_counter() < deadline:
            start = time.perf_counter()
            call()
            best = min(best, (time.perf_counter() - start) * 1e3)
            done += 1
    return best
