"""Where weights come from. Each source is read a tensor at a time, and is small enough to send to a worker."""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from scipy.special import ndtri

from workbench.models.pi05.config import VISION, Config, shapes
from workbench.models.recipes import seeded_bits

# At unit gain the expert's attention is flat and its gates are shut, so the output is the noise whatever the images
# are, and every format gets a cosine of 1.
GAINS = {r"expert.*q_proj": 1.5, r"expert.*o_proj": 4.0, r"dense": 2.0, r"action_out": 2.0}


class Weights(Protocol):
    @property
    def config(self) -> Config: ...

    def read(self, key: str) -> np.ndarray:
        """A tensor in float32, under its key in openpi's PyTorch checkpoint."""

    def embed(self, tokens: Sequence[int]) -> np.ndarray:
        """Rows of the token table, which is too large to read whole."""


@dataclasses.dataclass(frozen=True)
class Synthetic:
    """Seeded Gaussian weights that keep activations near 1, and the actions dependent on the images."""

    config: Config
    seed: int = 0

    @functools.cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return shapes(self.config)

    def read(self, key: str) -> np.ndarray:
        shape = self._shapes[key]
        w = self._normal(key, shape)
        if len(shape) == 1:
            return 0.1 * w + np.float32(key.startswith(VISION) and key.endswith(".weight"))
        # Trained networks have loud and quiet channels, which is what AWQ is for. Equal widths share theirs.
        gains = np.exp(0.5 * self._normal("channels", shape[:1]))
        gains /= np.sqrt(np.mean(gains**2) * math.prod(shape[1:]))
        gains *= math.prod(gain for pattern, gain in GAINS.items() if re.search(pattern, key))
        w *= gains.reshape(-1, *[1] * (len(shape) - 1))
        return w

    def embed(self, tokens: Sequence[int]) -> np.ndarray:
        width = self.config.prefix.width
        return np.stack([self._normal(f"token {token}", (width,)) for token in tokens]) / np.float32(width**0.5)

    def _normal(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        # Looking up random 16-bit words is several times faster than drawing normals, and there are 2.8 billion.
        size = math.prod(shape)
        bits = seeded_bits(self.seed, name)
        values = np.empty(size, np.float32)
        piece = 1 << 18
        for start in range(0, size, piece):
            out = values[start : start + piece]
            _quantiles().take(bits.random_raw(-(-out.size // 4)).view(np.uint16)[: out.size], out=out, mode="wrap")
        return values.reshape(shape)


@functools.cache
def _quantiles() -> np.ndarray:
    return ndtri((np.arange(1 << 16) + 0.5) / (1 << 16)).astype(np.float32)
