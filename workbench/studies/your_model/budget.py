"""A user's model as the precision search sees it."""

import functools
import math

from workbench import wording
from workbench.accuracy import Check, check_close
from workbench.errors import WorkbenchError
from workbench.precision import search
from workbench.precision.policy import Policy
from workbench.record import Row
from workbench.rows import make_row
from workbench.studies.your_model import other_inputs, padding, precision
from workbench.studies.your_model.job import Job, load_reference
from workbench.studies.your_model.other_inputs import Inputs
from workbench.studies.your_model.sides import Arrays, Reference
from workbench.work import Work

ACTIVATIONS = ("bf16", "fp16", "float32")  # the first of these that is among the formats, and leaves room in the budget
ROOM = 0.5  # of the budget


class Emulator:
    """The matrices that the reference reads are chosen for. Its other weights, and its activations, are in `others`."""

    def __init__(self, job: Job, reference: Reference) -> None:
        p = job.run.params
        assert p.error_budget
        self.job = job
        self.reference = reference
        self.budget = p.error_budget
        self.weights = reference.weights()
        if not self.weights or reference.dtype != "float32":
            raise WorkbenchError("error_budget needs a torch module or an ONNX file whose weights are in float32")
        self.formats = p.formats or []
        if not self.formats:
            assert job.target
            self.formats = search.formats_of(job.target)
        self.counted = reference.emulated({}, "float32").count() or Work([])
        self.samples = Samples(job, reference)
        self.others = self._activations()

    def _activations(self) -> str:
        offered = [dtype for dtype in ACTIVATIONS if dtype in self.formats] or ["bf16"]
        for dtype in offered[:-1]:
            if self._error(precision.uniform(self.weights, dtype), dtype, 0) <= ROOM * self.budget:
                return dtype
        return offered[-1]

    def policy(self, assignment: search.Assignment) -> Policy:
        description = f"found for {self.job.run.params.model}"
        if self.job.target:
            description += f" on {self.job.target.name}"
        tolerance = max(0.05, 2 * self.budget)
        return Policy(
            name="searched",
            description=description,
            others=self.others,
            overrides=dict(assignment),
            tolerance=tolerance,
        )

    def _formats(self, assignment: search.Assignment) -> dict[str, str]:
        return dict.fromkeys(self.weights, self.others) | dict(assignment)

    def work(self, assignment: search.Assignment) -> Work:
        return precision.recount(self.counted, self.weights, self._formats(assignment), self.others, self.job.tiled)

    def sizes(self) -> tuple[dict[str, dict[str, int]], int]:
        """The bytes that each matrix streams in each format, and those of the other weights."""
        plain = self.work({})
        read = [name for cost in plain.costs for name, nbytes in cost.weights.items() if nbytes]
        matrices = [name for name in read if name in self.weights and self.weights[name].is_matrix]
        sizes: dict[str, dict[str, int]] = {name: {} for name in matrices}
        for dtype in self.formats:
            streamed = self.work(dict.fromkeys(sizes, dtype)).bytes_by(lambda _, name: name)
            for name in sizes:
                sizes[name][dtype] = streamed[name]
        return sizes, sum(n for name, n in plain.bytes_by(lambda _, name: name).items() if name not in sizes)

    def error(self, assignment: search.Assignment, inputs: int) -> float:
        return self._error(self._formats(assignment), self.others, inputs)

    def error_alone(self, layer: str, dtype: str) -> float:
        return self._error({layer: dtype}, "float32", 0)

    def _error(self, chosen: precision.Formats, activations: str, inputs: int) -> float:
        """That of the worst output."""
        exact, expected = self.samples[inputs]
        outputs = padding.outputs_without(exact.emulated(chosen, activations).outputs() or {}, expected, exact)
        if outputs.keys() != expected.keys():
            return math.inf
        return max(_size(check_close(outputs[name], x)) for name, x in expected.items())

    def row(self, found: search.Found) -> Row:
        """The policy that was found, with its floor on the target if there is one."""
        return make_row(
            work=self.work(found.chosen.assignment),
            check=Check(True, rel_l2=found.held_out_error),
            ceilings=self.job.target.ceilings() if self.job.target else None,
            numerics="emulated",
            variant="policy searched",
        )

    def finding(self, found: search.Found) -> str:
        held_out = self.samples.sources[found.held_out_inputs]
        return f"{found.sentence(self.samples.random_weights)} The held-out inputs are {held_out}."


def _size(check: Check) -> float:
    """Of integers, the share that differs."""
    if check.flipped is not None:
        return check.flipped
    return math.inf if check.rel_l2 is None else check.rel_l2


class Samples:
    """By number, the reference on a set of inputs, with its outputs. The search uses number 0.

    They are the factory's, where it gives others at another seed; or else parts of its batch; or else made from it.
    """

    def __init__(self, job: Job, reference: Reference) -> None:
        self.job = job
        self.reference = reference
        self.example = (reference.args, reference.kwargs)
        self.random_weights = False  # known once the factory has been called with another seed
        self.sources: dict[int, str] = {}
        self._taken: dict[int, tuple[Reference, Arrays]] = {}
        self._drawn = functools.cache(self._draw)

    def __getitem__(self, number: int) -> tuple[Reference, Arrays]:
        if number not in self._taken:
            side = self.reference.on(*self._inputs(number))
            outputs = side.outputs()
            if not outputs:
                raise WorkbenchError("error_budget needs a model that gives a tensor")
            self._taken[number] = (side, outputs)
        return self._taken[number]

    def _inputs(self, number: int) -> Inputs:
        if not other_inputs.same(self._drawn(1), self.example):
            self.sources[number] = "drawn as the example is, with another seed"
            return self._drawn(number) if number else self.example

        parts = other_inputs.split_batch(self.example)
        if number < len(parts):
            self.sources[number] = "other rows of the example's batch"
            return parts[number]
        if number == 0:
            return self.example
        made_from = parts[-1] if parts else self.example
        inputs = other_inputs.varied(made_from, number)
        if other_inputs.same(inputs, made_from):
            names = wording.some(self.reference.named_inputs()) or "none"
            raise WorkbenchError(f"error_budget cannot vary the inputs ({names}): give the factory a parameter seed")
        self.sources[number] = (
            "made from the example, by noise and shuffling; a factory that takes seed can give real ones"
        )
        return inputs

    def _draw(self, seed: int) -> Inputs:
        other = load_reference(self.job, seed=seed)
        if seed == 1:
            own = self.reference.weight_values()
            drawn = other.weight_values()
            changed = sum(x.size for name, x in own.items() if not other_inputs.same(x, drawn.get(name)))
            self.random_weights = 2 * changed > sum(x.size for x in own.values())
        return other.args, other.kwargs
