"""wb.sweep: its rows and their names, and real segfaults, hangs and kills."""

import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import psutil
import pytest

import workbench as wb
from workbench.core import record
from workbench.core.host import lock
from workbench.core.host.settings import ExistingPath
from workbench.report import compare
from workbench.runner import sweep

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # so that a worker need not import pytest


class Params(wb.Params):
    row_key = ("act",)
    resume: ExistingPath | None = None
    scale: int = 1


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.chdir(tmp_path)
    return lambda **values: wb.start_run("study", Params, {"device": "cpu", **values})


def measure(act):
    import ctypes

    assert lock.acquire("cpu")
    if act == "segfault":
        ctypes.string_at(0)
    if act == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if act == "hang":
        Path("child").write_text(str(subprocess.Popen(["sleep", "600"], close_fds=False).pid))
        time.sleep(600)
    if act == "raise":
        raise ValueError("no\ngood")
    return {"pid": os.getpid()}


def in_workers(run, acts, timeout_s=60):
    return wb.sweep(measure, act=acts.split(), run=run, strict=True, timeout_s=timeout_s).rows()


def gone(pid):
    try:
        return psutil.Process(pid).status() == "zombie"
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_a_failure_costs_one_row(start):
    run = start()
    rows = in_workers(run, "a b segfault c kill hang raise d", 3)
    assert [row["status"] for row in rows] == ["ok", "ok", "error", "ok", "error", "timeout", "error", "ok"]
    assert ("SIGSEGV" in rows[2]["reason"], "SIGKILL" in rows[4]["reason"]) == (True, True)
    assert rows[6]["reason"] == "ValueError: no good"
    assert rows[0]["pid"] == rows[1]["pid"] != rows[3]["pid"]
    assert [row["status"] for row in record.load(run.folder)["rows"]] == [row["status"] for row in rows]
    with pytest.raises(wb.WorkbenchError, match="4 of 8 rows failed"):
        run.finish("")
    assert all(gone(pid) for pid in (rows[0]["pid"], rows[-1]["pid"], int(Path("child").read_text())))
    assert lock.holder(lock.path_of("cpu")) is None


@pytest.mark.slow
def test_a_sick_device_stops_the_sweep_and_resume_goes_on(start, monkeypatch):
    first = start()
    monkeypatch.setattr(sweep, "health_check", lambda _: os.abort())
    with pytest.raises(wb.WorkbenchError, match=f"health check.*Reset it.*--resume {first.folder}"):
        in_workers(first, "a hang b", 3)
    stored = (first.folder / "record.json").read_bytes()
    Path("child").unlink()

    rows = in_workers(start(resume=first.folder), "a hang b")
    assert rows[:2] == first.rows
    assert rows[2]["status"] == "ok"
    assert not Path("child").exists()
    assert (first.folder / "record.json").read_bytes() == stored
    with pytest.raises(wb.WorkbenchError, match="its scale was 1, not 2"):
        in_workers(start(resume=first.folder, scale=2), "a")


def test_progress_shows_before_the_first_row_ends(start, monkeypatch):
    def until_shown(act):
        while "0/1" not in Path("terminal").read_text():
            time.sleep(0.05)
        return {}

    with Path("terminal").open("w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        (row,) = wb.sweep(until_shown, act="a", timeout_s=60).rows()
    assert row["status"] == "ok"


def test_a_setup_that_fails_stops_the_sweep(start):
    with pytest.raises(wb.WorkbenchError, match="device=cuda:99 is absent"):
        wb.sweep(measure, act=["a", "b"], worker=True, setup=lambda: wb.open_session("cuda:99"))


def test_a_killed_parent_takes_its_worker_along(start):
    script = """
import os, time, workbench as wb
def measure(i):
    if i:
        os.kill(os.getppid(), 9)
        time.sleep(600)
    return {"pid": os.getpid()}
wb.sweep(measure, i=[0, 1], run=wb.start_run("study", values={"device": "cpu"}), worker=True)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    (row,) = record.load(next(Path("outputs/study").iterdir()))["rows"]
    assert lock.acquire("cpu")
    assert gone(row["pid"]) or not psutil.wait_procs([psutil.Process(row["pid"])], 30)[1]


def variants():
    import copy

    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.LayerNorm(64), torch.nn.Linear(64, 8))
    ports = {"copy": copy.deepcopy(model), "eps": copy.deepcopy(model), "crash": lambda x: x[99]}
    ports["eps"][1].eps = 0.5
    x = torch.randn(8, 32)

    def trial(port, batch):
        checked = wb.check_port(model, ports[port], x[:batch])
        return checked, wb.measure(ports[port], x[:batch], check=checked, warmup=1, reps=6)

    return wb.sweep(trial, port=list(ports), batch=[2, 8])


def test_each_combination_is_one_row_and_a_wrong_one_fails_no_other(tmp_path):
    swept = variants()
    table = swept.table()
    assert list(table.columns[:4]) == ["port", "batch", "status", "verdict"]
    assert table.status.tolist() == ["ok", "ok", "wrong", "wrong", "error", "error"]
    assert table.median_ms.notna().tolist() == [True] * 2 + [False] * 4
    assert (swept.fastest["port"], swept.fastest["batch"]) == ("copy", 8)
    assert swept.results(port="eps", batch=2)[0].first_bad == "1"
    assert pickle.loads(pickle.dumps(swept)).table().equals(table)

    run = wb.start_run("variants", values={"out": tmp_path})
    run.finish(run.add(swept).sentence())
    assert [run.label_of(row) for row in run.rows][:3] == ["copy, batch 2", "copy, batch 8", "eps, batch 2"]


def test_labels_name_the_rows_that_compare_sets_side_by_side(tmp_path):
    import torch

    model = torch.nn.Linear(16, 16)
    stored = []
    for batches in ([1, 8, 8], [8, 1]):
        run = wb.start_run("labels", values={"out": tmp_path})
        for batch in batches:
            run.add(wb.measure(model, torch.ones(batch, 16), warmup=1, reps=6), batch=batch)
        run.finish("done")
        stored.append(compare.read(run.folder))
    assert [len(run["rows"]) for run in stored] == [2, 2]
    assert sorted(verdict.row[-7:] for verdict in compare.compare(*stored, 0.05)) == ["batch 1", "batch 8"]


@pytest.mark.parametrize(
    ("axes", "cause"),
    [
        ({}, "needs an axis"),
        ({"n": []}, "no values"),
        ({"status": [1]}, "another name"),
        ({"f": [print]}, "give names"),
    ],
)
def test_a_bad_axis_is_refused(axes, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.sweep(dict, **axes)
