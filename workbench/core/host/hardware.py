"""Which device a name means, and how much memory the host has. No framework is imported to find out."""

import contextlib
import ctypes
import dataclasses
import os
import platform
import re
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from workbench.core.errors import WorkbenchError, nearest
from workbench.core.host import tt_cards

KINDS = ("tt", "cuda", "cpu")  # in the order that `auto` tries them
TT_MOCK = "TT_METAL_MOCK_CLUSTER_DESC_PATH"
# Each slows what it observes.
OBSERVERS = (
    "TT_METAL_WATCHER",
    "TT_METAL_DEVICE_PROFILER",
    "TT_METAL_DPRINT_CORES",
    "CUDA_INJECTION64_PATH",
    "CUDA_LAUNCH_BLOCKING",
    "NSYS_PROFILING_SESSION_ID",
)
# format: the first compute capability that multiplies in it
CUDA_FORMATS = {"float32": 0.0, "fp16": 0.0, "tf32": 8.0, "bf16": 8.0, "fp8_e4m3": 8.9}
CUDA_ATTRIBUTES = {"multiprocessors": 16, "integrated": 18, "l2_bytes": 38, "major": 75, "minor": 76}  # as in cuda.h
left_attached: set[str] = set()  # observers of the GPU that stay in this process until it ends


@dataclasses.dataclass
class Device:
    kind: str  # cpu, cuda or tt
    name: str
    mode: str = "real"  # real, mock, simulated, or none in a dry run
    index: int = 0
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def spec(self) -> str:
        """The `device` parameter that names exactly this one."""
        return "tt-mock" if self.mode == "mock" else "cpu" if self.kind == "cpu" else f"{self.kind}:{self.index}"

    @property
    def native_dtypes(self) -> tuple[str, ...]:
        """The float formats that it multiplies in."""
        if self.kind == "tt":
            return ("float32", "bf16", "bfp8_b", "bfp4_b")
        if self.kind == "cuda":
            return tuple(name for name, first in CUDA_FORMATS.items() if float(self.facts["capability"]) >= first)
        return ("float32", "bf16")

    @property
    def lock_key(self) -> str:
        """Tenstorrent's driver takes every visible chip, whichever is opened, so that key has several parts."""
        if chips := self.facts.get("visible_chips"):
            return "+".join(tt_cards.Chip(node).lock_key for node in chips)
        return self.facts.get("mig_uuid") or self.facts.get("uuid") or self.spec.replace(":", "-")


def parse(spec: object) -> str:
    name = str(spec).strip().lower().replace("_", "-")
    if name.startswith("gpu"):
        raise WorkbenchError(f"unknown device {spec!r}: did you mean {name.replace('gpu', 'cuda')}?")
    if not re.fullmatch(r"auto|cpu|tt-mock|(cuda|tt)(:[0-9]{1,3})?", name):
        raise WorkbenchError(
            f"unknown device {spec!r}: {nearest(spec, 'auto cpu cuda cuda:1 tt tt:1 tt-mock'.split())}"
        )
    return name


NO_DEVICE = Device("cpu", "", "none")  # of a result for which nothing ran


def resolve(spec: str, kinds: Sequence[str] = KINDS) -> Device:
    """The device that `spec` names, among the kinds that the caller can use. An absent one is an error."""
    spec = parse(spec)
    if spec == "auto":
        found = [device for kind in KINDS if kind in kinds for device in present(kind)]
        return found[0] if found else resolve(kinds[0], kinds)
    kind, _, index = spec.removesuffix("-mock").partition(":")
    if kind not in kinds:
        raise WorkbenchError(f"device={spec} cannot run this: it needs {' or '.join(kinds)}")
    if spec == "tt-mock":
        return Device("tt", "Tenstorrent mock", "mock")
    if kind == "tt" and os.environ.get(TT_MOCK):
        raise WorkbenchError(f"this process is set up for the mock ({TT_MOCK}): restart the kernel to use {spec}")
    found = present(kind)
    if int(index or 0) < len(found):
        return found[int(index or 0)]
    if found:
        raise WorkbenchError(f"device={spec} is absent: this host has {', '.join(d.spec for d in found)}")
    advice = {
        "cuda": "no NVIDIA GPU is visible (check nvidia-smi and CUDA_VISIBLE_DEVICES); device=cpu runs without one",
        "tt": "no Tenstorrent card is visible (check tt-smi and TT_VISIBLE_DEVICES); device=tt-mock runs without one",
    }
    raise WorkbenchError(f"device={spec} is absent: {advice[kind]}")


def ttnn_spec() -> str:
    """Name the kind of Tenstorrent device that ttnn opens in this process."""
    return "tt-mock" if os.environ.get(TT_MOCK) else "tt"


def present(kind: str) -> list[Device]:
    devices = {"cpu": _cpus, "cuda": _gpus, "tt": _cards}[kind]()
    for device in devices:
        device.facts["observers"] = [name for name in OBSERVERS if os.environ.get(name, "0") not in ("", "0")]
    return devices


def read_system(path: str | Path) -> str:
    """A file under /proc or /sys, or "" where this system has none."""
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def _cpus() -> list[Device]:
    model = re.search(r"model name\s*: (.*)", read_system("/proc/cpuinfo"))
    cpu0 = Path("/sys/devices/system/cpu/cpu0")
    caches = [read_system(path).removesuffix("K") for path in cpu0.glob("cache/index*/size")]
    facts = {
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "cache_bytes": max((int(size) << 10 for size in caches if size.isdigit()), default=None),
        "governor": read_system(cpu0 / "cpufreq/scaling_governor") or None,
    }
    return [Device("cpu", model[1] if model else platform.processor() or platform.machine(), facts=facts)]


def _gpus() -> list[Device]:
    # The driver's own list follows CUDA_VISIBLE_DEVICES, and exists on a Jetson, where NVML may not.
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [_gpu(cuda, index) for index in range(count.value)]


def _gpu(cuda: ctypes.CDLL, index: int) -> Device:
    handle = ctypes.c_int()
    cuda.cuDeviceGet(ctypes.byref(handle), index)
    name = ctypes.create_string_buffer(256)
    cuda.cuDeviceGetName(name, 256, handle)
    version = ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(version))

    def identity(query: Any) -> uuid.UUID:
        raw = ctypes.create_string_buffer(16)
        query(raw, handle)
        return uuid.UUID(bytes=raw.raw)

    def attribute(name: str) -> int:
        value = ctypes.c_int()
        cuda.cuDeviceGetAttribute(ctypes.byref(value), CUDA_ATTRIBUTES[name], handle)
        return value.value

    card = identity(cuda.cuDeviceGetUuid)
    facts = {
        "uuid": f"GPU-{card}",
        "capability": f"{attribute('major')}.{attribute('minor')}",
        "integrated": bool(attribute("integrated")),
        "multiprocessors": attribute("multiprocessors"),
        "cache_bytes": attribute("l2_bytes") or None,
        "driver_cuda": f"{version.value // 1000}.{version.value % 1000 // 10}",
    }
    if hasattr(cuda, "cuDeviceGetUuid_v2") and (own := identity(cuda.cuDeviceGetUuid_v2)) != card:
        facts["mig_uuid"] = f"MIG-{own}"
    if mode := read_system("/var/lib/nvpmodel/status"):
        facts["jetson_power_mode"] = mode
    return Device("cuda", name.value.decode(), index=index, facts=facts)


def driver_too_old(gpu: Device, library: str, built_for: str | None) -> str | None:
    """Why a library built for that version of CUDA cannot use `gpu`, if its driver is the cause."""
    needed = int((built_for or "0").partition(".")[0])
    supported = gpu.facts["driver_cuda"]
    major = int(supported.partition(".")[0])
    if major >= needed:  # any driver of a major version runs all of its minor ones
        return None
    release = {12: " to 525 or later", 13: " to 580 or later"}.get(needed, "")
    return (
        f"{library} is built for CUDA {needed}, and this NVIDIA driver supports only CUDA {supported}: "
        f"update the driver{release}, or install a build for CUDA {major}"
    )


def _cards() -> list[Device]:
    if os.environ.get(TT_MOCK):  # ttnn would open the mock in the card's place
        return []
    if os.environ.get("TT_METAL_SIMULATOR"):
        return [Device("tt", "Tenstorrent simulator", "simulated")]
    chips = tt_cards.visible()
    devices = []
    for index, chip in enumerate(chips):
        facts = {
            "node": chip.node,
            "pci_address": chip.pci_address,
            "card_type": chip.attribute("tt_card_type"),
            "firmware": chip.attribute("tt_fw_bundle_ver"),
            "driver": read_system("/sys/module/tenstorrent/version") or None,
            "visible_chips": [other.node for other in chips],
        }
        devices.append(Device("tt", chip.name, index=index, facts=facts))
    return devices


def cpu_throttle_counters() -> dict[str, int]:
    quota = re.search(r"nr_throttled (\d+)", read_system("/sys/fs/cgroup/cpu.stat"))
    heat = read_system("/sys/devices/system/cpu/cpu0/thermal_throttle/package_throttle_count")
    return {"the container's CPU quota": int(quota[1]) if quota else 0, "heat": int(heat or 0)}


def free_memory() -> int:
    """Return the bytes that the host has free, within this process's cgroup."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(ValueError):
        free = min(free, int(read_system("/sys/fs/cgroup/memory.max")))
    return free


def require_memory(nbytes: float, what: str, free: float | None = None) -> None:
    """Refuse work that cannot fit. `free` is the device's figure; the default is the host's."""
    if free is None:
        free = free_memory()
    if nbytes > free:
        raise WorkbenchError(f"{what} needs about {nbytes / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free")
