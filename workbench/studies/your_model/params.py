"""The study's parameters. Their defaults are in the notebook."""

import ast
import contextlib
import itertools
import math
import re
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic

from workbench.backends.dumps import TapNames, read_names
from workbench.backends.frameworks import is_onnx
from workbench.core import arrays, formats
from workbench.core.errors import WorkbenchError
from workbench.core.host import settings
from workbench.core.host.settings import AnyPath, ExistingPath, Format, ListOf, checked, one_of
from workbench.core.policy import PolicyName
from workbench.core.roofline import FIDELITY_PASSES
from workbench.core.rows import TIMES
from workbench.runner import parameters
from workbench.runner.factories import Point
from workbench.runner.parameters import AS_TEXT, Code, Live

EXAMPLE = "workbench.studies.your_model.example:factory"
MOST_POINTS = 200
ROW_FIELDS = {*TIMES, *"variant point tap dtype numerics status reason checked flops binds warnings per_s".split()}


def _sweep(value: Any) -> dict[str, list[Any]]:
    """From `batch=1,8,32`, several of those, or a mapping."""
    if not isinstance(value, dict):
        text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        before, *parts = re.split(r"([A-Za-z_]\w*)\s*=", text)
        names = parts[::2]
        if before.strip() or not names or len(set(names)) < len(names):
            raise WorkbenchError("write it as batch=1,8,32, with each name once")
        value = dict(zip(names, parts[1::2], strict=True))
    sweep = {name: list(dict.fromkeys(map(_typed, settings.split(words)))) for name, words in value.items()}
    if taken := ROW_FIELDS & sweep.keys():
        raise WorkbenchError(f"{taken.pop()} is a field of every row: give the factory's argument another name")
    if math.prod(map(len, sweep.values())) > MOST_POINTS:
        raise WorkbenchError(f"a sweep has at most {MOST_POINTS} points")
    return sweep


def _typed(word: Any) -> Any:
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(word)
    return word


def _tolerance(value: Any) -> float | dict[str, float]:
    """Read one number, or one for each output, as in `{boxes: 0.01, scores: 0.05}`."""
    is_mapping = isinstance(value, dict) or str(value).lstrip().startswith("{")
    try:
        found = {name: float(x) for name, x in read_names(value).items()} if is_mapping else {"": float(value)}
    except (ValueError, TypeError):
        raise WorkbenchError("give a number, or one for each output, as in {boxes: 0.01, scores: 0.05}") from None
    if not all(limit > 0 for limit in found.values()):
        raise WorkbenchError("it must be greater than 0")
    return found if is_mapping else found[""]


def _inputs(value: Any) -> Path | Live:
    if isinstance(value, Live):
        return value
    if isinstance(value, str | Path):
        if not settings.find(value).exists():
            raise WorkbenchError("no such file")
        return settings.find(value)
    if not arrays.tensors(value):
        raise WorkbenchError("give a tensor, a tuple or a dict of them, or an .npz file")
    return Live(value)


def _made_or_live(value: Any) -> str:
    """Keep a factory's name, and wrap an object from a cell."""
    return value.strip() if type(value) is str else value if isinstance(value, Live) else Live(value)


def _labels(value: Any) -> int | str:
    typed = _typed(value) if type(value) is str else value
    return typed if isinstance(typed, int) else _made_or_live(value)


def _pin(value: Any) -> dict[str, str]:
    """From `head.*=bf16`, several of those, or a mapping."""
    if not isinstance(value, dict):
        text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        pair = r"""['"]?([^\s,;=:'"{}]+)['"]?\s*[=:]\s*['"]?([\w.]+)['"]?"""
        if re.sub(pair, "", text).strip(" ,;{}\n"):
            raise WorkbenchError("write it as head.*=bf16,encoder.0=int8")
        value = dict(re.findall(pair, text))
    return {str(pattern): formats.canonical(dtype) for pattern, dtype in value.items()}


class Params(parameters.Params):
    study = "your_model"
    row_key = ("variant", "point", "tap")
    work = ("model",)

    model: Annotated[Code, pydantic.BeforeValidator(lambda spec: EXAMPLE if spec is None or spec == "" else spec)]
    framework: Annotated[str, one_of("torch", "jax", "ttnn", "onnxruntime")] | None
    profile: bool = True
    dtype: Format | None
    policy: PolicyName | None
    error_budget: pydantic.PositiveFloat | None
    data: Annotated[Any, checked(_made_or_live), AS_TEXT] | None
    labels: Annotated[Any, checked(_labels), AS_TEXT] | None
    metric: Code | None
    max_drop: pydantic.NonNegativeFloat | None
    formats: ListOf[Format] | None
    pin: Annotated[dict[str, str], checked(_pin)] | None
    export: AnyPath | None
    tolerance: Annotated[pydantic.PositiveFloat | dict[str, pydantic.PositiveFloat], checked(_tolerance)] | None
    pcc: Annotated[float, pydantic.Field(gt=0, le=1)] | None
    inputs: Annotated[Any, checked(_inputs), pydantic.PlainSerializer(str, when_used="json-unless-none")] | None
    fidelity: Annotated[str, one_of(*FIDELITY_PASSES)] | None
    device_taps: ExistingPath | None
    tap_names: TapNames | None
    save_taps: AnyPath | None
    target: Annotated[str, pydantic.StringConstraints(to_lower=True)] | None
    dry_run: bool
    sweep: Annotated[dict[str, list[Any]], checked(_sweep)] | None
    l1_small_size: pydantic.NonNegativeInt
    trace_region_mb: Annotated[int, pydantic.Field(ge=0, le=4096)]
    command_queues: Annotated[int, pydantic.Field(ge=1, le=2)]
    warmup: pydantic.NonNegativeInt
    reps: pydantic.PositiveInt

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.port and self.device_taps:
            raise ValueError("give port or device_taps, not both")
        if self.tap_names and not (self.port or self.device_taps):
            raise ValueError("tap_names describes your taps: give device_taps or port too")
        if self.device_taps and (self.sweep or self.dry_run or self.target):
            raise ValueError("a dump has no work to count or time, so device_taps takes no sweep, dry_run or target")
        if self.policy and self.dtype:
            raise ValueError("give dtype or policy, not both")
        for name in ("labels", "metric", "formats", "pin", "export"):
            if getattr(self, name) is not None and not self.searches:
                raise ValueError(f"{name} is for a search: give error_budget too, or metric and max_drop")
        if self.data is not None and self.device_taps:
            raise ValueError("a dump holds one run, so device_taps takes no data")
        if self.export and not is_onnx(self.export):
            raise ValueError(f"export={self.export} must end in .onnx")
        if self.inputs and (self.sweep or not (is_onnx(self.model) or isinstance(self.model, Live))):
            raise ValueError(
                "inputs is for an ONNX file or a model in a cell, with no sweep; a factory returns its own"
            )
        if is_onnx(self.port or self.model) and self.framework not in (None, "onnxruntime"):
            raise ValueError(f"an ONNX file runs on onnxruntime, and not on {self.framework}")
        read = {path.resolve() for path in (self.device_taps, self.inputs) if isinstance(path, Path)}
        if self.save_taps and (self.save_taps.is_dir() or self.save_taps.resolve() in read):
            raise ValueError(f"save_taps={self.save_taps} is a folder, or a file that this run also uses")
        return self

    @pydantic.field_serializer("sweep", when_used="json-unless-none")
    def _as_typed(self, sweep: dict[str, list[Any]]) -> str:
        return " ".join(f"{name}={','.join(map(str, values))}" for name, values in sweep.items())

    @property
    def searches(self) -> bool:
        return self.error_budget is not None or self.max_drop is not None

    @property
    def named_points(self) -> dict[str, Point]:
        return {" ".join(f"{name}={value}" for name, value in point.items()): point for point in self.points}

    @property
    def points(self) -> list[Point]:
        """Every combination of the swept values; with no sweep, one that is empty."""
        sweep = self.sweep or {}
        return [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]
