"""Ports that were written again: they share no name with their reference, and have no taps."""

import copy
import inspect

import jax
import jax.numpy as jnp
import pytest
import torch
from support import ROOT
from torch import nn
from torch.nn import functional

import workbench as wb

pytestmark = pytest.mark.filterwarnings("ignore")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.gate, self.up, self.down = nn.Linear(32, 48), nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block(), Block()).eval().requires_grad_(False)


@pytest.fixture
def x():
    return torch.randn(2, 12, 32, generator=torch.Generator().manual_seed(1))


def carried(model, lost=""):
    """Each block's weights, with its gate and up fused. `lost` is a bias that is left behind."""
    state = {name: 0 * w if name == lost else w for name, w in model.state_dict().items()}
    return [
        (
            torch.cat([state[f"{i}.gate.weight"], state[f"{i}.up.weight"]]).T,
            torch.cat([state[f"{i}.gate.bias"], state[f"{i}.up.bias"]]),
            state[f"{i}.down.weight"].T,
            state[f"{i}.down.bias"],
        )
        for i in range(3)
    ]


def in_torch(model, lost="", dtype=torch.float32):
    layers = [[w.to(dtype) for w in layer] for layer in carried(model, lost)]

    def port(x):
        x = x.to(dtype).transpose(0, 1)  # tokens first
        for wide, wide_bias, narrow, narrow_bias in layers:
            a, b = (functional.layer_norm(x, [32]) @ wide + wide_bias).chunk(2, -1)
            y = (functional.silu(a) * b) @ narrow + narrow_bias
            x = x + y
        return x.transpose(0, 1)

    return port


def in_jax(model, lost=""):
    stacked = [jnp.stack([w.numpy() for w in same]) for same in zip(*carried(model, lost), strict=True)]

    def block(x, w):
        a, b = jnp.split(jax.nn.standardize(x, epsilon=1e-5) @ w[0] + w[1], 2, -1)
        return x + ((jax.nn.silu(a) * b) @ w[2] + w[3]), None

    return jax.jit(lambda x: jax.lax.scan(block, x, stacked)[0])


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_rewrites.py:{first + next(i for i, line in enumerate(lines) if text in line)}"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_function_with_fused_weights_and_other_axes(model, x, dtype):
    sound = wb.check_port(model, in_torch(model, dtype=dtype), x)
    assert sound.verdict == "right"
    assert {"1.norm", "1.gate", "1.up", "1.down"} <= set(sound.layers.query("status == 'ok'").tap)
    for module, text in (("1.up", "@ wide"), ("2.down", "@ narrow")):
        faulty = wb.check_port(model, in_torch(model, f"{module}.bias", dtype), x)
        assert (faulty.verdict, faulty.first_bad) == ("wrong", module)
        assert faulty.layers.set_index("tap").port[module].startswith(line_of(in_torch, text))


def test_jax_under_jit_and_scan_on_either_side(model, x):
    assert wb.check_port(model, in_jax(model), x).verdict == "right"
    assert wb.check_port(model, in_jax(model, "1.down.bias"), x).first_bad == "1.down"
    assert wb.check_port(in_jax(model), model, x).verdict == "right"
    swapped = wb.check_port(in_jax(model, "1.down.bias"), model, x)
    assert (swapped.verdict, swapped.first_bad.split()[0]) == ("wrong", line_of(in_jax, "return x +"))


@pytest.mark.parametrize("form", [torch.jit.trace, lambda module, x: torch.export.export(module, (x,))])
def test_a_traced_or_exported_program_on_either_side(model, x, form):
    faulty = copy.deepcopy(model)
    faulty[1].up.bias.zero_()
    assert wb.check_port(model, form(model, x), x).verdict == "right"
    assert wb.check_port(model, form(faulty, x), x).first_bad == "1.up"
    assert wb.check_port(form(model, x), faulty, x).first_bad == "1.up"


def test_a_fault_that_only_the_compiled_code_has(model, x):
    def lowering(graph, _):
        [node for node in graph.graph.nodes if node.target is functional.silu][1].target = functional.relu
        graph.recompile()
        return graph.forward

    result = wb.check_port(model, torch.compile(copy.deepcopy(model), backend=lowering), x)
    assert (result.verdict, result.first_bad) == ("wrong", "1")


def test_a_module_that_the_port_leaves_out_is_named(x):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.LayerNorm(32), nn.Linear(32, 8)).eval()
    assert wb.check_port(model, lambda x: model[3](model[0](x).tanh()), x).first_bad == "2"


def test_values_win_over_a_name(x):
    """The port's `0` holds the linear layer and its ReLU."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()).eval()
    with torch.no_grad():
        first = model[:2](x)
        sound, faulty = ({"0": first, "output": (gain * model[2](first)).relu()} for gain in (1, 1.2))
    assert wb.check_port(model, sound, x).verdict == "right"
    assert wb.check_port(model, faulty, x).first_bad == "2"


def test_a_dump_is_the_reference_of_a_live_port(model, x):
    dump = {"input": x, "first": model[0](x), "second": model[:2](x), "output": model(x)}
    assert wb.check_port(dump, in_torch(model), x).verdict == "right"
    faulty = wb.check_port(dump, in_torch(model, "1.down.bias"), x)
    assert (faulty.verdict, faulty.layers.covers.dropna().item()) == ("wrong", ["second", "output"])


@pytest.mark.slow
@torch.no_grad()
def test_transformers_against_the_zoo_s_rewrites(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import rewrites

    for make in (rewrites.pairs.bert, rewrites.pairs.gpt2):
        sound, *faulty = rewrites.run_pair(make, ["bf16"], slice(0, 9, 2))
        assert sound["verdict"] == "right"
        assert [cell["placed"] for cell in faulty] == [True] * 5
