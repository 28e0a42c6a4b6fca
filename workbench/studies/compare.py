"""The parameters and the plot of notebooks/compare.ipynb."""

import dataclasses
from pathlib import Path
from typing import Annotated

import pydantic

from workbench import display, parameters, plots
from workbench.errors import WorkbenchError
from workbench.parameters import ExistingPath
from workbench.record import Record, Row, time_ms
from workbench.results import runs
from workbench.results.compare import Verdict, identity
from workbench.run import Run

COLOURS = {"faster": plots.BLUE, "slower": plots.RED, "same": plots.GREY, "ambiguous": plots.ORANGE}
MOST_ROWS = 40


class Params(parameters.Params):
    study = "compare"
    row_key = ("row",)

    a: ExistingPath | None
    b: ExistingPath | None
    min_effect: Annotated[float, pydantic.Field(ge=0, lt=1)]
    fail_on_regression: bool


def sides(run: Run[Params]) -> tuple[Path, Path]:
    """By default, the newest run that has an earlier one to be compared with, and that one."""
    p = run.params
    run.record["weights"] = None
    if p.a and p.b:
        return p.a, p.b
    if not (p.a or p.b):
        found = runs.read_all(p.out or runs.default_root(), run.warn)
        timed = [(folder, identity(r)) for folder, r in found if any(map(time_ms, r["rows"]))]
        for _, work in reversed(timed):
            if len(same := [folder for folder, other in timed if other == work]) > 1:
                return same[-2], same[-1]
    raise WorkbenchError("give the two runs to compare as a and b")


def side_table(a: Record, b: Record) -> display.Table:
    def facts(run: Record) -> Row:
        named = {name: run.get(name) for name in ("study", "id", "implementation", "weights")}
        place = {"device": run["device"].get("name"), "commit": run.get("environment", {}).get("commit")}
        return named | run.get("params", {}) | place

    before, after = facts(a), facts(b)
    shown = [k for k in before | after if k in ("study", "device", "implementation") or before.get(k) != after.get(k)]
    return display.table({"": k, "A": display.number(before.get(k)), "B": display.number(after.get(k))} for k in shown)


def row(verdict: Verdict, fail_on_regression: bool) -> Row:
    failing = {"status": "wrong", "reason": verdict.reason or "it is slower"}
    return dataclasses.asdict(verdict) | (failing if fail_on_regression and verdict.regression else {})


@plots.styled
def ratios(verdicts: list[Verdict], min_effect: float) -> plots.Plot | None:
    timed = [(v, v.ratio, v.low, v.high) for v in verdicts if v.ratio and v.low and v.high]
    largest = sorted(timed, key=lambda item: max(item[1], 1 / item[1]))[-MOST_ROWS:]
    shown = [item for item in timed if item in largest]
    if not shown:
        return None
    fig, ax = plots.figure(height=1.4 + 0.26 * len(shown))
    ax.axvspan(1 / (1 + min_effect), 1 + min_effect, color=plots.GREY, alpha=0.15, linewidth=0)
    ax.axvline(1, color="black", linewidth=0.8)
    for y, (v, ratio, low, high) in enumerate(shown):
        ax.errorbar(
            ratio, y, xerr=[[max(ratio - low, 0)], [max(high - ratio, 0)]], fmt="o", color=COLOURS[v.verdict], capsize=3
        )
    ax.set_yticks(range(len(shown)), [f"{v.row}: {v.verdict}" for v, *_ in shown])
    ax.set(
        ylim=(len(shown) - 0.4, -0.6),
        xlabel="B's time over A's, with its interval; a change within the band does not count",
    )
    ax.set_title("Each row's change" if len(shown) == len(timed) else f"The {len(shown)} largest changes")
    return fig
