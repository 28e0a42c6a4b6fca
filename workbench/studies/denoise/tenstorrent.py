"""The denoise on ttnn: program configs from the tables, and the tuning that fills in their microseconds."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from workbench.backends.ttnn.ops import TtnnOps
from workbench.backends.ttnn.session import TtnnSession, compute_config, reason, ttnn
from workbench.core import formats, roofline
from workbench.core.errors import Rejected, WorkbenchError
from workbench.core.ops import Activation, Plan, Tensor
from workbench.core.record import Row
from workbench.core.trace import Trace
from workbench.models.gr00t.weights import Weights
from workbench.studies.denoise import tables
from workbench.studies.denoise.tables import Matmul, Resolved, Sdpa

FUSED = {"relu": "RELU", "silu": "SILU", "gelu_tanh": "GELU_TANH"}


def matmul_config(row: Matmul, grid: tuple[int, int], act: str | None = None) -> Any:
    if row.cores > math.prod(grid):
        raise WorkbenchError(
            f"the table's row {row.key} needs {row.cores} cores, and this board has {math.prod(grid)}: set target"
        )
    activation = ttnn.UnaryWithParam(getattr(ttnn.UnaryOpType, FUSED[act])) if act else None
    return ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(
        compute_with_storage_grid_size=ttnn.CoreCoord(*grid),
        in0_block_w=row.in0_block_w,
        out_subblock_h=row.out_subblock[0],
        out_subblock_w=row.out_subblock[1],
        per_core_M=tables.tiles(row.m),
        per_core_N=row.per_core_n,
        fuse_batch=True,
        fused_activation=activation,
        mcast_in0=True,
    )


def sdpa_config(row: Sdpa, grid: tuple[int, int]) -> Any:
    return ttnn.SDPAProgramConfig(
        compute_with_storage_grid_size=ttnn.CoreCoord(*grid),
        q_chunk_size=row.chunks[0],
        k_chunk_size=row.chunks[1],
        exp_approx_mode=False,
    )


class TableOps(TtnnOps):
    """Every op of the denoise takes its table's config. The context, which runs once, keeps ttnn's own choices."""

    def __init__(self, session: TtnnSession, weights: Weights, plan: Plan, resolved: Resolved) -> None:
        self.resolved = resolved
        mock = session.device.mode == "mock"
        super().__init__(
            session, lambda name: np.zeros(plan[name].shape, np.float32) if mock else weights.padded(name), plan
        )

    def matmul_options(self, x: Tensor, weight: str, act: Activation | None) -> dict[str, Any]:
        if weight not in self.resolved.matmuls:
            return super().matmul_options(x, weight, act)
        return {"program_config": matmul_config(self.resolved.matmuls[weight][1], self.session.grid, act)}

    def attention_options(self, q: Tensor, k: Tensor) -> dict[str, Any]:
        shape = (q.shape[-2], k.shape[-2], q.shape[-1])
        row = next((row for row in self.resolved.sdpa.values() if row.key[1:] == shape), None)
        return {"program_config": sdpa_config(row, self.session.grid)} if row else {}


Case = tuple[Callable[[Any, Tensor], Tensor], np.ndarray, np.ndarray]  # op(row, x), x, and the right answer


class Tuner:
    """The candidate configs of each row that the denoise takes from the tables."""

    def __init__(self, session: TtnnSession, resolved: Resolved, heads: int) -> None:
        self.session = session
        self.resolved = resolved
        self.heads = heads
        self.in_use: list[Matmul | Sdpa] = [*(row for _, row in resolved.matmuls.values()), *resolved.sdpa.values()]
        self.candidates: dict[tuple[str, str], Matmul | Sdpa] = {}
        for row in self.in_use:
            if isinstance(row, Matmul):
                found: Sequence[Matmul | Sdpa] = tables.matmul_candidates(*row.key, math.prod(session.grid))
            else:
                found = tables.sdpa_candidates(*row.key)
            self.candidates |= {(" ".join(map(str, row.key)), each.config): each for each in found}
        self._case = functools.lru_cache(1)(self._case_of)

    @property
    def configs(self) -> list[dict[str, str]]:
        return [{"op": op, "config": config} for op, config in self.candidates]

    def _case_of(self, op: str) -> Case:
        row = next(row for (name, _), row in self.candidates.items() if name == op)
        return matmul_case(self.session, row) if isinstance(row, Matmul) else sdpa_case(self.session, row, self.heads)

    def expected(self, op: str) -> np.ndarray:
        return self._case(op)[2]

    @contextlib.contextmanager
    def captured(self, op: str, config: str) -> Iterator[Trace]:
        """Capture one op on seeded inputs. A config that ttnn refuses raises `Rejected`."""
        run, x, _ = self._case(op)
        calls = 10 if self.session.device.mode == "real" else 1
        try:
            trace = self.session.capture(functools.partial(run, self.candidates[op, config]), x, calls=calls)
        except RuntimeError as error:
            raise Rejected(reason(error)) from None
        try:
            yield trace
        finally:
            trace.release()

    def best_yaml(self, tried: Sequence[Row]) -> str:
        """Return the tables, with the fastest right candidate of each row that has one."""
        rows: list[Matmul | Sdpa] = [*self.resolved.tables.matmuls, *self.resolved.tables.sdpa, *self.in_use]
        timed = [row for row in tried if row["status"] == "ok" and row.get("median_ms")]
        for row in sorted(timed, key=lambda row: -row["median_ms"]):
            us = round(row["median_ms"] * 1e3, 2)
            rows.append(self.candidates[row["op"], row["config"]].model_copy(update={"us": us}))
        latest = {row.key: row for row in rows}.values()
        matmuls = [row for row in latest if isinstance(row, Matmul)]
        return tables.Tables(matmuls=matmuls, sdpa=[row for row in latest if isinstance(row, Sdpa)]).to_yaml()


def matmul_case(session: TtnnSession, shape: Matmul) -> Case:
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(dims, np.float32) for dims in ((shape.m, shape.k), (shape.k, shape.n)))
    weight, config = session.tensor(w, shape.dtype), compute_config(roofline.FIDELITY[shape.dtype])

    def op(row: Matmul, x: Tensor) -> Tensor:
        return ttnn.linear(
            x,
            weight,
            dtype=ttnn.bfloat16,
            program_config=matmul_config(row, session.grid),
            compute_kernel_config=config,
        )

    return op, x, x @ formats.round_to(w, shape.dtype)


def sdpa_case(session: TtnnSession, shape: Sdpa, heads: int) -> Case:
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, heads, rows, shape.d), np.float32) for rows in (shape.sq, shape.sk, shape.sk))
    keys, values, mask = map(session.tensor, (k, v, np.zeros((1, 1, shape.sq, shape.sk), np.float32)))

    def op(row: Sdpa, q: Tensor) -> Tensor:
        options = {"program_config": sdpa_config(row, session.grid), "compute_kernel_config": compute_config("HiFi4")}
        return ttnn.transformer.scaled_dot_product_attention(
            q, keys, values, attn_mask=mask, is_causal=False, **options
        )

    weights = np.exp(q @ k.swapaxes(-1, -2) / np.sqrt(shape.d))
    return op, q, weights / weights.sum(-1, keepdims=True) @ v
