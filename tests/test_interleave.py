"""A simulated clock: work takes its base time, times a drift and a noise."""

import numpy as np
import pytest

import workbench as wb
from workbench.core import interleave, timing


@pytest.mark.parametrize(("ratio", "verdict"), [(1, "same"), (1.1, "slower"), (0.8, "faster"), (1.01, "same")])
def test_drift_cancels(monkeypatch, ratio, verdict):
    now, rng = [0.0], np.random.default_rng(0)
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def taking(seconds):
        def step(x):
            now[0] += seconds * (1 + 3 * now[0]) * rng.lognormal(sigma=0.05)
            return -x

        return step

    with wb.open_session("cpu") as session:
        result = wb.compare_traces(*(session.capture(taking(s), np.ones(2)) for s in (1e-3, ratio * 1e-3)))
    assert result.verdict == verdict
    assert result.ci[0] < ratio < result.ci[1]
    assert result.ratio == pytest.approx(ratio, rel=0.02)


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("count", [3, 8, 100])
@pytest.mark.parametrize("noise", ["standard_normal", "standard_exponential", "standard_cauchy"])
def test_the_interval_holds_the_true_ratio(noise, count, paired):
    trials = np.exp(0.02 * getattr(np.random.default_rng(0), noise)((500, 2, count)).clip(-50, 50))
    ratios = [interleave.time_ratio(a, 4 * b, paired) for a, b in trials]
    assert np.mean([ratio.low < 4 < ratio.high for ratio in ratios]) >= 0.975
    assert np.mean([ratio.verdict(0.05) == "slower" for ratio in ratios]) > 0.7
