"""What a precision search tried, what it chose, and how that did on held-out data."""

import collections
import dataclasses
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.analysis.budget import Budget, outcome
from workbench.analysis.deployment import EXPORT, Deployment, surprises
from workbench.analysis.searchable import Candidate
from workbench.core import wording
from workbench.core.check import Check
from workbench.core.errors import WorkbenchError
from workbench.core.policy import Policy
from workbench.core.record import Row
from workbench.core.result import Result
from workbench.core.roofline import Card
from workbench.core.rows import make_row
from workbench.core.work import Work

if TYPE_CHECKING:
    from workbench.core.display import Table

VERDICTS = ("missed", "undecided", "met")
COLUMNS = "variant data budget rel_l2 metric drop total_bytes stored_bytes time_ratio median_ms check".split()
MOST_NAMES = 8  # for one format, once those that differ only in their numbers are joined


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class PrecisionSearch(Result):
    """The verdict rests on `models` if there are any, and otherwise on the emulation."""

    policy: Policy
    budget: Budget
    emulated: Candidate  # the policy, on the held-out data
    models: list[Candidate]  # and real ones: its export if that runs here, or those that `verify` was given
    chosen: Candidate  # the policy, on the search's data
    uniform: dict[str, Candidate]  # by format
    tried: list[Candidate]
    sensitivity: dict[str, float]  # each matrix's error alone, in its narrowest format
    work: Work  # under the policy
    card: Card | None
    source: str = ""  # of the held-out data, where that is not simply the user's
    made_up: bool = False  # the held-out batches are noisy copies of the search's
    runtime: str = ""  # that a user's model is exported for
    synthetic: bool = False  # the weights are random
    shortfalls: list[str] = dataclasses.field(default_factory=list)  # of the models that were made from it
    deployment: Deployment | None = None  # it holds a user's model and data, which a pickle leaves out

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"deployment": None}

    @property
    def judged(self) -> list[Candidate]:
        return self.models or [self.emulated]

    @property
    def verdict(self) -> str:
        """Whether the budget holds on the held-out data: "met", "missed" or "undecided"."""
        return min(map(self.verdict_of, self.judged), key=VERDICTS.index)

    def verdict_of(self, candidate: Candidate) -> str:
        verdict = self.budget.verdict(candidate.scores)
        return "undecided" if self.made_up and verdict == "met" else verdict

    @property
    def best_uniform(self) -> Candidate:
        within = [each for each in self.uniform.values() if self.budget.holds(each.scores)]
        return min(within, key=lambda each: each.cost)

    @property
    def held_out(self) -> "Table":
        """A DataFrame with a row for each held-out batch."""
        from workbench.core.display import Table

        return Table(self.judged[0].scores.batches)

    @property
    def layers(self) -> "Table":
        """A DataFrame with each matrix's format, and its error alone in its narrowest."""
        from workbench.core.display import Table

        return Table(self._layers())

    # The models that it makes.

    def apply(self) -> Any:
        """Return a copy of the torch module, with its weights quantised by torchao."""
        module, notes = self._deployment("apply()").apply(self.policy)
        self._warn(notes)
        return module

    def export_onnx(self, path: str | os.PathLike[str], *, int8_products: bool | None = None) -> Path:
        """Write the quantised graph for the target's runtime, and return its path.

        int8_products: whether a CPU rounds the inputs of weight-only matrices. By default it is as the policy says.
        """
        path = Path(path).expanduser()
        change = {} if int8_products is None else {"int8_products": int8_products}
        self._warn(self._deployment("export_onnx()").export(self.policy.model_copy(update=change), path))
        return path

    def verify(self, *models: Any, **options: Any) -> "PrecisionSearch":
        """Judge real models on the held-out data, and by `wb.check_port` and `wb.measure`, which gets `options`.

        >>> found.verify(found.apply(), found.export_onnx("small.onnx"))
        """
        if not models:
            raise WorkbenchError("verify takes what apply() or export_onnx(path) returned")
        deployed = self._deployment("verify()")
        real = [deployed.verify(self.emulated, self.policy, model, **options) for model in models]
        assert real[0].measurement
        about = dataclasses.replace(self.about, device=real[0].measurement.about.device)
        notes = list(dict.fromkeys([*surprises(self.budget, self.emulated, real), *self.shortfalls]))
        return dataclasses.replace(self, about=about, warnings=notes, models=real)

    def _warn(self, notes: Sequence[str]) -> None:
        self.shortfalls.extend(notes)
        for text in notes:
            warnings.warn(str(text), stacklevel=3)

    def _deployment(self, action: str) -> Deployment:
        if self.deployment is None:
            raise WorkbenchError(
                f"{action} needs the torch module or the ONNX file that was searched, "
                "which neither a pickled result nor a built-in study's has: use its policy, or search again"
            )
        return self.deployment

    # How it shows itself.

    def sentence(self) -> str:
        if self.judged[0].check is not None:
            parts = [self._verified(model) for model in self.models]
            if self.runtime == "tensorrt" and self.about.device.kind != "cuda":
                parts.append("The policy is for an NVIDIA GPU, so a time here says nothing of its speed.")
            return " ".join(parts)
        model = self.judged[0]
        numerics = "export's real" if self.models else "emulated"
        parts = [f"The searched policy {outcome(self.budget, self.verdict, model.scores, numerics)}"]
        if self.models:
            parts.append(self._speed(model))
        parts.append(self._sizes())
        if self.runtime == "tensorrt" and not self.models:
            parts.append("Its export is meant for onnxruntime's TensorRT provider, and has not run here.")
        if self.source:
            parts.append(f"The held-out inputs are {self.source}.")
        return " ".join(parts)

    def _speed(self, model: Candidate) -> str:
        where = f"in onnxruntime on {self.about.where}"
        if model.speed and model.speed.verdict in ("faster", "ambiguous"):
            return f"Timed in turns {where}, it {model.speed.against('float32')}."
        nothing = f"Nothing that was found within the budget is faster than float32 {where}"
        return f"{nothing}: the export {model.speed.against('float32')}." if model.speed else f"{nothing}."

    def _sizes(self) -> str:
        counts = [f"{len(names)} in {dtype}" for dtype, names in self._by_format().items()]
        text = f"Of its matrices it has {', '.join(counts)}, and {_sizes(self.chosen)}"
        uniform = self.best_uniform
        if uniform.assignment != self.chosen.assignment:
            is_whole = set(uniform.assignment.values()) == {uniform.name}
            text += (
                f", whereas {uniform.name} {'throughout' if is_whole else 'wherever it is offered'} {_sizes(uniform)}"
            )
        return text + (" (the weights are synthetic, so this only shows the method)." if self.synthetic else ".")

    def _verified(self, model: Candidate) -> str:
        assert model.check is not None and model.measurement
        text = f"{model.name} {outcome(self.budget, self.verdict_of(model), model.scores, 'real')}"
        text += f" It stores {wording.size(model.stored_bytes)}."
        return f"{text} {(model.measurement if model.check else model.check).sentence()}"

    def _layers(self) -> list[Row]:
        chosen = self.policy.overrides.items()
        return [{"layer": name, "dtype": dtype, "error_alone": self.sensitivity.get(name)} for name, dtype in chosen]

    def _by_format(self) -> dict[str, list[str]]:
        names = collections.defaultdict(list)
        for name, dtype in self.policy.overrides.items():
            names[dtype].append(name)
        return dict(sorted(names.items(), key=lambda item: -len(item[1])))

    def _format_lines(self) -> list[Row]:
        return [
            {"format": dtype, "matrices": len(names), "layers": wording.some(_joined(names), MOST_NAMES)}
            for dtype, names in self._by_format().items()
        ]

    def __repr__(self) -> str:
        first, *rest = super().__repr__().split("\n")
        return "\n".join([first, *(f"  {line['format']}: {line['layers']}" for line in self._format_lines()), *rest])

    def _text_html(self) -> str:
        from workbench.core import display

        note = display.Note(self.sentence())._repr_html_()
        return note + display.table(self._format_lines())._repr_html_() + super()._text_html().removeprefix(note)

    def _held_out_lines(self) -> list[Row]:
        lines: list[Row] = []
        measured = self.judged[0].measurement
        if measured and (plain := measured.reference):
            stored_bytes = plain.work.parameter_bytes if plain.work else None
            lines.append({"variant": "float32", "stored_bytes": stored_bytes, "median_ms": plain.row.get("median_ms")})
        for each in (self.emulated, *self.models):
            line: Row = {"variant": each.name, "data": "held out", "budget": self.verdict_of(each), **each.fields()}
            if each.check is not None and each.measurement:
                line |= {"median_ms": each.measurement.row.get("median_ms"), "check": each.check.verdict}
            lines.append(line)
        return lines

    def table(self) -> "Table":
        from workbench.core import display

        searched = {"searched": self.chosen, **self.uniform}
        lines = [{"variant": name, "data": "search", **each.fields()} for name, each in searched.items()]
        table = display.table([*self._held_out_lines(), *lines], *COLUMNS)
        return table.rename(columns={"total_bytes": "streamed_bytes"})

    # What a run records.

    def rows(self) -> list[Row]:
        rows = [self._row(each) for each in self.judged]
        rows[0]["warnings"] = [*rows[0]["warnings"], *self.warnings]
        return rows

    def _row(self, model: Candidate) -> Row:
        own = {"budget": self.verdict_of(model), "variant": "policy searched"}
        if model.measurement:
            own["variant"] += f" on {model.name}"
            return model.fields() | model.measurement.row | model.scores.fields() | own
        ceilings = self.card.ceilings() if self.card else None
        numerics = "native" if model.name == EXPORT else "emulated"
        row = make_row(None, self.work, Check(True, rel_l2=model.error), ceilings=ceilings, numerics=numerics)
        return row | model.fields() | own

    def summary(self) -> Row:
        if self.judged[0].measurement:
            return {"deployed": self._held_out_lines()}
        search = {
            "error_budget": self.budget.error,
            "max_drop": self.budget.drop,
            "verdict": self.verdict,
            "numerics": "native" if self.models else "emulated",
            **self.judged[0].fields(),
            "search_rel_l2": self.chosen.error,
            "policies_tried": len(self.tried),
            "held_out": self.judged[0].scores.batches,
            "uniform": {dtype: each.fields() for dtype, each in self.uniform.items()},
            "layers": self._layers(),
        }
        return {"search": search}

    def files(self) -> dict[str, str]:
        return {"policy.yaml": self.policy.to_yaml()}


def _sizes(candidate: Candidate) -> str:
    streams = f"streams {wording.size(candidate.total_bytes)}"
    return f"{streams} and stores {wording.size(candidate.stored_bytes)}" if candidate.stored_bytes else streams


def _joined(names: Iterable[str]) -> list[str]:
    """Join the names that differ only in their first number: layer.{0,1,5}.query."""
    numbers = collections.defaultdict(list)
    for name in names:
        before, *rest = re.split(r"\b(\d+)\b", name.removesuffix(".weight"), maxsplit=1)
        number, after = rest or ("", "")
        numbers[before, after].append(number)
    return [
        before + (own[0] if len(own) == 1 else "{" + ",".join(own) + "}") + after
        for (before, after), own in numbers.items()
    ]
