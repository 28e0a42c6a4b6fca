"""The denoise as the precision search sees it."""

import dataclasses
import functools
import math

import numpy as np

from workbench.analysis.budget import Scores
from workbench.analysis.searchable import Assignment, Searchable
from workbench.backends import runtimes
from workbench.core.check import check_close
from workbench.core.errors import WorkbenchError
from workbench.core.host import hardware
from workbench.core.policy import Policy
from workbench.core.work import Work
from workbench.studies.denoise.bench import emulate
from workbench.studies.denoise.job import Job
from workbench.studies.denoise.planning import Planned

MANY_WEIGHTS = 10**8  # from here, a whole pass for each matrix would take minutes
SEARCH_INPUTS = (0, 1)  # each number draws other inputs
HELD_OUT_INPUTS = (2, 3, 4, 5)


class Emulator(Searchable):
    """The matrices that the denoise streams are chosen for. Vectors, and the context's weights, stay in `others`."""

    source = "drawn with other noise"

    def __init__(self, job: Job) -> None:
        if job.params.port:
            raise WorkbenchError("error_budget emulates the built-in model: leave it out with a port")
        values = sum(math.prod(recipe.shape) for recipe in job.weights.recipes.values())
        hardware.require_memory(9 * values, f"the search on {job.title}")
        self.job = job
        self.formats = job.params.formats or runtimes.formats_of(job.target)
        self.others = "float32" if self.formats == ["float32"] else "bf16"
        self.is_large = values >= MANY_WEIGHTS
        self.reference = functools.cache(lambda inputs: emulate(self._on(inputs), None))
        self.growth = functools.cache(self._growth)

    def offered(self) -> dict[str, list[str]]:
        return {cost.name: self.formats for cost in self.work({}).costs if cost.op == "linear"}

    def work(self, assignment: Assignment) -> Work:
        return Planned(self.job.under(self.policy(assignment))).work

    def emulate(self, assignment: Assignment, held_out: bool = False) -> Scores:
        policy = self.policy(assignment)
        numbers = HELD_OUT_INPUTS if held_out else SEARCH_INPUTS
        return Scores([{"batch": i, "examples": 1, "rel_l2": self._errors(policy, i)[-1]} for i in numbers])

    def error_alone(self, layer: str, dtype: str) -> float:
        """Of a large model it is an estimate, from the first step."""
        policy = Policy(others="float32", overrides={layer: dtype})
        if self.is_large:
            return self._errors(policy, 0, count=1)[0] * self.growth(dtype)
        return self._errors(policy, 0)[-1]

    def _growth(self, dtype: str) -> float:
        """How much the error of the first step has grown by the last, with the blocks' matrices in `dtype`."""
        errors = self._errors(Policy(others="float32", block_matrices=dtype), 0)
        return errors[-1] / errors[0] if 0 < errors[0] < math.inf else 1.0

    def _errors(self, policy: Policy, inputs: int, count: int | None = None) -> list[float]:
        """After each step, or each of the first `count`."""
        path = emulate(self._on(inputs), policy, steps=count)
        errors = [check_close(x, exact).rel_l2 for x, exact in zip(path, self.reference(inputs), strict=False)]
        return [math.inf if error is None else error for error in errors]

    def _on(self, inputs: int) -> Job:
        """Other noise, and, unless the observation is the user's own, another observation."""
        rng = np.random.default_rng([self.job.params.noise_seed, 1 + inputs])
        sample = self.job.sample
        redrawn = ("noise", "features") if self.job.params.sample.lower() == "canonical" else ("noise",)
        drawn = {name: rng.standard_normal(getattr(sample, name).shape, np.float32) for name in redrawn}
        return dataclasses.replace(self.job, sample=dataclasses.replace(sample, **drawn))
