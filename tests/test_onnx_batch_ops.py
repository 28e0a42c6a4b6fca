"""Graphs as torch exports them. The oracle is the untouched file, on rows that the converter never saw."""

import importlib.util
import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn
from torch.nn import functional

from workbench.backends.onnx.batch import convert, graphs

WIDTH = 12


class Net(nn.Module):
    def __init__(self, fn):
        super().__init__()
        torch.manual_seed(0)
        self.fn = fn
        self.a, self.b, self.norm = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.lstm, self.gru = nn.LSTM(WIDTH, 5, 2), nn.GRU(4, 5, batch_first=True, bidirectional=True)
        self.cell, self.table = nn.GRUCell(WIDTH, 5), nn.Embedding(40, WIDTH)
        self.conv = nn.Sequential(nn.Conv2d(1, 4, 2), nn.BatchNorm2d(4), nn.PReLU(4), nn.GroupNorm(2, 4))
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)

    def forward(self, *inputs):
        return self.fn(self, *inputs)


def assign(m, x):
    y = m.a(x).clone()
    y[:, 3:6] = x[:, :3] * 2
    return y


def constant_row_one_hot(m, x, mode):
    hot = torch.zeros(1, 40)
    hot[torch.arange(1), mode] = 1.0
    return m.a(x) + hot @ m.table.weight


def lstm(m, x, h, c):
    y, (h, c) = m.lstm(x.unsqueeze(0), (h, c))
    return y.squeeze(0), h, c


X, VECTOR, MODE, FLAG = torch.ones(1, WIDTH), torch.ones(WIDTH), torch.tensor([1]), torch.tensor([[True]])
CASES = {
    "reshape": (lambda m, x: m.norm(m.a(x).view(1, 3, 4).transpose(1, 2).reshape(1, -1)), X),
    "reshape_folds_rows": (lambda m, x: (m.a(x).view(3, 4) @ m.b.weight[:4]).view(1, -1), X),
    "linear_on_folded_rows": (lambda m, x: m.b(m.a(x).repeat(3, 1)).flatten()[None], X),
    "squeezed": (lambda m, x: m.b(m.a(x).squeeze()).unsqueeze(0), X),
    "first_row": (lambda m, x: m.a(x) * x[0, 2] + x[0], X),
    "whole_norm": (lambda m, x: m.a(x) / x.norm() - x.max() + x.std(), X),
    "mean_of_rows": (lambda m, x: m.a(x) + x.mean(0, keepdim=True) + x.cumsum(0) * x.softmax(0), X),
    "gram": (lambda m, x: (x.T @ m.a(x)).sum(0, keepdim=True) + x @ x.T, X),
    "stack": (lambda m, x: torch.stack([m.a(x), m.b(x)]).softmax(0).sum(0) + torch.cat([x, x])[1], X),
    "assign": (assign, X),
    "constant_parts": (lambda m, x: (torch.cat([x, torch.ones(1, 2)], 1), m.a.bias[None] * 2, x), X),
    "flip_roll_pad": (lambda m, x: functional.pad(m.a(x).flip(0, 1).roll(2, 1), (1, 2)), X),
    "top": (lambda m, x: (*m.a(x).topk(3), m.a(x).argmax(1), x.argmax(), x.sort(1)[0], x > 0), X),
    "einsum": (lambda m, x: torch.einsum("bi,ij,bj->bj", x, m.a.weight, x), X),
    "conv": (lambda m, x: functional.max_pool2d(m.conv(x.view(1, 1, 3, 4)), 2).flatten(1), X),
    "resize": (lambda m, x: functional.interpolate(x.view(1, 1, 3, 4), (6, 8), mode="bilinear"), X),
    "attention": (lambda m, x: m.attention(x.view(1, 3, 4))[:, -1], X),
    "lstm": (lstm, X, torch.zeros(2, 1, 5), torch.zeros(2, 1, 5)),
    "gru_over_history": (lambda m, x: m.gru(x.view(1, 3, 4))[0][:, -1], X),
    "gru_cell": (lambda m, x, h: m.cell(x, h), X, torch.zeros(1, 5)),
    "embedding": (lambda m, x, mode: m.a(x) + m.table(mode), X, MODE),
    "one_hot": (lambda m, x, mode: torch.cat([x, functional.one_hot(mode, 40).float()], 1), X, MODE),
    "constant_row_one_hot": (constant_row_one_hot, X, MODE),
    "scatter": (lambda m, x, mode: torch.zeros(1, 40).scatter(1, mode[None], x[:, :1]), X, MODE),
    "head_by_mode": (lambda m, x, mode: torch.cat([m.a(x), m.b(x)]).index_select(0, mode % 2), X, MODE),
    "gather_by_argmax": (lambda m, x: m.a(x).gather(1, x.argmax(1, keepdim=True)), X),
    "flag": (lambda m, x, flag: torch.where(flag, m.a(x), m.b(x)), X, FLAG),
    "any_flag": (lambda m, x, flag: torch.where(flag.any(), m.a(x), m.b(x)), X, FLAG),
    "rare_mode": (lambda m, x, mode: m.a(x) + (mode * 3 == 111).float().sum() * m.b(x).sum(0), X, MODE),
    "no_batch_axis": (lambda m, x: (m.norm(m.a(x))[2:].softmax(0), m.b(x).view(3, 4).sum(0), x @ x), VECTOR),
    "no_batch_axis_and_a_scalar": (lambda m, x, mode: torch.cat([m.a(x), m.table(mode)]), VECTOR, torch.tensor(1)),
}
LOOPED = {"resize"}
EXPORTS = [(name, "script", opset) for name in CASES for opset in (11, 17)]
if importlib.util.find_spec("onnxscript"):  # an export takes over a second, so only one case of each family of ops
    FAMILIES = ["reshape", "whole_norm", "assign", "resize", "attention", "lstm", "one_hot", "gather_by_argmax"]
    EXPORTS += [(name, "dynamo", 18) for name in FAMILIES]


def export(module, inputs, path, exporter="script", opset=17, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(), tuple(inputs), path, dynamo=exporter == "dynamo", opset_version=opset, **options
        )
    return path


def assert_same_rows(source, target, count=41):
    one, many = (ort.InferenceSession(path, providers=["CPUExecutionProvider"]) for path in (source, target))
    rng = np.random.default_rng(7)

    def draw(x, i):
        shape = [size if isinstance(size, int) else 1 for size in x.shape]
        if x.type == "tensor(float)":
            return rng.normal(size=shape).astype(np.float32)
        return rng.random(shape) < 0.3 if x.type == "tensor(bool)" else np.full(shape, i % 40)

    def join(rows, declared):
        stacked = len(declared.shape) > rows[0].ndim
        return (np.stack if stacked else np.concatenate)(rows, declared.shape.index("batch"))

    rows = [{x.name: draw(x, i) for x in one.get_inputs()} for i in range(count)]
    expected = [one.run(None, row) for row in rows]
    got = many.run(None, {x.name: join([row[x.name] for row in rows], x) for x in many.get_inputs()})
    assert [y.name for y in many.get_outputs()] == [y.name for y in one.get_outputs()]
    for i, y in enumerate(many.get_outputs()):
        want = join([row[i] for row in expected], y)
        assert (got[i].shape, got[i].dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got[i].astype(float), want.astype(float), 1e-4, 1e-4)
    onnx.checker.check_model(target, full_check=True)


@pytest.mark.parametrize(("name", "exporter", "opset"), EXPORTS)
def test_a_torch_export_is_right_in_a_batch(name, exporter, opset, tmp_path):
    fn, *inputs = CASES[name]
    opset = max(opset, {"attention": 14, "einsum": 12}.get(name, 0))
    source = export(Net(fn), inputs, tmp_path / "in.onnx", exporter, opset)
    done = convert.convert(source, tmp_path / "out.onnx")
    assert_same_rows(source, tmp_path / "out.onnx")
    assert bool(done.looped) == (name in LOOPED)


def test_a_branch_on_a_value_runs_for_each_row(tmp_path):
    class Branch(nn.Module):
        def forward(self, x):
            return x * 2 if bool(x[0, 0] > 0) else x.exp()

    source = export(torch.jit.script(Branch()), [X], tmp_path / "in.onnx")
    assert "(If)" in convert.convert(source, tmp_path / "out.onnx").looped[0]
    assert_same_rows(source, tmp_path / "out.onnx")


def test_a_dynamic_export_with_a_reshape_fixed_inside_is_mended(tmp_path):
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "envs"}}}
    source = export(Net(CASES["reshape"][0]), [X], tmp_path / "in.onnx", **names)
    convert.convert(source, tmp_path / "out.onnx")
    assert_same_rows(source, tmp_path / "out.onnx")


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize(
    "fn",
    [
        lambda m, x: m.a(x).view(len(x), 3, 4).softmax(2).view(len(x), -1),
        lambda m, x: m.a(x)[:, None].squeeze(),
        lambda m, x: m.a(x)[:, :1].squeeze(),
        lambda m, x: m.a(x).squeeze(),
    ],
)
def test_an_export_with_several_rows_gets_any_batch(fn, opset, tmp_path):
    net = Net(fn)
    source = export(net, [torch.ones(4, WIDTH)], tmp_path / "in.onnx", opset=opset)
    convert.convert(source, tmp_path / "out.onnx")
    many, x = ort.InferenceSession(tmp_path / "out.onnx", providers=["CPUExecutionProvider"]), torch.randn(7, WIDTH)
    expected = net(x).detach()
    np.testing.assert_allclose(many.run(None, {many.get_inputs()[0].name: x.numpy()})[0], expected, 1e-4, 1e-6)


@pytest.mark.parametrize(
    ("fn", "rows", "cause"),
    [
        (lambda m, x: m.a(x) - x.mean(0), 4, r"/ReduceMean \(ReduceMean\) mixes the 4 rows"),
        (lambda m, x: m.a(x).softmax(0), 4, r"/Softmax \(Softmax\) mixes the 4 rows"),
        (lambda m, x: m.a(x) + torch.randn_like(x), 1, r"RandomNormalLike\) draws random numbers"),
        (lambda m, x: x[x > 0].sum()[None], 1, r"/NonZero \(NonZero\) has a shape that depends on values"),
    ],
)
def test_a_graph_with_no_meaning_in_a_batch_is_refused_by_node(fn, rows, cause, tmp_path):
    source = export(Net(fn), [torch.ones(rows, WIDTH)], tmp_path / "in.onnx")
    with pytest.raises(convert.WorkbenchError, match=cause):
        convert.convert(source, tmp_path / "out.onnx")
    assert list(tmp_path.iterdir()) == [source]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(6, 8)

    def forward(self, obs, h, c):
        y, (h, c) = self.rnn(obs[None], (h, c))
        return y.squeeze(0), h, c


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "named", [{}, {"obs": {0: "n"}, "act": {0: "n"}}, {"obs": {0: "n"}, "h_in": {1: "n"}, "c_in": {1: "n"}}]
)
def test_a_recurrent_state_can_be_fed_back(tmp_path, named):
    inputs = (torch.ones(1, 6), torch.ones(1, 1, 8), torch.ones(1, 1, 8))
    names = {"input_names": ["obs", "h_in", "c_in"], "output_names": ["act", "h_out", "c_out"]}
    torch.onnx.export(Recurrent(), inputs, tmp_path / "old.onnx", dynamo=False, dynamic_axes=named, **names)
    graph = convert.batched(onnx.load(tmp_path / "old.onnx"))[0].graph
    assert [graphs.dims(x) for x in graph.input[1:]] == [graphs.dims(y) for y in graph.output[1:]]
