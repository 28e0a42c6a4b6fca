"""Open each engine in turn, and capture its ticks."""

import contextlib
import dataclasses
import gc
import re
from collections.abc import Iterator
from typing import Any

from workbench.analysis.measure import Measurement
from workbench.backends.onnx.session import fallback_warnings
from workbench.core import formats
from workbench.core.errors import Rejected, WorkbenchError, one_line
from workbench.core.host import hardware
from workbench.core.record import Row
from workbench.core.roofline import Ceilings
from workbench.core.trace import Trace
from workbench.core.work import Work
from workbench.runner import ports
from workbench.runner.run import Run
from workbench.studies.sonic_scaling import engines
from workbench.studies.sonic_scaling.params import Params
from workbench.studies.sonic_scaling.port import Engine
from workbench.studies.sonic_scaling.workload import Workload

UNTIMED = dict.fromkeys(("ms_per_tick", "median_ms", "env_steps_per_s", "envs_at_50hz"))
NO_MEMORY = re.compile(r"out of memory|failed to allocate|bad_alloc|GB of memory|MemoryError", re.IGNORECASE)


@dataclasses.dataclass
class Bench:
    """An open engine, and the policy that it runs."""

    workload: Workload
    engine: Engine
    labels: Row  # what each of its rows says of it
    ceilings: Ceilings | None = None

    def work(self, batch: int) -> Work:
        return self.workload.cost.work(batch, self.labels["dtype"])

    @contextlib.contextmanager
    def captured(self, batch: int) -> Iterator[Trace]:
        """Capture one tick on the timed inputs. Where memory runs out, now or later, this raises `Rejected`."""
        on_cpu = self.engine.session.device.kind == "cpu"
        try:
            hardware.require_memory(self.workload.cost.host_bytes(batch, on_cpu), f"batch={batch}")
            trace = self.engine.capture(*self.workload.timed_inputs(batch))
            trace.checked_elsewhere()
            try:
                yield trace
            finally:
                trace.release()
        except Exception as error:  # each framework has its own way to say so
            if NO_MEMORY.search(one_line(error)):
                raise Rejected(one_line(error)) from error
            raise

    def outputs(self, trace: Trace, batch: int) -> Any:
        """Replay on other inputs than the capture's, so that a stale replay fails too. The mock gives None."""
        if self.engine.session.device.mode == "mock":
            return None
        outputs = trace.replay(*self.workload.mixed_inputs(batch))
        trace.load(self.workload.timed_inputs(batch))
        return outputs

    def columns(self, trace: Trace, batch: int, measured: Measurement) -> Row:
        """Return the fields that only this study has. They go by the mean tick, as a rollout's throughput does."""
        row = self.labels | UNTIMED
        tick_ms = measured.timing.mean_ms
        if tick_ms is None:
            return row
        rate = batch * 1e3 / tick_ms
        row |= {"ms_per_tick": tick_ms, "median_ms": measured.timing.median_ms}
        row |= {"env_steps_per_s": rate, "envs_at_50hz": int(rate / 50)}
        row["tflops"] = tflops = self.work(batch).flops / tick_ms / 1e9
        if self.ceilings:
            row["share_of_matmul_ceiling"] = tflops / self.ceilings.rate(self.labels["dtype"])
        if self.engine.session.device.kind == "cuda" and hasattr(self.engine, "cpu_nodes"):
            nodes = getattr(trace, "cpu_nodes", self.engine.cpu_nodes)
            row |= {"cpu_nodes": ", ".join(nodes or ()) or None, "cuda_graph": getattr(trace, "cuda_graph", False)}
            row["warnings"] = fallback_warnings(nodes)
        return row


def benches(run: Run[Params], workload: Workload) -> Iterator[Bench]:
    """Open each engine in turn, so that none holds memory or threads while another is timed.

    One that cannot be opened gets its rows here, with the reason.
    """
    device = run.claim(hardware.KINDS if run.params.port else ("cuda", "cpu"))
    for choice in engines.choose(run.params, device):
        engine = _open(run, workload, choice, device)
        if engine is None:
            continue
        bench = Bench(workload, engine, _labels(run, engine, choice))
        with contextlib.closing(engine.session):
            try:
                bench.ceilings = engine.session.ceilings_for(bench.work(1))
            except WorkbenchError as error:
                run.warn(f"{engine.name} has no floor: {error}", "no_floor")
            yield bench
        del bench.engine, engine
        gc.collect()


def _open(run: Run[Params], workload: Workload, choice: engines.Choice, device: hardware.Device) -> Engine | None:
    p = run.params
    try:
        engine = choice.factory(workload.policy, device.spec)
    except Exception as error:
        if not choice.builtin or choice.name == "ort_cpu":
            raise WorkbenchError(f"cannot open {p.port or choice.name}: {one_line(error)}") from error
        status = "skipped" if isinstance(error, WorkbenchError) else "error"
        for batch in p.batch:
            labels = {"engine": choice.name, "dtype": choice.dtype, "batch": batch, "device": choice.kind}
            run.add_row(**labels, **UNTIMED, status=status, reason=one_line(error))
        return None
    ports.require_members(engine, (*Engine.__annotations__, "capture"), p.port)
    if not choice.builtin and engine.name in (p.engines or ()):
        raise WorkbenchError(f"{p.port} calls itself {engine.name}, as a built-in engine of this run is called")
    opened = engine.session.device
    if opened.kind == device.kind and run.device:
        run.use_device(dataclasses.replace(opened, facts=run.device.facts | opened.facts))
    return engine


def _labels(run: Run[Params], engine: Engine, choice: engines.Choice) -> Row:
    labels = {
        "engine": engine.name,
        "dtype": formats.canonical(engine.dtype),
        "device": engine.session.device.kind,
        "host_copies": engine.host_copies,
        "implementation": "builtin" if choice.builtin else run.record["implementation"],
        "numerics": "native",
    }
    if providers := getattr(engine, "providers", None):
        labels["providers"] = ", ".join(providers)
    return labels
