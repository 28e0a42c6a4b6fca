"""New inputs reach the place where they belong, or are refused."""

import dataclasses

import numpy as np
import pytest
import torch

import workbench as wb

ONES, ZEROS = torch.ones(2), torch.zeros(2)


@dataclasses.dataclass(frozen=True)
class Observation:
    image: torch.Tensor


@pytest.fixture
def session():
    with wb.open_session("cpu") as opened:
        yield opened


def test_inputs_are_matched_by_key(session):
    trace = session.capture(lambda d: d["a"] - d["b"], {"a": ONES, "b": ZEROS})
    assert trace.replay({"b": ZEROS, "a": 3 * ONES}).tolist() == [3, 3]


def test_dataclasses_are_looked_into(session):
    trace = session.capture(lambda seen: Observation(-seen.image), Observation(ONES))
    assert trace.replay(Observation(2 * ONES)).image.tolist() == [-2, -2]
    assert trace.warnings == []


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"x": torch.arange(2), "k": 3}, r"constant 2 was captured as inputs\[0\]\['k'\], not the constant 3"),
        ({"x": ONES / 2, "k": 2}, "not a tensor of floats"),
        ({"k": 2}, "not nothing"),
    ],
)
def test_what_a_replay_would_ignore_is_refused(session, changed, message):
    trace = session.capture(lambda d: d["x"] * d["k"], {"x": torch.arange(2), "k": 2})
    with pytest.raises(wb.WorkbenchError, match=message):
        trace.replay(changed)


def test_a_jax_random_key_is_an_input():
    import jax

    with wb.open_session("cpu", framework="jax") as session:
        trace = session.capture(lambda key, x: x + jax.random.normal(key, x.shape), jax.random.key(0), np.ones(3))
        assert trace.check.passed
        assert wb.check_close(trace.replay(jax.random.key(1), np.zeros(3)), jax.random.normal(jax.random.key(1), (3,)))


@pytest.mark.parametrize("verify", [True, False])
def test_a_function_that_writes_to_its_inputs_does_the_same_work_in_every_replay(verify):
    seen = []

    def drain(x, state):
        seen.append((float(x.sum()), float(state["step"].sum())))
        total = x.sum()
        x.zero_()
        state["step"] = state["step"] + 1
        return total

    x = torch.ones(8)
    with wb.open_session("cpu", "torch") as session:
        trace = session.capture(drain, x, {"step": torch.ones(1)}, verify=verify)
        seen.clear()
        wb.time_replays(trace, warmup=2, reps=3)
        wb.compare_traces(trace, trace, reps=8)
        assert set(seen) == {(8, 1)}
        assert [trace.replay(2 * x, {"step": torch.ones(1)}), trace.replay()] == [16, 16]
        several = session.capture(torch.Tensor.zero_, x, calls=3, verify=verify)
        assert "written_input" in [warning.kind for warning in several.warnings]
        assert not session.capture(torch.neg, x).writes_inputs
    assert x.sum() == 8
