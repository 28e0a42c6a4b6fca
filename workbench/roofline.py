"""Ceilings, from a data sheet or measured, and the floor that they predict."""

import contextlib
import dataclasses
import hashlib
import json
import math
import platform
import re
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Literal

import psutil
import pydantic

from workbench import files, progress
from workbench.errors import WorkbenchError, nearest
from workbench.parameters import Format, Strict, one_of

if TYPE_CHECKING:
    from workbench.session import Session

FIDELITY_PASSES = {"LoFi": 1, "HiFi2": 2, "HiFi3": 3, "HiFi4": 4}
# The fidelity that uses every bit of each weight format.
FIDELITY = {"bfp4_b": "LoFi", "bfp8_b": "HiFi2", "bf16": "HiFi4", "float32": "HiFi4"}
TENSIX_FLOP_PER_CYCLE = 4096  # at LoFi


@dataclasses.dataclass(frozen=True)
class Floor:
    """A prediction: no implementation that moves these bytes and does these FLOPs can be faster."""

    memory_ms: float
    compute_ms: float

    @property
    def ms(self) -> float:
        return max(self.memory_ms, self.compute_ms)

    @property
    def binds(self) -> str:
        return "memory" if self.memory_ms >= self.compute_ms else "compute"


@dataclasses.dataclass(frozen=True)
class Ceilings:
    device: str
    source: Literal["measured", "data sheet"]
    gbs: float
    tflops: dict[str, float]  # by dtype; only those that the device has

    def floor(self, nbytes: float, flops: Mapping[str, float]) -> Floor:
        """`flops` is by dtype, as `counting.flops_by_dtype` gives it."""
        if missing := [dtype for dtype in flops if dtype not in self.tflops]:
            raise WorkbenchError(f"{self.device} has no {self.source} matmul rate for {', '.join(missing)}")
        return Floor(nbytes / self.gbs / 1e6, sum(n / self.tflops[dtype] / 1e9 for dtype, n in flops.items()))


class Card(Strict):
    """One file of params/devices/."""

    name: str
    kind: Annotated[str, one_of("tt", "cuda", "cpu")]
    matches: str = ""  # words of the name that the driver reports
    gbs: pydantic.PositiveFloat
    memory_gb: pydantic.PositiveFloat | None = None
    tflops: dict[Format, pydantic.PositiveFloat] = pydantic.Field(default_factory=dict)  # dense
    grid: tuple[pydantic.PositiveInt, pydantic.PositiveInt] | None = None  # Tenstorrent: usable cores, x by y
    ghz: pydantic.PositiveFloat | None = None
    source: str = ""

    def ceilings(self, fidelity: str | None = None) -> Ceilings:
        """Tenstorrent's rates follow from the usable cores and `fidelity`, by default each format's own."""
        tflops = {}
        if self.grid and self.ghz:
            peak = self.grid[0] * self.grid[1] * self.ghz * TENSIX_FLOP_PER_CYCLE / 1e3
            tflops = {dtype: peak / FIDELITY_PASSES[fidelity or own] for dtype, own in FIDELITY.items()}
        return Ceilings(self.name, "data sheet", self.gbs, tflops | self.tflops)


def cards() -> dict[str, Card]:
    return {
        name.lower(): files.read_data(path, Card) for name, path in files.catalogue("params", "devices/*.yaml").items()
    }


def card(name: str) -> Card:
    known = cards()
    if name.lower() not in known:
        raise WorkbenchError(f"unknown target {name!r}: {nearest(name, known)}, or add a file to params/devices/")
    return known[name.lower()]


def card_of(device_name: str) -> Card | None:
    """The data sheet of a device in hand: the one with the longest `matches` found in its name."""
    found = [c for c in cards().values() if c.matches and re.search(rf"\b{re.escape(c.matches)}", device_name, re.I)]
    return max(found, key=lambda c: len(c.matches), default=None)


def measured(session: "Session", dtypes: Sequence[str]) -> Ceilings:
    """Cached for 30 days, or until the host, the device or what sets its speed changes."""
    device = session.device
    steady = {k: v for k, v in device.facts.items() if not k.startswith("current_")}
    identity = json.dumps([platform.node(), device.name, device.index, steady], sort_keys=True, default=str)
    path = files.cache_dir("ceilings") / f"{device.kind}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"
    try:
        rates = files.read_data(path, dict[str, float | None])
    except WorkbenchError:
        rates = {}
    if (rates.get("expires") or 0) < time.time():
        rates = {}
    if missing := [what for what in dict.fromkeys(("read", *dtypes)) if what not in rates]:
        progress.say(f"measuring the ceilings of {device.name}: {', '.join(missing)}")
        busy = device.kind == "cpu" and psutil.cpu_percent(0.2) > 30
        rates |= {what: session.probe(what) for what in missing}
        # Rates taken beside other work are too low, so they are kept only for a while.
        with contextlib.suppress(WorkbenchError):  # a read-only home only costs the cache
            expiry = min(rates.get("expires") or math.inf, time.time() + (600 if busy else 30 * 86400))
            files.write_atomic(path, json.dumps(rates | {"expires": expiry}))
    tflops = {dtype: rate for dtype in dtypes if (rate := rates[dtype])}
    return Ceilings(device.name, "measured", rates["read"] or 0.0, tflops)
