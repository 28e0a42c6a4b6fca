"""ttnn on a Tenstorrent card, its mock or its simulator. docs/devices.md says how each trace rule is kept."""

import contextlib
import dataclasses
import gc
import importlib.metadata
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from workbench.backends.ttnn import mock
from workbench.backends.ttnn.library import reason, ttnn
from workbench.backends.ttnn.traces import AdoptedTrace, TtnnTrace
from workbench.core import arrays, roofline, timing
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.host import lock, progress, tt_cards
from workbench.core.session import Session, open_sessions
from workbench.core.trace import Trace

DTYPES = {"float32": ttnn.float32, "bf16": ttnn.bfloat16, "bfp8_b": ttnn.bfloat8_b, "bfp4_b": ttnn.bfloat4_b}
_opened_as: str | None = None  # ttnn keeps its first mode and board for the life of a process


def compute_config(fidelity: str, float32_sums: bool = True) -> Any:
    return ttnn.WormholeComputeKernelConfig(  # Blackhole takes the same class
        math_fidelity=getattr(ttnn.MathFidelity, fidelity),
        math_approx_mode=False,
        fp32_dest_acc_en=float32_sums,
        packer_l1_acc=True,
    )


def device_bytes(x: Any) -> int:
    return int(x.buffer_num_pages() * x.buffer_page_size())


class TtnnSession(Session):
    """`mesh` is ttnn's device. Arrays go up as bf16 tiles, or as uint32 rows if they are integers."""

    framework = "ttnn"
    trace_class: type[Trace] = TtnnTrace

    def open(  # type: ignore[override]
        self,
        target: str = "p150",
        trace_region_mb: int = 64,
        l1_small_size: int = 32768,
        mesh: Any = None,
        command_queues: int = 1,
    ) -> None:
        """`target` is the mock's board. `mesh` is a device that the caller has opened, and will close."""
        mode = self.device.mode
        if mesh is not None and (chips := mesh.get_num_devices()) > 1:
            raise WorkbenchError(
                f"this mesh has {chips} chips, and a session takes one: give mesh.create_submesh(ttnn.MeshShape(1, 1))"
            )
        if mesh is not None and _opened_as and _opened_as.endswith("mock"):
            target = _opened_as.split()[1]
        _keep_mode({"mock": f"the {target} mock", "simulated": "the simulator", "real": "a card"}[mode])
        self.allocations_at_capture: set[tuple[str, ...]] = set()
        self.allocations_at_adoption: set[tuple[str, ...]] = set()
        self.owns_mesh = mesh is None
        self.settings = (l1_small_size, trace_region_mb, command_queues)
        mesh = mesh or self._mesh_of_another()
        if mode == "real" and mesh is None:
            _name_other_users(self.device.facts.get("visible_chips", []))
        try:
            self.mesh = mesh or ttnn.open_device(
                device_id=self.device.index,
                l1_small_size=l1_small_size,
                trace_region_size=trace_region_mb << 20,
                num_command_queues=command_queues,
            )
        except RuntimeError as error:
            raise WorkbenchError(f"ttnn cannot open {self.device.spec}: {reason(error)}") from error
        if mode == "real":
            lock.keep_until_exit(self.device.lock_key)

        grid = self.mesh.compute_with_storage_grid_size()
        dram = self._view("DRAM")
        self.grid = (grid.x, grid.y)
        self.device.name = self._name(target)
        self.device.facts |= {
            "ttnn": _version(),
            "grid": list(self.grid),
            "dram_banks": dram.num_banks,
            "memory_bytes": dram.num_banks * dram.total_bytes_per_bank,
            "l1_bytes_per_core": self._view("L1").total_bytes_per_bank,
        }
        if self.owns_mesh:
            self.device.facts |= {"l1_small_size": l1_small_size, "trace_region_mb": trace_region_mb}
        if "node" in self.device.facts:
            self.device.facts["current_aiclk_mhz"] = tt_cards.Chip(self.device.facts["node"]).attribute("tt_aiclk")

    def _others(self) -> list["TtnnSession"]:
        """List the other sessions that have opened this device."""
        known = [other for other in open_sessions if isinstance(other, TtnnSession) and other is not self]
        return [other for other in known if other.owns_mesh and other.device.spec == self.device.spec]

    def _mesh_of_another(self) -> Any:
        """Share the device if it is open already. It cannot be open with two sizes of its memory regions."""
        others = self._others()
        if others and others[0].settings == self.settings:
            return others[0].mesh
        for other in others:
            progress.say(f"closing the earlier session on {self.device.spec}, since this one has other options")
            other.close()
        return None

    def _name(self, target: str) -> str:
        family = self.mesh.arch().name.partition("_")[0].title()
        if self.device.mode == "mock":
            return f"{family} {target} (mock)"
        if self.device.mode == "simulated":
            return f"{family} simulator"
        if self.device.name != "Tenstorrent":  # sysfs named the board
            return self.device.name
        return f"{family} {ttnn.cluster.get_cluster_type().name.lower()}"  # the board, on a host with only one

    def adopt(self, replay: Callable[[], object], outputs: Any = None, calls: int = 1) -> Trace:
        """A trace that the caller captured. `replay` starts it without waiting, and it writes to `outputs`.

        Adopt after the last allocation. `calls` is how many passes of the work the trace holds.
        """
        self.require_open()
        if not callable(replay):
            raise WorkbenchError("adopt takes a function, such as lambda: ttnn.execute_trace(mesh, id, blocking=False)")
        trace = AdoptedTrace(self, replay, (), calls)
        trace.outputs = outputs
        trace.warnings.append(RunWarning("unverified", "the port captured this trace, so no second input was tried"))
        self.allocations_at_adoption = self.allocations()
        self.traces.add(trace)
        return trace

    def ceilings(self, dtypes: Sequence[str] = ("float32", "bf16"), beaten: bool = False) -> roofline.Ceilings | None:
        """The board's data sheet, on the grid that was opened: a tuned kernel beats any probe made of stock ops."""
        card = roofline.card_of(self.device.name, "tt")
        if card is None or self.device.mode != "real":
            return super().ceilings(dtypes, beaten)
        sheet = card.model_copy(update={"grid": self.grid}).ceilings()
        return dataclasses.replace(sheet, device=self.device.name)

    def shut(self) -> None:
        gc.collect()
        if self.owns_mesh and not self._others():
            ttnn.close_device(self.mesh)

    def tensor(self, array: Any, dtype: str = "bf16", tiled: bool = True, on_device: bool = True) -> Any:
        """Converted on the host, as `wb.formats` does it; the device would round differently."""
        values = np.atleast_2d(arrays.to_numpy(array))
        if values.dtype.kind in "iu":
            host = _host_tensor(values, ttnn.uint32, ttnn.ROW_MAJOR_LAYOUT)
        else:
            host = _host_tensor(values, DTYPES[dtype], ttnn.TILE_LAYOUT if tiled else ttnn.ROW_MAJOR_LAYOUT)
        return ttnn.to_device(host, self.mesh, ttnn.DRAM_MEMORY_CONFIG) if on_device else host

    def upload(self, x: Any) -> Any:
        if not isinstance(x, ttnn.Tensor):
            return self.tensor(x)
        return ttnn.to_device(x.cpu(), self.mesh, x.memory_config() if x.device() else ttnn.DRAM_MEMORY_CONFIG)

    def write(self, buffer: Any, x: Any) -> Any:
        values = arrays.to_numpy(x).reshape(tuple(buffer.shape))
        ttnn.copy_host_to_device_tensor(_host_tensor(values, buffer.dtype, buffer.layout), buffer)
        return buffer

    def synchronize(self, outputs: Any = None) -> None:
        ttnn.synchronize_device(self.mesh)

    def reason(self, error: BaseException) -> str:
        return reason(error)

    def free_bytes(self) -> int:
        view = self._view("DRAM")
        return int(view.num_banks * view.total_bytes_free_per_bank)

    def _view(self, memory: str) -> Any:
        return ttnn.get_memory_view(self.mesh, getattr(ttnn.BufferType, memory))

    def allocations(self) -> set[tuple[str, ...]]:
        blocks = [(memory, block) for memory in ("DRAM", "L1", "L1_SMALL") for block in self._view(memory).block_table]
        return {(memory, block["address"], block["size"]) for memory, block in blocks if block["allocated"] == "yes"}

    def record_all(self) -> None:
        """Capture every live trace again, oldest first.

        A replay writes wherever its temporaries lay at capture, so it would overwrite anything allocated since.
        """
        self.allocations_at_capture = set()
        traces = sorted((t for t in self.traces if isinstance(t, TtnnTrace) and not t.released), key=lambda t: t.order)
        for trace in traces:
            trace.forget()
            trace.outputs = None
        for trace in traces:  # the program cache may have been cleared
            trace.outputs = trace.eager(trace.inputs)
        self.synchronize()
        for trace in traces:
            trace.record_alone()
        self.synchronize()
        self.allocations_at_capture = self.allocations()

    @contextlib.contextmanager
    def no_compiling(self) -> Iterator[None]:
        """As in a capture, an op that has not run before is an error."""
        self.mesh.set_program_cache_misses_allowed(False)
        try:
            yield
        except RuntimeError as error:
            raise WorkbenchError(f"cannot capture a ttnn trace: {reason(error)}") from error
        finally:
            self.mesh.set_program_cache_misses_allowed(True)

    def probe_trace(self, what: str) -> tuple[Trace, float]:
        """The work that measures a ceiling, and its bytes or FLOPs."""
        if what == "read":
            return self._read_probe()
        rng = np.random.default_rng(0)
        x, w = (self.tensor(rng.standard_normal((4096, 4096), np.float32), what) for _ in range(2))
        config = compute_config(roofline.FIDELITY[what], what == "float32")
        cores = ttnn.CoreGrid(x=self.grid[0], y=self.grid[1])
        step = lambda: ttnn.matmul(x, w, compute_kernel_config=config, core_grid=cores)  # noqa: E731
        return self.capture(step, calls=5, verify=False), 2.0 * 4096**3

    def _read_probe(self) -> tuple[Trace, float]:
        """One tile of rows against weights of which each DRAM bank has a shard. Interleaved reads are slower."""
        banks = self.mesh.dram_grid_size().x
        cores = 8
        k = 4096
        n = 1024 * banks
        rng = np.random.default_rng(0)
        x = self.tensor(rng.standard_normal((32, k), np.float32), on_device=False)
        w = self.tensor(rng.standard_normal((k, n), np.float32), on_device=False)
        x = ttnn.to_device(x, self.mesh, _width_sharded(ttnn.BufferType.L1, cores, (32, k // cores)))
        w = ttnn.to_device(w, self.mesh, _width_sharded(ttnn.BufferType.DRAM, banks, (k, n // banks)))
        options = {
            "program_config": ttnn.MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig(
                in0_block_w=4, per_core_M=1, per_core_N=n // 32 // cores, fused_activation=None
            ),
            "memory_config": ttnn.L1_WIDTH_SHARDED_MEMORY_CONFIG,
            "compute_kernel_config": compute_config("LoFi", False),
        }
        return self.capture(lambda: ttnn.matmul(x, w, **options), calls=5, verify=False), float(device_bytes(w))

    def probe(self, what: str) -> float | None:
        if what != "read" and what not in DTYPES:
            return None
        trace, work = self.probe_trace(what)
        best_ms = min(timing.time_replays(trace, warmup=2, reps=20).samples_ms)
        trace.release()
        return work / best_ms / (1e6 if what == "read" else 1e9)


def _width_sharded(memory: Any, shards: int, shape: tuple[int, int]) -> Any:
    row = ttnn.CoreRangeSet({ttnn.CoreRange(ttnn.CoreCoord(0, 0), ttnn.CoreCoord(shards - 1, 0))})
    spec = ttnn.ShardSpec(row, shape, ttnn.ShardOrientation.ROW_MAJOR)
    return ttnn.MemoryConfig(ttnn.TensorMemoryLayout.WIDTH_SHARDED, memory, spec)


def _name_other_users(nodes: Sequence[int]) -> None:
    """One that took no lock of ours may still hold the driver's, and ttnn would wait for it in silence."""
    for pid in sorted({pid for node in nodes for pid in tt_cards.Chip(node).users()} - {os.getpid()}):
        who = lock.describe(pid) or f"pid {pid}"
        progress.say(f"the card is also open in another process ({who}); if nothing follows, ttnn waits for it to exit")


def _host_tensor(values: np.ndarray, dtype: Any, layout: Any) -> Any:
    native = {ttnn.uint32: np.uint32, ttnn.int32: np.int32, ttnn.uint16: np.uint16}.get(dtype, np.float32)
    return ttnn.Tensor(tensor=np.array(values, native, order="C"), data_type=dtype, layout=layout)


def _keep_mode(wanted: str) -> None:
    global _opened_as
    if _opened_as not in (None, wanted):
        raise WorkbenchError(f"this process has opened {_opened_as}: restart the kernel to use {wanted}")
    if wanted.endswith("mock"):
        os.environ.update(mock.environment(wanted.split()[1]))
        os.environ.pop("TT_METAL_SIMULATOR", None)
    _opened_as = wanted


def _version() -> str:
    try:
        return importlib.metadata.version("ttnn")
    except importlib.metadata.PackageNotFoundError:
        return "built from source"
