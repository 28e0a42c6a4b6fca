"""The modules that the layers above the core plug in. They are named, so that each is imported on first use."""

# framework: (its session class, the kinds of device that it can use). The extra has the framework's name.
BACKENDS: dict[str, tuple[str, tuple[str, ...]]] = {}
# framework: the module whose `count_on(session, fn, inputs)` gives a `Work`
COUNTERS: dict[str, str] = {}
# the module whose `draw(result)` gives a result's plot
DRAWERS: list[str] = []
