"""What sets an NVIDIA GPU's speed. Whatever NVML cannot tell, as on a Jetson, is left out."""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any

Query = Callable[[Any, Any], Any]  # (pynvml, handle)
IDLE_PERCENT = 10


def _ask(uuid: str, queries: Mapping[str, Query]) -> dict[str, Any]:
    try:
        import pynvml
    except ImportError:
        return {}
    answers = {}
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        for name, query in queries.items():
            with contextlib.suppress(pynvml.NVMLError):
                answers[name] = query(pynvml, handle)
    return answers


def facts(uuid: str) -> dict[str, Any]:
    """A name that starts with current_ changes from moment to moment."""
    queries: dict[str, Query] = {
        "driver": lambda n, _: n.nvmlSystemGetDriverVersion(),
        "vbios": lambda n, h: n.nvmlDeviceGetVbiosVersion(h),
        "power_limit_w": lambda n, h: n.nvmlDeviceGetEnforcedPowerLimit(h) / 1000,
        "max_sm_mhz": lambda n, h: n.nvmlDeviceGetMaxClockInfo(h, n.NVML_CLOCK_SM),
        "max_memory_mhz": lambda n, h: n.nvmlDeviceGetMaxClockInfo(h, n.NVML_CLOCK_MEM),
        "current_sm_mhz": lambda n, h: n.nvmlDeviceGetClockInfo(h, n.NVML_CLOCK_SM),
        "current_celsius": lambda n, h: n.nvmlDeviceGetTemperature(h, n.NVML_TEMPERATURE_GPU),
    }
    return _ask(uuid, queries)


def throttle_counters(uuid: str) -> dict[str, int]:
    """Nanoseconds spent below the set clocks, by cause."""
    queries: dict[str, Query] = {
        "its power limit": lambda n, h: n.nvmlDeviceGetViolationStatus(h, n.NVML_PERF_POLICY_POWER).violationTime,
        "heat": lambda n, h: n.nvmlDeviceGetViolationStatus(h, n.NVML_PERF_POLICY_THERMAL).violationTime,
    }
    return _ask(uuid, queries)


def is_idle(uuid: str) -> bool:
    """False too where NVML cannot tell, as under MIG. Its figure lags by up to a second, so our own work must fade."""
    for _ in range(12):
        answer = _ask(uuid, {"percent": lambda n, h: n.nvmlDeviceGetUtilizationRates(h).gpu})
        if not answer:
            return False
        if answer["percent"] <= IDLE_PERCENT:
            return True
        time.sleep(0.1)
    return False
