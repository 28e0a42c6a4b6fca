"""What the study asks of an implementation of the denoise."""

import re
from collections.abc import Mapping
from typing import Protocol

from workbench.ops import Plan
from workbench.session import Session
from workbench.trace import Trace

STEP = re.compile(r"step(\d+)")  # in the name of a weight that only one step reads


class Port(Protocol):
    """Its factory takes a `Job`, and must not touch a device.

    It may also have `tables()`, `actions()`, `costs(stage)` and `open_session()`: see docs/denoise.md.
    """

    def upload_plan(self) -> Plan:
        """The weights that the denoise streams. One with step<k> in its name is read once; any other, on every step."""

    def stages(self, session: Session) -> Mapping[str, Trace]:
        """Upload and capture. The stages are in running order; the one named denoise, or else the last, is timed."""
