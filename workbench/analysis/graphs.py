"""Walks over a reference's taps. A `Graph` gives each tap's neighbours in one direction."""

import collections
from collections.abc import Callable, Collection, Iterator

from workbench.backends.adapter import Graph


def reached(graph: Graph, tap: str, goes_on: Callable[[str], object]) -> Iterator[str]:
    """Give the taps that a graph leads to, nearest first, and go on past those for which `goes_on` holds."""
    seen = {tap}
    waiting = collections.deque(graph.get(tap, ()))
    while waiting:
        name = waiting.popleft()
        if name not in seen:
            seen.add(name)
            yield name
            if goes_on(name):
                waiting.extend(graph.get(name, ()))


def nearest(graph: Graph, tap: str, among: Collection[str]) -> list[str]:
    return [name for name in reached(graph, tap, lambda name: name not in among) if name in among]


def downstream(graph: Graph, taps: Collection[str]) -> set[str]:
    """Return those taps, and all that are computed from them."""
    found = set(taps)
    for tap, reads in graph.items():
        if found.intersection(reads):
            found.add(tap)
    return found


def reversed_graph(graph: Graph) -> Graph:
    readers = collections.defaultdict(list)
    for tap, reads in graph.items():
        for read in reads:
            readers[read].append(tap)
    return readers
