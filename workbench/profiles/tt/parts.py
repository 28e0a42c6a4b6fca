"""Which of a profile's ops are shown: one window between signposts, one replay of each trace, and devices merged."""

import collections
import dataclasses
import difflib
import re
import statistics
from collections.abc import Hashable, Sequence

from workbench.core import display, op_classes, wording
from workbench.core.errors import RunWarning, WorkbenchError, nearest
from workbench.profiles import passes
from workbench.profiles.passes import EVERY
from workbench.profiles.tt.ops_csv import Op, Profile

AUTO = "auto"
WHOLE = "none"  # as `signposts`
ENDING = re.compile(r"(?<![a-z])(end|stop|finish|done)", re.I)
# The devices of a collective wait for one another, so the slowest one's time is mostly waiting.
AVERAGED = re.compile("AllGather|ReduceScatter|AllReduce")
LEFT_OUT = {
    "corrupt": "corrupt (a time that is no positive number, a clock that jumped, or a damaged line)",
    "untimed": "without a device time (the profiler's buffer may have been full)",
    "host": "run on the host",
    "summed": "summed by a spreadsheet",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Part:
    """Each op has a time. The first of the part, and of each replay, has no gap: that is the host's wait."""

    ops: list[Op]
    description: str
    warnings: list[RunWarning]
    left_out: dict[str, int] = dataclasses.field(default_factory=dict)  # ops, by their fault
    passes_ms: tuple[float, ...] = ()  # of the file's passes with the same ops

    @property
    def device_ms(self) -> float:
        return _ms(self.ops)

    def __repr__(self) -> str:
        return f"{wording.plural(len(self.ops), 'op')}: {self.description}"

    def _repr_html_(self) -> str:
        return display.Note(f"This report shows {self!r}.")._repr_html_()


def select(
    profile: Profile,
    signposts: Sequence[str] = (AUTO,),
    window: int | None = None,
    trace: str | None = None,
    replay: str = AUTO,
) -> Part:
    """`signposts` is a start, a start and an end, or one of `auto` and `none`. By default the window is a warm one."""
    windows, words, caveats = _windows(profile, list(signposts))
    ops, words = _one_of(windows, words, window)
    if replay == AUTO and trace is None and list(signposts) == [WHOLE]:
        replay = EVERY
    ops, replay_words = _replays(ops, trace, replay)
    part = _part(ops, [words, *replay_words])
    like = [other for other in alternatives(profile) if _codes(other) == _codes(part)]
    passes_ms = tuple(other.device_ms for other in like) if len(like) > 1 else ()
    part = dataclasses.replace(part, warnings=profile.warnings + caveats + part.warnings, passes_ms=passes_ms)
    if not part.ops:
        raise WorkbenchError(f"{profile.path} has no timed op in {part.description}: signposts=none takes every op")
    return part


def alternatives(profile: Profile) -> list[Part]:
    """The parts that might be one pass of a model: each trace replay, or else each of the usual windows."""
    parts = [_part(ops, [f"replay {replay} of trace {trace}"]) for (trace, replay), ops in _group(profile.ops).items()]
    if not any(part.ops for part in parts):
        windows, words, _ = _windows(profile, [AUTO])
        parts = [_part(ops, [words]) for ops in windows]
    return [part for part in parts if part.ops]


def _ms(ops: Sequence[Op]) -> float:
    return sum(op.device_ns for op in ops) / 1e6


def _codes(part: Part) -> list[str]:
    return [op.program.code for op in part.ops]


def _windows(profile: Profile, signposts: list[str]) -> tuple[Sequence[Sequence[Op]], str, list[RunWarning]]:
    is_auto = signposts == [AUTO]
    if is_auto:
        signposts = _usual_signposts(profile)
    if signposts == [WHOLE]:
        windows, words = [profile.ops], "the whole file"
    else:
        start, end = _named(profile, signposts)
        windows = _between(profile, start, end)
        words = f"the ops between {start} and {end}" if end else f"the ops after {start}"
        if not windows:
            raise WorkbenchError(f"{profile.path} has no {end} after {start}: give the start first, and then the end")
    if is_auto and len(windows) == 1 and not any(op.replay for op in windows[0]):
        runs = passes.repeats([op for op in windows[0] if op.fault != "summed"], _signature, _sets_up, _span_us)
        if len(runs) > 1:
            words = "the ops that repeat" if signposts == [WHOLE] else f"{words}, which repeat"
            return runs, words, [passes.unmarked(len(runs), f"signposts={','.join(signposts)}")]
    return windows, words, []


def _signature(op: Op) -> Hashable:
    return op.device, op.program.code, op.program.inputs


def _sets_up(op: Op) -> bool:
    return op.fault == "host" or passes.is_setup(op.program.code, op_classes.class_of(op.program.code))


def _span_us(ops: Sequence[Op]) -> float:
    return sum(op.device_ns + max(op.gap_ns, 0) for op in ops) / 1e3


def _one_of(windows: Sequence[Sequence[Op]], words: str, number: int | None) -> tuple[list[Op], str]:
    """Where no window repeats an earlier one, they are different parts of a model, and the first is taken."""
    if number is not None and not 1 <= number <= len(windows):
        raise WorkbenchError(f"window={number} does not exist: {words} make {wording.plural(len(windows), 'window')}")
    if len(windows) == 1:
        return list(windows[0]), words
    timed = [_part(ops, []).ops for ops in windows]
    if number is None:
        signatures = [[(op.program.code, op.program.inputs) for op in ops] for ops in timed]
        found = [passes.Pass(own, 1e3 * _ms(ops), _span_us(ops)) for own, ops in zip(signatures, timed, strict=True)]
        number = (passes.warm(found) or 0) + 1
    times = ", ".join([wording.figure(_ms(ops)) for ops in timed[:8]] + ["..."] * (len(timed) > 8))
    return list(windows[number - 1]), f"{words} (window {number} of {len(windows)}, which take {times} ms)"


def around(profile: Profile, name: str) -> list[str]:
    """Return the signpost of that name, or one that has it in its own, and the signpost that follows it."""
    names = [post.name for post in profile.signposts]
    found = [known for known in names if name.lower() == known.lower()]
    found = found or [known for known in names if name.lower() in known.lower()]
    if not found:
        hint = nearest(name, names) if names else "give a window's number, or all"
        raise WorkbenchError(f"step={name} is no signpost of {profile.path}: {hint}")
    later = list(dict.fromkeys(names[names.index(found[0]) + 1 :]))
    closing = [other for other in later if other != found[0] and _stem(other) == _stem(found[0])]
    return [found[0], *(closing or [other for other in later[:1] if other != found[0]])[:1]]


def _usual_signposts(profile: Profile) -> list[str]:
    """What follows the last signpost; or, if that one closes a window, the window that it closes."""
    if not profile.signposts:
        return [WHOLE]
    last = profile.signposts[-1]
    latest_first = dict.fromkeys(post.name for post in reversed(profile.signposts))
    others = [name for name in latest_first if name != last.name]
    choices = []
    if others and (ENDING.search(last.name) or not _ms(profile.ops[last.position :])):
        start = max(others, key=lambda name: difflib.SequenceMatcher(a=_stem(name), b=_stem(last.name)).ratio())
        choices.append((start, last.name))
    for start, end in [*choices, (last.name, None)]:
        windows = _between(profile, start, end)
        if windows and _ms(windows[0]):
            return [start, end] if end else [start]
    return [WHOLE]


def _stem(signpost: str) -> str:
    return re.sub(r"start(ed)?|begin|end(ed)?|stop(ped)?|finish(ed)?|done|[\W_]", "", signpost.lower())


def _named(profile: Profile, signposts: list[str]) -> tuple[str, str | None]:
    known = list(dict.fromkeys(post.name for post in profile.signposts))
    if not known:
        raise WorkbenchError(f"{profile.path} has no signposts: leave signposts out")
    if len(signposts) == 1 and signposts[0] not in known:  # a name may itself hold a comma or a space
        text = signposts[0]
        signposts = [name.strip(" '\"[]") for name in text.split(",")]
        if "," not in text and set(text.split()) <= set(known):
            signposts = text.split()
    if len(signposts) > 2:
        raise WorkbenchError("signposts takes a start and an end: quote a name that has spaces in it")
    for name in signposts:
        if name not in known:
            raise WorkbenchError(f"{profile.path} has no signpost {name!r}: {nearest(name, known)}")
    return signposts[0], signposts[1] if len(signposts) == 2 else None


def _between(profile: Profile, start: str, end: str | None) -> list[list[Op]]:
    """Each run of ops from a `start` to the next `end`. With no end, it runs to the next start or the file's end."""
    windows = []
    opened = None
    for post in profile.signposts:
        if opened is not None and post.name == (end or start):
            windows.append(profile.ops[opened : post.position])
            opened = None
        if opened is None and post.name == start:
            opened = post.position
    if opened is not None and end is None:
        windows.append(profile.ops[opened:])
    return windows


def _group(ops: Sequence[Op]) -> dict[tuple[str, str], list[Op]]:
    replays = collections.defaultdict(list)
    for op in ops:
        if op.replay:
            replays[op.trace, op.replay].append(op)
    return replays


def _replays(ops: list[Op], trace: str | None, replay: str) -> tuple[list[Op], list[str]]:
    groups = _group(ops)
    if not groups:
        if trace is not None or replay not in (AUTO, EVERY):
            raise WorkbenchError("these ops hold no trace replay: leave trace and replay out")
        return ops, []
    traces = list(dict.fromkeys(name for name, _ in groups))
    if trace is not None and trace not in traces:
        raise WorkbenchError(f"trace={trace} is not among these ops: choose from {wording.some(traces, 20)}")
    if replay == EVERY:
        kept = [op for op in ops if trace is None or (op.replay and op.trace == trace)]
        return kept, [f"{wording.plural(len(_group(kept)), 'trace replay')} added up"]

    kept = []
    words = []
    for name in traces if trace is None else [trace]:
        own = {number: group for (owner, number), group in groups.items() if owner == name}
        chosen = replay
        if replay == AUTO:  # the last whole one: a full buffer drops the times of later ops
            chosen = max(reversed(own), key=lambda number: sum(not op.fault for op in own[number]))
        if chosen not in own:
            raise WorkbenchError(f"trace {name} has no replay {replay}: choose from {wording.some(own, 20)}, or all")
        kept += own[chosen]
        words.append(f"replay {chosen} of trace {name} (it has {len(own)})")
    if outside := sum(not op.replay and not op.fault for op in ops):
        words.append(f"without the {wording.plural(outside, 'op')} outside any trace")
    lines = {op.line for op in kept}
    return [op for op in ops if op.line in lines], words


def _part(ops: Sequence[Op], words: list[str]) -> Part:
    warnings = []
    for fault, phrase in LEFT_OUT.items():
        if faulty := [f"line {op.line} ({op.program.code})" for op in ops if op.fault == fault]:
            text = f"the times leave out {wording.plural(len(faulty), 'row')}, {phrase}: {wording.some(faulty)}"
            warnings.append(RunWarning("left_out", text))

    devices = {op.device for op in ops if op.fault in (None, "untimed")}
    copies = _across_devices([op for op in ops if op.fault != "host" and op.device in devices])
    if len(devices) > 1:
        words = [*words, f"{len(devices)} devices merged (the slowest for each op, and the mean for a collective)"]
        if uneven := [same[0].program.code for same in copies if len(same) < len(devices)]:
            text = f"not every device ran {wording.some(uneven)}, so the total is not that of any one device"
            warnings.append(RunWarning("profile", text))

    merged: list[Op] = []
    before = None
    for same in copies:
        timed = [op for op in same if not op.fault]
        if not timed:
            before = None  # the next op's gap would span this one
            continue
        op = max(timed, key=lambda op: op.device_ns)
        if len(timed) > 1 and AVERAGED.search(op.program.code):
            op = dataclasses.replace(op, device_ns=statistics.fmean(op.device_ns for op in timed))
        if before != (op.trace, op.replay) or op.gap_ns < 0:
            op = dataclasses.replace(op, gap_ns=0.0)
        before = (op.trace, op.replay)
        merged.append(op)
    left_out = collections.Counter(op.fault for op in ops if op.fault and op.fault != "summed")
    return Part(merged, "; ".join(words), warnings, dict(left_out))


def _across_devices(ops: Sequence[Op]) -> list[list[Op]]:
    """The nth op of one name on each device is one op of the model."""
    seen: collections.Counter[tuple[str, str]] = collections.Counter()
    copies = collections.defaultdict(list)
    for op in ops:
        seen[op.device, op.program.code] += 1
        copies[op.program.code, seen[op.device, op.program.code]].append(op)
    return list(copies.values())
