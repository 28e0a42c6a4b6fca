"""Hides an optional dependency of jsonschema, which JupyterLab brings. It adds a second to each command's start."""

raise ImportError("hidden from the tests' commands")
