"""GR00T's denoise against its floor. docs/studies.md describes these names."""

from workbench.studies.denoise.bench import Bench, emulate
from workbench.studies.denoise.budget import Emulator
from workbench.studies.denoise.job import Job, prepare
from workbench.studies.denoise.params import Params
from workbench.studies.denoise.planning import Planned
from workbench.studies.denoise.port import Port
from workbench.studies.denoise.results import write_results
from workbench.studies.profiles import breakdown
from workbench.studies.published_work import table as published

__all__ = [
    "Bench",
    "Emulator",
    "Job",
    "Params",
    "Planned",
    "Port",
    "breakdown",
    "emulate",
    "prepare",
    "published",
    "write_results",
]
