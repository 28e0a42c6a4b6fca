"""A device's measured ceilings: the best rates that any framework has reached on it, kept from process to process."""

import contextlib
import dataclasses
import hashlib
import json
import os
import platform
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from workbench.core import roofline
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.host import files, progress
from workbench.core.host.hardware import Device
from workbench.core.roofline import Ceilings

READ = "read"
# What sets a device's speed, and is the same in every framework's session.
IDENTITY = "cores governor uuid mig_uuid jetson_power_mode power_limit_w max_sm_mhz max_memory_mhz grid".split()
SOONEST_S = 10  # before a rate from a busy device is measured again, once the device is quiet
LATEST_S = 600  # and if it is not
SM_BYTES = 768 << 10  # the registers, the L1 and the tensor memory of one of a GPU's multiprocessors, at most
CORE_BYTES = 2 << 20  # a CPU core's own caches, at most


class Probed(Protocol):
    """What this needs of a session."""

    device: Device

    @property
    def framework(self) -> str: ...

    def probe(self, what: str) -> float | None: ...

    def require_working(self, error: BaseException) -> None: ...

    def is_quiet(self) -> bool: ...

    def observers(self) -> list[str]: ...


@dataclasses.dataclass
class Best:
    """GB/s for `READ`, and TFLOP/s for a format."""

    rate: float = 0.0
    taken_at: float = 0.0
    trusted: bool = False  # it has been measured on a quiet device
    beaten_at: float = 0.0  # when a time under its floor last had it measured again
    lacked_by: list[str] = dataclasses.field(default_factory=list)  # the frameworks that cannot measure it


def ceilings(session: Probed, dtypes: Sequence[str], beaten: bool = False) -> Ceilings:
    """Measure the rates that are missing or not trusted, and return the best that were ever seen.

    `beaten` says that a time was under the floor that they gave.
    """
    device = session.device
    path = _path(device)
    try:
        known = files.read_data(path, dict[str, Best])
    except WorkbenchError:
        known = {}
    wanted = {what: known.setdefault(what, Best()) for what in (READ, *dtypes)}
    if due := _due(session, wanted, beaten):
        _measure(session, due, beaten)
        with contextlib.suppress(WorkbenchError):  # a read-only home only costs the cache
            files.write_atomic(path, json.dumps({what: vars(best) for what, best in known.items()}))
    if not wanted[READ].rate:
        raise WorkbenchError(f"the read bandwidth of {device.name} could not be measured")
    tflops = {dtype: wanted[dtype].rate for dtype in dtypes if wanted[dtype].rate}
    return Ceilings(device.name, "measured", wanted[READ].rate, tflops, _on_chip_bytes(device), device.kind == "tt")


def _path(device: Device) -> Path:
    identity = json.dumps([platform.node(), device.name, device.index, *map(device.facts.get, IDENTITY)])
    return files.cache_dir("ceilings") / f"{device.kind}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"


def _due(session: Probed, wanted: dict[str, Best], beaten: bool) -> dict[str, Best]:
    now = time.time()
    possible = {what: best for what, best in wanted.items() if session.framework not in best.lacked_by}
    due = {what: best for what, best in possible.items() if not best.rate}
    if beaten:
        due |= {what: best for what, best in possible.items() if now - best.beaten_at > LATEST_S}
    untrusted = {what: best for what, best in possible.items() if not best.trusted and what not in due}
    age_s = max((now - best.taken_at for best in untrusted.values()), default=0)
    if age_s > LATEST_S or (age_s > SOONEST_S and _is_undisturbed(session)):
        due |= untrusted
    return due


def _is_undisturbed(session: Probed) -> bool:
    return not session.observers() and session.is_quiet()


def _measure(session: Probed, due: dict[str, Best], beaten: bool) -> None:
    """A probe that fails, as for want of memory, costs only its own rate, and is tried again next time."""
    name = session.device.name
    progress.say(f"measuring the ceilings of {name}: {', '.join(due)}")
    undisturbed = _is_undisturbed(session)
    for what, best in due.items():
        try:
            rate = session.probe(what)
        except (RuntimeError, MemoryError, WorkbenchError) as error:
            session.require_working(error)
            if not best.rate and what in (READ, "float32"):  # no floor is a bound without these
                raise WorkbenchError(f"the ceilings of {name} could not be measured: {one_line(error, 200)}") from error
            progress.say(f"the rate of {name} for {what} could not be measured: {one_line(error, 200)}")
            continue
        if rate is None:
            best.lacked_by.append(session.framework)
            continue
        best.rate = max(best.rate, rate)
        best.taken_at = time.time()
        best.trusted = undisturbed or (best.trusted and not beaten)
        if beaten:
            best.beaten_at = best.taken_at


def _on_chip_bytes(device: Device) -> int | None:
    if sheet := roofline.card_of(device.name, device.kind):
        return sheet.ceilings().on_chip_bytes
    if not (cache := device.facts.get("cache_bytes")):
        return None
    if device.kind == "cpu":
        return cache + (os.cpu_count() or 1) * CORE_BYTES
    return cache + device.facts.get("multiprocessors", 0) * SM_BYTES
