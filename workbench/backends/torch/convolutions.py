"""The convolutions that a torch model runs, with their arguments."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.backends import variants
from workbench.backends.sessions import Sessions
from workbench.backends.torch.watch import address


class _Convolutions(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (torch.ops.aten.convolution.default, torch.ops.aten._convolution.default):
            self.calls.append((args[0].to("meta"), *args[1:9]))
        return op(*args, **(kwargs or {}))


def calls(model: Any, inputs: Any) -> list[tuple[str, tuple[Any, ...]]]:
    """Run a copy once. Return the arguments of each `aten.convolution`, under the name of its weight's module."""
    with Sessions.of(model, inputs, None, None, "torch") as sessions:
        own: Any = variants.reference_of(model, inputs, sessions, stays=True)
        weights = own.module.named_parameters() if hasattr(own, "module") else ()
        owners = {address(x): name.removesuffix(".weight") for name, x in weights}
        with own.running(), _Convolutions() as seen:
            own(*own.inputs())
    return [(owners.get(address(args[1]), "conv"), args) for args in seen.calls]
