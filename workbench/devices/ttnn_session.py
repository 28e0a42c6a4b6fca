"""ttnn on a Tenstorrent card, its mock or its simulator. docs/tenstorrent.md says how each trace rule is kept."""

import contextlib
import gc
import importlib.metadata
import itertools
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench import arrays, files, hardware, roofline, timing
from workbench.devices import tt_mock
from workbench.errors import WorkbenchError, one_line
from workbench.session import Session
from workbench.trace import Trace

os.environ.setdefault("TT_LOGGER_LEVEL", "fatal")  # a refusal is also raised, with the same words
os.environ.setdefault("LOGURU_LEVEL", "ERROR")
os.environ.setdefault("TT_METAL_LOGS_PATH", str(files.cache_dir("tt-logs")))  # or ttnn litters the current folder

import ttnn

DTYPES = {"float32": ttnn.float32, "bf16": ttnn.bfloat16, "bfp8_b": ttnn.bfloat8_b, "bfp4_b": ttnn.bfloat4_b}
_order = itertools.count()
_opened_as: str | None = None  # ttnn keeps its first mode and board for the life of a process


def reason(error: BaseException) -> str:
    """Why ttnn refused. Its first line is only a source location, and a backtrace follows the cause."""
    found = re.search(r"info:\s*(.*?)\s*(?:backtrace:|\Z)", str(error), re.S)
    return one_line(found[1] if found and found[1] else str(error).partition("backtrace:")[0])


def compute_config(fidelity: str, float32_sums: bool = True) -> Any:
    return ttnn.WormholeComputeKernelConfig(  # Blackhole takes the same class
        math_fidelity=getattr(ttnn.MathFidelity, fidelity),
        math_approx_mode=False,
        fp32_dest_acc_en=float32_sums,
        packer_l1_acc=True,
    )


def device_bytes(x: Any) -> int:
    return int(x.buffer_num_pages() * x.buffer_page_size())


class TtnnTrace(Trace):
    session: "TtnnSession"
    id: Any = None

    def build(self, inputs: Sequence[Any], second: Sequence[Any] | None, verify: bool) -> None:
        self.order = next(_order)
        try:
            super().build(inputs, second, verify)
        except BaseException:
            self.release()
            raise

    def record(self) -> None:
        self.session.record_all()

    def record_alone(self) -> None:
        session, start = self.session, time.perf_counter()
        self.outputs = None
        if session.device.mode == "mock":  # a capture would crash it
            with session.no_compiling():
                self._call()
            return
        trace_id = ttnn.begin_trace_capture(session.mesh, cq_id=0)
        try:
            try:
                self._call()
            finally:  # left open, a capture makes close_device hang
                ttnn.end_trace_capture(session.mesh, trace_id, cq_id=0)
        except BaseException as error:
            with contextlib.suppress(RuntimeError):
                ttnn.release_trace(session.mesh, trace_id)
            if isinstance(error, RuntimeError):
                raise WorkbenchError(f"cannot capture a ttnn trace: {reason(error)}") from error
            raise
        self.id, self.capture_ms = trace_id, (time.perf_counter() - start) * 1e3
        self.launch()  # capturing computes nothing, and a later stage may read the outputs

    def _call(self) -> None:
        for _ in range(self.calls):
            self.outputs = None  # so that each call reuses the memory of the one before
            self.outputs = self.eager(self.inputs)

    def prepare(self) -> None:
        super().prepare()
        if not self.session.allocations() <= self.session.allocations_at_capture:
            self.session.record_all()

    def launch(self) -> None:
        if self.session.device.mode != "mock":
            ttnn.execute_trace(self.session.mesh, self.id, cq_id=0, blocking=False)

    def keep(self, output: Any) -> Any:
        return arrays.to_numpy(output)  # on the host, since a copy on the device would be a new allocation

    def forget(self) -> None:
        if self.id is not None:
            ttnn.release_trace(self.session.mesh, self.id)
        self.id = None

    def release(self) -> None:
        self.forget()
        super().release()


class TtnnSession(Session):
    """`mesh` is ttnn's device. Arrays go up as bf16 tiles, or as uint32 rows if they are integers."""

    framework = "ttnn"
    trace_class: type[Trace] = TtnnTrace

    def open(  # type: ignore[override]
        self, target: str = "p150", trace_region_mb: int = 64, l1_small_size: int = 32768, mesh: Any = None
    ) -> None:
        """`target` is the mock's board. `mesh` is a device that the caller has opened, and will close."""
        mock = self.device.mode == "mock"
        _keep_mode(f"the {target} mock" if mock else "the simulator" if self.device.mode == "simulated" else "a card")
        self.allocations_at_capture: set[tuple[str, ...]] = set()
        self.owns_mesh = mesh is None
        try:
            self.mesh = mesh or ttnn.open_device(
                device_id=self.device.index, l1_small_size=l1_small_size, trace_region_size=trace_region_mb << 20
            )
        except RuntimeError as error:
            raise WorkbenchError(f"ttnn cannot open {self.device.spec}: {reason(error)}") from error
        arch, board = self.mesh.arch().name.partition("_")[0].title(), ttnn.cluster.get_cluster_type().name.lower()
        grid, dram, l1 = self.mesh.compute_with_storage_grid_size(), self._view("DRAM"), self._view("L1")
        self.grid = (grid.x, grid.y)
        self.device.name = f"{arch} {target if mock else 'simulator' if self.device.mode == 'simulated' else board}"
        self.device.name += " (mock)" if mock else ""
        self.device.facts |= {
            "ttnn": _version(),
            "grid": list(self.grid),
            "dram_banks": dram.num_banks,
            "memory_bytes": dram.num_banks * dram.total_bytes_per_bank,
            "l1_bytes_per_core": l1.total_bytes_per_bank,
            "l1_small_size": l1_small_size,
            "trace_region_mb": trace_region_mb,
        }
        if self.device.mode == "real":
            driver = Path(f"/sys/class/tenstorrent/tenstorrent!{self.device.index}")
            self.device.facts |= {
                "driver": hardware.read_system("/sys/module/tenstorrent/version") or None,
                "firmware": hardware.read_system(driver / "tt_fw_bundle_ver") or None,
                "current_aiclk_mhz": hardware.read_system(driver / "tt_aiclk") or None,
            }

    def shut(self) -> None:
        gc.collect()
        if self.owns_mesh:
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
        rng = np.random.default_rng(0)
        if what == "read":  # one tile of rows: the matmul does little but stream its weights
            x, w = (self.tensor(rng.standard_normal(shape, np.float32)) for shape in ((32, 4096), (4096, 16384)))
            config, work = compute_config("LoFi", False), float(device_bytes(w))
        else:
            x, w = (self.tensor(rng.standard_normal((4096, 4096), np.float32), what) for _ in range(2))
            config, work = compute_config(roofline.FIDELITY[what], what == "float32"), 2.0 * 4096**3
        cores = ttnn.CoreGrid(x=self.grid[0], y=self.grid[1])
        step = lambda: ttnn.matmul(x, w, compute_kernel_config=config, core_grid=cores)  # noqa: E731
        return self.capture(step, calls=5, verify=False), work

    def probe(self, what: str) -> float | None:
        if what != "read" and what not in DTYPES:
            return None
        trace, work = self.probe_trace(what)
        best_ms = min(timing.time_replays(trace, warmup=2, reps=20).samples_ms)
        trace.release()
        return work / best_ms / (1e6 if what == "read" else 1e9)


def _host_tensor(values: np.ndarray, dtype: Any, layout: Any) -> Any:
    native = {ttnn.uint32: np.uint32, ttnn.int32: np.int32, ttnn.uint16: np.uint16}.get(dtype, np.float32)
    return ttnn.Tensor(tensor=np.array(values, native, order="C"), data_type=dtype, layout=layout)


def _keep_mode(wanted: str) -> None:
    global _opened_as
    if _opened_as not in (None, wanted):
        raise WorkbenchError(f"this process has opened {_opened_as}: restart the kernel to use {wanted}")
    if wanted.endswith("mock"):
        os.environ.update(tt_mock.environment(wanted.split()[1]))
        os.environ.pop("TT_METAL_SIMULATOR", None)
    _opened_as = wanted


def _version() -> str:
    try:
        return importlib.metadata.version("ttnn")
    except importlib.metadata.PackageNotFoundError:
        return "built from source"
