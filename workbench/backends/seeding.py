"""Seed every random generator for a while, so that a model and its port draw the same numbers."""

import contextlib
import importlib.util
import random
import sys
from collections.abc import Callable, Iterator

import numpy as np


@contextlib.contextmanager
def seeded(number: int, load_torch: bool = True) -> Iterator[Callable[[], bool]]:
    """Seed Python's, numpy's and torch's generators, and put them back afterwards.

    It gives a function that tells whether any of them has been drawn from on the host.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if "torch" in sys.modules or (load_torch and importlib.util.find_spec("torch")):
            import torch

            gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
            if not gpus:  # there is no state to put back, and torch.manual_seed gives the GPUs the CPU's seed
                stack.callback(_seed_gpus, torch.initial_seed())
            stack.enter_context(torch.random.fork_rng(gpus))
        seed(number)
        start = _host_states()
        yield lambda: _host_states() != start


def seed(number: int) -> None:
    random.seed(number)
    np.random.seed(number)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(number)
        _seed_gpus(number)


def _seed_gpus(number: int) -> None:
    """Before CUDA has started, torch keeps the seed until it does, with a traceback that is slow to make."""
    torch = sys.modules["torch"]
    if torch.backends.cuda.is_built():
        torch.cuda.manual_seed_all(number)


def _host_states() -> list[object]:
    states: list[object] = [random.getstate(), *(np.asarray(part).tobytes() for part in np.random.get_state())]
    if torch := sys.modules.get("torch"):
        states.append(bytes(torch.get_rng_state().tolist()))
    return states
