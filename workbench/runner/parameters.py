"""Parameters, parsed as people type them. A notebook's parameters cell has the defaults; a `Params`, the types."""

import ast
import contextlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Self

import pydantic

from workbench.backends import frameworks
from workbench.core import wording
from workbench.core.errors import WorkbenchError
from workbench.core.host import files, hardware, provenance
from workbench.core.host.settings import AnyPath, Strict, checked, match, split


class Live(str):
    """An object from a cell, as a parameter's value. Its text is what a record says of it."""

    value: Any

    def __new__(cls, value: Any, title: str = "") -> Self:
        live = super().__new__(cls, f"{title or frameworks.title(value)}{provenance.IN_A_CELL}")
        live.value = value
        return live

    def __reduce__(self) -> tuple[type, tuple[Any, str]]:
        return Live, (self.value, self.removesuffix(provenance.IN_A_CELL))


def value_of(parameter: Any) -> Any:
    return parameter.value if isinstance(parameter, Live) else parameter


def _code(value: Any) -> str:
    if isinstance(value, Live):
        return value
    if isinstance(value, str | os.PathLike):
        return os.fspath(value).strip()
    if not callable(value):
        raise ValueError("give package.module:factory, or a model or a function")
    return Live(value)


AS_TEXT = pydantic.PlainSerializer(lambda value: value[:] if isinstance(value, str) else value, when_used="json")
# A factory's name, or the path of a file, or the object itself.
Code = Annotated[str, pydantic.PlainValidator(_code), AS_TEXT]


class Params(Strict):
    """What every study takes. A study subclasses it."""

    study: ClassVar[str | None] = None  # for a built-in study: its notebook, which has the defaults
    row_key: ClassVar[tuple[str, ...]] = ()  # the fields that tell one row from another
    work: ClassVar[tuple[str, ...]] = ("size",)  # parameters that two runs must share for their times to be compared
    free_on_resume: ClassVar[tuple[str, ...]] = ()  # parameters that select rows, and change no result

    device: Annotated[str, checked(hardware.parse)] = "auto"
    out: AnyPath | None = None
    budget_s: pydantic.PositiveFloat | None = None
    port: Code | None = None
    rounds: Annotated[int, pydantic.Field(ge=1, le=100)] = 1

    @pydantic.model_validator(mode="before")
    @classmethod
    def _blank_is_none(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        def blank(name: str, value: Any) -> bool:
            optional = name in cls.model_fields and type(None) in getattr(
                cls.model_fields[name].annotation, "__args__", ()
            )
            return optional and isinstance(value, str) and value.strip().lower() in ("", "none", "null")

        return {name: None if blank(name, value) else value for name, value in values.items()}

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _flag_is_no_number(cls, value: Any, parse: Callable[[Any], Any]) -> Any:
        parsed = parse(value)
        if value is True and not isinstance(parsed, bool):  # `--reps` with its value forgotten
            raise ValueError("it needs a value")
        return parsed

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Read a built-in study's defaults from its notebook."""
        return declared(json.loads((files.shipped("notebooks") / f"{cls.study}.ipynb").read_bytes()))

    @classmethod
    def parse(cls, namespace: Mapping[str, Any]) -> Self:
        """Take this study's parameters from a notebook's variables."""
        values = {name: namespace[name] for name in cls.model_fields if name in namespace}
        missing = [name for name, field in cls.model_fields.items() if field.is_required() and name not in values]
        if missing and cls.study:
            raise WorkbenchError(
                f"{wording.some(missing, 3)} has no value: run the parameters cell first, "
                "or if that lacks it, take a new copy of the notebook with workbench init"
            )
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            raise WorkbenchError(f"bad parameter: {files.explain(error)}") from None


def declared(notebook: Mapping[str, Any]) -> dict[str, Any]:
    """The names in a notebook's parameters cell, each with its default where that is a literal."""
    defaults = {}
    for cell in notebook["cells"]:
        if "parameters" in cell["metadata"].get("tags", ()):
            for node in ast.parse("".join(cell["source"])).body:
                if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                    name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
                    try:
                        defaults[name] = ast.literal_eval(node.value)
                    except ValueError:
                        defaults[name] = None
    return defaults


def like_default(value: Any, default: Any) -> Any:
    """Text from a command line, in the type of the parameter's default, where it reads as one."""
    if isinstance(default, list | tuple) and isinstance(value, str | list):
        with contextlib.suppress(ValueError):
            return [like_default(item, next(iter(default), "")) for item in split(value)]
    if isinstance(value, str) and isinstance(default, bool | int | float | dict):
        with contextlib.suppress(ValueError, SyntaxError):
            typed = ast.literal_eval(value) if isinstance(default, dict) else value
            return pydantic.TypeAdapter(type(default)).validate_python(typed)
    if isinstance(value, str) and type(default) is int:  # a default of 1 does not rule out 0.5
        with contextlib.suppress(ValueError):
            return float(value)
    return value


def check_names(given: Mapping[str, Any], known: Iterable[str]) -> dict[str, Any]:
    """`given` under the notebook's own spellings: dry-run is dry_run."""
    names, result = list(known), {}
    for name, value in given.items():
        try:
            result[name if str(name).startswith("PAPERMILL_") else match(name, names)] = value
        except WorkbenchError as advice:
            raise WorkbenchError(f"unknown parameter {name}: {advice}") from None
    return result
