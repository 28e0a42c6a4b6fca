"""A port's trace against its upload plan."""

import pytest
import torch
from support import defaults, in_subprocess, needs_ttnn

import workbench as wb
from workbench.studies import denoise, upload_check

PLANNED = wb.Work([wb.OpCost("linear", "bf16", 1, {"w": 2 * 64 * 64})] * 4)


@pytest.mark.parametrize(
    ("shape", "dtype", "found"),
    [
        ((64, 64), torch.bfloat16, None),
        ((64, 64), torch.float32, "at least 16.4 kB"),
        ((64, 32), torch.bfloat16, "at most 4.1 kB"),
    ],
)
def test_other_bytes_than_the_plan_says(shape, dtype, found):
    w = torch.ones(shape, dtype=dtype)
    with wb.open_session("cpu") as session:
        trace = session.capture(lambda x: [x @ w.bfloat16() for _ in range(4)], torch.ones(3, 64).bfloat16())
        warning = upload_check.against_plan(trace, PLANNED)
    assert warning is None if found is None else (warning.kind, found in warning) == ("plan_differs", True)


def builtin(device, out):
    found = []
    for layout in ("per_stage", "single"):
        values = defaults("denoise", size="tiny", device=device, out=out, trace_layout=layout)
        run = wb.start_run("denoise", denoise.Params, values)
        session = run.open_session()
        bench = denoise.Bench(denoise.prepare(run).on(session), session)
        found.append(upload_check.against_plan(bench.trace, bench.timed_work))
        run.close()
    return found


@pytest.mark.slow
def test_the_built_in_port_keeps_its_plan(tmp_path):
    assert builtin("cpu", tmp_path) == [None, None]
    needs_ttnn()
    assert in_subprocess(lambda: builtin("tt-mock", tmp_path)) == [None, None]
