"""Which weights can go to fewer bits, within a budget of error or of the user's metric?"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.analysis import batches, deployment, knapsack, policy_costs
from workbench.analysis.budget import Budget
from workbench.analysis.emulator import ModelEmulator
from workbench.analysis.scoring import Metric
from workbench.analysis.search_result import PrecisionSearch
from workbench.analysis.searchable import Searchable
from workbench.backends import frameworks, runtimes
from workbench.backends.runtimes import Runtime
from workbench.backends.sessions import Sessions
from workbench.core import roofline, targets
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.formats import WEIGHT_ONLY, canonical
from workbench.core.host import settings
from workbench.core.host.hardware import Device
from workbench.core.result import About
from workbench.core.roofline import Card
from workbench.core.session import Session


def search_precision(
    model: Any,
    data: Any = None,
    *,
    error_budget: float | None = None,
    labels: Any = None,
    metric: Metric | None = None,
    max_drop: float | None = None,
    target: str | Card | None = None,
    formats: str | Sequence[str] | None = None,
    pin: Mapping[str, str] | None = None,
    max_batches: int = batches.MOST_BATCHES,
    device: Any = None,
    session: Session | None = None,
    name: str | None = None,
) -> PrecisionSearch:
    """Find the format of each matrix that makes the model fastest on its target, within a budget.

    >>> found = wb.search_precision(model, loader, metric=accuracy, max_drop=0.01, target="orin")
    >>> found.verdict, found.held_out, found.policy
    >>> found.verify(found.apply(), found.export_onnx("small.onnx"))

    model: a torch module, a method of one, or the path of an ONNX file, in float32.
    data: an iterable of batches, such as a DataLoader. Every second one is held out, and never steers the search.
    error_budget: the most for the outputs' relative L2 error, as a mean over batches.
    labels: an array for all examples, an entry for each batch, or their index or key within a batch.
    metric: `metric(outputs, labels)` of a batch, higher for better. With no labels it gets the reference's outputs.
    max_drop: the most that the metric's mean may fall, in its own units.
    target: a card of params/devices/, or "cpu". By default it is the model's GPU, the Tenstorrent card
        that is attached, or else the p150. Where it is this host, the verdict rests on the real export.
    formats: those that may be used. By default they are those that the target's runtime runs.
    pin: the format of matrices that are not searched, by name, glob or module.
    max_batches: the most that are read from `data`.
    device, session: where the formats are emulated, as for `wb.measure`.
    name: what to call the model.
    """
    budget = _budget(error_budget, max_drop, metric, labels)
    if target == "auto" or (target is None and formats is None):
        where = _device_of(model, device, session)
        target = targets.gpu_in_hand(where) if where.startswith("cuda") else targets.in_hand()
    card = targets.card_or_cpu(target) if isinstance(target, str) else target
    name = name or frameworks.title(model)
    if isinstance(model, Searchable):
        if metric or pin:
            raise WorkbenchError("a built-in model is searched by error_budget alone, with no metric or pin")
        return search(model, budget, card, name)

    if not isinstance(pin, Mapping | None):
        raise WorkbenchError('pin must be a dict, such as {"head.*": "bf16"}')
    if max_batches < 1:
        raise WorkbenchError(f"max_batches is {max_batches!r}, and must be at least 1")
    runtime, choices, notes = _choices(formats, card.kind if card else "cpu" if target else None, card)
    model = frameworks.runnable(model)
    runtimes.calibration_of(model)
    given = batches.Data(data, labels, model, max_batches)
    with Sessions.of(model, given.example, device, session, None) as sessions:
        tiled = card is not None and card.kind == "tt"
        emulator = ModelEmulator(model, given, sessions, choices, runtime, tiled, metric, pin)
        here = sessions.main.device
        if runtime == "cpu" or (here.kind == "cuda" and card and roofline.card_of(here.name) == card):
            emulator.run_export_on(sessions, budget)
        found = search(emulator, budget, card, name, notes)
    return dataclasses.replace(found, runtime=runtime, deployment=emulator.deployment)


def search(
    model: Searchable, budget: Budget, card: Card | None = None, name: str = "", notes: Sequence[str] = ()
) -> PrecisionSearch:
    """Search each version of a model, and score the best policy on the held-out data, once."""
    versions = model.versions(budget)
    problems = [knapsack.Problem(version, budget, policy_costs.costs_of(version, card)) for version in versions]
    problem = min(problems, key=lambda each: each.chosen.cost)
    model = problem.model
    finalists = problem.finalists()
    emulated, *models = model.judge(finalists)
    chosen = next(each for each in finalists if each.assignment == emulated.assignment)

    work = policy_costs.work_on(card, model, chosen.assignment)
    description = f"found for {name}" + (f" on {card.name}" if card else "")
    return PrecisionSearch(
        about=About(name, model.device or (card.device() if card else Device("cpu", "no card", "none")), work.dtype),
        warnings=[*notes, *model.notes(), *deployment.surprises(budget, emulated, models)],
        policy=model.policy(chosen.assignment, budget.error or chosen.error, description),
        budget=budget,
        emulated=emulated,
        models=models,
        chosen=chosen,
        uniform=problem.uniform,
        tried=list(problem.tried.values()),
        sensitivity=problem.sensitivity,
        work=work,
        card=card,
        source=model.source,
        made_up=model.made_up,
    )


def _device_of(model: Any, device: Any, session: Session | None) -> str:
    """Name the device that the user has chosen, or else the one that the model is on."""
    if session is not None or device is not None:
        return session.device.spec if session else str(device)
    return frameworks.device_of(model, (), "torch") if frameworks.has_module(model) else "cpu"


def _budget(error: float | None, drop: float | None, metric: Metric | None, labels: Any) -> Budget:
    if error is None and drop is None:
        raise WorkbenchError("give error_budget, or a metric with max_drop")
    if error is not None and not 0 < error < math.inf:
        raise WorkbenchError(f"error_budget is {error!r}, and must be over 0")
    if drop is not None and not 0 <= drop < math.inf:
        raise WorkbenchError(f"max_drop is {drop!r}, and must be 0 or more")
    if not callable(metric) and (metric is not None or drop is not None):
        raise WorkbenchError("give metric, a function of outputs and labels that is higher for better")
    if metric is None and not isinstance(labels, int | str | None):
        raise WorkbenchError("labels are for a metric: give metric too")
    return Budget(error, drop)


def _choices(
    formats: str | Sequence[str] | None, kind: str | None, card: Card | None
) -> tuple[Runtime, list[str], list[RunWarning]]:
    """Return the runtime for that kind of device, the formats to search among, and a warning for those left out."""
    asked = list(dict.fromkeys(map(canonical, settings.split(formats)))) if formats else []
    runtime = runtimes.runtime_of(kind, asked)
    if runtime == "cpu":
        slow = [dtype for dtype in asked if dtype not in runtimes.ON_CPU]
        choices = dict.fromkeys("float32" if dtype in slow else dtype for dtype in asked or runtimes.ON_CPU)
        text = f"a CPU has no fast kernel for {', '.join(slow)} in onnxruntime, so float32 was tried instead"
        return runtime, list(choices), [RunWarning("parameter", text)] if slow else []
    if asked or card is None:
        return runtime, asked, []
    own = runtimes.formats_of(card)
    if runtime == "ttnn":
        return runtime, own, []
    left_out = [dtype for dtype in own if dtype not in runtimes.EXPORTED]
    text = f"{', '.join(left_out)} cannot be exported to onnxruntime, and so was not tried; name it in formats to try"
    choices = dict.fromkeys(dtype for dtype in runtimes.SHIPPED if dtype in (*own, *WEIGHT_ONLY))
    return runtime, list(choices), [RunWarning("parameter", text)] if left_out else []
