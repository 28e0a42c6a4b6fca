"""What a port streams for one inference, and how that splits."""

import collections
import dataclasses
import math
import re
from collections.abc import Callable

from workbench import counting, formats, roofline
from workbench.counting import OpCost
from workbench.errors import WorkbenchError
from workbench.ops import Plan
from workbench.studies.denoise.job import Job, Port

STEP = re.compile(r"step(\d+)")
REFERENCE_GBS = (512, 400)  # a p150's data sheet, and what a matmul reaches on it
# An op's class, by the name of its matrix.
CLASSES = {r"\.Wq": "q, qkv", r"\.Wo": "attention out", r"\.ff1\.": "ff1", r"\.ff2\.": "ff2", r"\.Wkv": "hoisted kv"}


@dataclasses.dataclass(frozen=True)
class Streams:
    plan: Plan
    costs: list[OpCost]

    @property
    def total_bytes(self) -> int:
        return counting.total_bytes(self.costs)

    @property
    def flops(self) -> dict[str, int]:
        return counting.flops_by_dtype(self.costs)

    @property
    def dtype(self) -> str:
        """The format that does most of the work."""
        return max(self.flops, key=self.flops.__getitem__, default=next(iter(self.plan.values())).dtype)

    def floor(self, ceilings: roofline.Ceilings) -> roofline.Floor:
        """Products in a format that the device has no rate for are left out, so this stays a lower bound."""
        return ceilings.floor(self.total_bytes, {k: n for k, n in self.flops.items() if k in ceilings.tflops})

    def bytes_by(self, label: Callable[[OpCost, str], str]) -> dict[str, int]:
        totals: collections.Counter[str] = collections.Counter()
        for cost in self.costs:
            for name, nbytes in cost.weights.items():
                totals[label(cost, name)] += nbytes
        return dict(totals.most_common())

    def by_dtype(self) -> dict[str, int]:
        return self.bytes_by(lambda _, name: self.plan[name].dtype)

    def by_category(self) -> dict[str, int]:
        return self.bytes_by(lambda _, name: self.plan[name].category)

    def by_class(self) -> dict[str, int]:
        def label(cost: OpCost, name: str) -> str:
            return op_class(cost) if name == cost.name else "step tables" if STEP.search(name) else "biases"

        return self.bytes_by(label)

    def intensities(self) -> dict[str, float]:
        """FLOP per byte of each op class, with its activations' traffic."""
        flops, nbytes = collections.Counter[str](), collections.Counter[str]()
        for cost in filter(lambda cost: cost.flops, self.costs):
            flops[op_class(cost)] += cost.flops
            nbytes[op_class(cost)] += cost.weight_bytes + cost.activation_bytes
        return {name: flops[name] / nbytes[name] for name in flops}


def op_class(cost: OpCost) -> str:
    if cost.op != "linear":
        return cost.op
    return next((label for pattern, label in CLASSES.items() if re.search(pattern, cost.name)), "other matrices")


def count(port: Port, job: Job, stage: str = "denoise") -> Streams:
    """From the port's own list of ops if it has one, or else from its upload plan."""
    plan = {name: dataclasses.replace(s, dtype=formats.canonical(s.dtype)) for name, s in port.upload_plan().items()}
    if not plan:
        raise WorkbenchError("the port's upload plan is empty")
    if hasattr(port, "costs"):
        return Streams(plan, port.costs(stage))
    rows, costs = formats.round_up(job.config.rows) if job.tiled else job.config.rows, []
    for name, spec in plan.items():
        step = STEP.search(name)
        if step and int(step[1]) >= job.config.steps:
            raise WorkbenchError(f"the port's {name} is for step {step[1]}, but there are only {job.config.steps}")
        cost = OpCost("elementwise", spec.dtype, weights={name: spec.nbytes})
        if len(spec.shape) == 2 and spec.shape[0] > 1:
            dims = (rows, *spec.shape)
            cost = dataclasses.replace(cost, op="linear", flops=2 * math.prod(dims), dims=dims, name=name)
        costs += [cost] * (1 if step else job.config.steps)
    return Streams(plan, costs)
