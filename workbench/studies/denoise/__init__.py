"""GR00T's denoise against its floor: the steps of notebooks/denoise.ipynb. docs/denoise.md describes a port."""

from workbench import files
from workbench.studies.denoise import budget, legacy, plots, rungs
from workbench.studies.denoise.findings import plan_finding, run_finding, summary
from workbench.studies.denoise.job import Job, prepare
from workbench.studies.denoise.params import Params
from workbench.studies.denoise.port import Port
from workbench.studies.denoise.steps import (
    card_profile,
    config_tables,
    count,
    device_actions,
    emulate_policies,
    error_by_step,
    float32_actions,
    labels,
    load_port,
    open_session,
    replay_profile,
    replays,
    sample_check,
    timed_trace,
    tune,
)

__path__.append(files.released_modules(__name__))

__all__ = [
    "Job",
    "Params",
    "Port",
    "budget",
    "card_profile",
    "config_tables",
    "count",
    "device_actions",
    "emulate_policies",
    "error_by_step",
    "float32_actions",
    "labels",
    "legacy",
    "load_port",
    "open_session",
    "plan_finding",
    "plots",
    "prepare",
    "replay_profile",
    "replays",
    "run_finding",
    "rungs",
    "sample_check",
    "summary",
    "timed_trace",
    "tune",
]
