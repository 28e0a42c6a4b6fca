"""Which pass of a trace is shown, whose kernels are whose, the files of trtexec and JAX, and the advice's fit."""

import itertools
import json

import jax
import jax.numpy as jnp
import pytest
import torch
from support import advice_adds_up
from torch import nn

import workbench as wb

pytestmark = pytest.mark.filterwarnings("ignore")


def read(folder, content, **options):
    (folder / "file.json").write_text(json.dumps(content))
    return wb.read_profile(folder / "file.json", **options)


class MadeUp:
    """A trace of torch on a GPU. Each op launches its kernels, and waits for them."""

    def __init__(self, ids_collide=False):
        self.events, self.clock, self.ids, self.ids_collide = [], 0, itertools.count(1), ids_collide

    def add(self, cat, name, start, end, **args):
        self.events.append(
            dict(ph="X", cat=cat, name=name, ts=start, dur=end - start, pid=1, tid=cat[:3] == "ker", args=args)
        )

    def op(self, name, *kernels, host_us=10):
        start, own = self.clock, next(self.ids)
        self.clock += host_us
        for kernel, us in kernels:
            ids = {
                "correlation": len(self.events) + 2,
                "External id": len(self.events) + 2 if self.ids_collide else own,
            }
            self.add("cuda_runtime", "cudaLaunchKernel", self.clock, self.clock + 1, **ids)
            self.add("kernel", kernel, self.clock + 1, self.clock + 1 + us, device=0, **ids)
            self.clock += us + 2
        self.add("cpu_op", f"aten::{name}", start, self.clock, **{"External id": own})

    def upload(self):
        self.op("copy_", ("Memcpy HtoD (Pageable -> Device)", 5000))

    def forward(self, mark=None, cold=False):
        """It is busy for 330 µs once it is warm."""
        start = self.clock
        for layer in range(3):
            tried = [("another_conv", 900)] * cold
            self.op("convolution", *tried, (f"conv_{layer}", 100), host_us=10**5 if cold else 10)
            self.op("relu_", ("elementwise_kernel", 10))
        if mark:
            self.add("user_annotation", mark, start, self.clock)


@pytest.mark.parametrize(
    "marks", [("warm-up", "measure"), ("first", "second"), (None, "forward"), ("warmup", None), (None, None)], ids=str
)
def test_an_upload_and_a_warm_up_are_not_the_pass(tmp_path, marks):
    trace = MadeUp()
    trace.upload()
    trace.forward(marks[0], cold=True)
    trace.forward(marks[1])
    trace.add("user_annotation", "the whole benchmark", 0, trace.clock + 1)
    profile = read(tmp_path, trace.events)
    assert profile.busy_ms == pytest.approx(0.33) and profile.span_ms < 0.4
    assert read(tmp_path, trace.events, step="all").busy_ms == pytest.approx(5 + 2.7 + 0.66)


def test_step_names_an_annotation(tmp_path):
    trace = MadeUp()
    trace.forward("[run|warmup]", cold=True)
    trace.forward("[run|measure]")
    assert read(tmp_path, trace.events, step="Warmup").busy_ms == pytest.approx(2.7 + 0.33)
    with pytest.raises(wb.WorkbenchError, match=r"is no annotation.*measure"):
        read(tmp_path, trace.events, step="[run|mesure]")


def test_a_kernel_belongs_to_the_op_around_its_launch(tmp_path):
    trace = MadeUp(ids_collide=True)
    trace.upload()
    trace.op("detach")
    trace.forward()
    found = read(tmp_path, trace.events).ops.groupby("op").device_us.sum().to_dict()
    assert found == {"copy_": 5000, "convolution": 300, "relu_": 30}


# As TensorRT 8 and 10 name their layers.
LAYERS = {
    "Reformatting CopyNode for Input Tensor 0 to /stem/Conv": ("copy", "stem"),
    "layer1.0.conv2.weight + QuantizeLinear_32 + Conv_34 + Add_36 + Relu_37": ("convolution", "layer1.0.conv2"),
    "/blocks.3/mlp/fc1/MatMul_myl0_18": ("matmul", "blocks.3.mlp.fc1"),
    "PWN(/conv_block/act/Sigmoid, /conv_block/act/Mul)": ("elementwise", ""),
    "_gemm_mha_v2_myl0_172": ("attention", ""),
    "{ForeignNode[/a/Add.../b/Conv]}": ("other", ""),
}


@pytest.mark.parametrize(("fields", "ms"), [({"medianMs": 0.25}, 1.5), ({}, 3)])
def test_trtexecs_layers(tmp_path, fields, ms):
    rows = [{"count": 10}, *({"name": name, "timeMs": 5, "averageMs": 0.5} | fields for name in LAYERS)]
    profile = read(tmp_path, rows, target="orin")
    assert (profile.busy_ms, profile.floor_ms, profile.about.device.name) == (ms, None, "Jetson AGX Orin 64GB")
    assert list(zip(profile.ops.op_class, profile.ops.module, strict=True)) == list(LAYERS.values())
    assert len(profile.advice) and "torch" not in " ".join(profile.advice.change)
    profile.save(tmp_path / "saved.json")
    assert wb.read_profile(tmp_path / "saved.json").warnings == profile.warnings
    assert wb.predict(profile.work, target="thor", hz=1).expected_ms is None


@pytest.mark.parametrize("content", [[{"startEnqMs": 0, "latencyMs": 1}], {"Layers": [], "Bindings": []}])
def test_trtexecs_other_files_are_named(tmp_path, content):
    with pytest.raises(wb.WorkbenchError, match="--exportProfile"):
        read(tmp_path, content)


@pytest.mark.parametrize(("level", "classes"), [(1, ["other"]), (2, ["matmul", "elementwise", "matmul"])])
def test_jaxs_own_trace_of_a_cpu(tmp_path, level, classes):
    step, x = jax.jit(lambda x: jnp.tanh(x @ x) @ x), jnp.ones((256, 256))
    step(x).block_until_ready()
    options = jax.profiler.ProfileOptions()
    options.host_tracer_level = level
    with jax.profiler.trace(tmp_path, profiler_options=options):
        for name in ("first", "second", "third"):
            with jax.profiler.TraceAnnotation(name):
                step(x).block_until_ready()
    profile = wb.read_profile(tmp_path)
    assert list(profile.ops.op_class) == classes and "of 3" in profile.sentence()
    each_ms = [wb.read_profile(tmp_path, step=name).busy_ms for name in ("first", "second", "third")]
    assert profile.busy_ms in each_ms[1:] and sum(each_ms) == pytest.approx(
        wb.read_profile(tmp_path, step="all").busy_ms
    )


def test_a_made_up_trace_of_jax_on_a_gpu(tmp_path):
    def named(pid, tid, what, name):
        return {"ph": "M", "pid": pid, "tid": tid, "name": what, "args": {"name": name}}

    def span(pid, tid, name, start, us, **args):
        return {"ph": "X", "pid": pid, "tid": tid, "name": name, "ts": start, "dur": us, "args": args}

    events = [named(1, 0, "process_name", "/device:GPU:0"), named(7, 0, "process_name", "/host:CPU")]
    events += [named(1, 1, "thread_name", "Stream #13(Compute)"), named(1, 2, "thread_name", "XLA Ops")]
    for step in range(2):  # both are launched before the GPU starts
        events += [
            span(7, 1, "infer", 10 * step, 9, step_num=step),
            span(7, 1, "cuGraphLaunch", 10 * step + 1, 1, correlation_id=step),
        ]
        for start, kernel, scope in (
            (100, "gemm_fusion_dot_3", "attn/dot_general"),
            (150, "loop_tanh_fusion", "mlp/tanh"),
        ):
            args = {"correlation_id": step, "hlo_op": kernel, "name": f"jit(f)/jit(main)/while/body/{scope}"}
            events += [span(1, tid, kernel, start + 100 * step, 40 - 10 * step) | {"args": args} for tid in (1, 2)]
    ops = read(tmp_path, {"traceEvents": events}).ops[["op_class", "module", "device_us", "gap_us"]]
    assert ops.to_numpy().tolist() == [["matmul", "attn", 30, 0], ["elementwise", "mlp", 30, 20]]


def modules_of(*layers):
    return set(wb.profile(nn.Sequential(*layers).eval(), torch.randn(4, 2, 32), passes=1).by_module().module)


def test_a_sequentials_modules_are_merged_only_where_they_repeat():
    assert modules_of(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)) == {"0", "1", "2"}
    assert modules_of(*(make() for _ in range(3) for make in (lambda: nn.Linear(32, 32), nn.GELU))) == {
        "[0,2,4]",
        "[1,3,5]",
    }
    blocks = modules_of(nn.Linear(32, 32), *(nn.TransformerEncoderLayer(32, 2, 64) for _ in range(3)))
    assert blocks == {
        "0",
        "[1-3]",
        *(f"[1-3].{name}" for name in ("self_attn", "linear1", "linear2", "norm1", "norm2")),
    }


def test_a_real_traces_layers_are_merged_and_a_gain_has_one_figure(shared):
    profile = wb.read_profile(shared / "samples/traces/h100_qwen.json.gz")
    top = profile.by_module().head(4)
    assert sorted(top.module.str.removeprefix("Qwen2DecoderLayer_*.Qwen2")) == [
        "Attention",
        "MLP",
        "RMSNorm_0",
        "RMSNorm_1",
    ]
    by_class = profile.by_class().set_index("op_class").gain_ms
    assert profile.advice.set_index("issue").gain_ms["attention far from its floor"] == pytest.approx(
        by_class["attention"]
    )
    changes = " ".join(profile.advice.change)
    assert "channels_last" not in changes and "16" not in changes  # it has no convolution, and is in bf16


def test_quantising_comes_last_and_says_what_it_does(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))  # its gain is a share of the floor, which must be the real one
    model = nn.Sequential(nn.Linear(1024, 1024), nn.MaxPool1d(2), nn.Linear(512, 1024))
    profile = wb.profile(model, torch.randn(256, 1024), passes=2)
    last = profile.advice.iloc[-1]
    assert "int8" in last.change and last.changes_answers and "channels_last" not in " ".join(profile.advice.change)
    if not (profile.ops.device_us < profile.ops.floor_us).any():  # as an op with its data in a cache may be
        advice_adds_up(profile)
