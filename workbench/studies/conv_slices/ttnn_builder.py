"""ttnn's conv2d under 34 configurations: how it is sliced through DRAM, sharded and buffered."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.backends.ttnn.session import DTYPES, compute_config, ttnn
from workbench.core.errors import WorkbenchError
from workbench.core.host.hardware import Device
from workbench.core.trace import Trace
from workbench.studies.conv_slices.job import Params
from workbench.studies.conv_slices.shapes import Shape

# A configuration's name is a slicing and then a setting.
SLICINGS: dict[str, dict[str, Any]] = {"": {"slicing": "auto"}, "l1": {"slicing": "l1"}} | {
    f"{axis[0]}{n}": {"slicing": axis, "num_slices": n} for axis in ("height", "width") for n in (2, 3, 4, 6, 8)
}
SETTINGS: dict[str, dict[str, Any]] = {
    "": {},
    "db": {"enable_act_double_buffer": True, "enable_weights_double_buffer": True},
    "adb": {"enable_act_double_buffer": True},
    "wdb": {"enable_weights_double_buffer": True},
    "hs": {"shard_layout": "HEIGHT_SHARDED"},
    "bs": {"shard_layout": "BLOCK_SHARDED"},
    "fid": {"full_inner_dim": True},
    **{f"a{rows}": {"act_block_h_override": rows} for rows in (64, 128, 256)},
}
NAMES = """auto db h2 h2db h3 h3db h4 h4db h6 h6db h8 h8db w2 w4 w8 l1 l1db l1adb l1wdb adb wdb
h2hs h2bs h2a64 h2a128 h2a256 h4hs h4bs h4a64 h4a128 h4a256 hs bs fid""".split()
EVERY = {a + b or "auto": slicing | setting for a, slicing in SLICINGS.items() for b, setting in SETTINGS.items()}


class Builder:
    def __init__(self, params: Params, device: Device) -> None:
        self.params = params
        self.configs = {name: EVERY[name] for name in NAMES}
        self.tiled: tuple[Any, Any] = (None, None)  # the last input, and the same in tiles

    def capture(self, session: Any, shape: Shape, config: str, x: np.ndarray, weight: np.ndarray, calls: int) -> Trace:
        if all(trace.released for trace in session.traces):
            session.mesh.clear_program_cache()  # or earlier configurations fill L1_SMALL, and good ones are refused
        if self.tiled[0] is not x:
            self.tiled = (x, session.tensor(x.reshape(1, 1, -1, shape.cin), on_device=False))
        weights = session.tensor(weight, tiled=False, on_device=False)
        bias = shape.bias_values()
        if bias is not None:
            bias = session.tensor(bias.reshape(1, 1, 1, -1), tiled=False, on_device=False)
        options = self._options(shape, config) | {"device": session.mesh}

        def conv(x: Any) -> Any:
            nonlocal weights, bias  # the first call prepares them, which a trace could not
            y, (weights, bias) = ttnn.conv2d(input_tensor=x, weight_tensor=weights, bias_tensor=bias, **options)
            return y

        return session.capture(conv, self.tiled[1], calls=calls)

    def _options(self, shape: Shape, config: str) -> dict[str, Any]:
        conv_config, slices = configs_of({"weights_dtype": self.params.weights_dtype}, config)
        (top, bottom), (left, right) = shape.pads
        return {
            "batch_size": shape.batch,
            "input_height": shape.height,
            "input_width": shape.width,
            "in_channels": shape.cin,
            "out_channels": shape.cout,
            "kernel_size": shape.kernel,
            "stride": shape.strides,
            "padding": (top, left) if (top, left) == (bottom, right) else (top, bottom, left, right),
            "dilation": shape.dilations,
            "groups": shape.groups,
            "dtype": DTYPES[self.params.output_dtype],
            "conv_config": conv_config,
            "compute_config": compute_config(self.params.fid),
            "slice_config": slices,
            "return_weights_and_bias": True,
        }


def configs_of(entry: Mapping[str, Any], config: str | None = None) -> tuple[Any, Any]:
    settings = dict(EVERY.get(config, {}) if config else entry.get("settings") or {})
    if "slicing" not in settings:
        accepted = ", ".join(entry.get("accepted", NAMES))
        raise WorkbenchError(f"{config or 'this entry'} has no settings for ttnn: give config, from {accepted}")
    slicing, count = settings.pop("slicing"), settings.pop("num_slices", 0)
    if "shard_layout" in settings:
        settings["shard_layout"] = getattr(ttnn.TensorMemoryLayout, settings["shard_layout"])
    slices = {"auto": None, "l1": ttnn.Conv2dL1FullSliceConfig}.get(slicing)
    if count:
        slices = ttnn.Conv2dSliceConfig(slice_type=getattr(ttnn, f"Conv2dDRAMSlice{slicing.title()}"), num_slices=count)
    return ttnn.Conv2dConfig(weights_dtype=DTYPES[entry.get("weights_dtype", "bf16")], **settings), slices
