"""Floors of loops and of masked attention, and the time that wb.predict expects."""

import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import in_subprocess, needs_ttnn
from torch import nn
from torch.nn import functional

import workbench as wb
from workbench.backends.reads import Reads, Traffic, View
from workbench.backends.torch import float32, rules, storage

pytestmark = pytest.mark.filterwarnings("ignore")


class Head(nn.Module):
    def __init__(self, steps, width=4096):
        super().__init__()
        self.steps = steps
        self.net = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(8)))

    def forward(self, x):
        for _ in range(self.steps):
            x = self.net(x)
        return x


def head(steps, width=4096, **options):
    with torch.device("meta"):
        return wb.predict(Head(steps, width), torch.empty(1, width), **{"target": "thor", "dtype": "bf16"} | options)


@pytest.mark.parametrize(("dtype", "value_bytes"), [("bf16", 2), ("fp8", 1)])
def test_a_loop_reads_again_what_the_chip_cannot_hold(dtype, value_bytes):
    weights = 8 * 4096**2 * value_bytes
    result = head(5, dtype=dtype)
    assert result.work.total_bytes == weights
    assert result.floor_ms == pytest.approx((5 * weights - 4 * 42 * 2**20) / 273e6, rel=1e-3)


def test_a_loop_that_fits_on_chip_reads_once():
    assert head(5, 512).floor.memory_ms == head(1, 512).floor.memory_ms


def test_jax_scans_a_stacked_weight_again():
    def twice(stack, x):
        for _ in range(2):
            x = jax.lax.scan(lambda x, w: (x @ w, None), x, stack)[0]
        return x

    with wb.open_session("cpu", "jax") as session:
        work = session.count(twice, jnp.ones((4, 16, 16)), jnp.ones((1, 16)))
    assert [work.reread_bytes(held) for held in (0, 1024, 4096)] == [4096, 3072, 0]


@given(st.lists(st.integers(0, 3), max_size=8), st.integers(0, 3))
def test_rereads_are_those_of_the_best_cache(order, room):
    """Against a search of every way to keep `room` weights of one byte."""
    fewest = {frozenset(): 0}
    for weight in order:
        after = {}
        for held, misses in fewest.items():
            for size in range(room + 1):
                for kept in map(frozenset, itertools.combinations(held | {weight}, size)):
                    after[kept] = min(after.get(kept, 99), misses + (weight not in held))
        fewest = after

    reads, costs = Reads(), []
    for weight in order:
        traffic = Traffic()
        reads.read(traffic, View.whole(weight, str(weight), (1,), 1))
        costs.append(traffic.cost("mm", "bf16", 1))
    work = wb.Work(costs)
    assert work.total_bytes + work.reread_bytes(room) == min(fewest.values())


def test_attention_is_charged_for_what_its_mask_shows():
    keys, values = torch.ones(2, 1, 2, 1000, 64)

    def decode(q):
        return functional.scaled_dot_product_attention(q, keys, values, (torch.arange(1000) < 10)[None])

    work = wb.count(decode, torch.ones(1, 2, 1, 64))
    assert work.total_bytes == 2 * 2 * 10 * 64 * 4
    assert sum(cost.flops - cost.masked_flops for cost in work.costs) == 4 * 2 * 10 * 64


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_causal_attention_is_one_op_whose_floor_is_of_half_the_pairs(device):
    q = torch.ones(1, 2, 100, 64, dtype=torch.bfloat16, device=device)
    (cost,) = wb.count(functional.scaled_dot_product_attention, q, q, q, is_causal=True).costs
    assert (cost.dtype, cost.flops, cost.flops - cost.masked_flops) == ("bf16", 512 * 100 * 100, 512 * 5050)


def decoding_on_the_mock():
    import ttnn

    with wb.open_session("tt-mock") as session:

        def upload(*shape, memory=ttnn.DRAM_MEMORY_CONFIG):
            options = {"layout": ttnn.TILE_LAYOUT, "device": session.mesh, "memory_config": memory}
            return ttnn.from_torch(torch.ones(shape, dtype=torch.bfloat16), **options)

        keys, values, q = upload(1, 2, 1024, 64), upload(1, 2, 1024, 64), upload(1, 1, 8, 64)
        in_l1 = upload(64, 64, memory=ttnn.L1_MEMORY_CONFIG)
        in_dram = upload(64, 64)
        attend = ttnn.transformer.scaled_dot_product_attention_decode
        position = ttnn.from_torch(torch.tensor([99], dtype=torch.int32), device=session.mesh)
        return (
            session.count(lambda q: attend(q, keys, values, cur_pos=[99]), q),
            session.count(lambda q: attend(q, keys, values, cur_pos_tensor=position), q),
            session.count(lambda x: ttnn.matmul(x, in_l1), np.ones((32, 64), np.float32)),
            wb.measure(lambda x: x @ in_dram @ in_dram @ in_dram, np.ones((32, 64), np.float32)),
        )


@pytest.mark.slow
def test_ttnn_charges_a_cache_up_to_its_position_and_no_weight_in_l1():
    needs_ttnn()
    known, unknown, in_l1, loop = in_subprocess(decoding_on_the_mock)
    assert (known.total_bytes, known.flops, known.uncounted) == (2 * 100 * 2 * 64 * 2, 4 * 8 * 64 * 100, [])
    assert unknown.total_bytes < known.total_bytes and unknown.uncounted  # the mock keeps no values
    assert (in_l1.total_bytes, in_l1.flops) == (0, 2 * 32 * 64 * 64)
    assert (loop.work.total_bytes, loop.work.stored_bytes) == (3 * 8192, 8192)
    assert "floor is 6.4e-05 ms" in loop.sentence() and "L1 peaks at" in loop.sentence()


def test_tf32_follows_torchs_flags_on_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for dtype, op, device in itertools.product(("float32", "tf32"), ("addmm", "convolution"), ("cpu", "cuda")):
        with float32.float32_precision(dtype):
            assert float32.multiplies_in_tf32(op, torch.device(device)) == ((dtype, device) == ("tf32", "cuda"))


@pytest.mark.parametrize(("scales", "dtype"), [(torch.float8_e4m3fn, "nvfp4"), (torch.float8_e8m0fnu, "mxfp4")])
def test_packed_fp4_is_counted_by_its_values(scales, dtype):
    a, b = (torch.empty(shape, dtype=torch.float4_e2m1fn_x2, device="meta") for shape in ((8, 32), (32, 16)))
    args = [a, b, torch.empty(32, dtype=scales, device="meta")]
    assert storage.format_of("_scaled_mm", [], args) == dtype
    assert rules.RULES["_scaled_mm"](args, torch.empty(8, 16)) == 2 * 8 * 64 * 16


def test_the_verdict_follows_the_floor_and_the_range():
    result = head(5)
    low, high = result.expected_ms
    assert result.floor_ms <= low < high <= 3 * low
    periods_ms = (0.99 * result.floor_ms, (low + high) / 2, 1.01 * high)
    assert [wb.predict(result.work, target="thor", hz=1e3 / ms).verdict for ms in periods_ms] == ["no", "maybe", "yes"]
    assert "an eager host would add" in repr(result) and "measurements of this card" in result.basis
    assert "no measurement of this card" in head(1, target="orin_nano").basis


def test_no_yes_rests_on_uncounted_work_or_on_a_range_that_often_missed():
    work = head(1).work
    assert wb.predict(wb.Work(work.costs, uncounted=["mine"]), target="thor", hz=1).verdict == "maybe"
    on_tt = wb.predict(work, target="p150", hz=0.01)
    assert (on_tt.verdict, on_tt.expected_ms, on_tt.host_ms) == ("maybe", None, None)


def test_the_table_and_the_plot_show_the_range_and_the_deadline():
    result = head(5, hz=100)
    shown = result.table().iloc[0]
    assert (shown.expected_low_ms, shown.expected_high_ms, shown.deadline_ms) == (*result.expected_ms, 10)
    (ax,) = result.plot().axes
    bar = ax.patches[-1]
    assert (bar.get_x(), bar.get_x() + bar.get_width()) == pytest.approx(result.expected_ms)
    assert ax.lines[0].get_xdata()[0] == 10


def test_on_tenstorrent_every_step_reads_its_weights():
    """However small they are, and with their padded biases."""

    def predicted(steps):
        model = Head(steps, 512)
        model.net.append(nn.Linear(512, 512))
        return wb.predict(model, torch.ones(32, 512), target="p150", dtype="bfp8_b")

    one, ten = predicted(1), predicted(10)
    assert ten.work.total_bytes == ten.row["total_bytes"] == 10 * one.work.total_bytes
    assert ten.work.stored_bytes == one.work.stored_bytes == one.work.total_bytes
    assert ten.floor.memory_ms == pytest.approx(ten.work.total_bytes / 512e6, rel=0.01)


def big_matmul(**options):
    with torch.device("meta"):
        return wb.predict(nn.Linear(8192, 8192, bias=False), torch.empty(8192, 8192), **options)


@pytest.mark.parametrize(("fidelity", "passes"), [(None, 1), ("hifi2", 2), ("HiFi4", 4)])
def test_a_tenstorrent_floor_is_at_the_fastest_fidelity_unless_one_is_given(fidelity, passes):
    lofi_ms = 2 * 8192**3 / (110 * 1.35e6 * 4096)
    result = big_matmul(target="p150", dtype="bf16", fidelity=fidelity, hz=1e3 / (1.5 * lofi_ms))
    assert (result.floor_ms, result.verdict) == (pytest.approx(passes * lofi_ms), "no" if fidelity else "maybe")
    assert wb.predict(result.work, target="h100").floor_ms == big_matmul(target="h100", dtype="bf16").floor_ms


def test_no_is_not_said_of_what_tf32_a_cache_or_fusion_could_do():
    assert [big_matmul(target="h100", hz=hz).verdict for hz in (100, 1000)] == ["maybe", "no"]  # 16 ms, or 2.2
    assert [head(1, 1024, hz=50_000, cold=cold).verdict for cold in (False, True)] == ["maybe", "no"]  # 17 MB
    scores = wb.Work([wb.OpCost("softmax", "bf16", activation_bytes=10**10)], 1, 1)
    assert wb.predict(scores, target="orin_nano", hz=0.01).verdict == "maybe"


class Waiting(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read, self.step = read, nn.Linear(64, 64)

    def forward(self, x):
        for _ in range(20):
            x = self.step(x)
            self.read(x)
        return x


WAITS = {
    "item": lambda x: x.max().item(),
    "a branch": lambda x: 1 if x.sum() > 0 else 0,
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: np.asarray(x),
    "cpu": lambda x: x.cpu(),
    "a mask": lambda x: x[x > 0],
    "nonzero": lambda x: torch.nonzero(x),
}


@pytest.mark.parametrize("read", WAITS.values(), ids=WAITS)
def test_a_wait_for_the_device_is_named_and_costs_the_hosts_time(read):
    result = wb.predict(Waiting(read), torch.randn(8, 64), target="orin_nano", hz=1000)
    assert result.waits == [f"test_predict.py, line {read.__code__.co_firstlineno}"]
    assert result.verdict == "maybe" and result.waits[0] in result.sentence()
    assert wb.predict(result.work, target="orin_nano", hz=10).verdict == "yes"


def test_a_model_with_no_wait_has_its_graph():
    result = wb.predict(Waiting(lambda x: torch.where(x > 0, x, 0)), torch.randn(8, 64), target="orin_nano", hz=1000)
    assert (result.waits, result.verdict) == ([], "yes")


def test_predict_takes_what_measure_takes():
    assert set(inspect.signature(wb.measure).parameters) <= set(inspect.signature(wb.predict).parameters)
    weight, x = torch.ones(64, 32), torch.ones(64, 8)
    flops = 2 * 8 * 64 * 32
    assert wb.predict(lambda x: x @ weight, x, to_device=lambda x: x.T, target="thor").work.flops == flops
    with wb.open_session("cpu") as session:
        trace = session.capture(lambda x: x.T @ weight, x)
        assert wb.predict(trace, target="thor", hz=1).verdict == "yes"
        assert wb.predict(trace, target="thor", hz=1, check=wb.check_close(x, -x)).verdict == "maybe"


@pytest.mark.parametrize("name", ["vit", "bert_small", "qwen"])
def test_a_profiles_work_predicts_its_own_time(shared, name):
    """These traces are among those that were fitted. benchmarks/expected_time.py leaves each out."""
    profile = wb.read_profile(shared / f"samples/traces/h100_{name}.json.gz")
    here, thor = (wb.predict(profile.work, target=card, hz=1) for card in ("h100", "thor"))
    assert here.floor_ms < here.expected_ms[0] < profile.busy_ms < here.expected_ms[1] < thor.expected_ms[1]
    assert thor.verdict == "yes"
