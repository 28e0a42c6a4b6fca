"""torch's settings for the whole process, which a call leaves as they were."""

import contextlib
from collections.abc import Iterator

import torch

from workbench.backends.torch.float32 import Flags


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Put back the precision flags and the current device. Before CUDA has started, that is the first."""
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    try:
        with Flags.current().applied():
            yield
    finally:
        if torch.cuda.is_initialized():
            with contextlib.suppress(RuntimeError):  # after a device fault every CUDA call raises
                torch.cuda.set_device(device)
