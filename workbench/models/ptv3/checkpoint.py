"""Autoware's ONNX files, read as containers of weights: stock onnxruntime lacks their sparse operators."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, one_line, require
from workbench.models.ptv3 import weights
from workbench.models.ptv3.config import LEVELS, Config

FILES = ("ptv3_encoder.onnx", "ptv3_seg3d_head.onnx", "ptv3_det3d_head.onnx")


def parts(folder: Path, det: bool) -> list[Path]:
    paths = [folder / name for name in FILES[: 3 if det else 2]]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise WorkbenchError(
            f"checkpoint must be the folder of the ONNX files, and {folder} has no {', '.join(missing)}"
        )
    return paths


def load(folder: Path, base: Config, det: bool) -> tuple[Config, dict[str, np.ndarray]]:
    """Widths, depths and class counts come from the tensors; the range, voxel and window from `base`."""
    found: dict[str, np.ndarray] = {}
    for path in parts(folder, det):
        graph, values = _read(path)
        base = dataclasses.replace(base, **_selection(graph, values))
        found |= values
    try:
        config = _dimensions(found, base, det)
        wanted = weights.shapes(config, det)
        for name, shape in wanted.items():
            if found[name].shape != shape:
                raise WorkbenchError(f"{folder}: {name} is {list(found[name].shape)}, and PTv3 needs {list(shape)}")
            if not np.isfinite(found[name]).all():
                raise WorkbenchError(f"{folder}: {name} has values that are NaN or infinite")
    except KeyError as error:
        raise WorkbenchError(
            f"{folder} has no tensor {error.args[0]}: the files must be exported with constant folding off"
        ) from None
    return config, {name: found[name].astype(np.float32) for name in wanted}


def _read(path: Path) -> tuple[Any, dict[str, np.ndarray]]:
    onnx = require("onnx", "onnxruntime")
    try:
        graph = onnx.load(path).graph
        values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    except Exception as error:  # protobuf's, onnx's or the system's
        raise WorkbenchError(f"cannot read {path}: it is truncated, or no ONNX file ({one_line(error, 150)})") from None
    if any(tensor.name == "voxels" for tensor in graph.input):
        raise WorkbenchError(
            f"{path} takes `voxels`: that is the later PTv3 with several sweeps, which is not built in"
        )
    for node in graph.node:
        if node.op_type == "Mod" and "attn" in node.name:
            raise WorkbenchError(f"{path} fills its last attention window by borrowing rows, which is not built in")
        # Equal tensors are stored once, behind an Identity; the others lie between a constant and its use.
        if node.op_type in ("Identity", "Cast", "Reshape", "Unsqueeze") and node.input[0] in values:
            values[node.output[0]] = values[node.input[0]]
        elif node.op_type == "Constant" and node.attribute[0].name == "value":
            values[node.output[0]] = onnx.numpy_helper.to_array(node.attribute[0].t)
    return graph, values


def _selection(graph: Any, values: dict[str, np.ndarray]) -> dict[str, Any]:
    """How many queries the detection head keeps, and which classes it suppresses; releases differ in that."""
    makers = {name: node for node in graph.node for name in node.output}
    found: dict[str, Any] = {}
    for node in graph.node:
        if node.op_type == "TopK" and node.input[1] in values:
            found["top_k"] = int(values[node.input[1]].item())
        source = makers.get(node.input[0]) if node.op_type == "MaxPool" else None
        if source and source.op_type == "Gather" and source.input[1] in values:
            found["nms_classes"] = tuple(values[source.input[1]].ravel().tolist())
    return found


def _dimensions(found: weights.Weights, base: Config, det: bool) -> Config:
    def width(name: str) -> int:
        return len(found[f"{name}.weight"])

    def depth(stage: str) -> int:
        return len({match[1] for name in found if (match := re.match(rf"{stage}\.block(\d+)\.", name))})

    enc = (width("encoder.embedding.stem.0"), *(width(f"encoder.enc.enc{s}.down.proj") for s in range(1, LEVELS)))
    config = dataclasses.replace(
        base,
        enc_channels=enc,
        enc_depths=tuple(depth(f"encoder.enc.enc{s}") for s in range(LEVELS)),
        dec_channels=tuple(width(f"seg3d_head.dec.dec{s}.up.proj.0") for s in range(LEVELS - 1)),
        dec_depths=tuple(depth(f"seg3d_head.dec.dec{s}") for s in range(LEVELS - 1)),
        mlp_ratio=width("encoder.enc.enc0.block0.mlp.0.fc1") // enc[0],
        seg_classes=width("seg3d_head.classifier"),
    )
    if not det:
        return config
    return dataclasses.replace(
        config,
        det_classes=width("bbox_head.heatmap_head.1"),
        fusion_channels=width("bev_neck.fusion.proj.0"),
        bev_channels=width("bev_neck.bev_projector.point_proj.0"),
        query_channels=width("bbox_head.shared_conv"),
        ffn_channels=width("bbox_head.decoder.0.ffn.0"),
    )
