"""The objects that the parameters of notebooks/your_model.ipynb name. docs/studies.md describes these names."""

from workbench.studies.your_model.job import Case, Job, prepare
from workbench.studies.your_model.params import Params

__all__ = ["Case", "Job", "Params", "prepare"]
