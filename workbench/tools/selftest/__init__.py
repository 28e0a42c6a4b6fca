"""Every path of the device in hand, at a small size: `workbench selftest`."""

from workbench.tools.selftest.command import main

__all__ = ["main"]
