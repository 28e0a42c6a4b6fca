"""What the study asks of an implementation of the denoise."""

import re
from collections.abc import Mapping
from typing import Protocol

from workbench.core.ops import Plan
from workbench.core.session import Session
from workbench.core.trace import Trace

STEP = re.compile(r"step(\d+)")  # in the name of a weight that only one step reads


class Port(Protocol):
    """Its factory takes a `Job`, and must not touch a device.

    docs/studies.md lists its optional members: `tables`, `actions`, `costs`, `stage_work`, `facts` and `open_session`.
    """

    def upload_plan(self) -> Plan:
        """The weights that the denoise streams. One with step<k> in its name is read once; any other, on every step."""

    def stages(self, session: Session) -> Mapping[str, Trace]:
        """Upload and capture. The stages are in running order; the one named denoise, or else the last, is timed."""
