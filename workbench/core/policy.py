"""A policy gives each weight a number format. params/policies/ has some, and a search writes one."""

import fnmatch
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import pydantic
import yaml

from workbench.core import tolerances
from workbench.core.errors import WorkbenchError, require
from workbench.core.formats import WEIGHT_ONLY, Calibrated, Int8Products
from workbench.core.host import files, settings
from workbench.core.host.settings import Format, checked

TTNN_DTYPES = {"float32": "float32", "bf16": "bfloat16", "bfp8_b": "bfloat8_b", "bfp4_b": "bfloat4_b"}


def _around_zero(limits: tuple[float, float]) -> tuple[float, float]:
    low, high = limits
    if not low <= 0 <= high or low == high:
        raise ValueError("must be a lowest and a highest value, with zero between them")
    return limits


Size = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
Range = Annotated[tuple[pydantic.FiniteFloat, pydantic.FiniteFloat], pydantic.AfterValidator(_around_zero)]
Divisors = dict[pydantic.PositiveInt, list[pydantic.NonNegativeInt]]


class Policy(settings.Strict):
    name: str = ""
    description: str = ""
    block_matrices: Format | None = None  # those of GR00T's transformer blocks; by default as the others
    others: Format = "bf16"
    overrides: dict[str, Format] = pydantic.Field(default_factory=dict)  # a weight's name, or a glob: its format
    # A matrix in int8: the input at which its calibrated scale saturates. Without one, each row is scaled as it comes.
    input_limits: dict[str, Size | Range] = pydantic.Field(default_factory=dict)
    input_divisors: dict[str, Divisors] = pydantic.Field(default_factory=dict)  # of the outliers among its channels
    int8_products: bool = False  # a weight-only matrix's input is rounded to int8, as a CPU's fast kernel does
    # A device's relative L2 error against float32; beyond it, it is wrong.
    tolerance: pydantic.PositiveFloat = tolerances.POLICY

    def dtype_of(self, name: str, shape: tuple[int, ...] = ()) -> str:
        """Return the format of a weight. Only `block_matrices` needs its shape."""
        dtype = self._format_of(name, shape)
        if dtype == "int8" and name in self.input_limits:
            return Calibrated(self.input_limits[name], self.input_divisors.get(name))
        return Int8Products(dtype) if self.int8_products and dtype in WEIGHT_ONLY else dtype

    def ttnn_dtype(self, name: str, shape: tuple[int, ...] = ()) -> Any:
        """Return the `dtype` that `ttnn.from_torch` takes for a weight."""
        dtype = self.dtype_of(name, shape)
        if dtype not in TTNN_DTYPES:
            raise WorkbenchError(f"the policy puts {name} in {dtype}, which ttnn lacks")
        return getattr(require("ttnn", "ttnn"), TTNN_DTYPES[dtype])

    def ttnn_dtypes(self, weights: Any) -> dict[str, Any]:
        """Return the ttnn dtype of each parameter of a torch module, or of each tensor of a dict, by its name."""
        named = weights.named_parameters() if hasattr(weights, "named_parameters") else weights.items()
        return {name: self.ttnn_dtype(name, tuple(x.shape)) for name, x in named}

    def _format_of(self, name: str, shape: tuple[int, ...]) -> str:
        for pattern, dtype in self.overrides.items():
            if matches(name, pattern):
                return dtype
        if self.block_matrices and name.startswith("dit.block.") and len(shape) == 2:
            return self.block_matrices
        return self.others

    @property
    def dtypes(self) -> set[str]:
        return {self.block_matrices or self.others, self.others, *self.overrides.values()}

    def unused(self, names: Iterable[str]) -> list[str]:
        """A sentence for each override that decides no weight's format."""
        deciding = {next((pattern for pattern in self.overrides if matches(name, pattern)), None) for name in names}
        return [
            f"the policy {self.name} has the override {pattern}, which applies to no weight"
            for pattern in self.overrides
            if pattern not in deciding
        ]

    def all_in(self, dtype: str) -> "Policy":
        """What is timed in this policy's place on a device that lacks its formats."""
        return Policy(name=self.name, block_matrices=dtype, others=dtype, tolerance=tolerances.of(dtype).output)

    def to_yaml(self) -> str:
        unset = {name for name in ("input_limits", "input_divisors", "int8_products") if not getattr(self, name)}
        fields = self.model_dump(exclude={"name", *unset}, exclude_none=True)
        return yaml.dump(fields, Dumper=_Dumper, sort_keys=False, width=120)


class _Dumper(yaml.SafeDumper):
    """Writes a list of numbers on one line."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, flow_style=True)


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def policy_files() -> dict[str, Path]:
    return files.catalogue("params", "policies/*.yaml")


def read_policy(name: str) -> Policy:
    path = policy_files().get(name) or Path(name).expanduser()
    policy = files.read_data(path, Policy)
    if not policy.model_fields_set & {"block_matrices", "others", "overrides"}:
        raise WorkbenchError(f"{path} gives no weight a format: it needs others, overrides or block_matrices")
    return policy.model_copy(update={"name": path.stem})


def _name_or_file(value: Any) -> str:
    if str(value).endswith((".yaml", ".yml", ".json")):
        return str(settings.find(value))
    return settings.match(value, policy_files())


PolicyName = Annotated[str, checked(_name_or_file)]  # the type of a `policy` parameter


def load_policy(source: str | os.PathLike[str]) -> Policy:
    """Read a policy: one of params/policies/ by its name, or a YAML file.

    >>> wb.load_policy("policy.yaml").dtype_of("head.weight", (29, 256))
    >>> wb.load_policy("policy.yaml").ttnn_dtypes(model)["head.weight"]
    """
    try:
        name = _name_or_file(os.fspath(source))
    except WorkbenchError as error:
        raise WorkbenchError(f"there is no policy {source}: {error}") from None
    return read_policy(name)
