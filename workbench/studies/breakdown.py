"""Where one replay's time goes: a profiler's kernels, by the byte model's op classes, beside their floors."""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from workbench import display, plots, roofline
from workbench.errors import one_line
from workbench.trace import Trace
from workbench.work import OpCost, Work

MATRICES, GAPS = "matrices", "gaps between kernels"
# A kernel's kind, by the first pattern found in its name: CUDA's, Inductor's, aten's on a CPU, or ttnn's op code.
KINDS = {
    r"^triton_(per|red)_": "norm",  # Inductor's names list the ops around a kernel too
    r"^triton_poi_": "elementwise",
    r"splitkreduce": "rest of a product",
    r"flash|fmha|sdpa|attention|scaleddotproduct|softmax": "attention",
    r"gemm|gemv|nvjet|xmma|cutlass|matmul|^triton_tem_|^aten::(linear|addmm|mm|_scaled_mm)$": MATRICES,
    r"norm": "norm",
    r"copy|memcpy|memset|concat|createheads|qkvheads|reshape|transpose": "copy",
    r"^aten::(to|cat|numpy_t|(un)?flatten|split.*|select|unsqueeze|swapaxes|slice)$": "copy",
    r"": "elementwise",
}
ADVICE = {
    GAPS: "launch fewer kernels, or overlap their starts",
    "attention": "use one kernel, with tiles sized for its rows and keys",
    "norm": "fuse it into a product",
    "elementwise": "fuse these into the products before them",
    "copy": "keep tensors in the layout that the next op reads",
    "memory": "keep more of its weights in flight, or store them in fewer bits",
    "compute": "tune its tiles, or multiply in a narrower format",
}

Span = tuple[str, float, float]  # a kernel's name, and its start and end in µs


@dataclasses.dataclass
class Breakdown:
    """`classes` has op_class, kernels, ms, floor_ms, gain_ms and change, with the most to gain first."""

    subject: str
    source: str
    classes: list[dict[str, Any]]

    def table(self) -> display.Table:
        return display.table(self.classes, "op_class", "kernels", "ms", "floor_ms", "gain_ms")

    def advice(self) -> display.Note:
        total = sum(row["ms"] for row in self.classes)
        gains = collections.defaultdict(list)  # by the change that would bring them
        for i, row in enumerate(self.classes[:3], 1):
            if (ms := row["gain_ms"]) > 0:
                gains[row["change"]].append(
                    f"({i}) {row['op_class']}, up to {display.number(ms)} ms ({ms / total:.0%})"
                )
        changes = [f"{'; '.join(classes)}: {change}." for change, classes in gains.items()]
        start = f"Under {self.source}, {self.subject} takes {display.number(total)} ms."
        return display.Note(" ".join([start, *(["Most to gain:", *changes] if changes else [])]))

    @plots.styled
    def plot(self) -> plots.Plot:
        fig, ax = plots.figure(height=1.5 + 0.32 * len(self.classes))
        colours = [plots.ORANGE if row["op_class"] == GAPS else plots.BLUE for row in self.classes]
        plots.bars(ax, {row["op_class"]: row["ms"] for row in self.classes}, f"ms under {self.source}", colours)
        floors = [row["floor_ms"] for row in self.classes]
        ax.barh(range(len(floors)), floors, 0.22, color="black", label="predicted floor")
        ax.set_title("Where the time goes, with the most to gain first")
        fig.legend(loc="outside lower center")
        return fig


def kind_of(name: str) -> str:
    return next(kind for pattern, kind in KINDS.items() if re.search(pattern, name.lower()))


def split(
    spans: Sequence[Span], costs: Sequence[OpCost], matrix_class: Callable[[OpCost], str], roof: roofline.Ceilings
) -> list[dict[str, Any]]:
    """The nth matrix kernel is the byte model's nth product. Where their numbers differ, all matrices are one class.

    Kernels that overlap, as under dependent launch, are each charged from the end of the one before.
    """
    kinds = [kind_of(name) for name, *_ in spans]
    products = [cost for cost in costs if cost.op == "linear"]
    label = matrix_class if kinds.count(MATRICES) == len(products) else lambda _: MATRICES
    upcoming, product = iter(map(label, products)), MATRICES
    us, kernels, clock = collections.defaultdict[str, float](float), collections.Counter[str](), spans[0][1]
    for kind, (_, start, end) in zip(kinds, spans, strict=True):
        product = next(upcoming, MATRICES) if kind == MATRICES else product
        name = product if kind in (MATRICES, "rest of a product") else kind
        us[GAPS] += max(start - clock, 0)
        us[name] += max(end - max(start, clock), 0)
        kernels[name] += 1
        clock = max(clock, end)

    rows: list[dict[str, Any]] = []
    for name, time in us.items():
        own = [cost for cost in costs if (label(cost) if cost.op == "linear" else cost.op) == name]
        floor = Work(own).floor(roof)
        rows.append(
            {"op_class": name, "kernels": kernels[name], "ms": time / 1e3, "floor_ms": floor.ms}
            | {"gain_ms": max(time / 1e3 - floor.ms, 0.0), "change": ADVICE.get(name, ADVICE[floor.binds])}
        )
    return sorted(rows, key=lambda row: -row["gain_ms"])


def of_trace(
    trace: Trace, subject: str, costs: Sequence[OpCost], label: Callable[[OpCost], str], roof: roofline.Ceilings
) -> Breakdown | str:
    """Profile a replay of a torch trace, after all timing. Gives the reason where there is no profile."""
    if trace.session.framework != "torch":
        return f"torch's profiler cannot see into {trace.session.framework}"
    from workbench.devices import torch_profile

    try:
        spans = torch_profile.replay_spans(trace)
    except RuntimeError as error:
        return f"the profiler failed ({one_line(error, 200)})"
    if not any(kind_of(name) == MATRICES for name, *_ in spans):
        return f"the profiler saw {len(spans)} kernels, and no matrix product among them"
    return Breakdown(subject, "torch's profiler", split(spans, costs, label, roof))


def of_ops_csv(
    path: Path, subject: str, costs: Sequence[OpCost], label: Callable[[OpCost], str], card: roofline.Card
) -> Breakdown:
    """The last replay that has as many matmuls as `costs`, or else the one whose number is nearest."""
    from workbench.studies import tt_ops_csv

    wanted = sum(cost.op == "linear" for cost in costs)

    def distance(spans: list[Span]) -> float:
        found = sum(kind_of(name) == MATRICES for name, *_ in spans)
        return abs(found - wanted) if found else math.inf

    spans = min(reversed(tt_ops_csv.replays(path, card)), key=distance)
    subject = f"{subject} on {card.name}"
    if distance(spans):
        subject = f"the file's nearest replay, which does not have the {wanted} matmuls of {subject},"
    return Breakdown(subject, "Tenstorrent's profiler", split(spans, costs, label, card.ceilings()))


def show(view: Breakdown | str | None) -> display.Note | None:
    """The advice, or why there is no profile."""
    if isinstance(view, str):
        return display.Note(f"No profile: {view}.")
    return view.advice() if view else None


def plot(view: Breakdown | str | None) -> plots.Plot | None:
    return view.plot() if isinstance(view, Breakdown) else None


def table(view: Breakdown | str | None) -> display.Table | None:
    return view.table() if isinstance(view, Breakdown) else None
