"""Imports point only towards the core, and never in a circle."""

import ast
import graphlib
import re

from support import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "workbench").rglob("*.py")
}
LAYERS = ["core", "backends", "profiles", "analysis", "report", "runner", "models", "studies", "tools"]
ENTRY_POINTS = {"workbench", "workbench.__main__"}
FRAMEWORKS = {"torch", "jax", "ttnn", "onnx", "onnxruntime", "triton", "torchao"}


def imported(module):
    """At any depth, and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                member = f"{node.module}.{alias.name}"
                yield member if member in MODULES else node.module


def named(module):
    """Those whose name, or whose package's, stands in a string, as for `importlib.import_module`."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Constant) and (found := re.fullmatch(r"(workbench(\.\w+)+)[.:]?\w*", str(node.value))):
            yield found[1]


def imports(module):
    return {name for name in imported(module) if name.partition(".")[0] == "workbench"} - {module}


def layer(module):
    return LAYERS.index(module.split(".")[1])


def test_no_import_goes_in_a_circle():
    assert len(list(graphlib.TopologicalSorter({name: imports(name) for name in MODULES}).static_order())) > 100


def test_every_module_is_in_a_layer_and_imports_none_above_it():
    inner = MODULES.keys() - ENTRY_POINTS
    assert [(name, other) for name in inner for other in imports(name) if other not in inner] == []
    assert [(name, other) for name in inner for other in imports(name) if layer(other) > layer(name)] == []
    by_name = [(name, other) for name in inner for other in named(name)]
    assert len(by_name) > 10
    assert [(name, other) for name, other in by_name if layer(other) > layer(name)] == []


def test_the_core_and_the_calls_know_no_framework():
    plain = [name for name in MODULES.keys() - ENTRY_POINTS if LAYERS[layer(name)] in ("core", "analysis")]
    known = [(name, other) for name in plain for other in imported(name) if FRAMEWORKS & set(other.split("."))]
    assert known == []
    by_name = {name for name in plain for other in named(name) if FRAMEWORKS & set(other.split("."))}
    assert by_name == {"workbench.analysis.deployment"}  # whose job is to make torchao's and onnxruntime's models
