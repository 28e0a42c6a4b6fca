"""What goes wrong on a GPU and not on a CPU, as far as the stub can show it. It stands for two H100s."""

import collections
import copy
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from on_stub import InlineWorker, warnings_of
from torch import nn

import workbench as wb
from workbench.backends.torch import cuda_graphs
from workbench.backends.torch.float32 import float32_precision
from workbench.backends.torch.ops import EmulatingOps
from workbench.core import roofline, timing
from workbench.core.errors import RunWarning
from workbench.core.host import hardware
from workbench.profiles.torch import live
from workbench.runner import sweep
from workbench.runner.worker import WorkerFailed
from workbench.studies.conv_slices import torch_builder
from workbench.tools import doctor

STREAMS = 32  # that torch hands out in rotation
X = np.ones((64, 64), np.float32)
TINY = {"size": "tiny", "warmup": 1, "reps": 3}
PI05 = TINY | {"views": "1", "ablate": False, "calibration_samples": 1, "accuracy_samples": 1}


def fallbacks(trace):
    return [text for text in trace.warnings if RunWarning.kind_of(text) == "fallback"]


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    return tmp_path / "ceilings"


def outlive_its_stream(gpu):
    first = gpu.capture(torch.matmul, X, X, verify=False)
    for _ in range(STREAMS):
        gpu.capture(torch.matmul, X, X, verify=False).release()
    torch.cuda.empty_cache()
    return first.replay()


def test_a_graph_keeps_its_workspace_when_others_of_its_stream_go(gpu):
    assert outlive_its_stream(gpu).shape == X.shape


def test_the_stub_faults_on_a_workspace_that_graphs_share(gpu, monkeypatch):
    shared = torch.cuda.Stream()
    monkeypatch.setattr(cuda_graphs, "_new_stream", lambda: shared)
    monkeypatch.setattr(cuda_graphs, "_idle_streams", collections.defaultdict(list))
    with pytest.raises(RuntimeError, match="illegal memory access"):
        outlive_its_stream(gpu)


def test_an_old_driver_is_named_by_the_session_and_by_doctor(monkeypatch):
    monkeypatch.setenv("STUB_DRIVER", "12080")
    advice = "built for CUDA 13, and this NVIDIA driver supports only CUDA 12.8: update the driver to 580"
    with pytest.raises(wb.WorkbenchError, match=advice):
        wb.open_session("cuda")
    monkeypatch.setattr(doctor, "CUDA_BUILD", {"torch": doctor.CUDA_BUILD["torch"]})
    (line,) = doctor.back_ends({})
    assert advice in line


def reads_a_value(x):
    return x * x.sum().item()


def masks(x):
    return x[x > 0]


def synchronises(x):
    return [x @ x, torch.cuda.synchronize()]


@pytest.mark.parametrize("fn", [reads_a_value, masks, synchronises])
def test_a_function_that_waits_is_timed_eagerly_and_its_line_is_named(gpu, fn):
    trace = gpu.capture(fn, X)
    (warning,) = fallbacks(trace)
    assert f"(faults.py, line {fn.__code__.co_firstlineno + 1})" in warning
    times = wb.time_replays(trace, warmup=1, reps=3)
    assert (len(times.samples_ms), times.device_samples_ms) == (3, [])
    assert torch.randn(3, device="cuda").is_cuda
    assert fallbacks(gpu.capture(torch.neg, X)) == []


def test_a_function_that_waits_only_outside_a_capture_gets_its_graph(gpu):
    def checked(x):
        if not torch.cuda.is_current_stream_capturing():
            x.isnan().any().item()
        return -x

    assert fallbacks(gpu.capture(checked, X)) == []


def test_an_eager_trace_keeps_its_precision_and_its_outputs_addresses(gpu):
    seen = set()

    def watched(x):
        seen.add(torch.backends.cuda.matmul.fp32_precision)
        return reads_a_value(x)

    with float32_precision("tf32"):
        trace = gpu.capture(watched, X)
    address = trace.outputs.data_ptr()
    trace.replay()
    assert (seen, trace.outputs.data_ptr()) == ({"tf32"}, address)


class Untidy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.table = torch.ones(64)
        self.tables = [torch.ones(64)]

    def forward(self, x):
        return reads_a_value(self.layer(x) * self.table + self.tables[0])


def untidy():
    return Untidy(), (torch.ones(4, 64),)


def test_your_model_with_plain_tensors_and_an_item_is_timed(study):
    run = study("your_model", model="faults:untidy", warmup=1, reps=3)
    assert [row["dtype"] for row in run["rows"] if row.get("median_ms")] == ["bf16", "float32"]
    assert len(warnings_of(run, "fallback")) == 2


def test_the_denoise_reference_is_float32_where_tf32_is_the_default(study, monkeypatch):
    seen = set()
    matmul = EmulatingOps.matmul

    def watched(*args):
        seen.add(torch.backends.cuda.matmul.fp32_precision)
        return matmul(*args)

    monkeypatch.setattr(EmulatingOps, "matmul", watched)
    with float32_precision("tf32"):
        study("denoise", version="n15", trace_layout="single", profile=False, **TINY)
        assert (seen, torch.backends.cuda.matmul.fp32_precision) == ({"ieee"}, "tf32")


def test_a_model_that_does_not_fit_is_refused_but_cached_blocks_count_as_free(gpu):
    free = gpu.free_bytes()
    held = torch.empty(free - (1 << 30), dtype=torch.uint8, device="cuda")
    with pytest.raises(wb.WorkbenchError, match=r"1\.1 GB is free"):
        hardware.require_memory(2e9, "it", gpu.free_bytes())
    del held
    assert gpu.free_bytes() == free


def test_free_memory_is_the_hosts_where_the_gpu_shares_it(monkeypatch):
    monkeypatch.setenv("STUB_INTEGRATED", "1")
    with wb.open_session("cuda") as gpu:
        assert gpu.free_bytes() is None


def test_mig_slices_have_a_lock_each_and_no_data_sheet(monkeypatch):
    assert roofline.card_of(hardware.resolve("cuda").name).name == "NVIDIA H100 SXM"
    monkeypatch.setenv("STUB_MIG", "1")
    monkeypatch.setenv("STUB_NAME", "NVIDIA H100 80GB HBM3 MIG 1g.10gb")
    first, second = hardware.present("cuda")
    assert first.facts["uuid"] == second.facts["uuid"]
    assert first.lock_key != second.lock_key
    assert roofline.card_of(first.name) is None


@pytest.mark.parametrize(("busy_percent", "trusted"), [("0", True), ("90", False)])
def test_ceilings_of_a_busy_gpu_are_soon_measured_again(gpu, monkeypatch, cache, busy_percent, trusted):
    monkeypatch.setenv("STUB_BUSY", busy_percent)
    monkeypatch.setattr(hardware, "left_attached", set())
    assert set(gpu.ceilings(["int8"]).tflops) == {"int8"}
    (path,) = cache.iterdir()
    assert json.loads(path.read_text())["int8"]["trusted"] == trusted


@pytest.mark.parametrize(("free_mb", "source"), [(1536, "measured"), (100, "data sheet")])
def test_a_timing_survives_a_gpu_with_little_free_memory(gpu, cache, free_mb, source):
    taken = torch.empty(gpu.free_bytes() - (free_mb << 20), dtype=torch.uint8, device="cuda")
    result = wb.measure(torch.nn.Linear(64, 64), torch.ones(8, 64), session=gpu, reps=6)
    del taken
    assert result.timing.median_ms and result.row["floor_source"] == source


def test_a_failed_fp8_probe_costs_only_its_own_rate_and_is_not_cached(gpu, monkeypatch, cache):
    monkeypatch.setenv("STUB_NO_CUBLASLT", "1")
    assert set(gpu.ceilings(["bf16", "fp8_e4m3"]).tflops) == {"bf16"}
    monkeypatch.setenv("STUB_NO_CUBLASLT", "0")
    assert set(gpu.ceilings(["bf16", "fp8_e4m3"]).tflops) == {"bf16", "fp8_e4m3"}


def test_a_fault_in_the_conv_sweep_is_an_error_and_gets_a_new_worker(study, stub, monkeypatch, tmp_path):
    sliced = torch_builder.sliced

    def faulty(shape, weight, slicing, count):
        if count == 2:
            stub.stub_fault()
        if count == 3:
            raise RuntimeError("no such kernel")
        return sliced(shape, weight, slicing, count)

    monkeypatch.setattr(torch_builder, "sliced", faulty)
    before = InlineWorker.started
    rows = study("conv_slices", size="tiny", only="dl5", cfg="auto,h2,h3,h4", calls=1)["rows"]
    assert [row["status"] for row in rows] == ["ok", "error", "rejected", "ok"]
    assert "cuda:0 faulted" in rows[1]["reason"] and "illegal memory access" in rows[1]["reason"]
    assert InlineWorker.started - before >= 2


def test_a_jax_cell_that_was_asked_for_fails_without_jax(study):
    with pytest.raises(wb.WorkbenchError, match="jax is not installed"):
        study("pi05_views", frontends="jax_bf16", **PI05)


def test_a_time_after_a_profile_says_that_cupti_is_attached(gpu, monkeypatch):
    monkeypatch.setattr(hardware, "left_attached", set())
    trace = gpu.capture(torch.neg, X)
    assert wb.time_replays(trace, reps=3).observers == ""
    live.spans(trace.replay, cuda=True)
    assert "CUPTI" in wb.time_replays(trace, reps=3).observers


def test_the_advice_after_a_hang_resets_only_that_gpu(monkeypatch, tmp_path):
    class Hung(InlineWorker):
        device = None

        def call(self, config, timeout_s):
            raise WorkerFailed("timeout", "no result")

        def start(self, setup, timeout_s):
            super().start(lambda: None, timeout_s)
            if InlineWorker.started > before + 1:  # the health check's
                raise WorkerFailed("timeout", "no result")

    before = InlineWorker.started
    monkeypatch.setattr(sweep, "Worker", Hung)
    run = wb.start_run("hang", values={"device": "cuda:1", "out": tmp_path})
    with pytest.raises(wb.WorkbenchError, match="--gpu-reset -i GPU-22222222-"):
        wb.sweep(dict, n=1, run=run, worker="fresh")
    run.abandon()


def test_a_warm_up_lasts_until_the_clocks_have_risen(gpu, monkeypatch):
    monkeypatch.setattr(timing, "GPU_WARM_UP_S", 0.05)
    trace = gpu.capture(torch.neg, X)
    start = time.perf_counter()
    wb.time_replays(trace, warmup=1, reps=3)
    assert time.perf_counter() - start >= 0.05


def test_a_check_finds_that_this_gpu_computes_nothing():
    model = torch.nn.Linear(64, 64)
    checked = wb.check_port(model, copy.deepcopy(model).cuda(), torch.randn(8, 64))
    assert (checked.verdict, checked.check.rel_l2) == ("wrong", 1)


def test_a_module_with_only_cpu_kernels_runs_there_and_says_so(study):
    def quantised(model):
        return torch.ao.quantization.quantize_dynamic(model, {nn.Linear})

    def model():
        return nn.Sequential(nn.Linear(64, 64)), torch.ones(4, 64)

    result = wb.measure(quantised(model()[0]), torch.ones(4, 64), device="cuda", warmup=1, reps=3)
    assert (result.about.device.kind, "ran on the CPU" in result.warnings[0]) == ("cpu", True)
    run = study("your_model", model=model, port=quantised, warmup=1, reps=3)
    assert (run["status"], run["device"]["kind"], len(warnings_of(run, "fallback"))) == ("ok", "cpu", 1)


@pytest.mark.parametrize("dtype", [None, "tf32"])
def test_a_function_multiplies_in_float32_unless_tf32_is_asked_for(dtype):
    seen = set()

    def matmul(x):
        matmul.seen.add(torch.backends.cudnn.allow_tf32)
        return x @ x

    matmul.seen = seen  # a set that it closed over would be its state, and be put back
    result = wb.measure(matmul, X, device="cuda", dtype=dtype, warmup=1, reps=3)
    assert (result.work.dtype, result.row["numerics"]) == (dtype or "float32", "native")
    assert result.timing.samples_ms and (True in seen) == (dtype == "tf32")


def test_weights_drawn_on_the_gpu_are_seeded_before_cuda_has_started():
    code = "import torch\nfrom workbench.backends.seeding import seeded\n"
    code += "with seeded(7): print(torch.cuda.initial_seed())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["7"]


def test_a_count_follows_the_tf32_flags_of_the_call():
    model = nn.Sequential(nn.Conv1d(8, 8, 1), nn.Linear(8, 8)).cuda()
    with float32_precision("float32"):
        torch.backends.cudnn.allow_tf32 = True  # torch's default
        ops = wb.count(model, torch.ones(1, 8, 8)).ops.query("flops > 0")
    assert list(ops.dtype) == ["tf32", "float32"]


class MadeUpKernels(torch.profiler.profiler.profile):
    """The host's real events, with a kernel for each matmul, as CUPTI would add."""

    def __init__(self, **options):
        super().__init__(**options | {"activities": [torch.profiler.ProfilerActivity.CPU]})

    def export_chrome_trace(self, path):
        super().export_chrome_trace(path)
        events = json.loads(Path(path).read_text())["traceEvents"]
        matmuls = [event for event in events if event["name"] == "aten::addmm"]
        events += [event | {"cat": "kernel", "name": "gemm", "dur": 4} for event in matmuls]
        Path(path).write_text(json.dumps(events))


def test_a_live_profile_of_a_module_and_of_a_graph(gpu, monkeypatch):
    monkeypatch.setattr(hardware, "left_attached", set())
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).cuda(), torch.ones(4, 8)
    with pytest.raises(wb.WorkbenchError, match="no kernel"):
        wb.profile(model, x)
    monkeypatch.setattr(torch.profiler, "profile", MadeUpKernels)
    eager, captured = wb.profile(model, x, dtype="bf16"), wb.profile(gpu.capture(model, x))
    for found in (eager, captured):
        assert (list(found.ops.module), found.busy_ms) == (["0", "1"], pytest.approx(0.008))
        assert found.floor_ms and found.about.device.kind == "cuda"
    assert "the GPU waits for the host" in set(eager.advice.issue) - set(captured.advice.issue)


def measure(model, inputs):
    return wb.measure(model, inputs, warmup=0, reps=3)


def test_the_users_own_graph_survives_a_call():
    x, stream, graph = torch.randn(8, 64).cuda(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        x @ x.T
    with torch.cuda.graph(graph, stream=stream):
        y = x @ x.T
    for _ in range(STREAMS):
        cuda_graphs.capture(lambda: x @ x.T)
    measure(nn.Linear(64, 64).cuda(), x)
    graph.replay()
    assert y.cpu().shape == (8, 8)


def test_a_cpu_reference_and_the_current_device_stay():
    places = set()
    model = nn.Linear(64, 64)
    model.register_forward_hook(lambda _, __, y: places.add(str(y.device)))
    torch.cuda.set_device(0)
    wb.check_port(model, nn.Linear(64, 64).to("cuda:1"), torch.randn(8, 64))
    assert (places, torch.cuda.current_device()) == ({"cpu"}, 0)


@pytest.mark.parametrize("place", ["cuda", "cpu"])
def test_lengths_stay_on_the_host(place):
    class Packed(nn.Linear):
        def forward(self, x, lengths):
            return super().forward(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True).data)

    inputs = (torch.randn(2, 5, 64).to(place), torch.tensor([5, 3]))
    assert measure(Packed(64, 64).cuda(), inputs).work.flops == 2 * 8 * 64 * 64


def test_a_large_model_is_not_copied():
    with torch.device("cuda"):
        model = nn.Sequential(*(nn.Linear(8192, 8192, bias=False, dtype=torch.bfloat16) for _ in range(400)))
        row = torch.ones(1, 8192, dtype=torch.bfloat16)
    assert measure(model, row).work.total_bytes == 50 << 30


def test_a_cache_that_keeps_its_device_is_replayed():
    class Cache:
        def __init__(self, keys):
            self.keys, self.device = keys, keys.device

    class Step(nn.Linear):
        def forward(self, x, cache):
            return super().forward(x) + cache.keys.mean(0)

    x = torch.randn(8, 64).cuda()
    assert len(wb.check_port(Step(64, 64).cuda(), Step(64, 64).cuda(), (x, Cache(x))).outputs) == 1


def test_a_capture_that_runs_other_kernels_says_so():
    class Attention(nn.Linear):
        def forward(self, x):
            mask = x.new_ones(16, 16, dtype=torch.bool) if torch.cuda.is_current_stream_capturing() else None
            return nn.functional.scaled_dot_product_attention(super().forward(x), x, x, mask)

    result = measure(Attention(64, 64).cuda(), torch.randn(1, 2, 16, 64).cuda())
    assert "other_kernels" in map(RunWarning.kind_of, result.warnings)


def test_a_search_plans_for_the_gpu_in_hand():
    data = [torch.randn(rows, 64) for rows in range(4, 8)]  # on the stub, only their shapes tell them apart
    found = wb.search_precision(nn.Linear(64, 64).cuda(), data, error_budget=0.1)
    assert "H100" in found.about.device.name
