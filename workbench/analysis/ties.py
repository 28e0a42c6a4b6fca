"""Rounding may decide a near tie, after which two correct runs differ by a whole box, or a whole token."""

from collections.abc import Sequence

import numpy as np

from workbench.analysis.graphs import downstream, nearest
from workbench.backends.adapter import ROOT, Reference, output_name
from workbench.core import tolerances
from workbench.core.record import Row

JUMP = 5  # a near tie makes the error this many times larger in one step
FLIPS = 2  # the share of integers that rounding may flip, in units of its relative error


def after_near_ties(rows: Sequence[Row], reference: Reference) -> dict[str, str]:
    """Return the outputs that differ because rounding decided a near tie, each with the tap where it did.

    There the reference decides as the port does when it is given the port's inputs, which are within rounding.
    """
    by_tap = {row["tap"]: row for row in rows if row["status"] == "ok"}
    graph = reference.graph()
    origins = reference.tapped[1]
    found: dict[str, str] = {}
    decisions = reference.decisions()
    for tap in [tap for tap in reversed(by_tap) if tap in decisions]:
        sources = [by_tap[name].get("rel_l2") for name in nearest(graph, tap, by_tap)]
        before = max((np.inf if error is None else error for error in sources), default=np.inf)
        row = by_tap[tap]
        jumps = row.get("rel_l2") is None or row.get("flipped") or row["rel_l2"] > JUMP * before
        if jumps and before <= tolerances.LARGE:
            outputs = [name for name in downstream(graph, [tap]) if origins[name].module == ROOT and name in by_tap]
            found |= {output_name(origins[name].path): tap for name in outputs}
    return found


def decided_outputs(reference: Reference) -> set[str]:
    """Return the outputs that depend on a decision."""
    origins = reference.tapped[1]
    taps = downstream(reference.graph(), reference.decisions())
    return {output_name(origins[tap].path) for tap in taps if origins[tap].module == ROOT}
