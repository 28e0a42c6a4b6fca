"""What the workbench itself costs.

Each row is the median wall time of a command: an import, a dry run of the denoise beside a trivial notebook through
papermill and nbconvert, and the tools that read 1,000 copies of a reference run.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat

import workbench as wb

ROOT, BIN = Path(__file__).parents[1], Path(sys.executable).parent


def seconds(*commands: list[str | Path], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        for command in commands:
            subprocess.run(command, check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main(scratch: Path) -> None:
    run = wb.start_run("overheads", values={"device": "cpu"})
    run.record["weights"] = None
    run.claim()
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    trivial, done, many = scratch / "trivial.ipynb", scratch / "done.ipynb", scratch / "many"
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("1 + 1")], metadata=kernel), trivial)
    source = next((ROOT / "outputs/reference/denoise").iterdir())
    dry_run = [BIN / "papermill", ROOT / "notebooks/denoise.ipynb", "-p", "dry_run", "true", "-p", "out", scratch]
    for number in range(1000):
        shutil.copytree(source, many / str(number))
    figures = {
        "import workbench": seconds([sys.executable, "-c", "import workbench"]),
        "import, with sessions and timers": seconds(
            [sys.executable, "-c", "from workbench import open_session, Timing"]
        ),
        "trivial notebook": seconds([BIN / "papermill", trivial, done], [BIN / "jupyter-nbconvert", "--to=html", done]),
        "dry run": seconds(dry_run),
        "load 1,000 runs": seconds(
            [sys.executable, "-c", "import sys, workbench; workbench.load_runs(sys.argv[1])", many]
        ),
        "site of 1,000 runs": seconds([BIN / "workbench", "site", many, "--out", scratch / "site"]),
        "anonymous site": seconds(
            [BIN / "workbench", "site", many, "--out", scratch / "site", "--anonymous"], repeats=1
        ),
    }
    run.add_rows({"name": name, "seconds": value} for name, value in figures.items())
    print(run.table().to_string(index=False))
    print(
        run.finish(f"A dry run costs {figures['dry run'] / figures['trivial notebook']:.2f} times a trivial notebook.")
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
