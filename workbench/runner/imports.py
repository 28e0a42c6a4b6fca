"""Importing users' files. old/model.py and new/model.py are two modules, and each gets its own sibling files."""

import hashlib
import importlib
import importlib.util
import os
import sys
from inspect import ismodule
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import psutil

from workbench.core.errors import WorkbenchError
from workbench.core.host import files

NEVER_SET_ASIDE = ("workbench", "__main__")
OWN_NAME = "workbench_port_"

# Each folder that users' code came from, with those of its modules that have made way for another folder's.
_set_aside: dict[Path, dict[str, ModuleType]] = {}
_homes: dict[str, Path] = {}  # the folder in which each module that was asked for by name was found
_versions: dict[Path, int] = {}  # when each of users' files had last changed, as a cell saw it
_old_objects: dict[Any, Any] = {}  # autoreload's: the functions and classes of earlier versions
_expired = False


def from_name(name: str) -> ModuleType:
    """Import a module of the current folder, the project or the environment."""
    _forget_if_expired()
    for folder in (Path.cwd(), files.project_root()):
        _add(folder.resolve())
    top = name.partition(".")[0]
    home = _homes.get(top, Path.cwd().resolve())
    if _offers(home, top):
        _prefer(home)
    importlib.invalidate_caches()
    module = importlib.import_module(name)
    if found := _folder_of(top):
        _homes[top] = found
        _set_aside.setdefault(found, {})
    return module


def from_file(path: Path) -> ModuleType:
    """Import the module in that very file, whatever else has its name."""
    _forget_if_expired()
    places = [(folder / path).resolve() for folder in (Path.cwd(), files.project_root())]
    file = next((place for place in places if place.is_file()), None)
    if file is None:
        raise WorkbenchError(f"there is no file {places[0]}")
    _add(Path.cwd().resolve())
    root = file.parent
    while (root / "__init__.py").is_file() and root != root.parent:  # so that its relative imports work
        root = root.parent
    _prefer(root)
    _prefer(file.parent)
    importlib.invalidate_caches()

    name = ".".join(file.relative_to(root).with_suffix("").parts)
    if "." not in file.stem and _folder_of(name.partition(".")[0]) == root:
        module = importlib.import_module(name)
        if Path(module.__file__ or "").resolve() == file:
            return module
    return _under_own_name(file)


def _under_own_name(file: Path) -> ModuleType:
    """For a file whose name is taken, as jax.py's or profile.py's is."""
    name = f"{OWN_NAME}{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    cloudpickle.register_pickle_by_value(module)  # a worker could not import it by that name
    return module


def _add(folder: Path) -> None:
    """At the end of the search path, so that a user's file hides no installed package."""
    _set_aside.setdefault(folder, {})
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _prefer(folder: Path) -> None:
    """Make imports find this folder's files before those of the same names in users' other folders."""
    _add(folder)
    names = {path.stem for path in folder.iterdir() if _offers(folder, path.stem)}.difference(NEVER_SET_ASIDE)
    rivals = {other for other in _set_aside if other != folder and any(_offers(other, name) for name in names)}
    for top in names & sys.modules.keys():
        home = _folder_of(top)
        if home in rivals:
            for name in [name for name in sys.modules if name.partition(".")[0] == top]:
                _set_aside[home][name] = sys.modules.pop(name)
    sys.modules.update(_set_aside[folder])
    _set_aside[folder] = {}
    first = next(i for i, entry in enumerate(sys.path) if Path(entry).resolve() in {folder, *rivals})
    if Path(sys.path[first]).resolve() != folder:
        sys.path.remove(str(folder))
        sys.path.insert(first, str(folder))


def _offers(folder: Path, name: str) -> bool:
    return (folder / f"{name}.py").is_file() or (name.isidentifier() and any((folder / name).glob("*.py")))


def _folder_of(top: str) -> Path | None:
    """The folder on the search path from which `import top` takes, or would take, its module."""
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # it was made by hand, and has no spec
        return None
    if spec is None:
        return None
    if spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations))).parent.resolve()
    return Path(spec.origin).parent.resolve() if spec.origin and spec.has_location else None


def _users_modules() -> dict[str, Path]:
    """List the modules from users' folders, but for packages with compiled parts, which cannot be imported twice."""
    folders = {Path.cwd().resolve(), files.project_root().resolve(), *_set_aside}
    paths = {name: str(vars(module).get("__file__")) for name, module in list(sys.modules.items()) if ismodule(module)}
    compiled = {name.partition(".")[0] for name, path in paths.items() if path.endswith((".so", ".pyd"))}
    starts = tuple(f"{folder}{os.sep}" for folder in folders)
    installed = (f"{sys.prefix}{os.sep}", f"{sys.base_prefix}{os.sep}lib")
    return {
        name: Path(path)
        for name, path in paths.items()
        if path.startswith(starts) and not path.startswith(installed) and "-packages" not in path
        if name.partition(".")[0] not in {*compiled, *NEVER_SET_ASIDE}
    }


def _forget_if_expired() -> None:
    """After an edit, make a factory import all of users' files again, since one may hold another's names."""
    global _expired
    if not _expired:
        return
    _expired = False
    for name in _users_modules():
        del sys.modules[name]
    for modules in _set_aside.values():
        modules.clear()


def _changed_ns(file: Path) -> int:
    return file.stat().st_ctime_ns if file.is_file() else 0


def note_loaded() -> None:
    """Take the files that were imported since the last call to be as they are on disk."""
    for file in set(_users_modules().values()) - _versions.keys():
        _versions[file] = _changed_ns(file)


def reload_edited(shell: Any) -> None:
    """Give IPython's autoreload each of users' modules that has been edited, so that the cells' objects follow it."""
    from IPython.extensions.autoreload import superreload

    global _expired
    modules = _users_modules()
    kernel_start_ns = int(psutil.Process().create_time() - 1) * 10**9  # for what was imported before the first run
    versions = dict.fromkeys(modules.values(), kernel_start_ns) | _versions
    edited = {file: _changed_ns(file) for file, seen in versions.items() if _changed_ns(file) > seen}
    _expired = _expired or bool(edited)
    for file in edited:  # Python tells an edit by the file's size, and by its time in whole seconds
        Path(importlib.util.cache_from_source(str(file))).unlink(missing_ok=True)
    for name, file in modules.items():
        if file in edited and not name.startswith(OWN_NAME):
            held = [x for x in shell.user_ns.values() if ismodule(x) and x.__name__ == name]
            for module in dict.fromkeys([*held, sys.modules[name]]):  # a factory may have imported a copy of its own
                sys.modules[name] = module
                superreload(module, old_objects=_old_objects)
    _versions.update(edited)
