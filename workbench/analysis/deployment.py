"""A searched policy as a model that runs: its real error, size and time."""

import copy
import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from workbench.analysis import scoring
from workbench.analysis.batches import Split
from workbench.analysis.budget import Budget, Scores
from workbench.analysis.check_port import check_port
from workbench.analysis.measure import measure
from workbench.analysis.scoring import Expected
from workbench.analysis.searchable import ByFormat, Candidate
from workbench.backends import frameworks, runtimes, variants
from workbench.backends.adapter import Arrays
from workbench.backends.inputs import Arguments
from workbench.backends.sessions import Sessions
from workbench.core import interleave
from workbench.core.errors import RunWarning, WorkbenchError, require
from workbench.core.policy import Policy

AGREEMENT = 1.5  # the factor within which a real error is expected to be the emulated one
RACE_PAIRS = 100
RACE_S = (2, 10)  # the most that timing a graph against float32 lasts; the second is for a noisy host
EXPORT = "export"


class Deployment:
    """Makes real models of a user's float32 one, and runs them on its data."""

    def __init__(
        self,
        model: Any,
        reference: Any,
        split: Split,
        expected: Callable[[bool], list[Expected]],
        uses: dict[str, runtimes.Use],
        runtime: runtimes.Runtime,
    ) -> None:
        self.model = model
        self.reference = reference
        self.framework = runtimes.calibration_of(model)
        self.split = split
        self.expected = expected  # of the held-out batches, or of the search's
        self.uses = uses
        self.runtime = runtime

    # Making.

    def apply(self, policy: Policy) -> tuple[Any, list[RunWarning]]:
        """Return a quantised copy of a torch module, and where it falls short of the policy."""
        if not frameworks.has_module(self.model):
            raise WorkbenchError("apply() needs a torch module; an ONNX file is quantised by export_onnx(path)")
        module = _torch("quantise").apply(self.reference, _chosen(policy), policy.others, self.uses)
        return module, _torch("quantise").shortfalls(self.reference.module, _chosen(policy), self.uses)

    def export(self, policy: Policy, path: Path) -> list[RunWarning]:
        """Write a quantised graph, and return where it falls short of the policy."""
        if not frameworks.is_onnx(path):
            raise WorkbenchError(f"{path} must end in .onnx")
        if frameworks.same(self.model, path):
            raise WorkbenchError(f"{path} is the model itself: give another path")
        graph, notes = self.graph(_chosen(policy), policy.others)
        _onnx("quantise").save(graph, path)
        return notes

    def graph(self, chosen: dict[str, str], activations: str) -> tuple[Any, list[RunWarning]]:
        runtimes.require_formats(chosen, runtimes.EXPORTED, "onnxruntime")
        has_convolutions = any(
            dtype == "int8" and self.uses[name].kind == "convolution" for name, dtype in chosen.items()
        )
        outputs = self._convolution_outputs if self.runtime == "cpu" and has_convolutions else {}
        return _onnx("quantise").quantise(self.float32, chosen, activations, self.runtime, outputs)

    @functools.cached_property
    def float32(self) -> Any:
        """The model as a graph."""
        if frameworks.is_onnx(self.model):
            return _onnx("quantise").prepared(self.reference.model)
        batches = [batch.inputs for batch in (*self.split.search, *self.split.held_out)]  # for their shapes
        return _torch("export").to_onnx(self.reference, batches)

    @functools.cached_property
    def _convolution_outputs(self) -> Any:
        self._require_loadable()
        with Sessions("onnxruntime", "cpu") as sessions:
            graph = self.loaded(self.float32, sessions.main)
            batches = (self._placed(graph, batch.inputs) for batch in self.split.search)
            return _onnx("calibrate").convolution_outputs(graph, batches)

    # Running.

    def loaded(self, graph: Any, session: Any) -> Any:
        """Adapt a graph on the search's first batch."""
        named = self.reference.on(*self.split.search[0].inputs).named_inputs()
        return _onnx("adapter").OnnxAdapter(_onnx("calibrate").seeded(graph), None, named, session)

    def _placed(self, graph: Any, inputs: Any) -> Any:
        return _onnx("calibrate").placed(graph, ((), self.reference.on(*inputs).named_inputs()))

    def _run_graph(self, graph: Any, each: Expected) -> tuple[Any, Arrays]:
        raw = _onnx("calibrate").run(graph, self._placed(graph, each.batch.inputs))
        if frameworks.has_module(self.model):
            raw = self.framework.like(each.raw, _onnx("calibrate").listed(graph, raw))
        return raw, self.framework.named(self.reference, raw)

    def score_graph(self, graph: Any, session: Any, expected: Sequence[Expected]) -> Scores:
        """Run a graph on those batches. Its noise is not torch's, so then it is set against the float32 one."""
        if _onnx("calibrate").draws_noise(graph):
            plain = self.loaded(self.float32, session)
            expected = [each.giving(*self._run_graph(plain, each)) for each in expected]
        return scoring.score(expected, functools.partial(self._run_graph, self.loaded(graph, session)))

    def _require_loadable(self) -> None:
        if sum(weight.nbytes for weight in self.reference.weights().values()) > _onnx("loading").MAX_BYTES:
            raise WorkbenchError("in float32 the model is over the 2 GiB that onnxruntime can load from memory")

    def try_out(self, session: Any) -> None:
        """Export the model, and run each batch through that."""
        self._require_loadable()
        graph = self.loaded(self.float32, session)
        for batch in (*self.split.search, *self.split.held_out):
            _onnx("calibrate").run(graph, self._placed(graph, batch.inputs))

    def kernel_ms(self, offered: dict[str, list[str]], session: Any) -> ByFormat:
        graph = self.loaded(self.float32, session)
        return _onnx("kernels").times(graph, graph.inputs(), offered)

    def speed(self, graph: Any, session: Any) -> interleave.Comparison:
        """Time a graph in turns with the float32 one, on the search's first batch."""
        adapters = [self.loaded(each, session) for each in (self.float32, graph)]
        plain, own = (session.capture(each.loaded, *each.args, verify=False) for each in adapters)
        for seconds in RACE_S:
            speed = interleave.compare_traces(plain, own, reps=RACE_PAIRS, budget_s=seconds, settle=True)
            if speed.verdict != "ambiguous":
                break
        plain.release()
        own.release()
        return speed

    def score_port(self, port: Any, device: Any = None, session: Any = None) -> Scores:
        """Run a torch module or an ONNX file on the held-out batches."""
        if not frameworks.is_onnx(port) and not (frameworks.has_module(port) and frameworks.has_module(self.model)):
            raise WorkbenchError("verify takes what apply() or export_onnx(path) returned")
        with Sessions.of(port, None, device, session, None) as sessions:
            adapter: Any = variants.alone(port, self._example(port), sessions, variants.Options())
            if frameworks.is_onnx(port):
                return self.score_graph(adapter.model, adapter.session, self.expected(True))

            def run(each: Expected) -> tuple[Any, Arrays]:
                raw = self.framework.run(adapter, self.framework.placed(adapter, each.batch.inputs))
                raw = self.framework.like(each.raw, self.framework.listed(adapter, raw))
                return raw, self.framework.named(self.reference, raw)

            return scoring.score(self.expected(True), run)

    def _example(self, model: Any) -> Arguments:
        """Return the first held-out batch, as that model takes it."""
        example = self.reference.on(*self.split.held_out[0].inputs)
        return Arguments((), example.named_inputs()) if frameworks.is_onnx(model) else Arguments(*example.inputs())

    def verify(self, emulated: Candidate, policy: Policy, port: Any, **options: Any) -> Candidate:
        """Score, check and time a real model. `options` are those of `wb.measure`."""
        where = {name: options[name] for name in ("device", "session") if name in options}
        name = frameworks.title(port) if frameworks.is_onnx(port) else "The torch module"
        scores = self.score_port(port, **where)

        # The budget is judged over all batches. The check looks for faults, so it allows what the formats explain.
        tolerance = max(policy.tolerance, AGREEMENT * emulated.scores.error.worst)
        explained = policy.model_copy(update={"tolerance": tolerance})
        check = check_port(self.model, port, self._example(self.model), policy=explained, name=name, **where)
        with tempfile.TemporaryDirectory() as folder:
            reference = self.model
            if frameworks.is_onnx(port) and not frameworks.is_onnx(reference):  # so that both are in one runtime
                reference = Path(folder) / "float32.onnx"
                require("onnx", "onnxruntime").save(copy.deepcopy(self.float32), reference, save_as_external_data=True)
            timed = measure(port, self._example(port), reference=reference, check=check, name=name, **options)
        real = {"scores": scores, "stored_bytes": stored_bytes(port), "check": check, "measurement": timed}
        return dataclasses.replace(emulated, name=name, speed=timed.speed, **real)  # type: ignore[arg-type]


def stored_bytes(model: Any) -> int:
    """Count the bytes of a graph's files, or those that a module's tensors really hold."""
    if frameworks.has_module(model):
        return _torch("quantise").stored_bytes(frameworks.module_of(model))
    return sum(map(os.path.getsize, _onnx("loading").read_header(Path(model).expanduser())[1]))


def surprises(budget: Budget, emulated: Candidate, models: Sequence[Candidate]) -> list[RunWarning]:
    """Warn of a real model whose error is far over the emulated one, and of a budget that is missed."""
    found = [
        RunWarning(
            "emulated", f"{model.name} has an error of {model.error:.3g}, where the emulation gave {emulated.error:.3g}"
        )
        for model in models
        if model.error > max(AGREEMENT * emulated.error, 1e-4)
    ]
    if not all(budget.holds(each.scores) for each in models or [emulated]):
        found.append(RunWarning("over_budget", f"the searched policy misses {budget} on the held-out data"))
    return found


def _chosen(policy: Policy) -> dict[str, str]:
    return {name: policy.dtype_of(name) for name in policy.overrides}


def _torch(module: str) -> Any:
    return require(f"workbench.backends.torch.{module}", "torch")


def _onnx(module: str) -> Any:
    return require(f"workbench.backends.onnx.{module}", "quantise")
