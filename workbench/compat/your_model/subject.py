from typing import Any

from workbench import ports
from workbench.errors import WorkbenchError
from workbench.run import Run
from workbench.studies.your_model import factories, torch_copies
from workbench.studies.your_model.params import EXAMPLE as EXAMPLE
from workbench.studies.your_model.params import Params as Params
from workbench.studies.your_model.torch_side import TorchSide

Subject = TorchSide


def load(run: Run[Params]) -> tuple[TorchSide, Any]:
    p = run.params
    module, args, kwargs = factories.call_model(p.model, {}, {})
    given = TorchSide(p.model, "float32", torch_copies.duplicate(module), args, kwargs)
    port = factories.call_port(p.port, {}, {}) if p.port else None
    if p.model != EXAMPLE:
        run.record |= {"implementation": ports.describe(p.port or p.model), "weights": "the factory's"}
    return given, port


def variants(run: Run[Params], given: TorchSide, port: Any, device: Any) -> tuple[TorchSide, TorchSide]:
    dtype = run.params.dtype or "bf16"
    if dtype not in ("bf16", "fp16", "float32"):
        raise WorkbenchError(f"dtype={dtype} needs the current notebooks/your_model.ipynb")
    reference = given.cast("float32", "float32", device)
    if port is None:
        return reference, given.cast(dtype, dtype, device)
    return reference, given.port_of(port).cast(f"port in {dtype}", dtype, device)
