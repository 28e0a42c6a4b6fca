"""wb.search_precision on a user's data, and the models that it makes, against onnxruntime and torchao."""

import copy
import logging
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support import needs_ttnn
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import workbench as wb
from workbench.core import formats
from workbench.core.policy import Policy

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64), nn.Tanh(), nn.Linear(64, 8))


@pytest.fixture
def data():
    return list(torch.randn(8, 32, 64, generator=torch.Generator().manual_seed(1)))


class Conv1D(nn.Module):
    """As in GPT-2, its matrix has the inputs first."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return x @ self.weight + self.bias


class Captioner(nn.Module):
    """It has each kind of matrix: a convolution, linear layers, and a table that is tied to the head."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Sequential(nn.Embedding(300, 192))  # deeper than the head, as in GPT-2
        self.head = nn.Linear(192, 300, bias=False)
        self.table[0].weight = self.head.weight
        self.eye = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
        self.project = nn.Linear(16, 192)
        self.up = Conv1D(192, 128)
        self.down = nn.Linear(128, 192)

    def forward(self, ids, image):
        x = self.table(ids) + self.project(self.eye(image).mean((2, 3)))[:, None]
        return {"logits": self.head(x + self.down(self.up(x).relu()))}


def captions(count=6):
    torch.manual_seed(1)
    return [{"ids": torch.randint(300, (4, 5 + i % 3)), "image": torch.randn(4, 3, 8, 8)} for i in range(count)]


def accuracy(outputs, labels):
    return (outputs.argmax(-1) == labels).float().mean()


def test_held_out_data_never_steers_and_none_is_dropped(net, data):
    usual = wb.search_precision(net, data, error_budget=0.03, target="cpu", formats="int8")
    data[3] = 30 * data[3]  # far beyond the calibrated scales
    odd = wb.search_precision(net, data, error_budget=0.03, target="cpu", formats="int8")
    assert odd.policy == usual.policy and odd.policy.tolerance == 0.06
    assert list(odd.held_out.batch) == [1, 3, 5, 7]
    assert (usual.verdict, odd.verdict) == ("met", "missed")
    assert odd.models[0].error == pytest.approx(odd.held_out.rel_l2.mean())
    assert (
        "misses error_budget=0.03" in odd.sentence() and f"worst batch {odd.held_out.rel_l2[1]:.3g}" in odd.sentence()
    )
    assert [warning.kind for warning in odd.warnings] == ["over_budget"]
    checked = wb.check_port(net, None, data[1], policy=usual.policy)
    assert checked.outputs.rel_l2[0] == pytest.approx(usual.held_out.rel_l2[0], rel=0.01)


@pytest.mark.parametrize(("rows", "source"), [(8, "every second row"), (1, "noise and shuffling")])
def test_one_batch_is_split_or_varied(net, data, rows, source):
    found = wb.search_precision(net, [data[0][:rows]] * 3, error_budget=0.1, formats="fp16,int8_weights")
    split = found.deployment.split
    searched, *held_out = ({tuple(row.tolist()) for row in b.inputs[0][0]} for b in [*split.search, *split.held_out])
    assert not searched & set().union(*held_out)
    assert source in found.sentence() and "2 of 3 batches repeat" in found.warnings[0]
    assert rows > 1 or "too little to tell" in found.sentence()


def test_labels_in_every_form_give_one_result(net, data):
    x = torch.cat(data)[:200]
    y = net(x).argmax(-1).roll(1).where(torch.arange(200) % 4 == 0, net(x).argmax(-1))
    pairs = DataLoader(TensorDataset(x, y), 32)
    forms = [
        (pairs, None),
        (pairs, -1),
        (list(x.split(32)), y.tolist()),
        (iter(x.split(32)), iter(y.split(32))),
        (DataLoader(TensorDataset(x), 32), y.numpy()),
        ([{"input": a, "labels": b} for a, b in pairs], None),
        ([({"input": a}, b) for a, b in pairs], None),
    ]
    options = {"metric": accuracy, "max_drop": 0.1, "formats": "int4_weights", "target": "orin"}
    tables = [wb.search_precision(net, given, labels=labels, **options).held_out for given, labels in forms]
    assert list(tables[0].reference) == [accuracy(net(a), b) for a, b in list(pairs)[1::2]]
    assert all(table.equals(tables[0]) for table in tables)


def test_without_labels_a_metric_gets_the_references_outputs(net, data):
    def negative_error(outputs, reference):
        return -(outputs - reference).norm() / reference.norm()

    found = wb.search_precision(net, data, metric=negative_error, max_drop=0.1, target="orin")
    assert list(found.held_out["drop"]) == pytest.approx(list(found.held_out.rel_l2), rel=1e-4)
    assert found.chosen.total_bytes < found.best_uniform.total_bytes
    assert found.verdict == "met" and found.plot().png()


@pytest.mark.parametrize(("target", "budget"), [("orin", 1e-5), ("orin", 0.0007), ("p150", 0.006)])
def test_a_policy_is_never_larger_than_a_uniform_one_within_the_budget(net, data, target, budget):
    found = wb.search_precision(net, data, error_budget=budget, target=target)
    within = []
    for dtype in {"orin": ("float32", "fp16"), "p150": ("float32", "bf16")}[target]:
        policy = Policy(others=dtype)
        errors = [wb.check_port(net, None, x, policy=policy).outputs.rel_l2.max() for x in data[::2]]
        if not np.mean(errors) > budget:
            within.append(wb.predict(net, data[0], target=target, policy=policy).work)
    assert found.work.total_bytes <= min(work.total_bytes for work in within)
    assert found.chosen.stored_bytes == found.work.parameter_bytes <= min(w.parameter_bytes for w in within)


def test_a_table_is_made_small_where_the_runtime_can_look_it_up(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(4000, 64), nn.Linear(64, 64))
    ids = list(torch.randint(4000, (6, 2, 8)))
    assert (
        wb.search_precision(model, ids, error_budget=0.02, target="orin").policy.overrides["0.weight"] == "int8_weights"
    )
    found = wb.search_precision(model, ids, error_budget=0.5, target="p150")
    assert found.policy.overrides == {"0.weight": "bf16", "1.weight": "bfp4_b"}
    pinned = wb.search_precision(model, ids, error_budget=0.5, target="p150", pin={"0": "bfp8_b"})
    assert found.work.total_bytes < 10_000 < 4000 * 64 < pinned.work.total_bytes
    with pytest.raises(wb.WorkbenchError, match=r"onnxruntime has no bfp4_b, which the policy gives 1\.weight"):
        found.export_onnx(tmp_path / "small.onnx")
    with pytest.raises(wb.WorkbenchError, match="torchao has no bfp4_b"):
        found.apply()

    needs_ttnn()
    import ttnn

    (tmp_path / "policy.yaml").write_text(found.policy.to_yaml())
    dtypes = wb.load_policy(tmp_path / "policy.yaml").ttnn_dtypes(model)
    assert dtypes == {"0.weight": ttnn.bfloat16, "1.weight": ttnn.bfloat4_b, "1.bias": ttnn.bfloat16}


@pytest.mark.parametrize("dtype", formats.WEIGHT_ONLY)
def test_weight_only_rounding_is_torchaos(dtype):
    from torchao import quantization as ao

    weight = torch.randn(24, 192, generator=torch.Generator().manual_seed(0)) + torch.arange(24)[:, None] / 4
    integers = torch.int8 if dtype == "int8_weights" else torch.int4
    theirs = ao.IntxUnpackedToInt8Tensor.from_hp(weight, (1, 64), integers, mapping_type=ao.MappingType.ASYMMETRIC)
    assert np.isclose(formats.round_to(weight, dtype), theirs.dequantize(), rtol=1e-5).mean() > 0.999


@pytest.mark.parametrize(
    ("target", "pin"),
    [
        ("cpu", {"eye": "int8", "project": "int8", "up": "int8", "table": "int8_weights"}),
        ("cpu", {"eye": "float32", "down": "int8_weights", "up": "int8", "table": "int8"}),
        ("orin", {"table": "int4_weights", "project": "bf16", "up": "int4_weights", "eye": "int8"}),
    ],
)
def test_the_real_models_err_and_weigh_as_was_emulated(tmp_path, target, pin):
    model = Captioner()
    before = copy.deepcopy(model.state_dict())
    root = (logging.root.level, list(logging.root.handlers))
    found = wb.search_precision(
        model, captions(), error_budget=0.2 if target == "orin" else 0.03, target=target, pin=pin
    )
    module = found.apply()
    path = found.export_onnx(tmp_path / "small.onnx")
    assert model.training and all(torch.equal(x, before[name]) for name, x in model.state_dict().items())
    assert root == (logging.root.level, logging.root.handlers)

    onnx.checker.check_model(path)
    assert all(node.metadata_props for node in onnx.load(path).graph.node if "QuantizeLinear" in node.op_type)
    weights = sum(onnx.numpy_helper.to_array(x).nbytes for x in onnx.load(path).graph.initializer)
    assert weights == pytest.approx(found.chosen.stored_bytes, rel=0.06)
    unseen = {"ids": torch.randint(300, (3, 11)), "image": torch.randn(3, 3, 8, 8)}  # and of other sizes
    (logits,) = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(
        None, {name: x.numpy() for name, x in unseen.items()}
    )
    emulated = wb.check_port(model, None, unseen, policy=found.policy).outputs.rel_l2[0]
    exported, applied = (
        wb.check_close(y, model.eval()(**unseen)["logits"]) for y in (logits, module(**unseen)["logits"])
    )
    assert exported.rel_l2 == pytest.approx(emulated, rel=0.15)
    assert 0.5 * emulated < applied.rel_l2 < 1.15 * emulated  # torchao leaves some inputs in floats

    real = found.verify(module, path, warmup=1, reps=3)
    assert [each.check.verdict for each in real.models] == ["right", "right"], real
    assert all(each.stored_bytes < 0.5 * sum(x.nbytes for x in model.parameters()) for each in real.models)
    assert real.plot().png()


def test_the_result_shows_each_layers_format_and_can_be_pickled(data):
    class Local(nn.Sequential):
        pass

    torch.manual_seed(0)
    model = Local(*(nn.Linear(64, 64) for _ in range(4)))
    options = {"metric": lambda outputs, reference: 1, "formats": "int8", "pin": {"1": "int8_weights"}}
    found = wb.search_precision(model, data, error_budget=0.05, target="cpu", **options)
    again = pickle.loads(pickle.dumps(found))
    assert (repr(again), again.policy, again.rows()) == (repr(found), found.policy, found.rows())
    assert dict(zip(again.layers.layer, again.layers.dtype, strict=True)) == found.policy.overrides
    assert "int8: {0,2,3}\n  int8_weights: 1" in repr(again) and ">{0,2,3}<" in again._repr_html_()
    with pytest.raises(wb.WorkbenchError, match="pickled"):
        again.apply()


@pytest.mark.parametrize(("rows", "dtype"), [(1, "int4_weights"), (2048, "fp16")])
def test_a_card_gets_weight_only_formats_only_where_memory_binds(rows, dtype):
    torch.manual_seed(0)
    data = list(torch.randn(2, rows, 64))
    found = wb.search_precision(nn.Linear(64, 64), data, error_budget=0.5, target="orin", formats="fp16,int4_weights")
    assert found.policy.overrides == {"weight": dtype}


@pytest.mark.parametrize(("rows", "binds"), [(32, "memory"), (2048, "compute")])
def test_tenstorrent_streams_a_weight_at_each_read_and_has_the_floor_of_a_prediction(rows, binds):
    torch.manual_seed(0)
    step = nn.Linear(1024, 1024, bias=False)
    model = nn.Sequential(*[step] * 4)
    data = list(torch.randn(2, rows, 1024))
    found = wb.search_precision(model, data, error_budget=0.5, target="p150", formats="bfp8_b")
    tile_bytes = 1088
    assert found.chosen.stored_bytes == 32 * 32 * tile_bytes
    assert found.chosen.total_bytes == found.work.total_bytes == 4 * found.chosen.stored_bytes

    (row,) = found.rows()
    predicted = wb.predict(model, data[0], target="p150", policy=found.policy, fidelity="LoFi")
    assert (row["floor_ms"], row["binds"]) == (pytest.approx(predicted.floor_ms), binds)


def test_an_onnx_file_is_searched_and_quantised(tmp_path, net, data):
    torch.onnx.export(net, data[0], tmp_path / "net.onnx", dynamo=False, opset_version=12)
    pin = {"2": "int4_weights", "4": "int8"}
    found = wb.search_precision(tmp_path / "net.onnx", data, error_budget=0.15, target="cpu", pin=pin)
    (real,) = found.verify(found.export_onnx(tmp_path / "small.onnx"), warmup=1, reps=3).models
    assert real.error == found.models[0].error == pytest.approx(found.emulated.error, rel=0.01) and real.check

    other = onnx.load(tmp_path / "small.onnx")
    scales = next(x for x in other.graph.initializer if x.name.endswith("_scales"))
    scales.CopyFrom(onnx.numpy_helper.from_array(2 * onnx.numpy_helper.to_array(scales), scales.name))
    onnx.save(other, tmp_path / "broken.onnx")
    broken = found.verify(tmp_path / "broken.onnx", warmup=1, reps=3)
    assert (found.verdict, broken.verdict) == ("met", "missed")
    assert "misses" in broken.sentence() and "is wrong" in broken.sentence() and "emulation gave" in broken.warnings[0]
    with pytest.raises(wb.WorkbenchError, match="is the model itself"):
        found.export_onnx(tmp_path / "net.onnx")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": None}, "give error_budget, or a metric"),
        ({"metric": None}, "give metric"),
        ({"metric": lambda outputs, labels: outputs}, "must give one number"),
        ({"metric": lambda outputs, labels: np.nan}, "nan for the reference itself"),
        ({"labels": torch.zeros(100)}, "labels has 100 rows"),
        ({"labels": torch.zeros(300)}, "the data has 256 examples"),
        ({"labels": "target"}, "no member of a batch"),
        ({"pin": {"2.wieght": "bf16"}}, r"did you mean 2\.weight"),
        ({"data": []}, "no batches"),
        ({"data": "data.csv"}, "an iterable of batches"),
        ({"data": [torch.ones(2, 64), torch.full((2, 64), np.nan)], "metric": lambda *_: 1}, "on batch 1, .* NaN"),
        ({"data": DataLoader(torch.ones(4, 64), shuffle=True), "labels": [0] * 4}, "the loader shuffles"),
    ],
)
def test_bad_input_is_named(net, data, options, message):
    usual = {"data": data, "metric": accuracy, "max_drop": 0.1, "formats": "int8_weights", "target": "orin"}
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.search_precision(net, **usual | options)
