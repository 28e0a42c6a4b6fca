"""Which variables a cell sets and reads, and so which of a kernel's variables are its notebook's parameters."""

import ast
import dataclasses
import difflib
import inspect
import symtable
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.core import record, wording
from workbench.core.errors import WorkbenchError

NEAR_MISS = 0.75  # difflib's ratio: two swapped letters in four


@dataclasses.dataclass(frozen=True)
class Names:
    """The global variables of one cell."""

    sets: frozenset[str] = frozenset()
    reads: frozenset[str] = frozenset()  # those that it does not set itself


def names(source: str) -> Names:
    try:
        top = symtable.symtable(source, "cell", "exec")
    except SyntaxError:
        return Names()
    sets = {symbol.get_name() for symbol in top.get_symbols() if symbol.is_assigned()}
    return Names(frozenset(sets), frozenset(_globals_read(top) - sets))


def _globals_read(scope: symtable.SymbolTable) -> set[str]:
    read = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    for inner in scope.get_children():
        read |= _globals_read(inner)
    return read


def constants(source: str) -> set[str]:
    """Return the names that a cell sets to a plain value, as in `reps = 9`."""
    found: set[str] = set()
    for node in ast.parse(source).body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Constant | ast.List):
            found |= names(ast.unparse(node)).sets
    return found


@dataclasses.dataclass(frozen=True)
class Given:
    known: dict[str, Any]  # for the study's `Params`
    added: dict[str, Any] = dataclasses.field(default_factory=dict)  # the user's own parameters, as JSON holds them


def parameters(
    values: Mapping[str, Any], fields: Sequence[str], history: Sequence[str], saved: Mapping[str, Any] | None
) -> Given:
    """Take a run's parameters from the kernel's `values`. `saved` is the notebook as it is on disk, if that is known.

    The parameters cell is the latest in the `history` that sets most of the names that the saved one does.
    """
    declared: set[str] = set()
    read: set[str] = set()
    for cell in (saved or {}).get("cells", ()):
        found = names("".join(cell["source"])) if cell["cell_type"] == "code" else Names()
        read |= found.reads
        if "parameters" in cell["metadata"].get("tags", ()):
            declared |= found.sets

    expected = declared or set(fields)
    ran = [names(source) for source in history if not source.startswith("# Parameters\n")]  # which papermill adds
    in_cell = next((cell.sets for cell in reversed(ran) if 2 * len(cell.sets & expected) > len(expected)), frozenset())
    if missing := sorted(declared - values.keys() if not in_cell else ()):
        raise WorkbenchError(f"{wording.some(missing, 3)} has no value: run the parameters cell first")

    settings = {name: value for name, value in values.items() if not inspect.ismodule(value)}  # as after `import json`
    own = [name for name in settings if name in in_cell and name not in fields and not name.startswith("_")]
    for name in own if saved else ():
        meant = difflib.get_close_matches(name.lower(), fields, n=1, cutoff=NEAR_MISS)
        if meant and name not in read:
            raise WorkbenchError(
                f"{name} is not a parameter of this study: did you mean {meant[0]}? "
                "(If it is your own, use it in a cell, and save the notebook.)"
            )
    added = {name: record.plain(settings[name]) for name in own if not callable(settings[name])}
    return Given({name: settings[name] for name in fields if name in settings}, added)
