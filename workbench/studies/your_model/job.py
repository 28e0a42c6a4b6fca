"""From the parameters to the objects that the calls take: a model, its port, their inputs and an open session."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.analysis import other_inputs
from workbench.analysis.search_result import PrecisionSearch
from workbench.backends import dumps, frameworks, variants
from workbench.backends.adapter import Reference
from workbench.backends.sessions import ON_CPU, Sessions
from workbench.core import targets, wording
from workbench.core.errors import WorkbenchError, require
from workbench.core.host import files, settings
from workbench.core.policy import Policy, read_policy
from workbench.core.registry import BACKENDS
from workbench.core.roofline import Card
from workbench.core.session import Session, open_session
from workbench.runner import factories, ports
from workbench.runner.factories import Point
from workbench.runner.parameters import Live, value_of
from workbench.runner.run import Run
from workbench.studies.your_model.params import EXAMPLE, Params

SEEDS = 8  # of the factory, which give a search its batches where there is no other data


@dataclasses.dataclass(frozen=True, repr=False)
class Case:
    """What is tested, at one point of the sweep."""

    model: Any
    port: Any  # None where the model itself is tested, in another format
    inputs: Any
    options: dict[str, Any]  # that every call takes: session, dtype, policy and name

    @property
    def tested(self) -> Any:
        return self.model if self.port is None else self.port


@dataclasses.dataclass(repr=False)
class Job:
    run: Run[Params]
    session: Session  # of what is tested
    target: Card | None
    policy: Policy | None = None

    @property
    def name(self) -> str:
        p = self.run.params
        if p.device_taps:
            return f"The dump {p.device_taps.name}"
        spec = p.port or p.model
        if isinstance(spec, Live):
            return frameworks.title(spec.value)
        return "The example model" if spec == EXAMPLE else Path(spec).name

    def case(self, point: Point | None = None) -> Case:
        """Call the factories, by default at the first point of the sweep."""
        p = self.run.params
        point = {name: (point or p.points[0])[name] for name in p.sweep or ()}
        model, inputs = self._model(point)
        port = p.device_taps or self._port(model, inputs, point)
        if port is None and frameworks.has_module(model) and self.session.framework != "torch":
            raise WorkbenchError(f"{p.model} gives a torch module: give port, its version in {self.session.framework}")
        if frameworks.runs_only_on_cpu(model if port is None else port) and self.session.device.kind != "cpu":
            self.run.warn(ON_CPU, "fallback")
            self.session = self.run.adopt(open_session("cpu", "torch"))
            vars(self).pop("sessions", None)
        dtype = p.dtype or self._usual_dtype(model, port)
        return Case(model, port, inputs, dict(session=self.session, dtype=dtype, policy=self.policy, name=self.name))

    def batches(self) -> Iterator[Any]:
        """Yield the model's inputs, and then those that its factory gives with other seeds, if they differ."""
        point = self.run.params.points[0]
        first = self._model(point)[1]
        yield first
        for seed in range(1, SEEDS):
            inputs = self._model(point, seed)[1]
            if not isinstance(inputs, variants.SeededInputs) and other_inputs.same(inputs, first):
                return
            yield inputs

    def data(self) -> Any:
        """Return the batches on which the port is checked too. Labelled ones, and an iterator, are a search's alone."""
        p = self.run.params
        if p.data is None or p.labels is not None or (p.searches and isinstance(value_of(p.data), Iterator)):
            return None
        return factories.call_data(p.data)

    def search_options(self) -> dict[str, Any]:
        """Return the arguments of `wb.search_precision`, with each factory called."""
        p = self.run.params
        is_factory = type(p.labels) is str and ":" in p.labels
        return {
            "data": self.batches() if p.data is None else factories.call_data(p.data),
            "labels": factories.call_data(p.labels) if is_factory else value_of(p.labels),  # type: ignore[arg-type]
            "metric": p.metric and ports.load(p.metric),
            **{name: getattr(p, name) for name in ("error_budget", "max_drop", "formats", "pin")},
            "target": self.target or (p.target and "cpu"),
            "session": self.session,
            "name": self.name,
        }

    def has_random_weights(self) -> bool:
        """Tell whether most weights change with the seed."""
        own, other = (self._adapted(*self._model(self.run.params.points[0], seed)).weight_values() for seed in (0, 1))
        changed = sum(x.size for name, x in own.items() if not other_inputs.same(x, other.get(name)))
        return 2 * changed > sum(x.size for x in own.values())

    def deploy(self, model: Any, found: PrecisionSearch) -> PrecisionSearch | None:
        """Write the ONNX file, and try it and the quantised module for real. A dry run only writes the file."""
        p = self.run.params
        assert p.export
        with warnings.catch_warnings(action="ignore"):  # the run records them
            made = [found.export_onnx(p.export)]
            if frameworks.has_module(model) and not p.dry_run:
                made.append(found.apply())
        if not p.dry_run:
            return found.verify(*made, session=self.session, warmup=p.warmup, reps=p.reps, budget_s=p.budget_s)
        for text in found.shortfalls:
            self.run.warn(text)
        return None

    def save_taps(self, case: Case, path: Path) -> None:
        dumps.save(path, self._adapted(case.model, case.inputs).tapped[0])

    @functools.cached_property
    def sessions(self) -> Sessions:
        """Those that the reference needs beside the run's own. They are closed when the run ends."""
        return self.run.closing(Sessions(self.session.framework, self.session))

    def _adapted(self, model: Any, inputs: Any) -> Reference:
        return variants.reference_of(model, inputs, self.sessions)

    def _model(self, point: Point, seed: int = 0) -> tuple[Any, Any]:
        p = self.run.params
        model = value_of(p.model)
        inputs = files.read_npz(p.inputs) if isinstance(p.inputs, Path) else value_of(p.inputs)
        if frameworks.is_onnx(model):
            return settings.find(model), variants.SeededInputs(point, seed) if inputs is None else inputs
        if inputs is not None:
            return model, inputs
        if frameworks.has_module(model):
            raise WorkbenchError("model is a torch module, so give inputs too: a tensor, a tuple or a dict")
        model, args, kwargs = factories.call_model(p.model, point, {"session": lambda: self.session}, seed)
        return model, kwargs or args

    def _port(self, model: Any, inputs: Any, point: Point) -> Any:
        p = self.run.params
        if p.port is None or frameworks.has_module(value_of(p.port)):
            return value_of(p.port)
        if frameworks.is_onnx(p.port):
            return settings.find(p.port)
        offered = {"session": lambda: self.session, "dtype": lambda: p.dtype, "policy": lambda: self.policy}
        offered["weights"] = lambda: self._adapted(model, inputs).weight_values()  # type: ignore[assignment, return-value]
        if frameworks.has_module(model):
            home = frameworks.device_of(model, inputs, "torch")  # torch's own quantisers cannot read a GPU's weights
            offered["model"] = lambda: self._adapted(model, inputs).own_copy(home)  # type: ignore[attr-defined]
        return factories.call_port(p.port, point, offered)

    def _usual_dtype(self, model: Any, port: Any) -> str | None:
        """A torch module is tested in bf16, unless it is a port with a smaller format of its own."""
        if self.policy or not frameworks.has_module(model if port is None else port):
            return None
        return (
            "bf16" if port is None or require("workbench.backends.torch.variants", "torch").is_float32(port) else None
        )


def prepare(run: Run[Params]) -> Job:
    """Open the device in the framework of what is tested, and say in the record whose code and weights these are."""
    p = run.params
    framework = _framework(p)
    spec = p.device
    if p.dry_run:
        spec = "tt-mock" if framework == "ttnn" else "cpu"
    target = p.target
    needs_a_target = p.dry_run or spec == "tt-mock" or (p.searches and not p.formats)
    if target == "auto" or (target is None and needs_a_target):
        target = targets.in_hand(p.device)
    policy = read_policy(p.policy) if p.policy else None
    card = targets.card_or_cpu(target) if target else None
    options: dict[str, Any] = {}
    if "tt" in BACKENDS[framework][1]:
        options = {name: getattr(p, name) for name in ("l1_small_size", "trace_region_mb", "command_queues")}
        options |= {"target": target} if spec == "tt-mock" else {}
    session = run.adopt(open_session(spec, framework, **options))
    if p.dry_run and card:
        run.use_device(card.device())

    if p.device_taps:
        run.record["implementation"] = f"the dump {p.device_taps.name}@{files.fingerprint([p.device_taps])}"
    elif p.port or p.model != EXAMPLE:
        run.record["implementation"] = _describe(p.port or p.model)
    if isinstance(p.model, Live):
        run.record["weights"] = wording.USERS
    elif p.model != EXAMPLE:
        run.record["weights"] = "the file's" if frameworks.is_onnx(p.model) else "the factory's"
    run.save()
    return Job(run, session, card, policy)


def _framework(p: Params) -> str:
    tested = p.port or p.model
    if frameworks.is_onnx(tested):
        return "onnxruntime"
    if p.framework:
        return p.framework
    if p.device.startswith("tt"):
        return "ttnn"
    return (frameworks.of(tested.value) if isinstance(tested, Live) else None) or "torch"


def _describe(spec: str) -> str:
    if not frameworks.is_onnx(spec):
        return ports.describe(spec)
    path = settings.find(spec)
    return f"{spec}@{files.fingerprint([path])}" if path.is_file() else spec
