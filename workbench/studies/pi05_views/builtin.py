"""The built-in model as a port: the example to copy."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.core import arrays, timing
from workbench.core.host import hardware
from workbench.core.session import open_session
from workbench.core.trace import Trace
from workbench.models.pi05 import network
from workbench.models.pi05.layout import Layout
from workbench.models.pi05.quantized import Scheme
from workbench.studies.pi05_views import floors
from workbench.studies.pi05_views.port import Request

DTYPES = {"bf16": "bf16", "fp8": "fp8_e4m3"}  # by precision. NVFP4 is always emulated


class Builtin:
    def __init__(self, request: Request) -> None:
        self.session = open_session(request.device, request.framework)
        self.config, self.precision = request.weights.config, request.precision
        layout = Layout(request.weights, request.tokens, request.num_views)
        needed = floors.memory_bytes(layout, request.precision)
        hardware.require_memory(needed, f"Pi0.5 in {request.precision}", self.session.free_bytes())
        backend = importlib.import_module(f"workbench.models.pi05.on_{request.framework}")
        scheme = Scheme(request.precision, request.awq, request.split_gate_up, request.tensor_scale)
        self.kernels = request.kernels if request.framework == "torch" and request.precision != "fp4" else "plain"
        options = {"tuned": False} if self.kernels == "compiled" else {}
        self.ops = backend.make_ops(self.session, layout, scheme, **options)
        self.network: Any = network
        native = DTYPES.get(request.precision) in self.session.native_dtypes()
        self.numerics = "native" if native else "emulated"
        self.trace: Trace | None = None
        self.facts: dict[str, Any] = {"kernels": self.kernels}

    def calibrate(self, observations: Sequence[np.ndarray], percentile: float) -> None:
        self.trace = None  # it holds the old scales
        self.ops.calibrate([self.session.upload(x) for x in observations], percentile)
        self.facts["calibrated_scales"] = len(self.ops.input_scales)
        self.session.synchronize()

    def infer(self, images: np.ndarray, noise: np.ndarray) -> np.ndarray:
        if self.numerics == "emulated" and self.session.device.kind == "cpu":  # never timed, so not worth compiling
            uploaded = map(self.session.upload, (images, noise))
            return arrays.to_numpy(network.infer(self.ops, self.config, *uploaded))
        if self.trace is None:
            # A CUDA graph can go stale and must equal eager. XLA rounds at other places than eager does.
            graph = (self.session.framework, self.session.device.kind) == ("torch", "cuda")
            if self.kernels == "compiled":
                from workbench.models.pi05.compiled import CompiledNetwork

                self.network = CompiledNetwork()
            whole = functools.partial(self.network.infer, self.ops, self.config)
            self.trace = self.session.capture(whole, images, noise, verify=graph)
            timing.validate_replay(self.trace)
            self.facts |= self.ops.facts(self.trace)
        return arrays.to_numpy(self.trace.replay(images, noise))

    def stages(self) -> dict[str, Trace]:
        assert self.trace, "infer comes first"
        images, noise = self.trace.inputs

        def capture(stage: Any, *inputs: Any) -> Trace:
            return self.session.capture(functools.partial(stage, self.ops, self.config), *inputs, verify=False)

        vision = capture(self.network.vision, images)
        prefix = capture(self.network.prefix, vision.outputs)
        return {"vision": vision, "prefix": prefix, "expert": capture(self.network.expert, prefix.outputs, noise)}
