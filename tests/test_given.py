"""A call runs what it was given, and leaves it as it was. The policies stand in for those that people ship."""

import collections
import concurrent.futures
import copy
import functools
import random

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnxruntime.transformers.float16 import convert_float_to_float16
from support import in_subprocess, needs_ttnn
from torch import nn

import workbench as wb
from workbench.backends.torch import copies

pytestmark = pytest.mark.filterwarnings("ignore")
QUICK = {"warmup": 1, "reps": 4}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def mlp(inputs=32, outputs=32):
    return nn.Sequential(nn.Linear(inputs, 64), nn.GELU(), nn.Linear(64, outputs)).eval()


class Chunking(nn.Module):
    """Plans five actions at once and hands them out one by one, as ACT does."""

    def __init__(self):
        super().__init__()
        self.net = mlp(32, 5 * 32)
        self.actions = collections.deque(maxlen=5)

    def plan(self, state):
        return self.net(state).view(5, 32)

    @torch.no_grad()
    def select_action(self, batch, noise=None):
        if not self.actions:
            self.actions.extend(self.plan(batch["observation.state"]))
        return self.actions.popleft()


class Diffusing(Chunking):
    """Also keeps its last observations, and draws its own noise, as Diffusion Policy does."""

    def __init__(self):
        super().__init__()
        self.net = mlp(64, 32)
        self.seen = collections.deque(maxlen=2)

    def plan(self, state):
        self.seen.append(state)
        context = torch.stack(list(self.seen)).mean(0).expand(5, 32)
        actions = torch.randn(5, 32, dtype=state.dtype)
        for _ in range(2):
            actions = actions - self.net(torch.cat([actions, context], 1))
        return actions


def episode(ticks=7):
    return [{"observation.state": x} for x in torch.randn(ticks, 1, 32)]


def policy_case(kind):
    model = kind().eval()
    port = copy.deepcopy(model)
    port.net[1] = nn.ReLU()
    return model.select_action, port.select_action, episode(), "net.1"


def language_case():
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, initializer_range=0.2, eos_token_id=None)
    model = transformers.LlamaForCausalLM(config).eval()
    port = copy.deepcopy(model)
    port.model.layers[1].mlp.act_fn = nn.ReLU()
    data = [{"input_ids": ids, "max_new_tokens": 2} for ids in torch.randint(3, 96, (6, 1, 6))]
    return model.generate, port.generate, data, "model.layers.1.mlp.act_fn"


@pytest.mark.parametrize(
    "case", [functools.partial(policy_case, Chunking), functools.partial(policy_case, Diffusing), language_case]
)
def test_a_shipped_method_goes_through_the_five_calls(case):
    torch.manual_seed(0)
    method, faulty, data, place = case()
    work = wb.measure(method, data[0], **QUICK).work
    assert work.flops > 0
    assert wb.predict(method, data[0], target="thor", dtype="fp16").work.flops == work.flops
    assert place in set(wb.profile(method, data[0], passes=1).ops.module)
    assert wb.check_port(method, copy.deepcopy(method), data=data).verdict == "right"
    assert wb.check_port(method, faulty, data=data).first_bad == place
    assert wb.search_precision(method, data, error_budget=0.3, target="p150", formats="bf16,bfp8_b").verdict == "met"
    assert not getattr(method.__self__, "actions", ())


@pytest.mark.parametrize("wrap", [lambda method: method, lambda method: lambda batch: method(batch)])
def test_each_timed_sample_starts_from_the_given_state(wrap):
    policy = Chunking().eval()
    calls = []
    policy.net.register_forward_hook(lambda *_: calls.append(1))
    timing = wb.measure(wrap(policy.select_action), episode()[0], warmup=0, reps=40).timing
    assert len(calls) > len(timing.samples_ms) == 40
    assert not policy.actions


def test_what_a_first_call_sets_up_is_not_timed_again_and_a_kept_answer_is():
    made = []

    class Lazy(nn.Linear):
        kept = None

        def forward(self, x):
            if self.kept is None:
                made.append(1)
                self.kept = super().forward(x) if self.keeps_answer else self.weight.T.contiguous()
            return self.kept if self.keeps_answer else x @ self.kept

    for Lazy.keeps_answer in (False, True):
        made.clear()
        wb.measure(Lazy(8, 8), torch.randn(2, 8), warmup=0, reps=30)
        assert (len(made) > 30) == Lazy.keeps_answer


@pytest.mark.parametrize(
    "call",
    [
        wb.measure,
        wb.profile,
        wb.predict,
        lambda method, batch: wb.check_port(method, None, batch, dtype="bf16"),
        lambda method, batch: wb.search_precision(method, episode(), error_budget=0.1),
    ],
)
def test_a_call_that_only_pops_a_queue_is_refused(call):
    policy = Chunking().eval()
    policy.select_action(episode()[0])
    with pytest.raises(wb.WorkbenchError, match="reads none of its model's weights"):
        call(policy.select_action, episode()[0])
    assert len(policy.actions) == 4


class Recurrent(nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.cell = nn.GRUCell(32, 32)
        self.register_buffer("hidden", torch.zeros(1, 32))
        self.keep = keep

    def forward(self, x):
        self.keep(self, hidden := self.cell(x, self.hidden))
        return self.hidden if self.keep is KEEP["in place"] else hidden


KEEP = {
    "assigned": lambda model, x: setattr(model, "hidden", x),
    "in place": lambda model, x: model.hidden.copy_(x),
    "as data": lambda model, x: setattr(model.hidden, "data", x),
}


@pytest.mark.parametrize("how", KEEP)
def test_each_side_carries_its_own_state(how):
    model = Recurrent(KEEP[how]).eval()
    ticks = list(torch.randn(4, 1, 32))
    forgetful = copy.deepcopy(model)
    forgetful.keep = lambda *_: None
    assert wb.check_port(model, copy.deepcopy(model).bfloat16(), data=ticks).verdict == "right"
    assert wb.check_port(model, lambda x: model(x), data=ticks).verdict == "right"
    assert list(wb.check_port(model, forgetful, data=ticks).inputs.status) == ["ok", "wrong", "wrong", "wrong"]
    assert wb.check_port(model, forgetful, ticks[0]).verdict == "wrong"
    assert not model.hidden.any()


def test_a_numpy_function_carries_its_state_and_its_generator():
    def smoothing(share):
        last = np.zeros(8, np.float32)
        rng = np.random.default_rng(0)

        def step(x):
            last[:] = share * last + np.asarray(x) + rng.standard_normal(8)
            return last

        return step, last

    (model, last), (same, _), (other, _) = map(smoothing, (0.5, 0.5, 0.0))
    ticks = list(torch.randn(3, 8))
    assert [wb.check_port(model, port, data=ticks).verdict for port in (same, other)] == ["right", "wrong"]
    assert not last.any()


class Scored(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x, labels=None):
        assert labels is None
        return self.net(x)


def loader(*tensors):
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*tensors), batch_size=4)


@pytest.mark.parametrize("kind", [Scored, mlp])
def test_labels_do_not_reach_the_model(kind):
    model = kind()
    x, y = torch.randn(32, 32), torch.randint(32, (32,))
    assert len(wb.check_port(model, None, data=loader(x, y), dtype="bf16").inputs) == 8
    assert wb.search_precision(model, loader(x, y), error_budget=0.05).verdict == "met"
    assert wb.measure(model, next(iter(loader(x, y))), **QUICK).work.flops == 2 * 4 * 2 * 32 * 64


def test_a_second_array_is_a_mask_or_else_a_question():
    class Masked(Scored):
        def forward(self, x, mask=None):
            return self.net(x) * mask

    x = torch.randn(8, 32)
    assert wb.check_port(Masked(), None, data=loader(x, x > 0), dtype="bf16")
    with pytest.raises(wb.WorkbenchError, match="may be labels, or the model's mask"):
        wb.check_port(Masked(), None, data=loader(x, torch.arange(8)), dtype="bf16")


def test_a_spent_generator_is_an_error():
    with pytest.raises(wb.WorkbenchError, match="only once"):
        wb.check_port(mlp(), None, torch.randn(2, 32), data=iter([]), dtype="bf16")


def test_a_ports_crash_names_its_module_and_line():
    class Timed(Scored):
        def forward(self, x):
            return x + self.net(torch.arange(32.0).sin())

    model, x = Timed(), torch.randn(2, 32)
    for port in (copy.deepcopy(model).bfloat16(), copy.deepcopy(model)):
        with pytest.raises(wb.WorkbenchError, match=r"in net\.0 \(Linear\) at test_given\.py:\d+"):
            wb.check_port(model, port, x, dtype="bf16")
    assert wb.check_port(model, None, x, dtype="bf16").labels["numerics"] == "emulated"


@pytest.mark.parametrize("wrap", [lambda port: port, lambda port: lambda x: port(x)])
def test_train_mode(wrap):
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout()).train()
    port, x = copy.deepcopy(model), torch.randn(8, 32)
    both = wb.check_port(wrap(model), wrap(port), x)
    assert (both.verdict, "ran in eval mode" in both.sentence()) == ("right", True)
    assert model.training and port.training
    left = wb.check_port(wrap(model.eval()), wrap(port), x)
    assert (left.verdict, "port is in train mode" in left.sentence()) == ("wrong", True)
    assert port[1].num_batches_tracked == 0


def exported(model, inputs, path, **options):
    torch.onnx.export(model, inputs, path, dynamo=False, **options)
    return path


def test_an_fp16_graph_overflows_as_it_would_in_fp16(tmp_path):
    class Norm(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y / (y * y).mean(-1, keepdim=True).sqrt()

    model, x = Norm(32, 32).eval(), torch.randn(4, 32)
    path = exported(model, x, tmp_path / "half.onnx")
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)
    assert [wb.check_port(model, path, scale * x, data=[]).verdict for scale in (1, 1000)] == ["right", "wrong"]


def test_a_graph_that_fits_only_in_another_order_is_undecided(tmp_path):
    class Difference(Scored):
        def forward(self, left, right):
            return self.net(left) - right

    class Swapped(Difference):
        def forward(self, left, right):
            return super().forward(right, left)

    model, port, inputs = Difference().eval(), Swapped(), tuple(torch.randn(2, 4, 32))
    port.net = model.net
    files = [exported(x, inputs, tmp_path / f"{i}.onnx", input_names=["a", "b"]) for i, x in enumerate((model, port))]
    assert [wb.check_port(model, file, inputs).verdict for file in files] == ["right", "undecided"]


def test_a_free_axis_is_tried_at_another_size(tmp_path):
    class Mean(Scored):
        def forward(self, x):
            return self.net(x).sum(0) / len(x)  # the exporter keeps the length as a constant

    model, x = Mean().eval(), torch.randn(6, 32)
    free = exported(model, x, tmp_path / "free.onnx", input_names=["x"], dynamic_axes={"x": {0: "rows"}})
    assert wb.check_port(model, free, x).verdict == "wrong"
    assert wb.check_port(model, exported(model, x, tmp_path / "fixed.onnx"), x).verdict == "right"


def test_a_model_runs_in_the_format_that_it_came_in():
    class Autocast(Scored):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return self.net(x)

    half, x = mlp().bfloat16(), torch.randn(4, 32)
    assert wb.measure(Autocast(), x, **QUICK).about.dtype == "bf16"
    assert wb.check_port(half, lambda x: half(x), x.bfloat16()).about.dtype == "bf16"


def test_compiled_code_runs_compiled_wherever_it_is_called_from():
    doubling = torch.compile(lambda x: x.relu(), backend=lambda graph, _: lambda *args: [2 * graph(*args)[0]])

    class Plain(Scored):
        activation = staticmethod(torch.relu)

        def forward(self, x):
            return self.activation(self.net(x))

    class Port(Plain):
        activation = staticmethod(doubling)

    model, port = Plain(), Port()
    port.net = model.net
    assert wb.check_port(model, port, torch.randn(4, 32)).verdict == "wrong"


@pytest.mark.parametrize("call", [wb.measure, wb.profile, wb.predict, lambda m, x: wb.check_port(m, copy.copy(m), x)])
@pytest.mark.parametrize("write", [lambda w: w.clamp_(-0.01, 0.01), lambda w: w.numpy().fill(0)])
def test_shared_weights_are_left_as_they_were(monkeypatch, call, write):
    class Writing(nn.Linear):
        def forward(self, x):
            write(self.weight.data)
            return super().forward(x)

    monkeypatch.setattr(copies, "LEAST_BYTES", 0)
    monkeypatch.setattr(copies, "LEAST_TOTAL", 0)
    model = Writing(32, 32)
    before = model.weight.clone()
    call(model, torch.randn(2, 32))
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize("ending", [None, RuntimeError, KeyboardInterrupt])
def test_nothing_is_changed_by_a_call_in_a_thread_or_one_that_fails(ending):
    policy = Diffusing().eval()
    norm = nn.BatchNorm1d(32).train()
    calls = []

    def count(*_):
        calls.append(1)
        if ending and len(calls) > 12:
            raise ending

    def step(batch):
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"
        return norm(torch.randn(4, 32)) + policy.select_action(batch) + random.random() + np.random.rand()

    def settings():
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        return *generators, torch.backends.mkldnn.matmul.fp32_precision, norm.training, len(policy.seen)

    policy.net.register_forward_hook(count)
    batch = episode()[0]
    before = settings()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        errors = [job.exception() for job in [pool.submit(wb.measure, step, batch, reps=9) for _ in range(2)]]
    assert [error is None for error in errors] == [ending is None] * 2
    assert settings() == before


def test_a_flag_that_follows_another_still_does():
    def flags_after_a_call():
        import torch

        torch.backends.fp32_precision = "tf32"
        wb.check_port(nn.Linear(8, 8), None, torch.randn(2, 8), dtype="bf16")
        torch.backends.fp32_precision = "ieee"
        return {torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision}

    assert in_subprocess(flags_after_a_call) == {"ieee"}


@pytest.mark.slow
def test_ttnns_own_parameters():
    needs_ttnn()

    def flops():
        session = wb.open_session("tt-mock")
        import ttnn
        from ttnn.model_preprocessing import preprocess_model_parameters

        model = nn.ModuleDict({"fc": nn.Linear(64, 64)}).eval()
        parameters = preprocess_model_parameters(initialize_model=lambda: model, device=session.mesh)
        return wb.measure(lambda x: ttnn.linear(x, parameters.fc.weight), torch.randn(32, 64)).work.flops

    assert in_subprocess(flops) == 2 * 32 * 64 * 64
