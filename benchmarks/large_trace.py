"""How long wb.read_profile takes on a large trace, and in how much memory.

    python benchmarks/large_trace.py ../shared/samples/traces/h100_qwen.json.gz [--mb 200]

The trace is repeated to that size. It is read in a fresh process, once for one pass and once for all of them.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from workbench.profiles import profile_files

READ = """
import resource, sys, time
start = time.perf_counter()
import workbench as wb
profile = wb.read_profile(sys.argv[1], step=sys.argv[2] or None)
profile.advice
used = resource.getrusage(resource.RUSAGE_SELF)
print(
    f"{len(profile.ops):,} ops ({profile.timeline.part}): {time.perf_counter() - start:.1f} s,",
    f"{used.ru_utime + used.ru_stime:.1f} s of CPU, {used.ru_maxrss / 1e6:.2f} GB",
)
"""


def repeat(source: Path, to: Path, size: float) -> None:
    events, _, fields = profile_files.read_json(source)
    length = max(event["ts"] + event["dur"] for event in events) - min(event["ts"] for event in events)
    with to.open("w") as file:
        file.write(json.dumps(fields).removesuffix("}") + ', "traceEvents": [{}')
        number = 0
        while file.tell() < size:
            for event in events:
                args = event.get("args", {})
                ids = {key: args[key] + number * 10**7 for key in ("External id", "correlation") if key in args}
                file.write(",\n" + json.dumps(event | {"ts": event["ts"] + number * length, "args": args | ids}))
            number += 1
        file.write("]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--mb", type=float, default=200)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        repeat(options.trace, path, options.mb * 1e6)
        print(f"{path.stat().st_size / 1e6:.0f} MB", flush=True)
        for step in ("", "all"):
            subprocess.run([sys.executable, "-c", READ, path, step], check=True)


if __name__ == "__main__":
    main()
