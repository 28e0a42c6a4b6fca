"""Field types that read a value as people type it, in a parameter or in a settings file."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic

from workbench.core import formats
from workbench.core.errors import WorkbenchError, nearest
from workbench.core.host import files
from workbench.core.host.yaml_text import bare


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
    if not isinstance(value, str | os.PathLike | int | float):
        raise WorkbenchError(f"a {type(value).__name__} is no path: if it is a variable of yours, give it another name")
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
AnyPath = Annotated[Path, checked(find)]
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
