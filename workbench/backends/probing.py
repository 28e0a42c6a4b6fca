"""What every framework's probe of the ceilings shares: sizes that fit, and timing that other work hardly disturbs.

On a CPU the samples are short, so that some fall between two of the scheduler's switches, and the best one counts.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import psutil

from workbench.core.host import hardware
from workbench.core.session import Session

Call = Callable[[], object]
ROW = 4096  # float32 values, in the matrix that is read
LEAST_READ_BYTES = 128 << 20
MOST_READ_BYTES = {"cpu": 448 << 20, "cuda": 2 << 30}
CACHES_READ = {"cpu": 8, "cuda": 32}  # a GPU needs a longer read, to hide the start and the end of its kernel
CORE_READ_BYTES = 8 << 20  # in one sample
SIDES = {"cpu": (256, 512, 1024, 2048, 4096), "cuda": (2048, 4096, 8192)}
MATMUL_BYTES = 24  # for each value of a square: its operands and result, with their copies
LONG_MS = 10  # a product that takes this long has reached the peak
READ_S = 0.5
MATMUL_S = 0.15


def cores(session: Session) -> int:
    """Count the cores that this process may use. A probe takes them all, whatever the model was given."""
    usable = session.device.facts["cores"]
    return min(usable, psutil.cpu_count(logical=False) or usable)


def _spare_bytes(session: Session) -> int:
    free = session.free_bytes()
    return (hardware.free_memory() if free is None else free) // 2


def read_rows(session: Session) -> int:
    """Size the matrix that is read: far beyond the cache, and within half of the free memory."""
    kind = session.device.kind
    cache = session.device.facts.get("cache_bytes") or 32 << 20
    wanted = min(max(CACHES_READ[kind] * cache, LEAST_READ_BYTES), MOST_READ_BYTES[kind])
    spare = _spare_bytes(session)
    hardware.require_memory(min(wanted, 4 * cache), "a read beyond the cache", spare)
    return min(wanted, spare) // (4 * ROW)


def pieces(session: Session, rows: int) -> list[slice]:
    """Cut that matrix into the samples of a CPU."""
    step = min(cores(session) * CORE_READ_BYTES // (4 * ROW), rows)
    return [slice(start, start + step) for start in range(0, rows - step + 1, step)]


def read_gbs(reads: Sequence[Call], piece: slice) -> float:
    """Take each piece's best time, and then the median piece, since a cache may have kept a few."""
    return 4 * ROW * (piece.stop - piece.start) / statistics.median(best_ms(reads, READ_S)) / 1e6


def matmul_tflops(session: Session, ms_of: Callable[[int], float]) -> float:
    """Time square products of growing sides. A CPU without bf16 instructions can be a hundred times slower in it."""
    spare = _spare_bytes(session)
    sides = SIDES[session.device.kind]
    hardware.require_memory(MATMUL_BYTES * sides[0] ** 2, "a large matmul", spare)
    rates = []
    for side in (side for side in sides if MATMUL_BYTES * side**2 <= spare):
        ms = ms_of(side)
        rates.append(2 * side**3 / ms / 1e9)
        if ms > LONG_MS:
            break
    return max(rates)


def best_ms(calls: Iterable[Call], seconds: float) -> list[float]:
    """Let the calls take turns, at least twice, and return the best time of each."""
    best = dict.fromkeys(calls, math.inf)
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < 2 or time.perf_counter() < deadline:
        for call, ms in best.items():
            start = time.perf_counter()
            call()
            best[call] = min(ms, (time.perf_counter() - start) * 1e3)
        rounds += 1
    return list(best.values())
