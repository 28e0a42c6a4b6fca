"""A part of Tenstorrent's ops CSV as a `Timeline`, with each row's own settings."""

import functools
import re
from collections.abc import Callable

from workbench.core import op_classes, roofline, wording
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.host.hardware import Device
from workbench.core.timeline import TimedOp, Timeline
from workbench.profiles.tt import costs
from workbench.profiles.tt.ops_csv import Op, Profile, Program, Tensor
from workbench.profiles.tt.parts import Part

SOURCE = "Tenstorrent's profiler"
MAX_OPS = 200_000
# A file names its family and not its board. Floors at the family's fastest board are bounds on the others too.
FASTEST = {"blackhole": "p150", "wormhole": "n150"}


def _card_of(profile: Profile, target: roofline.Card | None) -> tuple[roofline.Card, list[RunWarning]]:
    """Return the card that `target` names, or else the one that the file points to, with any warning."""
    if target is not None:
        profile.require_card(target)
        return target, []
    if profile.family is not None and profile.family not in FASTEST:
        raise WorkbenchError(f"{profile.path} is a {profile.family} card's: set target to a file of params/devices/")
    card = roofline.card(FASTEST[profile.family or "blackhole"])
    if profile.family == "wormhole":  # the chips of all its boards have the same rates
        return card, []
    known = "is a Blackhole's, and does not say which board" if profile.family else "does not say which card it is from"
    return card, [RunWarning("parameter", f"the file {known}, so the floors are a {card.name}'s: set target if not")]


def timeline_of(part: Part, profile: Profile, target: roofline.Card | None) -> Timeline:
    """Count each op. Bytes are those that cross DRAM, and an op's peak is that of its own cores."""
    card, caveats = _card_of(profile, target)
    if len(part.ops) > MAX_OPS:
        raise WorkbenchError(f"{len(part.ops):,} ops are over the limit of {MAX_OPS:,}: choose a window or a replay")
    cores = card.grid[0] * card.grid[1] if card.grid else None
    cost_of = functools.cache(costs.cost_of)
    settings = functools.cache(_settings)

    def timed(op: Op) -> TimedOp:
        program = op.program
        details = {"line": op.line, **settings(program), "in_graph": bool(op.replay), "first_run": op.is_first}
        cost = cost_of(program)
        if costs.has_stale_shapes(op):
            cost = None
            details["stale_shapes"] = True
        return TimedOp(
            op=program.code,
            op_class=op_classes.class_of(program.code),
            device_us=op.device_ns / 1e3,
            gap_us=op.gap_ns / 1e3,
            shapes=_listed(program, _shape),
            cost=cost,
            peak_share=program.cores / cores if program.cores and cores else 1.0,
            details=details,
        )

    ops = list(map(timed, part.ops))
    warnings = [*caveats, *part.warnings]
    if stale := [f"line {op.details['line']}" for op in ops if "stale_shapes" in op.details]:
        text = (
            f"the file gives {wording.plural(len(stale), 'elementwise op')} the shapes of an earlier, larger call, "
            f"so their bytes are not counted: {wording.some(stale)}"
        )
        warnings.append(RunWarning("loose_floor", text))
    return Timeline(
        ops=ops,
        device=Device(
            "tt", card.name, facts={"worker_cores": profile.worker_cores or cores, "guessed": target is None}
        ),
        measured_by=SOURCE,
        busy_us=part.device_ms * 1e3,
        part=part.description,
        ceilings=card.ceilings(),
        passes_us=[ms * 1e3 for ms in part.passes_ms],
        left_out=part.left_out,
        warnings=warnings,
    )


def _settings(program: Program) -> dict[str, object]:
    found: dict[str, object] = {
        "formats": _listed(program, lambda tensor: tensor.dtype),
        "memory": _listed(program, lambda tensor: tensor.memory),
        "cores": program.cores,
        "fidelity": program.fidelity,
    }
    op_class = op_classes.class_of(program.code)
    if op_class not in ("matmul", "convolution"):
        return found
    config = program.attribute("program_config") or program.attribute("config")
    found["program_config"] = config and config.partition("(")[0]
    for name in ("in0_block_w", "out_subblock_h", "out_subblock_w"):
        size = re.search(rf"{name}(?:_ntiles)?=(\d+)", program.attributes)
        found[name] = int(size[1]) if size else None
    if buffered := program.attribute("enable_act_double_buffer"):
        found["double_buffered"] = buffered in ("true", "1")
    return found


def _shape(tensor: Tensor) -> str:
    sizes = list(tensor.logical)
    while len(sizes) > 2 and sizes[0] == 1:
        del sizes[0]
    return "x".join(map(str, sizes))


def _listed(program: Program, word: Callable[[Tensor], str]) -> str | None:
    if not program.inputs and not program.outputs:
        return None
    return f"{', '.join(map(word, program.inputs))} to {', '.join(map(word, program.outputs))}"
