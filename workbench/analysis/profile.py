"""Where does the time go, and what is there to try?"""

import dataclasses
import functools
import math
import numbers
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench.backends import frameworks, variants
from workbench.backends.sessions import Sessions
from workbench.core import display, formats, op_classes, roofline, wording
from workbench.core.display import Table
from workbench.core.errors import RunWarning, WorkbenchError, nearest
from workbench.core.host import files
from workbench.core.record import Row
from workbench.core.result import About, Result
from workbench.core.roofline import Card
from workbench.core.session import Session
from workbench.core.timeline import Timeline
from workbench.core.trace import Trace
from workbench.core.work import OpCost, Reread, Work
from workbench.profiles import advice, gpu_cpu_advice, live, modules, profile_files, read, tables, tt_advice
from workbench.profiles.advice import Advice

SHOWN_ADVICE = 5
NEGLIGIBLE = 0.01  # of the busy time
GROUPINGS = ("op", "op_class", "module")


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Profile(Result):
    """One pass of a model under a profiler. An op's floor is its own roofline, with its tensors in memory."""

    timeline: Timeline
    ops: Table  # a row for each op, in running order
    counted: Work | None = None  # of a live model, which says more than its profile does

    @property
    def busy_ms(self) -> float:
        """The time in which the device worked. Kernels that overlap count once."""
        return self.timeline.busy_us / 1e3

    @property
    def span_ms(self) -> float:
        """From the start of the first kernel to the end of the last."""
        return self.busy_ms + float(self.ops.gap_us.sum()) / 1e3

    @property
    def idle_share(self) -> float:
        return 1 - self.busy_ms / self.span_ms if self.span_ms else 0.0

    @property
    def floor_ms(self) -> float | None:
        """The sum of the floors of the ops that have one."""
        return tables.totals(self.ops)["floor_ms"]

    @property
    def x_floor(self) -> float | None:
        """The time of those same ops, over `floor_ms`."""
        return tables.totals(self.ops)["x_floor"]

    @functools.cached_property
    def work(self) -> Work:
        """What the pass does, for `wb.predict`."""
        return self.counted or work_of(self.timeline)

    @property
    def advice(self) -> Table:
        """What to try: first what keeps the answers, and then the most gain first. No time is in two gains."""
        return advice.table(self._advice, self.ops)

    @functools.cached_property
    def _advice(self) -> "list[Advice]":
        if self.about.device.kind == "tt":
            return tt_advice.advise(self.ops, self.timeline)
        return gpu_cpu_advice.advise(self.ops, self.timeline)

    def by_op(self) -> Table:
        return tables.summed(self.ops, ["op", "op_class"])

    def by_class(self) -> Table:
        return tables.summed(self.ops, "op_class")

    def by_module(self, depth: int | str | None = "auto", merge: bool = True) -> Table:
        """Sum the ops by module, with the most time first.

        depth: how many parts of a path to keep, or None for all. "auto" ends just inside a repeated block.
        merge: whether repeated blocks are summed under one name, such as layers.*.mlp.
        """
        _require_depth(None if depth == "auto" else depth)
        if merge:
            ops = self.ops.assign(module=modules.names(self.ops, depth))
        else:
            ops = self._down_to(modules.PLAIN_DEPTH if isinstance(depth, str) else depth)
        main_ops = tables.summed(ops, ["module", "op"]).drop_duplicates("module").set_index("module").op
        sums = tables.summed(ops, "module")
        return sums.assign(main_op=sums.module.map(main_ops))

    def diff(self, other: "Profile", by: str | Sequence[str] = ("op", "module"), depth: int | None = None) -> Table:
        """Set this profile (a) beside another (b), with the largest change first.

        by: op, op_class, module, or several of them.
        depth: how many parts of a module's path to keep; by default all.
        """
        if not isinstance(other, Profile):
            raise WorkbenchError(f"diff takes another profile, and not a {type(other).__name__}")
        names = [by] if isinstance(by, str) else list(by)
        for name in names:
            if name not in GROUPINGS:
                raise WorkbenchError(f"cannot group by {name!r}: {nearest(name, GROUPINGS)}")
        return tables.side_by_side(self._down_to(depth), other._down_to(depth), names)

    def _down_to(self, depth: int | None) -> Table:
        _require_depth(depth)
        return self.ops.assign(module=tables.down_to(self.ops.module, depth))

    def sentence(self) -> str:
        totals = tables.totals(self.ops)
        where = f"{self.about.where} (a guess)" if self.about.device.facts.get("guessed") else self.about.where
        text = f"{self.about.model} keeps {where} busy for {wording.ms(self.busy_ms)}"
        if tt_advice.is_first_run(self.ops):
            text += " in a first run, whose idle time includes compiling and says nothing of a second"
        elif self.idle_share >= 0.005 and not self.timeline.captured:
            text += f" of {wording.ms(self.span_ms)} ({min(self.idle_share, 0.99):.0%} idle)"
        text += f", as measured by {self.timeline.measured_by} ({self.timeline.part})."
        if totals["x_floor"]:
            whole = math.isclose(totals["floored_ms"], self.ops.device_us.sum() / 1e3, rel_tol=0.005)
            text += " Its ops take" if whole else f" The ops that have a floor take {wording.ms(totals['floored_ms'])},"
            text += f" {totals['x_floor']:,.2f} times the sum of their own floors, {wording.ms(totals['floor_ms'])}."
        if self._advice:
            text += f" Most to gain: {', and then '.join(one.phrase() for one in self._advice[:2])}."
        return text

    def table(self) -> Table:
        return self.advice.head(SHOWN_ADVICE) if len(self.advice) else self.by_class()

    def headline(self) -> Row:
        """Return the pass's time and floor. `x_floor` is `floored_ms`, the time of the floor's own ops, over it."""
        totals = tables.totals(self.ops)
        row = {"median_ms": self.busy_ms, "span_ms": self.span_ms, "measured_by": self.timeline.measured_by}
        return row | {name: totals[name] for name in ("floor_ms", "floored_ms", "x_floor")}

    def rows(self) -> list[Row]:
        """Return the whole pass's row. `files` has the ops."""
        fields = {"role": "profiled", "clock": "profiler", "dtype": self.about.dtype, "warnings": self.warnings}
        return [self.headline() | fields]

    def op_rows(self) -> list[Row]:
        """Return a row for each op, with its best advice, for a run whose rows are ops."""
        ops = self.ops.astype({name: "Int64" for name in ("flops", "dram_bytes", "cores") if name in self.ops})
        ops = ops.assign(floor_ms=ops.floor_us / 1e3, advice=None, clock="profiler", status="ok")
        for one in reversed(self._advice):
            if not one.of_gaps:
                ops.loc[one.ops.index, "advice"] = one.change
        return display.records(ops)

    def summary(self) -> Row:
        shapes = (
            self.ops.assign(shapes=self.ops.shapes.fillna(self.ops.op)).groupby(["op_class", "shapes"]).device_us.sum()
        )
        return tables.totals(self.ops) | {
            "headline": self.headline(),
            "device_ms": self.busy_ms,
            "span_ms": self.span_ms,
            "passes_ms": [us / 1e3 for us in self.timeline.passes_us],
            "part": self.timeline.part,
            "profiled": self.about.model,
            "measured_by": self.timeline.measured_by,
            "left_out": dict(self.timeline.left_out),
            "profiled_flops": int(self.ops.flops.sum()),
            "classes": display.records(self.by_class()),
            "kinds": display.records(self.by_op()),
            "shapes_us": {" ".join(key): us for key, us in shapes.nlargest(200).items()},
            "advice": display.records(self.advice),
        }

    def identity(self) -> Row:
        return {"profile": tables.model_identity(self.ops)}

    def files(self) -> dict[str, str]:
        return {"profile.json": self.timeline.to_json()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `wb.read_profile` reads."""
        files.write_atomic(Path(path).expanduser(), self.timeline.to_json())


def _require_depth(depth: object) -> None:
    if depth is not None and not (isinstance(depth, numbers.Integral) and int(depth) >= 1):
        raise WorkbenchError(f"depth is {depth}, and must be at least 1")


def _mismatch(timeline: Timeline, work: Work) -> str | None:
    """Say why this is not a profile of `work`, if it is not. A port may pad a matrix, but not to twice its size."""
    ours = [op for op in timeline.ops if op.op_class == "matmul"]
    theirs = _matmuls(work)
    if len(ours) != len(theirs):
        return f"it has {len(ours)} matmuls, and the model has {len(theirs)}"
    for number, (op, cost) in enumerate(zip(ours, theirs, strict=True), 1):
        if op.cost and op.cost.dims and cost.dims:
            found, wanted = (math.prod(map(formats.round_up, one.dims[1:])) for one in (op.cost, cost))
            if not wanted / 2 <= found <= wanted * 2:
                sizes = [" x ".join(map(str, one.dims[1:])) for one in (op.cost, cost)]
                return f"its matmul number {number} has a matrix of {sizes[0]}, and the model's has one of {sizes[1]}"
    return None


def _named_after(timeline: Timeline, work: Work | None, name: str) -> Profile:
    """Give each matmul the name of its matrix in `work`, if the two have the same matmuls in the same order."""
    if work is None:
        return of_timeline(timeline, name)
    if cause := _mismatch(timeline, work):
        caveat = RunWarning("other_model", f"this is not the model as it is counted here, so no op is named: {cause}")
        return of_timeline(dataclasses.replace(timeline, warnings=[caveat, *timeline.warnings]), name)
    upcoming = iter(_matmuls(work))
    ops = []
    for op in timeline.ops:
        if op.op_class == "matmul":
            cost = next(upcoming)
            details = {**op.details, "matrix": cost.group}
            op = dataclasses.replace(op, module=op.module or cost.name, cost=op.cost or cost, details=details)
        ops.append(op)
    return of_timeline(dataclasses.replace(timeline, ops=ops), name, work)


def _matmuls(work: Work) -> list[OpCost]:
    return [cost for cost in work.costs if op_classes.class_of(cost.op) == "matmul"]


def work_of(timeline: Timeline) -> Work:
    """Join the ops' work. A profile names no weights, so one is known again only by its module and its size."""
    costs = []
    last_read: dict[tuple[str, int], int] = {}
    for number, op in enumerate(timeline.ops):
        cost = op.cost or OpCost(op.op, "bf16", op_class=op.op_class)
        name = op.module or f"op_{number}"
        nbytes = cost.weight_bytes
        weights = {f"{name}.weight_{number}": nbytes} if nbytes else {}
        if nbytes and (name, nbytes) in last_read and _has_one_matrix(op.module):
            again = (Reread(nbytes, last_read[name, nbytes], number),)
            cost = dataclasses.replace(cost, rereads=again, activation_bytes=cost.activation_bytes + nbytes)
            weights = {}
        last_read[name, nbytes] = number
        costs.append(dataclasses.replace(cost, name=name, weights=weights, details={"device_us": op.device_us}))
    unknown = [op for op in timeline.ops if op.cost is None and "transfer" not in op.details]
    if sum(op.device_us for op in unknown) < NEGLIGIBLE * timeline.busy_us:  # such as an index, which has no shapes
        unknown = [op for op in unknown if op.op_class in (*op_classes.MATMULS, op_classes.OTHER)]
    waits = [str(op.details["after_wait"]) for op in timeline.ops if op.details.get("after_wait")]
    return Work(costs, uncounted=list(dict.fromkeys(op.op for op in unknown)), waits=list(dict.fromkeys(waits)))


def _has_one_matrix(module: str) -> bool:
    return any(word in module.rpartition(".")[2] for word in ("Linear", "Conv"))


def of_timeline(timeline: Timeline, name: str, counted: Work | None = None) -> Profile:
    ceilings = timeline.ceilings
    ops = tables.of_ops(timeline.ops, ceilings)
    by_dtype = ops[ops.flops > 0].groupby("dtype").flops.sum()
    warnings: list[str] = list(timeline.warnings)
    if timeline.device.kind == "tt":
        ops["bound"] = tt_advice.bounds(ops)
    if ceilings is not None:
        cached = 0 if timeline.device.kind == "tt" else ceilings.on_chip_bytes or 0  # its bytes are DRAM's already
        warnings += tables.warnings_of(ops, cached)
        warnings += [RunWarning("loose_floor", text) for text in ceilings.substitutions(by_dtype.index)]
    about = About(name, timeline.device, by_dtype.idxmax() if len(by_dtype) else None)
    return Profile(about=about, warnings=warnings, timeline=timeline, ops=ops, counted=counted)


def profile(
    model: Any,
    inputs: Any = None,
    *,
    device: Any = None,
    session: Session | None = None,
    framework: str | None = None,
    dtype: Any = None,
    policy: Any = None,
    reference: Any = None,
    passes: int = 5,
    budget_s: float = 5,
    work: Work | None = None,
    name: str | None = None,
) -> Profile:
    """Find where the time of one call goes, by op and by module, and what to try.

    >>> result = wb.profile(model, x, dtype="bf16")
    >>> result.by_module(3), result.advice, result.ops

    On a GPU the profiler slows every later launch of the process, so profile after all timing.

    model: a torch module or function, the path of an ONNX file, or a `wb.Trace` of one of those.
    inputs, device, session, framework, dtype, policy: as for `wb.measure`.
    reference: the model that this one is a port of, which names its inputs. It is not profiled.
    passes, budget_s: how many calls to profile, if they fit in about that many seconds. The median one is given.
    work: the counted work of code that has no modules. Each matmul then takes the name of its matrix.
    name: what to call the model.
    """
    if passes < 1:
        raise WorkbenchError(f"passes is {passes}, and must be at least 1")
    if isinstance(model, Trace):
        return _named_after(live.of_trace(model, passes, budget_s), work, name or frameworks.title(model.fn))
    options = variants.Options.parse(dtype, policy)
    with Sessions.of(model, inputs, device, session, framework) as sessions:
        live.require_profiler(sessions.framework)
        tested = variants.to_run(model, inputs, sessions, options, reference)[0]
        timeline, counted = live.of_adapter(tested, passes, budget_s)
    name = name or frameworks.title(model)
    return _named_after(timeline, work, name) if work else of_timeline(timeline, name, counted)


def read_profile(
    path: str | os.PathLike[str],
    *,
    target: str | Card | None = None,
    step: int | str | None = None,
    signposts: str | Sequence[str] = "auto",
    trace: int | str | None = None,
    replay: int | str = "auto",
    work: Work | None = None,
    name: str | None = None,
) -> Profile:
    """Read a profile that was taken on any host, by torch, JAX, onnxruntime, trtexec or Tenstorrent's profiler.

    >>> result = wb.read_profile("trace.json.gz")
    >>> result.busy_ms, result.span_ms, result.advice

    path: a .json or a .csv file, gzipped or not; the folder of JAX's profiler; or a file of `Profile.save`.
    target: the card of params/devices/ that was profiled. By default it is the one that the file names.
    step: the pass to show: its number from 1, an annotation's or a signpost's name, or "all". By default a warm one.
    signposts, trace, replay: which part of a Tenstorrent profile to show, as docs/profiling.md says.
    work: as for `wb.profile`. Of a Tenstorrent profile, the last part that has its matmuls is shown.
    name: what to call the model. By default it is the file's name.
    """
    if not isinstance(path, str | os.PathLike):
        raise WorkbenchError(f"read_profile takes the path of a file, and not a {type(path).__name__}")
    file = Path(path).expanduser()
    if file.is_dir():  # as jax.profiler.trace takes one
        file = max(file.glob("plugins/profile/*/*.trace.json.gz"), default=file)
    card = roofline.card(target) if isinstance(target, str) else target
    is_chosen = (step, signposts, trace, replay) != (None, "auto", None, "auto")
    if work is not None and not is_chosen and not profile_files.is_json(file):
        for timeline in read.passes_of_ops_csv(file, card):
            if not _mismatch(timeline, work):
                return _named_after(timeline, work, name or file.name)
    return _named_after(read.of_file(file, card, step, signposts, trace, replay), work, name or file.name)
