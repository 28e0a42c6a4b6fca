"""The PTv3 study: verdicts on injected faults, dumps as people make them, and the notebook."""

import copy
import dataclasses
import functools
import json
import random
import types

import ml_dtypes
import numpy as np
import pytest
import support
from test_ptv3_model import FRAME, GOLDEN, TINY, export

import workbench as wb
from workbench.models.ptv3 import network, weights
from workbench.models.ptv3.torch_ops import HostModel
from workbench.report import comparable
from workbench.studies import ptv3_taps as study
from workbench.studies.ptv3_taps import device

MODULES = network.modules(TINY, det=True)
BLOCK = "encoder.enc.enc1.block0"


@pytest.fixture
def start(tmp_path):
    """A run on the golden's points, and its reference."""
    np.save(tmp_path / "points.npy", GOLDEN["io.points"])

    def start(**changes):
        base = {"size": "tiny", "frame": tmp_path / "points.npy", "crop": 0, "device": "cpu", "threads": 1}
        values = support.defaults("ptv3_taps", out=tmp_path, **base | changes)
        run = wb.start_run("ptv3_taps", study.Params, values)
        return run, study.prepare(run)

    return start


@pytest.fixture
def from_dump(start, tmp_path):
    def from_dump(taps, **changes):
        np.savez(tmp_path / "dump.npz", **taps)
        return live(*start(device_taps=tmp_path / "dump.npz", **changes))

    return from_dump


def live(run, reference):
    """The notebook's steps up to its rows."""
    port = study.replay(run, reference)
    checked = None
    if port.has_values:
        p = run.params
        checked = wb.check_port(*study.to_compare(port), dtype=port.dtype, slack=p.slack, tolerance=p.tolerance)
    rows = run.add_rows(study.tap_rows(port, checked))
    report = study.write_bringup(run, port, checked is not None and checked.about.dtype)
    run.close()
    return types.SimpleNamespace(rows=rows, port=port, checked=checked, report=report)


def emulation(reference, dtype):
    return HostModel(reference.folded, TINY, reference.inputs, dtype).step


def wrong(comparison):
    return [row["tap"] for row in comparison.rows if row["status"] == "wrong"]


class Faulty(study.Builtin):
    """The built-in port with a fault in one module."""

    def __init__(self, tap, fault, seed, setup):
        super().__init__(setup)
        rng, module, ops, chosen = random.Random(seed), self.modules[tap], copy.copy(self.ops), []
        place, eps = rng.random(), rng.choice([1e-3, 1e-4, 1e-12])

        def transposed(name):
            w = self.ops.weight(name)
            if not chosen and w.ndim == 2 and min(w.shape) > 1 and rng.random() < 0.7:
                chosen.append(name)
            return w.T.reshape(w.shape) if name in chosen else w

        if fault == "transposed":
            ops.weight = transposed
            ops.packed = lambda x, name: None  # a packed matrix is not read through `weight`
        if fault == "epsilon":  # LayerNorm's is `eps`, and BatchNorm's 1e-5 in place of 1e-3
            shifted = {name: x - np.float32(99e-5) * name.endswith("_var") for name, x in setup.weights.items()}
            ops = self.make_ops(weights.fold(shifted, setup.config, setup.det))
            ops.norm = lambda x, norm: self.ops.norm(x, dataclasses.replace(norm, eps=eps))

        def run(net, *inputs):
            y = module.run(dataclasses.replace(net, ops=ops), *inputs).clone()
            if fault == "lost row":
                y[int(place * (len(y) if module.level is None else setup.frame.counts[module.level]))] = 0
            return 2 * y if fault == "scale" else y

        self.modules[tap] = dataclasses.replace(module, run=run)


@pytest.mark.parametrize(
    ("dtype", "faults"),
    [
        ("bf16", {BLOCK: "transposed", "seg3d_head.dec.dec1.up": "lost row", "det.norm3": "scale"}),
        ("bfp8_b", {"encoder.enc.enc2.down": "lost row"}),
        ("float32", {"encoder.embedding": "epsilon", "seg3d_head.dec.dec2.block0": "epsilon"}),
    ],
)
@pytest.mark.slow
def test_a_fault_in_a_module_is_named_and_no_other(start, monkeypatch, dtype, faults):
    run, reference = start(det=True, no_teacher=True, dtype=dtype)
    assert wrong(live(run, reference)) == []
    for seed, (tap, fault) in enumerate(faults.items()):
        monkeypatch.setattr(device, "Builtin", functools.partial(Faulty, tap, fault, seed))
        faulty = live(run, reference)
        assert (faulty.report["first_bad_tap"], wrong(faulty)) == (tap, [tap])


def test_slack_multiplies_every_limit(start, from_dump):
    _, reference = start()
    sound = emulation(reference, "bf16")
    taps = network.walk(reference.graph, lambda tap, *inputs: sound(tap, *inputs) * (1.014 if tap == BLOCK else 1))
    assert [wrong(from_dump(taps, dtype="bf16", slack=slack)) for slack in (1, 2)] == [[BLOCK], []]


def test_a_fault_that_only_the_chained_graph_has_is_named(start, monkeypatch):
    class Overwrites(study.Builtin):
        def replay(self, variant, inputs):
            taps = super().replay(variant, inputs)
            if variant == "taps":
                taps[BLOCK][:32] = 0
            return taps

    monkeypatch.setattr(device, "Builtin", Overwrites)
    comparison = live(*start(eager_check=True))
    assert (wrong(comparison)[0], comparison.report["replay_vs_eager_seg_equal"]) == (BLOCK, False)


def test_a_replay_that_ignores_its_inputs_is_wrong(start, monkeypatch):
    monkeypatch.setattr(wb.Trace, "load", lambda *_: None)
    assert wrong(live(*start()))[0] == "encoder.embedding"


@pytest.mark.parametrize(("dtype", "lost"), [("fp16", []), ("bfp4_b", ["pred_probs"])])
def test_an_emulated_format_says_so_and_has_no_time(start, dtype, lost):
    run, reference = start(dtype=dtype, margin=100)
    comparison = live(run, reference)
    assert (wrong(comparison), comparison.checked.first_bad) == (lost, None)  # four bits leave no answer, by no fault
    assert {row["numerics"] for row in comparison.rows} == {"emulated"}
    assert comparison.report["replay_taps_s"] is comparison.port.trace is None


@pytest.mark.parametrize(
    ("error", "verdict"), [(0, "right"), (2e-6, "right"), (4e-4, "undecided"), (3e-3, "undecided")]
)
def test_float32_taps_of_a_mixed_precision_port_need_their_format(start, from_dump, error, verdict):
    _, reference = start()
    rng = np.random.default_rng(0)

    def step(tap, *inputs):
        x = reference.step(tap, *inputs)
        return x * (1 + error * rng.standard_normal(x.shape, np.float32))

    taps = network.walk(reference.graph, step)
    assert (from_dump(taps).checked.verdict, from_dump(taps, dtype="bf16").checked.verdict) == (verdict, "right")


def test_a_centre_may_err_by_a_bf16_rounding_only_if_it_is_bf16(start, from_dump):
    _, reference = start(det=True)
    taps, tap = network.walk(reference.graph, emulation(reference, "bf16")), "det.head.center"
    assert wrong(from_dump(taps | {tap: taps[tap].astype(ml_dtypes.bfloat16)}, det=True)) == []
    assert wrong(from_dump(taps | {tap: taps[tap] * 1.002}, det=True)) == [tap]


def test_a_dump_of_a_smaller_crop_gets_a_hint(start, from_dump):
    _, reference = start(det=True, crop=5)
    found = from_dump(reference.taps, det=True)
    assert "check that frame, crop" in study.hint(found.port, found.rows)


def doubles_a_weight_in_place(setup):
    setup.weights[f"{BLOCK}.mlp.0.fc2.weight"] *= 2
    return study.Builtin(setup)


def test_a_port_cannot_change_the_reference(start):
    comparison = live(*start(port="test_ptv3_taps:doubles_a_weight_in_place"))
    assert wrong(comparison) == [BLOCK]


def test_two_dumps_are_compared_only_on_the_same_frame(start, tmp_path):
    def record(taps, **changes):
        np.savez(tmp_path / "dump.npz", **taps)
        run, reference = start(device_taps=tmp_path / "dump.npz", **changes)
        study.replay(run, reference)
        return run.record

    before = record({BLOCK: np.ones(3)})
    np.save(tmp_path / "elsewhere.npy", GOLDEN["io.points"])
    assert comparable.obstacles(before, record({BLOCK: np.zeros(3)}, frame=tmp_path / "elsewhere.npy")) == []
    np.save(tmp_path / "points.npy", GOLDEN["io.points"][1:])
    assert "(frame)" in comparable.obstacles(before, record({BLOCK: np.ones(3)}))[0]
    other = record({BLOCK: np.ones(3)}, frame="sample", crop=3, mode="exact")
    assert [text.split(":")[0] for text in comparable.obstacles(before, other)] == [
        f"another model ({name})" for name in ("crop", "mode", "frame")
    ]


def test_the_coarsest_module_ranks_first(start, from_dump):
    _, reference = start()
    fine, coarse = emulation(reference, "bf16"), emulation(reference, "bfp4_b")
    taps = network.walk(reference.graph, lambda tap, *inputs: (coarse if tap == BLOCK else fine)(tap, *inputs))
    gains = study.gains(from_dump(taps).port)
    best = max(gains, key=lambda tap: gains[tap]["gain"])
    misses = [
        np.linalg.norm(t["pred_probs"] - reference.taps["pred_probs"])
        for t in (network.walk(reference.graph, fine), taps)
    ]
    assert (best, gains[best]["gain"]) == (BLOCK, pytest.approx(1 - misses[0] / misses[1], abs=0.03))


def test_upstream_s_own_tensors_are_a_sound_dump(from_dump, tmp_path):
    taps = {name: x for name, x in GOLDEN.items() if name.startswith("io.")}
    comparison = from_dump(taps, det=True, checkpoint=export(tmp_path))
    assert (comparison.report["dtype"], wrong(comparison)) == ("float32", [])
    rows = {row["tap"]: row for row in comparison.rows}
    assert sum(row["status"] == "ok" for row in rows.values()) == 38
    assert rows["bev_neck.bev_projector"]["reason"] == "the port has no such tap"
    assert rows["pred_labels"]["reason"] == "the reference has no such tap"
    assert comparison.report["det_topk_shared"] == 20


@pytest.mark.parametrize("order_as", ["input", "npy", "npz", "coordinates"])
def test_a_dump_in_another_layout(start, from_dump, tmp_path, order_as):
    _, reference = start(det=True)
    rng, sound = np.random.default_rng(0), emulation(reference, "bf16")
    orders = {s: rng.permutation(n) for s, n in enumerate(FRAME.counts) if s == 0 or order_as in ("npz", "coordinates")}
    if order_as == "input":
        orders[0] = np.array(list(dict.fromkeys(FRAME.point_to_voxel[FRAME.point_to_voxel >= 0])))
    np.save(tmp_path / "order.npy", orders[0])
    np.savez(tmp_path / "order.npz", **{f"level{s}": order for s, order in orders.items()})
    options = {"det": True, "tap_names": {f"t{i}": tap for i, tap in enumerate(MODULES)}}
    row_order = {"input": "input", "coordinates": None}.get(order_as, tmp_path / f"order.{order_as}")

    def dump(step, coordinates=order_as == "coordinates"):
        taps = {f"grid_coord_{s}": FRAME.levels[s].grid[order] for s, order in orders.items() if coordinates}
        for i, (tap, x) in enumerate(network.walk(reference.graph, step).items()):
            if tap == network.TOP_K:
                taps[f"t{i}"] = np.pad(x, (0, 12)).astype(np.float32)[None]
                continue
            x = np.pad(
                x[orders.get(MODULES[tap].level, slice(None))], [(0, 0), (0, -x.shape[1] % 32)], constant_values=9
            )
            if len(x) == TINY.cells:
                x = x.T.reshape(1, -1, 32, 32) if i % 2 else x.reshape(1, 32, 32, -1)
            else:
                x = np.pad(x, [(0, 45), (0, 0)], constant_values=np.nan)[None, None]
            taps[f"t{i}"] = x.astype(ml_dtypes.bfloat16)
        return taps

    comparison = from_dump(dump(sound), row_order=row_order, **options)
    assert (comparison.report["dtype"], {row["status"] for row in comparison.rows}) == ("bf16", {"ok"})
    if order_as == "coordinates":  # which reorders every level
        faulty = dump(lambda tap, *inputs: sound(tap, *inputs) * (2 if tap == BLOCK else 1))
        assert wrong(from_dump(faulty, **options)) == [BLOCK]
        unordered = from_dump(dump(sound, coordinates=False), **options)
        assert "give row_order" in study.hint(unordered.port, unordered.rows)


@pytest.mark.parametrize(
    ("tap", "spoil"),
    [
        (BLOCK, lambda x: x[:-1]),
        (BLOCK, lambda x: x * np.nan),
        (BLOCK, lambda x: x[0, 0]),
        ("pred_probs", lambda x: x * np.inf),
        ("det.heat_nms", lambda x: np.roll(x, 1, axis=0)),
        (network.TOP_K, lambda x: x + 10**6),
        (network.TOP_K, lambda x: x[[0] * len(x)]),
        (network.TOP_K, lambda x: x[:3]),
    ],
)
def test_a_broken_tap_is_named_and_the_notebook_reaches_its_end(start, tmp_path, tap, spoil):
    _, reference = start(det=True)
    np.savez(tmp_path / "dump.npz", **reference.taps | {tap: spoil(reference.taps[tap])})
    options = {"size": "tiny", "frame": tmp_path / "points.npy", "crop": 0, "det": True, "threads": 1}
    record = support.run_cells("ptv3_taps", tmp_path, device_taps=tmp_path / "dump.npz", **options).record
    assert (record["status"], record["summary"]["first_bad_tap"]) == ("failed", tap)
    assert tap in record["finding"]


@pytest.mark.parametrize(
    ("taps", "options", "cause"),
    [
        ({"mine": np.ones(3)}, {}, r"dump\.npz has no tap that the reference has.*\(mine\)"),
        ({"a": np.ones(3)}, {"tap_names": "{a: encoder.embeding}"}, "did you mean encoder.embedding"),
        ({"a": np.ones(3), BLOCK: np.ones(3)}, {"tap_names": {"a": BLOCK}}, "both stand for"),
        ({BLOCK: np.array(["x"])}, {}, "not numbers"),
        ({BLOCK: np.ones(3), "grid_coord": np.ones((918, 3))}, {}, "does not list each of level 0's 918 voxels"),
        ({}, {"port": "a:b"}, "not both"),
    ],
)
def test_bad_dumps_get_one_line(from_dump, taps, options, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        from_dump(taps, **options)


def test_bad_parameters_get_one_line(start, tmp_path):
    np.save(tmp_path / "far.npy", np.array([[0, 0, 50.0]]))
    for options, cause in [
        ({"frame": tmp_path / "far.npy"}, r"far\.npy: no point is in the model's range .* z 50\.00 to 50\.00 m"),
        ({"frame": "nowhere.pcd"}, "nowhere.pcd.*no such file"),
        ({"mode": "alias"}, "did you mean alias-first"),
        ({"dtype": "nvfp4"}, "cannot be judged in nvfp4"),
        ({"margin": 10**9}, "GB of memory"),
        ({"save_taps": tmp_path / "points.npy"}, "a file that this run also uses"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=cause):
            start(**options)


def test_real_frames(start, shared):
    for path in (shared / "samples/lidar").iterdir():
        if path.name == "pcl_lamppost.pcd":
            with pytest.raises(wb.WorkbenchError, match=r"lamppost\.pcd: crop=8 leaves no point.* 1,771 points span x"):
                start(frame=path, crop=8)
        assert wrong(live(*start(frame=path, crop=0 if "lamppost" in path.name else 8))) == []


@pytest.mark.slow
def test_the_original_s_command_line_and_report(tmp_path):
    flags = "--crop 5 --det --qhead --eager-check --mode exact --margin 40 --threads 1 --size tiny --device cpu".split()
    paths = ["--json", tmp_path / "r.json", "--save-taps", tmp_path / "taps.npz", "--out", tmp_path]
    result = support.call(["workbench", "run", "ptv3_taps", *flags, *paths], tmp_path)
    assert result.code == 0, result.stderr
    record, report = result.record, json.loads((tmp_path / "r.json").read_text())
    assert record["summary"]["first_bad_tap"] is None
    assert [row["tap"] for row in record["rows"]] == list(MODULES) == np.load(tmp_path / "taps.npz").files
    assert all(row["status"] == "ok" and row["pcc"] > 0.9 and row["max_abs"] >= 0 for row in record["rows"])
    assert {"frame", "crop", "counts", "caps", "device", "capture_s", "replay_taps_s"} <= report.keys()
    assert 0.95 < report["seg_label_agreement"] < 1
    assert 0 < report["seg_prob_max_abs"] < 0.1 and 0 < report["seg_entropy_max_abs"] < 0.1
    assert report["replay_vs_eager_seg_equal"] is True
    assert 15 <= report["det_topk_shared"] <= 20
    assert [*report["taps"], *report["det_taps"]] == list(MODULES)
    for section in ("det_teacher", "det_qhead_golden_inputs"):
        assert all(report[section][tap]["pcc"] > 0.99 for tap in ("det.norm3", "det.head.dim", "query_heatmap_score"))
    assert result.report.count("<img") == 7
    assert support.said_twice(result) == []


def on_tenstorrent(tmp_path, **changes):
    def go():
        run = wb.start_run("ptv3_taps", study.Params, values)
        found = live(run, study.prepare(run))
        return found.rows, found.report, list(found.port.variants)

    support.needs_ttnn()
    values = support.defaults("ptv3_taps", out=tmp_path, det=True, eager_check=True, threads=1, **changes)
    return support.in_subprocess(go)


@pytest.mark.slow
def test_true_size_builds_on_the_mock(tmp_path):
    rows, summary, variants = on_tenstorrent(tmp_path, device="tt-mock", crop=5, qhead=True, dtype="bfp8_b")
    assert [(row["tap"], row["pcc"], row["reason"]) for row in rows] == [
        (tap, None, "the mock computes no values") for tap in MODULES
    ]
    assert summary["capture_s"] is summary["seg_label_agreement"] is None
    assert variants == ["dettaps", "detteacher", "qhead", "taps"]


@support.simulator
def test_values_on_the_simulator(tmp_path):
    np.save(tmp_path / "points.npy", GOLDEN["io.points"][:300])
    options = {"size": "tiny", "frame": tmp_path / "points.npy", "crop": 0, "no_teacher": True}
    rows, summary, variants = on_tenstorrent(tmp_path, device="tt", **options)
    assert ({row["status"] for row in rows}, variants) == ({"ok"}, ["dettaps", "taps"])
    assert summary["seg_label_agreement"] > 0.9
    assert summary["replay_vs_eager_seg_equal"]
