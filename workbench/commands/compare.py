"""Give each row of run B a verdict against run A."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.results import compare


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("workbench compare", description=__doc__)
    parser.add_argument("a", type=Path, help="before: a run folder, a record.json, or the original denoise's JSON")
    parser.add_argument("b", type=Path, help="after")
    parser.add_argument(
        "--min-effect", type=float, default=compare.MIN_EFFECT, help="the least change that counts (0.05)"
    )
    parser.add_argument("--fail-on-regression", action="store_true", help="exit 1 if a row is slower or newly wrong")
    parser.add_argument("--json", action="store_true", help="print the verdicts as JSON")
    args = parser.parse_args(words)
    if not 0 <= args.min_effect < 1:
        raise WorkbenchError(f"--min-effect {args.min_effect:g} is not a fraction: 0.05 is 5%")
    a, b = compare.read(args.a.expanduser()), compare.read(args.b.expanduser())
    verdicts = compare.compare(a, b, args.min_effect)
    if args.json:
        print(json.dumps([dataclasses.asdict(verdict) for verdict in verdicts], indent=1))
    else:
        width = max((len(verdict.row) for verdict in verdicts), default=0)
        print(
            *(f"{verdict.row:<{width}}  {describe(verdict)}" for verdict in verdicts),
            compare.sentence(a, b, verdicts),
            sep="\n",
        )
    if args.fail_on_regression and not any(verdict.ratio for verdict in verdicts):
        print("warning: no time was compared", file=sys.stderr)
    return int(args.fail_on_regression and any(verdict.regression for verdict in verdicts))


def describe(v: compare.Verdict) -> str:
    parts = [f"{v.verdict}{' (provisional)' * v.provisional}", "newly wrong" * v.newly_wrong, v.reason]
    if v.ratio:
        parts.append(f"{v.a_ms:.4g} ms to {v.b_ms:.4g} ms, ratio {v.ratio:.3f} ({v.low:.3f} to {v.high:.3f})")
    return "  ".join(filter(None, [*parts, v.accuracy]))
