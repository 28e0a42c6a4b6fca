"""The study's parameters. Their defaults are in the notebook."""

import warnings
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import pydantic

from workbench.backends.dumps import TapNames
from workbench.core import formats
from workbench.core.errors import WorkbenchError, nearest
from workbench.core.host.settings import AnyPath, ExistingPath, checked, one_of
from workbench.models.ptv3 import config, tables
from workbench.runner import parameters

FORMATS = ("float32", "fp16", "bf16", "bfp8_b", "bfp4_b")


def number_format(value: Any) -> str:
    name = formats.canonical(value)
    if name not in FORMATS:
        raise WorkbenchError(f"PTv3 cannot be judged in {name}: {nearest(name, FORMATS)}")
    return name


def _file(value: Any) -> Path:
    path = pydantic.TypeAdapter(AnyPath).validate_python(value)
    if not path.is_file():
        raise WorkbenchError("no such file")
    return path


def _word_or_file(word: str) -> pydantic.BeforeValidator:
    return checked(lambda value: word if str(value).strip().lower() == word else str(_file(value)))


with warnings.catch_warnings():
    warnings.filterwarnings("ignore", 'Field name "json"')  # the original's flag; it hides a deprecated method

    class Params(parameters.Params):
        study = "ptv3_taps"
        row_key: ClassVar[tuple[str, ...]] = ("tap",)
        work: ClassVar[tuple[str, ...]] = ("size", "crop", "mode")

        frame: Annotated[str, _word_or_file("sample")]
        stride: Annotated[int, pydantic.Field(ge=3)] | None
        crop: pydantic.NonNegativeFloat
        det: bool
        no_teacher: bool
        qhead: bool
        eager_check: bool
        mode: Annotated[str, one_of(*tables.MODES)]
        margin: Annotated[int, pydantic.Field(ge=0, le=10**9)]
        json: AnyPath | None  # type: ignore[assignment]
        threads: Annotated[int, pydantic.Field(ge=1, le=1024)]
        size: Annotated[str, one_of(*config.SIZES)]
        checkpoint: ExistingPath | None
        dtype: Annotated[str, checked(number_format)] | None
        slack: pydantic.PositiveFloat
        tolerance: pydantic.PositiveFloat | None
        rank: bool
        device_taps: ExistingPath | None
        tap_names: TapNames | None
        row_order: Annotated[str, _word_or_file("input")] | None
        save_taps: AnyPath | None

        @pydantic.model_validator(mode="after")
        def _consistent(self) -> Self:
            if self.port and self.device_taps:
                raise ValueError("give port or device_taps, not both")
            if (self.tap_names or self.row_order) and not (self.port or self.device_taps):
                raise ValueError("tap_names and row_order describe your taps: give device_taps or port too")
            paths = (self.frame, self.device_taps, self.row_order)
            taken = {Path(path).resolve() for path in paths if path}
            for name, path in (("json", self.json), ("save_taps", self.save_taps)):
                if path and (path.resolve() in taken or path.is_dir()):
                    raise ValueError(f"{name}={path} is a folder, or a file that this run also uses")
                taken |= {path.resolve()} if path else set()
            return self
