"""Stock toolchains, which each turn a float32 module into a port.

Their settings are the defaults, but for unsigned 8-bit weights: signed ones saturate on an x86 CPU without VNNI.
"""

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zoo.architectures import Inputs

CALIBRATION = 4  # inputs, the example among them


class Autocast(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, **inputs: Any) -> Any:
        with torch.autocast("cpu", torch.bfloat16):
            return self.module(**inputs)


class Ports:
    """The ports of one module. Its ONNX files are kept in `folder`, and made only once."""

    def __init__(self, module: nn.Module, inputs: Callable[[int], Inputs], folder: Path) -> None:
        self.module = module
        self.inputs = inputs
        self.folder = folder

    def bf16(self) -> Any:
        return self._cast(torch.bfloat16)

    def fp16(self) -> Any:
        return self._cast(torch.float16)

    def autocast(self) -> Any:
        return Autocast(self.module)

    def inductor(self) -> Any:
        return torch.compile(self.module)

    def torch_export(self) -> Any:
        return torch.export.export(self.module, (), self.inputs(0))

    def torchao_int8(self) -> Any:
        from torchao import quantization

        module = copy.deepcopy(self.module)
        quantization.quantize_(module, quantization.Int8DynamicActivationInt8WeightConfig())
        return module

    def onnx_torchscript(self) -> Path:
        return self._file("torchscript", functools.partial(self._export, dynamo=False))

    def onnx_dynamo(self) -> Path:
        return self._file("dynamo", functools.partial(self._export, dynamo=True, external_data=False, verbose=False))

    def ort_optimised(self) -> Path:
        import onnxruntime

        def optimise(path: Path) -> None:
            options = onnxruntime.SessionOptions()
            options.optimized_model_filepath = str(path)
            options.log_severity_level = 3
            onnxruntime.InferenceSession(self.onnx_torchscript(), options, ["CPUExecutionProvider"])

        return self._file("optimised", optimise)

    def ort_dynamic_int8(self) -> Path:
        from onnxruntime import quantization

        quantise = functools.partial(quantization.quantize_dynamic, weight_type=quantization.QuantType.QUInt8)
        return self._file("dynamic", lambda path: quantise(self.onnx_torchscript(), path))

    def ort_static_int8(self) -> Path:
        from onnxruntime import quantization

        samples = ({name: x.numpy() for name, x in self.inputs(seed).items()} for seed in range(CALIBRATION))
        reader = type("Reader", (), {"get_next": lambda _: next(samples, None)})()
        unsigned = dict.fromkeys(("weight_type", "activation_type"), quantization.QuantType.QUInt8)
        quantise = functools.partial(quantization.quantize_static, calibration_data_reader=reader, **unsigned)
        return self._file("static", lambda path: quantise(self.onnx_torchscript(), path))

    def bf16_dump(self) -> dict[str, Any]:
        """Return what hooks record of the module in bf16: each submodule's first input and output, and all outputs."""
        module = self._cast(torch.bfloat16)
        taps: dict[str, Any] = {}

        def keep(name: str, value: Any) -> None:
            while isinstance(value, tuple | list | dict) and value:
                value = next(iter(value.values() if isinstance(value, dict) else value))
            if torch.is_tensor(value):
                calls = sum(tap.partition(" #")[0] == name for tap in taps)
                taps[f"{name} #{calls + 1}" if calls else name] = value.clone()

        for path, part in module.named_modules():
            if path:
                part.register_forward_pre_hook(lambda _, args, path=path: keep(f"{path} (input)", args))
                part.register_forward_hook(lambda _, __, output, path=path: keep(path, output))
        is_narrow = {name: x.is_floating_point() and x.ndim > 1 for name, x in self.inputs(0).items()}
        taps["output"] = module(**{name: x.bfloat16() if is_narrow[name] else x for name, x in self.inputs(0).items()})
        return taps

    def _cast(self, dtype: torch.dtype) -> nn.Module:
        return copy.deepcopy(self.module).to(dtype)

    def _export(self, path: Path, **options: Any) -> None:
        inputs = self.inputs(0)
        torch.onnx.export(self.module, tuple(inputs.values()), path, input_names=list(inputs), **options)

    def _file(self, name: str, make: Callable[[Path], object]) -> Path:
        path = self.folder / f"{name}.onnx"
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            make(path.with_suffix(".part.onnx"))
            path.with_suffix(".part.onnx").rename(path)
        return path


TOOLCHAINS = (
    *("bf16", "fp16", "autocast", "bf16_dump", "torchao_int8", "torch_export", "onnx_torchscript"),
    *("ort_optimised", "ort_dynamic_int8", "ort_static_int8", "onnx_dynamo", "inductor"),
)
