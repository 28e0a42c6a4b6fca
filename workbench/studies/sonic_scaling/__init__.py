"""How many environments a policy sustains. A port needs `Engine` and `Policy`; the rest is internal."""

from workbench import files
from workbench.studies.sonic_scaling.params import Params
from workbench.studies.sonic_scaling.port import Engine, Policy

__path__.append(files.released_modules(__name__))

__all__ = ["Engine", "Params", "Policy"]
