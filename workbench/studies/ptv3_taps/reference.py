"""The frame, the weights, and the float32 reference's taps."""

from pathlib import Path

import numpy as np

from workbench.backends import dumps
from workbench.core.display import Note
from workbench.core.errors import WorkbenchError, require
from workbench.core.host import files, hardware, progress
from workbench.models import points
from workbench.models.ptv3 import checkpoint, network, street, tables, weights
from workbench.models.ptv3.config import SEG_CLASSES, SIZES, Config
from workbench.models.ptv3.port import Setup
from workbench.runner.run import Run
from workbench.studies.ptv3_taps.params import Params

# Peak memory of a run, measured: a share for the weights, one for each encoder value, and one for each value of a map.
BYTES_PER_WEIGHT, BYTES_PER_VALUE, BYTES_PER_MAP_VALUE = 20, 170, 260


def prepare(run: Run[Params]) -> "Reference":
    """Read the frame and the weights, and run the reference on them."""
    reference = Reference(_setup(run))
    if path := run.params.save_taps:
        dumps.save(path, reference.taps)
        progress.say(f"the reference's taps: {path}")
    return reference


def _setup(run: Run[Params]) -> Setup:
    p = run.params
    if not p.device_taps:
        hardware.resolve(p.device)  # say that it is absent before the reference runs
    require("torch", "torch").set_num_threads(p.threads)
    if p.qhead and not p.det:
        run.warn("qhead does nothing without det", "parameter")
    config = SIZES[p.size]
    if p.checkpoint:  # first, since its range and voxel decide the frame's tables
        found = checkpoint.read(p.checkpoint, config, p.det)
        config = found.config
        values = found.values
        run.use_checkpoint(p.checkpoint, checkpoint.parts(p.checkpoint, p.det))
        for warning in found.warnings:
            run.warn(warning)
    else:
        values = weights.synthetic(config, p.det)
    frame = tables.prepare(_cropped(_cloud(run), p, config), config, p.mode)
    run.work["frame"] = p.frame if p.frame == "sample" else files.fingerprint([Path(p.frame)])  # paths differ by host
    run.save()
    caps = tables.capacities(frame.counts, config, p.margin)
    needed = BYTES_PER_WEIGHT * weights.parameter_count(values) + BYTES_PER_VALUE * int(
        np.dot(caps, config.enc_channels)
    )
    needed += p.det * BYTES_PER_MAP_VALUE * config.cells * config.bev_channels
    hardware.require_memory(needed, f"a graph of {caps[0]:,} rows (crop={p.crop:g}, margin={p.margin})")
    return Setup(config, values, frame, caps, p.det, p.dtype, p.device, run.open_session)


def _cloud(run: Run[Params]) -> np.ndarray:
    if run.params.frame == "sample":
        return street.scan()
    cloud, caveats = points.read(run.params.frame, run.params.stride)
    for caveat in caveats:
        run.warn(caveat)
    return cloud


def _cropped(cloud: np.ndarray, p: Params, config: Config) -> np.ndarray:
    kept = cloud[(np.abs(cloud[:, :2]) < p.crop).all(axis=1)] if p.crop else cloud
    if tables.in_range(kept, config).any():
        return kept
    if tables.in_range(cloud, config).any():
        cause = f"crop={p.crop:g} leaves no point in range (crop=0 takes the whole frame)"
    else:
        cause = f"no point is in the model's range of {points.extent(np.array([config.low, config.high]))}"
    raise WorkbenchError(f"{p.frame}: {cause}; its {len(cloud):,} points span {points.extent(cloud)}")


class Reference:
    """The network in float32 on the CPU, on the frame's real rows alone."""

    def __init__(self, setup: Setup) -> None:
        from workbench.models.ptv3.torch_ops import HostModel

        self.setup = setup
        self.folded = weights.fold(setup.weights, setup.config, setup.det)
        self.inputs = tables.inputs(setup.frame, setup.config, setup.frame.counts, setup.det)
        model = HostModel(self.folded, setup.config, self.inputs)
        self.step = model.step
        self.modules = model.modules
        self.graph = network.graph(model.modules)
        self.taps = network.walk(self.graph, self.step)

    @property
    def class_names(self) -> list[str]:
        count = self.taps["pred_probs"].shape[1]
        return SEG_CLASSES if count == len(SEG_CLASSES) else [f"class {i}" for i in range(count)]

    def _repr_html_(self) -> str:
        frame = self.setup.frame
        text = (
            f"The crop keeps {len(frame.points):,} points, of which {(frame.point_to_voxel >= 0).sum():,} are in "
            f"range. They fill {frame.counts[0]:,} voxels. "
            f"The model has {weights.parameter_count(self.setup.weights):,} parameters."
        )
        return Note(text)._repr_html_()
