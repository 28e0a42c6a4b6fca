"""Is a port still right, and if not, which module is the first to go wrong?"""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from workbench.analysis import dump_reference, layers, trials, verdict
from workbench.analysis.check_result import PortCheck
from workbench.analysis.criteria import Criteria, Metric, Tolerance
from workbench.analysis.trials import InputCheck
from workbench.backends import dumps, frameworks, variants
from workbench.backends.adapter import Adapter, Reference
from workbench.backends.function import Conversions
from workbench.backends.recording import Value
from workbench.backends.sessions import Sessions
from workbench.core import kept, tolerances
from workbench.core.check import Check, check_close
from workbench.core.errors import RunWarning, WorkbenchError
from workbench.core.host import hardware, progress
from workbench.core.result import About
from workbench.core.session import Session

IN_TRAIN_MODE = "the port is in train mode, which changes its output: call its eval()"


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
