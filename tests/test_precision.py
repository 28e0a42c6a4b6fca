"""The search for the smallest policy, against enumeration."""

import itertools

import numpy as np
import pytest
from support import defaults, run_cells

import workbench as wb
from workbench.analysis import search_precision
from workbench.analysis.budget import Budget, Scores, estimate
from workbench.analysis.searchable import Searchable
from workbench.core import formats
from workbench.core.policy import Policy, read_policy
from workbench.core.work import OpCost, Work
from workbench.studies import denoise

FORMATS = ("bf16", "bfp8_b", "bfp4_b")
SEARCH_INPUTS = (0, 1)
HELD_OUT_INPUTS = (2, 3, 4, 5)


class Residual(Searchable):
    """Layers of unlike sizes and gains."""

    others = "bf16"

    def __init__(self, seed, depth=6):
        rng = np.random.default_rng(seed)
        self.weights = {}
        for i in range(depth // 2):
            width, gain = rng.choice([32, 64, 160]), rng.choice([0.1, 0.4, 1.0])
            self.weights[f"up{i}"] = rng.standard_normal((32, width)) / 32**0.5
            self.weights[f"down{i}"] = gain * rng.standard_normal((width, 32)) / width**0.5
        self.rounded = {(n, f): formats.round_to(w, f) for n, w in self.weights.items() for f in FORMATS}
        self.sizes = {n: {f: formats.nbytes(w.shape, f) for f in FORMATS} for n, w in self.weights.items()}
        self.asked = []

    def forward(self, assignment, inputs):
        x = np.random.default_rng([7, inputs]).standard_normal((128, 32))
        weights = [self.rounded.get((name, assignment.get(name)), w) for name, w in self.weights.items()]
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            x = x + np.tanh(x @ up) @ down
        return x

    def error(self, assignment, inputs):
        self.asked.append(inputs)
        exact = self.forward({}, inputs)
        return float(np.linalg.norm(self.forward(assignment, inputs) - exact) / np.linalg.norm(exact))

    def offered(self):
        return dict.fromkeys(self.weights, FORMATS)

    def work(self, assignment):
        return Work([OpCost("linear", f, weights={name: self.sizes[name][f]}) for name, f in assignment.items()])

    def emulate(self, assignment, held_out=False):
        numbers = HELD_OUT_INPUTS if held_out else SEARCH_INPUTS
        return Scores([{"batch": i, "examples": 1, "rel_l2": self.error(assignment, i)} for i in numbers])

    def error_alone(self, layer, dtype):
        return self.error({layer: dtype}, 0)


@pytest.mark.parametrize(("seed", "budget"), [(0, 0.02), (1, 0.05), (2, 0.004), (3, 0.03)])
def test_the_search_is_within_five_percent_of_enumeration(seed, budget):
    model = Residual(seed)
    found = search_precision.search(model, Budget(budget))
    held_out = HELD_OUT_INPUTS
    assert model.asked[-4:] == list(held_out) and not set(model.asked[:-4]) & set(held_out)  # read once, at the end
    assert found.emulated.error == pytest.approx(np.mean([model.error(found.chosen.assignment, i) for i in held_out]))
    assert found.emulated.error <= budget

    every = [dict(zip(model.sizes, chosen, strict=True)) for chosen in itertools.product(FORMATS, repeat=6)]
    by_size = sorted((sum(model.sizes[n][f] for n, f in each.items()), i) for i, each in enumerate(every))
    errors = ((size, [model.error(every[i], n) for n in SEARCH_INPUTS]) for size, i in by_size)
    least = next(size for size, each in errors if estimate(each, [1, 1]).with_margin <= budget)
    assert found.chosen.total_bytes <= 1.05 * least


def test_a_large_model_is_measured_in_one_format_and_beats_the_uniform_policies():
    model = Residual(0, depth=40)
    found = search_precision.search(model, Budget(0.08))
    assert len(model.asked) < 40 + 30
    assert found.emulated.error <= 0.08
    assert found.chosen.total_bytes < 0.9 * found.best_uniform.total_bytes
    assert found.plot().png()


def test_a_budget_out_of_reach_gives_the_smallest_error():
    model = Residual(0)
    least = np.mean([model.error(dict.fromkeys(model.sizes, "bf16"), i) for i in SEARCH_INPUTS])
    with pytest.raises(wb.WorkbenchError, match=f"the smallest error is {least:.3g}, with bf16"):
        search_precision.search(model, Budget(1e-6))


def test_the_interval_is_students_and_covers_the_mean():
    from scipy import stats

    rng = np.random.default_rng(0)
    x = rng.random(7)
    found = estimate(x, [4] * 7)
    assert (found.low, found.high) == pytest.approx(stats.ttest_1samp(x, 0).confidence_interval())
    sizes = np.array([8, 8, 8, 8, 8, 2])
    intervals = [estimate(rng.normal(1, sizes**-0.5), sizes) for _ in range(400)]
    assert 0.92 < np.mean([each.low < 1 < each.high for each in intervals]) < 0.98


@pytest.mark.parametrize(
    ("errors", "verdict"),
    [
        ([0.005, 0.006, 0.004], "met"),
        ([0.005, 0.005], "undecided"),
        ([0.001, 0.02, 0.002], "undecided"),
        ([0.006, 0.127, 0.004], "missed"),
        ([0.001, np.inf, 0.001], "missed"),
    ],
)
def test_the_verdict_needs_the_whole_interval(errors, verdict):
    assert Budget(0.01).verdict(Scores([{"examples": 1, "rel_l2": error} for error in errors])) == verdict


@pytest.mark.parametrize(("examples", "verdict"), [(8, "undecided"), (100, "met")])
def test_no_flipped_answer_in_a_few_examples_proves_nothing(examples, verdict):
    row = {"examples": examples, "rel_l2": 0.05, "reference": 0.9, "metric": 0.9, "drop": 0}
    assert Budget(drop=0.01).verdict(Scores([row] * 4)) == verdict


def test_an_override_that_decides_nothing_is_named():
    policy = Policy(name="p", overrides={"a.*": "fp8", "a.b": "bf16", "typo*": "bf16", "c[0]": "fp8"})
    assert [text.split()[6] for text in policy.unused(["a.b", "c[0]"])] == ["a.b,", "typo*,"]


@pytest.mark.slow
def test_the_denoise_writes_a_policy_that_it_takes(tmp_path):
    first = run_cells("denoise", tmp_path / "a", size="tiny", dry_run=True, error_budget=0.02)
    found = first.ok["summary"]["search"]
    assert found["rel_l2"] <= 0.02 and found["total_bytes"] < found["uniform"]["bfp8_b"]["total_bytes"]
    assert "only shows the method" in first.record["finding"]
    written = first.folder / "policy.yaml"
    assert read_policy(str(written)).overrides == {layer["layer"]: layer["dtype"] for layer in found["layers"]}
    second = run_cells("denoise", tmp_path / "b", size="tiny", dry_run=True, policy=written)
    assert second.ok["summary"]["target_bytes"] == found["total_bytes"]


def test_the_first_step_ranks_the_denoises_layers_as_all_four_do(tmp_path):
    run = wb.start_run("denoise", denoise.Params, defaults("denoise", size="tiny", dry_run=True, out=tmp_path))
    emulator = denoise.Emulator(denoise.prepare(run))
    layers = list(emulator.offered())
    whole = np.array([emulator.error_alone(layer, "bfp4_b") for layer in layers])
    emulator.is_large = True
    estimated = np.array([emulator.error_alone(layer, "bfp4_b") for layer in layers])
    assert np.all((estimated > whole / 2) & (estimated < whole * 2)), estimated / whole
    assert np.corrcoef(np.log(whole), np.log(estimated))[0, 1] > 0.95
