"""Hides an optional dependency of papermill, which Orbax brings. It adds half a second to each command's start."""

raise ImportError("hidden from the tests' commands")
