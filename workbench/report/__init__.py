"""Plots, the HTML report, the comparison of two runs, and the site."""

import lazy_loader

# `wb.plots` is looked up here, and matplotlib loads only then.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["plots"])
