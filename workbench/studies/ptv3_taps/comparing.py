"""What `wb.check_port` is given for PTv3, and a row for each tap from its result."""

from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.core import formats, tolerances
from workbench.core.check import Check, check_close
from workbench.core.record import Row
from workbench.models.ptv3.network import CENTRE, HEAT, TOP_K
from workbench.studies.ptv3_taps.device import Taps

if TYPE_CHECKING:
    from workbench.analysis.check_result import PortCheck

FROM_THE_CHECK = ("status", "reason", "local_rel_l2", "sound_rel_l2", "limit")
# Here each tap is stated by name, so one that holds something else is a fault, if only of the dump.
NOT_THAT_TAP = "it is far from the reference's, though what follows does not inherit that: check how it is read out"


def to_compare(port: Taps) -> tuple[Any, dict[str, np.ndarray], dict[str, Any]]:
    """Return the reference as a torch module, the port's taps as its dump, and the inputs of both."""
    import torch

    from workbench.models.ptv3.module import PTv3

    reference = port.reference
    dump = {tap: port.chained[tap] for tap in reference.taps if tap in port.chained}
    inputs = dict(reference.inputs)
    is_relative = False
    if reference.setup.det:
        inputs[TOP_K] = port.expected[TOP_K]
        if TOP_K in dump and dump[TOP_K].shape == inputs[TOP_K].shape:
            dump[TOP_K] = _scores(dump[TOP_K], (reference.taps | port.usable)[HEAT])
        is_relative = CENTRE in port.usable and _is_finer_than_its_offset(port)
        if is_relative:
            dump[CENTRE] = dump[CENTRE] - reference.folded["cell_corners"][inputs[TOP_K] % reference.setup.config.cells]

    read = {name for names in reference.graph.values() for name in names}
    first, *others = [tap for tap in dump if tap not in read] or list(dump)[-1:]
    dump |= {"output": dump[first]} | {f"output[{tap!r}]": dump[tap] for tap in others}
    model = PTv3(reference.folded, reference.setup.config, [first, *others], is_relative)
    return model, dump, {"tables": {name: torch.tensor(x) for name, x in inputs.items()}}


def _scores(chosen: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """Equal scores may be chosen in any order, but no cell twice."""
    cells = np.unique(chosen[(chosen >= 0) & (chosen < heat.size)])
    scores = np.sort(heat.T.ravel()[cells])[::-1]
    return np.pad(scores, (0, len(chosen) - len(scores)))[:, None]


def _is_finer_than_its_offset(port: Taps) -> bool:
    """Tell whether the port keeps its centres in float32, beside offsets in 16 bits."""

    def is_narrow(tap: str) -> bool:
        x = port.usable[tap]
        return any(np.array_equal(formats.round_to(x, dtype), x) for dtype in ("bf16", "fp16"))

    return "det.center_offset" in port.usable and is_narrow("det.center_offset") and not is_narrow(CENTRE)


def tap_rows(port: Taps, checked: "PortCheck | None") -> list[Row]:
    """Return a row for each tap, in execution order. With no check, as on the mock, only shapes are compared."""
    layers = {row["tap"]: row for row in checked.layer_rows} if checked is not None else {}
    rows = {}
    for tap, wanted in port.expected.items():
        row: Row = {"tap": tap, **Check(False).row(), "status": "skipped", "reason": "the port has no such tap"}
        if tap in port.chained and port.chained[tap].shape != wanted.shape:
            row |= {"status": "wrong", "reason": check_close(port.chained[tap], wanted).reason}
        elif tap in port.chained and checked is None:
            row["reason"] = "the mock computes no values"
        elif tap in port.chained:
            row |= _chained(port, tap).row() | {name: layers[tap].get(name) for name in FROM_THE_CHECK}
            if _was_passed_over(port, layers[tap]) and not _chained(port, tap):
                row |= {"status": "wrong", "reason": NOT_THAT_TAP}
        rows[tap] = row

    if checked is not None and not checked and {row["status"] for row in rows.values()} <= {"ok", "skipped"}:
        last = [tap for tap in rows if tap in port.chained][-1]
        rows[last] |= {"status": checked.verdict, "reason": checked.reason}
    for tap in (port.differ_from_eager or [])[:1]:
        rows[tap] |= {"status": "wrong", "reason": rows[tap]["reason"] or "its replay differs from eager"}
    extra = [tap for tap in port.chained if tap not in rows]
    unknown: list[Row] = [{"tap": tap, "status": "skipped", "reason": "the reference has no such tap"} for tap in extra]
    return [row | {"numerics": port.numerics} for row in (*rows.values(), *unknown)]


def _was_passed_over(port: Taps, layer: Row) -> bool:
    """Tell whether the check has found no use for the tap of this name, or has taken another value in its place."""
    if layer["status"] == "skipped":
        return "not finite" not in layer["reason"]
    own = port.chained[layer["tap"]]
    taken = port.chained.get(layer["port"], own)
    return taken is not own and not np.array_equal(taken, own)


def _chained(port: Taps, tap: str) -> Check:
    found, wanted = port.chained[tap], port.expected[tap]
    if tap == TOP_K:
        exact = port.reference.taps
        found = _scores(found, (exact | port.usable)[HEAT])
        wanted = _scores(exact[TOP_K], exact[HEAT])
    return check_close(found, wanted, tolerances.LARGE)


def hint(port: Taps, rows: list[Row]) -> str:
    """Give a reason to doubt the verdict, where the taps suggest one."""
    wrong = [row["tap"] for row in rows if row["status"] == "wrong"]
    if wrong and wrong[0] in port.usable and port.reference.modules[wrong[0]].level is not None:
        found, wanted = port.usable[wrong[0]], port.expected[wrong[0]]
        if check_close(np.sort(found, axis=0), np.sort(wanted, axis=0)) and not check_close(found, wanted, 0.3):
            return "Its rows look right but are in another order: if that is meant, give row_order."
    if len(wrong) > max(len(port.chained) / 3, 3):
        return "Many modules fail: check that frame, crop, checkpoint and dtype are those of the port."
    return ""
