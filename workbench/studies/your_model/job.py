"""From the parameters to open sessions and the two sides."""

import dataclasses
from typing import Any

from workbench import files, hardware, parameters, ports, roofline, targets
from workbench.errors import RunWarning, WorkbenchError, require
from workbench.precision.policy import Policy, read_policy
from workbench.roofline import Card
from workbench.run import Run
from workbench.session import BACKENDS, Session, open_session
from workbench.studies.your_model import precision
from workbench.studies.your_model.factories import call_model, call_port
from workbench.studies.your_model.function_side import DumpSide, FunctionSide
from workbench.studies.your_model.params import EXAMPLE, Params, Point, is_onnx
from workbench.studies.your_model.sides import Reference, Side

NATIVE = {"cpu": ("float32", "bf16", "fp16"), "cuda": ("float32", "bf16", "fp16", "tf32")}  # as torch runs a module


@dataclasses.dataclass(repr=False)
class Job:
    run: Run[Params]
    session: Session  # the tested side's
    target: Card | None
    sessions: dict[str, Session]
    policy: Policy | None = None

    @property
    def tiled(self) -> bool:
        """Tenstorrent holds weights in whole tiles."""
        return self.target is not None and self.target.kind == "tt"

    @property
    def tolerance(self) -> float | None:
        """None leaves it to the format."""
        return self.run.params.tolerance or (self.policy.tolerance if self.policy else None)

    def session_of(self, framework: str) -> Session:
        """Beside a Tenstorrent port, the reference runs on the host."""
        if framework not in self.sessions:
            device = self.run.device
            spec = "cpu" if self.session.device.kind == "tt" else self.session.device.spec
            self.sessions[framework] = self.run.adopt(open_session(spec, framework))
            assert device
            self.run.use_device(device)
        return self.sessions[framework]


def prepare(run: Run[Params]) -> Job:
    """Open the device in the tested side's framework, and say in the record whose code and weights these are."""
    p = run.params
    framework = p.framework or "torch"
    if is_onnx(p.port or p.model):
        framework = "onnxruntime"
    elif p.framework is None and p.device.startswith("tt"):
        framework = "ttnn"
    spec = p.device
    if p.dry_run:
        spec = "tt-mock" if framework == "ttnn" else "cpu"
    target = p.target
    needs_a_target = p.dry_run or spec == "tt-mock" or (p.error_budget and not p.formats)
    if target == "auto" or (target is None and needs_a_target):
        target = targets.in_hand(p.device)
    policy = read_policy(p.policy) if p.policy else None
    card = roofline.card(target) if target else None
    options = {"target": target} if spec == "tt-mock" and "tt" in BACKENDS[framework][1] else {}
    session = run.adopt(open_session(spec, framework, **options))
    if p.dry_run and card:
        run.use_device(card.device())

    if p.device_taps:
        run.record["implementation"] = f"the dump {p.device_taps.name}@{files.fingerprint([p.device_taps])}"
    elif p.port or p.model != EXAMPLE:
        run.record["implementation"] = _describe(p.port or p.model)
    if p.model != EXAMPLE:
        run.record["weights"] = "the file's" if is_onnx(p.model) else "the factory's"
    run.save()
    return Job(run, session, card, {framework: session}, policy)


def _describe(spec: str) -> str:
    path = parameters.find(spec)
    if not is_onnx(spec):
        return ports.describe(spec)
    return f"{spec}@{files.fingerprint([path])}" if path.is_file() else spec


def load_sides(job: Job, point: Point | None = None) -> tuple[Reference, Side]:
    """The reference, and what is tested against it, at one point of the sweep: by default the first."""
    p = job.run.params
    point = {name: (point or p.points[0])[name] for name in p.sweep or ()}
    reference = load_reference(job, point)
    return reference, _tested(job, reference, point)


def _tested(job: Job, reference: Reference, point: Point) -> Side:
    p = job.run.params
    if p.device_taps:
        dump = DumpSide(p.device_taps, reference, p.dtype, p.tap_names or {})
        return _judged_by_policy(job, dump, reference)
    if p.port:
        return _port(job, reference, point)
    is_torch = _is_module(getattr(reference, "module", None))
    if is_torch and job.session.framework != "torch":
        raise WorkbenchError(f"{p.model} gives a torch module: give port, its version in {job.session.framework}")
    if is_torch and not job.policy:
        return _torch_version(job, reference, p.dtype or "bf16", "")
    return _emulated(job, reference, "")


def load_reference(job: Job, point: Point | None = None, seed: int = 0) -> Reference:
    p = job.run.params
    point = point or p.points[0]
    if is_onnx(p.model):
        given = files.read_npz(p.inputs) if p.inputs else None
        return _onnx().read(parameters.find(p.model), given, job.session_of("onnxruntime"), point, seed)
    model, args, kwargs = call_model(p.model, point, {"session": lambda: job.session}, seed)
    if not _is_module(model):
        if p.framework is None and job.session.framework == "onnxruntime":
            raise WorkbenchError(f"{p.model} gives a function, which cannot be the reference of an ONNX port")
        side: Reference = FunctionSide(model, args, kwargs, job.session)
        side.name = side.dtype
        return side
    session: Any = job.session_of("torch")
    as_given = _torch().TorchSide(p.model, "float32", model, args, kwargs, session).initialised()
    weights = list(as_given.module.parameters())
    if p.dry_run and any(x.is_meta for x in weights):
        return as_given.cast("float32", "float32", "meta")
    copies = 1 if p.dry_run and not p.error_budget else 4
    hardware.require_memory(4 * copies * sum(x.numel() for x in weights), f"{p.model}, with its copies,")
    return as_given.cast("float32", "float32", session.torch_device)


def _port(job: Job, reference: Any, point: Point) -> Side:
    p = job.run.params
    assert p.port
    if is_onnx(p.port):
        graph = _onnx().read(parameters.find(p.port), reference.named_inputs(), job.session)
        graph.names = p.tap_names or {}
        graph.name = f"port in {graph.dtype}"
        return _emulated(job, graph, "port in ")

    offered = {"session": lambda: job.session, "weights": reference.weight_values, "dtype": lambda: p.dtype}
    offered["policy"] = lambda: job.policy
    is_torch = _is_module(getattr(reference, "module", None))
    if is_torch:
        offered["model"] = lambda: reference.cast("", "float32", reference.device).module
    made = call_port(p.port, point, offered)
    if not _is_module(made):
        side = FunctionSide(made, reference.args, reference.kwargs, job.session, p.tap_names)
        if p.dtype:
            side.judge_as(p.dtype, reference)
        side.name = f"port in {side.dtype}"
        return _judged_by_policy(job, side, reference)
    if not is_torch or job.session.framework != "torch":
        raise WorkbenchError(f"{p.port} gives a torch module, which needs framework=torch and a torch module as model")
    port = reference.port_of(made, p.tap_names)
    own = port.as_given(job.session.torch_device)  # type: ignore[attr-defined]
    if job.policy and own:
        return _judged_by_policy(job, own, reference)
    if job.policy:
        return _emulated(job, port.cast("port in float32", "float32", reference.device), "port in ")
    if own is None or (p.dtype and own.dtype in NATIVE["cpu"] and not own.is_quantised):
        return _torch_version(job, port, p.dtype or "bf16", "port in ")
    if p.dtype not in (None, own.dtype):
        own.notes.append(RunWarning("cast", f"the port is quantised to {own.dtype}, so it was not cast to {p.dtype}"))
    return own


def _torch_version(job: Job, given: Any, dtype: str, prefix: str) -> Side:
    """The module in `dtype`: as torch itself runs it where it can, and otherwise emulated."""
    session: Any = job.session
    if not prefix and (dtype == "float32" or given.is_quantised):
        return given
    failure = None
    native = set(NATIVE[session.device.kind])
    if session.device.kind == "cuda":
        native.intersection_update(session.native_dtypes())
    if dtype in native and not job.run.params.dry_run:
        side = given.cast(prefix + dtype, dtype, session.torch_device)
        try:
            side.try_out()
            return side
        except WorkbenchError as error:
            if dtype == "float32":
                raise
            failure = error
    exact = given.cast(f"{prefix}float32", "float32", session.torch_device) if prefix else given
    if failure and not exact.weights():  # as in frozen TorchScript, where they are constants
        exact.notes.append(RunWarning("cast", f"it was run in float32, since {failure}"))
        return exact
    emulated = exact.in_format(prefix + dtype, dtype)
    if failure:
        exact.try_out()
        emulated.notes.append(RunWarning("emulated", f"{dtype} is emulated, and has no time, since {failure}"))
    return emulated


def _emulated(job: Job, side: Reference, prefix: str) -> Side:
    """In the run's policy or dtype; as it is where there is neither."""
    dtype = job.run.params.dtype or side.dtype
    if job.policy is None and dtype == side.dtype:
        return side
    if side.dtype != "float32":
        raise WorkbenchError(f"it is already in {side.dtype}, and only a float32 model can be put in another format")
    if job.policy is None:
        return side.in_format(prefix + dtype, dtype)
    chosen = _formats(job, job.policy, side)
    return side.in_formats(f"{prefix}policy {job.policy.name}", chosen, precision.activations_of(job.policy.others))


def _judged_by_policy(job: Job, side: Side, reference: Reference) -> Side:
    """A port that has put its own weights in the policy's formats may err as much as those explain."""
    if job.policy:
        side.declared = (_formats(job, job.policy, reference), precision.activations_of(job.policy.others))
        side.notes = [note for note in side.notes if note.kind != "assumed_dtype"]
    return side


def _formats(job: Job, policy: Policy, side: Reference) -> precision.Formats:
    weights = side.weights()
    for unused in policy.unused(weights):
        job.run.warn(unused, "parameter")
    chosen = {name: policy.dtype_of(name, weight.shape) for name, weight in weights.items()}
    if policy.block_matrices and policy.block_matrices not in chosen.values():
        text = f"the policy {policy.name} has block_matrices, which applies only to GR00T: name yours in overrides"
        job.run.warn(text, "parameter")
    return chosen


def _torch() -> Any:
    return require("workbench.studies.your_model.torch_side", "torch")


def _onnx() -> Any:
    return require("workbench.studies.your_model.onnx_side", "onnxruntime")


def _is_module(x: object) -> bool:
    return any(f"{kind.__module__}.{kind.__name__}" == "torch.nn.modules.module.Module" for kind in type(x).__mro__)
