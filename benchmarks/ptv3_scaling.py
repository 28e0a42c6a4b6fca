"""Time and peak memory of the whole PTv3 study as a frame's crop grows.

usage: python benchmarks/ptv3_scaling.py FRAME [CROP ...]     (crop 0 is the whole frame)
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import workbench as wb
from workbench.models.ptv3 import config, tables


def host_tables(frame: str) -> None:
    points, full = wb.read_points(frame), config.SIZES["full"]

    def build() -> int:
        prepared = tables.prepare(points, full)
        tables.inputs(prepared, full, tables.capacities(prepared.counts, full), det=True)
        return prepared.counts[0]

    print(f"host tables for {build():,} voxels: {sorted(timeit.repeat(build, number=1, repeat=3))[1]:.2f} s")


def study(frame: str, crop: str) -> None:
    """Peak memory is that of the largest run so far, so crops should grow."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    with tempfile.TemporaryDirectory() as out:
        flags = ["--frame", frame, "--crop", crop, "--device", "cpu", "--out", out]
        subprocess.run([sys.executable, "-m", "workbench", "run", "ptv3_taps", *flags], check=True)
        counts = json.loads(next(Path(out).glob("*/*/record.json")).read_text())["summary"]["counts"]
    seconds, used = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = used.ru_utime + used.ru_stime - before.ru_utime - before.ru_stime
    print(f"crop {crop}: {counts} voxels, {seconds:.0f} s ({cpu:.0f} CPU s), {used.ru_maxrss * 1024 / 1e9:.1f} GB")


if __name__ == "__main__":
    host_tables(sys.argv[1])
    for crop in sys.argv[2:] or ("8", "16", "32", "0"):
        study(sys.argv[1], crop)
