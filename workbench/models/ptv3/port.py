"""The seam between the PTv3 study and a port, and the built-in port. docs/studies.md describes both."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from workbench.core import arrays
from workbench.core.errors import WorkbenchError
from workbench.core.session import Session
from workbench.core.trace import Trace
from workbench.models.ptv3 import network, tables, weights
from workbench.models.ptv3.config import Config

Arrays = Mapping[str, np.ndarray]
# variant: the parts of the network that it runs. A tap among a variant's inputs replaces the graph's own.
VARIANTS = {
    "taps": ("encoder", "seg"),
    "dettaps": ("encoder", "dense", "query"),
    "detteacher": ("encoder", "dense", "query"),
    "qhead": ("query",),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Setup:
    """What a port's factory is given."""

    config: Config
    weights: weights.Weights  # float32, under the names and layouts of the ONNX files
    frame: tables.Frame
    capacities: list[int]
    det: bool
    dtype: str | None  # None where the user named none
    device: str
    open_session: Callable[..., Session]  # (framework=None, **options); the session goes into the record


class Port(Protocol):
    """Optional: `dtype`, `numerics`, `variants`, `capture(variant, inputs)`, `eager(variant, inputs)`, `close()`."""

    def replay(self, variant: str, inputs: Arrays) -> Mapping[str, Any]:
        """The variant's taps by name, as tensors of any framework. They may be padded."""


class Builtin:
    """The built-in network on torch or ttnn. It holds one trace at a time."""

    variants = tuple(VARIANTS)

    def __init__(self, setup: Setup) -> None:
        self.config, self.modules = setup.config, network.modules(setup.config, setup.det)
        self.dtype, self.numerics = setup.dtype or "bf16", "native"
        self.session: Any = setup.open_session()
        self.trace: Trace | None = None
        self.precision: Callable[[], Any] = contextlib.nullcontext
        self.ops = self.make_ops(weights.fold(setup.weights, setup.config, setup.det))

    def make_ops(self, folded: weights.Weights) -> Any:
        if self.session.framework == "ttnn":
            from workbench.models.ptv3.ttnn_ops import TtnnPointOps

            if weights.activation_format(self.dtype) != "bf16":
                raise WorkbenchError(f"dtype={self.dtype}: on ttnn the built-in port runs in bf16, bfp8_b or bfp4_b")
            return TtnnPointOps(self.session, folded, self.dtype)

        from workbench.backends.torch.session import float32_precision
        from workbench.models.ptv3 import torch_ops

        self.precision = functools.partial(float32_precision, "float32")  # cuDNN would take TF32
        if self.dtype in self.session.native_dtypes():
            native = torch_ops.TorchPointOps if self.session.cuda else torch_ops.CpuPointOps
            return native(folded, self.dtype, self.session.torch_device)
        self.numerics = "emulated"
        return torch_ops.emulating(folded, self.dtype, self.session.torch_device)

    def forward(self, variant: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
        given = {name: self.ops.take(x) for name, x in inputs.items()}
        net = network.Net(self.ops, self.config, given)

        def step(tap: str, *operands: Any) -> Any:
            try:
                return self.modules[tap].run(net, *operands)
            except RuntimeError as error:
                if self.session.framework != "ttnn":
                    raise
                from workbench.backends.ttnn.session import reason

                raise WorkbenchError(f"ttnn refused {tap}: {reason(error)}") from error

        with self.precision():
            return network.walk(network.graph(self.modules, *VARIANTS[variant]), step, given)

    def capture(self, variant: str, inputs: Arrays) -> None:
        self.close()
        # The study's replay is itself on a second input, and is compared with the reference.
        self.trace = self.session.capture(functools.partial(self.forward, variant), inputs, verify=False)
        self.trace.checked_elsewhere()

    def replay(self, variant: str, inputs: Arrays) -> Mapping[str, Any]:
        assert self.trace, "capture comes first"
        return self.trace.replay(inputs)

    def eager(self, variant: str, inputs: Arrays) -> Mapping[str, Any]:
        return self.forward(variant, arrays.map_tensors(self.session.upload, inputs))

    def close(self) -> None:
        if self.trace:
            self.trace.release()
        self.trace = None
