"""Real ttnn, on its mock and on the simulator. Each test has a process of its own, as ttnn keeps its first board."""

import types

import numpy as np
import pytest
from gr00t_files import write_checkpoint
from support import defaults, examples, in_subprocess, needs_ttnn, papermill, run_cells, simulator

import workbench as wb
from workbench.studies import denoise


@pytest.fixture(autouse=True)
def ttnn_is_installed():
    needs_ttnn()


def test_formats_equal_ttnns_host_conversion():
    def compare():
        from workbench.core.arrays import to_numpy

        rng = np.random.default_rng(0)
        gaussian = rng.standard_normal((256, 512), np.float32)
        any_bits = rng.integers(0, 1 << 32, (256, 512), np.uint32).view(np.float32)
        ties = rng.integers(-512, 512, (256, 512)).astype(np.float32) / 4
        cases = [gaussian * np.float32(scale) for scale in (1, 1e-37, 1e-39, 1e37)]
        cases += [np.nan_to_num(any_bits), ties, gaussian * np.exp(4 * gaussian[::-1]), gaussian[:33, :50]]
        with wb.open_session("tt-mock") as session:
            for dtype in ("bf16", "bfp8_b", "bfp4_b"):
                for index, x in enumerate(cases):
                    theirs, ours = to_numpy(session.tensor(x, dtype, on_device=False)), wb.formats.round_to(x, dtype)
                    differ = theirs.view(np.uint32) != ours.view(np.uint32)
                    assert not differ.any(), (dtype, index, x[differ][:4], theirs[differ][:4], ours[differ][:4])

    in_subprocess(compare)


@pytest.mark.slow
def test_the_mock_gives_no_time_keeps_its_board_and_enforces_the_warm_up(tmp_path):
    def use():
        import itertools
        import os

        from workbench.backends.ttnn.session import ttnn
        from workbench.core.host import lock

        x = np.ones((32, 32), np.float32)
        with wb.open_session("tt-mock", target="n150") as session:
            assert (session.device.mode, session.device.facts["grid"]) == ("mock", [8, 8])
            assert not lock.descriptors()
            assert os.environ["TT_METAL_CACHE"] != str(tmp_path)
            assert wb.time_replays(session.capture(ttnn.exp, x)).median_ms is None
            assert session.ceilings() is None
            for what in ("read", "bfp8_b", "bf16"):
                session.probe_trace(what)[0].release()
            session.device.mode = "real"  # for its ceilings alone: they need no probe
            sheet = session.ceilings()
            session.device.mode = "mock"
            assert (sheet.source, sheet.gbs, sheet.tflops["bfp4_b"]) == ("data sheet", 288, 64 * 4096 / 1e3)
            rows = itertools.count(64, 32)
            with pytest.raises(wb.WorkbenchError, match="cannot capture"):
                session.capture(lambda x: ttnn.pad(x, [(0, next(rows)), (0, 0)], 0), x)
        for device, options in (("tt", {}), ("tt-mock", {"target": "p150"})):
            with pytest.raises(wb.WorkbenchError, match="restart the kernel"):
                wb.open_session(device, **options)

    in_subprocess(use, {"TT_METAL_CACHE": str(tmp_path)})
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_each_version_builds_on_the_mock_and_holds_the_byte_models_bytes(tmp_path):
    cases = [("n15", "bf16", "tiny"), ("n16", "mixed_dit", "full"), ("n17", "bfp4_dit", "tiny")]
    values = [
        defaults("denoise", out=tmp_path, device="tt-mock", version=version, policy=policy, size=size)
        for version, policy, size in cases
    ]

    def build(values):
        from workbench.backends.ttnn.session import device_bytes
        from workbench.studies.denoise.builtin import BuiltinPort

        class Audited(BuiltinPort):
            def make_ops(self, session):
                ops = super().make_ops(session)
                assert {k: device_bytes(w) for k, w in ops.weights.items()} == {
                    k: s.nbytes for k, s in self.plan.items()
                }
                return ops

        job = denoise.prepare(wb.start_run("denoise", denoise.Params, values))
        with wb.open_session("tt-mock") as session:
            port = Audited(job)
            port.stages(session)
            assert port.actions().shape == (4, job.config.horizon, job.config.action_dim)

    in_subprocess(lambda: [build(one) for one in values])


@pytest.mark.parametrize("target", ["p150", "n300"])
@pytest.mark.slow
def test_ttnn_accepts_every_table_row(target):
    def build():
        from workbench.studies.denoise import tables, tenstorrent

        table = tables.read(tables.path_for(target))
        too_big = table.matmuls[0].model_copy(update={"n": 6144, "per_core_n": 192, "in0_block_w": 48})
        with wb.open_session("tt-mock", target=target) as session:
            tuner = tenstorrent.Tuner(session, tables.Resolved(table, {}, {}), heads=32)
            tuner.candidates = {(str(i), "given"): row for i, row in enumerate([*table.matmuls, *table.sdpa, too_big])}

            def capture(op, config):
                with tuner.captured(op, config):
                    return {}

            *trials, refused = wb.sweep(capture, tuner.configs).rows()
            return trials, refused

    trials, refused = in_subprocess(build)
    assert [trial for trial in trials if trial["status"] != "ok"] == []
    assert (refused["status"], "L1" in refused["reason"]) == ("rejected", True)


def test_tuning_keeps_the_fastest_right_candidate():
    def choose():
        from workbench.studies.denoise import tables, tenstorrent

        rows = tables.matmul_candidates(64, 1536, 6144, "bf16", 110)
        resolved = tables.Resolved(tables.Tables(), {"w": (None, rows[0])}, {})
        tuner = tenstorrent.Tuner(types.SimpleNamespace(grid=(11, 10)), resolved, heads=32)
        trials = [{"status": "ok", "median_ms": 0.009}, {"status": "wrong", "median_ms": 0.001}]
        trials.append({"status": "ok", "median_ms": 0.005})
        written = tuner.best_yaml([config | trial for config, trial in zip(tuner.configs, trials, strict=False)])
        assert written == tables.Tables(matmuls=[rows[2].model_copy(update={"us": 5.0})]).to_yaml()

    in_subprocess(choose)


@pytest.mark.slow
def test_the_notebook_on_the_mock(tmp_path):
    result = in_subprocess(lambda: run_cells("denoise", tmp_path, device="tt-mock", size="tiny", tune="true"))
    (row,) = result.record["rows"]
    assert (result.code, result.record["device"]["mode"], row["dtype"]) == (0, "mock", "bfp8_b")
    assert (row["median_ms"], row["first_call_ms"], row.get("rel_l2")) == (None, None, None)
    assert "us: null" in (result.folder / "tables.yaml").read_text()


@simulator
@pytest.mark.parametrize("version", ["n15", "n16", "n17"])
def test_the_denoise_matches_the_golden_on_the_simulator(tmp_path, version):
    folder = write_checkpoint(tmp_path / "model", version)
    result = papermill("denoise", tmp_path, device="tt", checkpoint=folder, sample=folder / "sample.npz")
    (row,) = result.record["rows"]
    assert (result.code, result.record["device"]["mode"], row["median_ms"]) == (0, "simulated", None)
    assert result.record["summary"]["reference_max_abs"] < 1e-5
    assert 0 < row["rel_l2"] < 0.03


@simulator
def test_the_trace_rules_on_the_simulator():
    def use():
        from workbench.backends.ttnn.session import ttnn
        from workbench.core.arrays import to_numpy

        x = np.random.default_rng(0).standard_normal((32, 32), np.float32)
        with wb.open_session("tt") as session:
            trace = session.capture(lambda x: ttnn.neg(ttnn.neg(ttnn.neg(x))), x)
            assert trace.check.passed
            later = [session.upload(x * 0 + i) for i in range(6)]  # where the trace's temporaries were
            assert wb.check_close(trace.replay(2 * x), -2 * x).passed
            assert [to_numpy(tensor).mean() for tensor in later] == list(range(6))

            with pytest.raises(wb.WorkbenchError, match="cannot capture"):
                session.capture(lambda x: ttnn.neg(x).cpu(), x)
            assert wb.check_close(trace.replay(x), -x).passed

    in_subprocess(use)


@simulator
def test_gelu_is_the_tanh_form_on_the_simulator():
    def errors():
        from workbench.backends.ttnn.ops import TtnnOps, ttnn
        from workbench.core.arrays import to_numpy
        from workbench.core.ops import TensorSpec
        from workbench.studies.denoise import tables, tenstorrent

        x = wb.formats.round_to(np.linspace(-3, 1, 1024).reshape(32, 32), "bf16")
        expected = 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
        with wb.open_session("tt") as session:
            ops = TtnnOps(session, {"w": np.eye(32, dtype=np.float32)}, {"w": TensorSpec((32, 32), "bf16")})
            tiles = ops.upload(x)
            row = tables.matmul_candidates(32, 32, 32, "bf16", 1)[0]
            config = tenstorrent.matmul_config(row, session.grid, "gelu_tanh")
            results = [
                ttnn.gelu(tiles, fast_and_approximate_mode=True),
                ops.activation(tiles, "gelu_tanh"),
                ops.linear(tiles, "w", act="gelu_tanh"),
                ttnn.linear(tiles, ops.weight("w"), program_config=config, compute_kernel_config=ops.exact),
            ]
            return [float(np.abs(to_numpy(y) - expected).max()) for y in results]

    table, *ours = in_subprocess(errors)
    assert max(ours) <= 2**-8 < table / 4, (table, ours)  # one step of bf16 below 1


@pytest.mark.parametrize("device", ["tt-mock", pytest.param("tt", marks=simulator, id="simulator")])
@pytest.mark.slow
def test_the_documented_port_with_its_own_traces(tmp_path, device):
    (tmp_path / "own.py").write_text(examples("devices")[0])
    result = papermill("denoise", tmp_path, device=device, size="tiny", port=f"{tmp_path / 'own.py'}:OwnTraces")
    assert "OwnTraces" in result.ok["implementation"]
    assert result.record["warning_kinds"] == ["plan_unchecked", "unverified"]
    assert "MiB by dtype, each tensor once: bf16" in result.stdout


@simulator
def test_an_adopted_trace_is_replayed_and_never_captured_again_on_the_simulator():
    def use():
        from workbench.backends.ttnn.session import ttnn

        x = np.ones((32, 32), np.float32)
        with wb.open_session("tt") as session:
            buffer = session.tensor(x)
            ttnn.neg(buffer)
            own = ttnn.begin_trace_capture(session.mesh, cq_id=0)
            y = ttnn.neg(buffer)
            ttnn.end_trace_capture(session.mesh, own, cq_id=0)
            trace = session.adopt(lambda: ttnn.execute_trace(session.mesh, own, cq_id=0, blocking=False), y)
            session.write(buffer, 3 * x)
            assert np.array_equal(trace.replay(), -3 * x)
            later = session.tensor(x)
            trace.replay()
            assert [warning.kind for warning in trace.warnings] == ["unverified", "trace_memory"], later

    in_subprocess(use)


@simulator
def test_each_fidelity_is_emulated_on_the_simulator():
    def errors():
        from workbench.backends.ttnn.session import compute_config, ttnn
        from workbench.core import fidelity
        from workbench.core.arrays import to_numpy

        rng = np.random.default_rng(0)
        x = wb.formats.round_to(rng.standard_normal((32, 64)), "bf16")
        found = {}
        with wb.open_session("tt") as session:
            for dtype in ("bf16", "bfp8_b"):
                w = wb.formats.round_to(rng.standard_normal((64, 32)), dtype)
                for name, (first, second) in fidelity.BITS.items():
                    options = {"compute_kernel_config": compute_config(name), "dtype": ttnn.float32}
                    y = to_numpy(ttnn.matmul(session.tensor(x), session.tensor(w, dtype), **options))
                    emulated = fidelity.truncated(x, first) @ fidelity.truncated(w, second)
                    found[dtype, name] = wb.check_close(y, emulated).rel_l2, wb.check_close(y, x @ w).rel_l2
        return found

    found = in_subprocess(errors)
    print(found)
    assert max(unexplained for unexplained, _ in found.values()) < 1e-3
    assert found["bf16", "LoFi"][1] > 0.02 > found["bf16", "HiFi2"][1] > 2e-3
