"""How fast is a port, how far is that from the floor, and is it still right?

>>> import workbench as wb
>>> wb.measure(model, x)
>>> wb.check_port(model, port, x).first_bad

__init__.pyi lists the public names. Each is imported on first use, so `import workbench` costs nothing.
"""

import lazy_loader as _lazy_loader

from workbench.core import registry as _registry

_registry.BACKENDS.update(
    torch=("workbench.backends.torch.session:TorchSession", ("cuda", "cpu")),
    jax=("workbench.backends.jax.session:JaxSession", ("cuda", "cpu")),
    ttnn=("workbench.backends.ttnn.session:TtnnSession", ("tt",)),
    onnxruntime=("workbench.backends.onnx.session:OrtSession", ("cuda", "cpu")),
)
_registry.COUNTERS.update(
    torch="workbench.backends.torch.count",
    jax="workbench.backends.jax.count",
    ttnn="workbench.backends.ttnn.count",
    onnxruntime="workbench.backends.onnx.count",
)
_registry.DRAWERS.append("workbench.report.result_plots")

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
