"""The precision search, and policies, on a user's model."""

import numpy as np
import pytest
import torch
import yaml
from support import Result
from torch import nn
from your_models import judge, run_notebook, settings

import workbench as wb
from workbench.analysis import other_inputs
from workbench.backends.emulation import Weight
from workbench.studies import your_model

pytestmark = pytest.mark.filterwarnings("ignore")


class Residual(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.up = nn.Linear(32, 64)
        self.down = nn.Linear(64, 32)
        self.gain = gain

    def forward(self, x):
        return x + self.gain * self.down(self.up(x).tanh())


def net():
    return nn.Sequential(Residual(0.1), Residual(1.0)), torch.randn(64, 32)


@pytest.mark.slow
def test_the_search_writes_a_policy_that_the_study_takes(tmp_path):
    first = run_notebook(tmp_path / "a", model=net, target="p150", error_budget=0.02, dry_run=True)
    found = first["summary"]["search"]
    assert set(found["uniform"]) >= {"bf16", "bfp8_b", "bfp4_b"}
    assert found["rel_l2"] <= 0.02 and found["total_bytes"] < found["uniform"]["bfp8_b"]["total_bytes"]
    assert found["rel_l2"] != found["search_rel_l2"]
    assert "only shows the method" in first["finding"]
    chosen = {layer["layer"]: layer["dtype"] for layer in found["layers"]}
    assert (chosen["0.up.weight"], chosen["1.up.weight"]) == ("bfp4_b", "bfp8_b")

    written = Result(0, "", "", tmp_path / "a").folder / "policy.yaml"
    assert yaml.safe_load(written.read_text())["overrides"] == chosen
    second = run_notebook(tmp_path / "b", model=net, target="p150", policy=str(written))
    assert (second["status"], second["summary"]["target_bytes"]) == ("ok", found["total_bytes"])
    assert second["summary"]["rel_l2"] == pytest.approx(found["search_rel_l2"], rel=0.1)
    assert (second["summary"]["numerics"], second["summary"]["median_ms"]) == ("emulated", None)


def test_formats_are_searched_by_their_bytes_where_there_is_no_target():
    torch.manual_seed(0)
    model, x = net()
    found = wb.search_precision(model, x, error_budget=0.02, formats="bf16,int8,nvfp4")
    biases = 2 * 2 * (64 + 32)
    assert [found.uniform[dtype].total_bytes - biases for dtype in ("bf16", "int8", "nvfp4")] == [16384, 8192, 4608]
    assert found.chosen.total_bytes == found.work.total_bytes and found.chosen.error <= 0.02
    with pytest.raises(wb.WorkbenchError, match=r"the smallest error is 0\.00\d+, with bf16"):
        wb.search_precision(model, x, error_budget=1e-5, formats="bf16,int8,nvfp4")


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 4)), torch.randn(8, 64)


def examples():
    return list(torch.randn(6, 64, 64, generator=torch.Generator().manual_seed(1)))


def answers():
    return classifier()[0](torch.cat(examples())).argmax(-1)


def accuracy(outputs, labels):
    return (outputs.argmax(-1) == labels).float().mean()


def test_the_notebook_takes_data_labels_a_metric_and_pins_through_factories(tmp_path):
    given = {"data": f"{__file__}:examples", "labels": f"{__file__}:answers", "metric": f"{__file__}:accuracy"}
    path = tmp_path / "small.onnx"
    record = run_notebook(tmp_path, model=classifier, max_drop=0.2, pin="2=int8", target="cpu", export=path, **given)
    found = record["summary"]["search"]
    assert [(row["batch"], row["reference"]) for row in found["held_out"]] == [(1, 1), (3, 1), (5, 1)]
    assert wb.load_policy(Result(0, "", "", tmp_path).folder / "policy.yaml").overrides["2.weight"] == "int8"
    _, emulated, graph, module = record["summary"]["deployed"]
    assert graph["stored_bytes"] == path.stat().st_size
    assert graph["rel_l2"] == found["rel_l2"] == pytest.approx(emulated["rel_l2"], rel=0.05)
    for real in (graph, module):
        assert real["check"] == "right" and real["median_ms"] > 0
    assert "small.onnx" in record["finding"]


@pytest.mark.parametrize("text", ["a.*=bf16, b=INT8", "{a.*: bf16, b: int8}", ["a.*=bfloat16", "b=int8"]])
def test_pins_as_people_type_them(tmp_path, text):
    assert your_model.Params.parse(settings(tmp_path, {"pin": text, "max_drop": 0})).pin == {"a.*": "bf16", "b": "int8"}


def test_masks_and_tokens_stay_valid_when_varied():
    given = {"ids": np.arange(12).reshape(2, 6), "mask": np.tril(np.ones((2, 6)), 3), "bias": np.full(9, -1e9)}
    given["bias"][:3] = (1, 2, 3)
    _, varied = other_inputs.varied(((), given), 1)
    assert np.array_equal(np.sort(varied["ids"]), given["ids"]) and not np.array_equal(varied["ids"], given["ids"])
    assert other_inputs.same([varied["mask"], varied["bias"]], [given["mask"], given["bias"]])


def test_axes_of_size_one_are_not_padded_to_tiles():
    positions = Weight((1, 70, 64), 4 * 70 * 64)
    assert positions.nbytes_in("bf16", tiled=True) == 2 * 96 * 64
    assert positions.nbytes_in("bfp8_b", tiled=True) == 96 * 64 * 17 // 16


def test_an_onnx_file_is_searched(tmp_path):
    torch.manual_seed(0)
    torch.onnx.export(*net(), tmp_path / "net.onnx", dynamo=False)
    data = list(torch.randn(8, 64, 32))
    found = wb.search_precision(tmp_path / "net.onnx", data, error_budget=0.02, formats="bf16,bfp8_b,bfp4_b")
    assert found.emulated.error <= 0.02 and found.chosen.total_bytes < found.uniform["bfp8_b"].total_bytes


def test_a_port_is_judged_by_its_policy(tmp_path):
    policy = tmp_path / "small.yaml"
    policy.write_text("others: bf16\noverrides: {'0.*.weight': bfp4_b}\ntolerance: 0.2")

    def rounding(names):
        def port(model):
            for name in names:
                weight = model.get_parameter(name)
                weight.data = torch.from_numpy(wb.formats.round_to(weight.detach().T, "bfp4_b")).T
            return model.bfloat16()

        return port

    assert judge(tmp_path, net, rounding(["0.up.weight", "0.down.weight"]), policy=str(policy)).right
    assert judge(tmp_path, net, rounding(["0.up.weight", "1.up.weight"]), policy=str(policy)).blamed == "1.up"
