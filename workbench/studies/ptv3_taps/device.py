"""The side under test: a live port's replays, or a dump."""

import contextlib
import copy
import dataclasses
import functools
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.backends import dumps
from workbench.core.errors import WorkbenchError
from workbench.core.host import files, progress
from workbench.core.trace import Trace
from workbench.models.ptv3 import network, tables
from workbench.models.ptv3.network import HEAT, TOP_K
from workbench.models.ptv3.port import Builtin
from workbench.runner import ports
from workbench.runner.run import Run
from workbench.studies.ptv3_taps.layouts import Layout
from workbench.studies.ptv3_taps.params import Params, number_format
from workbench.studies.ptv3_taps.reference import Reference

Arrays = dict[str, np.ndarray]
GIVEN = {"detteacher": [TOP_K], "qhead": ["det.shared", HEAT, TOP_K]}  # the reference's taps that a variant reads


@dataclasses.dataclass(repr=False)
class Taps:
    """What the port gave, in the reference's names and layout."""

    reference: Reference
    dtype: str | None  # None where nobody has said
    variants: dict[str, Arrays] = dataclasses.field(default_factory=dict)
    numerics: str = "native"
    has_values: bool = True
    trace: Trace | None = None  # of the variant `taps`, if the port shows it and can have a time
    capture_s: float | None = None
    replay_taps_s: float | None = None
    differ_from_eager: list[str] | None = None

    @property
    def chained(self) -> Arrays:
        return self.variants.get("dettaps", {}) | self.variants["taps"]

    @functools.cached_property
    def usable(self) -> Arrays:
        """Those that the reference's next module can read."""
        wanted = self.reference.taps if self.has_values else {}
        found = {tap: x for tap, x in self.chained.items() if tap in wanted and x.shape == wanted[tap].shape}
        if TOP_K in found and not (found[TOP_K].min() >= 0 and found[TOP_K].max() < wanted[HEAT].size):
            del found[TOP_K]
        return found

    @functools.cached_property
    def expected(self) -> Arrays:
        """The reference's taps. Its query head follows the port's top-k, so that both have the same queries."""
        reference = self.reference
        if TOP_K not in self.usable:
            return reference.taps
        queries = network.graph(reference.modules, "query")
        given = {tap: x for tap, x in reference.taps.items() if tap not in queries} | {TOP_K: self.usable[TOP_K]}
        followed = given | network.walk(queries, reference.step, given)
        return {tap: followed[tap] for tap in reference.taps}


def replay(run: Run[Params], reference: Reference) -> Taps:
    """Read the dump, or else capture and replay each variant of the port, which stays open until the run ends."""
    p = run.params
    layout = Layout(reference, p.tap_names, p.row_order)
    found = _read_dump(run, reference, layout) if p.device_taps else _Live(run, reference, layout).replay_all()
    dumps.require_a_tap(found.variants["taps"], reference.taps, str(p.device_taps or p.port or "the port"))
    if TOP_K not in found.chained and network.graph(reference.modules, "query").keys() & found.chained.keys():
        run.warn(f"without {TOP_K} the query rows may be other queries than the reference's: dump it too", "reference")
    return found


def _read_dump(run: Run[Params], reference: Reference, layout: Layout) -> Taps:
    p = run.params
    assert p.device_taps
    taps = layout.conform(dumps.read(p.device_taps))
    run.record["implementation"] = f"the dump {p.device_taps.name}@{files.fingerprint([p.device_taps])}"  # as a commit
    for name in ("eager_check", "qhead"):
        if getattr(p, name):
            run.warn(f"{name} needs a live port, and does nothing with device_taps", "parameter")
    return Taps(reference, p.dtype, {"taps": taps})


class _Live:
    def __init__(self, run: Run[Params], reference: Reference, layout: Layout) -> None:
        p = run.params
        self.run = run
        self.reference = reference
        self.layout = layout
        setup = dataclasses.replace(reference.setup, device=run.claim().spec)
        if p.port:  # it may change them in place, and the reference shares their memory
            setup = dataclasses.replace(setup, weights=copy.deepcopy(setup.weights), frame=copy.deepcopy(setup.frame))
        self.port: Any = (ports.load(p.port) if p.port else Builtin)(setup)
        if hasattr(self.port, "close"):
            run.closing(contextlib.closing(self.port))
        ports.require_members(self.port, ["replay"], p.port)
        self.frame = tables.inputs(reference.setup.frame, setup.config, setup.capacities, p.det)

    def variants(self) -> list[str]:
        """List those that are asked for, with `taps` last: a port may hold one trace at a time."""
        p = self.run.params
        asked = {"dettaps": p.det, "detteacher": p.det and not p.no_teacher, "qhead": p.det and p.qhead}
        offered = getattr(self.port, "variants", ["dettaps"])
        if lacking := [name for name in asked if asked[name] and name not in offered]:
            self.run.warn(f"the port has no variant {' or '.join(lacking)}", "parameter")
        return [*(name for name in asked if asked[name] and name in offered), "taps"]

    def replay_all(self) -> Taps:
        port = self.port
        dtype = self.run.params.dtype or getattr(port, "dtype", None)
        mode = self.run.record["device"]["mode"]
        found = Taps(self.reference, dtype and number_format(dtype), has_values=mode != "mock")
        found.numerics = getattr(port, "numerics", "native")
        capture_s = 0.0
        for variant in progress.track(self.variants(), "variants"):
            inputs = self.frame | self._given(variant)
            start = time.perf_counter()
            if hasattr(port, "capture"):  # on blank inputs, so that a replay which ignores its inputs cannot pass
                port.capture(variant, {name: np.zeros_like(x) for name, x in inputs.items()})
                capture_s += time.perf_counter() - start
            start = time.perf_counter()
            found.variants[variant] = self._conform(port.replay(variant, inputs))
        if mode == "real" and found.numerics == "native":
            found.replay_taps_s = time.perf_counter() - start
            found.capture_s = capture_s or None
            found.trace = port.trace if isinstance(getattr(port, "trace", None), Trace) else None
        if self.run.params.eager_check:
            differing = self._against_eager(found.variants["taps"])
            found.differ_from_eager = differing if found.has_values else None
        return found

    def _given(self, variant: str) -> Arrays:
        taps = {name: self.reference.taps[name] for name in GIVEN.get(variant, ())}
        return {name: x.astype(np.int32) if name == TOP_K else x for name, x in taps.items()}

    def _against_eager(self, taps: Arrays) -> list[str] | None:
        if not hasattr(self.port, "eager"):
            self.run.warn("eager_check does nothing: the port has no eager(variant, inputs)", "parameter")
            return None
        eager = self._conform(self.port.eager("taps", self.frame))
        shared = [tap for tap in self.reference.taps if tap in taps]
        return [tap for tap in shared if tap not in eager or taps[tap].tobytes() != eager[tap].tobytes()]

    def _conform(self, taps: Any) -> Arrays:
        if not isinstance(taps, Mapping):
            raise WorkbenchError(f"{self.run.params.port} returned a {type(taps).__name__}, not a dict of taps by name")
        return self.layout.conform(taps)
