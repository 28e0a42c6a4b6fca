"""`wb.count` on torch: the right FLOPs and bytes, and a module that is left as it was."""

import copy
import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.ao import quantization

import workbench as wb
from workbench.backends.reads import Reads, Traffic, View

pytestmark = pytest.mark.filterwarnings("ignore")
r = torch.randn
LSTM = 2 * 5 * 4 * 32 * (16 + 32)
LAYER = 2 * 10 * 32 * (4 * 32 + 2 * 64) + 4 * 10 * 10 * 32


class Call(nn.Module):
    def __init__(self, fn, weight):
        super().__init__()
        self.fn = fn
        self.register_buffer("weight", weight)

    def forward(self, *x):
        return self.fn(self.weight, *x)


class Policy(nn.Module):
    """Shaped as Unitree's G1 policy, which keeps its state in buffers."""

    def __init__(self):
        super().__init__()
        self.memory = nn.LSTM(47, 64)
        self.actor = nn.Sequential(nn.Linear(64, 32), nn.ELU(), nn.Linear(32, 12))
        self.register_buffer("hidden", torch.zeros(1, 1, 64))
        self.register_buffer("cell", torch.zeros(1, 1, 64))
        self.ticks = 0

    def forward(self, x):
        y, (h, c) = self.memory(x.unsqueeze(0), (self.hidden, self.cell))
        self.hidden[:] = h
        self.cell = c
        self.ticks += 1
        return self.actor(y.squeeze(0))


def dynamic(layer, **options):
    return quantization.quantize_dynamic(nn.Sequential(layer), **options)


def encoder_layer():
    return nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()


def grouped(w, x):
    return torch._grouped_mm(x, w, torch.tensor([8, 16, 24, 32], dtype=torch.int32))


MATMULS = {
    "lstm": (lambda: nn.LSTM(16, 32), [r(5, 1, 16)], LSTM),
    "two-way gru": (lambda: nn.GRU(16, 32, bidirectional=True), [r(5, 1, 16)], 2 * LSTM * 3 // 4),
    "scripted policy": (lambda: torch.jit.script(Policy()), [r(1, 47)], 61_696),
    "quantised lstm": (lambda: dynamic(nn.LSTM(16, 32)), [r(5, 1, 16)], LSTM),
    "quantised cell": (lambda: dynamic(nn.LSTMCell(16, 32)), [r(5, 16)], LSTM),
    "encoder layer": (encoder_layer, [r(1, 10, 32)], LAYER),
    "scripted encoder layer": (lambda: torch.jit.script(encoder_layer()), [r(1, 10, 32)], LAYER),
    "padded encoder": (
        lambda: functools.partial(
            nn.TransformerEncoder(encoder_layer(), 2).eval(), src_key_padding_mask=torch.arange(12)[None] >= 10
        ),
        [r(1, 12, 32)],
        2 * LAYER,
    ),
    "matrix times vector": (lambda: Call(torch.matmul, r(20, 10)), [r(10)], 400),
    "dot": (lambda: Call(torch.dot, r(10)), [r(10)], 20),
    "sparse": (lambda: Call(torch.mm, torch.eye(10).to_sparse()), [r(10, 3)], 60),
    "bilinear": (lambda: nn.Bilinear(8, 6, 4), [r(2, 8), r(2, 6)], 2 * 2 * 4 * 8 * 6),
    "int8": (lambda: Call(torch._int_mm, r(32, 32).char()), [r(32, 32).char()], 2 * 32**3),
    "grouped": (lambda: Call(grouped, r(4, 16, 16).bfloat16()), [r(32, 16).bfloat16()], 2 * 32 * 16 * 16),
    "transposed conv": (lambda: nn.ConvTranspose2d(4, 6, 3, 2), [r(1, 4, 5, 5)], 2 * 25 * 4 * 6 * 9),
    "weight_norm": (lambda: nn.utils.weight_norm(nn.Linear(8, 4)), [r(3, 8)], 192),
    "compiled": (lambda: torch.compile(nn.Linear(8, 4)), [r(3, 8)], 192),
    "in inference mode": (lambda: torch.inference_mode()(nn.LSTM(16, 32).forward), [r(5, 1, 16)], LSTM),
    "a layer in inference mode": (
        lambda: torch.inference_mode()(encoder_layer().train().forward),
        [r(1, 10, 32)],
        LAYER,
    ),
    "lazy": (lambda: nn.LazyLinear(4), [r(3, 8)], 192),
    "on the meta device": (lambda: nn.Linear(8, 4, device="meta"), [r(3, 8)], 192),
    "meta inputs": (lambda: nn.Linear(8, 4), [r(3, 8, device="meta")], 192),
    "branching": (lambda: Call(lambda w, x: x @ w if x.sum().tolist() else x, r(8, 4)), [r(3, 8)], 192),
}


@pytest.mark.parametrize("case", MATMULS)
def test_every_kind_of_matmul_is_counted(case):
    make, inputs, flops = MATMULS[case]
    work = wb.count(make(), *inputs)
    assert (work.flops, work.uncounted) == (flops, [])
    assert all(work.ops.name)


def quantised_table():
    config = {nn.Embedding: quantization.float_qparams_weight_only_qconfig}
    return dynamic(nn.Embedding(100, 16), qconfig_spec=config)


def held_in_a_list():
    matrices = [r(16, 16)]
    return lambda x: x @ matrices[0] @ matrices[0]


BYTES = {
    "one row, often": (lambda: nn.Embedding(1000, 16), [torch.zeros(1, 200, dtype=torch.long)], 64),
    "a bag": (lambda: nn.EmbeddingBag(1000, 16), [torch.tensor([[1, 2, 3, 3]])], 192),
    "one expert": (lambda: Call(lambda w, i: w[i], r(8, 16, 16)), [torch.zeros(16, dtype=torch.long)], 1024),
    "a computed route": (lambda: Call(lambda w, x: w[x.argmax(1)], r(8, 16)), [torch.eye(8)[[1, 1, 2]]], 128),
    "overlapping lookups": (lambda: Call(lambda w, i: w[i] + w[i + 1], r(8, 16)), [torch.tensor([1, 2])], 192),
    "a slice, twice": (lambda: Call(lambda w, x: x + w[:3, :8] + w[:3, :8], r(99, 16)), [r(3, 8)], 96),
    "a broadcast": (lambda: Call(lambda w, x: x + w.expand(9, 8), r(1, 8)), [r(9, 8)], 32),
    "frozen": (lambda: torch.jit.freeze(torch.jit.script(nn.Linear(16, 32).eval())), [r(1, 16)], 4 * 17 * 32),
    "a closure": (held_in_a_list, [r(1, 16)], 1024),
    "int8 weights": (lambda: dynamic(nn.Linear(16, 32)), [r(1, 16)], 16 * 32 + 4 * 32),
    "fp16 weights": (lambda: dynamic(nn.Linear(16, 32), dtype=torch.float16), [r(1, 16)], 2 * 16 * 32 + 4 * 32),
    "an int8 table": (quantised_table, [torch.tensor([1, 2, 2])], 32),
}


@pytest.mark.parametrize("case", BYTES)
def test_bytes_are_each_weight_once_and_of_a_table_the_distinct_rows(case):
    make, inputs, nbytes = BYTES[case]
    assert wb.count(make(), *inputs).total_bytes == nbytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "dtype"), [("Int8WeightOnlyConfig", "float32"), ("Int8DynamicActivationInt8WeightConfig", "int8")]
)
def test_torchao_weights_count_at_their_stored_size(config, dtype):
    ao = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(64, 32, bias=False))
    ao.quantize_(model, getattr(ao, config)())
    work = wb.count(model, r(20, 64))
    assert (work.flops_by_dtype, work.uncounted) == ({dtype: 2 * 20 * 64 * 32}, [])
    assert 64 * 32 < work.total_bytes <= 64 * 32 + 5 * 32


def test_an_op_with_weights_and_no_rule_is_listed():
    @torch.library.custom_op("tests::mystery", mutates_args=())
    def mystery(w: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return x @ w

    def outside(w, x):
        y = torch.empty(3, 8)
        np.matmul(x.numpy(), w.numpy(), out=y.numpy())
        return y

    for fn, listed in ((mystery, "mystery in 0"), (torch.cdist, "dist"), (outside, "outside torch")):
        work = wb.count(nn.Sequential(Call(fn, r(8, 8))), r(3, 8))
        assert listed in work.uncounted[0]
        assert "not counted" in work.floor("h100").notes[0]


class Stateful(nn.Module):
    def __init__(self, branches):
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
        self.branches = branches
        self.table = None
        self.history = []

    def forward(self, x):
        x += 1
        if self.table is None:
            self.table = torch.full((8,), 100.0, device=x.device) * self.layer[0].bias
        self.history.append(x)
        y = self.layer(x) + self.table
        return -y if self.branches and y.sum() > 0 else y


@pytest.mark.parametrize("branches", [False, True])
def test_counting_changes_neither_the_module_nor_its_input_nor_the_seed(branches):
    model = Stateful(branches)
    x = torch.ones(4, 8)
    before = copy.deepcopy(model.state_dict())
    seed = torch.get_rng_state()
    assert wb.count(model, x).ran == branches
    assert (model.table, model.history, x.unique().tolist()) == (None, [], [1])
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    assert torch.equal(seed, torch.get_rng_state())


@pytest.mark.parametrize("wrap", [torch.jit.script, lambda module: module])
def test_a_recurrent_policy_keeps_its_state(wrap):
    policy = wrap(Policy())
    work = wb.count(policy, r(1, 47))
    assert (policy.ticks, policy.hidden.abs().sum(), policy.cell.abs().sum()) == (0, 0, 0)
    assert list(work.ops.query("flops > 0").name) == ["memory", "actor.0", "actor.2"]


def test_a_call_that_fails_is_named():
    with pytest.raises(wb.WorkbenchError, match=r"cannot count Linear.*cannot be multiplied"):
        wb.count(nn.Linear(8, 4), r(3, 9))


places = st.builds(range, st.integers(0, 5), st.integers(0, 6), st.integers(1, 3))


@given(st.lists(st.tuples(places, places, st.none() | st.lists(st.integers(-6, 5), min_size=1)), max_size=5))
def test_the_bytes_read_are_those_that_numpy_marks(steps):
    marked = np.zeros((6, 6, 6), bool)
    reads = Reads()
    traffic = Traffic()
    for rows, columns, picked in steps:
        view = View.whole("w", "w", marked.shape, 4 * marked.size).sliced(0, rows).sliced(2, columns)
        reads.read(traffic, view, {1: np.array(picked)} if picked else None)
        marked[np.ix_(list(rows), picked or range(6), list(columns))] = True
    assert traffic.weights.get("w", 0) == 4 * marked.sum()
