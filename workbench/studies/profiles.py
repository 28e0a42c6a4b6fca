"""What the denoise and Pi0.5 share of profiling: their networks have no modules, and their records keep a summary."""

from workbench.analysis.profile import Profile, profile
from workbench.core import display
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.record import Row
from workbench.core.trace import Trace
from workbench.core.work import Work
from workbench.profiles import tables

GAPS = "gaps between kernels"


def attempt(trace: Trace, work: Work, name: str) -> Profile | str:
    """Profile a trace, or say why that cannot be done. A run that has its times does not fail for want of a profile."""
    try:
        return profile(trace, work=work, name=name, passes=3)
    except (WorkbenchError, RuntimeError) as error:
        return one_line(str(error), 200)


def breakdown(found: Profile) -> Row:
    """Return a record's `summary.breakdown`: the time by the model's matrices and by op class, most to gain first."""
    ops = found.ops
    if "matrix" in ops:
        ops = ops.assign(op_class=ops.matrix.fillna(ops.op_class))
    sums = tables.summed(ops, "op_class").rename(columns={"ops": "kernels", "device_ms": "ms"})
    classes = display.records(sums[["op_class", "kernels", "ms", "floor_ms", "gain_ms"]])
    if not found.timeline.captured:
        idle_ms = found.span_ms - found.busy_ms
        classes.append({"op_class": GAPS, "kernels": 0, "ms": idle_ms, "floor_ms": 0.0, "gain_ms": idle_ms})
    classes.sort(key=lambda row: -(row["gain_ms"] or 0))
    about = {"subject": found.about.model, "source": found.timeline.measured_by}
    return about | {"classes": classes, "advice": display.records(found.advice)}


def stored(view: object) -> object:
    """Return what a record keeps of a profile, or of the reason why there is none."""
    if isinstance(view, Profile):
        return breakdown(view)
    return None if isinstance(view, str) else view
