"""A comparison in words: its finding, lines for a terminal, and Markdown for a pull request."""

import collections

from workbench.core import display, wording
from workbench.core.interleave import MIN_PROCESSES
from workbench.core.record import Record, Row
from workbench.report import answers, comparable, compare, headline
from workbench.report.answers import Answer
from workbench.report.compare import Verdict

MOST_ROWS = 60  # of a Markdown table
SAME_COMMIT = "Both ran the same commit, so look to the host for the cause."
SPEEDS = {"same": "as fast as before", "ambiguous": "not clearly faster or slower"}


def finding_of(a: Record, b: Record, verdicts: list[Verdict], outputs: list[Answer]) -> str:
    """Say what became of the model under test, whose verdict is the first; then of its answers and the other rows."""
    tested, *others = verdicts or [Verdict(compare.WHOLE_RUN, "not comparable", reason="no row has a time")]
    lead = lead_of(_name(a, b, tested), tested)
    if any(output.verdict == "changed" for output in outputs):
        lead += ", but its outputs have changed"
    parts = [f"{lead}.", answers.sentence(outputs), _others(others)]
    if tested.verdict == "same" and tested.ratio is None:
        parts.append("The two policies ran in one format, so the timed work was the same.")
        changed = [verdict for verdict in verdicts if verdict.accuracy and not verdict.a_ms]
        parts += [f"Emulated, {verdict.accuracy.partition(', ')[0]}." for verdict in changed[-1:]]
    if tested.verdict in ("slower", "faster") and compare.is_same_commit(a, b):
        parts.insert(1, SAME_COMMIT)
    if any(verdict.too_few for verdict in verdicts):
        parts.append(
            f"This is provisional, since under {MIN_PROCESSES} rounds a side are too few to gate on: "
            f"use rounds={MIN_PROCESSES}, or workbench gate."
        )
    if tested.least_seen:
        parts.append(f"The least slowdown that would fail the gate is {tested.least_seen:.0%}.")
    if None in (a["implementation"], b["implementation"]) and not comparable.obstacles(a, b):
        parts.append("One side names no implementation or card; they are assumed to match.")
    return " ".join(filter(None, parts))


def _name(a: Record, b: Record, tested: Verdict) -> str:
    model = headline.model_of(b) or headline.model_of(a)
    if tested.row == compare.WHOLE_RUN:
        return model or "The run"
    return f"{model} ({tested.row})" if model and model not in tested.row else tested.row


def lead_of(name: str, verdict: Verdict) -> str:
    """Give a row's verdict, its two times, and whether it is right."""
    before, after = (wording.ms(ms) if ms else "no time" for ms in (verdict.a_ms, verdict.b_ms))
    times = f"{before} to {after}"
    if verdict.verdict == "not comparable":
        state = f"is {verdict.result}, and cannot" if verdict.result else "cannot"
        return f"{name} {state} be compared in speed ({verdict.reason}): {times}"
    if verdict.ratio:
        times += f", a ratio of {_ratio(verdict)}"
    speed = SPEEDS.get(verdict.verdict, verdict.verdict)
    if verdict.too_few and verdict.verdict in ("slower", "faster"):
        speed = f"provisionally {speed}"
    if verdict.result:
        return f"{name} is {speed}, and is {verdict.result}: {times}"
    return f"{name} is {speed}: {times}; it was not checked"


def _others(verdicts: list[Verdict]) -> str:
    """Name the other rows by their state, with those that fail the gate first."""
    names = collections.defaultdict(list)
    for verdict in sorted(verdicts, key=lambda verdict: not verdict.failure):
        kind = (
            f"{state(verdict)} ({verdict.reason})" if verdict.unjudged and not verdict.newly_wrong else state(verdict)
        )
        names[kind].append(verdict.row)
    groups = [f"{wording.some(rows, 3)} {'are' if rows[1:] else 'is'} {kind}" for kind, rows in names.items()]
    return f"Other rows: {'; '.join(groups)}." if groups else ""


def state(verdict: Verdict) -> str:
    if verdict.newly_wrong:
        return verdict.result
    if verdict.lost:
        return "no longer run"
    if not (verdict.a_ms or verdict.b_ms or verdict.failure):
        return "untimed"
    return f"{verdict.verdict} (provisional)" if verdict.too_few else verdict.verdict


def _ratio(verdict: Verdict) -> str | None:
    if verdict.ratio is None:
        return None
    if verdict.low == verdict.high:
        return f"{verdict.ratio:.3f}"
    return f"{verdict.ratio:.3f} ({verdict.low:.3f} to {verdict.high:.3f})"


def table(verdicts: list[Verdict]) -> list[Row]:
    """List the model under test, and then the rows that fail the gate, and then the rest."""
    others = sorted(verdicts[1:], key=lambda verdict: (not verdict.failure, verdict.verdict == "same"))
    return [
        {
            "Row": verdict.row,
            "Verdict": state(verdict),
            "B over A": _ratio(verdict),
            "A, ms": verdict.a_ms,
            "B, ms": verdict.b_ms,
            "Result": verdict.result or None,
            "Notes": "; ".join(filter(None, [verdict.reason, verdict.work, verdict.accuracy])) or None,
        }
        for verdict in [*verdicts[:1], *others]
    ]


def describe(verdict: Verdict) -> str:
    times = ""
    if verdict.a_ms and verdict.b_ms:
        times = f"{wording.ms(verdict.a_ms)} to {wording.ms(verdict.b_ms)}"
    if verdict.ratio:
        times += f", ratio {_ratio(verdict)}"
    if verdict.least_seen:
        times += f", sees {verdict.least_seen:.0%} or more"
    parts = [state(verdict), verdict.result, verdict.reason, times, verdict.work, verdict.accuracy]
    return "  ".join(dict.fromkeys(filter(None, parts)))


def lines(finding: str, verdicts: list[Verdict], outputs: list[Answer]) -> str:
    described = [(verdict.row, describe(verdict)) for verdict in verdicts]
    described += [(f"outputs of {answer.label}", f"{answer.verdict}  {answer.reason}") for answer in outputs]
    width = max((len(label) for label, _ in described), default=0)
    return "\n".join([finding, *(f"{label:<{width}}  {text}" for label, text in described)])


def markdown(finding: str, verdicts: list[Verdict], outputs: list[Answer]) -> str:
    first, rest = map(display.markdown_text, headline.lead(finding))
    blocks = [f"**{first}** {rest}".strip()]
    if verdicts:
        blocks.append(display.markdown_table(table(verdicts)[:MOST_ROWS]))
    if len(verdicts) > MOST_ROWS:
        blocks.append(f"These are the first {MOST_ROWS} of {len(verdicts):,} rows.")
    if outputs:
        blocks.append(
            display.markdown_table([{"Outputs": x.label, "Verdict": x.verdict, "Notes": x.reason} for x in outputs])
        )
    return "\n\n".join(blocks) + "\n"
