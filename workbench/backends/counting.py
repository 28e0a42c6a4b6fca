"""The byte model: `Ops` on shapes alone. It runs the network itself, so it cannot drift from it."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from workbench.core import arrays, formats, roofline
from workbench.core.errors import require
from workbench.core.ops import Activation, Norm, Plan, Tensor
from workbench.core.work import OpCost, Work


@dataclasses.dataclass(frozen=True)
class Shape:
    """A tensor with no values."""

    shape: tuple[int, ...]
    dtype = None  # so that it is a tensor to `arrays`


def count(module: Any, *inputs: Any, **named_inputs: Any) -> Work:
    """The work of one call of a torch module or function, which is left as it is."""
    return require("workbench.backends.torch.count", "torch").count(module, *inputs, **named_inputs)


def total_bytes(costs: Iterable[OpCost]) -> int:
    return Work(list(costs)).total_bytes


def flops_by_dtype(costs: Iterable[OpCost]) -> dict[str, int]:
    return Work(list(costs)).flops_by_dtype


class CountingOps:
    """Appends an `OpCost` to `costs` for each step. Tensors are anything with a `.shape`."""

    def __init__(self, plan: Plan, dtype: str = "bf16") -> None:
        self.plan = plan
        self.dtype = dtype
        self.costs: list[OpCost] = []

    def work(self, inputs: object, outputs: object) -> Work:
        """The steps since the last call, which read the tensors in `inputs` and gave those in `outputs`."""
        costs = self.costs
        self.costs = []
        return Work(
            costs,
            input_bytes=self.traffic(*arrays.tensors(inputs)),
            output_bytes=self.traffic(*arrays.tensors(outputs)),
            plan={name: self.plan[name] for cost in costs for name in cost.weights},
        )

    def reads(self, *names: str | None) -> dict[str, int]:
        return {name: self.plan[name].nbytes for name in names if name}

    def traffic(self, *tensors: Tensor) -> int:
        return sum(formats.nbytes(x.shape, self.dtype) for x in tensors if hasattr(x, "shape"))

    def add_matmul(self, cost: OpCost) -> None:
        """The built-in ttnn ports multiply each format at its own fidelity."""
        self.costs.append(dataclasses.replace(cost, fidelity=roofline.FIDELITY.get(cost.dtype)))

    def elementwise(self, op: str, shape: Sequence[int], *inputs: Tensor) -> Shape:
        y = Shape(tuple(shape))
        self.costs.append(OpCost(op, self.dtype, activation_bytes=self.traffic(y, *inputs)))
        return y

    def weight(self, name: str) -> Shape:
        self.costs.append(OpCost("elementwise", self.dtype, weights=self.reads(name)))
        return Shape(self.plan[name].shape)

    def linear(
        self,
        x: Tensor,
        weight: str,
        bias: str | None = None,
        *,
        norm: Norm | None = None,
        act: Activation | None = None,
        gate: Tensor | float | None = None,
        residual: Tensor | None = None,
    ) -> Shape:
        spec = self.plan[weight]
        m, (k, n) = math.prod(x.shape[:-1]), spec.shape
        if x.shape[-1] != k:
            raise ValueError(f"{weight} is {k} x {n}, but its input has {x.shape[-1]} channels")
        y = Shape((*x.shape[:-1], n // 2 if act == "geglu" else n))
        reads = self.reads(weight, bias, norm.scale if norm else None, norm.shift if norm else None)
        traffic = self.traffic(x, y, residual)
        self.add_matmul(OpCost("linear", spec.dtype, 2 * m * k * n, reads, traffic, (m, k, n), weight, act))
        return y

    def norm(self, x: Tensor, norm: Norm) -> Shape:
        self.costs.append(OpCost("norm", self.dtype, 0, self.reads(norm.scale, norm.shift), self.traffic(x, x)))
        return Shape(tuple(x.shape))

    def activation(self, x: Tensor, act: Activation) -> Shape:
        return self.elementwise("elementwise", (*x.shape[:-1], x.shape[-1] // (2 if act == "geglu" else 1)), x)

    def split_heads(self, x: Tensor, heads: Sequence[int]) -> list[Shape]:
        *batch, rows, width = x.shape
        return [Shape((*batch, h, rows, width // sum(heads))) for h in heads]

    def attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None) -> Shape:
        *batch, heads, rows, d = q.shape
        y, keys = Shape((*batch, rows, heads * d)), k.shape[-2]
        flops = 4 * math.prod(q.shape) * keys
        self.add_matmul(OpCost("attention", self.dtype, flops, {}, self.traffic(q, k, v, y), (rows, keys, d)))
        return y

    def add(self, a: Tensor, b: Tensor) -> Shape:
        return self.elementwise("elementwise", np.broadcast_shapes(a.shape, getattr(b, "shape", ())), a, b)

    mul = add

    def concat(self, parts: Sequence[Tensor], axis: int) -> Shape:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.elementwise("copy", shape, *parts)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Shape:
        rest = math.prod(x.shape) // math.prod(n for n in shape if n != -1)
        return Shape(tuple(rest if n == -1 else n for n in shape))

    def gather(self, x: Tensor, index: Tensor) -> Shape:
        shape = (*index.shape, x.shape[-1])
        return self.elementwise("copy", shape, Shape(shape))
