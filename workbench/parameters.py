"""Parameters, parsed as people type them. A notebook's parameters cell has the defaults; a `Params`, the types."""

import ast
import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

import pydantic

from workbench import files, formats, hardware
from workbench.errors import WorkbenchError, nearest
from workbench.yaml_text import bare


def checked(parse: Callable[[Any], Any]) -> pydantic.BeforeValidator:
    """Use a function that raises `WorkbenchError` as a field's parser."""

    def validate(value: Any) -> Any:
        try:
            return parse(value)
        except WorkbenchError as error:
            raise ValueError(str(error)) from None

    return pydantic.BeforeValidator(validate)


def match(value: object, choices: Iterable[str]) -> str:
    """The choice that `value` spells, whatever its case and punctuation: N1.6 is n16."""
    names = list(choices)
    for name in sorted(names, key=lambda name: name != value):
        if bare(name) == bare(value):
            return name
    raise WorkbenchError(nearest(value, names))


def one_of(*choices: str) -> pydantic.BeforeValidator:
    return checked(lambda value: match(value, choices))


def split(value: Any) -> Any:
    if isinstance(value, str):
        value = [word for word in re.split(r"""[\s,;\[\]()'"]+""", value) if word]
    items = list(value) if isinstance(value, list | tuple | range) else [value]
    if not items:
        raise ValueError("give at least one value")
    return items


def find(value: Any) -> Path:
    """A relative path is the caller's; from notebooks/ in JupyterLab it may also be the project's."""
    path = Path(os.path.expanduser(str(value).strip()))
    if str(path).startswith("~/"):
        raise WorkbenchError(f"there is no home folder for {path}: set HOME, or give the whole path")
    in_project = files.project_root() / path
    return (in_project if not path.exists() and in_project.exists() else path).absolute()


def _existing(path: Path) -> Path:
    if not path.exists():
        raise ValueError("no such file or folder")
    return path


# ListOf[int] takes 2, "1,2,3", "1 2 3" and [1, 2], and drops repeats.
LIST = pydantic.BeforeValidator(split)
UNIQUE = pydantic.AfterValidator(lambda items: list(dict.fromkeys(items)))
T = TypeVar("T")
ListOf = Annotated[list[T], LIST, UNIQUE]
AnyPath = Annotated[Path, pydantic.BeforeValidator(find)]
ExistingPath = Annotated[AnyPath, pydantic.AfterValidator(_existing)]
Format = Annotated[str, checked(formats.canonical)]


class Strict(pydantic.BaseModel):
    """The base of everything that is read from users' YAML: an unknown name is an error."""

    model_config = pydantic.ConfigDict(
        extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True, allow_inf_nan=False
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _blank_is_default(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        optional = {
            name for name, field in cls.model_fields.items() if field.default is not None and not field.is_required()
        }
        return {name: value for name, value in values.items() if value is not None or name not in optional}


class Params(Strict):
    """What every study takes. A study subclasses it."""

    study: ClassVar[str | None] = None  # for a built-in study: its notebook, which has the defaults
    row_key: ClassVar[tuple[str, ...]] = ()  # the fields that tell one row from another
    work: ClassVar[tuple[str, ...]] = ("size",)  # parameters that two runs must share for their times to be compared
    free_on_resume: ClassVar[tuple[str, ...]] = ()  # parameters that select rows, and change no result

    device: Annotated[str, checked(hardware.parse)] = "auto"
    out: AnyPath | None = None
    budget_s: pydantic.PositiveFloat | None = None
    port: str | None = None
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
    def parse(cls, namespace: Mapping[str, Any]) -> Self:
        """Take this study's parameters from a notebook's variables. An older copy of it may lack some."""
        values = {name: namespace[name] for name in cls.model_fields if name in namespace}
        if cls.study:
            notebook = json.loads((files.shipped("notebooks") / f"{cls.study}.ipynb").read_bytes())
            required = [name for name, field in cls.model_fields.items() if field.is_required()]
            values = {name: value for name, value in declared(notebook).items() if name in required} | values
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
