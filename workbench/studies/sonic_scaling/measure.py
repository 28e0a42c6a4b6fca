"""Measuring one engine: a checked row for each batch, then the search for its deadline."""

import contextlib
import dataclasses
import gc
import re
from collections.abc import Iterator

from workbench import formats, hardware, progress, timing
from workbench.devices.ort_session import fallback_warnings
from workbench.errors import WorkbenchError, one_line
from workbench.record import Row
from workbench.roofline import Ceilings
from workbench.run import Run
from workbench.studies.sonic_scaling import engines, search
from workbench.studies.sonic_scaling.params import Params
from workbench.studies.sonic_scaling.port import Engine
from workbench.studies.sonic_scaling.workload import Workload
from workbench.trace import Trace

WARMUP = 3
UNTIMED = dict.fromkeys(("ms_per_tick", "median_ms", "env_steps_per_s", "envs_at_50hz"))
NO_MEMORY = re.compile(r"out of memory|failed to allocate|bad_alloc|GB of memory|MemoryError", re.IGNORECASE)


@dataclasses.dataclass
class Result:
    """One engine that ran."""

    labels: Row  # what each of its rows starts with
    builtin: bool
    ceilings: Ceilings | None
    weight_bytes: int  # read from memory in each tick
    flops: int  # for each environment
    rows: list[Row] = dataclasses.field(default_factory=list)
    deadline: search.Search | None = None

    @property
    def name(self) -> str:
        return f"{self.labels['engine']} {self.labels['dtype']}"

    @property
    def timed(self) -> list[Row]:
        return sorted((row for row in self.rows if row.get("ms_per_tick")), key=lambda row: row["batch"])

    @property
    def medians_ms(self) -> dict[int, float]:
        ladder = {probe.batch: probe.median_ms for probe in self.deadline.ladder} if self.deadline else {}
        return ladder | {row["batch"]: row["median_ms"] for row in self.timed}

    def floor_ms(self, batch: float) -> float | None:
        dtype = self.labels["dtype"]
        return self.ceilings.floor(self.weight_bytes, {dtype: batch * self.flops}).ms if self.ceilings else None


def measure_all(run: Run[Params], workload: Workload) -> list[Result]:
    """One engine is open at a time, so that none holds memory or threads while another is timed."""
    device = run.claim(hardware.KINDS if run.params.port else ("cuda", "cpu"))
    results = []
    for choice in engines.choose(run.params, device):
        if engine := _open(run, workload, choice, device):
            with contextlib.closing(engine.session):
                results.append(_measure(run, workload, engine, choice.builtin))
        del engine
        gc.collect()
    run.record["deadline_searches"] = {result.name: result.deadline for result in results}
    run.save()
    return results


def _open(run: Run[Params], workload: Workload, choice: engines.Choice, device: hardware.Device) -> Engine | None:
    try:
        engine = choice.factory(workload.policy, device.spec)
    except Exception as error:
        if not choice.builtin or choice.name == "ort_cpu":
            raise WorkbenchError(f"cannot open {run.params.port or choice.name}: {one_line(error)}") from error
        status = "skipped" if isinstance(error, WorkbenchError) else "error"
        for batch in run.params.batch:
            labels = {"engine": choice.name, "dtype": choice.dtype, "batch": batch, "device": choice.kind}
            run.add_row(**labels, **UNTIMED, status=status, reason=one_line(error))
        return None
    if missing := [name for name in (*Engine.__annotations__, "capture") if not hasattr(engine, name)]:
        raise WorkbenchError(f"{run.params.port} did not give an Engine: it lacks {', '.join(missing)}")
    if not choice.builtin and engine.name in (run.params.engines or ()):
        raise WorkbenchError(
            f"{run.params.port} calls itself {engine.name}, as a built-in engine of this run is called"
        )
    if engine.session.device.kind == device.kind:
        run.use_device(dataclasses.replace(engine.session.device, facts=_facts(run) | engine.session.device.facts))
    return engine


def _facts(run: Run[Params]) -> Row:
    return run.device.facts if run.device else {}


def _measure(run: Run[Params], workload: Workload, engine: Engine, builtin: bool) -> Result:
    p, device, cost, dtype = run.params, engine.session.device, workload.cost, formats.canonical(engine.dtype)
    labels = {"engine": engine.name, "dtype": dtype, "device": device.kind, "host_copies": engine.host_copies}
    labels |= {"implementation": "builtin" if builtin else run.record["implementation"], "numerics": "native"}
    if providers := getattr(engine, "providers", None):
        labels["providers"] = ", ".join(providers)
    nbytes = cost.weight_bytes if dtype in ("float32", "tf32") else formats.nbytes((1, cost.parameters), dtype)
    if nbytes <= (device.facts.get("cache_bytes") or 0):  # they stay there from one tick to the next
        nbytes = 0
    result = Result(labels, builtin, _ceilings(run, engine, dtype), nbytes, cost.flops)

    for batch in progress.track(p.batch, result.name):
        try:
            row = _row(p, workload, engine, result, batch)
        except Exception as error:  # a port may raise anything
            row = {"status": "rejected" if NO_MEMORY.search(one_line(error)) else "error", "reason": one_line(error)}
        result.rows.append(run.add_row(**{"engine": engine.name, "batch": batch, **labels, **UNTIMED, **row}))
    if device.mode == "real" and all(row["status"] in ("ok", "rejected") for row in result.rows):
        _search(run, workload, engine, result)
    return result


def _ceilings(run: Run[Params], engine: Engine, dtype: str) -> Ceilings | None:
    try:
        ceilings = engine.session.ceilings([dtype])
    except WorkbenchError as error:
        run.warn(f"{engine.name} has no floor: {error}")
        return None
    return ceilings if ceilings and ceilings.gbs and dtype in ceilings.tflops else None


@contextlib.contextmanager
def _captured(workload: Workload, engine: Engine, batch: int) -> Iterator[Trace]:
    hardware.require_memory(workload.cost.host_bytes(batch, engine.session.device.kind == "cpu"), f"batch={batch}")
    trace = engine.capture(*workload.timed_inputs(batch))
    try:
        yield trace
    finally:
        trace.release()


def _check(workload: Workload, engine: Engine, trace: Trace, batch: int) -> Row:
    """The inputs are not those of the capture, so a stale replay fails too."""
    if engine.session.device.mode == "mock":  # it computes only zeros
        return {}
    return workload.check(trace.replay(*workload.mixed_inputs(batch)), batch, formats.canonical(engine.dtype))


def _row(p: Params, workload: Workload, engine: Engine, result: Result, batch: int) -> Row:
    with _captured(workload, engine, batch) as trace:
        row = _check(workload, engine, trace, batch)
        if row.get("status") == "wrong":
            return row
        trace.load(workload.timed_inputs(batch))
        floor_ms = result.floor_ms(batch)
        timed = timing.time_replays(trace, WARMUP, p.repeats, budget_s=p.budget_s, percentile=50, floor_ms=floor_ms)
        row |= timed.row()
        kept = [text for text in timed.warnings if "verify=False" not in text]  # `_check` did more
        row["warnings"] = [text.replace("raise reps", "raise repeats") for text in kept]
        if engine.session.device.kind == "cuda" and hasattr(engine, "cpu_nodes"):
            nodes = getattr(trace, "cpu_nodes", engine.cpu_nodes)
            row |= {"cpu_nodes": ", ".join(nodes or ()) or None, "cuda_graph": getattr(trace, "cuda_graph", False)}
            row["warnings"] += fallback_warnings(nodes)
    if len(timed.samples_ms) < search.CONFIRM_TICKS:
        row |= {"p90_ms": None, "p95_ms": None}
    if ms := timed.mean_ms:
        rate = batch * 1e3 / ms
        row |= {"ms_per_tick": ms, "env_steps_per_s": rate, "envs_at_50hz": int(rate / 50)}
        row["tflops"] = rate * result.flops / 1e12
        if floor_ms and result.ceilings:
            share = row["tflops"] / result.ceilings.tflops[result.labels["dtype"]]
            row |= {"floor_ms": floor_ms, "x_floor": ms / floor_ms, "share_of_matmul_ceiling": share}
    return row


def _search(run: Run[Params], workload: Workload, engine: Engine, result: Result) -> None:
    def ticks(batch: int, count: int) -> list[float] | None:
        try:
            with _captured(workload, engine, batch) as trace:
                return timing.time_replays(trace, WARMUP, count).samples_ms
        except Exception as error:
            if NO_MEMORY.search(one_line(error)):
                return None
            raise

    p = run.params
    progress.say(f"{result.name}: searching for the largest batch within {p.deadline_ms:.3g} ms")
    try:
        found = search.largest_batch(ticks, p.deadline_ms, p.max_batch)
        if found.best:
            with _captured(workload, engine, found.max_envs) as trace:
                row = _check(workload, engine, trace, found.max_envs)
            if row.get("status") == "wrong":
                run.add_row(**{**result.labels, "batch": found.max_envs, **UNTIMED, **row})
                return
        result.deadline = found
        if jitter := [t for t in found.trials if search.is_jitter(t, p.deadline_ms)]:
            run.warn(
                f"{result.name}: jitter set the answer, as batch {jitter[0].batch} has a median tick of "
                f"{jitter[0].median_ms:.3g} ms but a p95 of {jitter[0].p95_ms:.3g} ms; stop other work on the host"
            )
    except Exception as error:
        reason = f"in the search for the deadline: {one_line(error)}"
        run.add_row(**result.labels, batch=None, **UNTIMED, status="error", reason=reason)
