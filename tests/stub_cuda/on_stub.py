"""For tests on the stub. It gives zeros and meaningless times, so no test here asserts an accuracy or a speed."""

import contextlib
import ctypes
import functools
import gc
import json
import re
import sys
import types
from pathlib import Path

import pytest
import torch

import workbench as wb
from workbench.core import check as accuracy
from workbench.core import record, session, slices, timing
from workbench.core.errors import one_line, status_of
from workbench.runner import sweep
from workbench.runner.worker import WorkerFailed
from workbench.studies.pi05_views import Trial, baselines
from workbench.studies.sonic_scaling import workload

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
ONLY_SHOWS = re.compile(r"[\w.]*(plot|published)[\w.]*\(.*")  # such cells are slow, and use no device
STUB = ctypes.CDLL("libcuda.so.1")


class InlineWorker:
    """A `Worker` in this process, which saves importing torch for each cell."""

    started = 0

    def start(self, setup, timeout_s):
        InlineWorker.started += 1
        self.opened_before = set(session.open_sessions)
        self.work = setup()

    @property
    def device(self):
        return session.Session.latest_device

    def call(self, config, timeout_s):
        try:
            return self.work(config)
        except Exception as error:
            raise WorkerFailed(status_of(error), one_line(error)) from error

    def close(self):
        STUB.stub_recover()
        for opened in set(session.open_sessions) - self.opened_before:
            opened.close()


def _write_no_events(path):
    with open(path, "w") as file:
        file.write("[]")


@pytest.fixture(autouse=True)
def stub(monkeypatch):
    torch.backends.cudnn.enabled = False  # the stub has none
    torch.backends.cuda.enable_cudnn_sdp(False)
    no_kernels = contextlib.nullcontext(types.SimpleNamespace(events=list, export_chrome_trace=_write_no_events))
    monkeypatch.setattr(torch.profiler, "profile", lambda **_: no_kernels)  # CUPTI needs a real driver
    monkeypatch.setitem(sys.modules, "jax", None)  # and so does JAX, so it counts as not installed
    monkeypatch.setattr(timing, "GPU_WARM_UP_S", 0)
    monkeypatch.setattr(sweep, "Worker", InlineWorker)
    monkeypatch.setattr(baselines, "Worker", InlineWorker)
    gc.freeze()  # closing a session collects garbage, which is slow with all of torch to go through
    yield STUB
    STUB.stub_recover()
    session.close_all()


@pytest.fixture
def gpu():
    with wb.open_session("cuda") as opened:
        yield opened


@pytest.fixture
def study(monkeypatch, tmp_path):
    """Runs a notebook's cells here, and gives its record. Every comparison of values passes, so that timing follows."""
    passed = wb.Check(True, pcc=1.0, cosine=1.0, max_abs=0.0, rel_l2=0.0, worst_row=0.0, worst_channel=0.0)
    monkeypatch.setattr(accuracy, "_check_floats", lambda *_: passed)
    monkeypatch.setattr(accuracy, "_measure", lambda *_, **__: passed)
    monkeypatch.setattr(accuracy, "_check_integers", lambda *_: passed)
    monkeypatch.setattr(slices, "fault", lambda *_: "")
    monkeypatch.setattr(Trial, "sees_last_camera", lambda *_: passed)
    monkeypatch.setattr(workload.Sonic, "token_flips", lambda *_: passed)
    monkeypatch.setattr(wb.Run, "write_report", lambda _: None)
    return functools.partial(_run_cells, out=tmp_path)


def _run_cells(name, **params):
    variables = {}
    for cell in json.loads((NOTEBOOKS / f"{name}.ipynb").read_text())["cells"]:
        tags = cell["metadata"].get("tags", ())
        source = "".join(cell["source"])
        if cell["cell_type"] == "code" and "no-report" not in tags and not ONLY_SHOWS.fullmatch(source):
            exec(source, variables)
        if "parameters" in tags:
            variables |= params
    return record.load(variables["run"].folder)


def warnings_of(run, kind):
    return [text for text, its in zip(run["warnings"], run["warning_kinds"], strict=True) if its == kind]
