"""A search's export, against onnxruntime: the kernels that it reaches, its real error, and the verdict on it."""

import collections
import itertools

import numpy as np
import onnx
import onnx.reference
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import workbench as wb
from workbench.analysis.deployment import Deployment
from workbench.backends.onnx import kernels
from workbench.core.interleave import Comparison
from workbench.core.timing import Timing

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Give each format a set time, so that no test depends on this CPU's. The whole model's follows `ratio`."""
    times = {"float32": 1, "int8": 0.5, "int8_weights": 0.7, "int4_weights": 0.6, "ratio": 0.5}

    def speed(*_):
        ratio = times["ratio"]
        return Comparison("faster" if ratio < 1 else "slower", ratio, (ratio, ratio), Timing([1]), Timing([ratio]))

    monkeypatch.setattr(kernels, "_ms", lambda matmul, dtype, has_divisors: times[dtype])
    monkeypatch.setattr(Deployment, "speed", speed)
    return times


def mlp(*widths):
    torch.manual_seed(0)
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).eval()


def as_file(model, x, folder):
    torch.onnx.export(model, x, folder / "float32.onnx", dynamo=False, do_constant_folding=False)
    return folder / "float32.onnx"


def optimised(path):
    """Return the graph that onnxruntime really runs."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path.with_name("optimised.onnx"))
    options.log_severity_level = 3
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return onnx.load(options.optimized_model_filepath).graph


def ops(graph):
    return collections.Counter(node.op_type for node in graph.node)


def real_errors(path, model, batches):
    runtime = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    outputs = [runtime.run(None, {runtime.get_inputs()[0].name: x.numpy()})[0] for x in batches]
    return [wb.check_close(y, model(x)).rel_l2 for y, x in zip(outputs, batches, strict=True)]


@pytest.mark.parametrize("shape", [(256,), (8, 256), (2, 4, 256)])
@pytest.mark.parametrize(("dtype", "op"), [("int8", "MatMulIntegerToFloat"), ("int8_weights", "MatMulNBits")])
def test_each_matmul_reaches_an_integer_kernel_and_errs_as_the_result_says(tmp_path, shape, dtype, op):
    model = mlp(256, 128, 64)
    data = list(torch.rand(16, *shape))  # all of one sign, so that signed sums would saturate
    found = wb.search_precision(as_file(model, data[0], tmp_path), data, error_budget=0.1, target="cpu", formats=dtype)
    path = found.export_onnx(tmp_path / "small.onnx")
    graph = optimised(path)
    assert ops(graph)[op] == 2 and not ops(graph).keys() & {"DequantizeLinear", "Gemm", "MatMul", "Transpose"}
    assert all(x.i == 4 for node in graph.node for x in node.attribute if x.name == "accuracy_level")
    assert list(found.held_out.rel_l2) == pytest.approx(real_errors(path, model, data[1::2]), rel=1e-3)
    assert found.models[0].error == pytest.approx(found.emulated.error, rel=0.02)
    assert found.verdict == "met" and "2 times as fast as float32" in found.sentence()


@pytest.mark.parametrize("bits", [4, 8])
def test_a_weight_only_export_is_checked_in_its_own_bits(tmp_path, bits):
    data = list(torch.randn(8, 8, 128))
    source = as_file(mlp(128, 128, 64), data[0], tmp_path)
    found = wb.search_precision(source, data, error_budget=0.5, target="cpu", formats=f"int{bits}_weights")
    checked = wb.check_port(source, found.export_onnx(tmp_path / "small.onnx"), data[0].numpy())
    assert checked.about.dtype == f"int{bits}" and checked.verdict != "wrong"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16))
        self.third = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=4), nn.ReLU6())
        self.last = nn.Conv2d(16, 8, 1)
        for norm in (self.first[1], self.second[1]):
            norm.running_mean.normal_(std=0.3)
            norm.running_var.uniform_(0.3, 3)
            norm.weight.data.uniform_(-2, 2)

    def forward(self, x):
        return x + self.last(self.third(self.second(self.first(x))))


@pytest.mark.parametrize("source", ["module", "file"])
@pytest.mark.parametrize("pin", [{}, {"third": "float32"}])
def test_convolutions_run_in_integers_from_one_to_the_next(tmp_path, source, pin):
    model = Block().eval()
    data = list(torch.randn(8, 2, 8, 12, 12))
    given = model if source == "module" else as_file(model, data[0], tmp_path)
    found = wb.search_precision(given, data, error_budget=0.02, target="cpu", formats="int8", pin=pin)
    path = found.export_onnx(tmp_path / "small.onnx")
    counts = ops(optimised(path))
    assert (counts["QLinearConv"], counts["BatchNormalization"]) == (4 - len(pin), 0) and counts["QuantizeLinear"] <= 2
    assert list(found.held_out.rel_l2) == pytest.approx(real_errors(path, model, data[1::2]), rel=1e-3)
    assert found.verdict == "met" and found.models[0].error < 0.005


def test_a_convolution_whose_output_cannot_be_rounded_is_the_one_left_in_floats(tmp_path):
    torch.manual_seed(0)
    loud = nn.Conv2d(8, 8, 1)
    loud.bias.data[0] = 100  # this channel leaves the others few of the output's steps
    model = nn.Sequential(loud, nn.Tanh(), *(nn.Conv2d(8, 8, 3, padding=1, bias=False) for _ in range(3)))
    data = list(torch.randn(16, 2, 8, 12, 12))
    found = wb.search_precision(as_file(model, data[0], tmp_path), data, error_budget=0.04, target="cpu")
    assert found.policy.overrides == {"0.weight": "float32", "2.weight": "int8", "3.weight": "int8", "4.weight": "int8"}
    assert found.sensitivity["0.weight"] > 0.04 and found.verdict == "met"


@pytest.mark.parametrize("target", ["cpu", "orin"])
def test_an_inputs_outliers_are_shared_with_the_weights(tmp_path, target):
    model = mlp(64, 64)
    model[0].weight.data[:, 5] /= 256
    data = list(torch.randn(8, 32, 64) * torch.where(torch.arange(64) == 5, 256, 1))
    found = wb.search_precision(model, data, error_budget=0.2, target=target, formats="int8")
    assert found.policy.input_divisors == {"0.weight": {16: [5]}}

    (tmp_path / "policy.yaml").write_text(found.policy.to_yaml())
    stored = wb.load_policy(tmp_path / "policy.yaml")
    with_divisors = wb.check_port(model, None, data[0], policy=stored).outputs.rel_l2[0]
    without = stored.model_copy(update={"input_divisors": {}, "input_limits": {"0.weight": float(data[0].abs().max())}})
    assert wb.check_port(model, None, data[0], policy=without).outputs.rel_l2[0] > 4 * with_divisors
    assert wb.check_close(found.apply()(data[0]), model(data[0])).rel_l2 == pytest.approx(with_divisors, rel=0.02)
    graph = onnx.reference.ReferenceEvaluator if target == "orin" else onnxruntime.InferenceSession
    (y,) = graph(str(found.export_onnx(tmp_path / "small.onnx"))).run(None, {"input": data[0].numpy()})
    assert wb.check_close(y, model(data[0])).rel_l2 == pytest.approx(with_divisors, rel=0.02)


def test_an_export_for_tensorrt_is_signed_and_symmetric(tmp_path):
    model = mlp(256, 128, 64)
    data = list(torch.rand(8, 8, 256))
    found = wb.search_precision(model, data, error_budget=0.03, target="orin", formats="int8")
    path = found.export_onnx(tmp_path / "small.onnx")
    graph = onnx.load(path).graph
    stored = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
    zeros = [stored[node.input[2]] for node in graph.node if "uantizeLinear" in node.op_type]
    assert len(zeros) == 6 and all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    assert not any(node.domain for node in graph.node) and "TensorRT" in found.sentence()
    assert np.mean(real_errors(path, model, data[1::2])) == pytest.approx(found.emulated.error, rel=0.02)


@pytest.mark.parametrize("formats", ["int8", "fp16,int8"])
def test_convolutions_for_tensorrt_do_not_saturate_when_they_are_tried_on_a_cpu(tmp_path, formats):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Conv2d(16, 16, 1), nn.MaxPool2d(2), nn.Conv2d(16, 8, 1))
    data = list(torch.rand(8, 2, 8, 12, 12))
    found = wb.search_precision(
        as_file(model, data[0], tmp_path), data, error_budget=0.05, target="orin", formats=formats
    )
    path = found.export_onnx(tmp_path / "small.onnx")
    assert "QLinearConv" not in ops(optimised(path))
    assert np.mean(real_errors(path, model, data[1::2])) == pytest.approx(found.emulated.error, rel=0.05)


@pytest.mark.parametrize(("ms", "dtype"), [(0.4, "int8_weights"), (1.5, "int8")])
def test_the_fastest_kernel_is_chosen_and_a_slower_one_is_not_tried(clock, tmp_path, ms, dtype):
    clock["int8_weights"] = ms
    data = list(torch.randn(8, 16, 64))
    found = wb.search_precision(as_file(mlp(64, 64, 64), data[0], tmp_path), data, error_budget=0.03, target="cpu")
    assert set(found.policy.overrides.values()) == {dtype}
    assert ("int8_weights" in found.uniform) == (ms < 1)


def test_where_nothing_is_faster_the_policy_is_float32_and_says_so(clock, tmp_path):
    clock["ratio"] = 1.2
    data = list(torch.randn(8, 16, 64))
    found = wb.search_precision(as_file(mlp(64, 64), data[0], tmp_path), data, error_budget=0.03, target="cpu")
    assert found.policy.dtypes == {"float32"} and found.verdict == "met"
    assert "Nothing that was found within the budget is faster than float32" in found.sentence()


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(128, 128, 64)

    def sample(self, observation):
        actions = torch.randn(observation.shape[0], 64)
        for _ in range(3):
            actions = actions + self.net(torch.cat([actions, observation], -1)) / 3
        return actions


def test_a_method_that_draws_noise_is_judged_on_the_same_draws(tmp_path):
    found = wb.search_precision(Flow().sample, list(torch.randn(8, 32, 64)), error_budget=0.02, target="cpu")
    assert found.verdict == "met" and found.policy.dtypes == {"float32", "int8"}
    assert found.models[0].error == pytest.approx(found.emulated.error, rel=0.3)
    draws = [
        node for node in onnx.load(found.export_onnx(tmp_path / "flow.onnx")).graph.node if "Random" in node.op_type
    ]
    assert draws and not any(x.name == "seed" for node in draws for x in node.attribute)


class Queued(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(64, 128, 70)
        self.queue = []

    def select_action(self, batch):
        if not self.queue:
            self.queue.extend(self.net(batch["state"]).view(10, 7))
        return self.queue.pop(0)


def test_a_method_with_state_that_takes_a_dict(tmp_path):
    policy = Queued()
    data = [({"state": x},) for x in torch.randn(16, 1, 64)]
    found = wb.search_precision(policy.select_action, data, error_budget=0.2, target="cpu", formats="int8")
    assert found.models and not policy.queue
    state = data[1][0]["state"]
    graph = onnxruntime.InferenceSession(found.export_onnx(tmp_path / "small.onnx"), providers=["CPUExecutionProvider"])
    expected = policy.net(state)[0, :7]
    (action,) = graph.run(None, {"batch.state": state.numpy()})
    assert wb.check_close(action, expected).rel_l2 == pytest.approx(found.held_out.rel_l2[0], rel=1e-3)
    assert 0 < wb.check_close(found.apply()({"state": state}), expected).rel_l2 < 0.03


class Branching(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        if self.kind == "wrong":
            return 2 * y if torch.compiler.is_exporting() else y
        return y if x.sum().item() > 0 else -y


def test_an_export_that_misses_is_not_met_and_a_model_with_none_says_so():
    model = Branching(64, 64)
    data = list(torch.randn(8, 32, 64))
    model.kind = "wrong"
    found = wb.search_precision(model, data, error_budget=0.05, target="cpu")
    assert (found.verdict_of(found.emulated), found.verdict) == ("met", "missed")
    assert {warning.kind for warning in found.warnings} >= {"emulated", "over_budget"}

    model.kind = "cannot be exported"
    found = wb.search_precision(model, data, error_budget=0.05, target="cpu")
    assert not found.models and "its emulated error" in found.sentence()
    assert any("rests on the emulation" in warning for warning in found.warnings)


@pytest.mark.parametrize("name", ["berkeley_lite_humanoid", "limx_tron1_policy", "playground_go1"])
def test_other_peoples_policies(shared, tmp_path, name):
    source = shared / "samples/policies" / f"{name}.onnx"
    plain = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    (declared,) = plain.get_inputs()
    shape = [size if isinstance(size, int) else 1 for size in declared.shape]
    data = list(np.random.default_rng(0).standard_normal((32, *shape), np.float32))
    found = wb.search_precision(source, data, error_budget=0.1, target="cpu")
    small = onnxruntime.InferenceSession(found.export_onnx(tmp_path / "small.onnx"), providers=["CPUExecutionProvider"])
    errors = [wb.check_close(*(each.run(None, {declared.name: x})[0] for each in (small, plain))) for x in data[1::2]]
    assert list(found.held_out.rel_l2) == pytest.approx([each.rel_l2 for each in errors], rel=1e-3)
    assert found.policy.dtypes != {"float32"}
