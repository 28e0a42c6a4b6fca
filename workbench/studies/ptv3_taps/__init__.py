"""What notebooks/ptv3_taps.ipynb needs. `Setup`, `Port` and `Builtin` are public, for users' ports."""

from workbench.models.ptv3.port import Builtin, Port, Setup
from workbench.studies.ptv3_taps import plots
from workbench.studies.ptv3_taps.device import Live, read_dump, replay
from workbench.studies.ptv3_taps.findings import finding, headline, query_head, write_json
from workbench.studies.ptv3_taps.params import Params
from workbench.studies.ptv3_taps.reference import Reference, describe, prepare
from workbench.studies.ptv3_taps.verdict import Comparison

__all__ = [
    "Builtin",
    "Comparison",
    "Live",
    "Params",
    "Port",
    "Reference",
    "Setup",
    "describe",
    "finding",
    "headline",
    "plots",
    "prepare",
    "query_head",
    "read_dump",
    "replay",
    "write_json",
]
