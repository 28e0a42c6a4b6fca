"""What can a model reach on a card that is not at hand?"""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from workbench.analysis import expected
from workbench.backends import frameworks, variants
from workbench.backends.sessions import Sessions
from workbench.core import roofline, targets, wording
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.record import Row
from workbench.core.result import About, Result
from workbench.core.roofline import Card, Floor
from workbench.core.rows import make_row
from workbench.core.session import Session
from workbench.core.work import Work

if TYPE_CHECKING:
    from workbench.core.display import Table


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Prediction(Result):
    """Every figure is predicted, from the card's data sheet."""

    work: Work
    card: Card
    variant: str
    hz: float | None = None

    @functools.cached_property
    def floor(self) -> Floor:
        return self.work.floor(self.card.ceilings())

    @property
    def floor_ms(self) -> float:
        return self.floor.ms

    @property
    def memory_bytes(self) -> int:
        """The least that it needs: its weights, and the activations of its largest op."""
        work = self.work
        largest_op = max((cost.activation_bytes for cost in work.costs), default=0)
        return (work.parameter_bytes or work.stored_bytes) + max(largest_op, work.input_bytes + work.output_bytes)

    @property
    def fits(self) -> bool | None:
        """Whether that fits the card's memory; None where its data sheet gives none."""
        return None if self.card.memory_bytes is None else self.memory_bytes <= self.card.memory_bytes

    @functools.cached_property
    def _fit(self) -> expected.Fit | None:
        return expected.fit_of(self.card)

    @functools.cached_property
    def expected_ms(self) -> tuple[float, float] | None:
        """The range of the device's own time, with the launches captured in a graph. It is no bound.

        None for a kind of card of which there are no measurements.
        """
        return expected.device_ms(self.work, self.card, self._fit) if self._fit else None

    @property
    def host_ms(self) -> tuple[float, float] | None:
        """What an eager host would add to that, by launching the ops one by one."""
        return expected.host_ms(self.work, self._fit, self.expected_ms) if self._fit and self.expected_ms else None

    @property
    def basis(self) -> str:
        """What the range rests on."""
        return expected.basis(self.card, self._fit) if self._fit else "There are no measurements to give a range."

    @property
    def verdict(self) -> str:
        """Whether it can run there at `hz`.

        It is "no" if the floor or the memory rules that out, and "yes" if all the work was counted and the whole
        range is in time. Anything else, and a model that fits where no `hz` was given, is "maybe".
        """
        if self.fits is False or (self.hz is not None and self.floor_ms > 1e3 / self.hz):
            return "no"
        if self.hz is None or self.work.uncounted or not (self._fit and self.expected_ms):
            return "maybe"
        return "yes" if self.expected_ms[1] * self._fit.margin <= 1e3 / self.hz else "maybe"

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
        if self.expected_ms is None:
            return sentence_of(self.about.model, self.row, self.hz)
        row = self.row
        text = (
            f"{self.about.model} is expected to take {_span(self.expected_ms)} on {self.card.name} in "
            f"{wording.format_of(row)}, with a predicted {row['binds']} floor of {wording.ms(self.floor_ms)}"
        )
        if self.work.uncounted:
            text += " (both without what could not be counted)"
        if self.hz is not None:
            text += f", so it {self._outlook(self.hz, self.expected_ms)} {self.hz:g} Hz"
        return f"{text}. {_memory(row)}"

    def _outlook(self, hz: float, expected_ms: tuple[float, float]) -> str:
        if self.verdict == "maybe" and expected_ms[0] > 1e3 / hz:
            return "would need fused or tuned kernels to reach"
        return {"no": "cannot reach", "maybe": "may reach", "yes": "should reach"}[self.verdict]

    def _small_print(self) -> str:
        if not self.host_ms:
            return self.basis
        captured = "a trace" if self.card.kind == "tt" else "a graph"
        added = _span(self.host_ms) if self.host_ms[1] else "little"
        return f"That is with the launches captured in {captured}: an eager host would add {added}. {self.basis}"

    def __repr__(self) -> str:
        return super().__repr__().replace("\n", f"\n{self._small_print()}\n", 1)

    def _text_html(self) -> str:
        from workbench.core import display

        return super()._text_html() + display.Caption(self._small_print())._repr_html_()

    def table(self) -> "Table":
        from workbench.core import display

        floor = self.floor
        times = {"floor_ms": floor.ms, "memory_ms": floor.memory_ms, "compute_ms": floor.compute_ms}
        work = {"weights read": wording.size(self.work.total_bytes), "products": wording.flops(self.work.flops)}
        l1 = {"peak L1 a core": self.work.peak_l1_bytes and wording.size(self.work.peak_l1_bytes)}
        return display.table([times | {"unfused_ms": floor.unfused_ms} | work | l1])

    def rows(self) -> list[Row]:
        return [self.row]

    def summary(self) -> Row:
        return summary_of(self.row) | {"expected_ms": self.expected_ms, "target_verdict": self.verdict}


def _span(ms: tuple[float, float]) -> str:
    return f"{wording.figure(ms[0])} to {wording.ms(ms[1])}"


def summary_of(row: Row) -> Row:
    fields = {"target_floor_ms": row["floor_ms"], "target_bytes": row["total_bytes"]}
    return fields | {name: row[name] for name in ("memory_bytes", "fits", "peak_l1_bytes")}


def sentence_of(name: str, row: Row, hz: float | None = None) -> str:
    floor = f"a predicted {row['binds']} floor of {wording.ms(row['floor_ms'])}"
    text = f"{name} has {floor} on {row['floor_device']} in {wording.format_of(row)}"
    if hz is not None:
        text += f", so it {'cannot' if row['floor_ms'] > 1e3 / hz else 'may'} reach {hz:g} Hz"
    return f"{text}. {_memory(row)}"


def _memory(row: Row) -> str:
    fits = {True: ", which fits", False: ", which does not fit", None: "; the card's is not known"}[row["fits"]]
    return f"It needs at least {wording.size(row['memory_bytes'])} of memory{fits}."


def predict(
    model: Any,
    inputs: Any = None,
    *,
    target: str | Card = "auto",
    hz: float | None = None,
    dtype: Any = None,
    policy: Any = None,
    reference: Any = None,
    device: Any = None,
    session: Session | None = None,
    framework: str | None = None,
    name: str | None = None,
) -> Prediction:
    """Predict a model's floor on a card, the time to expect there, and whether it fits. Nothing is timed.

    >>> result = wb.predict(model, x, target="thor", hz=30, dtype="fp8")
    >>> result.floor_ms, result.expected_ms, result.fits, result.verdict

    model: as for `wb.measure`, or a `wb.Work`, such as a profile's. A torch module may be on the meta device.
    inputs: a tensor, a tuple, or a dict of keyword arguments.
    target: a card of params/devices/. By default it is the Tenstorrent card in hand, or else the p150.
    hz: the rate at which it must run.
    dtype, policy: the number format to put it in, or a format for each weight. By default it keeps its own.
    reference: the model that this one is a port of, which names its inputs and its weights.
    device, session, framework: where a function is counted, as for `wb.measure`.
    name: what to call the model.
    """
    if hz is not None and not hz > 0:
        raise WorkbenchError(f"hz is {hz!r}, and must be over 0")
    card = target if isinstance(target, Card) else roofline.card(targets.in_hand() if target == "auto" else target)
    options = variants.Options.parse(dtype, policy, emulate=True)
    if isinstance(model, Work):
        if options.dtype or options.policy:
            raise WorkbenchError("counted work has its formats already: give the model, for another dtype or policy")
        return of_work(model, card, name or "The work", model.dtype or "float32", model.dtype, hz)

    with Sessions.of(model, inputs, device, session, framework) as sessions:
        planned = variants.to_run(model, inputs, sessions, options, reference)[0]
        work = planned.count(tiled=card.kind == "tt")
    if work is None:
        raise WorkbenchError("a dump has no work to count")
    return of_work(work, card, name or frameworks.title(model), planned.name, planned.dtype, hz, *planned.notes)


def of_work(
    work: Work, card: Card, name: str, variant: str, dtype: str | None, hz: float | None = None, *notes: str
) -> Prediction:
    if card.kind != "tt":  # a fidelity means nothing there
        work = dataclasses.replace(work, costs=[dataclasses.replace(cost, fidelity=None) for cost in work.costs])
    loose = card.ceilings().substitutions(work.flops_by_dtype)
    warnings = [*notes, *work.warnings, *(RunWarning("loose_floor", text) for text in loose)]
    about = About(name, card.device(), dtype)
    return Prediction(about=about, warnings=warnings, work=work, card=card, variant=variant, hz=hz)
