"""Sessions, traces, timing, counted work, floors, number formats, checks and records. It imports no framework."""

import lazy_loader

# `wb.formats` and `wb.roofline` are looked up here.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["formats", "roofline"])
