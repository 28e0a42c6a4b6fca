"""Run folders with made-up times, for the tools that read them."""

import json

import numpy as np


def timed(name, ms, spread=0.005, **fields):
    samples = (ms * (1 + spread * np.linspace(-1, 1, 21))).tolist()
    return {"name": name, "status": "ok", "clock": "host", "median_ms": ms, "samples_ms": samples} | fields


def run(*rows, **changes):
    return {
        "schema": "workbench-run/1",
        "study": "study",
        "status": "ok",
        "started": "2026-01-01T00:00:00+00:00",
        "params": {},
        "work": {"size": "full"},
        "device": {"kind": "cpu", "name": "a CPU", "mode": "real", "facts": {}},
        "implementation": "port:make@aaa",
        "weights": "synthetic",
        "environment": {"host": "falcon.lab", "user": "alice"},
        "row_key": ["name"],
        "rows": list(rows),
    } | changes


def store(folder, record):
    folder.mkdir(parents=True)
    (folder / "record.json").write_text(json.dumps(record))
    return folder
