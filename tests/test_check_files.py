"""Verdicts on what toolchains write: fused and looping ONNX graphs, and dumps."""

import copy
import pathlib

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
from onnxruntime import quantization
from torch import nn

import workbench as wb

pytestmark = pytest.mark.filterwarnings("ignore")
UINT8 = quantization.QuantType.QUInt8  # signed weights saturate on an x86 CPU without VNNI


@pytest.fixture(autouse=True)
def seeded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def export(module, inputs, **options):
    torch.onnx.export(module, inputs, "port.onnx", dynamo=False, **options)
    return "port.onnx"


def broken(net, weight):
    net = copy.deepcopy(net)
    net.get_parameter(weight).data.mul_(-1)
    return net


def cnn():
    layers = []
    for inputs in (3, 16, 16):
        layers += [nn.Conv2d(inputs, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()]
        layers[-2].running_var.uniform_(0.1, 0.5)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 64, 40)).eval()


@pytest.mark.parametrize("toolchain", ["optimised", "static int8"])
def test_fused_nodes_are_no_fault_and_hide_none(toolchain):
    net, x = cnn(), torch.randn(2, 3, 8, 8)

    def port(module):
        export(module, x, input_names=["x"])
        if toolchain == "optimised":
            options = onnxruntime.SessionOptions()
            options.optimized_model_filepath = "made.onnx"
            options.log_severity_level = 3
            onnxruntime.InferenceSession("port.onnx", options, ["CPUExecutionProvider"])
        else:
            samples = iter([{"x": sample.numpy()} for sample in torch.randn(8, *x.shape)])
            reader = type("Reader", (), {"get_next": lambda _: next(samples, None)})()
            quantization.quantize_static("port.onnx", "made.onnx", reader, weight_type=UINT8, activation_type=UINT8)
        return "made.onnx"

    wb.check_port(net, port(net), x).assert_right()
    assert wb.check_port(net, port(broken(net, "3.weight")), x).first_bad == "3"


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.own = nn.Linear(8, 8)

    def forward(self, state, goal, unused=None):
        return self.own(state) - goal


def test_inputs_are_bound_by_name_then_by_signature_and_never_by_values():
    net, state, goal = Policy(), torch.randn(2, 8), torch.randn(2, 8)
    inputs = {"unused": torch.ones(3), "goal": goal, "state": state}
    assert wb.check_port(net, export(net, (state, goal), input_names=["state", "goal"]), inputs)
    assert wb.check_port(net, export(net, (state, goal), input_names=["goal", "state"]), inputs).verdict == "wrong"
    by_order = wb.check_port(net, export(net, (state, goal)), inputs)
    assert by_order and not by_order.warnings

    graph = onnx.load("port.onnx")
    graph.graph.input.reverse()
    onnx.save(graph, "port.onnx")
    by_values = wb.check_port(net, "port.onnx", inputs)
    assert by_values.verdict == "undecided"


def test_a_graph_is_emulated_on_other_inputs_too():
    inputs = (torch.randn(2, 8), torch.randn(2, 8))
    result = wb.check_port(export(Policy(), inputs), None, inputs, dtype="bf16")
    assert result and len(result.inputs) == 3


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.large, self.head = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, x):
        state = torch.zeros(x.size(0), 16)
        for t in range(x.size(1)):
            state = torch.tanh(self.cell(state) + x[:, t])
        if bool(x.abs().sum() > 1):
            state = self.large(state)
        return self.head(state)


@pytest.mark.parametrize(("weight", "tap"), [("cell.weight", "cell #2"), ("large.weight", "large")])
def test_a_fault_inside_a_loop_or_a_branch_is_named(weight, tap, monkeypatch):
    net, x = Looping().eval(), torch.randn(1, 5, 16)

    def port(module):
        return export(torch.jit.script(module), (x,), input_names=["x"], dynamic_axes={"x": {1: "steps"}})

    wb.check_port(net, port(net), x).assert_right()
    assert {"Loop", "If"} <= {node.op_type for node in onnx.load("port.onnx").graph.node}
    assert wb.check_port(net, port(broken(net, weight)), x).summary()["first_bad_tap"] == tap
    monkeypatch.setattr("workbench.backends.onnx.unrolling.MOST_NESTING", 0)
    closed = wb.check_port(net, "port.onnx", x)
    assert closed.first_bad in (None, weight.partition(".")[0]) and "/Loop" in closed.sentence()


def taps_of(net, x):
    taps = {}
    with torch.no_grad():
        for name, layer in net.named_children():
            x = taps[name] = layer(x)
    return taps | {"output": x.clone()}


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 40))


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_dump_brings_its_own_input(save):
    net, x = mlp(), torch.randn(16, 32).bfloat16()
    path = "dump.pt" if save is torch.save else "dump.safetensors"
    save(taps_of(copy.deepcopy(net).bfloat16(), x) | {"input": x}, path)
    for inputs in (None, torch.randn(4, 32)):
        result = wb.check_port(net, path, inputs)
        assert result and result.about.dtype == "bf16"
    pathlib.Path(path).write_bytes(pathlib.Path(path).read_bytes()[:200])
    with pytest.raises(wb.WorkbenchError, match=path):
        wb.check_port(net, path, x)


def test_a_pickled_object_is_not_loaded():
    torch.save({"0": mlp()}, "dump.pt")
    with pytest.raises(wb.WorkbenchError, match="not tensors"):
        wb.check_port(mlp(), "dump.pt", torch.randn(4, 32))


@pytest.mark.parametrize(("place", "other"), [(1, nn.GELU("tanh")), (3, nn.LayerNorm(64, 1e-6))])
def test_a_bf16_dump_shows_what_is_smaller_than_its_rounding(place, other):
    net, x = mlp(), torch.randn(64, 32).bfloat16()
    port = copy.deepcopy(net)
    assert wb.check_port(net, taps_of(port.bfloat16(), x), x.float())
    port[place] = other
    result = wb.check_port(net, taps_of(port.bfloat16(), x), x.float())
    assert (result.first_bad, list(result.outputs.status)) == (str(place), ["ok"])


def test_a_tap_that_holds_something_else_is_passed_over():
    net, x = mlp(), torch.randn(16, 32)
    mislabelled = {"0": torch.randn(16, 64)}
    result = wb.check_port(net, taps_of(net, x) | mislabelled, x)
    assert result and result.layers.set_index("tap").status["0"] == "skipped"
    assert wb.check_port(net, taps_of(broken(net, "2.weight"), x) | mislabelled, x).first_bad == "2"
    fused = taps_of(net, x)
    assert wb.check_port(net, fused | {"0": fused["1"]}, x)


def test_two_dumps_need_no_model():
    net, x = mlp(), torch.randn(16, 32)
    np.savez("reference.npz", **taps_of(net, x))
    assert wb.check_port("reference.npz", taps_of(copy.deepcopy(net).bfloat16(), x.bfloat16()))
    assert wb.check_port("reference.npz", taps_of(net, x) | {"1": torch.randn(16, 64)})
    assert wb.check_port("reference.npz", taps_of(broken(net, "2.weight"), x)).first_bad == "2"


def test_layouts_are_told_by_their_values():
    net, x = nn.Sequential(nn.Conv2d(3, 6, 1), nn.Conv2d(6, 5, 1)), torch.randn(1, 3, 6, 6)

    def channels_last(net):
        taps = {name: y.permute(0, 2, 3, 1) for name, y in taps_of(net, x).items()}
        return taps | {"output": taps["output"].reshape(1, 1, 36, 5)}

    assert list(wb.check_port(net, channels_last(net), x).layers.status) == ["skipped", "ok", "ok", "ok"]
    assert wb.check_port(net, channels_last(broken(net, "1.bias")), x).first_bad == "1"
    assert wb.check_port(net, lambda x: net(x).permute(0, 2, 3, 1).reshape(1, 1, 36, 5), x)
