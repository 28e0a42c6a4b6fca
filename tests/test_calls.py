"""The calls, on live objects: no run, no folder and no factory."""

import copy
import pickle

import numpy as np
import pytest
import torch
from support import in_subprocess, needs_ttnn
from torch import nn

import workbench as wb
from workbench.backends.torch.ops import EmulatingOps
from workbench.core import formats, session

pytestmark = pytest.mark.filterwarnings("ignore")
QUICK = {"warmup": 1, "reps": 8}
FLOPS = 2 * 8 * (64 * 256 + 256 * 32)


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = set(session.open_sessions)
    yield
    assert set(session.open_sessions) <= before


@pytest.fixture
def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 32))


@pytest.fixture
def x():
    return torch.randn(8, 64, generator=torch.Generator().manual_seed(1))


def faulty(net):
    port = copy.deepcopy(net)
    port[2].eps = 0.1
    return port


def test_measure_gives_time_work_and_floor_and_writes_nothing(net, x, tmp_path):
    result = wb.measure(net, x, **QUICK)
    assert (len(result.timing.samples_ms), result.work.flops, result.about.dtype) == (8, FLOPS, "float32")
    assert result.x_floor == pytest.approx(result.timing.median_ms / result.floor.ms)
    assert "Sequential takes" in repr(result) and result.about.device.name in repr(result)
    assert "<table" in result._repr_html_() and "image/png" in result._repr_html_()
    assert net.training and not list(tmp_path.iterdir())
    assert pickle.loads(pickle.dumps(result)).x_floor == result.x_floor


def test_a_model_keeps_its_own_format_unless_it_is_given_one(net, x):
    whole = wb.measure(net, x, **QUICK).work.total_bytes
    assert wb.measure(net, x, dtype=torch.bfloat16, **QUICK).work.total_bytes == whole // 2
    assert wb.measure(net.bfloat16(), x, **QUICK).about.dtype == "bf16"
    emulated = wb.measure(net, x, dtype="bfp8_b", **QUICK)
    assert (emulated.timing.median_ms, emulated.x_floor, "emulated" in repr(emulated)) == (None, None, True)


def test_check_port_names_the_module_and_its_class(net, x):
    result = wb.check_port(net, faulty(net), x)
    assert (result.verdict, result.first_bad, bool(result)) == ("wrong", "2", False)
    assert list(result.layers.query("status == 'wrong'").tap) == ["2"]
    assert list(result.outputs.status) == ["wrong"]
    with pytest.raises(AssertionError, match=r"first bad module is 2 \(LayerNorm\)"):
        result.assert_right()
    wb.check_port(net, copy.deepcopy(net).bfloat16(), {"input": x}).assert_right()


def test_a_model_against_itself_is_not_checked(net, x):
    result = wb.check_port(net, None, x)
    assert (result.verdict, result.first_bad, list(result.layers.tap)) == ("not checked", None, [])
    with pytest.raises(AssertionError, match="its own reference"):
        result.assert_right()


def test_a_wrong_port_has_no_time_in_a_run(net, x, tmp_path):
    run = wb.start_run("mine", values={"out": tmp_path})
    port = faulty(net)
    run.add(wb.measure(port, x, reference=net, check=wb.check_port(net, port, x), **QUICK), batch=8)
    own, reference = run.rows[:2]
    assert (own["status"], own["median_ms"], own["flops"], own["batch"]) == ("wrong", None, FLOPS, 8)
    assert reference["median_ms"] and run.summary["first_bad_tap"] == "2" and run.record["device"]["kind"] == "cpu"
    with pytest.raises(wb.WorkbenchError, match="rows failed"):
        run.finish("It is wrong.")


def test_functions_files_and_dumps_need_no_framework_named(net, x, tmp_path):
    import jax

    w = {name: value.numpy() for name, value in net.state_dict().items()}

    def on_jax(x, tap=lambda name, x: x):
        x = tap("0", x @ w["0.weight"].T + w["0.bias"])
        x = tap("1", jax.nn.gelu(x, approximate=True))
        return jax.nn.standardize(x, epsilon=1e-5) @ w["3.weight"].T + w["3.bias"]

    assert wb.check_port(net, on_jax, x).first_bad == "1"
    assert wb.measure(on_jax, x.numpy(), **QUICK).timing.compile_ms
    assert wb.measure(lambda a, b: a @ b.T, (x, x), **QUICK).work.flops == 2 * 8 * 8 * 64
    torch.onnx.export(faulty(net), x, tmp_path / "port.onnx", dynamo=False)
    assert wb.check_port(net, tmp_path / "port.onnx", x).first_bad == "2"
    assert wb.measure("port.onnx", x, **QUICK).work.flops == FLOPS
    with torch.no_grad():
        assert wb.check_port(net, {"0": net[0](x), "1": net[0](x).relu()}, x).first_bad == "1"


def test_an_open_session_is_used_and_stays_open(net, x):
    with wb.open_session("cpu") as mine:
        trace = mine.capture(net, x)
        assert wb.measure(net, x, session=mine, **QUICK).about.device is mine.device
        assert wb.check_port(net, faulty(net), x).about.device is mine.device
        assert wb.measure(trace, **QUICK).work.flops == FLOPS
        assert not mine.closed and trace.replay().shape == (8, 32)
    with pytest.raises(wb.WorkbenchError, match="this session is closed"):
        wb.measure(net, x, session=mine)


def test_a_row_keeps_its_floor_after_its_session_has_closed(net, x):
    with wb.open_session("cpu") as mine:
        timing, work = wb.time_replays(mine.capture(net, x), **QUICK), mine.count(net, x)
    assert wb.make_row(timing, work)["x_floor"] > 0


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_session_takes_inputs_by_name(framework):
    a, b = np.ones((2, 3), np.float32), np.ones((3, 4), np.float32)

    def scaled(a, *, b, gain=1):
        return gain * a @ b

    with wb.open_session("cpu", framework) as mine:
        assert mine.count(scaled, a, b=b).flops == 2 * 2 * 3 * 4
        trace = mine.capture(scaled, a, gain=2, b=b)
        assert wb.check_close(trace.replay(a, b=3 * b, gain=2), np.full((2, 4), 18.0))
        with pytest.raises(wb.WorkbenchError, match="takes gain, b by name"):
            trace.replay(a, c=b)


@pytest.mark.slow
def test_an_open_ttnn_device_is_found_from_the_weights_and_shared():
    needs_ttnn()

    def on_the_mock():
        first = wb.open_session("tt-mock")
        import ttnn

        weight = first.tensor(np.ones((64, 32)), "bfp8_b")
        with wb.open_session("tt-mock") as second:
            shared = second.mesh is first.mesh
        found = wb.measure(lambda x: ttnn.linear(x, weight), torch.ones(32, 64))
        given = wb.check_port(
            nn.Linear(64, 32), lambda x: ttnn.linear(x, weight), torch.ones(32, 64), device=first.mesh
        )
        return shared, first.closed, found.work.flops, found.floor.ceilings.source, given.verdict

    assert in_subprocess(on_the_mock) == (True, False, 2 * 32 * 64 * 32, "data sheet", "not checked")


def test_predict_takes_a_module_with_no_values_or_counted_work():
    with torch.device("meta"):
        huge, x = nn.Linear(1 << 17, 1 << 17, bias=False), torch.empty(1, 1 << 17)
    result = wb.predict(huge, x, target="thor", dtype="bf16", hz=30)
    assert result.floor_ms == pytest.approx(2 * 2**34 / 273e6, rel=1e-3)
    assert (result.fits, result.verdict, "cannot reach 30 Hz" in repr(result)) == (True, "no", True)
    assert (wb.predict(result.work, target="t4").fits, wb.predict(result.work, target="h100").fits) == (False, True)


def test_search_precision_gives_a_policy_that_the_other_calls_take(net):
    data = (torch.randn(32, 64) for _ in range(4))
    found = wb.search_precision(net, data, error_budget=0.02, target="p150")
    assert set(found.policy.overrides) == {"0.weight", "3.weight"} and (found.held_out.rel_l2 <= 0.02).all()
    assert wb.predict(net, torch.randn(32, 64), target="p150", policy=found.policy).work.total_bytes == (
        found.work.total_bytes
    )
    assert wb.check_port(net, None, torch.randn(32, 64), policy=found.policy)


@pytest.mark.parametrize("dtype", [dtype for dtype in formats.STORAGE if dtype != "float32"])
def test_a_format_errs_alike_in_a_built_in_network_and_in_a_users_module(dtype):
    torch.manual_seed(0)
    layer, x = nn.Linear(128, 96, bias=False).requires_grad_(False), torch.randn(32, 128)
    activations = {"fp16": "fp16", "tf32": "float32"}.get(dtype, "bf16")
    ops = EmulatingOps({"w": layer.weight.T}, {"w": wb.TensorSpec((128, 96), dtype)}, activations)
    built_in = wb.check_close(ops.linear(ops.upload(x), "w"), layer(x)).rel_l2
    assert wb.check_port(layer, None, x, dtype=dtype).outputs.rel_l2[0] == pytest.approx(built_in, rel=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net, x: wb.measure(x, net), "model must be a torch module, a function or the path of an ONNX file"),
        (lambda net, x: wb.measure(net), "missing 1 required positional argument"),
        (lambda net, x: wb.measure(net, x, dtype="bf61"), "unknown number format"),
        (lambda net, x: wb.measure(net, x, framework="jax"), "Sequential runs on torch"),
        (lambda net, x: wb.check_port(net, x), "port must be a torch module"),
        (lambda net, x: wb.check_port(net, net, x, dtype="bf16", policy="fp8"), "not both"),
        (lambda net, x: wb.predict(net, x, target="thro"), "did you mean thor"),
        (lambda net, x: wb.search_precision(net, x, error_budget=0), "must be over 0"),
    ],
)
def test_bad_input_is_named(net, x, call, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        call(net, x)


def test_tab_lists_only_public_names_and_each_call_has_an_example():
    from IPython.core.completer import provisionalcompleter
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell(user_ns={"wb": wb})
    for typed, public in (("wb.", wb.__all__), ("wb.plots.", wb.plots.__all__)):
        with provisionalcompleter():
            offered = {found.text.rpartition(".")[2] for found in shell.Completer.completions(typed, len(typed))}
        assert {name for name in offered if not name.startswith("_")} == set(public)
    assert all(">>>" in call.__doc__ for call in (wb.measure, wb.check_port, wb.predict, wb.search_precision))


def test_the_table_has_the_times_that_the_ratio_is_of(net, x):
    result = wb.measure(copy.deepcopy(net), x, reference=net, **QUICK)
    assert list(result.table().in_turns_ms) == [result.speed.b.median_ms, result.speed.a.median_ms]
