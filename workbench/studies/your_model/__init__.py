"""Time, floor and taps for your own model: the steps of notebooks/your_model.ipynb."""

from workbench import files
from workbench.studies.your_model.subject import Params, Subject, load, variants

__path__.append(files.released_modules(__name__))

__all__ = ["Params", "Subject", "load", "variants"]
