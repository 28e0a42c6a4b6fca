"""The user's data as batches with their labels, split once into the search's part and the held-out part."""

import dataclasses
import itertools
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from workbench.analysis import other_inputs
from workbench.analysis.other_inputs import Inputs
from workbench.backends.inputs import Parameters
from workbench.backends.variants import SeededInputs
from workbench.core import arrays
from workbench.core.errors import RunWarning, WorkbenchError

MOST_BATCHES = 64
NOISY_COPIES = 4
MISSING = object()

Place = Callable[[Any, Any], tuple[Inputs, Any]]  # copies a batch and its labels to where the model is


@dataclasses.dataclass(frozen=True)
class Batch:
    number: int  # its place in the data
    inputs: Inputs
    labels: Any
    examples: int


@dataclasses.dataclass(frozen=True)
class Split:
    search: list[Batch]
    held_out: list[Batch]
    source: str = ""  # of the held-out part, if that is not every second batch
    made_up: bool = False
    notes: list[RunWarning] = dataclasses.field(default_factory=list)


class Data:
    """Reads the data once, in order."""

    def __init__(self, data: Any, labels: Any, model: Any, most: int = MOST_BATCHES) -> None:
        self.is_inside = isinstance(labels, int | str | None)
        if not self.is_inside and "Random" in type(getattr(data, "sampler", None)).__name__:
            raise WorkbenchError("the loader shuffles, so separate labels would not match: put them in its batches")
        self.labels = labels
        self.parameters = Parameters(model)
        self.most = most
        self._rest = iter([data]) if isinstance(data, SeededInputs | None) else self.parameters.batches(data)
        self._first = next(self._rest, MISSING)
        if self._first is MISSING:
            raise WorkbenchError("data has no batches")

    @property
    def example(self) -> Any:
        """The first batch, without its labels."""
        return self._separate(self._first)[0]

    def _separate(self, batch: Any) -> tuple[Any, Any]:
        if isinstance(batch, SeededInputs | None):
            return batch, None
        return self.parameters.separate(batch, self.labels if self.is_inside else None)

    def split(self, place: Place) -> Split:
        """Give batches to the two parts in turn, so that sorted data is alike in both."""
        batches = self._read(place)
        notes = []
        if len(batches) == self.most and next(self._rest, MISSING) is not MISSING:
            notes.append(RunWarning("parameter", f"only the first {self.most} batches were read; raise max_batches"))
        elif not self.is_inside:
            self._refuse_surplus_labels(batches)

        distinct: list[Batch] = []
        for batch in batches:
            if not any(other_inputs.same(batch.inputs, seen.inputs) for seen in distinct):
                distinct.append(batch)
        if repeats := len(batches) - len(distinct):
            notes.append(RunWarning("parameter", f"{repeats} of {len(batches)} batches repeat others, and count once"))
        if len(distinct) > 1:
            return Split(distinct[::2], distinct[1::2], notes=notes)
        return dataclasses.replace(_from_one(distinct[0]), notes=notes)

    def _read(self, place: Place) -> list[Batch]:
        batches: list[Batch] = []
        for number, given in enumerate(itertools.islice(itertools.chain([self._first], self._rest), self.most)):
            inputs, labels = self._separate(given)
            if not self.is_inside:
                labels = self._labels_of(number, sum(batch.examples for batch in batches), _examples(inputs))
            inputs, labels = place(inputs, labels)
            batches.append(Batch(number, inputs, labels, _examples(inputs)))
        return batches

    def _labels_of(self, number: int, start: int, count: int) -> Any:
        """Take a batch's labels from one array for all examples, or from a sequence with an entry for each batch."""
        if number == 0 and not arrays.is_tensor(self.labels):
            self.labels = _listed(self.labels, self.most)
        if arrays.is_tensor(self.labels):
            if len(self.labels) < start + count:
                raise WorkbenchError(f"labels has {len(self.labels):,} rows, and the data has more examples")
            return self.labels[start : start + count]
        if len(self.labels) <= number:
            raise WorkbenchError(f"labels has {len(self.labels):,} batches, and the data has more")
        return self.labels[number]

    def _refuse_surplus_labels(self, batches: Sequence[Batch]) -> None:
        is_array = arrays.is_tensor(self.labels)
        needed = sum(batch.examples for batch in batches) if is_array else len(batches)
        if len(self.labels) > needed:
            unit = "examples" if is_array else "batches"
            raise WorkbenchError(f"labels has {len(self.labels):,} entries, and the data has {needed:,} {unit}")


def _listed(labels: Any, most: int) -> Any:
    if not isinstance(labels, Iterable):
        raise WorkbenchError(f"labels must be an array, or have an entry for each batch, not {type(labels).__name__}")
    entries = list(labels if hasattr(labels, "__len__") else itertools.islice(labels, most))
    return np.array(entries) if entries and isinstance(entries[0], numbers.Number | str) else entries


def _examples(inputs: Any) -> int:
    return next((len(x) for x in arrays.tensors(inputs) if len(x.shape) > 1), 1)


def _from_one(batch: Batch) -> Split:
    """Split the rows of the only batch, or else hold out noisy copies of it."""
    args, kwargs = batch.inputs
    if parts := other_inputs.split_batch(((args, batch.labels), kwargs)):
        search_rows = -(-batch.examples // 2)
        held_out_rows = max((batch.examples - search_rows) // (len(parts) - 1), 1)
        search, *held_out = (
            Batch(i, (part_args, part_kwargs), labels, held_out_rows if i else search_rows)
            for i, ((part_args, labels), part_kwargs) in enumerate(parts)
        )
        return Split([search], held_out, "every second row of the only batch")

    numbers = range(1, NOISY_COPIES + 1)
    copies = [dataclasses.replace(batch, number=i, inputs=other_inputs.varied(batch.inputs, i)) for i in numbers]
    if batch.labels is not None or other_inputs.same(copies[0].inputs, batch.inputs):
        raise WorkbenchError("the data has one example, so nothing can be held out: give more batches")
    return Split([batch], copies, "made from the only example, by noise and shuffling", made_up=True)
