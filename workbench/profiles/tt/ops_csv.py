"""The ops_perf_results CSV that tt-metal's profiler writes, as it wrote it or as a spreadsheet saved it again."""

import csv
import dataclasses
import io
import itertools
import json
import math
import operator
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

from workbench.core import roofline, wording
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.profiles import profile_files
from workbench.profiles.tt import row_order
from workbench.profiles.tt.row_order import Placed

OP, DURATION, GAP = "OP CODE", "DEVICE KERNEL DURATION [ns]", "OP TO OP LATENCY [ns]"
TRACE, REPLAY = "METAL TRACE ID", "METAL TRACE REPLAY SESSION ID"
HOST_START = "HOST START TS"
CYCLES = ("DEVICE FW START CYCLE", "DEVICE FW END CYCLE", "DEVICE FW DURATION [ns]")
TENSOR_COLUMN = re.compile(r"((?:IN|OUT)PUT_\d+)_([WZYX]|DATATYPE|MEMORY)(?:_PAD\[LOGICAL\])?")
SUMMED = re.compile(r"((grand |sub)?totals?|sum|average|mean)?:?", re.IGNORECASE)  # a row that a user added below
FAMILIES = {"wormhole": 1.0, "blackhole": 1.35}  # their clocks, in GHz
MAX_BYTES = 1 << 30
MAX_ROWS = 1_000_000
MAX_LINE = 1 << 22
MOST_TITLE_ROWS = 20  # above the header, with Excel's sep= among them
CUT = "\0cut"
CLOCK_JUMP_NS = 1e6  # ops do overlap a little; none starts this long before the last one ends

# name: (our name, bytes a value)
DTYPES = {
    "BFLOAT16": ("bf16", 2),
    "FLOAT32": ("float32", 4),
    "BFLOAT8_B": ("bfp8_b", 1088 / 1024),
    "BFLOAT4_B": ("bfp4_b", 576 / 1024),
    "FP8_E4M3": ("fp8_e4m3", 1),
    "UINT8": ("uint8", 1),
    "UINT16": ("uint16", 2),
    "UINT32": ("uint32", 4),
    "INT32": ("int32", 4),
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    padded: tuple[int, ...]  # W, Z, Y, X, as it lies in memory
    logical: tuple[int, ...]
    dtype: str
    value_bytes: float
    memory: str  # such as DRAM interleaved, or L1 height sharded

    @property
    def values(self) -> int:
        return math.prod(self.padded)

    @property
    def in_dram(self) -> bool:
        return self.memory.startswith("DRAM")


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """What an op does. The rows that repeat it share one."""

    code: str
    attributes: str
    fidelity: str | None
    cores: int | None
    inputs: tuple[Tensor, ...]  # none where the file has no shapes, or they cannot be read
    outputs: tuple[Tensor, ...]

    def attribute(self, name: str) -> str | None:
        found = re.search(rf"'{name}': '([^']*)'", self.attributes)
        return found[1] if found and "nullopt" not in found[1] else None


@dataclasses.dataclass(frozen=True, slots=True)
class Op:
    line: int
    program: Program
    device: str
    trace: str  # these two are empty outside a trace replay
    replay: str
    device_ns: float  # 0 with a fault
    gap_ns: float  # since the end of the device's op before
    first_ns: float  # the time of the device's first op with this same description
    fault: str | None  # why it has no time: corrupt, untimed, host, or summed by a spreadsheet
    is_first: bool = False  # no op before it had this description, so its gap may be compilation


@dataclasses.dataclass(frozen=True)
class Signpost:
    name: str
    position: int  # how many ops stand before it


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    path: Path
    ops: list[Op]
    signposts: list[Signpost]
    family: str | None  # by the architecture column, or else by the clock
    worker_cores: int | None
    warnings: list[RunWarning] = dataclasses.field(default_factory=list)

    def require_card(self, card: roofline.Card) -> None:
        if card.kind != "tt":
            raise WorkbenchError(f"ops_csv needs target to be the Tenstorrent card that was profiled, not {card.name}")
        if {self.family, card.name.lower().partition(" ")[0]} == FAMILIES.keys():
            raise WorkbenchError(
                f"{self.path} is a {self.family} card's, and target is {card.name}: set target to that card"
            )

    def __repr__(self) -> str:
        devices = {op.device for op in self.ops if not op.fault}
        replays = {(op.trace, op.replay) for op in self.ops if op.replay}
        text = f"{self.path.name}: {wording.plural(len(self.ops), 'op')} on {wording.plural(len(devices), 'device')}"
        if replays:
            text += f", {wording.plural(len(replays), 'trace replay')}"
        if self.signposts:
            text += f"; signposts: {wording.some((post.name for post in self.signposts), 30)}"
        return text


def read(path: Path) -> Profile:
    records = _records(path)
    _, header = next(records, (1, []))
    reader = _Reader(path, header)
    for line, cells in records:
        if line > MAX_ROWS:
            raise WorkbenchError(f"{path} is over the limit of {MAX_ROWS:,} rows: profile fewer replays")
        reader.take(line, cells)
    return reader.finish()


def _records(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row's cells, with the line that it starts on, from the header on. A last row that is cut has `CUT`."""
    line = 1
    try:
        with profile_files.opened(path) as raw:
            if path.stat().st_size > MAX_BYTES:
                raise _too_large(path)
            encoding = json.detect_encoding(raw.read(4))
            raw.seek(0)
            text = io.TextIOWrapper(raw, encoding, errors="replace", newline="")
            top = [text.readline(MAX_LINE) for _ in range(MOST_TITLE_ROWS)]
            skipped = next((index for index, row in enumerate(top) if OP in " ".join(row.upper().split())), 0)
            delimiter = max(",;\t", key=top[skipped].count)
            lines = _Lines(path, itertools.chain(top[skipped:], iter(lambda: text.readline(MAX_LINE), "")))
            rows = csv.reader(lines, delimiter=delimiter, strict=True)
            line += skipped
            width = 0
            for cells in rows:
                width = width or len(cells)
                yield line, [*cells, CUT] if len(cells) < width and not lines.last.endswith(("\n", "\r")) else cells
                line = rows.line_num + skipped + 1
    except csv.Error as error:
        raise WorkbenchError(f"{path}, line {line}: a quote is out of place, or is never closed ({error})") from None


def _too_large(path: Path) -> WorkbenchError:
    return WorkbenchError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB unpacked: profile fewer replays")


class _Lines:
    """A file's lines, up to the limit on its size."""

    def __init__(self, path: Path, lines: Iterator[str]) -> None:
        self.path = path
        self.lines = lines
        self.last = ""

    def __iter__(self) -> Iterator[str]:
        size = 0
        for line in filter(None, self.lines):
            size += len(line)
            if size > MAX_BYTES:
                raise _too_large(self.path)
            self.last = line
            yield line


class _Numbers:
    """The profiler writes whole numbers, so 12.345 is a spreadsheet's way to write 12345."""

    GROUPED = re.compile(r"(-?[1-9]\d{0,2}([.,'’\s])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")
    DECIMAL = re.compile(r"-?\d+([.,])\d+")

    def __init__(self) -> None:
        self.grouping: dict[str, str] = {}  # a mark, and a cell that uses it so
        self.decimal: dict[str, str] = {}

    def read(self, text: str) -> float:
        """NaN where it is no number."""
        if not text.isdecimal():
            if grouped := self.GROUPED.fullmatch(text):
                self.grouping[grouped[2]] = text
                text = f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}"
            elif decimal := self.DECIMAL.fullmatch(text):
                self.decimal[decimal[1]] = text
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            return math.nan
        return value if math.isfinite(value) else math.nan

    def count(self, text: str) -> int | None:
        value = self.read(text)
        return int(value) if 0 <= value < 1e12 else None

    def require_one_meaning(self, path: Path) -> None:
        for mark in self.grouping.keys() & self.decimal.keys():
            raise WorkbenchError(
                f"{path}: {self.grouping[mark]} may have a thousands separator or a fraction, beside "
                f"{self.decimal[mark]}; use the file as the profiler wrote it"
            )


def _column_names(header: list[str]) -> list[str]:
    return [" ".join(name.lstrip("\ufeff").upper().split()) for name in header]


class _Reader:
    def __init__(self, path: Path, header: list[str]) -> None:
        names = self.names = _column_names(header)
        self.path = path
        self.width = len(names)
        self.columns = {name: index for index, name in enumerate(names)}
        for name in (OP, DURATION):
            if name.upper() not in self.columns:
                raise WorkbenchError(f"{path} is not the profiler's ops_perf_results CSV: it has no {name}")
            if names.count(name.upper()) > 1:
                raise WorkbenchError(f"{path} has the column {name} twice")
        self.tensor_columns: dict[str, dict[str, int]] = {}
        tensor_fields = filter(None, map(TENSOR_COLUMN.fullmatch, self.columns))
        for found in sorted(tensor_fields, key=lambda found: int(found[1].partition("_")[2])):
            self.tensor_columns.setdefault(found[1], {})[found[2]] = self.columns[found[0]]
        described = [self.index(name) for name in (OP, "ATTRIBUTES", "MATH FIDELITY", "CORE COUNT")]
        described += [index for columns in self.tensor_columns.values() for index in columns.values()]
        self.signature = operator.itemgetter(*described)
        self.numbers = _Numbers()
        self.programs: dict[tuple[str, ...], Program] = {}
        self.rows: list[Placed[Op | str]] = []  # a signpost is its name
        self.families: set[str] = set()
        self.worker_cores: set[str] = set()
        self.clocks_ghz: list[float] = []

    def index(self, name: str) -> int:
        """A column that the file lacks is the empty cell that `take` adds to each row."""
        return self.columns.get(name.upper(), -1)

    def cell(self, cells: list[str], name: str) -> str:
        text = cells[self.index(name)].strip()
        return "" if text == "-" else text

    def identifier(self, cells: list[str], name: str) -> str:
        return self.cell(cells, name).removesuffix(".0")  # as pandas saves a column that has blanks

    def take(self, line: int, cells: list[str]) -> None:
        if not any(map(str.strip, cells)):
            return
        if DURATION in cells:  # files that were joined repeat the header
            if _column_names(cells) != self.names:
                raise WorkbenchError(f"{self.path} joins two files with different columns, at line {line}: give one")
            return
        was_cut = cells[-1] == CUT
        cut_short = was_cut or (len(cells) < self.width and len(cells) <= self.index(DURATION) + 1)
        overlong = any(map(str.strip, cells[self.width :]))
        cells = cells[:-1] if was_cut else cells
        cells += [""] * max(self.width + 1 - len(cells), 1)
        kind = self.cell(cells, "OP TYPE").lower()
        host_ns, cycle = (_Numbers().read(self.cell(cells, name)) for name in (HOST_START, CYCLES[0]))
        if kind == "signpost":
            self.rows.append(Placed(self.cell(cells, OP), line, host_ns))
            return
        duration = self.cell(cells, DURATION)
        trace = self.identifier(cells, TRACE)
        replay = self.identifier(cells, REPLAY)
        if trace and not replay and not duration:  # it was only being captured
            return

        device_ns = self.numbers.read(duration)
        gap_ns = self.numbers.read(self.cell(cells, GAP) or "0")
        clock_jumped = -gap_ns > max(CLOCK_JUMP_NS, device_ns / 2)
        fault = None
        if SUMMED.fullmatch(self.cell(cells, OP)) and not was_cut:
            fault = "summed"
        elif not duration and not cut_short:
            fault = "untimed" if kind in ("", "tt_dnn_device") else "host"
        elif cut_short or overlong or clock_jumped or not device_ns > 0 or math.isnan(gap_ns):
            fault = "corrupt"
        device = self.identifier(cells, "DEVICE ID")
        if fault:
            device_ns = gap_ns = 0.0
        else:
            self.note_card(cells)
        op = Op(line, self.program(cells), device, trace, replay, device_ns, gap_ns, 0.0, fault)
        if fault in ("summed", "corrupt"):  # its other cells cannot be believed
            self.rows.append(Placed(op, line, host_ns if fault == "corrupt" else math.nan))
        else:
            call = self.identifier(cells, "GLOBAL CALL COUNT")
            self.rows.append(Placed(op, line, host_ns, cycle, device, replay and f"{trace} {replay}", call))

    def in_order(self) -> tuple[list[Op], list[Signpost], list[RunWarning]]:
        rows, warnings = row_order.as_run(
            self.rows, self.path, lambda row: row if isinstance(row, str) else row.program
        )
        first_ns: dict[tuple[str, Program], float] = {}
        ops: list[Op] = []
        signposts = []
        for row in rows:
            if isinstance(row, str):
                signposts.append(Signpost(row, len(ops)))
            elif row.fault:
                ops.append(row)
            else:
                is_first = (row.device, row.program) not in first_ns and not row.replay
                first = first_ns.setdefault((row.device, row.program), row.device_ns)
                ops.append(dataclasses.replace(row, first_ns=first, is_first=is_first))
        return ops, signposts, warnings

    def note_card(self, cells: list[str]) -> None:
        self.families.add(self.cell(cells, "DEVICE ARCH").lower().partition("_")[0])
        self.worker_cores.add(self.cell(cells, "AVAILABLE WORKER CORE COUNT"))
        if len(self.clocks_ghz) < 100:
            start, end, ns = (_Numbers().read(self.cell(cells, name)) for name in CYCLES)
            if ns > 0 and end > start:
                self.clocks_ghz.append((end - start) / ns)

    def program(self, cells: list[str]) -> Program:
        signature = self.signature(cells)
        if signature not in self.programs:
            fidelities = {name.lower(): name for name in roofline.FIDELITY_PASSES}
            self.programs[signature] = Program(
                code=self.cell(cells, OP),
                attributes=self.cell(cells, "ATTRIBUTES"),
                fidelity=fidelities.get(self.cell(cells, "MATH FIDELITY").lower()),
                cores=self.numbers.count(self.cell(cells, "CORE COUNT")) or None,
                inputs=self.tensors(cells, "INPUT"),
                outputs=self.tensors(cells, "OUTPUT"),
            )
        return self.programs[signature]

    def tensors(self, cells: list[str], side: str) -> tuple[Tensor, ...]:
        found = []
        for name, columns in self.tensor_columns.items():
            fields = {field: cells[index].strip() for field, index in columns.items()}
            if name.startswith(side) and any(fields.values()):
                tensor = self.tensor(fields)
                if tensor is None:  # the others would move up a place
                    return ()
                found.append(tensor)
        return tuple(found)

    def tensor(self, fields: dict[str, str]) -> Tensor | None:
        """A size is written 64[50], as padded[logical], or in older files as one number."""
        padded = []
        logical = []
        for axis in "WZYX":
            outer, _, inner = fields.get(axis, "").removesuffix("]").partition("[")
            size = self.numbers.count(outer)
            if size is None:
                return None
            padded.append(size)
            logical.append(self.numbers.count(inner) or size)
        if fields.get("DATATYPE", "").upper() not in DTYPES:
            return None
        dtype, value_bytes = DTYPES[fields["DATATYPE"].upper()]
        level, _, layout = re.sub(r"^DEV_\d+_", "", fields.get("MEMORY", "").upper()).partition("_")
        return Tensor(tuple(padded), tuple(logical), dtype, value_bytes, f"{level} {layout.lower().replace('_', ' ')}")

    def finish(self) -> Profile:
        self.numbers.require_one_meaning(self.path)
        ops, signposts, warnings = self.in_order()
        if all(op.fault for op in ops):
            corrupt = [str(op.line) for op in ops if op.fault == "corrupt"]
            advice = f"lines {wording.some(corrupt)} are corrupt" if corrupt else "profile with python -m tracy -r"
            raise WorkbenchError(f"{self.path} has no device times: {advice}")
        named = sorted(self.families - {""})
        if len(named) > 1:
            raise WorkbenchError(f"{self.path} mixes ops of {' and '.join(named)}: give one card's profile")
        if not named and self.clocks_ghz:
            clock = statistics.median(self.clocks_ghz)
            named = [family for family, ghz in FAMILIES.items() if math.isclose(clock, ghz, rel_tol=0.03)]
        cores = max(filter(None, map(self.numbers.count, self.worker_cores)), default=None)
        return Profile(self.path, ops, signposts, next(iter(named), None), cores, warnings)
