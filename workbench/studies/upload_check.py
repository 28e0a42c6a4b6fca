"""Does a port read the weights that its plan says? Every byte count and floor of a run rests on that plan."""

import math
import re

from workbench.core import arrays, wording
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.session import Session
from workbench.core.trace import Trace
from workbench.core.work import Work

TOLERANCE = 0.02
ATTENTION = re.compile("attention|SDPA", re.IGNORECASE)
CASTS = ("_to_copy", "Typecast", "Cast", "DequantizeLinear")


def against_plan(trace: Trace, planned: Work) -> RunWarning | None:
    """Count the trace's function on shapes, and set the weights that it reads against those of `planned`.

    A function also holds masks and the results of earlier stages, which no plan lists. So it has too few bytes if
    all that it reads is under the plan, and too many if its matrices alone are over it.
    """
    if getattr(trace, "adopted", False):  # its function only starts a replay
        return RunWarning("plan_unchecked", "the port captured its own trace, so its upload plan was not checked")
    session = trace.session
    assert isinstance(session, Session)
    try:
        counted = session.count(trace.fn, *trace.inputs)
    except WorkbenchError as error:
        return RunWarning("plan_unchecked", f"the port's upload plan could not be checked: {error}")

    plan_bytes = planned.stored_bytes
    distinct_bytes = _distinct_bytes(counted, session)
    matrix_bytes = _matrix_bytes(counted, session) - _cached_bytes(counted, trace, session)
    if matrix_bytes > plan_bytes * (1 + TOLERANCE):
        return _differs(f"at least {wording.size(matrix_bytes)}", plan_bytes)
    if distinct_bytes >= plan_bytes * (1 - TOLERANCE):
        return None
    if counted.uncounted:
        unseen = wording.some(counted.uncounted)
        return RunWarning("plan_unchecked", f"the port's upload plan could not be checked, as it runs {unseen}")
    return _differs(f"at most {wording.size(distinct_bytes)}", plan_bytes)


def _distinct_bytes(counted: Work, session: Session) -> int:
    """ttnn's count charges a weight at each read, and the others at the first."""
    return counted.stored_bytes if session.device.kind == "tt" else counted.total_bytes


def _matrix_bytes(counted: Work, session: Session) -> int:
    matmuls = [cost for cost in counted.costs if cost.flops and not ATTENTION.search(cost.op)]
    casts = [cost for cost in counted.costs if cost.op in CASTS]
    return _distinct_bytes(Work(matmuls + casts), session)


def _cached_bytes(counted: Work, trace: Trace, session: Session) -> int:
    """Attention that is written as plain matmuls takes an earlier stage's keys and values as matrices."""
    if any(ATTENTION.search(cost.op) for cost in counted.costs):
        return 0
    earlier = [y for other in session.traces if other is not trace for y in arrays.tensors(other.outputs)]
    return sum(getattr(y, "nbytes", 4 * math.prod(tuple(y.shape))) for y in earlier)


def _differs(found: str, plan_bytes: int) -> RunWarning:
    text = (
        f"the port's trace reads {found} of distinct weights, and its upload plan says {wording.size(plan_bytes)}: "
        "the bytes and floors follow the plan, so correct its shapes and formats"
    )
    return RunWarning("plan_differs", text)
