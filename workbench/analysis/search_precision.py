"""Which weights can go to fewer bits, within a budget of error or of the user's metric?"""

import dataclasses
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from workbench.analysis import batches, deployment, knapsack
from workbench.analysis.budget import Budget
from workbench.analysis.deployment import Deployment
from workbench.analysis.emulator import ModelEmulator
from workbench.analysis.found import Found
from workbench.analysis.scoring import Metric
from workbench.backends import frameworks, runtimes
from workbench.backends.sessions import Sessions
from workbench.core import targets, tolerances
from workbench.core.check import Check
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.formats import WEIGHT_ONLY, Calibrated, canonical
from workbench.core.host import settings
from workbench.core.host.hardware import Device
from workbench.core.policy import Policy
from workbench.core.record import Row
from workbench.core.result import About, Result
from workbench.core.roofline import Card
from workbench.core.rows import make_row
from workbench.core.session import Session
from workbench.core.work import Work

if TYPE_CHECKING:
    from workbench.core.display import Table

CPU_FORMATS = ("float32", *runtimes.INTEGERS)


@runtime_checkable
class Searchable(knapsack.Emulator, Protocol):
    """A model that emulates formats by itself, as the built-in ones do."""

    formats: list[str]
    others: str  # the format of the activations, and of the weights that are not chosen for

    def matrices(self) -> list[str]:
        """Name the weights whose format is chosen."""

    def work(self, assignment: knapsack.Assignment) -> Work: ...

    def source_of(self, inputs: int) -> str:
        """Say where that set of inputs came from."""


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class PrecisionSearch(Result):
    """Every error is emulated. `verify` gives the real ones."""

    policy: Policy
    found: Found
    work: Work  # under the policy
    card: Card | None
    source: str  # of the held-out inputs
    synthetic: bool = False  # the weights are random
    emulator: ModelEmulator | None = None  # of a user's model
    shortfalls: list[str] = dataclasses.field(default_factory=list)  # of the models that were made from it

    @property
    def verdict(self) -> str:
        """Whether the budget holds on the held-out data: "met", "missed" or "undecided"."""
        return self.found.verdict

    @property
    def held_out(self) -> "Table":
        """A DataFrame with a row for each held-out batch."""
        from workbench.core.display import Table

        return Table(self.found.scores.batches)

    @property
    def layers(self) -> "Table":
        """A DataFrame with each matrix's format, and its error alone in its narrowest."""
        from workbench.core.display import Table

        return Table(self.found.layers())

    def apply(self) -> Any:
        """Return a copy of the torch module, with its weights quantised by torchao."""
        module, notes = deployment.apply(self._model("apply()"), self.policy)
        self._warn(notes)
        return module

    def export_onnx(self, path: str | os.PathLike[str], *, int8_products: bool = False) -> Path:
        """Write a graph whose weights onnxruntime has quantised, and return its path.

        int8_products: let a CPU round the inputs of weight-only matrices too. That is faster, and was not emulated.
        """
        path = Path(path).expanduser()
        self._warn(deployment.export_onnx(self._model("export_onnx()"), self.policy, path, int8_products))
        return path

    def verify(self, *models: Any, **options: Any) -> Deployment:
        """Run real models on the held-out data and through `wb.check_port` and `wb.measure`, which gets `options`.

        >>> found.verify(found.apply(), found.export_onnx("small.onnx"))
        """
        if not models:
            raise WorkbenchError("verify takes what apply() or export_onnx(path) returned")
        real = deployment.verify(self._model("verify()"), self.found, self.policy, models, self.about, **options)
        return dataclasses.replace(real, warnings=list(dict.fromkeys([*real.warnings, *self.shortfalls])))

    def _warn(self, notes: Sequence[str]) -> None:
        self.shortfalls.extend(notes)
        for text in notes:
            warnings.warn(str(text), stacklevel=3)

    def _model(self, action: str) -> ModelEmulator:
        if self.emulator is None:
            raise WorkbenchError(f"{action} is for a torch module or an ONNX file; give this study the policy instead")
        return self.emulator

    def sentence(self) -> str:
        text = self.found.sentence(self.synthetic)
        is_usual = self.emulator is not None and len(self.emulator.split.search) > 1
        return text if is_usual else f"{text} The held-out inputs are {self.source}."

    def table(self) -> "Table":
        from workbench.core import display

        chosen = self.found.chosen.fields()
        rows = [{"policy": "searched", "data": "held out", **chosen, **self.found.scores.fields()}]
        rows.append({"policy": "searched", "data": "search", **chosen})
        rows += [{"policy": name, "data": "search", **trial.fields()} for name, trial in self.found.uniform.items()]
        columns = ["policy", "data", *(name for name, value in chosen.items() if value is not None)]
        return display.table(rows, *columns).rename(columns={"total_bytes": "streamed_bytes"})

    def rows(self) -> list[Row]:
        check = Check(True, rel_l2=self.found.held_out_error)
        ceilings = self.card.ceilings() if self.card else None
        row = make_row(None, self.work, check, ceilings=ceilings, numerics="emulated", variant="policy searched")
        return [row | {"budget": self.verdict, "warnings": [*row["warnings"], *self.warnings]}]

    def summary(self) -> Row:
        return {"search": self.found.summary()}

    def files(self) -> dict[str, str]:
        return {"policy.yaml": self.policy.to_yaml()}


def search_precision(
    model: Any,
    data: Any = None,
    *,
    error_budget: float | None = None,
    labels: Any = None,
    metric: Metric | None = None,
    max_drop: float | None = None,
    target: str | Card | None = None,
    formats: str | Sequence[str] | None = None,
    pin: Mapping[str, str] | None = None,
    max_batches: int = batches.MOST_BATCHES,
    device: Any = None,
    session: Session | None = None,
    name: str | None = None,
) -> PrecisionSearch:
    """Find the format of each matrix such that the fewest bytes are streamed within a budget.

    >>> found = wb.search_precision(model, loader, metric=accuracy, max_drop=0.01, target="orin")
    >>> found.verdict, found.held_out, found.policy
    >>> found.verify(found.apply(), found.export_onnx("small.onnx"))

    model: a torch module, a method of one, or the path of an ONNX file, in float32.
    data: an iterable of batches, such as a DataLoader. Every second one is held out, and never steers the search.
    error_budget: the most for the outputs' relative L2 error, as a mean over batches.
    labels: an array for all examples, an entry for each batch, or their index or key within a batch.
    metric: `metric(outputs, labels)` of a batch, higher for better. With no labels it gets the reference's outputs.
    max_drop: the most that the metric's mean may fall, in its own units.
    target: a card of params/devices/, or "cpu". By default it is the model's GPU, the Tenstorrent card
        in hand, or else the p150.
    formats: those that may be used. By default they are those that the target's runtime runs.
    pin: the format of matrices that are not searched, by name, glob or module.
    max_batches: the most that are read from `data`.
    device, session: where the formats are emulated, as for `wb.measure`.
    name: what to call the model.
    """
    budget = _budget(error_budget, max_drop, metric, labels)
    if target == "auto" or (target is None and formats is None):
        where = _device_of(model, device, session)
        target = targets.gpu_in_hand(where) if where.startswith("cuda") else targets.in_hand()
    card = targets.card_or_cpu(target) if isinstance(target, str) else target
    name = name or frameworks.title(model)
    if isinstance(model, Searchable):
        if metric or pin:
            raise WorkbenchError("a built-in model is searched by error_budget alone, with no metric or pin")
        return result_of(model, knapsack.Problem(model, budget, knapsack.Bytes(*sizes(model))).judged(), card, name)

    if not isinstance(pin, Mapping | None):
        raise WorkbenchError('pin must be a dict, such as {"head.*": "bf16"}')
    if max_batches < 1:
        raise WorkbenchError(f"max_batches is {max_batches!r}, and must be at least 1")
    choices, notes = _choices(formats, card)
    model = frameworks.runnable(model)
    runtimes.calibration_of(model)
    given = batches.Data(data, labels, model, max_batches)
    with Sessions.of(model, given.example, device, session, None) as sessions:
        emulator = ModelEmulator(model, given, sessions, choices, card is not None and card.kind == "tt", metric, pin)
        problems = {
            version: knapsack.Problem(version, budget, knapsack.Bytes(*sizes(version)), version.stored())
            for version in emulator.versions(budget)
        }
        best = min(problems, key=lambda version: problems[version].chosen.cost)
        result = result_of(best, problems[best].judged(), card, name)
    return dataclasses.replace(result, warnings=[*notes, *best.notes(), *result.warnings])


def _device_of(model: Any, device: Any, session: Session | None) -> str:
    """Name the device that the user has chosen, or else the one that the model is on."""
    if session is not None or device is not None:
        return session.device.spec if session else str(device)
    return frameworks.device_of(model, (), "torch") if frameworks.has_module(model) else "cpu"


def _budget(error: float | None, drop: float | None, metric: Metric | None, labels: Any) -> Budget:
    if error is None and drop is None:
        raise WorkbenchError("give error_budget, or a metric with max_drop")
    if error is not None and not 0 < error < math.inf:
        raise WorkbenchError(f"error_budget is {error!r}, and must be over 0")
    if drop is not None and not 0 <= drop < math.inf:
        raise WorkbenchError(f"max_drop is {drop!r}, and must be 0 or more")
    if not callable(metric) and (metric is not None or drop is not None):
        raise WorkbenchError("give metric, a function of outputs and labels that is higher for better")
    if metric is None and not isinstance(labels, int | str | None):
        raise WorkbenchError("labels are for a metric: give metric too")
    return Budget(error, drop)


def _choices(formats: str | Sequence[str] | None, card: Card | None) -> tuple[list[str], list[RunWarning]]:
    """Return the formats to search among, and a warning for those of the card's that are left out."""
    if formats:
        return list(dict.fromkeys(map(canonical, settings.split(formats)))), []
    if card is None or card.kind == "cpu":
        return list(CPU_FORMATS), []
    own = knapsack.formats_of(card)
    if card.kind == "tt":
        return own, []
    left_out = [dtype for dtype in own if dtype not in (*runtimes.FLOATS, *runtimes.SHIPPED)]
    text = f"{', '.join(left_out)} cannot be exported to onnxruntime, and so was not tried; name it in formats to try"
    choices = [dtype for dtype in runtimes.SHIPPED if dtype in (*own, *WEIGHT_ONLY)]
    return choices, [RunWarning("parameter", text)] if left_out else []


def sizes(model: Searchable | ModelEmulator) -> tuple[dict[str, dict[str, int]], int]:
    """Count the bytes that each matrix streams in each format that it may have, and those of the other weights."""
    offered = {
        name: model.offered(name) if isinstance(model, ModelEmulator) else model.formats for name in model.matrices()
    }
    streamed = {}
    for dtype in {dtype for own in offered.values() for dtype in own}:
        streamed[dtype] = model.work(dict.fromkeys(offered, dtype)).bytes_by(lambda _, name: name)
    by_matrix = {name: {dtype: streamed[dtype][name] for dtype in own} for name, own in offered.items()}
    plain = model.work({}).bytes_by(lambda _, name: name)
    return by_matrix, sum(nbytes for name, nbytes in plain.items() if name not in by_matrix)


def policy_of(
    model: Searchable | ModelEmulator, assignment: knapsack.Assignment, error: float, description: str
) -> Policy:
    """Make the policy of an assignment whose mean error is to be within `error`."""
    overrides = model.overrides(assignment) if isinstance(model, ModelEmulator) else assignment
    return Policy(
        name="searched",
        description=description,
        others=model.others,
        overrides={name: str(dtype) for name, dtype in overrides.items()},
        input_limits={name: dtype.limit for name, dtype in overrides.items() if isinstance(dtype, Calibrated)},
        tolerance=tolerances.BUDGET_FACTOR * error or tolerances.of(model.others).output,
    )


def result_of(model: Searchable | ModelEmulator, found: Found, card: Card | None, name: str) -> PrecisionSearch:
    assignment = found.chosen.assignment
    work = model.work(assignment)
    description = f"found for {name}" + (f" on {card.name}" if card else "")
    missed = RunWarning("over_budget", f"the searched policy misses {found.limits} on the held-out data")
    return PrecisionSearch(
        about=About(name, card.device() if card else Device("cpu", "no card", "none"), work.dtype),
        warnings=[missed] if found.verdict == "missed" else [],
        policy=policy_of(model, assignment, found.budget or found.chosen.error, description),
        found=found,
        work=work,
        card=card,
        source=model.split.source if isinstance(model, ModelEmulator) else model.source_of(found.held_out_inputs),
        emulator=model if isinstance(model, ModelEmulator) else None,
    )
