"""wb.read_profile on traces from real GPUs, and on edited copies of them; and wb.profile on a CPU."""

import functools
import gzip
import json

import numpy as np
import onnxruntime as ort
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import advice_adds_up, run_cells
from torch import nn

import workbench as wb
from workbench.core import op_classes, timeline
from workbench.profiles import profile_files

pytestmark = pytest.mark.filterwarnings("ignore")
read = functools.cache(wb.read_profile)


@pytest.fixture
def traces(shared):
    return shared / "samples/traces"


@pytest.fixture
def bert(traces):
    return json.loads(gzip.decompress((traces / "h100_bert_small.json.gz").read_bytes()))


def reread(folder, trace, **options):
    (folder / "trace.json").write_text(json.dumps(trace))
    return wb.read_profile(folder / "trace.json", **options)


@pytest.mark.parametrize(
    ("name", "busy_ms", "span_ms", "first_advice"),
    [
        ("h100_vit", 1.225, 7.560, "the GPU waits for the host"),
        ("h100_bert_small", 0.309, 3.908, "the GPU waits for the host"),
        ("h100_qwen", 31.905, 34.892, "unfused elementwise ops"),
        ("mi300_bert_small", 0.391, 3.496, "the GPU waits for the host"),
        ("b200_vllm_moe", 11.596, 84.487, "the GPU waits for the host"),
        ("mi300_sglang_graph", 9.773, 473.750, "the GPU waits for the host"),
        ("mi300_inductor", 12.549, 12.549, None),
    ],
)
def test_real_traces_have_their_published_times_and_no_op_under_its_floor(traces, name, busy_ms, span_ms, first_advice):
    profile = read(traces / f"{name}.json.gz")
    assert (profile.busy_ms, profile.span_ms) == pytest.approx((busy_ms, span_ms), abs=6e-4)
    assert not (profile.ops.device_us < profile.ops.floor_us).any()
    assert next(iter(profile.advice.issue), None) == first_advice
    advice_adds_up(profile)
    assert (profile.floor_ms is None) == ("no data sheet" in repr(profile)) == name.startswith("mi300")


@pytest.mark.parametrize(
    ("name", "count", "ms", "flops"),
    [
        ("h100_vit", 73, 0.735, 133_861_736_448),
        ("h100_bert_small", 26, 0.198, 8_029_194_240),
        ("h100_qwen", 168, 8.998, 5_514_536_681_472),
    ],
)
def test_matmuls_have_their_published_times_and_flops(traces, name, count, ms, flops):
    matmuls = read(traces / f"{name}.json.gz").ops.query("op in ('mm', 'addmm')")
    assert (len(matmuls), matmuls.flops.sum()) == (count, flops)
    assert matmuls.device_us.sum() / 1e3 == pytest.approx(ms, abs=6e-4)
    assert matmuls.module.str.contains(r"Linear_\d+$").all()


def test_what_is_unknown_has_a_time_and_no_floor(traces):
    moe = read(traces / "b200_vllm_moe.json.gz")
    known = moe.ops.dropna(subset="floor_us")
    assert "vllm::moe_forward" not in set(known.op) and "vllm::moe_forward" in moe.warnings[0]
    assert moe.x_floor == pytest.approx(known.device_us.sum() / known.floor_us.sum())
    assert "vllm::moe_forward" in moe.work.uncounted
    assert "a graph launched 544 kernels" in read(traces / "mi300_sglang_graph.json.gz").warnings[0]


def test_waits_and_awkward_sizes_are_named(traces):
    advice = read(traces / "h100_bert_small.json.gz").advice.set_index("issue")
    assert "is_nonzero" in advice.evidence["the host waits for the GPU"]
    assert "512 x 30522" in advice.evidence["matmuls of awkward sizes"]


def test_a_trace_with_no_shapes_or_no_external_ids(bert, tmp_path):
    whole = reread(tmp_path, bert)
    for event in bert["traceEvents"]:
        event.get("args", {}).pop("External id", None)
    assert reread(tmp_path, bert).ops.equals(whole.ops)  # a launch still lies within its op
    for event in bert["traceEvents"]:
        event["args"] = {key: value for key, value in event.get("args", {}).items() if "Input" not in key}
    bare = reread(tmp_path, bert)
    assert (bare.busy_ms, bare.floor_ms) == (whole.busy_ms, None)
    assert "record_shapes=True" in bare.warnings[0]


@pytest.mark.parametrize("marks", ["steps", "modules", "one step", "none"])
def test_repeated_passes_give_the_median_one(bert, tmp_path, marks):
    def again(event, number):
        args = event.get("args", {})
        args = args | {key: args[key] + number * 10**6 for key in ("External id", "correlation") if key in args}
        longer = 1 + number / 10 * (event["cat"] == "kernel")
        return event | {"ts": event["ts"] + number * 1e5, "dur": event["dur"] * longer, "args": args}

    dropped = {"steps": (), "none": ("user_annotation", "python_function")}.get(marks, ("user_annotation",))
    events = [event for event in bert["traceEvents"] if event["ph"] == "X" and event["cat"] not in dropped]
    bert["traceEvents"] = [again(event, number) for number in range(3) for event in events]
    if marks == "one step":
        bert["traceEvents"].append({"ph": "X", "cat": "cpu_op", "name": "ProfilerStep#1", "ts": 0, "dur": 1e15})
    profile = reread(tmp_path, bert)
    assert profile.busy_ms == pytest.approx(0.309 * 1.1, rel=0.01) and "pass 2 of 3" in profile.sentence()
    assert reread(tmp_path, bert, step="all").busy_ms == pytest.approx(0.309 * 3.3, rel=0.01)
    with pytest.raises(wb.WorkbenchError, match="from 1 to 3"):
        reread(tmp_path, bert, step=4)


@pytest.mark.parametrize(("kernel", "dtype"), [("sm90_xmma_gemm_f32f32_tf32f32", "tf32"), ("ampere_sgemm", "float32")])
def test_tf32_is_known_by_its_kernel(bert, tmp_path, kernel, dtype):
    trace = json.loads(json.dumps(bert).replace("c10::BFloat16", "float"))
    for event in trace["traceEvents"]:
        if event.get("cat") == "kernel":
            event["name"] = kernel
    assert set(reread(tmp_path, trace).ops.query("op == 'addmm'").dtype) == {dtype}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b'{"traceEvents": [{"ph": "X", "name": "at', "is cut short"),
        (gzip.compress(b'{"traceEvents": []}' * 99, mtime=0)[:-12], "cut short or damaged"),
        (b'{"cells": []}', "no traceEvents"),
        (b'[{"ph": "X", "cat": "v8", "ts": 1, "dur": 1}]', "no kernel and no op"),
        (b'[{"ph": "X", "cat": "kernel", "ts": "soon"}]', "would not write"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary file"),
        (b"name,ms\nmine,3\n", "has no OP CODE"),
        (gzip.compress(b"[" + b" " * 5000, mtime=0), "over the limit"),
    ],
)
def test_a_cut_or_foreign_file_is_named(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(profile_files, "MAX_JSON_BYTES", 4000)
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.read_profile(tmp_path / "file")


def test_a_diff_puts_the_largest_change_first(bert, tmp_path):
    before = reread(tmp_path, bert)
    norm = next(event for event in bert["traceEvents"] if event.get("cat") == "kernel" and "norm" in event["name"])
    norm["dur"] += 20
    after = reread(tmp_path, bert)
    first = before.diff(after).iloc[0]
    assert (first.op, first.change_ms) == ("native_layer_norm", pytest.approx(0.02))
    assert before.diff(after, "module", depth=2).module[0] == "BertModel_0.BertEmbeddings_0"


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 9)), min_size=1))
def test_busy_and_idle_time_fill_the_span(starts_and_lengths):
    spans = sorted((start, start + length) for start, length in starts_and_lengths)
    idle, busy = timeline.gaps(spans)
    assert busy == len({tick for span in spans for tick in range(*span)})
    assert busy + sum(idle) == max(end for _, end in spans) - spans[0][0]


@pytest.mark.parametrize(
    ("op_class", "ops", "kernel"),
    [
        ("matmul", "aten::bmm einsum Gemm dot_general MatmulDeviceOperation", "nvjet_tst_64x8_64x16_4x1_v_bz_TNT"),
        ("convolution", "aten::conv2d conv_transpose1d FusedConv OptimizedConvNew", "sm90_xmma_fprop_implicit_gemm"),
        ("attention", "_scaled_dot_product_flash_attention SDPAOperation", "flash_fwd_kernel<cutlass::bfloat16_t>"),
        ("norm", "native_batch_norm LayerNormalization GroupNorm", "vectorized_layer_norm_kernel"),
        ("elementwise", "aten::add_ QuickGelu BinaryNgDeviceOperation", "triton_poi_fused_flash_attention_addmm_2"),
        ("copy", "aten::copy_ convert_element_type NlpCreateHeadsDeviceOperation", "CatArrayBatchedCopy<int>"),
        ("other", "vllm::moe_forward MyNormMatmulThing", "my_kernel"),
    ],
)
def test_every_framework_has_the_same_classes(op_class, ops, kernel):
    assert {*map(op_classes.class_of, ops.split()), op_classes.class_of_kernel(kernel)} == {op_class}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(64, 192)
        self.mlp = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return self.mlp(x + torch.einsum("bqd,bkd->bqk", q, k).softmax(-1) @ v)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 64, 2, 2)
        self.layers = nn.Sequential(Block(), Block())

    def forward(self, image):
        return self.layers(self.stem(image).flatten(2).transpose(1, 2))


IMAGE = torch.randn(2, 3, 32, 32)


@pytest.fixture(scope="module")
def live():
    return wb.profile(Net(), IMAGE)


def test_a_live_profile_has_the_counts_matmuls_under_their_paths(live):
    counted = wb.count(Net(), IMAGE).ops.query("flops > 0")
    found = live.ops.query("flops > 0")
    assert found[["module", "op", "flops"]].to_numpy().tolist() == counted[["name", "op", "flops"]].to_numpy().tolist()
    assert "layers.1.mlp" in set(live.by_module(3, merge=False).module)
    assert set(live.by_module().module) == {"stem", "layers.*", "layers.*.qkv", "layers.*.mlp"}
    assert live.by_module(1).device_ms.sum() == pytest.approx(live.busy_ms)
    scores = live.advice.set_index("issue").ops["attention writes out its score matrix"]
    assert "4 bmm" in scores and "2 _softmax" in scores
    assert not nn.modules.module._global_forward_hooks


def test_a_profile_is_saved_and_recorded(live, tmp_path):
    run = wb.start_run("mine", values={"out": tmp_path})
    run.add(live)
    run.finish(live.sentence())
    again = wb.read_profile(run.folder / "profile.json")
    assert again.ops.equals(live.ops) and again.advice.equals(live.advice)
    assert run.summary["headline"]["median_ms"] == live.busy_ms


def test_a_trace_a_quantised_module_and_what_has_no_time():
    with wb.open_session("cpu") as session:
        assert "layers.0.qkv" in set(wb.profile(session.capture(Net(), IMAGE), passes=1).ops.module)
    small = torch.ao.quantization.quantize_dynamic(Net(), {nn.Linear})
    assert wb.profile(small, IMAGE, passes=1).ops.flops.sum() == wb.count(Net(), IMAGE).flops
    with pytest.raises(wb.WorkbenchError, match="emulated"):
        wb.profile(Net(), IMAGE, dtype="bfp8_b")


def test_onnxruntime_live_and_from_its_own_file(tmp_path):
    path = tmp_path / "net.onnx"
    torch.onnx.export(Net(), (IMAGE,), path, dynamo=False, input_names=["image"])
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "ort")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    runtime = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    for _ in range(3):
        runtime.run(None, {"image": np.asarray(IMAGE)})
    from_file = wb.read_profile(runtime.end_profiling())
    assert "of 3" in from_file.sentence() and from_file.floor_ms is None
    for profile in (from_file, wb.profile(path, IMAGE)):
        matmuls = profile.ops.query("op_class == 'matmul' and op != 'Einsum'")
        assert matmuls.flops.sum() == 2 * 2 * 512 * (64 * 192 + 2 * 64 * 256 + 256 * 64)
        assert "layers.layers.0.qkv" in set(profile.ops.module)


@pytest.mark.slow
def test_the_notebook_reads_a_trace_and_an_earlier_one(traces, tmp_path):
    files = {"file": str(traces / "h100_bert_small.json.gz"), "against": str(traces / "mi300_bert_small.json.gz")}
    record = run_cells("profile", tmp_path, **files).ok
    assert record["summary"]["headline"]["median_ms"] == pytest.approx(0.309, abs=0.001)
    assert record["work"] == {"profile": "matmuls of 8.2 GFLOP"}
