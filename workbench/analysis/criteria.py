"""What the user says matters in a port's outputs: a tolerance for each, a PCC, or a metric of their own."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from workbench.backends.adapter import Arrays
from workbench.core import tolerances
from workbench.core.check import Check
from workbench.core.errors import WorkbenchError, nearest, one_line

Tolerance = float | Mapping[Any, float] | None
Metric = Callable[[Any, Any], Any]  # from the port's outputs and the reference's: whether they pass, or their error
METRIC = "metric"  # its name among the outputs


@dataclasses.dataclass(frozen=True)
class Criteria:
    tolerance: Tolerance = None
    pcc: float | None = None
    metric: Metric | None = None
    bound: float | None = None  # a policy's tolerance, which bounds the outputs and leaves the layers to be judged
    slack: float = 1  # multiplies each limit that the format gives

    def __post_init__(self) -> None:
        given = self.tolerance.values() if isinstance(self.tolerance, Mapping) else [self.tolerance]
        for value in given:
            if value is not None and not (isinstance(value, numbers.Real) and float(value) > 0):
                raise WorkbenchError(f"tolerance is {value!r}, and must be over 0")
        if self.pcc is not None and not (isinstance(self.pcc, numbers.Real) and 0 < self.pcc <= 1):
            raise WorkbenchError(f"pcc is {self.pcc!r}, and must be over 0 and at most 1")
        if not (isinstance(self.slack, numbers.Real) and self.slack > 0):
            raise WorkbenchError(f"slack is {self.slack!r}, and must be over 0")
        if self.metric is not None and not callable(self.metric):
            raise WorkbenchError("metric must be a function of the port's outputs and the reference's")
        if self.metric and isinstance(self.tolerance, Mapping):
            raise WorkbenchError("a metric judges all the outputs together, so its tolerance is one number")

    @property
    def are_stated(self) -> bool:
        """Tell whether the user has said what matters, which then decides alone."""
        return (self.tolerance, self.pcc, self.metric) != (None, None, None)

    def require_known(self, outputs: Collection[str]) -> None:
        for key in self.tolerance if isinstance(self.tolerance, Mapping) else ():
            if not any(_covers(key, name) for name in outputs):
                known = [name or "output" for name in outputs]
                raise WorkbenchError(f"tolerance names {key}, which is no output: {nearest(key, known)}")

    def leaves_out(self, output: str) -> bool:
        """Tell whether the user has named the outputs that matter, and this is none of them."""
        return bool(self.metric) or (isinstance(self.tolerance, Mapping) and self.tolerance_of(output) is None)

    def tolerance_of(self, output: str) -> float | None:
        """Return the stated limit of an output's relative L2 error. A name also covers the outputs inside it."""
        if not isinstance(self.tolerance, Mapping):
            return self.tolerance
        keys = [key for key in self.tolerance if _covers(key, output)]
        return self.tolerance[max(keys, key=lambda key: len(str(key)))] if keys else None

    @property
    def noise_at_pcc(self) -> float:
        """The relative error of the noise that `pcc` allows. PCC sees no scale, so the error is held to it."""
        return min(math.sqrt(self.pcc**-2 - 1), tolerances.MOST) if self.pcc else 0.0

    def with_pcc(self, check: Check) -> Check:
        """Fail a check that is under `pcc`. A constant has none, and is judged by its error alone."""
        if self.pcc is None or check.pcc is None or check.pcc >= self.pcc or not check.max_abs:
            return check
        return dataclasses.replace(check, passed=False, reason=f"PCC {check.pcc:.6f} is under {self.pcc:g}")

    def by_metric(self, found: Arrays, expected: Arrays) -> Check:
        """Call the metric: on two arrays where there is one output, and otherwise on two dicts of them."""
        assert self.metric
        given = [next(iter(x.values())) if len(expected) == 1 else dict(x) for x in (found, expected)]
        answer = self.metric(*given)
        if isinstance(answer, Check):
            return answer
        value = np.asarray(answer)
        if value.size != 1 or value.dtype.kind not in "biuf":
            raise WorkbenchError(f"metric must return True, False or an error, and not {one_line(repr(answer), 60)}")
        if value.dtype.kind == "b":
            return Check(bool(value), "" if value else "it returned False")
        if not isinstance(self.tolerance, numbers.Real):
            raise WorkbenchError(f"metric returned the error {value.item():.3g}, so give tolerance, its limit")
        passed = bool(value <= self.tolerance)
        return Check(passed, "" if passed else f"its error {value.item():.3g} is over {self.tolerance:.3g}")


def _covers(key: Any, output: str) -> bool:
    return f"{output or 'output'}.".replace("->", ".").startswith(f"{key}.".replace("->", "."))
