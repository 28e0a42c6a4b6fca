"""What Tenstorrent's matrix unit keeps of a matmul's operands at each math fidelity.

Its multipliers take 5 significant bits of the second operand (the weights) and 7 of the first. LoFi makes one pass,
over the leading bits of both. HiFi2 adds the rest of the second operand, and HiFi3 the rest of the first, after which
only the product of the two rests is missing, which is under bf16's rounding. Of a float32, no pass takes more than 11
bits of the first operand and 10 of the second (tt-isa-documentation, SrcASrcB.md).
"""

from collections.abc import Iterable

import numpy as np

from workbench.core.host import settings
from workbench.core.roofline import FIDELITY_PASSES

ALL = 24
# fidelity: the significant bits that are used of the first operand, and of the second
BITS = {"LoFi": (7, 5), "HiFi2": (7, 10), "HiFi3": (11, 10), "HiFi4": (11, 10)}
ERROR = {"LoFi": 0.026, "HiFi2": 0.004, "HiFi3": 0.001, "HiFi4": 0.001}  # that it adds to a matmul of Gaussian values


def canonical(fidelity: object) -> str:
    """Take a fidelity by its name, or as a `ttnn.MathFidelity`."""
    return settings.match(str(fidelity).rpartition(".")[2], BITS)


def lowest(fidelities: Iterable[str | None]) -> str | None:
    return min(filter(None, fidelities), key=FIDELITY_PASSES.__getitem__, default=None)


def mask(bits: int) -> int:
    """Return the int32 that keeps a float32's sign, exponent and leading significant bits."""
    return -1 << (ALL - bits)


def truncated(x: np.ndarray, bits: int) -> np.ndarray:
    return (np.ascontiguousarray(x, np.float32).view(np.int32) & mask(bits)).view(np.float32)
