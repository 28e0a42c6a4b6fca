"""The study's parameters."""

from typing import Annotated

import pydantic

from workbench import parameters
from workbench.errors import WorkbenchError
from workbench.parameters import ExistingPath, checked
from workbench.studies.tt_profile import parts


def _given(value: object) -> object:
    if value is None:
        raise WorkbenchError("give the profiler's ops_perf_results CSV, as in --ops-csv FILE")
    return value


def _signposts(value: object) -> list[str]:
    """Only the file can tell whether a comma or a space is part of a name, so text is not split here."""
    names = [str(name).strip() for name in (value if isinstance(value, list | tuple) else [value])]
    if value is True or not names:
        raise WorkbenchError("it needs a value")
    if len(names) == 1 and names[0].lower() in (parts.AUTO, parts.WHOLE, ""):
        return [names[0].lower() or parts.AUTO]
    return names


Lower = Annotated[str, pydantic.StringConstraints(to_lower=True)]


class Params(parameters.Params):
    study = "tt_profile"
    row_key = ("op", "shapes", "nth")
    work = ()

    device: str = "tt"  # the profiler's; none is opened
    ops_csv: Annotated[ExistingPath, checked(_given)]
    target: Lower | None
    signposts: Annotated[list[str], checked(_signposts)]
    window: pydantic.PositiveInt
    trace: str | None
    replay: Lower
