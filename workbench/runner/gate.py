"""Is a new version of a model slower than the old, or are its answers other? The two take turns until that is settled.

Each version lives in a process of its own, so both may be one package at two commits. A round starts a new pair of
processes, since two processes of one program can differ by more than their replays do.

On a CPU each computes on one thread. A pool's threads wait for one another at every op, so beside other work a replay
takes up to twenty times as long, by the scheduler's luck, and that luck stays with a process.
"""

import contextlib
import dataclasses
import functools
import os
import random
import statistics
import sys
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from workbench.backends import frameworks, variants
from workbench.backends.sessions import Sessions
from workbench.core import interleave, kept, timing, wording
from workbench.core.errors import WorkbenchError
from workbench.core.host import hardware, lock, progress
from workbench.core.record import Row
from workbench.report import answers
from workbench.runner import factories
from workbench.runner.worker import Worker, WorkerFailed

ROUND_S = 1.0  # of turns, in each pair of processes
TURN_MS = 2.0  # a turn is as many replays as take this long, and at least two
START_TIMEOUT_S = 1800
THREADS = ("OMP_NUM_THREADS", "PJRT_NPROC")  # of torch and BLAS, and of JAX

Setup = Callable[[], Callable[[Row], Row]]  # runs in a worker, and gives the function that takes one turn


@dataclasses.dataclass(frozen=True)
class Outcome:
    answer: answers.Answer
    before_ms: list[float]  # in each round
    after_ms: list[float]
    min_effect: float

    @property
    def ratio(self) -> interleave.Ratio:
        return interleave.time_ratio(self.before_ms, self.after_ms, paired=True)

    @property
    def verdict(self) -> str:
        """slower, faster or same; "not slower", where only a gain is left open; or else unsettled."""
        if len(self.before_ms) < interleave.MIN_PROCESSES:
            return "unsettled"
        found = self.ratio.verdict(self.min_effect)
        if found != "ambiguous":
            return found
        return "not slower" if self.ratio.high <= 1 + self.min_effect else "unsettled"

    def sentence(self) -> str:
        ratio = self.ratio
        before_ms = statistics.median(self.before_ms)
        evidence = wording.plural(len(self.before_ms), "round")
        if len(self.before_ms) >= interleave.MIN_PROCESSES:
            evidence = f"{ratio.low:.3f} to {ratio.high:.3f}, {evidence}"
        state = {"same": "It is as fast", "unsettled": "Its speed is unsettled"}.get(
            self.verdict, f"It is {self.verdict}"
        )
        times = f"{wording.ms(before_ms)} to {wording.ms(before_ms * ratio.value)}"
        return f"{answers.sentence([self.answer])} {state}: {times}, or {ratio.value:.3f} times as long ({evidence})."


def threads() -> int:
    """Return the number of CPU threads on which each version computes."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() and int(asked) else 1


def gate(
    before: Setup, after: Setup, budget_s: float = 300, min_effect: float = 0.05, tolerance: float | None = None
) -> Outcome:
    """Add rounds until the interval of the ratio decides, or the budget is spent."""
    deadline = time.monotonic() + budget_s
    order = random.Random(0)
    before_ms: list[float] = []
    after_ms: list[float] = []
    while True:
        began = time.monotonic()
        with _started(before, after) as workers:
            if not before_ms:
                old, new = (worker.call({"ask": "outputs"}, START_TIMEOUT_S)["outputs"] for worker in workers)
                answer = answers.judge("the model", old, new, tolerance)
            ms, ratio = _round(workers, order)
        before_ms.append(ms)
        after_ms.append(ms * ratio)
        progress.say(f"round {len(before_ms)}: {ratio:.3f} times the time")
        outcome = Outcome(answer, before_ms, after_ms, min_effect)
        if outcome.verdict != "unsettled" or 2 * time.monotonic() - began > deadline:
            return outcome


@contextlib.contextmanager
def _started(before: Setup, after: Setup) -> Iterator[list[Worker]]:
    workers = [Worker(dict.fromkeys(THREADS, str(threads()))) for _ in range(2)]
    try:
        for worker, setup in zip(workers, (before, after), strict=True):
            worker.start(setup, START_TIMEOUT_S)
        yield workers
    except WorkerFailed as failure:
        raise WorkbenchError(str(failure)) from None
    finally:
        for worker in workers:
            worker.close()


def _round(workers: list[Worker], order: random.Random) -> tuple[float, float]:
    """Take pairs of turns, each in random order. Return the old version's time, and the new one's over it."""
    times: tuple[list[float], list[float]] = ([], [])
    end = time.monotonic() + ROUND_S
    while len(times[0]) < interleave.MIN_PAIRS or time.monotonic() < end:
        turn = {"ask": "turn", "core": order.randrange(1 << 16)}
        for side in order.sample((0, 1), 2):
            times[side].append(workers[side].call(turn, START_TIMEOUT_S)["ms"])
    return statistics.median(times[0]), interleave.time_ratio(*times, paired=True).value


def turns_of(trace: Any) -> Callable[[Row], Row]:
    """Give a worker's answers for a trace. A turn's time is its fastest replay: other work only ever adds to one."""
    timing.validate_replay(trace)
    replays = max(2, int(TURN_MS / min(timing.sample_ms(trace) for _ in range(3))))

    def answer(request: Row) -> Row:
        if request["ask"] == "outputs":
            return {"outputs": kept.take(trace.replay())}
        _move_to(request["core"])
        return {"ms": min(timing.sample_ms(trace) for _ in range(replays))}

    return answer


def _move_to(core: int) -> None:
    """Start both turns of a pair on one core. Left alone, each process keeps to its own, and cores differ in speed."""
    if sys.platform == "linux":
        allowed = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [allowed[core % len(allowed)]])
        os.sched_setaffinity(0, allowed)


def _trees(before: str, after: str) -> tuple[Path, Path] | None:
    """Return the roots of two checkouts: each factory's folder, less the folders that the two paths end in alike."""
    files = [spec.rpartition(":")[0] for spec in (before, after)]
    if not all(file.endswith(".py") for file in files):
        return None
    old, new = (Path(file).expanduser().resolve().parent for file in files)
    if old == new:
        return None
    while old.name == new.name:
        old, new = old.parent, new.parent
    return old, new


def _put_first(file: Path, tree: Path) -> None:
    """Let imports find the file's folder, and those above it in its tree, before any installed package."""
    folders = [folder for folder in file.parents if folder.is_relative_to(tree)]
    sys.path[:0] = [os.fspath(path) for folder in folders for path in (folder, folder / "src") if path.is_dir()]


def _refuse_other_tree(spec: str, own: Path, other: Path, imported_before: set[str]) -> None:
    for name in sorted(sys.modules.keys() - imported_before):
        file = vars(sys.modules[name]).get("__file__") if isinstance(sys.modules[name], types.ModuleType) else None
        path = Path(file) if isinstance(file, str) and os.path.isabs(file) else None
        if path is None or "site-packages" in path.parts or name.partition(".")[0] == "workbench":
            continue
        homes = [tree for tree in (own, other) if path.resolve().is_relative_to(tree)]
        if homes and max(homes, key=lambda tree: len(tree.parts)) == other:
            raise WorkbenchError(f"{spec} imports {name} from the other version, at {path}: put its own under {own}")


def _load(spec: str, device: str, dtype: str | None, trees: tuple[Path, Path] | None) -> Callable[[Row], Row]:
    """Capture a model in its worker. `trees` are its own checkout, which it must import from, and the other's."""
    model, inputs = spec, None
    imported_before = set(sys.modules)
    if not frameworks.is_onnx(spec):
        if (name := spec.rpartition(":")[0]).endswith(".py"):
            file = Path(name).expanduser().resolve()
            _put_first(file, trees[0] if trees else file.parent)
        model, args, kwargs = factories.call_model(spec, {}, {})
        inputs = kwargs or args
    options = {"threads": threads()} if frameworks.is_onnx(spec) else {}  # onnxruntime reads no variable
    sessions = Sessions.of(model, inputs, device, None, None, **options)
    adapter, _ = variants.to_run(model, inputs, sessions, variants.Options.parse(dtype, None))
    trace = adapter.capture()
    if trace is None:
        raise WorkbenchError(f"{spec} has no time in {dtype}, which is emulated on {sessions.main.device.name}")
    if trees:
        _refuse_other_tree(spec, *trees, imported_before)
    return turns_of(trace)


def gate_models(before: str, after: str, device: str, dtype: str | None, **limits: Any) -> Outcome:
    """Gate two factories or ONNX files. One lock is held for both, which the workers inherit."""
    found = hardware.resolve(device, ("cuda", "cpu"))  # Tenstorrent's driver gives a card to one process
    held = lock.acquire(found.lock_key)
    try:
        trees = _trees(before, after)
        old = functools.partial(_load, before, found.spec, dtype, trees)
        new = functools.partial(_load, after, found.spec, dtype, trees and (trees[1], trees[0]))
        return gate(old, new, **limits)
    finally:
        del held
