"""The clock is replaced by one that the work itself advances, so nothing here depends on speed."""

import itertools

import numpy as np
import pytest
import torch

import workbench as wb
from workbench.backends.torch.session import TorchTrace
from workbench.core import roofline, timing


@pytest.fixture
def session():
    with wb.open_session("cpu") as opened:
        yield opened


@pytest.fixture
def taking(session, monkeypatch):
    """A trace whose replays take the given milliseconds, in turn."""
    now = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def make(durations, **options):
        upcoming = [itertools.repeat(700.0)]

        def step(x):
            now[0] += next(upcoming[0]) / 1e3
            return x + 1

        trace = session.capture(step, torch.ones(3), **options)
        upcoming[0] = itertools.cycle(durations)
        return trace

    return make


def test_statistics_leave_out_the_first_call_and_the_warm_up(taking):
    times = wb.time_replays(taking([900, 900, *range(1, 102)]), warmup=2, reps=101)
    assert times.samples_ms == pytest.approx(list(range(1, 102)))
    assert (times.median_ms, times.p90_ms, times.p95_ms, times.min_ms) == pytest.approx((51, 91, 96, 1))
    assert times.ci_ms == pytest.approx((41, 61))
    assert times.first_call_ms == pytest.approx(700)


def test_a_time_is_for_one_call(taking):
    assert wb.time_replays(taking([2], calls=10), reps=3).median_ms == pytest.approx(2)


def test_steady_samples_have_no_warning(taking):
    assert wb.time_replays(taking([10, 10.01]), reps=59, floor_ms=9).warnings == []


@pytest.mark.parametrize(
    ("durations", "options", "warning"),
    [
        (np.linspace(13, 10, 60), {}, "drift"),
        ([10, 12, 8, 11], {}, "noisy"),
        ([10], {"reps": 58}, "too few samples for p95: it needs 59"),
        ([10], {"floor_ms": 11}, "under the floor"),
        ([10], {"working_set_bytes": 1000}, "warm-cache"),
    ],
)
def test_warnings(taking, session, durations, options, warning):
    session.device.facts["cache_bytes"] = 1 << 20
    times = wb.time_replays(taking(durations), **{"warmup": 0, "reps": 60} | options)
    assert warning in " ".join(times.warnings)


def test_throttling_and_profilers_are_flagged(taking, session):
    heat = itertools.count()
    session.throttle_counters = lambda: {"heat": next(heat), "power": 5}
    trace = taking([1])
    with torch.profiler.profile():
        warnings = " ".join(wb.time_replays(trace).warnings)
    assert "throttled by heat while" in warnings
    assert "torch.profiler" in warnings


def test_a_budget_keeps_three_samples_and_says_so(taking):
    times = wb.time_replays(taking([1000]), budget_s=0.1)
    assert len(times.samples_ms) == 3
    assert "cut the timing to 1 of 10 warm-ups and 3 of 50 samples" in " ".join(times.warnings)


def test_cold_samples_each_follow_an_eviction_that_is_not_timed(taking, session):
    session.device.facts["cache_bytes"] = 1 << 20
    trace = taking([500, 2])
    real, sizes = trace.evict, []

    def evict():
        real()
        sizes.append(trace.ballast.nbytes)
        trace.launch()  # takes the 500 ms

    trace.evict = evict
    times = wb.time_replays(trace, warmup=0, reps=4, cold=True, working_set_bytes=1000)
    assert times.samples_ms == pytest.approx([2] * 4)
    assert len(sizes) == 4
    assert min(sizes) > 2 << 20
    assert times.row()["cold"]
    assert "warm-cache" not in " ".join(times.warnings)
    with pytest.raises(wb.WorkbenchError, match="calls=1"):
        wb.time_replays(taking([1], calls=2), cold=True)


def test_the_interval_covers_the_median():
    rng = np.random.default_rng(0)
    intervals = [timing.median_interval(rng.lognormal(size=20)) for _ in range(2000)]
    assert 0.945 < np.mean([low < 1 < high for low, high in intervals]) < 0.98


def test_replay_takes_new_inputs_and_changes_no_one_elses(session):
    x = torch.arange(4.0)
    trace = session.capture(lambda x: {"y": x * 2}, x)
    first, second = trace.replay(), trace.replay(np.ones(4, np.float32))
    assert (first["y"].tolist(), second["y"].tolist(), x.tolist()) == ([0, 2, 4, 6], [2] * 4, [0, 1, 2, 3])
    with pytest.raises(wb.WorkbenchError, match="shapes"):
        trace.replay(torch.ones(1))


@pytest.mark.parametrize("step", [lambda x: x * 2, lambda x: 1000 + x], ids=["large change", "within tolerance"])
@pytest.mark.parametrize("x", [torch.ones(8), torch.zeros(8), torch.arange(8)], ids=["ones", "zeros", "integers"])
def test_a_stale_replay_is_never_timed(session, step, x):
    class Stale(TorchTrace):
        def record(self):
            self.outputs = self.eager(self.inputs)

        def launch(self):
            pass

    session.trace_class = Stale
    with pytest.raises(wb.WorkbenchError, match="second input differs"):
        wb.time_replays(session.capture(step, x))


def test_a_later_stage_finds_the_outputs_of_the_first_input(session):
    assert session.capture(torch.neg, torch.ones(2)).outputs.tolist() == [-1, -1]


def test_a_closed_session_refuses_its_traces(session):
    trace = session.capture(torch.neg, torch.ones(2))
    session.close()
    with pytest.raises(wb.WorkbenchError, match="closed"):
        trace.replay()


def test_the_floor_is_the_larger_term():
    p150 = roofline.card("p150")
    assert p150.ceilings("LoFi").tflops["bf16"] == pytest.approx(664 * 110 / 120, rel=1e-3)
    assert p150.ceilings().tflops["bfp8_b"] == 2 * p150.ceilings().tflops["bf16"]
    h100 = roofline.card_of("NVIDIA H100 80GB HBM3").ceilings()
    assert (h100.floor(3.35e9, {"bf16": 1e9}).ms, h100.floor(3.35e9, {"bf16": 1e9}).binds) == (1, "memory")
    assert h100.floor(1e6, {"bf16": 989.5e9, "fp8_e4m3": 1979e9}).ms == pytest.approx(2)
    assert roofline.card_of("NVIDIA H100 PCIe") is None


@pytest.mark.parametrize(("count", "given"), [(28, []), (29, ["p90_ms"]), (59, ["p90_ms", "p95_ms"])])
def test_a_percentile_with_too_few_samples_is_not_shown(count, given):
    times = wb.Timing([1.0] * count)
    assert [name for name in ("p90_ms", "p95_ms") if name in times._repr_html_()] == given
    assert ("p90" in repr(times)) == bool(given)
    assert times.p95_ms == 1


def test_the_device_clocks_samples_share_the_budget(taking):
    trace = taking([100])
    trace.has_device_clock = True
    trace.device_samples_ms = lambda reps, cold: [timing.sample_ms(trace) for _ in range(reps)]
    start = timing.time.perf_counter()
    times = wb.time_replays(trace, warmup=1, reps=50, budget_s=2.15)
    assert timing.time.perf_counter() - start <= 2.15
    assert (len(times.samples_ms), len(times.device_samples_ms)) == (10, 10)
