"""What notebooks/ptv3_taps.ipynb and users' ports need. docs/studies.md describes each name."""

from workbench.models.ptv3.boxes import outlines
from workbench.models.ptv3.port import Builtin, Port, Setup
from workbench.studies.ptv3_taps.bringup import write_bringup
from workbench.studies.ptv3_taps.comparing import hint, tap_rows, to_compare
from workbench.studies.ptv3_taps.device import replay
from workbench.studies.ptv3_taps.params import Params
from workbench.studies.ptv3_taps.ranking import gains
from workbench.studies.ptv3_taps.reference import prepare

__all__ = [
    "Builtin",
    "Params",
    "Port",
    "Setup",
    "gains",
    "hint",
    "outlines",
    "prepare",
    "replay",
    "tap_rows",
    "to_compare",
    "write_bringup",
]
