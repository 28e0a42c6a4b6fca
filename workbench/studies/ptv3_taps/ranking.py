"""Where would precision help? Take away one module's local error, and carry the change to the output."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from workbench.core.host import progress
from workbench.core.record import Row
from workbench.models.ptv3 import network
from workbench.models.ptv3.network import HEAT, TOP_K, Graph
from workbench.studies.ptv3_taps.device import Taps

Arrays = Mapping[str, np.ndarray]


def gains(port: Taps) -> dict[str, Row]:
    """Return, by tap, the `gain` of making its module exact, as a share of the error of the output `gain_of`."""
    reference = port.reference
    exact = network.walk(reference.graph, reference.step, port.usable)
    dense = {tap: x for tap, x in network.graph(reference.modules, "dense").items() if tap not in (HEAT, TOP_K)}
    queries = network.graph(reference.modules, "query")
    branches = {
        "class probabilities": (network.graph(reference.modules, "encoder", "seg"), ["pred_probs"]),
        "heatmap": (dense, ["det.dense_heatmap"]),
        "box heads": (queries, [tap for tap in queries if tap.startswith("det.head.")]),
    }
    found = {}
    for name, (graph, outputs) in branches.items():
        if graph and all(np.isfinite((exact | port.usable)[tap]).all() for tap in graph):
            for tap, gain in progress.track(_gains(port, graph, exact, outputs), "ranking", len(graph)):
                found[tap] = {"gain": gain, "gain_of": name}
    return found


def _gains(port: Taps, graph: Graph, exact: Arrays, outputs: Sequence[str]) -> Iterator[tuple[str, float]]:
    """The modules downstream run again in the reference, each with the error that it added in the port."""
    added = {tap: port.usable[tap] - exact[tap] for tap in graph if tap in port.usable}

    def error(taps: Arrays) -> float:
        wanted = port.expected
        misses = [np.linalg.norm(taps[tap] - wanted[tap]) / np.linalg.norm(wanted[tap]) for tap in outputs]
        return float(np.linalg.norm(misses))

    before = error({**exact, **port.usable})
    for raised in added if before > 0 else ():
        taps = {**exact, **port.usable, raised: exact[raised]}
        changed = {raised}
        for tap, inputs in graph.items():
            if changed.intersection(inputs):
                taps[tap] = port.reference.step(tap, *(taps[name] for name in inputs)) + added.get(tap, 0)
                changed.add(tap)
        yield raised, 1 - error(taps) / before
