"""The study's parameters. Their defaults are in the notebook."""

from typing import Annotated, Self

import pydantic

from workbench import parameters
from workbench.parameters import LIST, UNIQUE, ExistingPath, one_of

DEFAULT_ENGINES = ("ort_cpu", "ort_cuda", "ort_cuda_bound", "torch")
Batch = Annotated[int, pydantic.Field(ge=1, le=2**40)]


class Params(parameters.Params):
    row_key = ("engine", "dtype", "batch")

    checkpoint: ExistingPath | None
    policy: ExistingPath | None
    size: Annotated[str, one_of("full", "tiny")]
    batch: Annotated[list[Batch], LIST, UNIQUE]
    repeats: pydantic.PositiveInt
    hz: Annotated[float, pydantic.Field(ge=1)]
    max_batch: Batch
    engines: Annotated[list[Annotated[str, one_of(*DEFAULT_ENGINES, "torch_cpu")]], LIST, UNIQUE] | None
    threads: Annotated[int, pydantic.Field(ge=0, le=1024)]
    tensorrt: bool

    @pydantic.model_validator(mode="after")
    def _one_model(self) -> Self:
        if self.checkpoint and self.policy:
            raise ValueError("give checkpoint (a SONIC folder) or policy (one ONNX file), not both")
        if self.checkpoint and not self.checkpoint.is_dir():
            raise ValueError(f"checkpoint={self.checkpoint} is a file: give SONIC's folder, or policy= for one graph")
        if self.policy and self.policy.is_dir():
            raise ValueError(f"policy={self.policy} is a folder: give an ONNX file, or checkpoint= for SONIC")
        return self

    @property
    def deadline_ms(self) -> float:
        return 1e3 / self.hz
