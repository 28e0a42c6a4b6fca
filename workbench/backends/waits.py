"""Where a model makes the host wait for the device. No CUDA graph can hold such a call."""

import contextlib
import re
from collections.abc import Iterator

from workbench.core.errors import require
from workbench.core.work import Work

# The ops, in torch and in ONNX, whose value or size the host must read.
OPS = re.compile(
    r"_local_scalar_dense|equal|nonzero|masked_select|_?unique\w*|NonZero|NonMaxSuppression|Compress|Unique"
)


@contextlib.contextmanager
def watching(framework: str) -> Iterator[list[str]]:
    """Give a list that gains the source line of each wait. Only torch code can be watched."""
    if framework != "torch":
        yield []
        return
    with require("workbench.backends.torch.waits", "torch").Waits() as watch:
        yield watch.lines


def of(work: Work) -> list[str]:
    """Return the waits that a count names, or else those that its ops show."""
    shown = (" in ".join(filter(None, (cost.op, cost.name))) for cost in work.costs if OPS.fullmatch(cost.op))
    return list(dict.fromkeys(work.waits or shown))
