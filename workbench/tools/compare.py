"""Give each row of run B a verdict against run A, and say whether the answers changed."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from workbench.core.errors import WorkbenchError
from workbench.report import answers, compare, compare_text, runs, sides


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("workbench compare", description=__doc__)
    add = parser.add_argument
    add("a", type=Path, nargs="?", help="before: a run's folder, id or report; by default the last one like b")
    add("b", type=Path, nargs="?", help="after; by default the newest run")
    add("--runs", type=Path, help="the folder in which ids and defaults are looked up (outputs/)")
    add("--min-effect", type=float, default=compare.MIN_EFFECT, help="the least change in time that counts (0.05)")
    add("--tolerance", type=float, help="the least relative L2 change in an output that counts (by its format)")
    add("--fail-on-regression", action="store_true", help="exit 1 if a row is slower, newly wrong, or not judged")
    add("--fail-on-change", action="store_true", help="exit 1 if the outputs changed, or cannot be compared")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the verdicts as JSON")
    form.add_argument("--markdown", action="store_true", help="print the verdict and its table for a pull request")
    return parser


def main(words: Sequence[str]) -> int:
    args = _parser().parse_args(words)
    for flag, value in (("--min-effect", args.min_effect), ("--tolerance", args.tolerance or 0)):
        if not 0 <= value < 1:
            raise WorkbenchError(f"{flag} {value:g} is not a fraction: 0.05 is 5%")
    paths = sides.choose(args.a, args.b, (args.runs or runs.default_root()).expanduser())
    if args.b is None:
        print(f"A is {paths[0]}, and B is {paths[1]}", file=sys.stderr)
    a, b = map(compare.read, paths)
    verdicts = compare.compare(a, b, args.min_effect)
    outputs = answers.compare(a, b, args.tolerance)
    finding = compare_text.finding_of(a, b, verdicts, outputs)

    if args.json:
        changed = [x for x in outputs if x.verdict != "unchanged"]
        listed = verdicts + [compare.Verdict(f"outputs of {x.label}", x.verdict, reason=x.reason) for x in changed]
        print(json.dumps([dataclasses.asdict(verdict) for verdict in listed], indent=1))
    elif args.markdown:
        print(compare_text.markdown(finding, verdicts, outputs), end="")
    else:
        print(compare_text.lines(finding, verdicts, outputs))

    failures = []
    if args.fail_on_change:
        failures.append(answers.failure(outputs))
    if args.fail_on_regression:
        failures.append(compare.failure(verdicts))
    for failure in filter(None, failures):
        print(f"the gate fails: {failure}", file=sys.stderr)
    return int(any(failures))
