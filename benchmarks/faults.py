"""Cross architectures with stock toolchains, with and without planted faults, and count wb.check_port's verdicts.

    python benchmarks/faults.py [--half unseen] [--models resnet] [--toolchains bf16] [--faults 10] [--out FOLDER]

Each cell is a line of FOLDER/cells.jsonl, and a cell that is there is not run again. It needs transformers,
torchao and onnxscript, and downloads the models from the Hugging Face hub.
"""

import argparse
import json
import logging
import shutil
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn
from zoo import architectures, planting
from zoo.toolchains import TOOLCHAINS, Ports

import workbench as wb
from workbench.analysis import layers, verdict
from workbench.core import arrays
from workbench.core.errors import one_line

EVERY_FAULT = ("bf16", "bf16_dump")  # the other toolchains each get a few, since a port costs seconds to make
SLOW = ("inductor", "onnx_dynamo")  # and these get none
BROKEN = 0.3  # a stock port whose output has an error of more is not counted as sound
Cell = dict[str, Any]


def error_of(module: nn.Module, model: nn.Module, inputs: architectures.Inputs) -> float:
    pairs = zip(arrays.tensors(module(**inputs)), arrays.tensors(model(**inputs)), strict=True)
    return max(float((found - wanted).norm() / wanted.norm()) for found, wanted in pairs)


def run_cell(model: nn.Module, ports: Ports, toolchain: str, place: str | None) -> Cell:
    inputs = ports.inputs(0)
    try:
        port = getattr(ports, toolchain)()
    except Exception as error:  # each toolchain has its own
        return {"verdict": "not made", "reason": one_line(error, 200)}
    try:
        result = wb.check_port(model, port, inputs)
    except Exception as error:  # a crash counts as a refusal
        return {"verdict": "refused", "reason": one_line(error, 300)}
    error = result.inputs.rel_l2.iloc[0] if len(result.inputs) else None
    cell = {"verdict": result.verdict, "error": error, "reason": result.sentence()}
    if place:
        bad = layers.first_bad(result.layer_rows) or {}
        cell["matters"] = error_of(ports.module, model, inputs) > verdict.usual_tolerance(result.about.dtype)
        cell["named"] = bad.get("module") == place
        cell["covered"] = cell["named"] or place in bad.get("covers", ())
        cell["blamed"] = bool(bad.get("module"))
    return cell


def run_model(
    make: Any, toolchains: Sequence[str], faults: int, few: int, folder: Path, done: set[Any]
) -> Iterator[Cell]:
    torch.manual_seed(0)
    architecture = make()
    model = architecture.module()
    for i, (fault, place) in enumerate([(None, None), *planting.chosen(model, faults, seed=0)]):
        module = planting.with_fault(model, fault, place) if fault else model
        files = folder / make.__name__ / str(i)
        ports = Ports(module, architecture.inputs, files)
        for toolchain in toolchains:
            key = {"model": make.__name__, "toolchain": toolchain, "fault": fault and fault.__name__, "place": place}
            is_wanted = not fault or toolchain in EVERY_FAULT or (i <= few and toolchain not in SLOW)
            if is_wanted and tuple(key.values()) not in done:
                start = time.process_time()
                yield key | run_cell(model, ports, toolchain, place) | {"cpu_s": round(time.process_time() - start, 1)}
        if fault:
            shutil.rmtree(files, ignore_errors=True)


def report(cells: pd.DataFrame) -> None:
    stock = cells[cells.fault.isna()]
    is_broken = stock.error > BROKEN
    print("\nStock ports\n", pd.crosstab(stock.toolchain, stock.verdict.mask(is_broken, "broken, " + stock.verdict)))
    faulty = cells[cells.fault.notna() & (cells.verdict != "not made")]
    if faulty.empty:
        return
    counts = faulty[["matters", "named", "covered", "blamed"]].eq(True).assign(planted=1)
    counts["matters, yet right"] = counts.matters & (faulty.verdict == "right")
    counts["another blamed"] = counts.pop("blamed") & ~counts.covered
    for by in ("toolchain", "model", "fault"):
        print(f"\nPlanted faults\n{counts.groupby(faulty[by], sort=False).sum().to_string()}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=architectures.HALVES, default="development")
    parser.add_argument("--models", nargs="+", help="by default, all of that half")
    parser.add_argument("--toolchains", nargs="+", choices=TOOLCHAINS, default=TOOLCHAINS)
    parser.add_argument("--faults", type=int, default=10, help="in each model, as a bf16 port and as a bf16 dump")
    parser.add_argument("--few", type=int, default=2, help="of those, that also go through the other toolchains")
    parser.add_argument("--out", type=Path, default=Path("outputs/faults"))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    log = args.out / args.half / "cells.jsonl"
    log.parent.mkdir(parents=True, exist_ok=True)
    cells = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    done = {(cell["model"], cell["toolchain"], cell["fault"], cell["place"]) for cell in cells}
    for make in architectures.HALVES[args.half]:
        if args.models is None or make.__name__ in args.models:
            for cell in run_model(make, args.toolchains, args.faults, args.few, log.parent, done):
                cells.append(cell)
                with log.open("a") as file:
                    print(json.dumps(cell), file=file)
                print(*cell.values(), sep=" | ", flush=True)
    if cells:
        report(pd.DataFrame(cells))


if __name__ == "__main__":
    main()
