"""GR00T's denoise against its floor. docs/denoise.md describes what a port implements."""

from workbench.studies.denoise.job import Job, Port, load_port, prepare
from workbench.studies.denoise.params import Params

__all__ = ["Job", "Params", "Port", "load_port", "prepare"]
