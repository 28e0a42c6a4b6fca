"""From the detection head's taps to boxes in metres."""

from collections.abc import Mapping

import numpy as np
from scipy.special import expit

from workbench.models.ptv3.config import BEV_LEVEL, Config
from workbench.models.ptv3.network import TOP_K

TAPS = (TOP_K, "det.query_heatmap_score", "det.head.heatmap", "det.head.center", "det.head.dim", "det.head.rot")


def decode(taps: Mapping[str, np.ndarray], config: Config) -> np.ndarray:
    """[queries, 6] of x, y, length, width, yaw and score, the best first; without thresholds or overlap suppression."""
    top, heat, logits, centre, size, rotation = (taps[name] for name in TAPS)
    score = (expit(logits) * heat)[np.arange(len(top)), top // config.cells]
    xy = centre * config.voxel * 2**BEV_LEVEL + config.low[:2]
    with np.errstate(over="ignore"):
        boxes = np.column_stack([xy, np.exp(size[:, :2]), np.arctan2(*rotation.T), score])
    return boxes[np.argsort(-score, kind="stable")]


def outlines(taps: Mapping[str, np.ndarray], config: Config, count: int) -> list[np.ndarray]:
    """Return the corners of the best boxes from above, each [5, 2] and closed. There are none if a tap is missing."""
    if not taps.keys() >= set(TAPS):
        return []
    return [outline(box) for box in decode(taps, config)[:count] if np.isfinite(box).all()]


def outline(box: np.ndarray) -> np.ndarray:
    x, y, length, width, yaw, _ = box
    corners = np.array([1 + 1j, 1 - 1j, -1 - 1j, -1 + 1j, 1 + 1j]) / 2
    turned = (corners.real * length + 1j * corners.imag * width) * np.exp(1j * yaw)
    return np.column_stack([x + turned.real, y + turned.imag])
