"""Ports that are ONNX files, functions and dumps; formats; and what is refused."""

import functools

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import your_models
from onnxruntime import quantization
from torch import nn

import workbench as wb
from workbench.core import formats

pytestmark = pytest.mark.filterwarnings("ignore")
UINT8 = quantization.QuantType.QUInt8  # signed weights saturate on an x86 CPU without VNNI


@pytest.fixture
def judge(tmp_path):
    return functools.partial(your_models.judge, tmp_path)


class Detector(nn.Module):
    """An exporter folds its BatchNorm. One activation is called twice, and there are two outputs."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
        self.stem[1].running_var.uniform_(0.3, 2)
        self.mix = nn.Conv2d(16, 32, 3)
        self.act = nn.SiLU()
        self.classes = nn.Linear(32, 24)
        self.boxes = nn.Linear(32, 16)

    def forward(self, image):
        x = self.act(self.mix(self.stem(image))).flatten(2).transpose(1, 2)
        return {"logits": self.classes(x), "boxes": self.act(self.boxes(x))}


def detector():
    return Detector().eval(), torch.randn(2, 3, 12, 12)


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, activation="gelu")
    return nn.Sequential(nn.Embedding(50, 32), layer, nn.Linear(32, 24)).eval(), torch.randint(50, (2, 9))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.LSTM(12, 32)
        self.actor = nn.Linear(32, 16)

    def forward(self, x):
        y, (h, c) = self.memory(x)
        return self.actor(y), h, c


def recurrent():
    return Recurrent().eval(), torch.randn(5, 2, 12)


def export(path, factory, fault=None, form="plain"):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model, x = factory()
    if fault:
        model.get_parameter(fault).data.mul_(-1)
    torch.onnx.export(model, x, path, dynamo=False, input_names=["x"])
    if form == "dynamic int8":
        quantization.quantize_dynamic(path, path, op_types_to_quantize=["MatMul", "Gemm", "Gather"], weight_type=UINT8)
    elif form == "static int8":
        samples = iter([{"x": x.numpy()}])
        reader = type("Reader", (), {"get_next": lambda _: next(samples, None)})()
        quantization.quantize_static(path, path, reader, weight_type=UINT8, activation_type=UINT8)
    elif form == "nameless":
        graph = onnx.load(path)
        for i, node in enumerate(graph.graph.node):
            node.name = f"n{i}"
        onnx.save(graph, path)
    return str(path)


@pytest.mark.parametrize(
    ("factory", "weight", "form"),
    [
        (detector, "mix.weight", "plain"),
        (detector, "boxes.weight", "dynamic int8"),
        (detector, "mix.weight", "static int8"),
        (detector, "mix.weight", "nameless"),
        (encoder, "1.linear2.weight", "plain"),
        (encoder, "1.self_attn.in_proj_weight", "dynamic int8"),
        (encoder, "1.linear1.weight", "nameless"),
        (recurrent, "memory.weight_hh_l0", "plain"),
    ],
)
def test_an_export_is_right_and_its_fault_is_named(judge, tmp_path, factory, weight, form):
    module = weight.rpartition(".")[0]
    right = export(tmp_path / "right.onnx", factory, form=form)
    wrong = export(tmp_path / "wrong.onnx", factory, weight, form)
    found = judge(factory, right)
    assert found.right and module in found.compared
    found = judge(factory, wrong)
    assert (found.right, found.blamed) == (False, module)
    if form == "nameless":
        return

    torch.manual_seed(0)
    np.savez(tmp_path / "inputs.npz", x=factory()[1].numpy())
    graphs = functools.partial(judge, export(tmp_path / "a.onnx", factory), inputs=str(tmp_path / "inputs.npz"))
    assert graphs(right).right
    assert next(row["module"] for row in graphs(wrong).taps if row["status"] == "wrong") == module


def test_int8_hides_no_small_fault_in_a_node_that_stays_in_float32(judge, tmp_path):
    graph = onnx.load(export(tmp_path / "int8.onnx", encoder, form="dynamic int8"))
    norm = next(node for node in graph.graph.node if node.op_type == "LayerNormalization")
    next(setting for setting in norm.attribute if setting.name == "epsilon").f = 1e-3
    onnx.save(graph, tmp_path / "int8.onnx")
    found = judge(export(tmp_path / "a.onnx", encoder), str(tmp_path / "int8.onnx"))
    assert (found.output.passed, found.blamed) == (True, norm.output[0])


def test_a_graph_is_walked_with_no_thread_pool_for_each_node(tmp_path, monkeypatch):
    threads, load = [], onnxruntime.InferenceSession

    def noted(source, options, *args, **kwargs):
        threads.append(options.intra_op_num_threads)
        return load(source, options, *args, **kwargs)

    graphs = [export(tmp_path / f"{fault}.onnx", encoder, fault) for fault in (None, "1.linear2.weight")]
    monkeypatch.setattr(onnxruntime, "InferenceSession", noted)
    assert wb.check_port(*graphs, encoder()[1].numpy()).first_bad == "1.linear2"
    assert len(threads) > 50 and len(threads) - threads.count(1) < 20


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)), torch.randn(16, 32)


def in_jax(dtype="float32", approximate=False, tapped=True):
    def port(weights):
        import jax

        w = {name: jax.numpy.asarray(x, dtype) for name, x in weights.items()}

        def forward(x, tap=lambda name, x: x):
            x = tap("0", x.astype(dtype) @ w["0.weight"].T + w["0.bias"])
            x = tap("1", jax.nn.gelu(x, approximate=approximate))
            return x @ w["2.weight"].T + w["2.bias"]

        return forward if tapped else lambda x: forward(x)

    return port


def test_a_jax_function(judge):
    half = judge(mlp, in_jax("bfloat16"), framework="jax")
    assert half.right and 1e-3 < half.output.rel_l2 < 0.02
    assert judge(mlp, in_jax(approximate=True), framework="jax").blamed == "1"
    declared = judge(mlp, in_jax(approximate=True), framework="jax", dtype="bf16")
    assert (declared.output.passed, declared.blamed) == (True, "1") and "cast" in declared.notes
    assert judge(mlp, in_jax(), framework="jax", dtype="bf16").right
    with pytest.raises(wb.WorkbenchError, match="cannot be emulated as int8"):
        judge(lambda: (lambda x: x @ x, np.ones((4, 4), np.float32)), framework="jax", dtype="int8")
    untapped = judge(mlp, in_jax(approximate=True, tapped=False), framework="jax")
    assert (untapped.right, untapped.blamed) == (False, "1")


def test_a_dump_in_other_layouts(judge, tmp_path):
    torch.manual_seed(0)
    model, image = detector()
    with torch.no_grad():
        stem = model.stem(image)
        mix = model.mix(stem)

    def dumped(stem, mix):
        rows = np.pad(stem.permute(0, 2, 3, 1).reshape(-1, 16).numpy(), ((0, 24), (0, 16)))
        np.savez(tmp_path / "dump.npz", backbone=formats.round_to(rows, "bf16"), mix=formats.round_to(mix, "bf16"))
        return judge(detector, device_taps=str(tmp_path / "dump.npz"), tap_names="{backbone: stem}")

    assert dumped(stem, mix).compared == ["stem.2", "stem", "mix"]
    assert (dumped(stem, mix).blamed, dumped(stem, mix).result.verdict) == (None, "undecided")  # it has no output
    assert dumped(stem, mix.flip(1)).blamed == "mix"


def test_every_format_errs_in_the_order_of_its_bits(judge):
    errors = {dtype: judge(mlp, lambda model: model, dtype=dtype).output.rel_l2 for dtype in formats.STORAGE}
    order = ["float32", "fp16", "bf16", "int8", "fp8_e4m3", "nvfp4"]
    assert sorted(order, key=errors.get) == order
    assert 0 < errors["tf32"] < errors["bf16"] < errors["bfp8_b"] < errors["bfp4_b"] < 0.3


def test_a_format_changes_the_bytes_of_every_weight(tmp_path):
    def tied():
        head = nn.Linear(32, 50, bias=False)
        table = nn.Embedding(50, 32)
        table.weight = head.weight
        return nn.Sequential(table, nn.Linear(32, 32, bias=False), head), torch.randint(50, (2, 9))

    def plain():
        return nn.Sequential(nn.Linear(32, 64, bias=False), nn.Linear(64, 32, bias=False)), torch.randn(2, 9, 32)

    for model, values in ((tied, 82 * 32), (export(tmp_path / "plain.onnx", plain), 128 * 32)):
        record = your_models.run_notebook(tmp_path, model=model, target="thor", dtype="fp8", dry_run=True)
        assert record["summary"]["target_bytes"] == values


def test_a_model_too_large_to_hold_is_planned_on_the_meta_device(tmp_path):
    def huge():
        with torch.device("meta"):
            return nn.Sequential(*(nn.Linear(32768, 32768, bias=False) for _ in range(20))), torch.empty(1, 32768)

    summary = your_models.run_notebook(tmp_path, model=huge, target="p150", dry_run=True)["summary"]
    assert (summary["target_bytes"], summary["fits"]) == (20 * 32768**2 * 2, False)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"model": lambda: nn.Linear(2, 2)}, "must return a torch module, or a function, and its example inputs"),
        ({"model": lambda: (nn.Linear(2, 2), torch.ones(3))}, "the model in float32 fails"),
        ({"port": "missing.onnx"}, "missing.onnx"),
        ({"port": lambda: 3}, "must return a torch module or a function"),
        ({"sweep": "batch=1,2"}, "has no parameter batch to sweep"),
        ({"policy": "bf16", "dtype": "bf16"}, "give dtype or policy, not both"),
        ({"formats": "int8"}, "give error_budget too"),
    ],
)
def test_bad_input_is_named(judge, params, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        judge(**{"model": mlp} | params)
