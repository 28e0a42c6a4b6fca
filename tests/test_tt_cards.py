"""Hosts with Tenstorrent cards, as trees laid out by tt-kmd's docs/sysfs-attributes.md. No card is opened."""

import contextlib
import gc
import os
import subprocess
import sys

import numpy as np
import pytest
from support import defaults, needs_ttnn

import workbench as wb
from workbench.core import targets
from workbench.core.host import files, hardware, lock, tt_cards
from workbench.runner import parameters
from workbench.studies import denoise
from workbench.tools import doctor

# The kernel numbers cards as it finds them, which is not their order on the bus.
CARDS = {0: ("0000:c1:00.0", "p100a"), 1: ("0000:01:00.0", "n300"), 2: ("0000:41:00.0", "p150b")}


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    for name in ("NODES", "SYSFS", "PROCFS"):
        (tmp_path / name).mkdir()
        monkeypatch.setattr(tt_cards, name, tmp_path / name)
    (tmp_path / "NODES/by-id").mkdir()
    for node, (address, card_type) in CARDS.items():
        folder = tmp_path / f"devices/pci0000:00/0000:f{9 - node}:01.1/{address}/tenstorrent/tenstorrent!{node}"
        folder.mkdir(parents=True)
        (folder / "tt_card_type").write_text(f"{card_type}\n")
        (tmp_path / f"SYSFS/tenstorrent!{node}").symlink_to(folder)
        (tmp_path / f"NODES/{node}").touch()
    for name in (tt_cards.VISIBLE, hardware.TT_MOCK, "TT_METAL_SIMULATOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WORKBENCH_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.setenv("DEVICE_LOCK_TIMEOUT", "0.1")
    monkeypatch.setattr(lock, "_opened_cards", set())
    monkeypatch.setattr(lock, "_kept", {})


def held():
    return [node for node in CARDS if lock.holder(lock.path_of(f"tt-{node}"))]


@pytest.mark.parametrize(
    ("visible", "names"),
    [
        (None, ["Wormhole n300", "Blackhole p150", "Blackhole p100"]),
        ("2,0", ["Wormhole n300", "Blackhole p100"]),
        ("0000:c1:00.0, 41:00.0", ["Blackhole p150", "Blackhole p100"]),
        ("", []),
    ],
)
def test_ids_follow_the_bus_and_the_variable(monkeypatch, visible, names):
    if visible is not None:
        monkeypatch.setenv(tt_cards.VISIBLE, visible)
    assert [(device.index, device.name) for device in hardware.present("tt")] == list(enumerate(names))


@pytest.mark.parametrize("visible", ["3", "0000:02:00.0", "all"])
def test_a_card_that_is_not_there_is_named(monkeypatch, visible):
    monkeypatch.setenv(tt_cards.VISIBLE, visible)
    with pytest.raises(wb.WorkbenchError, match=f"TT_VISIBLE_DEVICES names {visible}"):
        hardware.resolve("tt")
    assert "TT_VISIBLE_DEVICES names" in next(doctor.devices())


def test_every_visible_chip_is_locked(monkeypatch):
    monkeypatch.setenv(tt_cards.VISIBLE, "1,2")
    taken = lock.acquire(hardware.resolve("tt:1").lock_key)
    assert held() == [0, 2]
    del taken
    assert held() == []


@pytest.mark.parametrize("opened_by", ["a session", "the user's own code"])
def test_the_lock_lasts_as_long_as_the_drivers_and_a_sweep_is_refused(tmp_path, opened_by):
    run = wb.start_run("study", values={"out": tmp_path, "device": "tt"})
    device = run.claim()
    with contextlib.ExitStack() as stack:
        if opened_by == "a session":
            lock.keep_until_exit(device.lock_key)
        else:
            for node in CARDS:
                stack.enter_context((tt_cards.NODES / str(node)).open())
        run.close()
        gc.collect()
        assert held() == [0, 1, 2]
        with pytest.raises(wb.WorkbenchError, match="worker would wait for ever: restart the kernel"):
            wb.sweep(dict, n=1, run=run, worker=True)  # it took the lock again, without waiting on itself
        run.close()


@pytest.mark.parametrize(
    ("waiter", "message"),
    [
        ("another process", "the kernel of work/denoise.ipynb.*restart that kernel"),
        ("its own cell", "started by the kernel"),
    ],
)
def test_a_waiter_is_told_which_kernel_to_restart(waiter, message):
    take = "from workbench.core.host import lock; held = lock.acquire('tt-0')"
    code = (
        f"{take}; print(flush=True); input(); import subprocess, sys; subprocess.run([sys.executable, '-c', {take!r}])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    env = os.environ | {"JPY_SESSION_NAME": "work/denoise.ipynb"}
    with subprocess.Popen([sys.executable, "-c", code, "ipykernel_launcher"], env=env, **pipes) as kernel:
        kernel.stdout.readline()
        if waiter == "its own cell":
            assert message in kernel.communicate("\n")[1]
            return
        with pytest.raises(wb.WorkbenchError, match=message):
            lock.acquire(hardware.resolve("tt").lock_key)
        kernel.kill()
    assert held() == []


@pytest.mark.parametrize(
    ("values", "target"),
    [({}, "n300"), ({"device": "tt:2"}, "p100"), ({"device": "cpu"}, "p150"), ({"target": "N150"}, "n150")],
)
def test_the_target_is_the_card_in_hand(values, target):
    class Params(parameters.Params):
        target: targets.Target

    assert Params.parse({"target": "auto"} | values).target == target


@pytest.mark.parametrize(
    ("version", "verdict"), [(None, "a card needs SFPI 7.89.0"), ("7.1.0", "wants"), ("7.89.0", ": ok")]
)
def test_doctor_looks_for_the_kernel_compiler(tmp_path, monkeypatch, version, verdict):
    needs_ttnn()
    monkeypatch.setenv("TT_METAL_RUNTIME_ROOT", str(tmp_path))
    monkeypatch.setattr(doctor, "SYSTEM_SFPI", tmp_path / "opt")
    files.write_atomic(tmp_path / "tt_metal/sfpi-version", "sfpi_version='7.89.0'\n")
    if version:
        script = f"#!/bin/sh\necho 'riscv-tt-elf-g++ (tenstorrent/sfpi:{version}[761]) 15.1.0'"
        files.write_atomic(tmp_path / "opt/compiler/bin/riscv-tt-elf-g++", script, 0o755)
    (line,) = doctor.kernel_compiler()
    assert verdict in line


def test_a_users_shapes_get_derived_rows_and_the_shipped_ones_stay_strict(tmp_path):
    def resolve(**changes):
        values = defaults("denoise", out=tmp_path, dry_run=True, target="p150", version="n15", **changes)
        job = denoise.prepare(wb.start_run("denoise", denoise.Params, values))
        return denoise.Planned(job).tables()

    tokens = 512 + 44  # two cameras
    np.savez(
        tmp_path / "sample.npz",
        backbone_features=np.zeros((tokens, 2048), np.float16),
        image_mask=np.arange(tokens) < 512,
        attention_mask=np.ones(tokens),
        state=np.zeros(64),
        noise=np.zeros((16, 32)),
        embodiment_id=24,
    )
    resolved = resolve(sample=str(tmp_path / "sample.npz"))
    assert (resolved.sdpa["all"].sk, [warning.kind for warning in resolved.warnings]) == (576, ["derived_config"])
    assert resolve().warnings == []

    (tmp_path / "empty.yaml").touch()
    assert resolve(tables=tmp_path / "empty.yaml", tune=True).warnings
    with pytest.raises(wb.WorkbenchError, match="has no row for"):
        resolve(tables=tmp_path / "empty.yaml")
