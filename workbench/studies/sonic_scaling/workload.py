"""The policy under test: its batched graphs, what one environment costs, its inputs, and the check of an engine."""

import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench.backends.onnx import loading
from workbench.backends.onnx.batch import check, convert, cost, graphs, prepare, rows
from workbench.backends.onnx.batch.graphs import Runner
from workbench.core import arrays
from workbench.core.check import Check
from workbench.core.errors import WorkbenchError
from workbench.core.host import files, hardware, progress
from workbench.core.record import Row
from workbench.models.sonic import standin
from workbench.models.sonic.network import LEVELS
from workbench.models.sonic.weights import count_modes
from workbench.runner.run import Run
from workbench.studies.sonic_scaling.params import Params
from workbench.studies.sonic_scaling.port import Policy

CHECK_ROWS = 31  # a prime, so that tiling them puts every row at every place of a kernel's tile
TIMED_ROWS = 4096  # larger batches repeat them: drawing more would take longer than a GPU's whole search
TELEOP = 1  # the mode that the original times
# dtype: the share of tokens that may flip, and by how many levels
FLIPS = {"float32": (0.005, 1), "tf32": (0.05, 1), "fp16": (0.1, 1), "bf16": (0.3, 2)}
COARSE_FLIPS = (0.7, 4)  # for 8-bit formats


class Graph:
    """One ONNX file: `untouched` is the reference, and `batched` is what the engines run."""

    def __init__(self, untouched: Path, own_batched: Path | None = None) -> None:
        self.untouched, self.batched, self.how = untouched, own_batched or untouched, "used as it is"
        self.files = list(dict.fromkeys(f for path in (untouched, self.batched) for f in loading.read_header(path)[1]))
        self.model = loading.read_model(untouched)
        try:
            self.traced, values = prepare.one_row(self.model)
            self.inputs, self.outputs = self.traced.inputs, graphs.output_slots(self.traced.graph, values)
        except WorkbenchError as error:
            raise WorkbenchError(f"{untouched}: {error}") from None
        if free := [x.name for x in self.inputs if x.free]:
            raise WorkbenchError(
                f"{untouched}: input {free[0]} has an axis of open size besides the batch: "
                "fix it with python -m onnxruntime.tools.make_dynamic_shape_fixed"
            )
        self.cost = cost.count(self.traced, values)

    def takes_batches(self, tried: Sequence[graphs.Values], expected: Sequence[graphs.Values]) -> bool:
        if all(any(isinstance(size, str) for size in graphs.dims(x)) for x in graphs.real_inputs(self.model.graph)):
            with contextlib.suppress(WorkbenchError):
                return not check.wrong_rows(Runner(self.model), self.inputs, self.outputs, tried, expected)
        return False

    def convert(self, run: Run[Params]) -> None:
        """Into the cache: a checkpoint folder is only ever read."""
        code = [*Path(convert.__file__).parent.glob("*.py")]
        identity = [(str(f), f.stat().st_mtime_ns) for f in self.files], files.fingerprint([*self.files, *code])
        key = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        self.batched, self.how = files.cache_dir("onnx-batch") / f"{self.untouched.stem[:100]}-{key}.onnx", "converted"
        if not self.batched.is_file():
            progress.say(f"giving {self.untouched.name} a batch axis")
            convert.convert(self.untouched, self.batched)
        if loops := cost.loops(loading.read_header(self.batched)[0]):
            run.warn(
                f"{self.untouched.name} has nodes that run once for each row, which is slow: {', '.join(loops)}",
                "fallback",
            )


@dataclasses.dataclass
class Workload:
    """Any single policy. `pool` holds valid rows, and `expected` what the untouched graph gives for each alone."""

    policy: Policy
    parts: list[Graph]
    pool: list[np.ndarray]
    expected: list[np.ndarray]

    @property
    def cost(self) -> cost.Cost:
        return cost.total([part.cost for part in self.parts])

    def table(self) -> list[Row]:
        def shapes(slots: Sequence[graphs.Slot]) -> str:
            return ", ".join(f"{x.name} [{', '.join(map(str, x.batched('N')))}]" for x in slots)

        return [
            {
                "graph": part.untouched.name,
                "inputs": shapes(part.inputs),
                "outputs": shapes(part.outputs),
                "parameters": part.cost.parameters,
                "MFLOP a step": part.cost.flops / 1e6,
                "batch axis": part.how,
            }
            for part in self.parts
        ]

    def timed_inputs(self, batch: int) -> list[np.ndarray]:
        return self.mixed_inputs(batch, start=1)

    def mixed_inputs(self, batch: int, start: int = 0) -> list[np.ndarray]:
        slots = [x for part in self.parts for x in part.inputs]
        return [_tile(x, slot.axis or 0, batch, start) for x, slot in zip(self.pool, slots, strict=True)]

    def token_flips(self, outputs: Any, batch: int, dtype: str) -> Check:
        """Count the tokens that flip. Only SONIC has any."""
        return Check(True)

    def to_compare(self, outputs: Any, batch: int, dtype: str) -> tuple[Row, Row, str]:
        """Return the reference's outputs for `mixed_inputs(batch)`, an engine's, and the format to judge them in."""
        slots = self.parts[0].outputs
        found = _arrays(outputs)
        if len(found) != len(slots):
            raise WorkbenchError(f"it gives {len(found)} outputs, where the graph has {len(slots)}")
        expected = [_tile(pool, slot.axis or 0, batch) for pool, slot in zip(self.expected, slots, strict=True)]
        names = [f"output {slot.name}" for slot in slots]
        has_fp16 = dtype == "float32" and any(y.dtype == np.float16 for y in expected)
        return (
            dict(zip(names, expected, strict=True)),
            dict(zip(names, found, strict=True)),
            "fp16" if has_fp16 else dtype,
        )


@dataclasses.dataclass
class Sonic(Workload):
    decoder: Runner
    modes: int = 3

    def timed_inputs(self, batch: int) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        drawn = (rng.standard_normal((min(batch, TIMED_ROWS), x.shape[1]), np.float32) for x in self.pool)
        observation, state = (_tile(x, 0, batch) for x in drawn)
        observation[:, 0] = min(TELEOP, self.modes - 1)
        return [observation, state]

    def token_flips(self, outputs: Any, batch: int, dtype: str) -> Check:
        """Count the tokens that flip. The limit has a margin of three deviations, as few rows are distinct."""
        found = _arrays(outputs)
        tokens, actions = (_tile(y, 0, batch) for y in self.expected)
        if (shapes := [y.shape for y in found]) != [tokens.shape, actions.shape]:
            return Check(False, f"outputs of shapes {shapes}, not a token {tokens.shape} and an action {actions.shape}")
        share, levels = FLIPS.get(dtype, COARSE_FLIPS)
        steps = self._levels_off(found[0])
        flipped = float((steps > 0.5).mean())
        expected_flips = share * min(batch, CHECK_ROWS) * tokens.shape[1]
        if steps.max() <= levels + 0.5 and flipped <= share * (1 + 3 / math.sqrt(expected_flips)):
            return Check(True, flipped=flipped)
        reason = f"with mixed modes {flipped:.1%} of tokens flip, by up to {steps.max():.0f} levels"
        return Check(False, reason, flipped=flipped)

    def to_compare(self, outputs: Any, batch: int, dtype: str) -> tuple[Row, Row, str]:
        """Judge the actions on the engine's own tokens. Of the rows whose tokens moved, a few are decoded again."""
        tokens, found = _arrays(outputs)
        expected = _tile(self.expected[1], 0, batch)
        moved = np.flatnonzero((self._levels_off(tokens) > 1e-3).any(axis=1))
        redone = moved[np.unique(np.linspace(0, len(moved) - 1, min(len(moved), CHECK_ROWS)).astype(int))]
        for i in redone:
            state = self.pool[1][[i % CHECK_ROWS]]
            state[:, : tokens.shape[1]] = tokens[i]
            expected[i] = _one(self.decoder, self.parts[1], state)[0]
        judged = np.union1d(np.setdiff1d(np.arange(batch), moved), redone)
        return {"output": expected[judged]}, {"output": found[judged]}, dtype

    def _levels_off(self, tokens: np.ndarray) -> np.ndarray:
        return np.nan_to_num(np.abs(tokens - _tile(self.expected[0], 0, len(tokens))) * LEVELS, nan=2 * LEVELS)


def load(run: Run[Params]) -> Workload:
    """Read the graphs, refuse a batch that cannot fit, and convert those that have no batch axis."""
    p = run.params
    parts = [Graph(p.policy)] if p.policy else _sonic_graphs(p.checkpoint or standin.folder(p.size))
    if source := p.policy or p.checkpoint:
        run.use_checkpoint(source, [file for part in parts for file in part.files])
    on_cpu = any(name.endswith("cpu") for name in p.engines) if p.engines else not p.port
    needed = cost.total([part.cost for part in parts]).host_bytes(max(p.batch), on_cpu)
    hardware.require_memory(needed, f"batch={max(p.batch)}")
    workload = _single(run, parts[0]) if p.policy else _sonic(run, *parts)
    for part in parts:  # each holds two copies of the weights, and threads
        del part.model, part.traced
    return workload


def _single(run: Run[Params], part: Graph) -> Workload:
    tried = rows.draw(part.traced)
    expected = convert.single_rows(part.model, tried)
    if not part.takes_batches(tried, expected):
        part.convert(run)
    pool, outputs = check.join(part.inputs, tried), check.join(part.outputs, expected)
    return Workload(Policy(part.untouched.name, False, (part.batched,)), [part], [*pool.values()], [*outputs.values()])


def _sonic_graphs(folder: Path) -> list[Graph]:
    parts = []
    for name in ("encoder", "decoder"):
        fixed, own = folder / f"model_{name}.onnx", folder / f"model_{name}_batch.onnx"
        if not fixed.exists() and not own.exists():
            inner = sorted(path.parent.name for path in folder.glob("*/model_encoder*.onnx"))
            hint = f": did you mean {folder / inner[0]}?" if inner else ""
            raise WorkbenchError(f"{folder} has neither {fixed.name} nor {own.name}{hint}")
        part = Graph(fixed if fixed.exists() else own, own if own.exists() else None)
        slots = (*part.inputs, *part.outputs)
        if len(slots) != 2 or any(len(x.shape) != 2 or x.axis != 0 or x.dtype != np.float32 for x in slots):
            raise WorkbenchError(f"{part.untouched} is not SONIC's {name}, which maps one float32 row to another")
        parts.append(part)
    if parts[0].outputs[0].shape[1] > parts[1].inputs[0].shape[1]:
        raise WorkbenchError(f"the encoder and decoder in {folder} do not fit: the token is wider than the decoder")
    return parts


def _sonic(run: Run[Params], encoder: Graph, decoder: Graph) -> Sonic:
    rng = np.random.default_rng(1)
    observation, state = (
        rng.standard_normal((CHECK_ROWS, g.inputs[0].shape[1]), np.float32) for g in (encoder, decoder)
    )
    modes = count_modes(encoder.traced)
    observation[:, 0] = np.arange(CHECK_ROWS) % modes
    for part in (encoder, decoder):
        if part.batched.stem.endswith("_batch"):  # the user's own: each row's check judges it
            part.how = f"your {part.batched.name}"
        else:
            part.convert(run)

    encode, decode = Runner(encoder.model), Runner(decoder.model)
    tokens = np.concatenate([_one(encode, encoder, row[None]) for row in observation])
    filled = np.concatenate([tokens, state[:, tokens.shape[1] :]], axis=1)
    actions = np.concatenate([_one(decode, decoder, row[None]) for row in filled])
    p = run.params
    name = f"SONIC ({p.checkpoint.name})" if p.checkpoint else f"SONIC v1.1's stand-in ({p.size} size)"
    policy = Policy(name, True, (encoder.batched, decoder.batched))
    return Sonic(policy, [encoder, decoder], [observation, state], [tokens, actions], decode, modes)


def _one(runner: Runner, part: Graph, row: np.ndarray) -> np.ndarray:
    return runner({part.inputs[0].name: row})[part.outputs[0].name]


def _tile(pool: np.ndarray, axis: int, batch: int, start: int = 0) -> np.ndarray:
    return np.take(pool, (start + np.arange(batch)) % pool.shape[axis], axis)


def _arrays(outputs: Any) -> list[np.ndarray]:
    return [arrays.to_numpy(y) for y in arrays.tensors(outputs)]
