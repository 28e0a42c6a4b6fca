"""The assignment of formats to layers that costs least within a budget.

Rounding errors of different layers are nearly independent, so their squares add. That makes the choice a knapsack
problem over each layer's own error. The sum only proposes policies: each is then measured whole.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from workbench.analysis.budget import Budget
from workbench.analysis.policy_costs import Costs, Sum
from workbench.analysis.searchable import Candidate, Searchable
from workbench.core import formats
from workbench.core.errors import WorkbenchError
from workbench.core.host import progress

Choice = tuple[int, ...]  # for each layer, the index of its format

SMALL_MODEL = 60  # layers times formats; up to here, each pair is measured, and many more policies are tried
AIMS = 5  # corrections of the sum by a measurement
HALVINGS = 7  # of the range of errors, for a metric
TRIES = {"small": 40, "large": 3}  # of policies that are cheaper than the best so far


class Problem:
    """Making one measures the uniform policies. It never reads the held-out data."""

    def __init__(self, model: Searchable, budget: Budget, costs: Costs) -> None:
        offered = costs.total.layers
        if not offered:
            raise WorkbenchError("the search needs a model with matrices whose format can be chosen")
        self.model = model
        self.budget = budget
        self.costs = costs
        self.layers = list(offered)
        self.formats = list(dict.fromkeys(dtype for own in offered.values() for dtype in own))
        self.formats.sort(key=_bits, reverse=True)
        self.offered = np.array([[dtype in offered[name] for dtype in self.formats] for name in self.layers])
        self.cost_table = self._table(costs.total)
        self.small = self.offered.sum() <= SMALL_MODEL
        self.sensitivity: dict[str, float] = {}
        self.tried: dict[Choice, Candidate] = {}

        self.uniform = {
            dtype: self._measure(self._throughout(dtype), dtype)
            for dtype in progress.track(self.formats, "uniform policies")
        }
        self.baseline = self._best_uniform()

    def _table(self, figure: Sum) -> np.ndarray:
        return np.array([[figure.layers[name].get(dtype, 0) for dtype in self.formats] for name in self.layers])

    def _throughout(self, dtype: str) -> Choice:
        """Give every layer that format. One that cannot have it gets the next wider, or else its widest."""
        wanted = self.formats.index(dtype)
        choice = []
        for row in self.offered:
            own = np.flatnonzero(row)
            choice.append(int(max(own[own <= wanted], default=own[0])))
        return tuple(choice)

    def _best_uniform(self) -> Candidate:
        if within := self._uniform_within_budget():
            return min(within, key=lambda trial: trial.cost)
        best = min(self.uniform.values(), key=lambda trial: trial.error)
        text = f"no policy meets {self.budget}: the smallest error is {best.error:.3g}, with {best.name}"
        drop = best.scores.drop
        raise WorkbenchError(f"{text}, where the metric falls by {drop.mean:.3g}" if drop else text)

    def _uniform_within_budget(self) -> list[Candidate]:
        return [
            trial for trial in self.tried.values() if trial.name in self.uniform and self.budget.holds(trial.scores)
        ]

    def _measure(self, choice: Choice, name: str = "searched") -> Candidate:
        if choice not in self.tried:
            assignment = {layer: self.formats[i] for layer, i in zip(self.layers, choice, strict=True)}
            self.tried[choice] = Candidate(
                name=name,
                assignment=assignment,
                scores=self.model.score(assignment),
                total_bytes=int(self.costs.streamed.of(assignment)),
                stored_bytes=int(self.costs.stored.of(assignment)),
                cost=self.costs.total.of(assignment),
            )
        return self.tried[choice]

    @functools.cached_property
    def chosen(self) -> Candidate:
        squares = self._squares()
        if self.budget.drop is None:
            self._aim_at_error(squares)
        else:
            self._bisect(squares)
        return self._best()

    def finalists(self) -> list[Candidate]:
        """List the chosen policy, and then the other uniform ones within the budget, with the cheapest first."""
        others = [trial for trial in self._uniform_within_budget() if trial is not self.chosen]
        return [self.chosen, *sorted(others, key=lambda trial: trial.cost)]

    def _squares(self) -> np.ndarray:
        """Estimate what each layer in each format adds to the squared error, over its most exact format."""
        squares = np.zeros(self.offered.shape)
        for i, layer in enumerate(progress.track(self.layers, "each layer alone")):
            own = np.flatnonzero(self.offered[i])
            if len(own) > 1:
                errors = self._errors_alone(layer, [self.formats[j] for j in own])
                self.sensitivity[layer] = errors[-1]
                squares[i, own] = _bounded(errors) ** 2
                squares[i, own] -= squares[i, own].min()
        return squares

    def _errors_alone(self, layer: str, offered: Sequence[str]) -> list[float]:
        """Of a large model, measure the narrowest format, and scale that by the others' rounding errors.

        int8 is always measured: an outlier in a layer's input costs it far more than any other format.
        """
        measured = offered if self.small else [dtype for dtype in offered if dtype == "int8"]
        scaled = [dtype for dtype in offered if dtype not in measured]
        errors = {dtype: self.model.error_alone(layer, dtype) for dtype in measured}
        if scaled and _rounding_error(scaled[-1]):
            gain = self.model.error_alone(layer, scaled[-1]) / _rounding_error(scaled[-1])
            errors |= {dtype: gain * _rounding_error(dtype) for dtype in scaled if _rounding_error(dtype)}
        return [errors.get(dtype, 0.0) for dtype in offered]

    def _propose(self, squares: np.ndarray, allowed: float) -> Candidate | None:
        """Measure the cheapest policy whose squares add up to at most `allowed`."""
        choice = _knapsack(self.cost_table, [squares / allowed, self._stored_load()], self.offered)
        return None if choice is None else self._measure(choice)

    def _stored_load(self) -> np.ndarray:
        return self._table(self.costs.stored) / max(self.baseline.stored_bytes - self.costs.stored.rest, 1)

    def _aim_at_error(self, squares: np.ndarray) -> None:
        def squared(trial: Candidate) -> float:
            return float(_bounded([trial.scores.error.with_margin])[0]) ** 2

        assert self.budget.error
        limit = self.budget.error**2
        base = min(map(squared, self.uniform.values()))
        room = max(limit - base, 1e-4 * limit)
        allowed = room
        for _ in progress.track(range(AIMS), "policies"):
            trial = self._propose(squares, allowed)
            added = squared(trial) - base if trial else 0
            allowed *= np.clip(0.99 * room / max(added, 1e-3 * room), 0.2, 2)

        # The sum is only near the truth, so the next best by it may be within the budget as well.
        for _ in range(TRIES["small" if self.small else "large"]):
            cheaper = 0.995 * (self._best().cost - self.costs.total.rest)
            loads = [self.cost_table / cheaper, self._stored_load()]
            choice = _knapsack(squares / room, loads, self.offered, list(self.tried))
            if choice is None or _total(squares, choice) > 1.5 * max(allowed, limit):
                break
            self._measure(choice)

    def _bisect(self, squares: np.ndarray) -> None:
        """Find the largest error at which the metric holds. It moves in steps, so it cannot rank layers itself."""
        high = float(squares.max(axis=1).sum())
        baseline = next(choice for choice, trial in self.tried.items() if trial is self.baseline)
        low = max(_total(squares, baseline), 1e-5 * high)
        for _ in progress.track(range(HALVINGS if low < high else 0), "policies"):
            middle = math.sqrt(low * high)
            trial = self._propose(squares, middle)
            if trial is None or self.budget.holds_with_margin(trial.scores):
                low = middle
            else:
                high = middle

    def _best(self) -> Candidate:
        """Return the cheapest trial with a margin that is no larger than the best uniform policy, or else that."""
        better = [
            trial
            for trial in self.tried.values()
            if self.budget.holds_with_margin(trial.scores)
            and trial.total_bytes <= self.baseline.total_bytes
            and trial.stored_bytes <= self.baseline.stored_bytes
        ]
        return min([self.baseline, *better], key=lambda trial: (trial.cost, trial.error))


def _bits(dtype: str) -> float:
    return formats.nbytes((1024,), dtype) / 128 if dtype in formats.STORAGE else 0


@functools.cache
def _rounding_error(dtype: str) -> float:
    """Return a format's relative error on Gaussian weights."""
    x = np.random.default_rng(0).standard_normal((16, 1024), np.float32)
    return float(np.linalg.norm(formats.round_scaled(x, dtype) - x) / np.linalg.norm(x))


def _bounded(errors: Sequence[float]) -> np.ndarray:
    """Cap the errors: an output that overflowed is as bad as any, and must not stop the sums."""
    return np.nan_to_num(errors, nan=10, posinf=10).clip(max=10)


def _total(values: np.ndarray, choice: Choice) -> float:
    return float(values[np.arange(len(choice)), choice].sum())


def _knapsack(
    cost: np.ndarray, loads: Sequence[np.ndarray], offered: np.ndarray, other_than: Sequence[Choice] = ()
) -> Choice | None:
    """Choose an offered column in each row, with the least total `cost` such that each total load is at most 1."""
    from scipy import optimize, sparse

    rows, columns = cost.shape
    constraints = [
        optimize.LinearConstraint(sparse.kron(sparse.eye(rows), np.ones((1, columns))), 1, 1),
        optimize.LinearConstraint(np.reshape(loads, (len(loads), -1)), ub=1),
    ]
    if other_than:
        tried = np.eye(columns)[np.array(other_than)].reshape(len(other_than), -1)
        constraints.append(optimize.LinearConstraint(tried, ub=rows - 1))
    scaled = cost.ravel() / max(np.abs(cost).mean(), 1e-30)
    options = {"mip_rel_gap": 1e-3, "time_limit": 10}
    bounds = optimize.Bounds(0, offered.ravel().astype(float))
    result = optimize.milp(scaled, constraints=constraints, integrality=1, bounds=bounds, options=options)
    if result.x is None:
        return None
    return tuple(result.x.reshape(rows, columns).argmax(axis=1).tolist())
