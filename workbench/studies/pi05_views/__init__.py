"""Pi0.5 with 1, 2 and 3 cameras. docs/studies.md describes these names."""

from workbench.studies.pi05_views.baselines import float32_answers
from workbench.studies.pi05_views.job import prepare
from workbench.studies.pi05_views.params import Params
from workbench.studies.pi05_views.port import Port, Request
from workbench.studies.pi05_views.trial import Trial
from workbench.studies.profiles import breakdown
from workbench.studies.published_work import table as published

__all__ = ["Params", "Port", "Request", "Trial", "breakdown", "float32_answers", "prepare", "published"]
