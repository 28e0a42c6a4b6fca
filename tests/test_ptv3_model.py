"""PTv3's tables, network and checkpoint reader, against oracles."""

import dataclasses

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from safetensors.numpy import load_file
from support import GOLDENS

import workbench as wb
from workbench.models.ptv3 import boxes, checkpoint, network, street, tables, weights
from workbench.models.ptv3.config import SIZES
from workbench.models.ptv3.torch_ops import HostModel, TorchPointOps

TINY, FULL = SIZES["tiny"], SIZES["full"]
GOLDEN = load_file(GOLDENS / "ptv3_tiny_golden.safetensors")
WEIGHTS = {name: x for name, x in GOLDEN.items() if not name.startswith("io.")}
FRAME = tables.prepare(GOLDEN["io.points"], TINY)
COUNTS = {
    "nebula_vls128.pcd": [124942, 72890, 33398, 12598, 4373],
    "ndt_omp_251370668.pcd": [13141, 6361, 2739, 1072, 403],
    "nebula_xt32m.pcd": [1189, 389, 127, 47, 20],
    "pcl_room_scan1.pcd": [10632, 4047, 1366, 405, 129],
    "pcl_lamppost.pcd": [149, 53, 23, 8, 4],
}


def forward(frame, caps, dtype="float32"):
    model = HostModel(weights.fold(WEIGHTS, TINY, True), TINY, tables.inputs(frame, TINY, caps, True), dtype)
    return network.walk(network.graph(model.modules), model.step)


def test_every_tensor_of_the_golden():
    taps = forward(FRAME, FRAME.counts)
    ours = taps | {
        "points": FRAME.points,
        "counts": np.array(FRAME.counts),
        "point_to_voxel": FRAME.point_to_voxel,
        "feat": FRAME.feat,
        "pred_labels": taps["pred_probs"].argmax(axis=1),
        "det.query_labels": taps[network.TOP_K] // TINY.cells,
    }
    for s, level in enumerate(FRAME.levels):
        ours |= {f"grid_coord_{s}".removesuffix("_0"): level.grid, f"cluster_{s}": level.cluster}
    expected = {name[3:].removeprefix("tap."): x for name, x in GOLDEN.items() if name.startswith("io.")}
    assert len(expected) == 53
    for name, x in expected.items():
        channels_first = x.ndim == 3 or name.startswith(("det.head", "det.query_heatmap"))
        x = x.reshape(len(x), -1).T if channels_first else x
        np.testing.assert_allclose(ours[name], x, rtol=0, atol=1e-4, err_msg=name)


def test_true_size():
    shapes = weights.shapes(FULL, det=True)
    assert weights.parameter_count({name: np.empty(shape, bool) for name, shape in shapes.items()}) == 34_044_615
    assert weights.shapes(TINY, det=True) == {name: x.shape for name, x in WEIGHTS.items()}
    assert (FULL.grid, FULL.side) == ((2048, 2048, 67), 256)


def test_z_codes():
    grid = np.array([[1, 2, 3], [1024, 1024, 25], [2047, 0, 66]])
    assert tables.z_code(grid).tolist() == [29, 6442455553, 4908796204]
    assert tables.z_code(grid[:, [1, 0, 2]]).tolist() == [43, 6442455553, 2454529178]


@pytest.mark.parametrize("name", COUNTS)
def test_voxel_counts_of_real_frames(shared, name):
    assert tables.prepare(wb.read_points(shared / "samples/lidar" / name), FULL).counts == COUNTS[name]


def test_a_point_just_inside_the_far_edge_stays_on_the_grid():
    corner = np.nextafter(np.array([[*FULL.high, 1]], np.float32), np.float32(0))
    assert tables.prepare(corner, FULL).levels[0].grid.tolist() == [[2047, 2047, 66]]


@pytest.mark.parametrize("count", [1, 20, 1800])
@pytest.mark.parametrize("margin", [0, 1, 33, 700])
def test_padding_changes_no_real_row(count, margin):
    frame = tables.prepare(FRAME.points[FRAME.point_to_voxel >= 0][:count], TINY)
    caps = tables.capacities(frame.counts, TINY, margin)
    assert all(cap % 32 == 0 and margin <= cap - n < margin + 32 for cap, n in zip(caps, frame.counts, strict=True))
    plain, folded = forward(frame, frame.counts), weights.fold(WEIGHTS, TINY, True)
    model = HostModel(folded, TINY, tables.inputs(frame, TINY, caps, True))

    def poisoned(tap, *inputs):
        """If any real row read a padded one, it would become NaN."""
        x, level = model.step(tap, *inputs), model.modules[tap].level
        if level is not None:
            x[frame.counts[level] :] = np.nan
        return x

    padded = network.walk(network.graph(model.modules), poisoned, {network.TOP_K: plain[network.TOP_K]})
    for tap in plain.keys() - {network.TOP_K, "det.heat_nms", "det.query_heatmap_score"}:  # ties may flip these
        np.testing.assert_allclose(padded[tap][: len(plain[tap])], plain[tap], atol=1e-4, err_msg=tap)


@given(st.integers(0, 10**6))
def test_sparse_convolution_is_a_dense_one_read_at_the_voxels(seed):
    rng = np.random.default_rng(seed)
    grid = np.unique(rng.integers(0, 5, (rng.integers(1, 60), 3)), axis=0)
    x, w = rng.standard_normal((len(grid), 3), np.float32), rng.standard_normal((2, 3, 3, 3, 3), np.float32)
    dense = torch.zeros(3, 5, 5, 5)
    dense[:, *grid.T] = torch.tensor(x.T)
    expected = torch.conv3d(dense[None], torch.tensor(w).permute(0, 4, 1, 2, 3), padding=1)[0][:, *grid.T].T
    table = tables.neighbours(grid, grid.max(axis=0) + 1)
    ops = TorchPointOps({"w": w.reshape(2, -1).T, "b": np.zeros(2, np.float32)})
    found = ops.sparse_conv(torch.tensor(x), torch.tensor(np.where(table < 0, len(grid), table)), "w", "b")
    np.testing.assert_allclose(found, expected, atol=1e-5)


@given(st.integers(0, 10**6))
def test_aliasing_follows_the_published_rule(seed):
    rng, shape = np.random.default_rng(seed), np.array([4, 4, 3])
    grid = rng.permutation(np.unique(rng.integers(0, 4, (40, 3)), axis=0))  # z = 3 is outside the shape
    owner, expected = {}, np.full((len(grid), 27), -1)
    for row, (x, y, z) in enumerate(grid):
        owner.setdefault((x * 4 + y) * 3 + z, row)
    for row, voxel in enumerate(grid):
        expected[row, 13] = row
        for tap in range(13):
            x, y, z = near = voxel + np.array([tap // 9, tap // 3 % 3, tap % 3]) - 1
            if (near >= 0).all() and (near < shape).all() and (hit := owner.get((x * 4 + y) * 3 + z)) is not None:
                expected[row, tap] = hit
                if expected[hit, 26 - tap] < 0:
                    expected[hit, 26 - tap] = row
    np.testing.assert_array_equal(tables.neighbours(grid, shape), expected)


def test_the_modes_differ_only_with_points_from_4_68_m():
    def same(points):
        alias, exact = (tables.prepare(points, FULL, mode).levels for mode in tables.MODES)
        return [np.array_equal(a.neighbours, b.neighbours) for a, b in zip(alias, exact, strict=True)]

    points = street.scan()
    assert same(points[points[:, 2] < 4.679]) == [True] * 5
    assert same(points) == [True] + [False] * 4


def test_boxes_are_decoded_in_metres():
    taps = {
        network.TOP_K: np.array([5, 65536 + 5]),
        "det.query_heatmap_score": np.array([[0.2, 0.9], [0.1, 0.8]]),
        "det.head.heatmap": np.zeros((2, 2)),
        "det.head.center": np.array([[0.0, 0], [138, 128]]),
        "det.head.dim": np.log([[1, 1, 1], [4, 2, 1]]),
        "det.head.rot": np.array([[0.0, 1], [1, 0]]),
    }
    best = boxes.decode(taps, FULL)[0]
    np.testing.assert_allclose(best, [9.6, 0, 4, 2, np.pi / 2, 0.4], atol=1e-6)
    np.testing.assert_allclose(np.ptp(boxes.outline(best), axis=0), [2, 4])


def export(folder, values=WEIGHTS, nodes=(), inputs=()):
    """Three files as the exporter writes them, but with only the nodes that the reader looks at."""
    for name, prefix in zip(checkpoint.FILES, ("encoder", "seg3d", "b"), strict=True):
        tensors = [numpy_helper.from_array(x, key) for key, x in values.items() if key.startswith(prefix)]
        declared = [helper.make_tensor_value_info(key, 1, None) for key in inputs]
        onnx.save(helper.make_model(helper.make_graph(list(nodes), name, declared, [], tensors)), folder / name)
    return folder


def constant(name, value):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value)))


def test_a_checkpoint_gives_its_own_dimensions(tmp_path):
    stored, alias = "encoder.enc.enc0.block0.norm1.0.bias", "encoder.enc.enc0.block1.norm1.0.bias"
    nodes = [
        helper.make_node("Identity", [stored], [alias]),
        constant("count", 20),
        helper.make_node("Unsqueeze", ["count", "axis"], ["k"]),
        helper.make_node("TopK", ["heat", "k"], ["values", "indices"]),
        constant("classes", [0, 1, 2, 3]),
        helper.make_node("Gather", ["heat", "classes"], ["large"], axis=1),
        helper.make_node("MaxPool", ["large"], ["peaks"]),
    ]
    export(tmp_path, {name: x for name, x in WEIGHTS.items() if name != alias}, nodes)
    config, values = checkpoint.load(tmp_path, FULL, det=True)
    assert config == dataclasses.replace(TINY, low=FULL.low, high=FULL.high, window=512, nms_classes=(0, 1, 2, 3))
    assert values.keys() == WEIGHTS.keys()
    for name, x in values.items():
        np.testing.assert_array_equal(x, WEIGHTS[stored if name == alias else name])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"inputs": ["voxels"]}, "the later PTv3"),
        ({"nodes": [helper.make_node("Mod", ["a", "b"], ["c"], "/enc/enc0/block0/attn/Mod")]}, "borrowing rows"),
        ({"values": {n: x for n, x in WEIGHTS.items() if "classifier" not in n}}, "no tensor seg3d_head.classifier"),
        ({"values": WEIGHTS | {"seg3d_head.classifier.bias": np.zeros(3)}}, r"is \[3\], and PTv3 needs \[15\]"),
    ],
)
def test_other_models_are_refused(tmp_path, options, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        checkpoint.load(export(tmp_path, **options), TINY, det=False)


def test_missing_and_truncated_files_are_named(tmp_path):
    path = export(tmp_path) / "ptv3_det3d_head.onnx"
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(wb.WorkbenchError, match=r"det3d_head\.onnx: it is truncated"):
        checkpoint.load(tmp_path, TINY, det=True)
    path.unlink()
    assert checkpoint.load(tmp_path, TINY, det=False)[0] == TINY
    with pytest.raises(wb.WorkbenchError, match=r"has no ptv3_det3d_head\.onnx"):
        checkpoint.load(tmp_path, TINY, det=True)
