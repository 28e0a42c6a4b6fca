"""Run two versions in turns, and exit 1 if the new one is slower or gives other answers, or 3 if that is unsettled."""

import argparse
import sys
from collections.abc import Sequence

from workbench.core import wording
from workbench.core.errors import WorkbenchError
from workbench.runner import gate

UNSETTLED = 3  # the exit status; argparse has 2


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("workbench gate", description=__doc__)
    add = parser.add_argument
    add("before", help="path/to/file.py:factory, giving a model and its inputs; or an ONNX file")
    add("after", help="the same, for the new version")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:1")
    add("--dtype", help="the format to put both in; by default each keeps its own")
    add("--budget-s", type=float, default=300, help="the time after which no round is begun (300)")
    add("--min-effect", type=float, default=0.05, help="the least change in time that counts (0.05)")
    add("--tolerance", type=float, help="the least relative L2 change in an output that counts (by its format)")
    add("--allow-change", action="store_true", help="pass even if the answers have changed")
    args = parser.parse_args(words)
    for flag, value in (("--min-effect", args.min_effect), ("--tolerance", args.tolerance or 0)):
        if not 0 <= value < 1:
            raise WorkbenchError(f"{flag} {value:g} is not a fraction: 0.05 is 5%")
    limits = {"budget_s": args.budget_s, "min_effect": args.min_effect, "tolerance": args.tolerance}
    outcome = gate.gate_models(args.before, args.after, args.device, args.dtype, **limits)
    print(outcome.sentence(), f"Each version had {wording.plural(gate.threads(), 'CPU thread')} (OMP_NUM_THREADS).")
    failures = {
        "the answers have changed": outcome.answer.verdict != "unchanged" and not args.allow_change,
        "it is slower": outcome.verdict == "slower",
    }
    for failure in filter(failures.get, failures):
        print(f"the gate fails: {failure}", file=sys.stderr)
    if any(failures.values()):
        return 1
    if outcome.verdict == "unsettled":
        print("the gate is unsettled: raise --budget-s, or stop other work on this host", file=sys.stderr)
        return UNSETTLED
    return 0
