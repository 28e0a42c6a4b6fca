"""Verdicts on other inputs, by the user's own criteria, and on models that are not plain functions of tensors."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
import your_models
from hypothesis import given, settings, strategies
from torch import nn

import workbench as wb
from workbench.backends import emulation
from workbench.backends.torch import copies, op_rounding
from workbench.core import objects
from workbench.report import headline

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Net(nn.Module):
    """Two layers, and a function that says how they are used."""

    def __init__(self, use, width=8):
        super().__init__()
        self.use = use
        self.first = nn.Linear(32, 32)
        self.last = nn.Linear(32, width)

    def forward(self, *args, **kwargs):
        return self.use(self, *args, **kwargs)

    def but(self, use):
        port = copy.deepcopy(self)
        port.use = use
        return port


def plain(net, x):
    return net.last(net.first(x).tanh())


def test_a_port_that_keeps_its_first_answer_is_wrong():
    def cached(net, x):
        return vars(net).setdefault("answer", plain(net, x))

    net = Net(plain)
    result = wb.check_port(net, net.but(cached), torch.randn(4, 32))
    assert (result.verdict, list(result.inputs.status)) == ("wrong", ["ok", "wrong", "wrong"])
    assert "2 of the 3 inputs" in result.sentence()
    assert "holds on 2 more inputs" in wb.check_port(net, net.but(plain), torch.randn(4, 32)).sentence()


def test_a_trace_that_baked_in_a_scale_is_wrong():
    net, x = Net(lambda net, x: plain(net, x / float(x.abs().max()))), torch.randn(4, 32)
    result = wb.check_port(net, torch.jit.trace(net, x), x)
    assert (result.verdict, result.decided_on) == ("wrong", "the example times 3")


def test_a_dropped_mask_shows_though_the_example_has_no_padding():
    def pooled(net, x, attention_mask):
        return net.last((net.first(x) * attention_mask[..., None]).mean(1))

    net = Net(pooled)
    port = net.but(lambda net, x, attention_mask: pooled(net, x, torch.ones_like(attention_mask)))
    result = wb.check_port(net, port, {"x": torch.randn(2, 8, 32), "attention_mask": torch.ones(2, 8, dtype=int)})
    assert (result.decided_on, result.first_bad) == ("the example with padding", "last (input)")


def clamped_at_12(net, x):
    return net.last(net.first(x).tanh().clamp(max=0.1 if len(x) == 12 else 1))


def test_all_of_data_is_compared_and_the_failing_input_is_localised():
    net, data = Net(plain), [torch.randn(rows, 32) for rows in (4, 8, 12, 16)]
    result = wb.check_port(net, net.but(clamped_at_12), data=iter(data))
    assert (result.decided_on, result.first_bad, len(result.inputs)) == ("data[2]", "last (input)", 4)
    half = wb.check_port(net, None, data=data, dtype="bf16")
    assert half.check.rel_l2 == half.inputs.rel_l2.max() and "at worst over 4 inputs" in half.sentence()
    assert "fails" in wb.check_port(net, net.but(lambda net, x: plain(net, x.view(4, 32))), data=data).reason


def test_the_finding_leads_with_the_point_of_a_sweep_that_is_wrong(tmp_path):
    def model(length=4):
        return Net(plain), torch.randn(length, 32)

    def port(model):
        return model.but(clamped_at_12)

    run = your_models.run_notebook(tmp_path, model=model, port=port, sweep="length=4,12")
    assert run["status"] == "failed"
    assert "fails at length=12: the first bad tap is last (input)" in headline.lead(run["finding"])[0]


UNITS = torch.tensor([200, 200, 200, 1, 1, 1, 0.03])


@pytest.mark.parametrize("rows", [1, 4, 50])
@pytest.mark.parametrize("gain", [-1, 0, 1.5])
def test_a_small_channel_is_judged_on_its_own_scale(rows, gain):
    actions = (torch.rand(rows, 7) + 0.5) * UNITS
    faulty = actions * torch.tensor([1, 1, 1, 1, 1, 1, gain])
    assert "channel 6" in wb.check_close(faulty, actions).reason
    assert wb.check_close(actions.bfloat16(), actions)
    if rows > 8 or gain == -1:
        assert not wb.check_close(faulty.bfloat16(), actions)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(strategies.integers(1, 40), strategies.integers(2, 32), strategies.integers(0, 9), strategies.integers(0, 999))
def test_a_channel_of_noise_raises_no_alarm(rows, width, smallness, seed):
    rng = np.random.default_rng(seed)
    reference = 3 + rng.standard_normal((rows, width + 1))
    reference[:, 0] = 10.0**-smallness * rng.standard_normal(rows)
    assert wb.check_close(reference + 0.005 * rng.standard_normal(reference.shape), reference)


def test_a_wrong_small_channel_is_placed():
    net = Net(lambda net, x: plain(net, x), width=7)
    with torch.no_grad():
        net.last.weight.mul_(UNITS[:, None])
        net.last.bias.mul_(UNITS)
        port = copy.deepcopy(net)
        port.last.weight[6] = port.last.weight[6].flip(0)
    x = torch.randn(16, 32)
    assert wb.check_port(net, port.bfloat16(), x).first_bad == "last"
    assert wb.check_port(net, None, x, dtype="bf16")


def test_the_user_says_what_matters():
    def heads(gain):
        return lambda net, x: {"action": plain(net, x), "value": gain * net.first(x)}

    net, x = Net(heads(1)), torch.randn(8, 32)

    def verdict(gain, **criteria):
        return wb.check_port(net, net.but(heads(gain)), x, **criteria).verdict

    def same_signs(found, wanted):
        return np.array_equal(found["value"] > 0, wanted["value"] > 0)

    assert [verdict(1.05), verdict(1.05, tolerance={"action": 0.1})] == ["wrong", "wrong"]
    assert [verdict(1.05, tolerance={"value": 0.1}), verdict(1.05, pcc=0.99)] == ["right", "right"]
    assert [verdict(10, pcc=0.99), verdict(1 + 0.1 * torch.randn(32), pcc=0.9999)] == ["wrong", "wrong"]
    assert [verdict(10, metric=same_signs), verdict(-1, metric=same_signs)] == ["right", "wrong"]
    assert verdict(2, metric=lambda a, b: abs(a["value"] - b["value"]).max(), tolerance=0.1) == "wrong"
    for criteria, message in [
        ({"tolerance": {"valeu": 0.1}}, "did you mean value"),
        ({"pcc": 99}, "at most 1"),
        ({"metric": lambda a, b: 0.1}, "so give tolerance"),
        ({"data": 3}, "iterable of batches"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            verdict(1, **criteria)


def kept_over(threshold):
    def keep(net, x):
        boxes = net.last(x).float()
        return boxes[net.first(x)[:, 0].float() > threshold]

    return keep


def test_a_near_tie_is_no_fault_and_another_threshold_is():
    net, x = Net(None), torch.randn(64, 32)
    exact, rounded = net.first(x)[:, 0], copy.deepcopy(net).bfloat16().first(x.bfloat16())[:, 0].float()
    middle = exact.argsort()[32]
    net.use = kept_over(float(exact[middle] + rounded[middle]) / 2)
    result = wb.check_port(net, None, x, dtype="bf16")
    assert result and "near_tie" in {note.kind for note in result.warnings}
    assert wb.check_port(net, net.but(kept_over(0.4)), x, dtype="bf16").verdict == "wrong"
    half = copy.deepcopy(net).bfloat16()
    assert "near tie" in wb.check_port(net, lambda x: half(x.bfloat16()), x).sentence()
    with torch.no_grad():
        assert wb.check_port(net, {"output": half(x.bfloat16())}, x, dtype="bf16").verdict == "undecided"


def test_undecided_fails_a_run_and_a_replay_alone_proves_nothing(tmp_path):
    net, x = Net(plain), torch.randn(16, 32)
    half = copy.deepcopy(net).bfloat16()
    with torch.no_grad():
        dump = {"first": 1.00001 * half.first(x.bfloat16()).float(), "output": 1.00001 * half(x.bfloat16()).float()}
    result = wb.check_port(net, dump, x)
    assert (result.verdict, result.first_bad, "give dtype" in result.reason) == ("undecided", None, True)
    assert wb.check_port(net, dump, x, dtype="bf16")
    run = wb.start_run("mine", values={"out": tmp_path})
    run.add(result)
    with pytest.raises(wb.WorkbenchError, match="status undecided"):
        run.finish("It is undecided.")
    assert headline.summary_cards(run.record)[2].value == "undecided"

    assert wb.check_port(net, net, x).verdict == "not checked"
    with wb.open_session("cpu") as session:
        assert not wb.make_row(check=session.capture(net, x).check)["checked"]


class History:
    def __init__(self, rows):
        self.parts = [History.Part(rows)]

    @dataclasses.dataclass
    class Part:
        rows: torch.Tensor


def test_a_cache_object_is_the_same_for_every_call():
    lengths = set()

    def step(net, x, history):
        part = history.parts[0]
        part.rows = torch.cat([part.rows, net.first(x)])
        return torch.distributions.Normal(net.last(part.rows), 1.0)

    net, inputs = Net(step), {"x": torch.randn(1, 32), "history": History(torch.randn(5, 32))}
    net.last.register_forward_hook(lambda _, rows, __: lengths.add(len(*rows)))
    assert wb.check_port(net, None, inputs, dtype="bf16").check.rel_l2 > 1e-4
    assert wb.measure(net, inputs, dtype="bf16", warmup=1, reps=6).work.flops == 2 * 32 * (32 + 6 * 8)
    assert (lengths, len(inputs["history"].parts[0].rows)) == ({6}, 5)
    assert wb.check_port(net, lambda x, history: net(x, history), inputs) and lengths == {6}
    wider = net.but(lambda net, x, history: torch.distributions.Normal(step(net, x, history).loc, 2.0))
    assert "scale" in wb.check_port(net, wider, inputs).reason
    assert type(objects.closed(objects.opened(inputs))["history"]) is History


@pytest.mark.parametrize("draw", [torch.randn_like, lambda x: torch.as_tensor(np.random.rand(*x.shape)).to(x)])
def test_noise_is_drawn_alike(draw):
    net, x = Net(lambda net, x: plain(net, x + draw(x))), torch.randn(8, 32)
    state = torch.get_rng_state()
    assert wb.check_port(net, None, x, dtype="bf16").check.rel_l2 < 0.01
    assert torch.equal(state, torch.get_rng_state())
    assert wb.check_port(net, net.but(lambda net, x: plain(net, x + 2 * draw(x))), x).first_bad == "first (input)"
    assert wb.measure(net, x, warmup=1, reps=6).timing.median_ms


def test_a_timestep_stays_in_float32():
    def denoise(net, x, t):
        waves = (t.float()[:, None] * 0.8 ** torch.arange(32)).sin()
        return net.last(x + net.first(waves.to(x.dtype)))

    net, inputs = Net(denoise), (torch.randn(3, 32), torch.tensor([997.3, 801.1, 642.2]))
    for dtype in ("bf16", "bfp8_b"):
        assert wb.check_port(net, None, inputs, dtype=dtype).check.rel_l2 < 0.02
    lossy = net.but(lambda net, x, t: denoise(net, x, t.to(x.dtype))).bfloat16()
    assert wb.check_port(net, lossy, inputs).first_bad == "first (input)"


def test_positions_that_the_model_computes_in_its_own_format_are_no_fault():
    class Positions(nn.Module):
        step = 0.8

        def forward(self, dtype):
            return (torch.arange(16, dtype=dtype)[:, None] * self.step ** torch.arange(32).to(dtype)).sin()

    net, x = Net(lambda net, x: plain(net, x + net.positions(x.dtype))), torch.randn(16, 32)
    net.positions = Positions()
    assert wb.check_port(net, None, x, dtype="bf16")
    port = copy.deepcopy(net).bfloat16()
    port.positions.step = 0.7
    with torch.no_grad():
        assert wb.check_port(net, {"positions": port.positions(torch.bfloat16)}, x).first_bad == "positions"


def test_autocast_and_exported_programs_are_ports():
    def mixed(net, x):
        with torch.autocast("cpu", torch.bfloat16):
            return plain(net, x)

    net, x = Net(plain), torch.randn(8, 32)
    result = wb.check_port(net, net.but(mixed), x)
    assert result and result.about.dtype == "bf16"
    assert wb.check_port(net, torch.export.export(net, (x,)), x)
    faulty = copy.deepcopy(net)
    faulty.first.bias.data.zero_()
    assert wb.check_port(net, torch.export.export(faulty, (x,)), x).first_bad == "first"


def test_borrowed_weights_are_left_as_they_were(monkeypatch):
    monkeypatch.setattr(copies, "LEAST_BYTES", 0)
    monkeypatch.setattr(copies, "LEAST_TOTAL", 0)
    addresses = set()

    def clipping(net, x):
        net.first.weight.data[:4].clamp_(-0.01, 0.01)
        return plain(net, x)

    net = Net(clipping)
    net.last.register_forward_hook(lambda last, *_: addresses.add(last.weight.data_ptr()))
    before = copy.deepcopy(net.state_dict())
    assert wb.check_port(net, None, torch.randn(8, 32), dtype="bf16")
    assert wb.check_port(net, copy.deepcopy(net), torch.randn(8, 32), dtype="int8")
    assert net.last.weight.data_ptr() in addresses
    assert all(torch.equal(before[name], x) for name, x in net.state_dict().items())


@pytest.mark.parametrize(("dtype", "half"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_the_emulation_rounds_where_torch_does(dtype, half):
    net, x = Net(lambda net, x: net.last(3 * net.first(x).sigmoid() + x)), torch.randn(64, 32)
    chosen = dict.fromkeys(dict(net.named_parameters()), dtype)
    with torch.no_grad():
        emulated = op_rounding.Emulation(net, chosen, dtype).run(net, (x,), {})
        assert (emulated == net.to(half)(x.to(half))).float().mean() > 0.98
    quick = op_rounding._quickly(x, emulation.REORDERED)
    assert wb.check_close(quick, x).rel_l2 == pytest.approx(
        wb.check_close(emulation.rounded(x.numpy(), emulation.REORDERED), x).rel_l2, rel=0.01
    )


@pytest.mark.parametrize(("flips", "passed"), [(2, True), (30, False)])
def test_a_replay_may_decide_a_near_tie_otherwise(flips, passed):
    calls = []

    def ranked(x):
        calls.append(x)
        order = x.argsort()
        if len(calls) > 2:  # the replay
            order[:flips] = order[:flips].flip(0)
        return x * 2, order

    with wb.open_session("cpu") as session:
        assert session.capture(ranked, torch.randn(40)).check.passed == passed


@pytest.mark.parametrize("stated", [{"tolerance": 0.01}, {"tolerance": {"output": 0.01}}, {"pcc": 0.99995}])
def test_what_is_stated_decides_alone_in_any_spelling(stated):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)), torch.randn(32, 64)
    port = copy.deepcopy(model)
    port[1].approximate = "tanh"
    assert wb.check_port(model, port, x).first_bad == "1"
    result = wb.check_port(model, port, x, **stated)
    assert (result.verdict, result.outputs.limit[0]) == ("right", pytest.approx(0.01, rel=0.01))


def test_a_large_error_that_the_format_explains_is_undecided():
    torch.manual_seed(0)
    model, x = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4))), torch.randn(32, 64)
    verdicts = [wb.check_port(model, None, x, dtype="bfp4_b", tolerance=limit).verdict for limit in (None, 0.5, 0.05)]
    assert verdicts == ["undecided", "right", "wrong"]


def test_an_inner_tap_never_stands_in_for_the_output():
    inner, output = torch.randn(2, 8, 64)
    assert wb.check_port({"fc1": inner, "output": output}, {"fc1": inner, "logits": 0 * output}).verdict == "undecided"


def test_tokens_give_the_first_step_that_differs():
    tokens = torch.arange(24).reshape(2, 12)
    result = wb.check_port(lambda x: x + 1, lambda x: x + 1 + (x % 12 >= 7), tokens, data=[])
    assert (result.verdict, result.check.first_difference) == ("wrong", (0, 7))
