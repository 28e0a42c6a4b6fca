"""The phrases that findings and messages share, so that a thing is said in one way."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

BUILTIN = "builtin"  # a record's implementation, where it is ours
SYNTHETIC = "synthetic"  # a record's weights, where we made them up
MOST_SENTENCES = 3
USERS = "the user's"  # and where they are the user's own


def figure(value: float) -> str:
    """Three significant digits, or all the whole ones."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def ms(value: float) -> str:
    return f"{figure(value)} ms"


def ms_range(bounds: tuple[float, float]) -> str:
    return f"{figure(bounds[0])} to {ms(bounds[1])}"


def size(nbytes: float) -> str:
    return _scaled(nbytes, "B")


def flops(count: float) -> str:
    return _scaled(count, "FLOP")


def _scaled(value: float, unit: str) -> str:
    for prefix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= scale:
            return f"{figure(value / scale)} {prefix}{unit}"
    return f"{value:.0f} {unit}"


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def some(names: Iterable[str], most: int = 5) -> str:
    """The first few distinct names, and how many are left."""
    distinct = list(dict.fromkeys(names))
    listed = ", ".join(distinct[:most])
    return f"{listed} and {len(distinct) - most} more" if len(distinct) > most else listed


def timed(row: Mapping[str, Any]) -> str:
    """Give a row's median with its 95% interval, which for a few samples is their range."""
    count = len(row["samples_ms"])
    if count == 1:
        return f"{ms(row['median_ms'])} (one sample)"
    return f"{ms(row['median_ms'])} ({figure(row['ci_low_ms'])} to {figure(row['ci_high_ms'])}, {count:,} samples)"


def against_floor(row: Mapping[str, Any]) -> str:
    return f"{row['x_floor']:,.2f} times its predicted {row['binds']} floor of {ms(row['floor_ms'])}"


def who(record: Mapping[str, Any]) -> str:
    implementation = record["implementation"]
    return "built-in implementation" if implementation == BUILTIN else implementation


def where(record: Mapping[str, Any]) -> str:
    device = record["device"]
    name = device.get("name") or "no device"
    if device.get("mode") in ("real", "none", None) or device["mode"] in name:
        return name
    return f"{name} ({device['mode']})"


def weights(record: Mapping[str, Any]) -> str:
    label = record["weights"] or "unstated"
    return "checkpoint weights" if label.startswith("checkpoint ") else f"{label} weights"


def share(error: float) -> str:
    return f"{error:.2%}" if error >= 1e-4 or not error else f"{error:.1e}"


def format_of(row: Mapping[str, Any]) -> str:
    """Name the format of a row's weights, or the policy that gives each its own."""
    variant = row.get("variant", "").removeprefix("port in ").partition(" on ")[0]
    return variant if variant.startswith("policy ") else row["dtype"]


def sentences(text: str) -> list[str]:
    return re.split(r"(?<=[.?])\s+(?=[A-Z0-9])", text)


def finding(parts: Iterable[str]) -> str:
    """Join the sentences that matter most, which come first. The report's cells have the others."""
    return " ".join([sentence for sentence in parts if sentence][:MOST_SENTENCES])
