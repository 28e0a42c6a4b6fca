import copy
import dataclasses

import pytest
import torch
from support import papermill, run_cells, said_twice
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import workbench as wb
from workbench.studies.your_model import example


class Language(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.embed, self.head, self.unused = nn.Embedding(100, 16), nn.Linear(16, 100, bias=False), nn.Linear(9, 9)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)[None, None]
        return self.head(functional.scaled_dot_product_attention(x, x, x))


class Branching(Language):
    def forward(self, tokens):
        return super().forward(tokens) if tokens.sum() else None


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        self.skip = 1.0

    def forward(self, x):
        return self.act(self.act(self.norm(self.conv(x))) + self.skip * x)


def resnet():
    return nn.Sequential(Residual(), Residual(), Residual()), (torch.randn(2, 8, 24, 24),)


@pytest.mark.parametrize("factory", [example.factory, resnet, lambda: (Language(True), (torch.arange(5),))])
def test_count_agrees_with_torch_and_changes_nothing(factory):
    module, inputs = factory()
    before = copy.deepcopy(module.state_dict())
    counted = wb.count(module, *inputs)
    with FlopCounterMode(display=False) as counter:
        copy.deepcopy(module).to("meta")(*(x.to("meta") for x in inputs))
    assert (counted.flops, counted.ran) == (counter.get_total_flops(), False)
    assert all(torch.equal(before[name], value) for name, value in module.state_dict().items())


def test_tied_weights_count_once_and_a_lookup_only_its_rows():
    tokens = torch.arange(5)
    assert wb.count(Language(tied=True), tokens).total_bytes == 100 * 16 * 4
    assert wb.count(Language(tied=False), tokens).total_bytes == (100 + 5) * 16 * 4
    assert wb.count(Language(tied=True), tokens).parameter_bytes == (100 * 16 + 90) * 4


def test_a_module_that_branches_on_values_is_run():
    plain, branching = (wb.count(kind(True), torch.arange(5)) for kind in (Language, Branching))
    assert (branching.ran, branching.flops, branching.total_bytes) == (True, plain.flops, plain.total_bytes)


@pytest.mark.parametrize("dtype", ["bf16", "float32"])
@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (lambda m: None, None),
        (lambda m: m[1].conv.weight.copy_(m[1].conv.weight.transpose(0, 1).clone()), "1.conv"),
        (lambda m: m[0].norm.running_var.mul_(2), "0.norm"),
        (lambda m: setattr(m[2], "skip", 0.5), "2.act (input) #2"),
    ],
)
def test_the_first_bad_module_is_named(fault, named, dtype):
    torch.manual_seed(0)
    model, inputs = resnet()
    port = copy.deepcopy(model.eval())
    with torch.no_grad():
        fault(port)
    result = wb.check_port(model, port, inputs, dtype=dtype)
    assert result.summary()["first_bad_tap"] == named
    assert (result.layers.status == "wrong").sum() == bool(named)  # what follows only inherits it


CANCELS = """
import torch
class Offset(torch.nn.Module):
    def forward(self, x):
        return (x + 100) - 100
def lazy(model):
    model[1] = torch.nn.Tanh()
    return model
def make():
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), Offset(), torch.nn.Linear(32, 32))
    return model, {"input": torch.randn(8, 32)}
"""


@pytest.mark.slow
def test_the_notebook_gives_all_three_answers(tmp_path):
    (tmp_path / "mine.py").write_text(CANCELS)
    options = {"model": f"{tmp_path}/mine.py:make", "device": "cpu", "reps": 5}
    assert run_cells("your_model", tmp_path / "bf16", **options).record["summary"]["verdict"] == "undecided"
    result = papermill("your_model", tmp_path, {"PYTHONPATH": str(tmp_path)}, port="mine:lazy", **options)
    assert said_twice(result) == []
    assert "how far is that from the floor" in result.report  # the notebook's opening
    assert "Error along the depth" in result.report  # a failed run still draws everything
    summary = result.record["summary"]
    assert (summary["first_bad_tap"], summary["flops"], summary["total_bytes"]) == (
        "1",
        2 * 2 * 8 * 32 * 32,
        2 * 33 * 32 * 2,
    )
    wrong, reference = result.record["rows"][:2]
    assert (wrong["status"], wrong["median_ms"]) == ("wrong", None)
    assert reference["x_floor"] == pytest.approx(reference["median_ms"] / reference["floor_ms"])
    assert (result.record["implementation"], result.record["status"]) == ("mine:lazy", "failed")


def test_plain_attributes_and_torchscript_are_counted():
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.ones(8, 8)

        def forward(self, x):
            return x @ self.w

    for module in (Plain(), torch.jit.script(nn.Linear(8, 8, bias=False))):
        counted = wb.count(module, torch.ones(2, 8))
        assert (counted.total_bytes, counted.flops) == (256, 256)


@dataclasses.dataclass
class Output:
    y: torch.Tensor


class Scaled(nn.Module):
    def __init__(self, scale, noise=0):
        super().__init__()
        self.scale, self.noise = scale, noise

    def forward(self, x):
        return Output(self.scale * x + self.noise * torch.randn_like(x))


def test_the_tensors_of_a_dataclass_are_compared():
    assert wb.check_port(Scaled(1), Scaled(-5), torch.randn(4, 32)).first_bad == "(whole model)"
