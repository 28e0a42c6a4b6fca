"""The study's parameters, and the dtype policies of params/policies/."""

import fnmatch
from pathlib import Path
from typing import Annotated, Any

import pydantic

from workbench import files, parameters
from workbench.parameters import AnyPath, ExistingPath, Format, checked, one_of


class Policy(parameters.Strict):
    """Which number format each weight has."""

    name: str = ""
    description: str = ""
    block_matrices: Format
    others: Format = "bf16"
    overrides: dict[str, Format] = pydantic.Field(default_factory=dict)  # glob over tensor names: format
    tolerance: pydantic.PositiveFloat = 0.05  # a device's relative L2 error against float32; beyond it, it is wrong

    def dtype_of(self, name: str, shape: tuple[int, ...]) -> str:
        for pattern, dtype in self.overrides.items():
            if fnmatch.fnmatchcase(name, pattern):
                return dtype
        return self.block_matrices if name.startswith("dit.block.") and len(shape) == 2 else self.others

    @property
    def dtypes(self) -> set[str]:
        return {self.block_matrices, self.others, *self.overrides.values()}

    def all_in(self, dtype: str) -> "Policy":
        """What is timed in this policy's place on a device that lacks its formats."""
        return Policy(
            name=self.name, block_matrices=dtype, others=dtype, tolerance=1e-3 if dtype == "float32" else 0.05
        )


def policy_files() -> dict[str, Path]:
    return files.catalogue("params", "policies/*.yaml")


def read_policy(name: str) -> Policy:
    path = policy_files().get(name) or Path(name).expanduser()
    return files.read_data(path, Policy).model_copy(update={"name": path.stem})


def _policy(value: Any) -> str:
    if str(value).endswith((".yaml", ".yml", ".json")):
        return str(parameters.find(value))
    return parameters.match(value, policy_files())


def _version(value: Any) -> str:
    name = str(value).strip()
    return parameters.match(f"n{name}" if name[:1].isdigit() else name, ("n15", "n16", "n17"))


class Params(parameters.Params):
    study = "denoise"
    row_key = ("policy", "dtype", "numerics", "rung")
    work = ("version", "size", "layout", "trace_layout")

    version: Annotated[str, checked(_version)] | None
    policy: Annotated[str, checked(_policy)]
    size: Annotated[str, one_of("full", "tiny")]
    checkpoint: ExistingPath | None
    sample: str
    embodiment: str | None
    layout: str | None
    noise_seed: pydantic.NonNegativeInt
    trace_layout: Annotated[str, one_of("per_stage", "single")]
    kernels: Annotated[str, one_of("plain", "compiled", "fused")]
    ladder: bool
    profile: bool
    ops_csv: ExistingPath | None
    warmup: pydantic.NonNegativeInt | None
    reps: pydantic.PositiveInt | None
    dry_run: bool
    target: Annotated[str, pydantic.StringConstraints(to_lower=True)]
    tables: ExistingPath | None
    tune: bool
    trace_region_mb: Annotated[int, pydantic.Field(ge=0, le=4096)]
    cache_root: AnyPath | None
