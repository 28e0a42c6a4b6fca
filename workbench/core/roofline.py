"""Ceilings, from a data sheet or measured, and the floor that they predict."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

import pydantic

from workbench.core import formats, wording
from workbench.core.errors import WorkbenchError, nearest
from workbench.core.host import files
from workbench.core.host.hardware import Device
from workbench.core.host.settings import Format, Strict, one_of

FIDELITY_PASSES = {"LoFi": 1, "HiFi2": 2, "HiFi3": 3, "HiFi4": 4}
# The fidelity that uses every bit of each weight format.
FIDELITY = {"bfp4_b": "LoFi", "bfp8_b": "HiFi2", "bf16": "HiFi4", "float32": "HiFi4"}
TENSIX_FLOP_PER_CYCLE = 4096  # at LoFi
TENSIX_L1_BYTES = {"wormhole": 1_499_136, "blackhole": 1_572_864}  # worker_l1_size, in ttnn's *_arch.yaml
TENSTORRENT = re.compile(r"Tenstorrent|Blackhole|Wormhole|^[np]\d+[a-z]?$")  # in the name of one of its boards


@dataclasses.dataclass(frozen=True)
class Ceilings:
    """The most that a device's memory and matrix units can do."""

    device: str
    source: Literal["measured", "data sheet"]
    gbs: float
    tflops: dict[str, float]  # by dtype; only those that the device has
    on_chip_bytes: int | None = None  # the most that it can keep of a weight, between two reads
    tensix: bool = False  # Tenstorrent's: the rates depend on the math fidelity, and L1 is no cache

    def charged_as(self, dtype: str) -> str:
        """The format at whose rate matmuls in `dtype` are charged, such that the floor stays a bound.

        Values can always be widened, so that is the fastest of `dtype` and the wider formats. Where the device has
        none of them, it is the widest that it has, which cannot be slower.
        """
        if not self.tflops:
            raise WorkbenchError(f"{self.device} has no {self.source} matmul rate")
        usable = [name for name in self.tflops if name == dtype or _bits(name) > _bits(dtype)]
        if not usable:
            widest = max(map(_bits, self.tflops))
            usable = [name for name in self.tflops if _bits(name) == widest]
        return max(usable, key=lambda name: (self.tflops[name], name == dtype))

    def rate(self, dtype: str) -> float:
        """TFLOP/s."""
        return self.tflops[self.charged_as(dtype)]

    def substitutions(self, dtypes: Iterable[str]) -> list[str]:
        """A sentence for each of `dtypes` that the device lacks."""
        return [
            f"{self.device} has no {self.source} rate for {dtype}, "
            f"so its matmuls are charged as {self.charged_as(dtype)}"
            for dtype in dtypes
            if dtype not in self.tflops
        ]

    def at_fidelity(self, fidelity: str) -> Self:
        """Return Tenstorrent's rates with every format at one math fidelity. These are at each format's own."""
        if not self.tensix:
            return self
        rates = dict(self.tflops)
        for dtype in rates.keys() & FIDELITY.keys():
            rates[dtype] *= FIDELITY_PASSES[FIDELITY[dtype]] / FIDELITY_PASSES[fidelity]
        return dataclasses.replace(self, tflops=rates)

    def memory_ms(self, nbytes: float) -> float:
        return nbytes / self.gbs / 1e6

    def compute_ms(self, flops: float, dtype: str) -> float:
        return flops / self.rate(dtype) / 1e9 if flops else 0.0

    def floor(self, nbytes: float, flops: Mapping[str, float]) -> "Floor":
        """From totals, with `flops` by dtype. `Work.floor` gives the unfused estimate too."""
        compute_ms = sum(self.compute_ms(count, dtype) for dtype, count in flops.items())
        return Floor(self.memory_ms(nbytes), compute_ms, ceilings=self, notes=tuple(self.substitutions(flops)))

    def _repr_html_(self) -> str:
        from workbench.core import display

        rates = {f"TFLOP/s in {dtype}": rate for dtype, rate in self.tflops.items()}
        return display.html_table([{"device": self.device, "ceilings": self.source, "GB/s": self.gbs} | rates])


@dataclasses.dataclass(frozen=True)
class Floor:
    """A predicted bound: the weights that are read, the inputs and the outputs cross memory once.

    A weight that is read again crosses again, but for what a cache can hold.

    `unfused_ms` adds up each op's own roofline, with its activations in memory. It is an estimate, and no bound.
    """

    memory_ms: float
    compute_ms: float
    unfused_ms: float | None = None
    ceilings: Ceilings | None = None
    notes: tuple[str, ...] = ()  # why it may be lower than it should be
    stages: Mapping[str, "Floor"] = dataclasses.field(default_factory=dict)

    @property
    def ms(self) -> float:
        if self.stages:
            return sum(stage.ms for stage in self.stages.values())
        return max(self.memory_ms, self.compute_ms)

    @property
    def binds(self) -> str:
        """Which of memory and compute sets the floor, or most of it."""
        if self.stages:
            waiting_ms = sum(stage.ms for stage in self.stages.values() if stage.binds == "memory")
            return "memory" if 2 * waiting_ms >= self.ms else "compute"
        return "memory" if self.memory_ms >= self.compute_ms else "compute"

    def is_of(self, device: Device) -> bool:
        card = card_of(device.name, device.kind)
        return self.ceilings is not None and self.ceilings.device in (device.name, card and card.name)

    def row(self) -> dict[str, float | str | None]:
        return {
            "floor_ms": self.ms,
            "unfused_ms": self.unfused_ms,
            "binds": self.binds,
            "floor_device": self.ceilings.device if self.ceilings else None,
            "floor_source": self.ceilings.source if self.ceilings else None,
        }

    def _repr_html_(self) -> str:
        from workbench.core import display

        where = f" on {self.ceilings.device}, at its {self.ceilings.source} rates," if self.ceilings else ""
        text = (
            f"The predicted floor{where} is {wording.ms(self.ms)}, and {self.binds} binds: memory needs "
            f"{wording.ms(self.memory_ms)}, and the matmuls {wording.ms(self.compute_ms)}."
        )
        if self.unfused_ms is not None:
            text += f" With no op fused, the estimate is {wording.ms(self.unfused_ms)}."
        cautions = [display.Caution(f"Note: {note}.")._repr_html_() for note in self.notes]
        return display.Note(text)._repr_html_() + "".join(cautions)


@functools.cache
def _bits(dtype: str) -> int:
    """How wide a format's matmuls are. Any other type, such as int8 or float64, has its width in its name."""
    if dtype == "tf32":
        return 19
    if dtype in formats.STORAGE:
        return formats.STORAGE[dtype][0]
    width = re.search(r"\d+", dtype)
    return int(width[0]) if width else 32


def worth_measuring(dtypes: Iterable[str]) -> list[str]:
    """The rates that a floor for matmuls in `dtypes` needs: their own, and those that they may be widened to."""
    wanted = list(dtypes)
    if any(_bits(dtype) < 16 for dtype in wanted):
        wanted.append("bf16")
    return list(dict.fromkeys([*wanted, "float32"]))


class Card(Strict):
    """One file of params/devices/."""

    name: str
    kind: Annotated[str, one_of("tt", "cuda", "cpu")]
    matches: str = ""  # words of the name that the driver reports
    gbs: pydantic.PositiveFloat
    memory_gb: pydantic.PositiveFloat | None = None
    on_chip_mb: pydantic.PositiveFloat | None = None  # MiB of caches and registers; Tenstorrent's follow from the grid
    tflops: dict[Format, pydantic.PositiveFloat] = pydantic.Field(default_factory=dict)  # dense
    grid: tuple[pydantic.PositiveInt, pydantic.PositiveInt] | None = None  # Tenstorrent: usable cores, x by y
    ghz: pydantic.PositiveFloat | None = None
    source: str | dict[str, str] = ""  # of all its figures, or of each by its name

    @property
    def memory_bytes(self) -> int | None:
        """A vendor's GB of memory is 2**30 bytes."""
        return None if self.memory_gb is None else int(self.memory_gb * 2**30)

    def device(self) -> Device:
        """What a dry run records as its device."""
        return Device(self.kind, self.name, "none")

    def ceilings(self, fidelity: str | None = None) -> Ceilings:
        """Tenstorrent's rates follow from the usable cores and `fidelity`, by default each format's own."""
        tflops = {}
        l1_bytes = TENSIX_L1_BYTES["wormhole" if "wormhole" in self.name.lower() else "blackhole"]
        on_chip = self.grid[0] * self.grid[1] * l1_bytes if self.grid else None
        if self.on_chip_mb:
            on_chip = int(self.on_chip_mb * 2**20)
        if self.grid and self.ghz:
            peak = self.grid[0] * self.grid[1] * self.ghz * TENSIX_FLOP_PER_CYCLE / 1e3
            tflops = {dtype: peak / FIDELITY_PASSES[fidelity or own] for dtype, own in FIDELITY.items()}
        return Ceilings(self.name, "data sheet", self.gbs, tflops | self.tflops, on_chip, self.kind == "tt")


def cards() -> dict[str, Card]:
    paths = files.catalogue("params", "devices/*.yaml")
    return {name.lower(): _read_card(path, files.read_text(path)) for name, path in paths.items()}


@functools.lru_cache(maxsize=256)
def _read_card(path: Path, text: str) -> Card:
    """Each row of a sweep looks up its card, so a file is parsed again only when its `text` has changed."""
    return files.read_data(path, Card)


def card(name: str) -> Card:
    known = cards()
    if name.lower() not in known:
        raise WorkbenchError(f"unknown target {name!r}: {nearest(name, known)}, or add a file to params/devices/")
    return known[name.lower()]


def card_of(device_name: str, kind: str | None = None) -> Card | None:
    """Find a device's data sheet: of those of its kind, the one with the longest `matches` that is in its name.

    Makers share names, as P100 and N150. With no `kind`, only a name that says so is taken for Tenstorrent's.
    """
    kinds = [kind] if kind else ["tt"] if TENSTORRENT.search(device_name) else ["cuda", "cpu"]
    own = [card for card in cards().values() if card.kind in kinds]
    found = [card for card in own if card.matches and _names_it(card.matches, device_name)]
    return max(found, key=lambda card: len(card.matches), default=None)


def _names_it(words: str, device_name: str) -> bool:
    """A p150a is a p150. An L40S is no L40, a T400 no T4, and an H200 NVL or a laptop's RTX 4090 has other peaks.

    A MIG slice has the card's name, and only a part of its peaks.
    """
    if " MIG " in device_name and "MIG" not in words:
        return False
    return bool(re.search(rf"\b(?i:{re.escape(words)})(?![0-9A-Z]| Laptop| D\b| NVL\b)", device_name))
