"""How fast is a model, and how far is that from its floor?"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from workbench.backends import frameworks, variants
from workbench.backends.adapter import Adapter
from workbench.backends.function import Conversions
from workbench.backends.sessions import Sessions
from workbench.core import interleave, roofline, wording
from workbench.core.check import Check
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.host import progress
from workbench.core.interleave import Comparison
from workbench.core.record import Row
from workbench.core.registry import COUNTERS
from workbench.core.result import About, Result
from workbench.core.roofline import Ceilings, Floor
from workbench.core.rows import as_headline, make_row
from workbench.core.session import Session
from workbench.core.timing import Timing, time_replays
from workbench.core.trace import Trace
from workbench.core.work import Work

if TYPE_CHECKING:  # these take longer to import than a small model takes to measure
    from workbench.analysis.check_result import PortCheck
    from workbench.core.display import Table

COMPARISON_S = 5  # the most time that taking turns with the reference lasts, beyond its least number of pairs
COLUMNS = "variant median_ms in_turns_ms device_median_ms floor_ms x_floor binds unfused_ms effective_gbs".split()
SUMMARY = "dtype numerics median_ms p90_ms min_ms total_bytes flops floor_ms unfused_ms binds x_floor rel_l2".split()


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Measurement(Result):
    """`timing` has no samples for what is wrong, emulated, or on a mock or a simulator."""

    row: Row
    timing: Timing = dataclasses.field(default_factory=lambda: Timing([]))
    work: Work | None = None
    floor: Floor | None = None
    check: PortCheck | None = None
    reference: Measurement | None = None
    speed: Comparison | None = None  # against the reference, from replays that took turns

    @property
    def x_floor(self) -> float | None:
        """The median over the floor."""
        return self.row.get("x_floor")

    def without(self, *kinds: str) -> Measurement:
        """Leave out the warnings of those kinds, for a caller that has answered them in another way."""
        left = [text for text in self.warnings if RunWarning.kind_of(text) not in kinds]
        return dataclasses.replace(self, warnings=left, row=self.row | {"warnings": left})

    def sentence(self) -> str:
        subject = self.about.model
        where = f"in {wording.format_of(self.row)} on {self.about.where}"
        if not self.row.get("median_ms"):
            text = f"{subject} has no time {where}, since {self._why_untimed()}."
            if known := self._counted():
                text = f"{text[:-1]}; {known}."
            if self.reference and self.reference.row.get("median_ms"):
                text += f" {self._reference_name().capitalize()} takes {wording.timed(self.reference.row)}."
            return text
        text = f"{subject} takes {wording.timed(self.row)} {where}"
        if self.x_floor:
            text += f", {wording.against_floor(self.row)}"
        if self.speed:
            return f"{text}, and in turns {self.speed.against(self._reference_name())}."
        if self.reference and self.reference.row.get("median_ms"):
            other = f"{self._reference_name().capitalize()} takes {wording.timed(self.reference.row)}"
            return f"{text}. {other}; there was no time to find out which is faster."
        return f"{text}."

    def _counted(self) -> str:
        """Say what is known of a port that has no clock: its floor, and how much of L1 it takes."""
        if self.about.device.mode == "real" or self.work is None:
            return ""
        parts = []
        if self.floor:
            parts.append(f"its predicted {self.floor.binds} floor is {wording.ms(self.floor.ms)}")
        if self.work.peak_l1_bytes is not None:
            parts.append(self.work.l1_use())
        return ", and ".join(parts)

    def _reference_name(self) -> str:
        assert self.reference
        where = " on the host" if self.about.device.kind == "tt" else ""
        return f"the {self.reference.about.dtype} reference{where}"

    def _why_untimed(self) -> str:
        if self.row["status"] == "wrong":
            return "it is wrong"
        if self.row["numerics"] == "emulated":
            return "that format is emulated"
        return {"mock": "a mock has no clock", "simulated": "a simulator has no clock"}.get(
            self.about.device.mode, "there is nothing to run"
        )

    def table(self) -> Table:
        from workbench.core import display

        rows = [self.row, *([self.reference.row] if self.reference else [])]
        if self.speed:  # the times that the sentence's ratio is of
            turns = self.speed.b, self.speed.a
            rows = [row | {"in_turns_ms": timing.median_ms} for row, timing in zip(rows, turns, strict=True)]
        return display.table(rows, *COLUMNS)

    def rows(self) -> list[Row]:
        own, *layers = self.check.rows() if self.check is not None else [{}]
        own.pop("role", None)
        merged = own | self.row | {"warnings": [*own.get("warnings", ()), *self.warnings]}
        reference = [self.reference.row | {"role": "reference"}] if self.reference else []
        return [merged, *reference, *layers]

    def columns(self) -> Row:
        row = (self.check.columns() if self.check is not None else {}) | self.rows()[0]
        if self.reference:
            row["reference_ms"] = self.reference.row.get("median_ms")
        return row | ({"speed": self.speed.verdict, "time_ratio": self.speed.ratio} if self.speed else {})

    def summary(self) -> Row:
        fields = self.check.summary() if self.check is not None else {}
        fields |= {name: self.row.get(name) for name in SUMMARY}
        fields["headline"] = as_headline(self.row)
        if self.speed:
            low, high = self.speed.ci
            fields |= {"speed": self.speed.verdict, "time_ratio": self.speed.ratio}
            fields |= {"time_ratio_low": low, "time_ratio_high": high}
        return fields


@dataclasses.dataclass(frozen=True)
class _Replays:
    """The arguments of `time_replays`."""

    warmup: int
    reps: int
    budget_s: float | None
    cold: bool
    warm_with: Sequence[Trace] | None

    def time(self, trace: Trace | None) -> Timing:
        return time_replays(trace, **vars(self), percentile=90) if trace else Timing([])


def measure(
    model: Any,
    inputs: Any = None,
    *,
    device: Any = None,
    session: Session | None = None,
    framework: str | None = None,
    dtype: Any = None,
    policy: Any = None,
    reference: Any = None,
    tap_names: Any = None,
    to_device: Callable[..., Any] | None = None,
    from_device: Callable[[Any], Any] | None = None,
    check: PortCheck | Check | None = None,
    warmup: int = 10,
    reps: int = 50,
    budget_s: float | None = 20,
    cold: bool = False,
    work: Work | None = None,
    ceilings: Ceilings | None = None,
    warm_with: Sequence[Trace] | None = None,
    name: str | None = None,
) -> Measurement:
    """Time one call of a model, and set that against the least time that its device could take.

    >>> result = wb.measure(model, x, dtype="bf16")
    >>> result.timing.median_ms, result.floor.ms, result.x_floor

    model: a torch module, a function in torch, JAX or ttnn, the path of an ONNX file, or a `wb.Trace`.
    inputs: a tensor, a tuple, or a dict of keyword arguments.
    device: a name such as "cuda:1", or an open ttnn device. By default the model runs where it is.
    session: an open `wb.Session`, in place of `device`. It stays open.
    framework: that of a function, where the tensors and packages that it uses do not tell.
    dtype, policy: the number format to put it in, or a format for each weight. By default it keeps its own.
    reference: the model that this one is a port of. It is timed too, in turns with the port.
    tap_names: as for `wb.check_port`, where there is a reference.
    to_device, from_device: for a function with layouts of its own. `to_device(*inputs)` returns what it takes, and
        `from_device(output)` what the model returns. Neither is timed.
    check: the result of `wb.check_port` or `wb.check_close`. What that found wrong is counted, and not timed.
    warmup, reps, budget_s, cold, warm_with: as for `wb.time_replays`.
    work: what a trace does, if that is not to be counted from its function.
    ceilings: those of a trace's floor, in place of the ones that are measured on its device.
    name: what to call the model.
    """
    replays = _Replays(warmup, reps, budget_s, cold, warm_with)
    if isinstance(model, Trace):
        return _of_trace(model, work, ceilings, check, replays, name or frameworks.title(model.fn))

    name = name or frameworks.title(model)
    options = variants.Options.parse(dtype, policy, tap_names, conversions=Conversions(to_device, from_device))
    with (
        Sessions.of(reference if variants.is_dump(model) else model, inputs, device, session, framework) as sessions,
        progress.stages("measuring", 3) as stage,
    ):
        stage("copying")
        tested, base = variants.to_run(model, inputs, sessions, options, reference)

        stage("timing")
        trace = None if is_wrong(check) else tested.capture()
        own = _of_adapter(tested, trace, sessions.main, check, replays, name)

        stage("the reference")
        base_trace = None
        if base is not None and base is not tested:
            base_trace = base.capture()
            other = _of_adapter(base, base_trace, sessions.main, None, replays, "The reference")
            speed = in_turns(base_trace, trace, other.timing, own.timing, budget_s)
            own = dataclasses.replace(own, reference=other, speed=speed)
        for captured in filter(None, (trace, base_trace)):
            captured.release()
    return own


def is_wrong(check: PortCheck | Check | None) -> bool:
    return not check.passed if isinstance(check, Check) else check is not None and check.verdict == "wrong"


def _of_trace(
    trace: Any,
    work: Work | None,
    ceilings: Ceilings | None,
    check: PortCheck | Check | None,
    replays: _Replays,
    name: str,
) -> Measurement:
    if work is None and trace.session.framework in COUNTERS:
        work = trace.session.count(trace.fn, *trace.inputs)
    timing = replays.time(None if is_wrong(check) else trace)
    return _measurement(timing, work, check, trace.session, name, {"dtype": work and work.dtype}, [], ceilings)


def _of_adapter(
    adapter: Adapter,
    trace: Trace | None,
    session: Any,
    check: PortCheck | Check | None,
    replays: _Replays,
    name: str,
) -> Measurement:
    timing = replays.time(trace)
    work = adapter.count()
    session = trace.session if trace else session
    return _measurement(timing, work, check, session, name, adapter.labels, adapter.notes)


def _measurement(
    timing: Timing,
    work: Work | None,
    check: PortCheck | Check | None,
    session: Session,
    name: str,
    labels: Row,
    notes: Sequence[str],
    ceilings: Ceilings | None = None,
) -> Measurement:
    card = roofline.card_of(session.device.name, session.device.kind)
    if ceilings is None and work is not None and labels.get("numerics") != "emulated":
        with contextlib.suppress(WorkbenchError):  # `make_row` then says why there is no floor
            ceilings = session.ceilings_for(work, timing.median_ms) or (card.ceilings() if card else None)
    port_check = None if isinstance(check, Check) else check
    row = make_row(timing, work, port_check.check if port_check is not None else check, ceilings=ceilings, **labels)  # type: ignore[arg-type]
    row["warnings"] = list(dict.fromkeys([*notes, *row["warnings"]]))
    return Measurement(
        about=About(name, session.device, labels["dtype"]),
        warnings=row["warnings"],
        row=row,
        timing=timing,
        work=work,
        floor=work.floor(ceilings) if work and ceilings else None,
        check=port_check,
    )


def in_turns(
    reference: Trace | None, port: Trace | None, reference_timing: Timing, timing: Timing, budget_s: float | None
) -> Comparison | None:
    """Let the two take turns, so that a host whose load changes favours neither. None where too few pairs fit."""
    if reference is None or port is None or not (reference_timing.median_ms and timing.median_ms):
        return None
    pair_s = 2 * (reference_timing.median_ms + timing.median_ms) / 1e3
    if budget_s and interleave.MIN_PAIRS * pair_s > 2 * budget_s:
        return None
    pairs = min(len(reference_timing.samples_ms), len(timing.samples_ms))
    seconds = min(budget_s or COMPARISON_S, COMPARISON_S)
    return interleave.compare_traces(reference, port, reps=pairs, budget_s=seconds, settle=True)
