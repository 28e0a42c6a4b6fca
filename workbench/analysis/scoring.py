"""A version of a model against its reference, batch by batch: the outputs' error, and the user's metric."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

from workbench.analysis import padding
from workbench.analysis.batches import Batch
from workbench.analysis.budget import Scores
from workbench.backends.adapter import Arrays, Reference
from workbench.core.check import Check, check_close
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.host import progress
from workbench.core.record import Row

Metric = Callable[[Any, Any], Any]  # of outputs and labels; higher is better


class Expected:
    """What the reference gives on one batch. `framework` is its module of `runtimes.calibration_of`."""

    def __init__(self, framework: Any, reference: Reference, batch: Batch, metric: Metric | None) -> None:
        self.batch = batch
        self.metric = metric
        self.raw = framework.run(reference, batch.inputs)
        self.outputs: Arrays = framework.named(reference, self.raw)
        if not self.outputs:
            raise WorkbenchError("the search needs a model that gives a tensor")
        if broken := [check for x in self.outputs.values() if not (check := check_close(x, x))]:
            raise WorkbenchError(f"on batch {batch.number}, {broken[0].reason}")

        model = reference.on(*batch.inputs)
        padded = padding.find(model.named_inputs())
        plain = self.outputs
        if padded is not None and model.has_fast_path:  # which fills the padding with zeros
            plain = plain | model.tapped_outputs()
        self.padding = {name: padding.places(plain[name], padded, True) for name in self.outputs}

        self.score = self._metric(self.raw) if metric else 0.0
        if not math.isfinite(self.score):
            raise WorkbenchError(f"the metric is {self.score} for the reference itself, on batch {batch.number}")

    def giving(self, raw: Any, outputs: Arrays) -> Self:
        """Return the same batch, with another version's outputs as those to expect."""
        other = copy.copy(self)
        other.raw = raw
        other.outputs = outputs
        other.score = other._metric(raw) if self.metric else 0.0
        return other

    def _metric(self, outputs: Any) -> float:
        """Call the metric on copies, which it may write to."""
        assert self.metric
        labels = self.raw if self.batch.labels is None else self.batch.labels
        try:
            return float(self.metric(copy.deepcopy(outputs), copy.deepcopy(labels)))
        except Exception as error:
            given = "the reference's outputs" if self.batch.labels is None else "labels"
            raise WorkbenchError(f"metric(outputs, {given}) must give one number: {one_line(error)}") from error

    def error(self, outputs: Arrays) -> float:
        """Compare each output, and return the largest error."""
        if self.outputs.keys() - outputs.keys():
            return math.inf
        kept = {name: padding.left_out(outputs[name], x, self.padding[name]) for name, x in self.outputs.items()}
        return max(_error_of(check_close(kept[name], x)) for name, x in self.outputs.items())

    def row(self, raw: Any, outputs: Arrays) -> Row:
        error = self.error(outputs)
        row: Row = {"batch": self.batch.number, "examples": self.batch.examples, "rel_l2": error}
        if self.metric:
            score = self._metric(raw) if math.isfinite(error) else math.nan
            drop = self.score - score if math.isfinite(score) else math.inf
            row |= {"reference": self.score, "metric": score, "drop": drop}
        return row


def score(expected: Sequence[Expected], run: Callable[[Expected], tuple[Any, Arrays]]) -> Scores:
    """Score every batch. `run` gives a version's outputs on one, as the model returns them and by name."""
    rows = []
    for each in expected:
        progress.tick()
        rows.append(each.row(*run(each)))
    return Scores(rows)


def _error_of(check: Check) -> float:
    """Return the relative error, or for integers the share that differs."""
    if check.flipped is not None:
        return check.flipped
    return math.inf if check.rel_l2 is None else check.rel_l2
