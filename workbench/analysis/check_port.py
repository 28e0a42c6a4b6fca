"""Is a port still right, and if not, which module is the first to go wrong?"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from workbench.analysis import dump_reference, layers, trials, verdict
from workbench.analysis.criteria import Criteria, Metric, Tolerance
from workbench.analysis.trials import InputCheck
from workbench.backends import dumps, frameworks, variants
from workbench.backends.adapter import ROOT, Adapter, Reference
from workbench.backends.function import Conversions
from workbench.backends.recording import Value
from workbench.backends.sessions import Sessions
from workbench.core import kept, tolerances, wording
from workbench.core.check import Check, check_close
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.host import hardware, progress
from workbench.core.record import Row
from workbench.core.result import About, Result
from workbench.core.rows import make_row
from workbench.core.session import Session

if TYPE_CHECKING:
    from workbench.core.display import Table

OUTPUT_COLUMNS = ("output", "status", "rel_l2", "limit", "max_abs", "pcc", "cosine", "flipped", "reason")
LAYER_COLUMNS = ("tap", "module", "type", "status", "rel_l2", "local_rel_l2", "limit", "port", "reason")
INPUT_COLUMNS = ("input", "made_up", "status", "rel_l2", "max_abs", "pcc", "reason")
SHOWN_LAYERS = 8
IN_TRAIN_MODE = "the port is in train mode, which changes its output: call its eval()"


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class PortCheck(Result):
    """It is true only if its `verdict` is "right"."""

    labels: Row  # the variant that was tested, its format, and whether that was emulated
    check: Check | None  # of the outputs and the layers together; None where nothing was compared
    output_checks: Mapping[str, Check] = dataclasses.field(default_factory=dict)
    layer_rows: list[Row] = dataclasses.field(default_factory=list)
    input_rows: list[Row] = dataclasses.field(default_factory=list)
    decided_on: str = trials.EXAMPLE  # the input whose outputs are reported
    answers: kept.Outputs | None = None  # the port's outputs, which a run keeps
    why_unchecked: str = "it gives no output to compare"

    @property
    def verdict(self) -> str:
        """One of "right", "wrong", "undecided" and "not checked"."""
        if self.check is None:
            return "not checked"
        return "right" if self.check.passed else self.check.status

    @property
    def reason(self) -> str:
        """Why it is not right; empty if it is."""
        return self.why_unchecked if self.check is None else self.check.reason

    @property
    def first_bad(self) -> str | None:
        """The path of the first module whose error its format does not explain. In the model's own code, the tap."""
        bad = self._blamed_row or {}
        return self._first_bad_tap if bad.get("module") in (None, ROOT) else bad["module"]

    @property
    def _blamed_row(self) -> Row | None:
        return layers.first_bad(self.layer_rows) or next((row for row in self.layer_rows if "lost" in row), None)

    @property
    def _first_bad_tap(self) -> str | None:
        bad = self._blamed_row
        return bad and bad.get("blamed", bad["tap"])  # type: ignore[return-value]

    @property
    def outputs(self) -> "Table":
        """A DataFrame with a row for each output."""
        rows = []
        for name, check in self.output_checks.items():
            fields = {"output": name or "output", "status": check.status, "reason": check.reason or None}
            rows.append(fields | check.row() | {"limit": check.limit})
        return _frame(rows, OUTPUT_COLUMNS)

    @property
    def inputs(self) -> "Table":
        """A DataFrame with a row for each input that was compared, with its worst output."""
        return _frame(self.input_rows, INPUT_COLUMNS)

    @property
    def layers(self) -> "Table":
        """A DataFrame with a row for each tap, in execution order."""
        return _frame(self.layer_rows, LAYER_COLUMNS)

    def assert_right(self) -> None:
        """Fail a test, with the finding as its message, unless the verdict is "right"."""
        __tracebackhide__ = True
        if not self:
            raise AssertionError(self.sentence())

    def __bool__(self) -> bool:
        return self.verdict == "right"

    def sentence(self) -> str:
        modes = [note for note in self.warnings if RunWarning.kind_of(note) == "train_mode"]
        return " ".join([self._finding(), *(f"{note[0].upper()}{note[1:]}." for note in modes)])

    def _finding(self) -> str:
        subject = self.about.model
        where = f"in {wording.format_of(self.labels)}"
        where += " (emulated)" if self.labels["numerics"] == "emulated" else ""
        if self.check is None:
            return f"{subject} was not checked {where}: {self.why_unchecked}."
        if self.decided_on != trials.EXAMPLE and not self.check.passed:
            where += f", on {self.decided_on}"
        if self.check.undecided:
            return f"{subject} is undecided {where}: {self.check.reason}."
        if bad := layers.first_bad(self.layer_rows):
            blame = _blame(bad, self.labels["dtype"])
            return " ".join(
                filter(
                    None, [f"{subject} is wrong {where}: {blame}.", _why(bad), self._first_token(), self._failures()]
                )
            )
        if not self.check.passed:
            return " ".join(filter(None, [f"{subject} is wrong {where}: {self.check.reason}.", self._failures()]))
        return f"{subject} is right {where}{self._error()}. {self._layers()}".strip()

    def _first_token(self) -> str:
        first = self.check.first_difference if self.check is not None else None
        return f"Its integers first differ at {list(first)}, and not by a near tie." if first else ""

    def _failures(self) -> str:
        failed = sum(row.get("status") == "wrong" for row in self.input_rows)
        if not failed or len(self.input_rows) == 1:
            return ""
        return f"Its outputs are wrong on {failed:,} of the {len(self.input_rows):,} inputs that were compared."

    def _error(self) -> str:
        assert self.check is not None
        made_up = sum(row["made_up"] for row in self.input_rows)
        given = len(self.input_rows) - made_up
        inputs = f", at worst over {given:,} inputs" if given > 1 else ", on the one input that was compared"
        if made_up:
            inputs = f", and it holds on {wording.plural(made_up, 'more input')} made from the example"
        if self.check.rel_l2 is not None:
            limit = f", within a limit of {wording.share(self.check.limit)}" if self.check.limit else ""
            return f": its output's error is {wording.share(self.check.rel_l2)}{limit}{inputs}"
        first = f", from {list(self.check.first_difference)} on" if self.check.first_difference else ""
        is_tied = any(RunWarning.kind_of(note) == "near_tie" for note in self.warnings)
        if self.check.flipped is not None:
            cause = ", by a near tie" if is_tied else ", which no near tie was shown to cause"
            return f": {self.check.flipped:.2%} of its integer outputs differ{first and first + cause}{inputs}"
        if is_tied:
            return f": its outputs differ only by a near tie{first}{inputs}"
        return f": its outputs pass{inputs}"

    def _layers(self) -> str:
        compared = [row for row in self.layer_rows if row["status"] != "skipped"]
        if not compared:
            return "No layer could be compared." if self.layer_rows else ""
        format_ = wording.format_of(self.labels)
        text = f"All {wording.plural(len(compared), 'layer')} are within {format_}'s rounding error"
        if tolerated := sum("tolerated" in row for row in compared):
            text = f"In {tolerated:,} of {wording.plural(len(compared), 'layer')}, the error is over {format_}'s own"
        folded = sum("moved_to" in row for row in self.layer_rows)
        if folded:
            text += f"; the port folds {folded:,} more into later ones"
        if left_out := len(self.layer_rows) - len(compared) - folded:
            text += f"; the port has no value for {left_out:,} more"
        return f"{text}."

    def table(self) -> "Table | None":
        """Return the wrong layers, and then those nearest to their limit; with no layers, the outputs."""
        from workbench.core import display

        worst = worst_layers(self.layer_rows)
        return display.table(self.outputs) if worst is None and self.output_checks else worst

    def rows(self) -> list[Row]:
        own = make_row(check=self.check, keep=self.answers, warnings=list(self.warnings), **self.labels)
        return [own | {"role": "checked"}, *self.layer_rows]

    def columns(self) -> Row:
        return self.rows()[0] | {"verdict": self.verdict, "first_bad": self.first_bad}

    def summary(self) -> Row:
        bad = layers.first_bad(self.layer_rows) or {}
        blame = {"first_bad_module": bad.get("module"), "first_bad_node": bad.get("port")}
        return {
            "verdict": self.verdict,
            "inputs_compared": len(self.input_rows),
            "first_bad_tap": self._first_bad_tap,
        } | blame


def worst_layers(rows: list[Row]) -> "Table | None":
    from workbench.core import display

    def badness(row: Row) -> tuple[bool, float]:
        return row["status"] in ("wrong", "undecided"), (row.get("local_rel_l2") or 0) / (row.get("limit") or 1)

    worst = sorted((row for row in rows if any(badness(row))), key=badness, reverse=True)
    return display.table(worst[:SHOWN_LAYERS], "tap", "type", *LAYER_COLUMNS[3:]) if worst else None


def _frame(rows: list[Row], columns: tuple[str, ...]) -> "Table":
    """Build a DataFrame that has those columns first, even if it has no rows."""
    from workbench.core.display import Table

    return Table(rows, columns=list(dict.fromkeys([*columns, *(name for row in rows for name in row)])))


def _blame(bad: Row, dtype: str) -> str:
    module = bad.get("module")
    named = f"{module} ({bad['type']})" if bad.get("type") else module
    if module == ROOT:
        named = "the model's own code"
    tap = bad.get("blamed", bad["tap"])
    text = f"the first bad module is {named}"
    if module is None and bad.get("covers"):
        text = f"the fault is in the span from {bad['covers'][0]} to {bad['covers'][-1]}"
    elif tap == ROOT:
        text = "the first bad tap is the output, which the model's own code computes"
    elif module != tap:
        text = f"the first bad tap is {tap}, which {named} computes"
    if bad.get("port") and bad["port"] != bad["tap"]:
        start = {None: "up to", bad["port"]: "at"}.get(bad.get("port_from"), f"after {bad.get('port_from')} and up to")
        text += f"; in the port, {start} {bad['port']}"
    return text if bad.get("judged_in") in (None, dtype) else f"{text}, judged in {bad['judged_in']}"


def _why(bad: Row) -> str:
    has_more = bad.get("covers") and bad.get("module")
    covers = f"; it may be in {wording.some(bad['covers'], 3)}, for which the port has no value" if has_more else ""
    return f"There, {bad['reason']}{covers}."


def check_port(
    model: Any,
    port: Any,
    inputs: Any = None,
    *,
    data: Iterable[Any] | None = None,
    device: Any = None,
    session: Session | None = None,
    framework: str | None = None,
    dtype: Any = None,
    policy: Any = None,
    tolerance: Tolerance = None,
    pcc: float | None = None,
    metric: Metric | None = None,
    tap_names: Any = None,
    to_device: Callable[..., Any] | None = None,
    from_device: Callable[[Any], Any] | None = None,
    fidelity: Any = None,
    slack: float = 1,
    name: str | None = None,
) -> PortCheck:
    """Compare a port with its model, output by output and layer by layer, and name the first bad module.

    >>> result = wb.check_port(model, port, x)
    >>> result.verdict, result.first_bad
    >>> result.assert_right()  # in a test

    model: the reference. It is a torch module or a method of one, which is run in float32 and in eval mode, a function,
        or the path of an ONNX file. It may also be a dump.
    port: any of those; or a dump of taps, as a dict or the path of an .npz, .pt or .safetensors file; or None, to
        test the model itself in `dtype`.
    inputs: a tensor, a tuple, or a dict of keyword arguments.
    data: any iterable of such inputs, all of which are compared. Without it, a few are made from `inputs`. For a model
        with state they are consecutive ticks.
    device: a name such as "cuda:1", or an open ttnn device. By default the port runs where it is.
    session: an open `wb.Session`, in place of `device`. It stays open.
    framework: that of a function, where the tensors and packages that it uses do not tell.
    dtype, policy: the number format to put the port in, or a format for each weight. By default it keeps its own.
    tolerance: the outputs' relative L2 error beyond which it is wrong. By default it is what the format explains.
        A dict gives one for each output that it names. This, `pcc` or `metric` decides alone.
    pcc: the least Pearson correlation of each output, as in Tenstorrent's tests.
    metric: `metric(port's outputs, reference's)`, which returns whether they pass, or an error to hold to `tolerance`.
    tap_names: hints, as the reference's name for a module or a tap of the port. Values are paired without them.
    to_device, from_device: for a function with layouts of its own. `to_device(*inputs)` returns what it takes, and
        `from_device(output)` what the model returns. Neither is timed.
    fidelity: Tenstorrent's math fidelity, such as "LoFi", for a dump or an emulation. A ttnn port's ops tell theirs.
    slack: multiplies each limit that the format gives, for a port whose kernels round more than an emulation does.
    name: what to call the port.
    """
    options = variants.Options.parse(
        dtype, policy, tap_names, conversions=Conversions(to_device, from_device), fidelity=fidelity
    )
    criteria = Criteria(tolerance, pcc, metric, options.policy.tolerance if options.policy else None, slack)
    model, port = frameworks.runnable(model), frameworks.runnable(port)
    name = name or ("The dump" if isinstance(port, Mapping) else frameworks.title(model if port is None else port))
    if not (port is None or isinstance(port, str | os.PathLike | Mapping)):
        variants.require_callable(port, "port")
    if (variants.is_dump(model) or variants.is_dump(port)) and data is not None:
        raise WorkbenchError("a dump holds one run, so it takes inputs, and not data")
    if variants.is_dump(model) and variants.is_dump(port):
        stored = dump_reference.Stored(model)
        values = dump_reference.values_of_dump(stored, port, options.tap_names or {})
        stated = options.policy.block_matrices or options.policy.others if options.policy else options.dtype
        dtype = stated or dumps.narrowest_format({str(i): value.data for i, value in enumerate(values)})
        about = About(name, hardware.NO_DEVICE, dtype)
        return _against_dump(stored, values, about, criteria, options.fidelity, is_guessed=not stated)
    if variants.is_dump(model):
        inputs = variants.inputs_in(model) if inputs is None else inputs
        with Sessions.of(port, inputs, device, session, framework) as sessions:
            stored = dump_reference.Stored(model)
            tested = variants.as_port(port, inputs, sessions, options)
            about = About(name, sessions.main.device, tested.dtype)
            values = dump_reference.values_of_run(stored, tested)
            return _against_dump(stored, values, about, criteria, options.fidelity or tested.fidelity)
    if variants.is_dump(port) and inputs is None and frameworks.has_module(model):
        inputs = variants.inputs_in(port)
    label = trials.EXAMPLE if inputs is not None or data is None else "data[0]"
    inputs, rest = trials.split_first(model, inputs, data)

    runs = model if port is None or variants.is_dump(port) else port
    with contextlib.ExitStack() as stack:
        sessions = stack.enter_context(Sessions.of(runs, inputs, device, session, framework))
        stage = stack.enter_context(progress.stages("checking", 3))
        stage("copying")
        reference = variants.reference_of(model, inputs, sessions, stays=True)
        expected = reference.outputs()
        if reference.has_state:
            reference.require_weights_read()
        if variants.is_dump(port):
            reference, tested = variants.with_dump(reference, port, options)
            expected = reference.outputs()
        else:
            tested = variants.tested_against(
                reference, None if frameworks.same(model, port) else port, sessions, options
            )

        stage("outputs")
        found = tested.outputs()
        trace = None if tested.replays_eagerly or tested.draws_noise else tested.capture()
        if trace is not None:
            found = tested.outputs(trace)
            trace.release()
        first = InputCheck(
            label, verdict.compare_outputs(found, expected, reference, tested, criteria), (reference, tested)
        )
        if tested is reference and first.passed:  # against itself it can fail, as by NaN, and not pass
            first.checks = {}
        answers = kept.take(found, tested.dtype) if found else None
        del found, expected
        if not first.checks and tested.has_values and tested is not reference and port is not None:
            first.checks = {"": Check(False, "it gives no output to compare: return its tensors", undecided=True)}
        trials.note_on(first, reference, tested)
        tried = [first, *_further(first, reference, tested, rest, criteria)]

        stage("layers")
        has_failed = not first.passed
        deciding = trials.settle(tried, criteria, reference.draws_noise)
        if rest is None and len(tried) == 1 and has_failed and first.passed:  # by a near tie, so it may yet be wrong
            tried += _further(first, reference, tested, None, criteria)
            deciding = trials.settle(tried, criteria, reference.draws_noise)
        reported = deciding
        if deciding.passed and not layers.first_bad(deciding.layer_rows):
            reported = max((trial for trial in tried if not trial.is_made_up), key=lambda trial: trial.error)
        if (not deciding.passed or layers.first_bad(deciding.layer_rows)) and _mode_matters(tested):
            tested.notes.append(RunWarning("train_mode", IN_TRAIN_MODE))
        check = reported.check if trace is None else verdict.with_replay(reported.check, trace)
        return PortCheck(
            about=About(name, sessions.main.device, tested.dtype),
            warnings=list(dict.fromkeys([*sessions.notes, *reference.notes, *tested.notes])),
            labels=tested.labels,
            check=layers.with_taps(check, deciding.layer_rows),
            output_checks=reported.checks,
            layer_rows=deciding.layer_rows,
            input_rows=[trial.row() for trial in tried if trial.checks],
            decided_on=reported.label,
            answers=answers,
            why_unchecked=_why_unchecked(reference, tested),
        )


def _further(
    first: InputCheck, reference: Reference, tested: Adapter, data: Iterator[tuple[int, Any]] | None, criteria: Criteria
) -> Iterable[InputCheck]:
    """Try the rest of the data, or else inputs that are made from the example; and then each free axis."""
    if not first.checks or not (tested.runs_here and tested.has_values) or tested is reference:
        return ()
    if data is not None:
        tried = list(trials.on_data(reference, tested, data, criteria))
    else:
        tried = list(trials.on_made_up(reference, tested, criteria)) if first.passed else []
    if first.passed and all(trial.passed for trial in tried) and (tried or data is None):
        tried += trials.on_other_sizes(reference, tested, criteria)
    return tried


def _mode_matters(tested: Adapter) -> bool:
    in_eval_mode = tested.outputs_in_eval_mode()
    if not in_eval_mode:
        return False
    return not check_close(tested.outputs(), in_eval_mode, tolerances.of(tested.dtype).matmul)


def _against_dump(
    stored: dump_reference.Stored,
    values: list[Value],
    about: About,
    criteria: Criteria,
    fidelity: str | None,
    is_guessed: bool = False,
) -> PortCheck:
    dtype = str(about.dtype)
    usual = max(tolerances.of(dtype).output, tolerances.LOFI if fidelity == "LoFi" else 0) * criteria.slack
    checks, rows = dump_reference.compare(stored, values, criteria.bound or usual, criteria)
    notes = []
    if rows:
        text = "with no model, only each tap's chained error is known, which hides a small fault"
        notes.append(RunWarning("no_taps", text))
    if not stored.is_ordered:
        notes.append(RunWarning("no_taps", "safetensors files keep no order, so no tap can be named as the first"))
    trial = InputCheck("the dump", checks, None, layer_rows=rows)
    if not trial.agrees and is_guessed and not criteria.are_stated:
        coarser, coarser_rows = dump_reference.compare(stored, values, tolerances.DEFAULT, criteria)
        if all(coarser.values()) and not layers.first_bad(coarser_rows):
            trials.leave_undecided(trial, f"its format was guessed as {dtype}, and bf16 would pass: give dtype")
    return PortCheck(
        about=about,
        warnings=list(notes),
        labels={"variant": "the port", "dtype": dtype, "numerics": "native"},
        check=layers.with_taps(trial.check, rows),
        output_checks=checks,
        layer_rows=rows,
        input_rows=[trial.row()],
    )


def _why_unchecked(reference: Reference, tested: Adapter) -> str:
    if not tested.has_values:
        return "the mock computes no values, so nothing was compared"
    if tested is reference:
        return "it is its own reference, so give a port, or a smaller dtype"
    return PortCheck.why_unchecked
