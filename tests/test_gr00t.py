import dataclasses
import json
import math

import ml_dtypes
import numpy as np
import pytest
from gr00t_files import write_checkpoint
from support import GOLDENS, defaults

import workbench as wb
from workbench.backends.torch.ops import TorchOps
from workbench.models.gr00t import checkpoint, config
from workbench.studies import denoise
from workbench.studies.denoise import results, tables

VERSIONS = ("n15", "n16", "n17")


@pytest.fixture
def prepare(tmp_path):
    def make(**changes):
        return denoise.prepare(wb.start_run("denoise", denoise.Params, defaults("denoise", out=tmp_path, **changes)))

    return make


def float32_actions(job, tiled=False):
    port = denoise.Planned(dataclasses.replace(job, tiled=tiled)).port
    weights = {name: job.weights.padded(name) for name in job.weights} if tiled else job.weights
    return port.run_eagerly(TorchOps(weights))[-1]


@pytest.mark.parametrize("tiled", [False, True], ids=["plain", "padded to tiles"])
@pytest.mark.parametrize("version", VERSIONS)
def test_matches_the_golden(prepare, tmp_path, version, tiled):
    folder = write_checkpoint(tmp_path / "model", version)
    job = prepare(checkpoint=folder, sample=str(folder / "sample.npz"))
    assert job.config.version == version
    assert np.abs(float32_actions(job, tiled) - job.sample.expected_actions).max() < 1e-5


@pytest.mark.parametrize("version", VERSIONS)
def test_true_size_has_the_reference_keys(version):
    expected = json.loads((GOLDENS / f"gr00t_{version}_action_head_keys.json").read_text())
    ours = {config.PREFIX + key: list(shape) for key, shape in config.key_shapes(config.FULL[version]).items()}
    assert ours == expected


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("mixed_dit", (2_054_168_576, 4_048_453_632, 4_049_117_184)),
        ("bf16", (3_752_861_696, 7_445_839_872, 7_446_503_424)),
        ("bfp4_dit", (1_148_198_912, 2_236_514_304, 2_237_177_856)),
    ],
)
def test_bytes_equal_the_reconstructed_plan(prepare, policy, expected):
    for version, total in zip(VERSIONS, expected, strict=True):
        job = prepare(version=version, policy=policy, dry_run=True)
        planned = denoise.Planned(job).work
        assert planned.total_bytes == total == planned.by_class().weight_bytes.sum()
        model = results.byte_model(planned, 4)
        assert 4 * model["shared_per_step_bytes"] + sum(model["step_tables_bytes"].values()) == total
        assert not job.weights.made


def test_a_gpu_streams_no_padding(prepare):
    job = prepare(policy="bf16", target="H100", dry_run=True)
    plan = denoise.Planned(job).port.upload_plan()
    assert 4 * sum(spec.nbytes for spec in plan.values() if len(spec.shape) == 2) == 6_705_119_232


@pytest.mark.parametrize("target", ["p100", "p150", "n150", "n300"])
def test_the_tables_cover_every_layout(prepare, target):
    from workbench.models.gr00t.sample import LAYOUTS

    for version, layout in [(v, name) for v in VERSIONS for name in LAYOUTS[v]]:
        job = prepare(version=version, layout=layout, target=target, dry_run=True)
        resolved = denoise.Planned(job).tables()
        assert len(resolved.matmuls) == 4 * job.config.blocks + 6
        assert all(row.m == 64 and row.cores <= math.prod(job.target.grid) for _, row in resolved.matmuls.values())


def test_a_missing_table_row_is_named(prepare, tmp_path):
    lines = tables.path_for("p150").read_text().splitlines()
    (tmp_path / "t.yaml").write_text("\n".join(x for x in lines if "k: 6144, n: 1536, dtype: bfp8_b" not in x))
    job = prepare(tables=tmp_path / "t.yaml", dry_run=True)
    with pytest.raises(wb.WorkbenchError, match=r"no row for \(64, 6144, 1536, 'bfp8_b'\).*ff2"):
        denoise.Planned(job).tables()


def test_tables_survive_a_round_trip(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {tuple(32 * int(n) for n in rng.integers(1, 200, 3)) for _ in range(50)}
    written = tables.Tables(matmuls=[tables.matmul_candidates(*shape, "bf16", 110)[-1] for shape in shapes])
    (tmp_path / "t.yaml").write_text(written.to_yaml())
    assert tables.read(tmp_path / "t.yaml") == written
    for row in written.matmuls:
        assert row.k // 32 % row.in0_block_w == row.per_core_n % row.out_subblock[1] == 0
        assert row.cores <= 110


def test_mixed_dtypes_load(prepare, tmp_path):
    def halve(tensors, _):
        for key in [key for key in tensors if key.startswith("action_head.")][::2]:
            tensors[key] = tensors[key].astype(ml_dtypes.bfloat16)

    folder = write_checkpoint(tmp_path / "model", "n16", halve)
    job = prepare(checkpoint=folder, sample=str(folder / "sample.npz"))
    assert 0 < wb.check_close(float32_actions(job), job.sample.expected_actions).rel_l2 < 0.01


def test_only_one_embodiment_is_read(prepare, tmp_path):
    def spoil_others(tensors, _):
        for key in [key for key in tensors if key.endswith((".W", ".b"))]:
            tensors[key] = tensors[key].copy()
            tensors[key][:2] = np.nan

    folder = write_checkpoint(tmp_path / "model", "n17", spoil_others)
    job = prepare(checkpoint=folder, sample=str(folder / "sample.npz"))
    assert np.abs(float32_actions(job) - job.sample.expected_actions).max() < 1e-5


FF = "action_head.model.transformer_blocks.3.ff.net.2.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, c: t.pop(FF), f"lacks {FF}"),
        (lambda t, c: t.update({FF: t[FF][:, :5].copy()}), rf"{FF} is \(24, 5\)"),
        (lambda t, c: c["diffusion_model_cfg"].update(num_layers=4), "config.json has no place"),
        (lambda t, c: c["diffusion_model_cfg"].update(num_layers=8), "lacks .*blocks.6"),
        (lambda t, c: c["diffusion_model_cfg"].update(norm_type="layer_norm"), "norm_type must be ada_norm"),
        (lambda t, c: c.update(use_vlln="false"), "not true or false"),
        (lambda t, c: c.update(model_type="llama"), "not GR00T"),
        (lambda t, c: c.update(action_horizon="five"), "action_horizon is 'five'"),
    ],
)
def test_a_mismatched_checkpoint_is_named(tmp_path, change, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        checkpoint.Checkpoint(write_checkpoint(tmp_path / "model", "n16", change))


def test_a_truncated_shard_is_named(tmp_path):
    shard = write_checkpoint(tmp_path / "model", "n16") / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(wb.WorkbenchError, match=rf"{shard.name} .* truncated"):
        checkpoint.Checkpoint(shard.parent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"noise": np.zeros((2, 5, 7))}, r"noise has the shape \[2, 5, 7\]"),
        ({"state": np.array([{}], object)}, "state in .* pickled"),
        ({"image_mask": np.zeros((1, 11), bool)}, "no image token"),
        ({"embodiment_id": np.array([7])}, "slots 0 to 2"),
    ],
)
def test_a_bad_sample_is_named(prepare, tmp_path, change, message):
    folder = write_checkpoint(tmp_path / "model", "n16")
    np.savez(tmp_path / "bad.npz", **dict(np.load(folder / "sample.npz")) | change)
    with pytest.raises(wb.WorkbenchError, match=message):
        prepare(checkpoint=folder, sample=str(tmp_path / "bad.npz"))


def test_cached_weights_are_the_same_and_are_used(prepare, tmp_path, monkeypatch):
    first = prepare(size="tiny", cache_root=tmp_path / "cache")
    first.weights.load()
    second, other = (prepare(size="tiny", cache_root=tmp_path / "cache", embodiment=e) for e in ("gr1", "unitree_g1"))
    assert not np.array_equal(other.weights["enc.action.W1"], first.weights["enc.action.W1"])
    monkeypatch.delattr(checkpoint.Synthetic, "read")
    assert all(np.array_equal(second.weights[name], first.weights[name]) for name in first.weights)
