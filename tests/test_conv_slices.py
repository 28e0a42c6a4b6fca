import csv

import pytest
import torch
import yaml
from support import GOLDENS, defaults, examples, in_subprocess, needs_ttnn, papermill, run_cells, said_twice, simulator

import workbench as wb
from workbench.studies import conv_slices
from workbench.studies.conv_slices import sources


@pytest.fixture
def prepare(tmp_path):
    def make(**changes):
        values = defaults("conv_slices", out=tmp_path, size="tiny", device="cpu") | changes
        run = wb.start_run("conv_slices", conv_slices.Params, values)
        job = conv_slices.prepare(run)
        run.close()
        return job

    return make


def test_the_shipped_shapes():
    known = sources.read(None)
    assert (len(known), round(sum(shape.flops for shape in known.values()) / 1e9)) == (17, 236)
    assert known["z0"].out_size == (11, 21)


def test_the_baseline_comes_first(prepare, tmp_path):
    assert prepare(cfg="h2,auto").configs == ["auto", "h2"]
    assert prepare(cfg="W2").configs == ["auto", "w2"]
    (tmp_path / "names.py").write_text(
        "class Builder:\n  configs, capture = dict.fromkeys(['auto', 'l1', 'l1db']), None\n  def __init__(*_): pass"
    )
    assert prepare(cfg="l1db,auto", port=f"{tmp_path}/names.py:Builder").configs == ["l1", "l1db", "auto"]


@pytest.mark.parametrize(("name", "typed", "advice"), [("only", "dl55", "dl5"), ("cfg", "autoo", "auto")])
def test_an_unknown_name(prepare, name, typed, advice):
    with pytest.raises(wb.WorkbenchError, match=f"{name}='{typed}': did you mean {advice}"):
        prepare(**{name: typed})


@pytest.mark.parametrize(
    ("verdict", "ratio", "use", "saved"),
    [("faster", 0.8, "h2", 20), ("faster", 0.3, "h2", 50), ("same", 0.8, "auto", 0), ("ambiguous", 0.8, "auto", 0)],
)
def test_only_a_confirmed_gain_is_counted(prepare, verdict, ratio, use, saved):
    rows = [
        {"shape": "dl5", "config": config, "status": status, "median_ms": ms, "identical": True}
        for config, status, ms in (("auto", "ok", 0.1), ("h2", "ok", 0.05), ("h4", "wrong", 0.001))
    ]
    again = {"shape": "dl5", "config": "h2", "status": "ok", "speed": verdict, "ratio": ratio, "ci": (0.2, 0.9)}
    winner = conv_slices.winners(prepare(only="dl5"), rows, [again])[-1]
    assert (winner["use"], winner["saved_us"]) == (use, pytest.approx(saved))


@pytest.mark.slow
def test_a_users_shapes_on_the_cpu_and_resume(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "=stem: {height: 9, width: 3, cin: 4, cout: 8, k: 2, stride: 2, groups: 2, served: cl}"
    )
    first = papermill("conv_slices", tmp_path / "a", device="cpu", shapes=tmp_path / "mine.yaml", cfg="h2,w4")
    rows = {row["config"]: row for row in first.record["rows"]}
    assert {config: row["status"] for config, row in rows.items()} == {
        "auto": "ok",
        "h2": "ok",
        "w4": "rejected",
        "cl": "ok",
    }
    assert (first.code, rows["auto"]["identical"], rows["h2"]["us"] > 0, rows["w4"]["us"]) == (0, True, True, None)
    assert said_twice(first) == []
    assert {winner["against"] for winner in first.record["summary"]["winners"]} == {"cl"}
    assert yaml.safe_load((first.folder / "best.yaml").read_text())["=stem"]["config"] in ("auto", "h2", "cl")

    second = papermill("conv_slices", tmp_path / "b", resume=first.folder, cfg="h2,w4,h4")
    (new,) = [row for row in second.record["rows"] if row not in first.record["rows"]]
    assert (new["config"], new["status"], new["identical"] is None) == ("h4", "ok", False)


FAULTY = """

class Faulty(Builder):
    configs = dict.fromkeys(["auto", "good", "doubled", "last_row"])

    def capture(self, session, shape, config, x, weight, calls):
        if config == "auto" and shape.k == 1:
            __import__("os").abort()
        if config == "last_row":
            whole = super().capture(session, shape, "auto", x, weight, calls).fn
            kept = (torch.arange(shape.out_rows) < shape.out_rows - 1).reshape(1, *shape.out_size, 1)
            return session.capture(lambda x: whole(x) * kept, x)
        return super().capture(session, shape, "auto", x, weight * (2 if config == "doubled" else 1), calls)
"""


@pytest.mark.slow
def test_a_port_whose_baseline_crashes_and_whose_result_is_wrong(tmp_path):
    (tmp_path / "convs.py").write_text(examples("studies", "## Conv slices")[0] + FAULTY)
    result = run_cells(
        "conv_slices", tmp_path, device="cpu", size="tiny", only="z0,pr3", port=f"{tmp_path}/convs.py:Faulty"
    )
    found = [(row["status"], row["identical"]) for row in result.record["rows"]]
    assert found[:4] == [("ok", True), ("ok", True), ("wrong", False), ("wrong", False)]
    assert found[4:] == [("error", None), ("ok", None), ("wrong", None), ("wrong", None)]
    assert result.ok["warning_kinds"] == ["reference"]
    assert all(
        "doubled" not in str(best["config"])
        for best in yaml.safe_load((result.folder / "best.yaml").read_text()).values()
    )


@pytest.mark.slow
def test_the_mock_agrees_with_the_golden(tmp_path):
    """Four shapes, with five kinds of refusal among them."""
    needs_ttnn()
    result = run_cells("conv_slices", tmp_path, device="tt-mock", only="dl5,z0,ex3,pr3")
    golden = {(row["shape"], row["config"]): row for row in csv.DictReader((GOLDENS / "conv_mock_p150.csv").open())}
    assert (result.code, len(result.record["rows"])) == (0, 4 * 34)
    for row in result.record["rows"]:
        assert row["status"] == ("ok" if golden[row["shape"], row["config"]]["accepted"] == "1" else "rejected"), row
        assert (row["us"], row["identical"]) == (None, None)
        assert row["status"] == "ok" or not row["reason"].startswith("TT_")


@pytest.mark.slow
def test_a_network_s_own_shapes_and_formats_on_the_mock_and_back_to_ttnn(tmp_path):
    needs_ttnn()
    layers = torch.nn.Conv2d(32, 32, (1, 7), padding=(0, 3)), torch.nn.Conv2d(32, 64, 3, (2, 1), bias=False)
    torch.onnx.export(torch.nn.Sequential(*layers), (torch.ones(1, 32, 32, 64),), tmp_path / "net.onnx", dynamo=False)
    formats = {"weights_dtype": "bfp8_b", "output_dtype": "bf16"}
    result = run_cells("conv_slices", tmp_path, device="tt-mock", shapes=tmp_path / "net.onnx", cfg="h2db", **formats)
    assert [(row["status"], row["dtype"]) for row in result.ok["rows"]] == [("ok", "bfp8_b")] * 4
    entry = yaml.safe_load((result.folder / "best.yaml").read_text())["0"]

    def configs():
        import ttnn

        conv, slices = conv_slices.ttnn_configs(entry, "h2db")
        stored = conv_slices.ttnn_configs({"settings": {"slicing": "width", "num_slices": 4}})
        found = conv.weights_dtype == ttnn.bfloat8_b, conv.enable_act_double_buffer, slices.num_slices
        return *found, stored[0].weights_dtype == ttnn.bfloat16, stored[1].slice_type == ttnn.Conv2dDRAMSliceWidth

    assert in_subprocess(configs) == (True, True, 2, True, True)


@simulator
def test_values_on_the_simulator(tmp_path):
    result = papermill("conv_slices", tmp_path, device="tt", size="tiny", only="dl5,z0,ex2", cfg="l1,auto,h2,w2")
    assert (result.code, result.record["summary"]["baseline"]) == (0, "l1")
    for row in result.record["rows"]:
        if (row["shape"], row["config"]) != ("z0", "w2"):  # too narrow to slice
            assert (row["status"], row["us"]) == ("ok", None)
            assert row["rel_l2"] < 0.01
