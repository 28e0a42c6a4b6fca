"""PTv3's dimensions. The defaults are those of the mid-2026 model with 15 and 7 classes."""

import dataclasses
import math

LEVELS = 5
HEAD_WIDTH = 16
BEV_LEVEL = 3  # a cell of the bird's-eye map is a voxel of this level, seen from above

SEG_CLASSES = """car truck bus bicycle pedestrian traffic_cone barrier debris drivable_flat non_drivable_flat vegetation
building vertical_thin static_clutter noise""".split()


@dataclasses.dataclass(frozen=True)
class Config:
    low: tuple[float, float, float] = (-122.88, -122.88, -3.0)  # metres
    high: tuple[float, float, float] = (122.88, 122.88, 5.0)
    voxel: float = 0.12
    window: int = 512
    enc_channels: tuple[int, ...] = (32, 64, 128, 256, 512)
    enc_depths: tuple[int, ...] = (2, 2, 2, 2, 2)
    dec_channels: tuple[int, ...] = (64, 64, 128, 256)  # by level
    dec_depths: tuple[int, ...] = (0, 0, 1, 1)
    mlp_ratio: int = 4
    seg_classes: int = 15
    det_classes: int = 7
    fusion_channels: int = 256
    bev_channels: int = 128
    dilations: tuple[int, ...] = (1, 2, 5, 2)
    query_channels: int = 128
    ffn_channels: int = 256
    top_k: int = 500
    nms_classes: tuple[int, ...] = (0, 1, 2)

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(math.ceil(round((b - a) / self.voxel, 6)) for a, b in zip(self.low, self.high, strict=True))

    @property
    def side(self) -> int:
        """Cells along each edge of the bird's-eye map."""
        return self.grid[0] >> BEV_LEVEL

    @property
    def cells(self) -> int:
        return self.side**2

    @property
    def box_heads(self) -> dict[str, int]:
        return {"center": 2, "height": 1, "dim": 3, "rot": 2, "vel": 2, "heatmap": self.det_classes}


SIZES = {
    "full": Config(),
    "tiny": Config(
        low=(-15.36, -15.36, -3.0),
        high=(15.36, 15.36, 5.0),
        window=32,
        enc_channels=(16, 16, 32, 32, 32),
        dec_channels=(12, 12, 16, 32),
        fusion_channels=24,
        bev_channels=16,
        query_channels=32,
        ffn_channels=48,
        top_k=20,
    ),
}
