"""A run without its host's name, its user's name, or any path."""

import functools
import html
import re
from collections.abc import Iterable
from typing import Any

from workbench.record import Record

PATH = re.compile(r"(?<![\w<:/.)\]])(?:file://|~\w*)?/[\w.@+-][^\s\"'<>:,;)&]*")
UNSEEN = ("image/png", "image/jpeg")  # pixels cannot be scrubbed, so no built-in plot draws a path
IDENTIFYING = ("host", "user", "pid", "uuid")


class Scrubber:
    def __init__(self, runs: Iterable[Record]) -> None:
        """Names from any run are removed from all: one run's warning may name another's user."""
        names = set()
        for run in runs:
            host = run["environment"].get("host") or ""
            names |= {host, host.partition(".")[0], run["environment"].get("user") or ""}
        words = "|".join(re.escape(name) for name in sorted(filter(None, names), key=len, reverse=True))
        self.names = re.compile(rf"(?<![A-Za-z0-9<])(?:{words or '(?!)'})(?![A-Za-z0-9>])")
        self.text = functools.cache(lambda text: self.names.sub("[hidden]", PATH.sub("[path]", text)))

    def scrub(self, run: Record, value: Any) -> Any:
        """`value`, which is the run's record or its notebook, with each string cleaned."""
        # The pattern cannot find the end of a path with spaces in it, nor a relative one: the parameters can.
        typed = [v for v in run["params"].values() if isinstance(v, str) and "/" in v]
        typed += re.findall(r"checkpoint (.*) \(", run["weights"] or "")
        paths = sorted({*typed, *map(html.escape, typed)}, key=len, reverse=True)

        def walk(item: Any) -> Any:
            if isinstance(item, str):
                return self.text(functools.reduce(lambda text, path: text.replace(path, "[path]"), paths, item))
            if isinstance(item, dict):
                return {k: v if k in UNSEEN else walk(v) for k, v in item.items() if k not in IDENTIFYING}
            return [walk(part) for part in item] if isinstance(item, list) else item

        return walk(value)
