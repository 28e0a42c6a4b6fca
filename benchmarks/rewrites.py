"""Check ports that were written again, with no names and no taps, with and without planted faults.

    python benchmarks/rewrites.py [--half unseen] [--models llama] [--out FOLDER]

Each cell is a line of FOLDER/cells.jsonl. It needs transformers and JAX, and downloads nothing.
"""

import argparse
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from zoo.rewrites import pairs

import workbench as wb
from workbench.analysis import verdict
from workbench.core.errors import one_line

DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16}
Cell = dict[str, Any]


def error_of(pair: pairs.Pair, port: Any) -> float:
    """Compare a port's output with the model's, with no help from the check."""
    is_jax = "jax" in type(port).__module__
    found = port(*(x.numpy() if is_jax else x for x in pair.inputs))
    return wb.check_close(found, pair.model(*pair.inputs), float("inf")).rel_l2


def run_pair(make: Callable[[], pairs.Pair], dtypes: Sequence[str], faults: slice = slice(None)) -> Iterator[Cell]:
    torch.manual_seed(0)
    pair = make()
    for fault in [None, *pair.faults[faults]]:
        moved = error_of(pair, pair.port(torch.float32, fault))
        for dtype in dtypes:
            cell = {"model": make.__name__, "dtype": dtype, "fault": fault and fault.name, "moved": moved}
            cell["matters"] = moved > verdict.usual_tolerance(dtype)
            try:
                result = wb.check_port(pair.model, pair.port(DTYPES[dtype], fault), pair.inputs)
            except Exception as error:  # a crash counts as a refusal
                yield cell | {"verdict": "refused", "reason": one_line(error, 300)}
                continue
            cell |= {"verdict": result.verdict, "first_bad": result.first_bad, "reason": result.sentence()}
            yield cell | {"placed": bool(fault) and pair.holds(result.first_bad, fault)}


def report(cells: pd.DataFrame) -> None:
    sound = cells[cells.fault.isna()]
    print("\nSound ports\n", pd.crosstab(sound.dtype, sound.verdict))
    faulty = cells[cells.fault.notna()]
    counts = faulty[["matters", "placed"]].eq(True).assign(planted=1)
    counts["matters, yet right"] = counts.matters & (faulty.verdict == "right")
    counts["elsewhere"] = ~counts.placed & faulty.first_bad.notna()
    for by in ("dtype", "model"):
        print(f"\nPlanted faults\n{counts.groupby(faulty[by], sort=False).sum().to_string()}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=pairs.HALVES, default="development")
    parser.add_argument("--models", nargs="+", help="by default, all of that half")
    parser.add_argument("--out", type=Path, default=Path("outputs/rewrites"))
    args = parser.parse_args()
    warnings.simplefilter("ignore")

    cells = []
    for make in pairs.HALVES[args.half]:
        for cell in run_pair(make, list(DTYPES)) if args.models is None or make.__name__ in args.models else ():
            cells.append(cell)
            print(*cell.values(), sep=" | ", flush=True)
    (args.out / args.half).mkdir(parents=True, exist_ok=True)
    (args.out / args.half / "cells.jsonl").write_text("".join(f"{json.dumps(cell)}\n" for cell in cells))
    report(pd.DataFrame(cells))


if __name__ == "__main__":
    main()
