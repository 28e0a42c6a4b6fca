"""Work, its floor, and the rules of a row."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.core import formats, roofline
from workbench.core.host.hardware import Device

CARD = roofline.Ceilings("a card", "data sheet", 1000, {"float32": 10, "bf16": 100, "fp8_e4m3": 200})
HERE = Device("cuda", "a card", facts={"cache_bytes": 1000})
WORK = wb.Work(
    [wb.OpCost("linear", "bf16", 10**11, {"w": 10**9}, 10**9), wb.OpCost("norm", "bf16", 0, {}, 3 * 10**9)],
    input_bytes=4 * 10**8,
    output_bytes=10**8,
)


def test_the_floor_has_the_inputs_and_outputs_and_the_estimate_every_activation():
    floor = WORK.floor(CARD)
    assert (floor.ms, floor.binds, floor.compute_ms, floor.unfused_ms) == (1.5, "memory", 1, 2 + 3)


def test_stages_add_their_floors():
    matmuls = wb.Work([wb.OpCost("linear", "bf16", 4 * 10**11)])
    floor = wb.Work.in_stages({"a": WORK, "b": matmuls}).floor(CARD)
    assert (floor.ms, floor.binds) == (1.5 + 4, "compute")


@pytest.mark.parametrize(
    ("dtype", "charged_as"),
    [("bf16", "bf16"), ("fp16", "float32"), ("nvfp4", "fp8_e4m3"), ("int8", "bf16"), ("float64", "float32")],
)
def test_a_format_that_the_device_lacks_is_charged_and_named(dtype, charged_as):
    floor = wb.Work([wb.OpCost("linear", dtype, 10**12)]).floor(CARD)
    assert floor.ms == 1e3 / CARD.tflops[charged_as] == CARD.floor(0, {dtype: 10**12}).ms
    assert [dtype in note and charged_as in note for note in floor.notes] == [True] * (dtype != charged_as)


sizes = st.integers(0, 10**12)
costs = st.builds(
    wb.OpCost, st.just("op"), st.sampled_from(list(formats.STORAGE)), sizes, st.dictionaries(st.text(), sizes), sizes
)


@given(st.lists(costs), sizes, st.sampled_from(["p150", "h100", "thor"]))
def test_no_work_is_dropped_on_any_card(ops, edge, card):
    work = wb.Work(ops, edge, edge)
    floor = work.floor(card)
    assert (floor.compute_ms > 0) == (work.flops > 0)
    assert floor.unfused_ms >= floor.ms
    assert (work.ops.flops.sum(), work.ops.weight_bytes.sum()) == (work.flops, work.total_bytes)


def test_a_thin_convolution_is_bound_by_its_activations():
    work = wb.count(torch.nn.Conv2d(16, 16, 1, bias=False), torch.empty(1, 16, 512, 1024))
    assert (work.total_bytes, work.floor_bytes) == (1024, 1024 + 2 * 16 * 512 * 1024 * 4)
    assert work.working_set_bytes == work.floor_bytes
    assert {"name", "op", "dtype", "flops", "weight_bytes", "activation_bytes"} <= set(work.ops)


def timing(ms, device=HERE):
    return wb.Timing([ms] * 3, device=device)


def test_a_row_from_all_three():
    row = wb.make_row(timing(3.0), WORK, wb.check_close([1.0, 2], [1.0, 2]), ceilings=CARD, name="it")
    assert (row["name"], row["status"], row["dtype"], row["rel_l2"], row["checked"]) == ("it", "ok", "bf16", 0, True)
    assert (row["x_floor"], row["floor_ms"], row["unfused_ms"], row["warnings"]) == (2, 1.5, 5, [])


@pytest.mark.parametrize(
    ("device", "check", "numerics"),
    [(HERE, wb.Check(False, "off"), "native"), (HERE, None, "emulated"), (Device("tt", "", "mock"), None, "native")],
)
def test_only_a_real_native_and_right_row_has_a_time(device, check, numerics):
    row = wb.make_row(timing(3.0, device), WORK, check, ceilings=CARD, numerics=numerics, us=3000)
    assert [row[name] for name in ("median_ms", "samples_ms", "x_floor", "us")] == [None] * 4
    assert row["floor_ms"] == 1.5


def test_a_time_is_not_divided_by_another_devices_floor():
    row = wb.make_row(timing(3.0), WORK, ceilings="h100")
    assert (row["median_ms"], row["floor_device"], row["x_floor"]) == (3, "NVIDIA H100 SXM", None)


def test_warnings_have_a_kind_that_survives_a_worker():
    work = wb.Work(WORK.costs, uncounted=["fft"])
    warnings = pickle.loads(pickle.dumps(wb.make_row(timing(0.1), work, ceilings=CARD)["warnings"]))
    assert [warning.kind for warning in warnings] == ["loose_floor", "under_floor"]
    assert "fft" in warnings[0]


def test_the_default_ceilings_are_those_of_the_session_that_was_timed(tmp_path):
    run = wb.start_run("study", values={"out": tmp_path, "device": "cpu"})
    module, x = torch.nn.Linear(8, 8).half(), torch.ones(2, 8).half()
    timed = wb.time_replays(run.open_session().capture(module, x), 1, 3)
    row = run.add_measurement(timed, wb.count(module, x))
    assert (row["floor_device"], row["floor_source"], row["dtype"]) == (run.device.name, "measured", "fp16")
    assert row["x_floor"] == pytest.approx(row["median_ms"] / row["floor_ms"])
    for frame in (run.table(), wb.load_runs(tmp_path)):
        assert wb.plots.time_against_floor(frame).axes[0].lines[0].get_xdata() == [row["floor_ms"]]
    run.finish("done")
