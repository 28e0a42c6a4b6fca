import shutil
import types

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import defaults, examples, papermill, run_cells
from test_onnx_batch import POLICIES, graph

import workbench as wb
from workbench.backends.onnx.batch import convert
from workbench.core.host import hardware
from workbench.models.sonic import standin
from workbench.studies.sonic_scaling import Params, engines, search, workload

QUICK = {"size": "tiny", "batch": "3,40", "repeats": 3, "max_batch": 4, "hz": 1, "device": "cpu"}
PORT = """
class TeleopOnly(Mine):
    def tick(self, observation, state):
        return super().tick(np.concatenate([np.ones_like(observation[:, :1]), observation[:, 1:]], axis=1), state)

class ForgetsTheToken(Mine):
    def tick(self, observation, state):
        return self.encoder(observation), self.decoder(state)

class Small(Mine):
    def capture(self, *inputs):
        if len(inputs[0]) > 3:
            raise MemoryError
        return super().capture(*inputs)
"""


@pytest.fixture
def port(tmp_path):
    (tmp_path / "my_sonic_port.py").write_text(examples("studies", "## SONIC")[0] + PORT)
    return tmp_path / "my_sonic_port.py"


def start(tmp_path, **changes):
    return wb.start_run(
        "sonic_scaling", Params, defaults("sonic_scaling", **QUICK | {"out": tmp_path / "out"} | changes)
    )


def study(tmp_path, **changes):
    record = run_cells("sonic_scaling", tmp_path / "out", **QUICK | changes).record
    return types.SimpleNamespace(rows=record["rows"], record=record), record["finding"], record["summary"]


@pytest.mark.slow
def test_the_notebook(tmp_path):
    done = papermill("sonic_scaling", tmp_path, **QUICK)
    assert done.code == 0, done.stderr
    record = done.record
    cpu = [row for row in record["rows"] if row["engine"] == "ort_cpu"]
    assert [row["batch"] for row in cpu] == [3, 40]
    for row in cpu:
        assert row["ms_per_tick"] == pytest.approx(np.mean(row["samples_ms"]))
        assert row["env_steps_per_s"] == pytest.approx(row["batch"] / row["ms_per_tick"] * 1000)
        assert row["envs_at_50hz"] == row["env_steps_per_s"] // 50
        assert (row["host_copies"], row["providers"], len(row["samples_ms"])) == (True, "CPUExecutionProvider", 3)
    others = [row for row in record["rows"] if row not in cpu]
    assert len(others) == 8
    assert all(row["status"] == "skipped" and row["ms_per_tick"] is None for row in others)
    assert all(("device=cpu" if hardware.present("cuda") else "driver") in row["reason"] for row in others)
    assert (record["summary"]["max_envs_within_deadline"], record["summary"]["deadline_ticks"]) == (4, 59)
    assert "(tiny size) sustains at least 4 environments" in done.report
    assert "Median tick; Throughput" in done.report


@pytest.mark.slow
def test_the_notebook_measures_a_port_outside_the_package(tmp_path, port):
    done = run_cells("sonic_scaling", tmp_path, **QUICK, port=f"{port}:Mine")
    assert done.code == 0, done.stderr
    assert {(row["engine"], row["status"]) for row in done.record["rows"]} == {("mine", "ok")}
    assert (done.record["implementation"], done.record["summary"]["engine"]) == (f"{port}:Mine", "mine float32")


@pytest.mark.parametrize(("name", "cause"), [("TeleopOnly", "tokens flip"), ("ForgetsTheToken", "relative L2")])
@pytest.mark.slow
def test_a_wrong_port_has_no_time_and_no_answer(tmp_path, port, name, cause):
    run, finding, summary = study(tmp_path, port=f"{port}:{name}", engines="ort_cpu")
    assert [(row["status"], row["ms_per_tick"]) for row in run.rows[2:]] == [("wrong", None)] * 2
    assert cause in finding
    assert summary["max_envs_within_deadline"] is None


def test_an_engine_that_runs_out_of_memory_ends_its_search(tmp_path, port):
    run, finding, summary = study(tmp_path, port=f"{port}:Small")
    assert [row["status"] for row in run.rows] == ["ok", "rejected"]
    assert summary["max_envs_within_deadline"] == 3
    assert "memory ended the search" in finding


@pytest.mark.parametrize("name", POLICIES)
def test_every_sample_policy(name, shared, tmp_path):
    run, *_ = study(tmp_path, policy=shared / f"samples/policies/{name}.onnx", engines="ort_cpu")
    assert [row["status"] for row in run.rows] == ["ok", "ok"]
    assert run.record["weights"].startswith("checkpoint")


def test_the_floor_grows_with_the_batch_from_that_of_the_weights(tmp_path):
    run, *_ = study(tmp_path, engines="ort_cpu", batch="1,64", max_batch=1)
    one, many = run.rows
    assert (one["total_bytes"], 64 * one["flops"]) == (many["total_bytes"], many["flops"])
    assert 0 < one["floor_ms"] < many["floor_ms"] <= many["unfused_ms"]


def test_a_policy_with_a_selector_a_state_and_a_discrete_output(tmp_path):
    text = """(float[1,3] x, int64[1] mode, float[2,1,3] h) => (int64[1] best, float[2,1,3] next)
        <float[2,3] table = {1, 2, 3, 3, 2, 1}> {
        bias = Gather(table, mode)  y = Add(x, bias)  best = ArgMax<axis = 1, keepdims = 0>(y)  next = Add(h, y) }"""
    onnx.save(graph(text), tmp_path / "p.onnx")
    run, *_ = study(tmp_path, policy=tmp_path / "p.onnx", engines="ort_cpu,torch_cpu")
    assert [row["status"] for row in run.rows] == ["ok", "ok", "skipped", "skipped"]

    work = workload.load(start(tmp_path, policy=tmp_path / "p.onnx"))
    best, state = work.expected

    def check(*outputs):
        expected, found, dtype = work.to_compare(outputs, len(best), "float32")
        return wb.check_port(expected, found, dtype=dtype)

    assert check(best, state)
    assert check(best * 0, state).outputs.status.tolist() == ["wrong", "ok"]
    assert check(best, state[::-1]).outputs.status.tolist() == ["ok", "wrong"]


def test_a_checkpoint_folder_is_only_read(tmp_path):
    folder = shutil.copytree(standin.folder("tiny"), tmp_path / "my sonic")
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}
    run, *_ = study(tmp_path, checkpoint=folder, engines="ort_cpu,torch_cpu")
    assert [row["status"] for row in run.rows] == ["ok"] * 4
    assert before == {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}


def test_the_users_own_batch_graphs_are_used_and_judged(tmp_path):
    for name in ("encoder", "decoder"):
        convert.convert(standin.folder("tiny") / f"model_{name}.onnx", tmp_path / f"model_{name}_batch.onnx")
    run, *_ = study(tmp_path, checkpoint=tmp_path, engines="ort_cpu")
    assert [row["status"] for row in run.rows] == ["ok", "ok"]

    # The usual hand conversion: it runs, and is right as long as every row has the same mode.
    model = onnx.load(standin.folder("tiny") / "model_encoder.onnx")
    targets = {node.input[1] for node in model.graph.node if node.op_type == "Reshape"}
    for node in model.graph.node:
        if node.op_type == "Constant" and node.output[0] in targets:
            target = onnx.numpy_helper.to_array(node.attribute[0].t)
            node.attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.array([-1, *target[1:]])))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "n"
    onnx.save(model, tmp_path / "model_encoder_batch.onnx")
    run, finding, _ = study(tmp_path, checkpoint=tmp_path, engines="ort_cpu,ort_cuda")
    assert [row["status"] for row in run.rows] == ["wrong", "wrong", "skipped", "skipped"]
    assert "tokens flip" in finding


@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        (lambda policy: engines.BoundEngine("bound", policy, "cpu"), "float32"),
        (lambda policy: engines.TorchEngine("torch", "bf16", policy, "cpu"), "bf16"),
    ],
)
def test_the_gpu_engines_arithmetic_on_the_cpu(tmp_path, build, dtype):
    work = workload.load(start(tmp_path))
    engine = build(work.policy)
    with engine.session:
        trace = engine.capture(*work.timed_inputs(70))
        stale, outputs = trace.replay(), trace.replay(*work.mixed_inputs(70))
    expected, found, _ = work.to_compare(outputs, 70, dtype)
    assert work.token_flips(outputs, 70, dtype) and wb.check_port(expected, found, dtype=dtype)
    assert not work.token_flips(stale, 70, dtype)
    if dtype == "bf16":
        assert work.token_flips(outputs, 70, dtype).flipped > 0
        assert not work.token_flips(outputs, 70, "float32")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"batch": "64,0"}, "batch=0: a batch holds at least 1"),
        ({"batch": 10**10}, r"batch=10000000000 needs about [\d,.]+ GB of memory"),
        ({"engines": "ort_gpu"}, "did you mean ort_cpu"),
        ({"checkpoint": "docs"}, "has neither model_encoder.onnx nor model_encoder_batch.onnx"),
        ({"policy": "README.md"}, "is not an ONNX model"),
        ({"policy": "README.md", "checkpoint": "docs"}, "not both"),
    ],
)
def test_bad_input(tmp_path, changes, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        workload.load(start(tmp_path, **changes))


@given(st.integers(0, 10**6), st.integers(1, 10**6))
def test_the_search_finds_the_edge(edge, cap):
    found = search.largest_batch(lambda batch, count: [20 * batch / (edge + 0.5)] * count, 20, cap)
    assert min(edge, cap) / (1 + search.RESOLUTION) <= found.max_envs <= min(edge, cap)
    assert found.limited_by == ("max_batch" if cap <= edge else "deadline")
    assert not found.best or len(found.best.samples_ms) >= 59


def test_the_search_judges_the_tail_and_not_the_median():
    found = search.largest_batch(lambda batch, count: [batch * (1 if i % 8 else 2) for i in range(count)], 20, 1000)
    assert found.max_envs == 10


def test_one_burst_of_late_ticks_does_not_end_the_search():
    burst = [[99.0] * 5]

    def ticks(batch, count):
        late = burst.pop() if burst and count == 59 else []
        return late + [0.1 if batch <= 100 else 30.0] * (count - len(late))

    assert search.largest_batch(ticks, 20, 1000).max_envs == 100


def test_the_crossover_ignores_a_lucky_win():
    cpu = {1: 1, 2: 2, 4: 4, 8: 8, 16: 16}
    assert search.overtakes({1: 0.5, 2: 3, 4: 3, 8: 3, 16: 3, 32: 3}, cpu) == 4
    assert search.overtakes({1: 0.5, 16: 20}, cpu) is None


@pytest.mark.parametrize(
    ("ticks", "cause"), [([30] * 8, "median tick of 30 ms"), ([18] * 7 + [25], "p95 tick of 25 ms")]
)
def test_one_environment_may_be_late(ticks, cause):
    found = search.largest_batch(lambda batch, count: [batch * ticks[i % 8] for i in range(count)], 20, 64).columns(20)
    assert found["max_envs_within_deadline"] == 0
    assert cause in found["why_no_more"]


def test_an_answer_that_jitter_set_is_a_lower_bound():
    found = search.largest_batch(lambda batch, count: [batch * (0.1 if i % 8 else 2) for i in range(count)], 20, 1000)
    assert (found.max_envs, found.columns(20)["is_lower_bound"]) == (10, True)


@pytest.mark.parametrize(("late", "doubted"), [(8, True), (5, False)])
def test_a_far_larger_batch_with_its_median_in_time_puts_the_answer_in_doubt(late, doubted):
    best = search.Probe(4, [16.0] * 59)
    found = search.Search(best, "deadline", [], [best, search.Probe(late, [16.0] * 50 + [30.0] * 9)])
    assert (found.jitter(20) is not None) == doubted
