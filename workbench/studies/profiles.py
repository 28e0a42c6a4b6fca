"""What the records of the denoise and Pi0.5 keep of a profile. Their networks have no modules."""

from workbench.analysis.profile import Profile
from workbench.core import display
from workbench.core.record import Row
from workbench.profiles import tables

GAPS = "gaps between kernels"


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
