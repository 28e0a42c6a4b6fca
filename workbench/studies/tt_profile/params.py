"""The parameters of the notebooks that read a profile's file, and how a run records one."""

import dataclasses
from typing import Annotated, Any

import pydantic

from workbench.analysis.profile import Profile
from workbench.core.errors import WorkbenchError
from workbench.core.host.settings import ExistingPath, checked
from workbench.profiles.tt import parts
from workbench.runner import parameters
from workbench.runner.run import Run


def _given(value: object) -> object:
    if value is None:
        raise WorkbenchError("give ops_csv, the ops_perf_results CSV that the profiler writes")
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
    window: pydantic.PositiveInt | None
    trace: str | None
    replay: Lower


class AnyParams(parameters.Params):
    study = "profile"
    row_key = ("op", "shapes", "nth")
    work = ()

    device: str = "profiled"  # the one that the file names; none is opened
    file: ExistingPath | None
    against: ExistingPath | None
    target: Lower | None
    step: Lower | None
    depth: pydantic.PositiveInt | None


def record(run: Run[Any], profile: Profile) -> None:
    """Make the run that of a profile, with a row for each op. Nothing of ours ran, and no weight was seen."""
    run.record |= {"implementation": "the profiled program", "weights": None}
    run.work |= profile.identity()
    run.summary |= profile.summary()
    device = profile.about.device
    run.use_device(dataclasses.replace(device, facts=device.facts | {"measured_by": profile.timeline.measured_by}))
    for warning in profile.warnings:
        run.warn(warning)
    run.add_rows(profile.op_rows())
