"""Tenstorrent program configs, from params/tables/: one row for each matmul and attention shape of the denoise."""

import dataclasses
import math
from pathlib import Path
from typing import Any, Self, TypeVar

import pydantic
import yaml
from pydantic import PositiveInt

from workbench.core import display, formats, wording
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.host import files
from workbench.core.host.settings import Format, Strict
from workbench.core.work import OpCost
from workbench.studies.denoise.job import Job
from workbench.studies.denoise.port import Port

# The original port's own estimate for one step on a p150 with stock ttnn ops. It is not a measurement.
PLAN_STEP_MS = {"n15": 4.4, "n16": 8.6, "n17": 8.6}
FORBIDDEN_CHUNKS = ((64, 320), (64, 448))  # in the original port
SUBBLOCK_TILES = 4  # what the destination registers hold with float32 sums


class Matmul(Strict):
    """The rows are sent to every core, and each core streams its own columns of the weights."""

    m: PositiveInt
    k: PositiveInt
    n: PositiveInt
    dtype: Format
    per_core_n: PositiveInt  # these three are in tiles
    in0_block_w: PositiveInt
    out_subblock: tuple[PositiveInt, PositiveInt]
    us: pydantic.PositiveFloat | None = None  # null: a probe, which no card has timed

    @property
    def key(self) -> tuple[int, int, int, str]:
        return (self.m, self.k, self.n, self.dtype)

    @property
    def config(self) -> str:
        return f"pcN={self.per_core_n} ibw={self.in0_block_w} sub={self.out_subblock[0]}x{self.out_subblock[1]}"

    @property
    def cores(self) -> int:
        return math.ceil(tiles(self.n) / self.per_core_n)


class Sdpa(Strict):
    cls: str
    sq: PositiveInt
    sk: PositiveInt
    d: PositiveInt
    chunks: tuple[PositiveInt, PositiveInt]
    us: pydantic.PositiveFloat | None = None

    @property
    def key(self) -> tuple[Any, ...]:
        return (self.cls, self.sq, self.sk, self.d)

    @property
    def config(self) -> str:
        return f"chunks={self.chunks[0]}x{self.chunks[1]}"

    @pydantic.model_validator(mode="after")
    def _allowed(self) -> Self:
        if self.chunks in FORBIDDEN_CHUNKS or any(n % formats.TILE for n in self.chunks):
            raise ValueError(f"the chunks {self.chunks} are forbidden, or are not whole tiles")
        return self


R = TypeVar("R", Matmul, Sdpa)


class Tables(Strict):
    matmuls: list[Matmul] = pydantic.Field(default_factory=list)
    sdpa: list[Sdpa] = pydantic.Field(default_factory=list)

    @pydantic.model_validator(mode="after")
    def _no_row_twice(self) -> Self:
        keys = [row.key for row in self.matmuls] + [row.key for row in self.sdpa]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"the row {twice[0]} is given twice")
        return self

    def to_yaml(self) -> str:
        def line(row: dict[str, Any]) -> str:
            return "  - " + yaml.safe_dump(row, default_flow_style=True, sort_keys=False, width=200)

        return "".join(
            f"{name}:\n" + "".join(map(line, rows)) for name, rows in self.model_dump(mode="json").items() if rows
        )


@dataclasses.dataclass(frozen=True)
class Resolved:
    """The table row of each op of one step."""

    tables: Tables
    matmuls: dict[str, tuple[OpCost, Matmul]]  # by the matrix's name
    sdpa: dict[str, Sdpa]  # by what is attended to
    warnings: list[RunWarning] = dataclasses.field(default_factory=list)

    def matmul_rows(self) -> list[dict[str, Any]]:
        """One for each distinct shape."""
        rows = [row for _, row in self.matmuls.values()]
        distinct = {row.key: row for row in rows}.values()
        return [
            row.model_dump() | {"cores": row.cores, "per step": rows.count(row), "probe": row.us is None}
            for row in distinct
        ]

    def _repr_html_(self) -> str:
        attentions = [row.model_dump() for row in self.sdpa.values()]
        return display.html_table(self.matmul_rows()) + display.html_table(attentions)

    def estimate(self, version: str) -> dict[str, Any]:
        """Under the original's names."""
        probes = [name for name, (_, row) in self.matmuls.items() if row.us is None]
        return {
            "matmul_table_us_per_step": round(sum(row.us or 0.0 for _, row in self.matmuls.values()), 1),
            "n_matmuls": len(self.matmuls),
            "n_probes": len(probes),
            "probe_names_sample": probes[:6],
            "plan_3_5_step_ms": PLAN_STEP_MS[version],
            "note": "The sum leaves out probes. The step figure is the original port's estimate, not a measurement.",
        }


def tiles(n: int) -> int:
    return formats.round_up(n) // formats.TILE


def path_for(target: str) -> Path | None:
    return files.catalogue("params", "tables/*.yaml").get(target)


def read(path: Path | None) -> Tables:
    return files.read_data(path, Tables) if path else Tables()


def matmul_candidates(m: int, k: int, n: int, dtype: str, cores: int) -> list[Matmul]:
    """Configs that divide the work evenly enough. The first is the rule of thumb: every core, and blocks of 8 tiles."""
    least = math.ceil(tiles(n) / cores)
    widths = [w for w in range(least, 4 * least + 1) if w == least or tiles(n) % w == 0][:4]
    depths = [d for d in (8, 16, 4, 2, 1) if tiles(k) % d == 0][:3]

    def subblock(width: int) -> tuple[int, int]:
        fits = [
            (h, w) for h in (1, 2) for w in (1, 2, 3, 4) if h * w <= SUBBLOCK_TILES and tiles(m) % h == width % w == 0
        ]
        return max(fits, key=math.prod)

    shape: dict[str, Any] = {"m": m, "k": k, "n": n, "dtype": dtype}
    return [Matmul(**shape, per_core_n=w, in0_block_w=d, out_subblock=subblock(w)) for w in widths for d in depths]


def sdpa_candidates(cls: str, sq: int, sk: int, d: int) -> list[Sdpa]:
    pairs = [(q, k) for q in (32, 64) for k in (128, 96, 64, 32) if sq % q == sk % k == 0]
    return [Sdpa(cls=cls, sq=sq, sk=sk, d=d, chunks=pair) for pair in pairs]


def resolve(port: Port, job: Job, costs: list[OpCost], strict: bool) -> Resolved | None:
    """None where tables do not apply. A missing row is derived, but with `strict` not for the shipped layouts."""
    has_formats = job.policy.dtypes <= set(job.target.ceilings().tflops)
    if not (job.tiled and has_formats and hasattr(port, "tables")) or (tables := port.tables()) is None:
        return None
    tables = read(Path(tables)) if isinstance(tables, str | Path) else tables
    known: dict[tuple[Any, ...], Any] = {row.key: row for rows in (tables.matmuls, tables.sdpa) for row in rows}
    derived: dict[tuple[Any, ...], tuple[Matmul | Sdpa, str]] = {}  # with the first op that needs each

    def find(fallback: R, user: str) -> R:
        if fallback.key not in known:
            derived.setdefault(fallback.key, (fallback, user))
        return known.get(fallback.key, fallback)

    cores = math.prod(job.target.grid or (8, 8))
    matmuls = {}
    for cost in {cost.name: cost for cost in costs if cost.op == "linear"}.values():
        m, k, n = map(formats.round_up, cost.dims)
        matmuls[cost.name] = (cost, find(matmul_candidates(m, k, n, cost.dtype, cores)[0], cost.name))

    c = job.config
    classes = {"self": "dit_self", "text": "dit_cross_text"}
    sdpa = {}
    for which in sorted({c.keys_of(i) for i in range(c.blocks)}, key=lambda which: (which != "self", which)):
        keys = c.rows if which == "self" else len(job.sample.keys(which))
        shape = map(formats.round_up, (c.rows, keys, c.head_dim))
        candidates = sdpa_candidates(classes.get(which, f"dit_cross_{which}_{c.version}"), *shape)
        sdpa[which] = find(candidates[0], f"{which} attention")

    if not derived or not job.true_size:
        return Resolved(tables, matmuls, sdpa)
    if strict and job.shipped_shapes and not job.params.tune:
        raise WorkbenchError(_missing_rows(list(derived.values()), job))
    text = (
        f"the config table lacks {wording.plural(len(derived), 'row')}, derived here by rule of thumb: "
        f"{wording.some(map(str, derived), 3)}; tune=true times their candidates on a card"
    )
    return Resolved(tables, matmuls, sdpa, [RunWarning("derived_config", text)])


def _missing_rows(missing: list[tuple[Matmul | Sdpa, str]], job: Job) -> str:
    row, user = missing[0]
    where = job.params.tables or f"params/tables/{job.params.target}.yaml"
    table = Tables(sdpa=[row]) if isinstance(row, Sdpa) else Tables(matmuls=[row])
    text = f"the config table has no row for {row.key}, which {user} needs; add to {where}: "
    text += " ".join(table.to_yaml().split())
    if len(missing) > 1:
        text += f" (it lacks {len(missing) - 1} more; tune=true derives them all, and writes the table)"
    return text
