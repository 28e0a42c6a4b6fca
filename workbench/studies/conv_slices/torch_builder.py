"""torch's conv2d under a CPU's or a GPU's own choices: slices with halos, memory format, precision, autotuning."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from workbench.backends.torch.ops import DTYPES
from workbench.backends.torch.session import float32_precision
from workbench.core.errors import WorkbenchError
from workbench.core.host.hardware import Device
from workbench.core.trace import Trace
from workbench.studies.conv_slices.job import Params
from workbench.studies.conv_slices.shapes import Pair, Shape

SLICINGS: dict[str, dict[str, Any]] = {"": {}} | {
    f"{axis[0]}{n}": {"slicing": axis, "num_slices": n} for axis in ("height", "width") for n in (2, 3, 4, 6, 8)
}
DEFAULTS = {
    "cpu": "auto cl h2 h4 w2 h4cl w4cl bf16cl",
    "slow cpu": "auto cl h2 w2 h4cl",  # where oneDNN has no bf16, as on AVX2, bf16cl takes seven times auto's time
    "cuda": "auto cl at clat h2 h4 w2 w4 h2cl h4cl w2cl fp32 fp32cl bf16 bf16cl bf16clat h2bf16cl",
}


class Builder:
    """A name is a slicing, a precision, `cl` for channels last and `at` for cuDNN's autotuning; each is optional."""

    def __init__(self, params: Params, device: Device) -> None:
        if params.weights_dtype != "bf16" or params.output_dtype not in DTYPES:
            raise WorkbenchError("on torch, weights_dtype is bf16, and output_dtype is float32 or bf16")
        self.output_type = DTYPES[params.output_dtype]
        self.cuda = device.kind == "cuda"
        precisions = {"": "float32", "fp32": "float32"} if self.cuda else {"": "float32"}
        if "tf32" in device.native_dtypes:  # cuDNN's default, which holds bf16 inputs exactly
            precisions[""] = "tf32"
        if "bf16" in device.native_dtypes:
            precisions["bf16"] = "bf16"
        names = itertools.product(SLICINGS, precisions, ("", "cl"), ("", "at") if self.cuda else ("",))
        self.configs: dict[str, dict[str, Any]] = {
            cut + precision + last + tuned or "auto": SLICINGS[cut]
            | {"precision": precisions[precision], "channels_last": bool(last), "autotune": bool(tuned)}
            for cut, precision, last, tuned in names
        }
        quick = self.cuda or (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())
        usual = DEFAULTS[device.kind if quick else "slow cpu"].split()
        self.defaults = [name for name in usual if name in self.configs]

    def capture(self, session: Any, shape: Shape, config: str, x: np.ndarray, weight: np.ndarray, calls: int) -> Trace:
        settings = self.configs[config]
        layout = torch.channels_last if settings["channels_last"] else torch.contiguous_format
        dtype = torch.bfloat16 if settings["precision"] == "bf16" else torch.float32
        w = torch.from_numpy(weight).to(session.torch_device, dtype).contiguous(memory_format=layout)
        image = (
            torch.from_numpy(x.reshape(shape.in_shape)).permute(0, 3, 1, 2).bfloat16().contiguous(memory_format=layout)
        )
        conv = sliced(shape, w, settings.get("slicing"), settings.get("num_slices", 1))

        def whole(x: Any) -> Any:
            return conv(x.to(dtype)).to(self.output_type).permute(0, 2, 3, 1)

        def capture() -> Trace:
            return session.capture(whole, image, calls=calls)

        if not self.cuda:
            return capture()
        # torch keeps cuDNN's chosen plans for each thread, and would hand one configuration's to the next.
        before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, settings["autotune"]
        try:
            with float32_precision(settings["precision"]), ThreadPoolExecutor(1) as thread:
                return thread.submit(capture).result()
        finally:
            torch.backends.cudnn.benchmark = before


def sliced(shape: Shape, weight: Any, slicing: str | None, count: int) -> Callable[[Any], Any]:
    """The convolution of an NCHW image in `count` slices of the output. Each reads its part of the input and a halo."""
    values = shape.bias_values()
    bias = None if values is None else torch.from_numpy(values).to(weight)

    def conv(x: Any, pads: Sequence[Pair]) -> Any:
        """Pad equal sides inside the convolution, and others before it."""
        inside = [before if before == after else 0 for before, after in pads]
        if any(outside := [side - inside[axis] for axis in (1, 0) for side in pads[axis]]):
            x = functional.pad(x, outside)
        return functional.conv2d(x, weight, bias, shape.strides, inside, shape.dilations, shape.groups)

    if slicing is None:
        return lambda x: conv(x, shape.pads)
    axis = ("height", "width").index(slicing)
    size = (shape.height, shape.width)[axis]
    outputs = shape.out_size[axis]
    if count > outputs:
        raise RuntimeError(f"{count} slices of an output whose {slicing} is {outputs}")

    def part(x: Any, first: int, end: int) -> Any:
        low = first * shape.strides[axis] - shape.pads[axis][0]
        high = (end - 1) * shape.strides[axis] - shape.pads[axis][0] + shape.spans[axis]
        start = min(max(low, 0), size)
        length = max(min(high, size) - start, 0)
        before = min(max(-low, 0), high - low)
        edges = (before, high - low - before - length)
        x = x.narrow(2 + axis, start, length)
        if any(edges):  # only at the image's border is the halo zeros
            x = functional.pad(x, edges if axis else (0, 0, *edges))
        return conv(x, [(0, 0) if i == axis else shape.pads[i] for i in (0, 1)])

    bounds = [outputs * i // count for i in range(count + 1)]
    return lambda x: torch.cat([part(x, *span) for span in itertools.pairwise(bounds)], 2 + axis)
