"""Pi0.5 with 1, 2 and 3 cameras. docs/pi05_views.md describes what a port implements."""

from workbench import files
from workbench.studies.pi05_views.job import prepare
from workbench.studies.pi05_views.params import Params
from workbench.studies.pi05_views.port import Port, Request

__path__.append(files.released_modules(__name__))

__all__ = ["Params", "Port", "Request", "prepare"]
