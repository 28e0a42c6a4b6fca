"""A port's taps, in its own names, order and padding, brought to the reference's [rows, channels]."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from workbench.backends import dumps
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.host import files
from workbench.models.ptv3 import network, tables
from workbench.studies.ptv3_taps.reference import Reference

# The original script's names on the device.
ALIASES = {"det.decoder.self_attn": "det.norm1", "det.decoder.cross_attn": "det.norm2", "det.decoder.out": "det.norm3"}
COORDINATES = {"grid_coord": 0} | {f"grid_coord_{level}": level for level in range(5)}


class Layout:
    def __init__(self, reference: Reference, names: Mapping[str, str] | None, row_order: str | None) -> None:
        self.reference = reference
        self.names = names or {}
        dumps.require_known(self.names, {*network.modules(reference.setup.config, det=True), *COORDINATES})
        self.orders: dict[int, np.ndarray] = {}  # level: the reference's row for each of the port's
        if row_order == "input":
            self.orders[0] = np.argsort(reference.setup.frame.first_point)
        elif row_order:
            self.orders = {s: self._order(s, x, row_order) for s, x in _read_orders(Path(row_order)).items()}

    def conform(self, taps: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """A tap that fits no layout keeps its shape, for the check to report."""
        found = dumps.rename(taps, self.names, ALIASES)
        orders = {s: self._order(s, found.pop(name), name) for name, s in COORDINATES.items() if name in found}
        for tap in found.keys() & self.reference.taps.keys():
            found[tap] = self._rows(tap, dumps.numbers(tap, found[tap]))
            order = (orders | self.orders).get(self.reference.modules[tap].level)  # type: ignore[arg-type]
            if order is not None and found[tap].shape == self.reference.taps[tap].shape:
                found[tap] = found[tap][np.argsort(order)]
        return found

    def _rows(self, tap: str, x: np.ndarray) -> np.ndarray:
        wanted, config = self.reference.taps[tap], self.reference.setup.config
        if tap == network.TOP_K:
            top = x.ravel()[: len(wanted)].astype(np.float64)
            return np.rint(np.nan_to_num(top, nan=-1).clip(-1, 1 << 40)).astype(np.int64)
        if not x.size or not x.ndim:
            return x
        (rows, channels), voxels = wanted.shape, self.reference.modules[tap].level is not None
        layouts = [x.reshape(-1, x.shape[-1] if x.ndim > 1 else 1)]
        if rows == config.cells and x.shape[-2:] == (config.side, config.side):  # NCHW
            layouts.insert(0, x.reshape(-1, rows).T)
        elif not voxels:  # the ONNX file's heads are [1, channels, queries]
            layouts.append(layouts[0].T)
        fitting = [y[:rows, :channels] for y in layouts if len(y) >= rows and y.shape[1] >= channels]
        if len(fitting) > 1 and x.ndim > 2:  # a cube, say: only the values tell
            fitting.sort(key=lambda y: np.linalg.norm(y - wanted))
        return np.array(fitting[0], np.float32, order="C") if fitting else x

    def _order(self, level: int, x: np.ndarray, source: str) -> np.ndarray:
        """From row numbers or voxel coordinates, either of which may be padded."""
        grid = self.reference.setup.frame.levels[level].grid
        x = np.nan_to_num(dumps.numbers(source, x)).astype(np.int64)
        if x.ndim == 2 and x.shape[1] in (3, 4):  # spconv puts the batch first
            x = x[: len(grid), -3:]
            if x.shape == grid.shape and x.min() >= 0 and x.max() <= grid.max():
                order = np.minimum(np.searchsorted(tables.z_code(grid), tables.z_code(x)), len(grid) - 1)
                x = np.where((grid[order] == x).all(axis=1), order, -1)
        order = x.ravel()[: len(grid)]
        if (x.ndim > 1 and min(x.shape) > 1) or not np.array_equal(np.sort(order), np.arange(len(grid))):
            raise WorkbenchError(
                f"{source} does not list each of level {level}'s {len(grid):,} voxels once: "
                "were the taps made with the same frame, crop and size?"
            )
        return order


def _read_orders(path: Path) -> dict[int, np.ndarray]:
    if path.suffix.lower() != ".npz":
        return {0: files.read_npy(path)}
    stored = files.read_npz(path)
    with contextlib.suppress(KeyError):
        return {{f"level{s}": s for s in range(5)}[name]: x for name, x in stored.items()}
    raise WorkbenchError(f"{path} holds {one_line(', '.join(stored), 100)}: name the row orders level0 to level4")
