"""The notebooks at a tiny size, the ceilings and the clock: `workbench selftest`."""

from workbench.tools.selftest.command import main

__all__ = ["main"]
