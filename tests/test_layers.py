"""Imports point one way: studies, then models and devices, then the core. Nothing imports compat/."""

import ast
import graphlib

from support import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "workbench").rglob("*.py")
}
LAYERS = {"compat": 4, "commands": 3, "cli": 3, "__main__": 3, "remote": 3, "studies": 2}
LAYERS |= {"models": 1, "devices": 1, "onnx_batch": 1}


def imports(module):
    """At any depth, and under TYPE_CHECKING too."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                member = f"{node.module}.{alias.name}"
                found.add(member if member in MODULES else node.module)
    return found & MODULES.keys() - {module}


def layer(module):
    return LAYERS.get(f"{module}.".split(".")[1], 0)


def test_no_import_goes_in_a_circle():
    assert len(list(graphlib.TopologicalSorter({name: imports(name) for name in MODULES}).static_order())) > 100


def test_no_import_goes_upward():
    assert [(name, other) for name in MODULES for other in imports(name) if layer(other) > layer(name)] == []
