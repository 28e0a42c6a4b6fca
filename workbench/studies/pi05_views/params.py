"""The notebook's parameters."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any

import pydantic

from workbench.core.errors import WorkbenchError
from workbench.core.host import settings
from workbench.core.host.settings import LIST, UNIQUE, ExistingPath, checked, one_of
from workbench.models.pi05.config import SIZES
from workbench.models.pi05.inputs import MAX_OBSERVATIONS
from workbench.runner import parameters

FRONTENDS = ("torch_fp4", "torch_fp8", "jax_fp4", "jax_fp8", "torch_bf16", "jax_bf16")
DEFAULT_FRONTENDS = ["torch_fp4", "torch_fp8", "jax_fp4", "torch_bf16"]  # the notebook's
FROM_ENVIRONMENT = {"checkpoint": "PI05_CKPT", "jax_checkpoint": "PI05_JAX_CKPT"}
FLASH_RT = "flash_rt"


def _prompt(value: Any) -> Any:
    """Whole numbers are token ids, however they are separated. Anything else is text."""
    if value is None:
        return None
    text = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if re.fullmatch(r"[-0-9\s,;\[\]()]*", text):
        return [int(word) for word in re.findall(r"-?[0-9]+", text)]
    return text


def _port(value: Any) -> Any:
    if value is None or ":" in str(value):
        return value
    try:
        return None if settings.match(value, ["builtin", FLASH_RT]) == "builtin" else FLASH_RT
    except WorkbenchError as advice:
        raise WorkbenchError(f"{advice}, or give package.module:factory") from None


class Params(parameters.Params):
    study = "pi05_views"
    row_key = ("frontend", "num_views")
    work = ("size", "horizon", "prompt")
    free_on_resume = ("frontends", "views", "ablate")

    views: Annotated[list[Annotated[int, pydantic.Field(ge=1, le=3)]], LIST, UNIQUE, pydantic.AfterValidator(sorted)]
    frontends: Annotated[list[Annotated[str, one_of(*FRONTENDS)]], LIST, UNIQUE]
    size: Annotated[str, one_of("auto", *SIZES)]
    checkpoint: ExistingPath | None
    jax_checkpoint: ExistingPath | None
    observations: ExistingPath | None
    reference: ExistingPath | None
    prompt: Annotated[list[int] | str | None, checked(_prompt)]
    tokenizer: ExistingPath | None
    horizon: Annotated[int, pydantic.Field(ge=1, le=256)] | None
    calibration_samples: int = pydantic.Field(ge=1, le=MAX_OBSERVATIONS)
    percentile: float = pydantic.Field(ge=0, le=100)
    awq: bool
    split_gate_up: bool
    tensor_scale: bool
    ablate: bool | None
    accuracy_samples: int = pydantic.Field(ge=1, le=64)
    min_cosine: float = pydantic.Field(ge=-1, le=1)
    seed: int = pydantic.Field(ge=0, lt=2**31)
    kernels: Annotated[str, one_of("plain", "compiled")]
    profile: bool
    ops_csv: ExistingPath | None
    warmup: pydantic.NonNegativeInt
    reps: pydantic.PositiveInt
    timeout_s: pydantic.PositiveFloat | None
    dry_run: bool
    target: str
    resume: ExistingPath | None
    port: Annotated[str | None, checked(_port)] = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _checkpoints_from_environment(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        filled = dict(values)
        for name, variable in FROM_ENVIRONMENT.items():
            if filled.get(name) is None and (path := os.environ.get(variable, "").strip()):
                if not settings.find(path).exists():
                    raise ValueError(f"{name}={path} (from {variable}): no such file or folder")
                filled[name] = path
        return filled
