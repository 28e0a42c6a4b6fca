"""A searched policy as a model that runs, and its real error, size and time beside the emulated ones."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.analysis import scoring
from workbench.analysis.budget import Scores, outcome
from workbench.analysis.check_port import PortCheck, check_port
from workbench.analysis.emulator import ModelEmulator
from workbench.analysis.found import Found
from workbench.analysis.measure import Measurement, measure
from workbench.analysis.scoring import Expected
from workbench.backends import frameworks, runtimes, variants
from workbench.backends.adapter import Arrays
from workbench.backends.inputs import Arguments
from workbench.backends.sessions import Sessions
from workbench.core import wording
from workbench.core.errors import RunWarning, WorkbenchError, require
from workbench.core.policy import Policy
from workbench.core.record import Row
from workbench.core.result import About, Result

if TYPE_CHECKING:
    from workbench.core.display import Table

AGREEMENT = 1.5  # the factor within which a real error is expected to be the emulated one
COLUMNS = "variant budget rel_l2 rel_l2_high metric drop drop_high stored_bytes median_ms check".split()


@dataclasses.dataclass(frozen=True)
class Deployed:
    """One real model: its scores on the held-out batches, and its check and time on the first of them."""

    name: str
    scores: Scores
    stored_bytes: int
    check: PortCheck
    measurement: Measurement


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Deployment(Result):
    found: Found
    models: list[Deployed]
    reference: Measurement
    reference_bytes: int

    def sentence(self) -> str:
        parts = []
        for model in self.models:
            kept = outcome(self.found.limits, self.found.verdict_of(model.scores), model.scores, "real")
            text = f"{model.name} {kept} It stores {wording.size(model.stored_bytes)}"
            if not model.check:
                parts.append(f"{text}. {model.check.sentence()}")
            elif model.measurement.row.get("median_ms"):
                parts.append(
                    f"{text}, and takes {wording.timed(model.measurement.row)} on {model.measurement.about.where}."
                )
            else:
                parts.append(f"{text}.")
        return " ".join(parts)

    def _lines(self) -> list[Row]:
        found = self.found
        lines = [
            {
                "variant": "float32",
                "stored_bytes": self.reference_bytes,
                "median_ms": self.reference.row.get("median_ms"),
            },
            {"variant": "emulated", "budget": found.verdict, "stored_bytes": found.chosen.stored_bytes},
        ]
        lines[0]["metric"] = found.scores.fields().get("reference_metric")
        lines[1] |= found.scores.fields()
        for model in self.models:
            line = {"variant": model.name, "budget": found.verdict_of(model.scores), **model.scores.fields()}
            line |= {"stored_bytes": model.stored_bytes, "median_ms": model.measurement.row.get("median_ms")}
            lines.append(line | {"check": model.check.verdict})
        return lines

    def table(self) -> "Table":
        from workbench.core import display

        lines = self._lines()
        return display.table(lines, *(name for name in COLUMNS if any(line.get(name) is not None for line in lines)))

    def rows(self) -> list[Row]:
        rows: list[Row] = []
        for model in self.models:
            own = {"variant": f"policy searched on {model.name}", "stored_bytes": model.stored_bytes}
            rows.append(model.measurement.row | model.scores.fields() | own)
        rows[0]["warnings"] = [*self.models[0].measurement.warnings, *self.warnings]
        return rows

    def summary(self) -> Row:
        return {"deployed": self._lines()}


def apply(emulator: ModelEmulator, policy: Policy) -> tuple[Any, list[RunWarning]]:
    """Return a quantised copy of a torch module, and where it falls short of the policy."""
    if not frameworks.has_module(emulator.model):
        raise WorkbenchError("apply() needs a torch module; an ONNX file is quantised by export_onnx(path)")
    quantise = _torch("quantise")
    chosen = _chosen(policy)
    module = quantise.apply(emulator.reference, chosen, policy.others, emulator.uses)
    return module, quantise.shortfalls(emulator.reference.module, chosen, emulator.uses)  # type: ignore[attr-defined]


def export_onnx(emulator: ModelEmulator, policy: Policy, path: Path, int8_products: bool) -> list[RunWarning]:
    """Write a quantised graph, and return where it falls short of the policy."""
    if not frameworks.is_onnx(path):
        raise WorkbenchError(f"{path} must end in .onnx")
    if frameworks.is_onnx(emulator.model) and path.resolve() == Path(emulator.model).expanduser().resolve():
        raise WorkbenchError(f"{path} is the model itself: give another path")
    quantise = require("workbench.backends.onnx.quantise", "quantise")
    chosen = _chosen(policy)
    runtimes.require_formats(chosen, quantise.KNOWN, "onnxruntime")
    if frameworks.has_module(emulator.model):
        batches = [batch.inputs for batch in (*emulator.split.search, *emulator.split.held_out)]  # for their shapes
        graph = _torch("export").to_onnx(emulator.reference, batches)
    else:
        graph = emulator.reference.model  # type: ignore[attr-defined]
    graph, notes = quantise.quantise(graph, chosen, policy.others, int8_products)
    quantise.save(graph, path)
    return notes


def _chosen(policy: Policy) -> dict[str, str]:
    return {name: policy.dtype_of(name) for name in policy.overrides}


def verify(
    emulator: ModelEmulator, found: Found, policy: Policy, ports: Sequence[Any], about: About, **options: Any
) -> Deployment:
    """Score, check and time each real model. `options` are those of `wb.measure`."""
    where = {name: options[name] for name in ("device", "session") if name in options}
    example = emulator.reference.on(*emulator.split.held_out[0].inputs)
    inputs = Arguments(*example.inputs())
    models = []
    notes = []
    for port in ports:
        name = frameworks.title(port) if frameworks.is_onnx(port) else "The torch module"
        scores = real_scores(emulator, port, **where)
        # The budget is judged over all batches. The check looks for faults, so it allows what the formats explain.
        explained = policy.model_copy(update={"tolerance": max(policy.tolerance, AGREEMENT * found.scores.error.worst)})
        check = check_port(emulator.model, port, inputs, policy=explained, name=name, **where)
        own_inputs = example.named_inputs() if frameworks.is_onnx(port) else inputs
        timed = measure(port, own_inputs, check=check, name=name, **options)
        models.append(Deployed(name, scores, stored_bytes(port), check, timed))

        real, emulated = scores.error.mean, found.held_out_error
        if not emulated / AGREEMENT <= real <= emulated * AGREEMENT and max(real, emulated) > 1e-4:
            notes.append(RunWarning("emulated", f"{name} errs by {real:.3g}, where the emulation gave {emulated:.3g}"))
    reference = measure(emulator.model, inputs, **options)
    return Deployment(
        about=dataclasses.replace(about, device=models[0].measurement.about.device),
        warnings=list(notes),
        found=found,
        models=models,
        reference=reference,
        reference_bytes=stored_bytes(emulator.model),
    )


def stored_bytes(model: Any) -> int:
    """Count the bytes of a graph's files, or those that a module's tensors really hold."""
    if frameworks.has_module(model):
        return _torch("quantise").stored_bytes(frameworks.module_of(model))
    loading = require("workbench.backends.onnx.loading", "onnxruntime")
    return sum(map(os.path.getsize, loading.read_header(Path(model).expanduser())[1]))


def real_scores(emulator: ModelEmulator, port: Any, device: Any = None, session: Any = None) -> Scores:
    """Run a torch module or an ONNX file on the held-out batches."""
    if not frameworks.is_onnx(port) and not (frameworks.has_module(port) and frameworks.has_module(emulator.model)):
        raise WorkbenchError("verify takes what apply() or export_onnx(path) returned")
    framework = runtimes.calibration_of(port)
    reference = emulator.reference
    expected = emulator.expected(True)

    def inputs_of(each: Expected) -> Any:
        return ((), reference.on(*each.batch.inputs).named_inputs()) if frameworks.is_onnx(port) else each.batch.inputs

    with Sessions.of(port, None, device, session, None) as sessions:
        first = Arguments(*inputs_of(expected[0]))
        adapter: Any = variants.alone(port, first, sessions, variants.Options())

        def run(each: Expected) -> tuple[Any, Arrays]:
            raw = framework.run(adapter, framework.placed(adapter, inputs_of(each)))
            if frameworks.has_module(emulator.model):
                raw = emulator.framework.like(each.raw, framework.listed(adapter, raw))
            return raw, emulator.framework.named(reference, raw)

        return scoring.score(expected, run)


def _torch(module: str) -> Any:
    return require(f"workbench.backends.torch.{module}", "torch")
