"""What is swept, and what a conv builder is."""

import dataclasses
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Protocol

import numpy as np
import pydantic

from workbench.backends import frameworks
from workbench.core import record, roofline
from workbench.core.errors import WorkbenchError, require
from workbench.core.host import hardware
from workbench.core.host import settings as host_settings
from workbench.core.host.settings import LIST, ExistingPath, Format, one_of
from workbench.core.record import Row
from workbench.core.session import Session
from workbench.core.targets import Target
from workbench.core.trace import Trace
from workbench.core.work import OpCost, Work
from workbench.runner import parameters, ports, resuming
from workbench.runner.run import Run
from workbench.studies.conv_slices import sources
from workbench.studies.conv_slices.shapes import Shape

FORMATS = ("float32", "bf16", "bfp8_b", "bfp4_b")  # from the widest on


def _source(value: Any) -> str:
    if isinstance(value, tuple) and len(value) == 2 and callable(value[0]):
        return parameters.Live(value, frameworks.title(value[0]))
    if not isinstance(value, str | os.PathLike):
        raise ValueError("give a YAML or an ONNX file, package.module:factory, or a torch module and its inputs")
    text = os.fspath(value).strip()
    if ":" not in text and not host_settings.find(text).exists():
        raise ValueError("no such file")
    return text


def _stored_in_ttnn(dtype: str) -> str:
    if dtype not in FORMATS:
        raise ValueError(f"choose from {', '.join(FORMATS)}")
    return dtype


class Params(parameters.Params):
    study = "conv_slices"
    row_key = ("shape", "config")
    free_on_resume = ("only", "cfg")

    only: Annotated[list[str], LIST] | None
    cfg: Annotated[list[str], LIST] | None
    fid: Annotated[str, one_of(*roofline.FIDELITY_PASSES)]
    shapes: Annotated[str, pydantic.PlainValidator(_source), parameters.AS_TEXT] | None
    weights_dtype: Annotated[Format, pydantic.AfterValidator(_stored_in_ttnn)]
    output_dtype: Annotated[Format, pydantic.AfterValidator(_stored_in_ttnn)]
    size: Annotated[str, one_of("full", "tiny")]
    target: Target
    calls: pydantic.PositiveInt | None
    replays: pydantic.PositiveInt
    timeout_s: pydantic.PositiveFloat
    resume: ExistingPath | None


class Builder(Protocol):
    """Convolutions under named configurations. Its factory takes the parameters and the device, and must not open it.

    It may also have `defaults`, the names swept when `cfg` is not given, and `open_session()`.
    """

    configs: Mapping[str, Any]  # name: its settings, as plain data for best.yaml

    def capture(
        self, session: Session, shape: Shape, config: str, x: np.ndarray, weight: np.ndarray, calls: int
    ) -> Trace:
        """A trace of `calls` convolutions whose output has channels last. A RuntimeError means that it was refused."""


@dataclasses.dataclass(frozen=True)
class Job:
    params: Params
    device: hardware.Device
    shapes: dict[str, Shape]
    configs: list[str]  # the baseline first
    settings: Mapping[str, Any]
    marks: Path  # a folder that outlives a worker, with a file for each shape whose baseline has failed

    @property
    def baseline(self) -> str:
        return self.configs[0]

    @property
    def calls(self) -> int:
        """Ten calls hide a launch's cost. A CPU has none to hide, and nothing else is timed."""
        return self.params.calls or (10 if self.device.kind != "cpu" and self.device.mode == "real" else 1)

    @property
    def warmup(self) -> int:
        """On a CPU, the calls that checked the trace have warmed it."""
        return 0 if self.device.kind == "cpu" else 1

    def served(self, name: str) -> str:
        """What savings are counted against."""
        return self.shapes[name].served or self.baseline

    @property
    def dtype(self) -> str:
        """The format that sets the tolerance."""
        return max("bf16", self.params.weights_dtype, self.params.output_dtype, key=FORMATS.index)

    @property
    def fidelity(self) -> str | None:
        return self.params.fid if self.device.kind == "tt" else None

    def combinations(self) -> list[Row]:
        """List each shape with each configuration, and with the one that it is served in."""
        configs = {name: dict.fromkeys([*self.configs, self.served(name)]) for name in self.shapes}
        return [{"shape": name, "config": config} for name in self.shapes for config in configs[name]]

    def work(self, name: str, config: str) -> Work:
        p, shape, settings = self.params, self.shapes[name], self.settings[config]
        dtype = settings.get("precision", p.weights_dtype) if isinstance(settings, dict) and not p.port else "bf16"
        ends = shape.input_bytes, shape.output_bytes(p.output_dtype)
        weights = {name: shape.weight_bytes(p.weights_dtype)}
        conv = OpCost("convolution", dtype, shape.flops, weights, sum(ends), name=name, fidelity=self.fidelity)
        return Work([conv], *ends)

    def failure_mark(self, name: str) -> Path:
        return self.marks / str(list(self.shapes).index(name))

    def without_baseline(self, rows: Sequence[Row]) -> list[str]:
        failed = {
            row["shape"] for row in rows if row["config"] == self.baseline and row["status"] not in ("ok", "wrong")
        }
        return [name for name in self.shapes if name in failed]


def load_builder(params: Params, device: hardware.Device) -> Builder:
    if params.port:
        builder = ports.load(params.port)(params, device)
        ports.require_members(builder, ("configs", "capture"), params.port)
        return builder
    module, extra = ("ttnn_builder", "ttnn") if device.kind == "tt" else ("torch_builder", "torch")
    return require(f"workbench.studies.conv_slices.{module}", extra).Builder(params, device)


def prepare(run: Run[Params]) -> Job:
    """Check the shapes and the names, then lock the device. Only the workers open it."""
    p = run.params
    device = hardware.resolve(p.device)
    known = sources.read(p.shapes, run.warn)
    builder = load_builder(p, device)
    chosen = {name: known[name] for name in known if p.only is None or name in _names("only", p.only, known)}
    chosen = {name: shape.tiny() if p.size == "tiny" else shape.model_copy() for name, shape in chosen.items()}
    configs = _names("cfg", p.cfg, builder.configs) if p.cfg else list(getattr(builder, "defaults", builder.configs))
    baseline = "l1" if configs[0].startswith("l1") else "auto"
    if baseline not in builder.configs:  # a port with names of its own
        baseline = next(iter(builder.configs))
    for name, shape in chosen.items():
        hardware.require_memory(16 * shape.nbytes, f"the shape {name}")  # with the reference, and the checks in float64
        if shape.served and shape.served not in builder.configs:
            run.warn(
                f"{name} is served as {shape.served}, which {device.spec} lacks: savings count against {baseline}",
                "parameter",
            )
            shape.served = None
    marks = Path(tempfile.mkdtemp())
    weakref.finalize(run, shutil.rmtree, marks, ignore_errors=True)
    job = Job(p, run.claim(), chosen, list(dict.fromkeys([baseline, *configs])), dict(builder.configs), marks)
    _resume(run, job)
    return job


def _resume(run: Run[Params], job: Job) -> None:
    """Refuse the rows of another baseline, or of a shape that has since been edited."""
    run.summary |= {"baseline": job.baseline, "dims": {name: shape.dims for name, shape in job.shapes.items()}}
    earlier = resuming.rows_of(None, run)
    if not earlier or not job.params.resume:
        return
    then = record.load(job.params.resume)["summary"].get("dims") or {row["shape"]: row["dims"] for row in earlier}
    if earlier[0]["config"] != job.baseline:
        cause = f"its baseline was {earlier[0]['config']}, not {job.baseline}"
        raise WorkbenchError(f"cannot resume {job.params.resume}: {cause}")
    for name, shape in job.shapes.items():
        if then.get(name, shape.dims) != shape.dims:
            raise WorkbenchError(f"cannot resume {job.params.resume}: its {name} was {then[name]}, not {shape.dims}")
    for name in job.without_baseline(earlier):
        job.failure_mark(name).touch()


def _names(parameter: str, typed: Sequence[str], known: Iterable[str]) -> list[str]:
    names = []
    for word in typed:
        try:
            names.append(host_settings.match(word, known))
        except WorkbenchError as advice:
            raise WorkbenchError(f"bad parameter: {parameter}={word!r}: {advice}") from None
    return names
