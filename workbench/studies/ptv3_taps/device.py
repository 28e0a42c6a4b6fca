"""The side under test: a live port's replays, or a dump."""

import copy
import dataclasses
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench import files, ports, progress
from workbench.errors import WorkbenchError, one_line
from workbench.models.ptv3 import tables
from workbench.models.ptv3.network import TOP_K
from workbench.models.ptv3.port import Builtin
from workbench.run import Run
from workbench.studies.ptv3_taps.layouts import Layout
from workbench.studies.ptv3_taps.parameters import Params, number_format
from workbench.studies.ptv3_taps.reference import Reference


@dataclasses.dataclass(repr=False)
class Outputs:
    variants: dict[str, dict[str, np.ndarray]]  # each variant's taps, in the reference's layout
    dtype: str | None  # None where nobody has said
    numerics: str = "native"
    has_values: bool = True
    capture_s: float | None = None
    replay_taps_s: float | None = None
    differ_from_eager: list[str] | None = None

    @property
    def chained(self) -> dict[str, np.ndarray]:
        return self.variants.get("dettaps", {}) | self.variants["taps"]


def read_dump(run: Run[Params], reference: Reference) -> Outputs:
    p = run.params
    assert p.device_taps
    taps = Layout(reference, p.tap_names, p.row_order).conform(files.read_npz(p.device_taps))
    _require_a_tap(taps, reference, str(p.device_taps))
    run.record["implementation"] = f"the dump {p.device_taps.name}@{files.fingerprint([p.device_taps])}"  # as a commit
    for name in ("eager_check", "qhead"):
        if getattr(p, name):
            run.warn(f"{name} needs a live port, and does nothing with device_taps")
    return Outputs({"taps": taps}, p.dtype)


def replay(run: Run[Params], reference: Reference) -> Outputs:
    """Capture each variant on blank inputs and replay it on the frame's, so that a stale replay cannot pass."""
    p, layout = run.params, Layout(reference, run.params.tap_names, run.params.row_order)
    setup = dataclasses.replace(reference.setup, device=run.claim().spec)
    if p.port:  # it may change them in place, and the reference shares their memory
        setup = dataclasses.replace(setup, weights=copy.deepcopy(setup.weights), frame=copy.deepcopy(setup.frame))
    try:
        port = (ports.load(p.port) if p.port else Builtin)(setup)
        try:
            return _replay(run, reference, port, layout)
        finally:
            if hasattr(port, "close"):
                port.close()
    finally:
        run.close()


def _replay(run: Run[Params], reference: Reference, port: Any, layout: Layout) -> Outputs:
    p, setup = run.params, reference.setup
    if not hasattr(port, "replay"):
        raise WorkbenchError(f"{p.port} returned a {type(port).__name__}, which has no replay(variant, inputs)")
    asked = {"taps": True, "dettaps": p.det, "detteacher": p.det and not p.no_teacher, "qhead": p.det and p.qhead}
    offered = {"taps", *getattr(port, "variants", ["dettaps"])}
    if lacking := [name for name, wanted in asked.items() if wanted and name not in offered]:
        run.warn(f"the port has no variant {' or '.join(lacking)}")
    dtype = p.dtype or getattr(port, "dtype", None)
    mode = run.record["device"]["mode"]
    outputs = Outputs({}, dtype and number_format(dtype), getattr(port, "numerics", "native"), mode != "mock")
    timed = mode == "real" and outputs.numerics == "native"
    frame = tables.inputs(setup.frame, setup.config, setup.capacities, p.det)

    def conform(taps: Any) -> dict[str, np.ndarray]:
        if not isinstance(taps, Mapping):
            raise WorkbenchError(f"{p.port} returned a {type(taps).__name__}, not a dict of taps by name")
        return layout.conform(taps)

    for variant in progress.track(
        [v for v, wanted in (asked | {"local": True}).items() if wanted and v in offered], "variants"
    ):
        inputs = frame | _forced(variant, reference)
        start = time.perf_counter()
        if hasattr(port, "capture"):
            port.capture(variant, {name: np.zeros_like(x) for name, x in inputs.items()})
            outputs.capture_s = (outputs.capture_s or 0) + time.perf_counter() - start if timed else None
        start = time.perf_counter()
        taps = outputs.variants[variant] = conform(port.replay(variant, inputs))
        if variant != "taps":
            continue
        outputs.replay_taps_s = time.perf_counter() - start if timed else None
        _require_a_tap(taps, reference, p.port or "the port")
        if p.eager_check and not hasattr(port, "eager"):
            run.warn("eager_check does nothing: the port has no eager(variant, inputs)")
        elif p.eager_check:
            eager = conform(port.eager(variant, inputs))
            shared = [tap for tap in reference.taps if tap in taps]
            differ = [tap for tap in shared if tap not in eager or taps[tap].tobytes() != eager[tap].tobytes()]
            outputs.differ_from_eager = differ if outputs.has_values else None
    return outputs


def _forced(variant: str, reference: Reference) -> dict[str, np.ndarray]:
    """The reference's taps that a variant reads in place of its own, padded to their buckets."""
    every = dict.fromkeys(name for inputs in reference.graph.values() for name in inputs)
    names = {"detteacher": [TOP_K], "qhead": ["det.shared", "det.heat_nms", TOP_K], "local": list(every)}
    forced = {}
    for name in names.get(variant, ()):
        x, level = reference.taps[name], reference.modules[name].level
        rows = len(x) if level is None else reference.setup.capacities[level]
        forced[name] = x.astype(np.int32) if name == TOP_K else tables.pad_rows(x, rows)
    return forced


def _require_a_tap(taps: Mapping[str, Any], reference: Reference, source: str) -> None:
    if not taps.keys() & reference.taps.keys():
        raise WorkbenchError(
            f"{source} has no tap that the reference has, such as {next(iter(reference.taps))}: "
            f"map its names ({one_line(', '.join(taps), 120) or 'it has none'}) with tap_names"
        )
