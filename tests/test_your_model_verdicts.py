"""A wrong port is never called right, nor a right one wrong."""

import copy
import functools

import numpy as np
import pytest
import torch
import your_models
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

import workbench as wb

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def judge(tmp_path):
    return functools.partial(your_models.judge, tmp_path)


class Step(nn.Module):
    """A module of one function, which may read the module's tables and settings."""

    def __init__(self, fn, **own):
        super().__init__()
        self.fn = fn
        for name, value in own.items():
            if torch.is_tensor(value):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, *args):
        return self.fn(self, *args)


def between(*middle, rows=16):
    return nn.Sequential(nn.Linear(32, 32), *middle, nn.Linear(32, 32)), torch.randn(rows, 32)


def changed(change):
    """A port factory, from a function that edits the reference's copy."""

    def port(model):
        with torch.no_grad():
            change(model)
        return model

    return port


def test_two_files_of_one_name_are_two_models(judge, tmp_path):
    source = "import torch, gains\ndef make():\n    net = torch.nn.Sequential(torch.nn.Linear(8, 8))\n"
    source += "    net[0].weight.data *= gains.GAIN\n    return net, torch.randn(4, 8)\n"
    for folder, gain in (("old", 1), ("new", -1)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "twin.py").write_text(source)
        (tmp_path / folder / "gains.py").write_text(f"GAIN = {gain}")
    assert judge(f"{tmp_path}/old/twin.py:make", f"{tmp_path}/new/twin.py:make").blamed == "0"


@pytest.mark.parametrize("dtype", ["float32", "bf16", "fp16"])
@pytest.mark.parametrize("fill", [-1e4, -1e9, "least", -torch.inf])
@pytest.mark.parametrize("added", [False, True])
def test_a_mask_hides_no_fault_and_fails_no_right_port(judge, fill, added, dtype):
    def masked(own, x):
        value = torch.finfo(x.dtype).min if fill == "least" or (dtype, fill) == ("fp16", -1e9) else fill
        hidden = torch.ones(16, 32, dtype=torch.bool).triu(own.diagonal)
        if added:
            return own.gain * x + torch.zeros_like(x).masked_fill(hidden, value)
        return (own.gain * x).masked_fill(hidden, value)

    def model():
        return nn.Sequential(nn.Linear(32, 32), Step(masked, gain=1, diagonal=4)), torch.randn(16, 32)

    assert judge(model, lambda model: model, dtype=dtype).right
    for name, value in (("gain", -1), ("diagonal", 5), ("gain", torch.nan)):
        found = judge(model, changed(lambda m: setattr(m[1], name, value)), dtype=dtype)  # noqa: B023
        assert (found.output.passed, found.blamed) == (False, "1")


def complex_turn(own, x):
    return torch.view_as_real(torch.view_as_complex(x.float().reshape(16, 16, 2)) * own.turns).flatten(1).type_as(x)


def test_a_complex_table_keeps_its_imaginary_part(judge):
    def model():
        return between(Step(complex_turn, turns=torch.polar(torch.ones(16, 16), torch.randn(16, 16))))

    assert judge(model).right
    assert judge(model, changed(lambda m: m[1].turns.imag.neg_())).blamed == "1"


@pytest.mark.parametrize("narrows", [True, False])
def test_frequencies_stay_in_float32(judge, narrows):
    def rotate(own, x):
        waves = (torch.arange(3000, 3016)[:, None] * own.frequencies).cos()
        return x * (waves.to(x.dtype) if narrows else waves)

    def model():
        return between(Step(rotate, frequencies=100 ** -torch.rand(32)))

    found = judge(model, dtype="bf16")
    assert found.right and found.output.rel_l2 < 0.01
    if narrows:
        cast_by_hand = judge(model, lambda model: model.bfloat16())
        assert cast_by_hand.blamed == "1" and "cast" in cast_by_hand.notes


@pytest.mark.parametrize(
    ("pack", "unpack", "tap"),
    [
        (lambda a, b: (a, b), lambda y: y[0] + y[1], "1[1]"),
        (lambda a, b: {"a": a, "rest": [None, b]}, lambda y: y["a"] + y["rest"][1], "1['rest'][1]"),
        (lambda a, b: (a, b.argmax(-1)), lambda y: y[0] + y[1][:, None] / 32, "1[1]"),
    ],
)
def test_every_output_is_tapped(judge, pack, unpack, tap):
    def model():
        return between(Step(lambda own, x: pack(x + 1, own.sign * x), sign=1), Step(lambda _, y: unpack(y)))

    found = judge(model, changed(lambda m: setattr(m[1], "sign", -1)), dtype="float32")
    assert [row["tap"] for row in found.taps if row["status"] == "wrong"] == [tap]


@pytest.mark.parametrize(("dtype", "gain"), [("float32", 1.08), ("float32", 1.001), ("fp16", 1.02), ("bf16", 1.08)])
def test_the_tolerance_follows_the_format(judge, dtype, gain):
    def model():
        return between(Step(lambda own, x: own.gain * x, gain=1.0))[0][:2], torch.randn(16, 32)

    found = judge(model, changed(lambda m: setattr(m[1], "gain", gain)), dtype=dtype)
    assert (found.output.passed, found.blamed) == (False, "1")


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (nn.GELU(), nn.GELU("tanh")),
        (nn.GELU(), Step(lambda _, x: x * torch.sigmoid(1.702 * x))),
        (nn.LayerNorm(32, 1e-5), nn.LayerNorm(32, 1e-6)),
        (nn.RMSNorm(32, 1e-6), nn.RMSNorm(32, 1e-5)),
        (nn.LayerNorm(32, 1e-12), Step(lambda _, x: functional.layer_norm(x, (32,), eps=1e-5))),
        (nn.LayerNorm(32, 1e-12), nn.LayerNorm(32, 1e-9)),  # which float32 hides too
    ],
)
@pytest.mark.parametrize("already_cast", [False, True])
def test_what_bf16_hides_is_found(judge, right, wrong, already_cast):
    def port(model):
        model[1] = copy.deepcopy(wrong)
        return model.bfloat16() if already_cast else model

    found = judge(lambda: between(right), port, dtype="bf16")
    assert (found.output.passed, found.blamed, found.right) == (True, "1", False)
    assert judge(lambda: between(right), lambda model: model.bfloat16() if already_cast else model).right


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(8)
        self.act = nn.ReLU(inplace=True)
        self.norm.running_mean.normal_(0, 0.3)
        self.norm.running_var.uniform_(0.3, 2)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return self.act(y)


def blocks():
    return nn.Sequential(Block(), Block(), Block()), torch.randn(1, 8, 12, 12)


def fold(model):
    for block in model:
        block.conv = nn.utils.fuse_conv_bn_eval(block.conv, block.norm)
        block.norm = nn.Identity()


@pytest.mark.parametrize("dtype", ["float32", "bf16"])
def test_folded_batchnorm_has_moved_and_a_later_fault_is_still_named(judge, dtype):
    found = judge(blocks, changed(fold), dtype=dtype)
    assert (found.right, found.moved) == (True, ["0.conv", "1.conv", "2.conv"])
    faulty = judge(blocks, changed(lambda m: (fold(m), setattr(m[1], "act", nn.LeakyReLU()))), dtype=dtype)
    assert (faulty.blamed, faulty.moved[0]) == ("1.act", "0.conv")
    badly_folded = judge(blocks, changed(lambda m: (fold(m), m[2].conv.bias.zero_())), dtype=dtype)
    assert badly_folded.blamed == "2.conv"


def normed():
    norm = nn.LayerNorm(32)
    nn.init.uniform_(norm.weight, 0.5, 2)
    return between(nn.ReLU(), nn.Linear(32, 32), norm, rows=32)


def gain_into_next(model):
    model[4].weight.mul_(model[3].weight)
    model[3].weight.fill_(1)


def scale_across_relu(model):
    model[0].weight.mul_(3)
    model[0].bias.mul_(3)
    model[2].weight.div_(3)


def channels_reordered(model):
    for x, axis in ((model[0].weight, 0), (model[0].bias, 0), (model[2].weight, 1)):
        x.copy_(x.flip(axis))


@pytest.mark.parametrize("move", [gain_into_next, scale_across_relu, channels_reordered])
@pytest.mark.parametrize("dtype", ["float32", "bf16"])
def test_other_moved_work(judge, move, dtype):
    found = judge(normed, changed(move), dtype=dtype)
    assert found.right and found.moved


def test_a_fault_that_fades_has_not_moved(judge):
    def model():
        return between(Step(lambda _, x: 1e-4 * x))

    found = judge(model, changed(lambda m: m[0].weight.neg_()), dtype="bf16")
    assert (found.output.rel_l2 < 0.01, found.blamed, found.moved) == (True, "0", [])


def padded_encoder():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)
    return encoder, {
        "src": torch.randn(2, 10, 32),
        "src_key_padding_mask": torch.arange(10) >= torch.tensor([[10], [7]]),
    }


def whole_transformer():
    net = nn.Transformer(32, 4, 1, 1, 64, batch_first=True)
    masks = {"src_key_padding_mask": torch.arange(10) >= torch.tensor([[9], [7]])}
    masks["tgt_mask"] = net.generate_square_subsequent_mask(6)
    return net, {"src": torch.randn(2, 10, 32), "tgt": torch.randn(2, 6, 32), **masks}


def packed_lstm():
    def pack(_, x):
        return nn.utils.rnn.pack_padded_sequence(x, torch.tensor([5, 3]))

    return nn.Sequential(Step(pack), nn.LSTM(8, 16)), torch.randn(5, 2, 8)


@pytest.mark.parametrize(
    ("model", "tap"),
    [
        (padded_encoder, "layers.1.linear2"),
        (whole_transformer, "decoder.layers.0.multihead_attn"),
        (packed_lstm, "1"),
        (lambda: between(nn.utils.weight_norm(nn.Linear(32, 32))), "1"),
        (lambda: between(nn.utils.spectral_norm(nn.Linear(32, 32))), "1"),
        (lambda: between(parametrizations.weight_norm(nn.Linear(32, 32))), "1"),
        (lambda: between(torch.jit.script(nn.Linear(32, 32))), "2"),
        (lambda: between(nn.LazyLinear(32)), "1"),
    ],
)
@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_stock_modules_are_right(judge, model, tap, dtype):
    found = judge(model, dtype=dtype)
    assert found.right and found.output.rel_l2 > 1e-4 and tap in found.compared


def test_padding_is_left_out_unless_the_model_fills_it(judge):
    slow_path = judge(padded_encoder, changed(lambda m: setattr(m, "use_nested_tensor", False)), dtype="float32")
    assert slow_path.right and "padding" in slow_path.notes

    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, _ = padded_encoder()

        def forward(self, x, lengths):
            return self.encoder(x, src_key_padding_mask=torch.arange(10) >= lengths[:, None]).mean(1)

    def pooled():
        return Pooled(), (torch.randn(2, 10, 32), torch.tensor([10, 7]))

    assert judge(pooled, dtype="int8").right
    slow_path = judge(pooled, changed(lambda m: setattr(m.encoder, "use_nested_tensor", False)))
    assert slow_path.right and "fast_path" in slow_path.notes

    class Zeroed(nn.Linear):
        zeroes = True

        def forward(self, x, attention_mask):
            return super().forward(x) * attention_mask[..., None] if self.zeroes else super().forward(x)

    def model():
        return Zeroed(8, 8), (torch.randn(2, 4, 8), torch.ones(2, 4).tril(2))

    assert not judge(model, changed(lambda m: setattr(m, "zeroes", False))).right


@pytest.mark.parametrize("boolean", [True, False])
def test_a_mask_may_be_written_in_the_other_way(judge, boolean):
    def causal(own, x):
        shown = torch.ones(16, 16, dtype=torch.bool).tril(own.diagonal)
        return x, shown if own.boolean else torch.zeros(16, 16, dtype=x.dtype).masked_fill(~shown, -torch.inf)

    def model():
        attend = Step(lambda _, given: functional.scaled_dot_product_attention(*[given[0]] * 3, given[1]))
        return between(Step(causal, boolean=boolean, diagonal=0), attend)

    assert judge(model, changed(lambda m: vars(m[1]).update(boolean=not boolean))).right
    assert judge(model, changed(lambda m: vars(m[1]).update(boolean=not boolean, diagonal=1))).blamed == "1[1]"


def test_a_wrapped_port_is_tapped(judge):
    def statically_quantised(model):
        wrapped = torch.ao.quantization.QuantWrapper(model).eval()
        wrapped.qconfig = torch.ao.quantization.default_qconfig
        torch.ao.quantization.prepare(wrapped, inplace=True)(torch.randn(256, 32))
        return torch.ao.quantization.convert(wrapped)

    def model():
        return between(nn.ReLU())

    for wrap in (nn.Sequential, statically_quantised):
        found = judge(model, lambda model: wrap(model))  # noqa: B023
        assert found.right and {"0", "2"} <= set(found.compared)
        assert judge(model, lambda model: wrap(changed(lambda m: m[2].weight.neg_())(model))).blamed == "2"  # noqa: B023


def test_weights_that_cannot_be_rounded_are_not_called_emulated(judge):
    def frozen(model):
        return torch.jit.freeze(torch.jit.script(model))

    assert judge(blocks, frozen, dtype="float32").right
    with pytest.raises(wb.WorkbenchError, match="the port in bf16 fails"):
        judge(blocks, frozen)
    with pytest.raises(wb.WorkbenchError, match="no parameters that can be reached"):
        judge(blocks, frozen, dtype="int8")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["whole", "part", "in place"])
def test_compiled_modules_are_tapped(judge, how):
    def compiled(model):
        if how == "whole":
            return torch.compile(model, backend="eager")
        if how == "part":
            model[1] = torch.compile(model[1], backend="eager")
        else:
            model.compile(backend="eager")
        return model

    found = judge(blocks, compiled)
    assert found.right and len(found.compared) == len(found.taps) - 1 > 12  # all but the model's input
    assert judge(blocks, lambda model: compiled(changed(lambda m: m[1].conv.weight.neg_())(model))).blamed == "1.conv"


def test_the_users_module_and_written_input_are_left_alone(tmp_path):
    seen = []

    def doubling(_, x):
        return x.mul_(2)

    net = nn.Sequential(Step(doubling), nn.BatchNorm1d(32), nn.Linear(32, 32))
    net[0].register_forward_pre_hook(lambda _, x: seen.append(float(x[0].abs().max())))
    x = torch.ones(16, 32)
    before = copy.deepcopy(net.state_dict())
    record = your_models.run_notebook(tmp_path, model=lambda: (net, x))
    assert record["status"] == "ok" and max(seen) < 1.5
    assert net.training and x.eq(1).all()
    assert all(np.array_equal(before[name], value) for name, value in net.state_dict().items())

    summary = record["summary"]
    assert summary["time_ratio_low"] <= summary["time_ratio"] <= summary["time_ratio_high"]
    assert "the float32 reference" in record["finding"].partition(". ")[0]


@pytest.mark.parametrize("kind", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "torch"])
def test_a_quantised_module_is_judged_by_its_format(judge, kind):
    def quantised(model):
        if kind == "torch":
            return torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
        from torchao import quantization

        quantization.quantize_(model, getattr(quantization, kind)())
        return model

    def model():
        return between(nn.GELU(), nn.Linear(32, 32), rows=32)

    found = judge(model, quantised)
    assert found.right and 1e-3 < found.output.rel_l2 < 0.05
    assert judge(model, lambda model: quantised(changed(lambda m: m[2].weight.mul_(1.3))(model))).blamed == "2"
    other_gelu = changed(lambda m: setattr(m[1], "approximate", "tanh"))
    assert judge(model, lambda model: quantised(other_gelu(model))).blamed == "1"
    folded = judge(normed, lambda model: quantised(changed(gain_into_next)(model)))
    assert folded.right and folded.moved == ["3"]
