"""The wall time and the memory of `make run`, against those of another checkout.

Each side runs the N1.6 denoise notebook on the CPU with its own defaults, in this environment, and with an empty
cache, as a newcomer's first run has. The memory is the peak of all of a run's processes together.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

import workbench as wb


class Params(wb.Params):
    row_key = ("checkout",)


def first_run(checkout: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {"PYTHONPATH": str(checkout), "WORKBENCH_CACHE": f"{folder}/cache"}
        papermill = Path(sys.executable).with_name("papermill")
        words = f"notebooks/denoise.ipynb -p version n16 -p device cpu -p out {folder}".split()
        start = time.perf_counter()
        process = psutil.Popen([papermill, *words], cwd=checkout, env=variables)
        peak = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            time.sleep(0.1)
        wall_s = time.perf_counter() - start
        if process.returncode:
            raise wb.WorkbenchError(f"the notebook failed in {checkout}")
        record = json.loads(next(Path(folder).glob("denoise/*/record.json")).read_bytes())
    row = record["rows"][0]
    return {
        "wall_s": wall_s,
        "peak_gb": peak / 1e9,
        "denoise_ms": row["median_ms"],
        "samples": len(row["samples_ms"]),
        "warning_count": len(record["warnings"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path, help="the other checkout")
    parser.add_argument("--out")
    args = parser.parse_args()
    run = wb.start_run("first_run", Params, {"out": args.out})
    run.record["weights"] = "synthetic"
    before = run.add_row(checkout="baseline", **first_run(args.baseline.absolute()))
    after = run.add_row(checkout="this one", **first_run(Path(__file__).absolute().parents[1]))
    run.claim(["cpu"])  # only now, since the notebooks needed the lock
    print(run.table().to_string(index=False))
    ratio = after["wall_s"] / before["wall_s"]
    finding = f"In one run a side, the first run takes {ratio:.2f} of the baseline's wall time."
    print(run.finish(f"{finding} It peaks at {after['peak_gb']:.1f} GB, against {before['peak_gb']:.1f} GB."))


if __name__ == "__main__":
    main()
