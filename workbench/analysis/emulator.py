"""A user's model as the precision search sees it: its bytes and its error, with each matrix in any format."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from workbench.analysis import scoring
from workbench.analysis.batches import Data
from workbench.analysis.budget import Budget, Scores
from workbench.analysis.deployment import EXPORT, Deployment
from workbench.analysis.other_inputs import Inputs
from workbench.analysis.scoring import Expected, Metric
from workbench.analysis.searchable import Assignment, ByFormat, Candidate, Searchable
from workbench.backends import emulation, runtimes, variants
from workbench.backends.adapter import Arrays, Reference
from workbench.backends.runtimes import Runtime, Use
from workbench.backends.sessions import Sessions
from workbench.core import formats, policy, wording
from workbench.core.errors import RunWarning, WorkbenchError, near_miss
from workbench.core.interleave import Comparison
from workbench.core.work import Work

ROOM = 0.5  # of the budget; activations that use more leave little for the matrices
SENSITIVITY_EXAMPLES = 16  # each layer alone is run on batches with this many in all
SENSITIVITY_BATCHES = 4  # or on this many batches


class ModelEmulator(Searchable):
    """The matrices that the model reads are chosen for. Its other weights, and its activations, are in `others`."""

    def __init__(
        self,
        model: Any,
        data: Data,
        sessions: Sessions,
        choices: Sequence[str],
        runtime: Runtime,
        tiled: bool,
        metric: Metric | None = None,
        pin: Mapping[str, str] | None = None,
    ) -> None:
        self.model = model
        self.framework = runtimes.calibration_of(model)
        self.reference = variants.reference_of(model, data.example, sessions)
        self.reference.unshare()  # the result outlives the call
        self.reference.require_weights_read()
        self.weights = self.reference.weights()
        if not self.weights or self.reference.dtype != "float32":
            raise WorkbenchError("the search needs a torch module or an ONNX file whose weights are in float32")
        self.formats = list(choices)
        self.tiled = tiled
        self.runtime = runtime
        self.for_ttnn = runtime == "ttnn"
        self.metric = metric
        self.pinned = self._pinned(pin or {})
        self.others = self._offered_activations()[0]

        def place(batch: Any, labels: Any) -> tuple[Inputs, Any]:
            inputs = batch
            if isinstance(batch, variants.SeededInputs | None):
                inputs = variants.reference_of(model, batch, sessions).inputs()
            return self.framework.placed(self.reference, inputs), self.framework.placed_labels(self.reference, labels)

        self.split = data.split(place)
        self.source = self.split.source
        self.made_up = self.split.made_up
        self.counted = self.reference.emulated({}, "float32").count() or Work([])
        self.uses: dict[str, Use] = {}
        if not self.for_ttnn:
            self.uses = self.framework.uses(self.reference, [batch.inputs for batch in self.split.search])
        self.expected = functools.cache(self._expected)
        self._scores: dict[object, Scores] = {}
        self._errors_alone: dict[tuple[str, str], float] = {}

        self.deployment = Deployment(model, self.reference, self.split, self.expected, self.uses, runtime)
        self.host: Any = None  # the onnxruntime session that runs the export, if the target is here
        self.steers_by_export = False
        self._why_emulated = ""

    def run_export_on(self, sessions: Sessions, budget: Budget) -> None:
        """Judge the real export, since the target is this host. A CPU loads one so fast that it judges each trial."""
        try:
            if self.runtime == "cpu":
                session = sessions.beside("onnxruntime", "cpu")
            else:
                session = sessions.open(sessions.main.device.spec, "onnxruntime", tensorrt=True)
            runtimes.require_formats(self.pinned, runtimes.EXPORTED, "onnxruntime")
            self.deployment.try_out(session)
        except WorkbenchError as error:
            self._why_emulated = str(error)
            return
        self.host = session
        self.device = dataclasses.replace(session.device, mode="none")  # as a target: a run may be on another
        if self.runtime == "cpu":  # an export that is wrong in float32 can only be reported as such
            plain = self.deployment.score_graph(self.deployment.float32, session, self.expected(False))
            self.steers_by_export = budget.holds(plain)

    def _pinned(self, pin: Mapping[str, str]) -> dict[str, str]:
        """Return the format of each matrix that a pattern, or a module's path, names. The first that matches wins."""
        matrices = [name for name, weight in self.weights.items() if weight.is_matrix]
        pinned: dict[str, str] = {}
        for pattern, dtype in pin.items():
            names = [name for name in matrices if policy.matches(name, pattern) or name.startswith(f"{pattern}.")]
            if not names:
                close = near_miss(pattern, matrices, cutoff=0.4)
                advice = f"did you mean {close}?" if close else f"it has {wording.some(matrices)}"
                raise WorkbenchError(f"pin has {pattern}, which names no matrix of the model: {advice}")
            pinned = dict.fromkeys(names, formats.canonical(dtype)) | pinned
        return pinned

    def _offered_activations(self) -> list[str]:
        if not self.for_ttnn and "float32" in self.pinned.values():  # a matmul is no wider than its activations
            return ["float32"]
        offered = [dtype for dtype in runtimes.FLOATS if dtype in self.formats]
        return offered or ["bf16" if self.for_ttnn else "float32"]

    def versions(self, budget: Budget) -> list[Self]:
        """Return itself with each format of activations that is worth a search.

        That is the narrowest that keeps the budget, and if that leaves little room, the next that does leave some.
        """
        worth: list[Self] = []
        for dtype in self._offered_activations():
            version = copy.copy(self)
            version.others = dtype
            version._refuse_pins_that_cannot_run()
            scores = version.emulate({name: version._offered(name)[0] for name in version._tables()})
            if budget.holds(scores, ROOM):
                return [*worth, version]
            if budget.holds(scores) and not worth:
                worth.append(version)
        return worth or [version]

    def _tables(self) -> list[str]:
        return [name for name in self.matrices() if self.for_ttnn and self.weights[name].is_table]

    def _refuse_pins_that_cannot_run(self) -> None:
        for name, dtype in self.pinned.items():
            use = self.uses.get(name, Use())
            if self.for_ttnn or dtype in runtimes.FLOATS or runtimes.can_run(dtype, self.weights[name], use, ""):
                continue
            possible = runtimes.elsewhere(runtimes.SHIPPED, self.weights[name], use, self.others)
            raise WorkbenchError(f"pin puts {name} in {dtype}, and the runtime has only {', '.join(possible)} for it")

    def matrices(self) -> list[str]:
        read = dict.fromkeys(name for cost in self.counted.costs for name, nbytes in cost.weights.items() if nbytes)
        return [
            name for name in read if name in self.weights and self.weights[name].is_matrix and name not in self.pinned
        ]

    def offered(self) -> dict[str, list[str]]:
        return {name: self._offered(name) for name in self.matrices()}

    def _offered(self, name: str) -> list[str]:
        if self.for_ttnn:
            return runtimes.on_ttnn(self.formats, self.weights[name])
        return runtimes.elsewhere(self.formats, self.weights[name], self.uses.get(name, Use()), self.others)

    def _as_it_runs(self, name: str, dtype: str) -> str:
        """Say how the runtime rounds a matrix's input: for int8, by the scale that the search's batches needed."""
        use = self.uses.get(name, Use())
        if dtype == "int8" and use.has_range:
            return use.calibrated(symmetric=self.runtime != "cpu")
        return formats.Int8Products(dtype) if self.runtime == "cpu" and dtype in formats.WEIGHT_ONLY else dtype

    def overrides(self, assignment: Assignment) -> dict[str, str]:
        return {name: self._as_it_runs(name, dtype) for name, dtype in {**assignment, **self.pinned}.items()}

    def _formats(self, assignment: Assignment) -> dict[str, str]:
        return dict.fromkeys(self.weights, self.others) | self.overrides(assignment)

    def work(self, assignment: Assignment) -> Work:
        return emulation.recount(self.counted, self.weights, self._formats(assignment), self.others, self.tiled)

    def stored_bytes(self, assignment: Assignment) -> dict[str, int]:
        chosen = self._formats(assignment)
        return {name: weight.nbytes_in(chosen[name], self.tiled) for name, weight in self.weights.items()}

    def measured_ms(self) -> ByFormat | None:
        if self.host is None or self.runtime != "cpu":
            return None
        offered = {name: [self._as_it_runs(name, dtype) for dtype in own] for name, own in self.offered().items()}
        return self.deployment.kernel_ms(offered, self.host)

    def _expected(self, held_out: bool) -> list[Expected]:
        batches = self.split.held_out if held_out else self.split.search
        return [Expected(self.framework, self.reference, batch, self.metric) for batch in batches]

    def run(self, version: Reference, expected: Expected) -> tuple[Any, Arrays]:
        raw = self.framework.run(version, expected.batch.inputs)
        return raw, self.framework.named(version, raw)

    def emulate(self, assignment: Assignment, held_out: bool = False) -> Scores:
        chosen = self._formats(assignment)
        key = (*chosen.values(), self.others, held_out)
        if key not in self._scores:
            emulated = self.reference.emulated(chosen, self.others)
            self._scores[key] = scoring.score(self.expected(held_out), functools.partial(self.run, emulated))
        return self._scores[key]

    def score(self, assignment: Assignment) -> Scores:
        if not self.steers_by_export:
            return self.emulate(assignment)
        return self.deployment.score_graph(self._graph(assignment), self.host, self.expected(False))

    def _graph(self, assignment: Assignment) -> Any:
        return self.deployment.graph(self.overrides(assignment), self.others)[0]

    def judge(self, finalists: Sequence[Candidate]) -> list[Candidate]:
        if self.host is not None:
            try:
                chosen, export = self._exported(finalists)
                return [*super().judge([chosen]), export]
            except WorkbenchError as error:
                if self.steers_by_export:  # then it is no fault of the runtime's
                    raise
                self._why_emulated = str(error)
        return super().judge(finalists)

    def _exported(self, finalists: Sequence[Candidate]) -> tuple[Candidate, Candidate]:
        """Return the fastest finalist, and its export on the held-out data."""
        chosen, speed = self._fastest(finalists if self.runtime == "cpu" else finalists[:1])
        graph = self._graph(chosen.assignment)
        scores = self.deployment.score_graph(graph, self.host, self.expected(True))
        return chosen, dataclasses.replace(
            chosen, name=EXPORT, scores=scores, stored_bytes=graph.ByteSize(), speed=speed
        )

    def _fastest(self, finalists: Sequence[Candidate]) -> tuple[Candidate, Comparison | None]:
        """Time each export whole, which its layers alone only estimate. A later one must be surely faster to win."""
        best, *others = finalists
        speed = self._speed(best)
        for other in others:
            other_speed = self._speed(other)
            if _interval(other_speed)[1] < _interval(speed)[0]:
                best, speed = other, other_speed
        return best, speed

    def _speed(self, candidate: Candidate) -> Comparison | None:
        """Time an export against float32. None if it is float32."""
        if set(self._formats(candidate.assignment).values()) == {"float32"}:
            return None
        return self.deployment.speed(self._graph(candidate.assignment), self.host)

    def error_alone(self, layer: str, dtype: str) -> float:
        if (layer, dtype) not in self._errors_alone:
            self._errors_alone[layer, dtype] = self._error_alone(layer, dtype)
        return self._errors_alone[layer, dtype]

    def _error_alone(self, layer: str, dtype: str) -> float:
        """Return the root mean square of the first batches' errors."""
        expected = self.expected(False)[:SENSITIVITY_BATCHES]
        before = itertools.accumulate((each.batch.examples for each in expected), initial=0)
        first = [each for each, count in zip(expected, before, strict=False) if count < SENSITIVITY_EXAMPLES]
        alone = {layer: self._as_it_runs(layer, dtype)}
        if self.steers_by_export and self.uses[layer].kind == "convolution":  # only the graph rounds its output too
            graph, _ = self.deployment.graph(alone, "float32")
            errors = [row["rel_l2"] for row in self.deployment.score_graph(graph, self.host, first).batches]
        else:
            emulated = self.reference.emulated(alone, "float32")
            errors = [each.error(self.run(emulated, each)[1]) for each in first]
        return math.hypot(*errors) / math.sqrt(len(errors))

    def notes(self) -> list[RunWarning]:
        found = [*self.reference.notes, *self.split.notes, *emulation.unconverted(self.counted, self.weights)]
        chosen_for = {*self.matrices(), *self.pinned}
        if unread := [name for name, weight in self.weights.items() if weight.is_matrix and name not in chosen_for]:
            text = f"the first batch does not read {wording.some(unread, 3)}, which stay in {self.others}"
            found.append(RunWarning("fallback", text))
        if self.for_ttnn:
            return found
        texts = []
        if self._why_emulated:
            texts.append(f"the verdict rests on the emulation, and no export was timed, since {self._why_emulated}")
        fixed = [name for name in self.matrices() if self._offered(name) == [self.others]]
        if fixed and set(self.formats) - set(runtimes.FLOATS):
            size = wording.size(sum(self.weights[name].nbytes_in(self.others, False) for name in fixed))
            texts.append(f"{size} stay in {self.others}, since the runtime cannot quantise {wording.some(fixed, 3)}")
        if other := [name for name, dtype in self.pinned.items() if dtype in runtimes.FLOATS and dtype != self.others]:
            texts.append(f"the runtime converts the pinned {wording.some(other, 3)} to {self.others} for each matmul")
        return found + [RunWarning("fallback", text) for text in texts]


def _interval(speed: Comparison | None) -> tuple[float, float]:
    return speed.ci if speed else (1, 1)
