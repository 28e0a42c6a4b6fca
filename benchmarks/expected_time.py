"""Fit the constants of wb.predict's range, and test them by leaving out one model at a time.

    python benchmarks/expected_time.py ../shared/samples [--write]

The measurements are the H100 traces and the Tenstorrent profiles in that folder, and params/published_latency.csv.
With --write, the constants go to params/expected_time.yaml.
"""

import argparse
import collections
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from scipy import optimize

import workbench as wb
from workbench.analysis import expected
from workbench.analysis.expected import KINDS, Demands, Rates
from workbench.core.host import files
from workbench.profiles import profile_files
from workbench.studies import published, published_work

SPREAD = 1.73  # the top of the range is under three times its bottom
PULL = 0.15  # of each constant towards its first guess, which keeps those with few data sane
FIRST_GUESS = {"cuda": (3, 0.6, 0.6), "tt": (10, 0.4, 0.5)}  # a kernel's µs, and shares of the peak and the bandwidth
TRACES = {"h100_vit": "ViT", "h100_bert_small": "BERT", "h100_qwen": "Qwen"}
PROFILES = {
    "bh_p100_dlv3": ("DeepLab", "p100"),
    "bh_8xp150_deepseek_v3_d_p": ("DeepSeek", "p150"),
    "ops_perf_results_2025_09_18_11_39_20": ("OFT", "p150"),
    "bh20_oft_integral_image_trace": ("OFT", "p150"),
}
PUBLISHED = {"gr00t": ("GR00T", published_work.gr00t), "pi05": ("Pi0.5", published_work.pi05)}


@dataclasses.dataclass
class Measured:
    model: str
    card: wb.roofline.Card
    work: wb.Work
    ms: float
    op_ms: np.ndarray | None = None  # of a profile

    def __post_init__(self) -> None:
        self.demands = Demands.of(self.work, self.card.ceilings())
        self.floor_ms = self.work.floor(self.card.ceilings()).ms


def of_profile(model: str, card: str, profile: wb.Profile) -> Measured:
    return Measured(
        model, wb.roofline.card(card), profile.work, profile.busy_ms, profile.ops.device_us.to_numpy() / 1e3
    )


def published_rows() -> Iterator[Measured]:
    """Those whose launches were captured or compiled, and whose work is all counted."""
    for row in published.read():
        model, work_of = PUBLISHED[row.model.partition("-")[0]]
        has_backbone = model == "GR00T" and row.scope == "end_to_end"
        if row.measured and row.card and row.backend != "eager" and not has_backbone and (work := work_of(row)):
            yield Measured(model, wb.roofline.card(row.card), work, row.ms)


def rates_of(logs: np.ndarray) -> dict[str, Rates]:
    values = np.exp(logs).reshape(len(KINDS), 3).tolist()
    return {
        kind: Rates(**dict(zip(Rates.model_fields, own, strict=True))) for kind, own in zip(KINDS, values, strict=True)
    }


def fit(points: list[Measured], kind: str) -> dict[str, Rates]:
    """Least squares on the logarithms of the totals, and of each op's time in a profile. Models weigh alike."""
    counts = collections.Counter(point.model for point in points)
    guess = np.log([FIRST_GUESS[kind]] * len(KINDS))
    if kind == "cuda":
        guess[KINDS.index("unaligned"), 1:] -= np.log(2)
    guess = guess.ravel()

    def errors(logs: np.ndarray) -> list[float]:
        rates = rates_of(logs)
        found = list(PULL * (logs - guess))
        for point in points:
            weight = counts[point.model] ** -0.5
            ms = point.demands.ms(rates)
            found.append(weight * np.log(ms.sum() / point.ms))
            if point.op_ms is not None:
                found += list(weight * np.log(ms / point.op_ms) / len(ms) ** 0.5)
        return found

    most = np.tile([np.inf, 0, 0], len(KINDS))
    return rates_of(optimize.least_squares(errors, guess, bounds=(-np.inf, most), loss="cauchy", f_scale=0.5).x)


def left_out_in_turn(points: list[Measured], kind: str) -> Iterator[dict[str, object]]:
    for model in dict.fromkeys(point.model for point in points):
        rates = fit([point for point in points if point.model != model], kind)
        for point in (point for point in points if point.model == model):
            middle = point.demands.ms(rates).sum()
            low, high = expected.around(middle, point.floor_ms, SPREAD)
            ratios = {"ratio": point.ms / middle, "width": high / low, "overshoot": point.ms / high}
            yield {"model": model, "held": low <= point.ms <= high} | ratios


def host_us(profiles: list[wb.Profile], kind: str, samples: Path) -> list[int]:
    """From a launch alone, or the shortest gaps, to the median time from op to op where the host sets the pace."""
    steps = pd.concat(p.ops.gap_us + p.ops.device_us * (kind == "cuda") for p in profiles if p.idle_share > 0.5)
    least = steps.quantile(0.1)
    if kind == "cuda":
        events = [
            event for name in TRACES for event in profile_files.read_json(samples / f"traces/{name}.json.gz").events
        ]
        least = np.median([event["dur"] for event in events if event["name"] == "cudaLaunchKernel"])
    return [round(float(us)) for us in (least, steps.median())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()

    points = list(published_rows())
    profiles = collections.defaultdict(list)
    for name, model in TRACES.items():
        profiles["cuda"].append(wb.read_profile(options.samples / f"traces/{name}.json.gz"))
        points.append(of_profile(model, "h100", profiles["cuda"][-1]))
    for name, (model, card) in PROFILES.items():
        profiles["tt"].append(wb.read_profile(options.samples / f"profiles/{name}.csv", target=card))
        points.append(of_profile(model, card, profiles["tt"][-1]))

    fits = {}
    for kind in FIRST_GUESS:
        own = [point for point in points if point.card.kind == kind]
        unseen = pd.DataFrame(left_out_in_turn(own, kind))
        summary = {"held": ["sum", "size"], "ratio": ["min", "median", "max"], "width": "max"}
        print(kind, unseen.groupby("model").agg(summary).round(2), sep="\n")
        counts = collections.Counter((point.card.name, point.model) for point in own)
        measurements = collections.defaultdict(dict)
        for (card, model), count in counts.most_common():
            measurements[card][model] = count
        rates = {name: {k: float(f"{v:.2g}") for k, v in fitted} for name, fitted in fit(own, kind).items()}
        fits[kind] = {"rates": rates, "spread": SPREAD, "host_us": host_us(profiles[kind], kind, options.samples)}
        fits[kind] |= {"measurements": dict(measurements), "unseen": [int(unseen.held.sum()), len(unseen)]}
        fits[kind]["overshoot"] = round(float(unseen.overshoot.max()), 1)

    text = yaml.safe_dump(fits, default_flow_style=None, sort_keys=False, width=120)
    print(text)
    if options.write:
        heading = "# The constants of wb.predict's range. benchmarks/expected_time.py writes this file.\n"
        (files.shipped("params") / "expected_time.yaml").write_text(heading + text)


if __name__ == "__main__":
    main()
