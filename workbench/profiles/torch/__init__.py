"""torch's profiler: its trace, and a live run of it."""
