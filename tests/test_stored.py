"""What users have stored opens whole. Each file of stored/ was written by the commit that released its format."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import yaml
from support import ROOT, defaults, run_cells

import workbench as wb
from workbench.core import kept, record
from workbench.runner.remote import hosts, suite
from workbench.studies import denoise
from workbench.studies.conv_slices import sources
from workbench.studies.denoise import tables

STORED = ROOT / "tests/stored"


def raw(name):
    text = (STORED / name).read_text()
    return json.loads(text) if name.endswith(".json") else yaml.safe_load(text)


def holds(opened, stored):
    """Tell whether every stored value is in what was opened."""
    if isinstance(stored, dict):
        return all(key in opened and holds(opened[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(holds, opened, stored))
    return opened == stored


def test_a_run(tmp_path):
    (tmp_path / "denoise/old").mkdir(parents=True)
    path = shutil.copy(STORED / "record.json", tmp_path / "denoise/old")
    assert holds(record.load(tmp_path / "denoise/old"), raw("record.json"))
    assert wb.load_runs(tmp_path).median_ms[0] == raw("record.json")["rows"][0]["median_ms"]
    assert run_cells("compare", tmp_path / "out", a=path, b=path).ok["rows"][0]["ratio"] == 1


def test_a_result_of_the_original_denoise_script(tmp_path):
    path = str(STORED / "perf.json")
    (row,) = run_cells("compare", tmp_path, a=path, b=path).ok["rows"]
    assert row["a_ms"] == pytest.approx(raw("perf.json")["stages"]["denoise"]["value"])


def test_kept_outputs():
    (entry,) = record.load(STORED / "kept")["outputs"].values()
    tensors = kept.load(STORED / "kept", entry)
    digests = [hashlib.sha256(x.values.tobytes()).hexdigest()[:32] for x in tensors.values()]
    assert digests == [x["digest"] for x in entry["tensors"]]


@pytest.mark.parametrize("name", ["policy.yaml", "input_limits.yaml", "input_divisors.yaml", "params/policy.yaml"])
def test_a_policy(name):
    assert holds(yaml.safe_load(wb.load_policy(STORED / name).to_yaml()), raw(name))


def test_a_profile(tmp_path):
    wb.read_profile(STORED / "profile.json").save(tmp_path / "again.json")
    assert holds(json.loads((tmp_path / "again.json").read_text()), raw("profile.json"))


def test_a_data_sheet(tmp_path, monkeypatch):
    shutil.copytree(STORED / "params/devices", tmp_path / "params/devices")
    monkeypatch.chdir(tmp_path)
    card = wb.roofline.card("stored")
    assert (card.name, card.ceilings().gbs, card.memory_gb, list(card.grid)) == ("Blackhole p150", 512, 32, [11, 10])


def test_the_other_files_of_params():
    opened = {
        "tables": tables.read(STORED / "params/tables.yaml").model_dump(mode="json"),
        "shapes": {name: x.model_dump() for name, x in sources.read(str(STORED / "params/shapes.yaml")).items()},
        "suite": suite.read(STORED / "params/suite.yaml").model_dump(mode="json"),
        "denoise": denoise.Params.parse(defaults("denoise", **raw("params/denoise.yaml"))).model_dump(mode="json"),
    }
    assert [name for name, content in opened.items() if not holds(content, raw(f"params/{name}.yaml"))] == []
    found = hosts.find(["blackhole", "thor", "slurm"], STORED / "params/hosts.yaml")
    assert found["blackhole"].ssh == "bench@blackhole.example.com"
    assert found["slurm"].slurm.gres == "gpu:1"


def test_best_yaml_is_still_written_with_every_field(tmp_path):
    """Only users' own code reads it."""

    def fields(tree):
        return {name: fields(value) for name, value in tree.items()} if isinstance(tree, dict) else None

    result = run_cells("conv_slices", tmp_path, device="cpu", size="tiny", only="z0", cfg="auto,cl")
    assert holds(fields(yaml.safe_load((result.folder / "best.yaml").read_text())), fields(raw("best.yaml")))


@pytest.mark.slow
def test_a_dump_of_taps(tmp_path):
    """It has the three deepest taps of the tiny PTv3."""
    dump = STORED / "taps.npz"
    result = run_cells("ptv3_taps", tmp_path, device="cpu", size="tiny", rank=False, device_taps=str(dump))
    errors = {row["tap"]: row["rel_l2"] for row in result.ok["rows"] if row.get("rel_l2") is not None}
    assert errors.keys() == set(np.load(dump))
    assert max(errors.values()) < 1e-4
