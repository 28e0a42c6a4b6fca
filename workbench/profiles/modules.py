"""Merge repeated blocks, so that fifteen layers show as one attention, one MLP and their norms."""

import collections
import dataclasses
import re
from collections.abc import Iterator

import pandas as pd

TOP = "(top level)"  # the ops that are in no submodule
NUMBERED = re.compile(r"(|.*_)(\d+)")  # an index, or in a trace a class with the number of its instance
ALIKE = 0.5  # of what either of two blocks holds, which both must
LEAST_LEAVES = 3  # modules with no children are merged only where there are so many, with the same ops and shapes
PLAIN_DEPTH = 2  # of a path with no repeated block


@dataclasses.dataclass(eq=False)
class _Module:
    name: str = ""
    path: str = ""
    children: dict[str, "_Module"] = dataclasses.field(default_factory=dict)
    ops: set[tuple[str, str, str]] = dataclasses.field(
        default_factory=set
    )  # its own: each one's class, name and shapes

    def contents(self, prefix: str = "") -> set[tuple[str, str]]:
        found = {(prefix, op[0]) for op in self.ops}
        for name, child in self.children.items():
            found |= child.contents(f"{prefix}.{_stem(name) or name}")
        return found


@dataclasses.dataclass(frozen=True)
class Part:
    """One level of a merged path."""

    name: str
    is_repeated: bool  # it stands for several blocks
    is_alone: bool  # its parent has no other child


def merged(ops: pd.DataFrame) -> pd.Series:
    """Return each op's path as a tuple of parts, in which like siblings have one name, such as layers.*.mlp."""
    root = _Module()
    for path, *op in ops[["module", "op_class", "op", "shapes"]].fillna("").drop_duplicates().to_numpy().tolist():
        module = root
        for name in path.split(".") if path else ():
            module = module.children.setdefault(name, _Module(name, f"{module.path}.{name}" if module.path else name))
        module.ops.add(tuple(op))
    parts = dict(_paths([root], ()))
    return ops.module.fillna("").map(lambda path: parts.get(path, ()))


def names(ops: pd.DataFrame, depth: int | str | None = None) -> pd.Series:
    """Return each op's merged path, down to `depth` parts. "auto" ends just inside its innermost repeated block."""
    paths = merged(ops)
    named = {parts: joined(parts[: _depth(parts) if isinstance(depth, str) else depth]) for parts in set(paths)}
    return paths.map(named.__getitem__)


def joined(parts: tuple[Part, ...]) -> str:
    return ".".join(part.name for part in parts) or TOP


def _depth(parts: tuple[Part, ...]) -> int:
    """A level that splits nothing does not count."""
    start = max((index + 1 for index, part in enumerate(parts) if part.is_repeated), default=0)
    splitting = [index + 1 for index, part in enumerate(parts) if index >= start and not part.is_alone]
    levels = 1 if start else PLAIN_DEPTH
    return splitting[levels - 1] if len(splitting) >= levels else len(parts)


def _paths(copies: list[_Module], parts: tuple[Part, ...]) -> Iterator[tuple[str, tuple[Part, ...]]]:
    """Give `copies`, which stand for one module, the path `parts`, and go on with their children."""
    for module in copies:
        yield module.path, parts
    children = _lined_up(copies)
    groups = _grouped(children)
    for group in groups:
        members = [module for name in group for module in children[name]]
        name = _label(group, children, has_parent=bool(parts))
        part = Part(name, len(group) > 1 and bool(members[0].children), len(groups) == 1)
        yield from _paths(members, (*parts, part))


def _stem(name: str) -> str | None:
    found = NUMBERED.fullmatch(name)
    return found[1] if found else None


def _lined_up(copies: list[_Module]) -> dict[str, list[_Module]]:
    """Match the copies' children. A trace numbers instances through the whole model, so those go by their order."""
    slots = collections.defaultdict(list)
    for module in copies:
        seen: collections.Counter[str] = collections.Counter()
        for name, child in module.children.items():
            stem = _stem(name)
            slots[(stem, seen[stem]) if stem else (name, 0)].append(child)
            seen[stem or ""] += 1
    children = {}
    for (stem, number), own in slots.items():
        name = own[0].name
        if any(child.name != name for child in own) or (stem != name and len(copies) > 1 and stem[0].isupper()):
            name = f"{stem}{number}" if (stem, 1) in slots else stem.removesuffix("_")
        children[name] = own
    return children


def _grouped(children: dict[str, list[_Module]]) -> list[list[str]]:
    contents = {name: own[0].contents() for name, own in children.items() if _stem(name) is not None}

    def is_alike(a: str, b: str) -> bool:
        first, second = children[a][0], children[b][0]
        if a not in contents or _stem(a) != _stem(b):
            return False
        if not (first.children and second.children):
            return first.children == second.children and first.ops == second.ops
        return len(contents[a] & contents[b]) >= ALIKE * len(contents[a] | contents[b])

    groups: list[list[str]] = []
    for name in children:
        if group := next((group for group in groups if is_alike(group[0], name)), None):
            group.append(name)
        else:
            groups.append([name])
    apart = [group for group in groups if len(group) < LEAST_LEAVES and not children[group[0]][0].children]
    return [group for group in groups if group not in apart] + [[name] for group in apart for name in group]


def _label(group: list[str], children: dict[str, list[_Module]], has_parent: bool) -> str:
    """Write * for all the siblings of one kind, and otherwise say which these are."""
    if len(group) == 1:
        return group[0]
    stem = _stem(group[0]) or ""
    if (stem or has_parent) and len(group) == sum(_stem(name) == stem for name in children):
        return f"{stem}*"
    numbers = sorted(int(name.removeprefix(stem)) for name in group)
    if numbers[-1] - numbers[0] < len(numbers):
        return f"{stem}[{numbers[0]}-{numbers[-1]}]"
    listed = numbers if len(numbers) < 5 else [*numbers[:2], "…", numbers[-1]]
    return f"{stem}[{','.join(map(str, listed))}]"
