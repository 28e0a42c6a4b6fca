"""The study's parameters. Their defaults are in the notebook."""

from typing import Annotated, Any

import pydantic

from workbench.core.host import settings
from workbench.core.host.settings import AnyPath, ExistingPath, Format, ListOf, checked, one_of
from workbench.core.policy import PolicyName
from workbench.core.targets import Target
from workbench.runner import parameters


def _version(value: Any) -> str:
    name = str(value).strip()
    return settings.match(f"n{name}" if name[:1].isdigit() else name, ("n15", "n16", "n17"))


class Params(parameters.Params):
    study = "denoise"
    row_key = ("policy", "dtype", "numerics", "rung")
    work = ("version", "size", "layout", "trace_layout")

    version: Annotated[str, checked(_version)] | None
    policy: PolicyName
    error_budget: pydantic.PositiveFloat | None
    formats: ListOf[Format] | None
    size: Annotated[str, one_of("full", "tiny")]
    checkpoint: ExistingPath | None
    sample: str
    embodiment: str | None
    layout: str | None
    noise_seed: pydantic.NonNegativeInt
    trace_layout: Annotated[str, one_of("per_stage", "single")]
    kernels: Annotated[str, one_of("plain", "compiled")]
    ladder: bool
    profile: bool
    ops_csv: ExistingPath | None
    warmup: pydantic.NonNegativeInt | None
    reps: pydantic.PositiveInt | None
    dry_run: bool
    target: Target
    tables: ExistingPath | None
    tune: bool
    trace_region_mb: Annotated[int, pydantic.Field(ge=0, le=4096)]
    cache_root: AnyPath | None
