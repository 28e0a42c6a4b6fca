"""The notebook's steps that are more than one call of the core."""

from collections.abc import Sequence

import numpy as np

from workbench import arrays, counting
from workbench.accuracy import Check, check_close
from workbench.devices.torch_session import float32_precision
from workbench.session import Session
from workbench.studies.your_model.subject import Subject
from workbench.trace import Trace
from workbench.work import Work


def count(subject: Subject) -> Work:
    return counting.count(subject.module, *subject.args, **subject.kwargs)


def capture(session: Session, subject: Subject) -> Trace:
    with float32_precision("float32"):
        return session.capture(subject, subject.args, subject.kwargs)


def outputs(trace: Trace, subject: Subject) -> list[np.ndarray]:
    return [arrays.to_numpy(x) for x in arrays.tensors(trace.replay(subject.args, subject.kwargs))]


def check_outputs(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float) -> Check | None:
    """That of the worst output; None if there is none. Of integers, such as labels, a share of `tolerance` may flip."""
    if len(actual) != len(expected):
        return Check(False, f"it gives {len(actual)} tensors, and the reference {len(expected)}")
    checks = []
    for found, wanted in zip(actual, expected, strict=True):
        if not wanted.size:
            continue
        if wanted.dtype.kind in "fc" or found.shape != wanted.shape:
            checks.append(check_close(found, wanted, tolerance))
        else:
            flips = float(np.mean(found != wanted))
            checks.append(Check(flips <= tolerance, f"{flips:.1%} of an integer output differs"))
    return max(checks, key=lambda check: (not check.passed, check.rel_l2 or 0), default=None)
