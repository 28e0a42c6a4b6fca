"""What a port is told of each block, and the ways in which real ports get that wrong."""

import dataclasses
from collections.abc import Callable

import torch

Weights = dict[str, torch.Tensor]  # a matrix is (outputs, inputs), and "q_b" is the bias of "q"


@dataclasses.dataclass(frozen=True)
class Block:
    """A transformer's has q, k, v, o, n1, n2, up, down and perhaps gate. A convolutional one has its own."""

    weights: Weights = dataclasses.field(compare=False)
    heads: int = 1
    scale: float = 1.0
    eps: float = 1e-5
    act: str = "gelu"
    causal: bool = False
    masked: bool = False
    rms: bool = False
    post_norm: bool = False
    rope_base: float | None = None
    interleaved: bool = False  # RoPE turns neighbouring channels, and not the two halves
    tiled_groups: bool = False  # heads take their keys in turn, and not in runs
    stride: int = 1
    padding: tuple[int, int] = (1, 1)

    def having(self, **weights: torch.Tensor) -> "Block":
        return dataclasses.replace(self, weights=self.weights | weights)


@dataclasses.dataclass(frozen=True)
class Fault:
    name: str
    part: str  # of the block, that holds it
    plant: Callable[[Block], Block]
    everywhere: bool = False  # a convention is wrong in every block, and a weight in one


def setting(name: str, part: str, **changes: object) -> Fault:
    return Fault(name, part, lambda block: dataclasses.replace(block, **changes), everywhere=True)


def scrambled(weight: str, part: str) -> Fault:
    def plant(block: Block) -> Block:
        w = block.weights[weight]
        return block.having(**{weight: w.transpose(0, 1).reshape(w.shape) if w.shape[1] > 1 else w.mT})

    return Fault(f"{weight} transposed", part, plant)


def lost(weight: str, part: str, value: float = 0) -> Fault:
    return Fault(f"{weight} lost", part, lambda x: x.having(**{weight: torch.full_like(x.weights[weight], value)}))


def swapped(first: str, second: str, part: str) -> Fault:
    def plant(block: Block) -> Block:
        return block.having(**{first: block.weights[second], second: block.weights[first]})

    return Fault(f"{first} and {second} swapped", part, plant)


def flipped(weight: str, part: str) -> Fault:
    return Fault(f"{weight} flipped", part, lambda x: x.having(**{weight: x.weights[weight].flip(-1, -2)}))
