"""Running your_model in the test's own process: a kernel for each case would take minutes in all."""

import contextlib
import dataclasses
import json
import sys
import types

from support import ROOT, Result, defaults

import workbench as wb
from workbench.studies import your_model
from workbench.studies.your_model import verdict


def offer(**factories):
    """The parameters that name these factories."""
    module = types.ModuleType("offered")
    vars(module).update(factories)
    sys.modules["offered"] = module
    return {name: f"offered:{name}" for name in factories}


def settings(out, params):
    factories = {name: value for name, value in params.items() if callable(value)}
    return defaults("your_model", out=out, device="cpu", reps=8, warmup=1) | params | offer(**factories)


def run_notebook(out, **params):
    """The record that the notebook's cells leave. `model` and `port` may be functions."""
    notebook = json.loads((ROOT / "notebooks/your_model.ipynb").read_text())
    namespace = settings(out, params)
    try:
        with contextlib.suppress(SystemExit):
            for cell in notebook["cells"]:
                if cell["cell_type"] == "code" and not cell["metadata"].get("tags"):
                    exec("".join(cell["source"]), namespace)
    except wb.WorkbenchError as error:
        if "rows failed" not in str(error):
            raise
    finally:
        if "run" in namespace:
            namespace["run"].abandon()
    return Result(0, "", "", out).record


@dataclasses.dataclass
class Verdict:
    output: wb.Check  # of the outputs alone
    taps: list
    notes: set

    @property
    def right(self):
        return verdict.with_taps(self.output, self.taps).passed

    @property
    def blamed(self):
        return (verdict.first_bad(self.taps) or {}).get("tap")

    @property
    def compared(self):
        return [row["tap"] for row in self.taps if row["status"] != "skipped"]

    @property
    def moved(self):
        return [row["tap"] for row in self.taps if "moved_to" in row]


def judge(out, model, port=None, **params):
    """The notebook's checks, with nothing timed or drawn."""
    run = wb.start_run("your_model", your_model.Params, settings(out, {"model": model, "port": port, **params}))
    try:
        job = your_model.prepare(run)
        reference, tested = your_model.load_sides(job)
        outputs = tested.outputs(tested.capture())
        check = your_model.check_outputs(outputs, reference.outputs(), reference, tested, job.tolerance)
        taps = your_model.compare_taps(reference, tested)
        return Verdict(check, taps, {note.kind for note in tested.notes})
    finally:
        run.close()
        run.record["status"] = "ok"  # so that no report is written at exit
