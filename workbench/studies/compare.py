"""The parameters and the plot of notebooks/compare.ipynb."""

import dataclasses
from typing import Annotated

import pydantic

from workbench.core import display, wording
from workbench.core.host import provenance
from workbench.core.host.settings import AnyPath
from workbench.core.record import Record, Row
from workbench.report import answers, compare, compare_text, headline, plots, runs
from workbench.report import sides as choosing
from workbench.report.answers import Answer
from workbench.report.compare import Verdict
from workbench.runner import parameters
from workbench.runner.run import Run

COLOURS = {"faster": plots.BLUE, "slower": plots.RED, "same": plots.GREY, "ambiguous": plots.ORANGE}
MOST_ROWS = 40
ALWAYS_SHOWN = ("study", "device", "implementation", "commit")
Fraction = Annotated[float, pydantic.Field(ge=0, lt=1)]

compare_times = compare.compare
compare_outputs = answers.compare
time_table = compare_text.table


class Params(parameters.Params):
    study = "compare"
    row_key = ("row",)

    a: AnyPath | None
    b: AnyPath | None
    min_effect: Fraction
    fail_on_regression: bool
    tolerance: Fraction | None = None
    fail_on_change: bool = False


def sides(run: Run[Params]) -> tuple[Record, Record]:
    """Read the runs that `a` and `b` name, or their defaults. The record then names both, and B's model."""
    p = run.params
    roots = [root for root in (p.out, runs.default_root()) if root is not None]
    measured = [root for root in roots if any(folder.parent.name != "compare" for folder in runs.folders(root))]
    a, b = choosing.choose(p.a, p.b, (measured or roots)[0])
    after = compare.read(b)
    run.record["params"] |= {"a": provenance.from_root(a), "b": provenance.from_root(b)}
    run.record |= {name: after[name] for name in ("implementation", "weights")}
    run.summary["model"] = headline.model_of(after) or None
    run.save()
    return compare.read(a), after


def side_table(a: Record, b: Record) -> display.Table:
    def facts(run: Record) -> Row:
        named = {name: run.get(name) for name in ("study", "id", "implementation", "weights")}
        place = {"device": run["device"].get("name"), "commit": provenance.commit_of(run)}
        named["implementation"] = wording.who(run)
        return named | run.get("params", {}) | place

    before = facts(a)
    after = facts(b)
    shown = [k for k in before | after if k in ALWAYS_SHOWN or before.get(k) != after.get(k)]
    return display.table({"": k, "A": display.number(before.get(k)), "B": display.number(after.get(k))} for k in shown)


def row(verdict: Verdict, fail_on_regression: bool) -> Row:
    fields = dataclasses.asdict(verdict)
    if fail_on_regression and verdict.failure:
        fields |= {"status": "wrong" if verdict.regression else "undecided", "reason": verdict.failure}
    return fields


def answer_rows(outputs: list[Answer], fail_on_change: bool) -> list[Row]:
    rows = [{"row": f"outputs of {x.label}", "verdict": x.verdict, "reason": x.reason} for x in outputs]
    if fail_on_change and not rows:
        rows = [{"row": "outputs", "verdict": "not comparable", "reason": answers.failure(outputs) or ""}]
    for fields in rows:
        if fail_on_change and fields["verdict"] != "unchanged":
            fields["status"] = "wrong"
    return rows


def finish(run: Run[Params], before: Record, after: Record, verdicts: list[Verdict], outputs: list[Answer]) -> str:
    """Record the verdicts, write comparison.md and end the run. If it has ended, only say its finding again."""
    if run.record.get("finished"):
        return display.Note(run.record["finding"])
    p = run.params
    run.add_rows(
        [*(row(verdict, p.fail_on_regression) for verdict in verdicts), *answer_rows(outputs, p.fail_on_change)]
    )
    finding = compare_text.finding_of(before, after, verdicts, outputs)
    run.write_file("comparison.md", compare_text.markdown(finding, verdicts, outputs))
    return run.finish(finding, regressions=sum(verdict.regression for verdict in verdicts))


@plots.styled
def ratios(verdicts: list[Verdict], min_effect: float) -> plots.Plot | None:
    timed = [(v, v.ratio, v.low, v.high) for v in verdicts if v.ratio and v.low and v.high]
    largest = sorted(timed, key=lambda item: max(item[1], 1 / item[1]))[-MOST_ROWS:]
    shown = [item for item in timed if item in largest]
    if not shown:
        return None
    fig, ax = plots.figure(height=1.4 + 0.55 * len(shown), width=plots.NARROW)
    ax.axvspan(1 / (1 + min_effect), 1 + min_effect, color=plots.GREY, alpha=0.15, linewidth=0)
    ax.axvline(1, color="black", linewidth=0.8)
    for y, (v, ratio, low, high) in enumerate(shown):
        ax.errorbar(
            ratio, y, xerr=[[max(ratio - low, 0)], [max(high - ratio, 0)]], fmt="o", color=COLOURS[v.verdict], capsize=3
        )
    ax.set_yticks(range(len(shown)), [f"{plots.wrapped(v.row)}\n{compare_text.state(v)}" for v, *_ in shown])
    ax.set(
        ylim=(len(shown) - 0.4, -0.6),
        xlabel="B's time over A's\n(the band is too small to count)",
    )
    ax.set_title("Each row's change" if len(shown) == len(timed) else f"The {len(shown)} largest changes")
    return fig
