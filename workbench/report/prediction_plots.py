"""A prediction's plot."""

from workbench.analysis.predict import Prediction
from workbench.core import wording
from workbench.report import plots


@plots.styled
def against_deadline(result: Prediction) -> plots.Plot | None:
    """Draw the two floors and the expected range, against the deadline."""
    floor = result.floor
    if not floor.ms:
        return None
    spans = {
        f"memory floor\n{wording.ms(floor.memory_ms)}": (0.0, floor.memory_ms),
        f"compute floor\n{wording.ms(floor.compute_ms)}": (0.0, floor.compute_ms),
    }
    if result.expected_ms:
        spans[f"expected\n{wording.ms_range(result.expected_ms)}"] = result.expected_ms
    starts, ends = zip(*spans.values(), strict=True)
    widths = [end - start for start, end in spans.values()]

    fig, ax = plots.figure(height=1.4 + 0.5 * len(spans), width=plots.NARROW)
    ax.barh(list(spans), widths, 0.55, starts, color=[plots.GREY, plots.GREY, plots.SKY][: len(spans)])
    right = max(ends)
    if deadline := result.deadline_ms:
        label = f"deadline: {wording.ms(deadline)}, for {result.hz:g} Hz"
        if deadline > 10 * right:  # the bars would vanish beside it
            label += ", far to the right"
        else:
            right = max(right, deadline)
        ax.axvline(deadline, color=plots.RED, linewidth=2, label=label)
        fig.legend(loc="outside lower center")
    ax.set(xlim=(0, 1.05 * right), xlabel="ms", title=f"Predicted time on\n{result.card.name}")
    ax.invert_yaxis()
    ax.grid(axis="y", visible=False)
    return fig
