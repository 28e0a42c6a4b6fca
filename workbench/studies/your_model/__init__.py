"""Time, floor and taps for any torch module."""

from workbench.studies.your_model.subject import Params, Subject, load

__all__ = ["Params", "Subject", "load"]
