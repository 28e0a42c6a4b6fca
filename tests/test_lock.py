import contextlib
import os
import subprocess
import sys

import pytest

import workbench as wb
from workbench.core.host import hardware, lock

HOLD = "from workbench.core.host import lock; held = lock.acquire('cpu'); print(flush=True); input()"


@pytest.fixture(autouse=True)
def impatient(monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.setenv("DEVICE_LOCK_TIMEOUT", "0.1")


@contextlib.contextmanager
def holding(*command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        try:
            yield process
        finally:
            process.kill()


def test_the_holder_is_named_and_its_death_frees_the_lock():
    with holding(sys.executable, "-c", HOLD, "--token=secret") as holder, pytest.raises(wb.WorkbenchError) as refusal:
        wb.open_session("cpu")
    assert f"pid {holder.pid}, python" in str(refusal.value)
    assert "secret" not in str(refusal.value)
    wb.open_session("cpu").close()


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_a_failure_frees_the_lock(failure):
    with pytest.raises(failure), wb.open_session("cpu"):
        assert f"pid {os.getpid()}" in lock.holder(lock.path_of("cpu"))
        raise failure
    assert lock.holder(lock.path_of("cpu")) is None


def test_a_process_never_waits_on_itself():
    with wb.open_session("cpu"):
        wb.open_session("cpu").close()
        assert lock.holder(lock.path_of("cpu"))


def test_a_labs_own_lock_is_shared_and_left_unchanged(monkeypatch, tmp_path):
    theirs = tmp_path / "device.lock"
    theirs.write_text("the lab's")
    monkeypatch.setenv("WORKBENCH_LOCK_FILE", str(theirs))
    with holding("bash", "-c", 'exec 9<"$0"; flock 9; echo; read', theirs) as holder:
        with pytest.raises(wb.WorkbenchError, match=f"pid {holder.pid}"):
            wb.open_session("cpu")
        monkeypatch.setenv("WORKBENCH_LOCK", "external")
        wb.open_session("cpu").close()
    assert theirs.read_text() == "the lab's"


def test_every_user_can_open_the_lock():
    before = os.umask(0o077)
    try:
        lock.acquire("cpu")
    finally:
        os.umask(before)
    assert (lock.folder().stat().st_mode & 0o7777, lock.path_of("cpu").stat().st_mode & 0o777) == (0o1777, 0o644)


@pytest.mark.parametrize("device", ["cuda:99", "tt:99"])
def test_an_absent_device_is_an_error(device):
    with pytest.raises(wb.WorkbenchError, match=f"device={device} is absent"):
        wb.open_session(device)


def test_what_cannot_fit_is_refused_with_the_figure():
    with pytest.raises(wb.WorkbenchError, match=r"this needs about 1,000,000\.0 GB"):
        hardware.require_memory(1e15, "this")


def test_a_prediction_takes_no_lock(monkeypatch):
    import torch

    monkeypatch.setattr(lock, "acquire", lambda key: pytest.fail(f"it took the lock of {key}"))
    assert wb.predict(torch.nn.Linear(8, 8), torch.ones(2, 8), target="thor").work.flops == 256
