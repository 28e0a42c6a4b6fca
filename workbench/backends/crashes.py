"""Where in a user's model an error was raised."""

import traceback
from pathlib import Path

from workbench.backends import reach, recording


def where(error: BaseException, model: object) -> str:
    """Name the innermost part of the model in a traceback, and the innermost line of the model's own code."""
    paths = {id(thing): path for path, thing in reach.walk(model)}
    part = line = ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        if paths.get(id(owner)):
            part = f" in {paths[id(owner)]} ({type(owner).__name__})"
        if recording.package_of(frame) not in recording.LIBRARIES:
            line = f" at {Path(frame.f_code.co_filename).name}:{number}"
    return part + line
