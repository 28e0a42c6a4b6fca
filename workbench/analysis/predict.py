"""What can a model reach on a card that is not at hand?"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from workbench.analysis import expected
from workbench.analysis.measure import is_wrong
from workbench.backends import frameworks, variants, waits
from workbench.backends.function import Conversions
from workbench.backends.sessions import Sessions
from workbench.core import fidelity as fidelities
from workbench.core import roofline, targets, wording
from workbench.core.check import Check
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.record import Row
from workbench.core.result import About, Result
from workbench.core.roofline import Card, Floor
from workbench.core.rows import make_row
from workbench.core.session import Session, only_counting
from workbench.core.trace import Trace
from workbench.core.work import FASTEST, Work

if TYPE_CHECKING:
    from workbench.analysis.check_result import PortCheck
    from workbench.core.display import Table


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Prediction(Result):
    """Every figure is predicted, from the card's data sheet."""

    work: Work
    card: Card
    variant: str
    hz: float | None = None
    cold: bool = False  # nothing stays on chip from one call to the next
    is_wrong: bool = False  # as a check found

    @functools.cached_property
    def floor(self) -> Floor:
        return self.work.floor(self.card.ceilings())

    @property
    def floor_ms(self) -> float:
        return self.floor.ms

    @property
    def deadline_ms(self) -> float | None:
        return None if self.hz is None else 1e3 / self.hz

    @property
    def waits(self) -> list[str]:
        """The places at which the host waits for the card, so that no graph can hold the call."""
        return self.work.waits

    @property
    def memory_bytes(self) -> int:
        """What it needs with its ops as they stand: its weights, and the activations of its largest op."""
        largest_op = max((cost.activation_bytes for cost in self.work.costs), default=0)
        return self._weight_bytes + max(largest_op, self.work.input_bytes + self.work.output_bytes)

    @property
    def _weight_bytes(self) -> int:
        return self.work.parameter_bytes or self.work.stored_bytes

    @property
    def fits(self) -> bool | None:
        """Whether that fits the card's memory; None where its data sheet gives none."""
        return None if self.card.memory_bytes is None else self.memory_bytes <= self.card.memory_bytes

    @functools.cached_property
    def _fit(self) -> expected.Fit | None:
        return expected.fit_of(self.card)

    @functools.cached_property
    def _ranges(self) -> tuple[expected.Range, expected.Range] | None:
        """The device's own time, and what an eager host adds to it."""
        if not (self._fit and self._fit.holds and self.floor_ms):
            return None
        device = expected.device_ms(self.work, self.card, self._fit)
        return device, expected.host_ms(self.work, self._fit, device, bool(self.waits))

    @property
    def expected_ms(self) -> tuple[float, float] | None:
        """The range of a call's time, which is no bound. None for a kind of card on which no range has held.

        The launches are taken to be captured in a graph. With `waits` they cannot be, and `host_ms` is a part of it.
        """
        if self._ranges is None:
            return None
        device, host = self._ranges
        return (device[0] + host[0], device[1] + host[1]) if self.waits else device

    @property
    def host_ms(self) -> tuple[float, float] | None:
        """What an eager host adds to the device's own time, by launching the ops one by one."""
        return self._ranges[1] if self._ranges else None

    @property
    def basis(self) -> str:
        """What the range rests on."""
        return expected.basis(self.card, self._fit) if self.floor_ms else "There is no work to give a range."

    @property
    def verdict(self) -> str:
        """Whether it can run there at `hz`.

        It is "no" if a bound on time or memory rules that out, and "yes" if all the work was counted and the whole
        range is in time. Anything else, and a model that fits where no `hz` was given, is "maybe".
        """
        work = self.work
        fused_bytes = self._weight_bytes + work.input_bytes + work.output_bytes
        if self.card.memory_bytes and fused_bytes > self.card.memory_bytes:
            return "no"
        if self.deadline_ms is None:
            return "maybe"
        if self._least_ms(work.in_tf32()) > self.deadline_ms:  # TensorRT and cuDNN take TF32 for float32 unasked
            return "no"
        if self.expected_ms is None or work.uncounted or self.fits is False or self.is_wrong:
            return "maybe"
        return "yes" if self.expected_ms[1] <= self.deadline_ms else "maybe"

    def _least_ms(self, work: Work) -> float:
        ceilings = self.card.ceilings()
        return work.floor(ceilings).ms if self.cold else work.least_ms(ceilings)

    @property
    def row(self) -> Row:
        row = make_row(
            work=self.work,
            ceilings=self.card.ceilings(),
            variant=f"{self.variant} on {self.card.name}",
            dtype=self.about.dtype,
            memory_bytes=self.memory_bytes,
            fits=self.fits,
            peak_l1_bytes=self.work.peak_l1_bytes,
        )
        low, high = self.expected_ms or (None, None)
        return row | {"expected_low_ms": low, "expected_high_ms": high, "warnings": self.warnings}

    def sentence(self) -> str:
        row = self.row
        if not self.floor_ms and self.work.uncounted:
            return f"{self.about.model} has no prediction on {self.card.name}, since none of its work was counted."
        floor = f"a predicted {row['binds']} floor of {wording.ms(self.floor_ms)}"
        where = f"on {self.card.name} in {wording.format_of(row)}{self._fidelity()}"
        text = f"{self.about.model} has {floor} {where}"
        if self.expected_ms:
            text = f"{self.about.model} is expected to take {wording.ms_range(self.expected_ms)} {where}, with {floor}"
        if self.work.uncounted:
            text += " (without what could not be counted)"
        if self.deadline_ms is not None:
            text += f", so it {self._outlook(self.deadline_ms)} {self.hz:g} Hz"
        if self.waits and self.host_ms:
            text += f". It waits for the GPU ({'; '.join(self.waits[:3])}), so no graph can hold it"
            text += f", and the range includes {wording.ms_range(self.host_ms)} for the host"
        fits = {True: ", which fits", False: ", which does not fit", None: "; the card's is not known"}[self.fits]
        return f"{text}. It needs at least {wording.size(self.memory_bytes)} of memory{fits}."

    def _fidelity(self) -> str:
        used = sorted({cost.fidelity or FASTEST for cost in self.work.costs if cost.flops})
        return f" at {' and '.join(used)}" if used and self.card.kind == "tt" else ""

    def _outlook(self, deadline_ms: float) -> str:
        if self.verdict != "maybe":
            return {"no": "cannot reach", "yes": "should reach"}[self.verdict]
        if self._least_ms(self.work) > deadline_ms:
            return "would need TF32 to reach"
        if self.floor_ms > deadline_ms:
            return "would need its weights to stay on chip to reach"
        if self.expected_ms and self.expected_ms[0] > deadline_ms:
            return "would need fused or tuned kernels to reach"
        return "may reach"

    def _small_print(self) -> str:
        if not self.host_ms or self.waits:
            return self.basis
        added = wording.ms_range(self.host_ms) if self.host_ms[1] else "little"
        return f"That is with the launches captured in a graph: an eager host would add {added}. {self.basis}"

    def __repr__(self) -> str:
        return super().__repr__().replace("\n", f"\n{self._small_print()}\n", 1)

    def _text_html(self) -> str:
        from workbench.core import display

        return super()._text_html() + display.Caption(self._small_print())._repr_html_()

    def table(self) -> Table:
        from workbench.core import display

        times = {name: self.row[name] for name in ("floor_ms", "expected_low_ms", "expected_high_ms")}
        times |= {"deadline_ms": self.deadline_ms, "verdict": self.hz and self.verdict}
        floor = self.floor
        parts = {"memory_ms": floor.memory_ms, "compute_ms": floor.compute_ms, "unfused_ms": floor.unfused_ms}
        work = {"weights read": wording.size(self.work.total_bytes), "matmuls": wording.flops(self.work.flops)}
        l1 = {"peak L1 a core": self.work.peak_l1_bytes and wording.size(self.work.peak_l1_bytes)}
        return display.table([times | parts | work | l1])

    def rows(self) -> list[Row]:
        return [self.row | {"role": "predicted"}]

    def summary(self) -> Row:
        row = self.row
        fields = {"target_floor_ms": row["floor_ms"], "target_bytes": row["total_bytes"]}
        fields |= {name: row[name] for name in ("memory_bytes", "fits", "peak_l1_bytes")}
        return fields | {"expected_ms": self.expected_ms, "target_verdict": self.verdict}


def predict(
    model: Any,
    inputs: Any = None,
    *,
    target: str | Card = "auto",
    hz: float | None = None,
    dtype: Any = None,
    policy: Any = None,
    fidelity: Any = None,
    reference: Any = None,
    tap_names: Any = None,
    to_device: Callable[..., Any] | None = None,
    from_device: Callable[[Any], Any] | None = None,
    check: PortCheck | Check | None = None,
    work: Work | None = None,
    ceilings: roofline.Ceilings | None = None,
    cold: bool = False,
    device: Any = None,
    session: Session | None = None,
    framework: str | None = None,
    warmup: int | None = None,
    reps: int | None = None,
    budget_s: float | None = None,
    warm_with: Sequence[Trace] | None = None,
    name: str | None = None,
) -> Prediction:
    """Predict a model's floor on a card, the time to expect there, and whether it fits. Nothing is timed.

    >>> result = wb.predict(model, x, target="thor", hz=30, dtype="fp8")
    >>> result.floor_ms, result.expected_ms, result.fits, result.verdict

    model: as for `wb.measure`, or a `wb.Work`, such as a profile's. A torch module may be on the meta device.
    inputs: a tensor, a tuple, or a dict of keyword arguments.
    target: a card of params/devices/. By default it is the attached Tenstorrent card, or else the p150.
    hz: the rate at which it must run.
    dtype, policy: the number format to put it in, or a format for each weight. By default it keeps its own.
    fidelity: Tenstorrent's math fidelity. By default a ttnn port has its own, and any other model the fastest.
    reference, tap_names, to_device, from_device, work: as for `wb.measure`.
    check: the result of `wb.check_port` or `wb.check_close`. What that found wrong gets no "yes".
    cold: whether the caches are emptied between calls, so that a small model's weights cannot stay on chip.
    device, session, framework: where a function is counted, as for `wb.measure`.
    warmup, reps, budget_s, warm_with, ceilings: they change nothing here, and let one set of options serve both calls.
    name: what to call the model.
    """
    if hz is not None and not hz > 0:
        raise WorkbenchError(f"hz is {hz!r}, and must be over 0")
    card = target if isinstance(target, Card) else roofline.card(targets.in_hand() if target == "auto" else target)
    if fidelity is not None and card.kind != "tt":
        raise WorkbenchError(f"fidelity is for a Tenstorrent card, and target is {card.name}")
    options = variants.Options.parse(dtype, policy, tap_names, True, Conversions(to_device, from_device))

    notes: list[str] = []
    if isinstance(model, Work | Trace):
        if options.dtype or options.policy:
            raise WorkbenchError("counted work has its formats already: give the model, for another dtype or policy")
        name = name or ("The work" if isinstance(model, Work) else frameworks.title(model.fn))
        work = model if isinstance(model, Work) else work or _of_trace(model)
        variant, own_dtype = work.dtype or "float32", work.dtype
    else:
        with (
            only_counting(),
            Sessions.of(model, inputs, device, session, framework) as sessions,
            waits.watching(sessions.framework) as lines,
        ):
            planned = variants.to_run(model, inputs, sessions, options, reference)[0]
            counted = planned.count(tiled=card.kind == "tt")
        if counted is None:
            raise WorkbenchError("a dump has no work to count")
        name = name or frameworks.title(model)
        work = dataclasses.replace(counted, waits=lines or counted.waits)
        variant, own_dtype = planned.name, planned.dtype
        notes += planned.notes

    work = _on_card(work, card, fidelity)
    notes += work.warnings
    notes += [RunWarning("loose_floor", text) for text in card.ceilings().substitutions(work.flops_by_dtype)]
    if is_wrong(check):
        notes.append(RunWarning("parameter", "its check found it wrong, and a mended port may take another time"))
    return Prediction(
        about=About(name, card.device(), own_dtype),
        warnings=notes,
        work=work,
        card=card,
        variant=variant,
        hz=hz,
        cold=cold,
        is_wrong=is_wrong(check),
    )


def _of_trace(trace: Any) -> Work:
    with waits.watching(trace.session.framework) as lines:
        work = trace.session.count(trace.fn, *trace.inputs)
    return dataclasses.replace(work, waits=lines or work.waits)


def _on_card(work: Work, card: Card, fidelity: Any) -> Work:
    """Return the work as that card would do it."""
    stages = {name: _on_card(stage, card, fidelity) for name, stage in work.stages.items()}
    work = dataclasses.replace(work, waits=waits.of(work), stages=stages)
    if fidelity is not None:
        chosen = fidelities.canonical(fidelity)
        work = dataclasses.replace(work, costs=[dataclasses.replace(cost, fidelity=chosen) for cost in work.costs])
    return work.streamed() if card.kind == "tt" else work
