"""Timing replays. A `Timing` holds raw samples; every statistic is derived from them."""

import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.core import wording
from workbench.core.errors import RunWarning, WorkbenchError, WrongReplay
from workbench.core.host import progress
from workbench.core.host.hardware import Device
from workbench.core.trace import Trace

MIN_SAMPLES = 3
LONG_MS = 50  # after a shorter sample, redrawing a progress bar would disturb the next
NOISE_LIMIT = 0.025  # trtexec's
DRIFT_LIMIT = 0.05
GPU_WARM_UP_S = 0.2  # an idle GPU lowers its clocks, and a few short replays do not raise them


@dataclasses.dataclass
class Timing:
    """Milliseconds for one call. `samples_ms` are on the host clock, launch and wait: what a control loop sees.

    On a mock or a simulator there are no samples, and each statistic is None.
    """

    samples_ms: list[float]
    device_samples_ms: list[float] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    first_call_ms: float | None = None
    compile_ms: float | None = None
    capture_ms: float | None = None
    observers: str = ""  # profilers and watchers that slowed it
    cold: bool = False  # the caches were emptied before each sample
    device: Device | None = dataclasses.field(default=None, compare=False)
    taken_at: float | None = dataclasses.field(default=None, compare=False)  # by time.monotonic
    framework: str | None = dataclasses.field(default=None, compare=False)

    @property
    def median_ms(self) -> float | None:
        return _percentile(self.samples_ms, 50)

    @property
    def p90_ms(self) -> float | None:
        return _percentile(self.samples_ms, 90)

    @property
    def p95_ms(self) -> float | None:
        return _percentile(self.samples_ms, 95)

    @property
    def min_ms(self) -> float | None:
        return min(self.samples_ms, default=None)

    @property
    def mean_ms(self) -> float | None:
        return float(np.mean(self.samples_ms)) if self.samples_ms else None

    @property
    def device_median_ms(self) -> float | None:
        return _percentile(self.device_samples_ms, 50)

    @property
    def ci_ms(self) -> tuple[float, float] | None:
        return median_interval(self.samples_ms) if self.samples_ms else None

    def without(self, *kinds: str) -> "Timing":
        """The same, less the warnings of those kinds, for a caller that has answered them in another way."""
        kept = [warning for warning in self.warnings if RunWarning.kind_of(warning) not in kinds]
        return dataclasses.replace(self, warnings=kept)

    def row(self) -> dict[str, Any]:
        """The fields of a timed row."""
        low, high = self.ci_ms or (None, None)
        names = "median_ms p90_ms p95_ms min_ms device_median_ms first_call_ms compile_ms capture_ms".split()
        return {name: getattr(self, name) for name in names} | {
            "ci_low_ms": low,
            "ci_high_ms": high,
            "clock": "host" if self.samples_ms else None,
            "samples_ms": self.samples_ms or None,
            "device_samples_ms": self.device_samples_ms or None,
            "cold": self.cold or None,
            "observers": self.observers or None,
            "warnings": self.warnings,
        }

    def _repr_html_(self) -> str:
        from workbench.core import display

        hidden = ["warnings", *(f"p{q}_ms" for q in (90, 95) if len(self.samples_ms) < samples_needed(q))]
        figures = display.html_table([{k: v for k, v in self.row().items() if k not in hidden}])
        return figures + "".join(display.Caution(f"Warning: {text}.")._repr_html_() for text in self.warnings)

    def __repr__(self) -> str:
        if not self.ci_ms:
            return "not timed: the device is not real"
        text = f"median {self.median_ms:.4g} ms ({self.ci_ms[0]:.4g} to {self.ci_ms[1]:.4g}), "
        if len(self.samples_ms) >= samples_needed(90):
            text += f"p90 {self.p90_ms:.4g}, "
        return text + f"min {self.min_ms:.4g}; {wording.plural(len(self.samples_ms), 'sample')} on the host clock"


def time_replays(
    trace: Trace,
    warmup: int = 10,
    reps: int = 50,
    *,
    budget_s: float | None = None,
    cold: bool = False,
    warm_with: Sequence[Trace] | None = None,
    percentile: int = 95,
    floor_ms: float | None = None,
    working_set_bytes: int | None = None,
) -> Timing:
    """Time `reps` replays, after `warmup` passes over `warm_with` (the trace itself by default).

    A GPU's warm-up also lasts at least `GPU_WARM_UP_S`. `budget_s` caps the warm-up and the samples of both clocks
    together. `cold` empties the caches before each sample. `percentile` is the highest that the caller will quote. It
    only serves the warnings, as do `floor_ms` and `working_set_bytes`, which `make_row` takes from a `Work` instead.
    """
    if warmup < 0 or reps < 1:
        raise WorkbenchError(f"warmup={warmup}, reps={reps}: warmup must be 0 or more, and reps 1 or more")
    if cold and trace.calls > 1:
        raise WorkbenchError(
            f"cold=True needs calls=1: of this trace's {trace.calls} calls only the first would be cold"
        )
    stages = warm_with or [trace]
    session = trace.session
    for stage in (*stages, trace):
        validate_replay(stage)
    if session.device.mode != "real":
        return Timing([], warnings=list(trace.warnings), device=session.device, taken_at=time.monotonic())

    start = time.perf_counter()
    budget = budget_s or math.inf
    warmed = _warm_up(trace, stages, warmup, budget / 4)

    # The device's clock runs over launches with no restoring between them.
    on_device_too = not trace.needs_restoring
    began = time.perf_counter()
    host_s = start + budget - began
    if on_device_too and trace.has_device_clock:
        host_s /= 2
    counters = session.throttle_counters()
    samples: list[float] = []
    while len(samples) < reps:
        samples.append(sample_ms(trace, cold))
        if samples[-1] > LONG_MS:
            progress.tick()
        if len(samples) >= MIN_SAMPLES and time.perf_counter() - began + samples[-1] * trace.calls / 1e3 > host_s:
            break
    device_samples = []
    if on_device_too:
        deadline = start + budget
        device_samples = _device_samples_ms(trace, len(samples), cold, deadline)
    causes = [cause for cause, count in session.throttle_counters().items() if count > counters.get(cause, count)]

    warnings = [*trace.warnings, *sample_warnings(samples, percentile)]
    if len(samples) < reps or warmed < warmup:
        warm_ups = f"{min(warmed, warmup)} of {warmup} warm-ups and " if warmup else ""
        text = f"the time limit of {budget:g} s cut the timing to {warm_ups}{len(samples)} of {reps} samples"
        warnings.append(RunWarning("budget", text))
    if causes:
        warnings.append(
            RunWarning("throttled", f"the device was throttled by {' and '.join(causes)} while it was timed")
        )
    if observers := ", ".join(session.observers()):
        warnings.append(RunWarning("observed", f"timed under {observers}: do not compare this time with others"))
    cache_bytes = None if cold else session.device.facts.get("cache_bytes")
    warnings += floor_warnings(samples, floor_ms, working_set_bytes, cache_bytes)
    trace.ballast = None
    if trace.reset_state:
        trace.reset_state()
    return Timing(
        samples_ms=samples,
        device_samples_ms=device_samples,
        warnings=warnings,
        first_call_ms=trace.first_call_ms,
        compile_ms=trace.compile_ms,
        capture_ms=trace.capture_ms,
        observers=observers,
        cold=cold,
        device=session.device,
        taken_at=time.monotonic(),
        framework=session.framework,
    )


def _warm_up(trace: Trace, stages: Sequence[Trace], passes: int, most_s: float) -> int:
    """Gives the number of passes that were made."""
    least_s = GPU_WARM_UP_S if passes and trace.session.device.kind == "cuda" else 0
    start = time.perf_counter()
    made = 0
    while made < passes or time.perf_counter() - start < least_s:
        if made and time.perf_counter() - start >= most_s:
            break
        for stage in stages:
            stage.restore()
            stage.launch()
        trace.wait()
        made += 1
    return made


def _device_samples_ms(trace: Trace, reps: int, cold: bool, deadline: float) -> list[float]:
    """Up to `reps`. The first few show what one costs, and so how many more there is time for."""
    start = time.perf_counter()
    samples = trace.device_samples_ms(min(reps, MIN_SAMPLES), cold)
    now = time.perf_counter()
    if not samples:
        return []
    each_s = (now - start) / len(samples)
    more = int(min(reps - len(samples), (deadline - now) / max(each_s, 1e-9)))
    if more > 0:
        samples += trace.device_samples_ms(more, cold)
    return samples


def validate_replay(trace: Trace) -> None:
    if trace.check is not None and not trace.check.passed:
        raise WrongReplay(
            f"a replay on a second input differs from eager ({trace.check.reason}); "
            "if the function keeps state or draws random numbers, capture it with verify=False"
        )
    trace.prepare()


def sample_ms(trace: Trace, cold: bool = False) -> float:
    trace.restore()
    if cold:
        trace.evict()
    start = time.perf_counter()
    trace.launch()
    trace.wait()
    return (time.perf_counter() - start) * 1e3 / trace.calls


def median_interval(samples: Sequence[float], confidence: float = 0.95) -> tuple[float, float]:
    """An interval from order statistics, which assumes no distribution. With too few samples it is their range."""
    ordered, rank = sorted(samples), _rank(len(samples), confidence)
    return ordered[rank], ordered[-1 - rank]


@functools.cache
def _rank(n: int, confidence: float) -> int:
    k = np.arange(1, n)
    log_ways = np.concatenate([[0], np.cumsum(np.log((n - k + 1) / k))])  # of choosing k of n
    at_most = np.cumsum(np.exp(log_ways - n * math.log(2)))
    return max(int(np.sum(at_most <= (1 - confidence) / 2)) - 1, 0)


def samples_needed(percentile: float) -> int:
    """How many samples it takes for the largest to lie above the percentile, with 95% confidence."""
    return math.ceil(math.log(0.05) / math.log(percentile / 100))


def sample_warnings(samples: Sequence[float], percentile: int = 95) -> list[RunWarning]:
    warnings = []
    n = len(samples)
    if n < (needed := samples_needed(percentile)):
        text = f"too few samples for p{percentile}: it needs {needed}, and there are {n}"
        warnings.append(RunWarning("few_samples", text))
    low, median, high = np.percentile(samples, [25, 50, 75])
    if (noise := (high - low) / 1.349 / median) > NOISE_LIMIT:  # a Gaussian's deviation, deaf to outliers
        text = f"noisy samples: they vary by {noise:.1%}; stop other work on the host, or take more samples"
        warnings.append(RunWarning("noise", text))
    if n >= 9:
        early = np.array(samples[: n // 3])
        late = np.array(samples[-(n // 3) :])
        drift = np.median(late) / np.median(early) - 1
        separation = abs(np.sign(late[:1000, None] - early[:1000]).mean())
        if abs(drift) > DRIFT_LIMIT and separation > 0.7:
            text = f"drift: the last third of the samples is {drift:+.0%} against the first; raise warmup"
            warnings.append(RunWarning("drift", text))
    return warnings


def floor_warnings(
    samples: Sequence[float], floor_ms: float | None, working_set_bytes: int | None, cache_bytes: int | None
) -> list[RunWarning]:
    warnings = []
    if working_set_bytes and cache_bytes and working_set_bytes <= cache_bytes:
        text = (
            f"the working set of {wording.size(working_set_bytes)} fits in the {wording.size(cache_bytes)} cache, "
            "so this is a warm-cache time"
        )
        warnings.append(RunWarning("warm_cache", text))
    if floor_ms and np.median(samples) < floor_ms:
        text = (
            f"the median of {np.median(samples):.4g} ms is under the floor of {floor_ms:.4g} ms: "
            "work was skipped or not waited for, data stayed in cache, or the ceilings are too low"
        )
        warnings.append(RunWarning("under_floor", text))
    return warnings


def _percentile(samples: Sequence[float], q: float) -> float | None:
    return float(np.percentile(samples, q)) if len(samples) else None
