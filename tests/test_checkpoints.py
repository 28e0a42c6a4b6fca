"""Checkpoints as people have them. A tensor or a setting that changes the answer is used, or is refused by name."""

import dataclasses
import json

import numpy as np
import onnx
import pytest
import safetensors.numpy
import yaml
from gr00t_files import write_checkpoint
from onnx import helper
from support import defaults, run_cells
from test_pi05_model import GOLDEN, golden, openpi_tree
from test_ptv3_model import FULL, WEIGHTS, constant, export

import workbench as wb
from workbench.backends.onnx.batch import prepare
from workbench.models.gr00t import checkpoint as gr00t
from workbench.models.gr00t import config as gr00t_config
from workbench.models.gr00t import sample
from workbench.models.pi05 import inputs
from workbench.models.pi05.checkpoint import Safetensors
from workbench.models.pi05.config import EXPERT, PREFIX, SIZES
from workbench.models.pi05.orbax import Orbax
from workbench.models.ptv3 import checkpoint as ptv3
from workbench.models.ptv3 import package
from workbench.models.sonic import standin
from workbench.models.sonic import weights as sonic
from workbench.studies import denoise, pi05_views, ptv3_taps

RNG = np.random.default_rng(0)


def save_orbax(folder, tree):
    import orbax.checkpoint as ocp

    ocp.Checkpointer(ocp.PyTreeCheckpointHandler()).save(folder / "params", {"params": tree})
    return folder


def with_lora(ranks):
    """The golden as openpi's models/lora.py adapts it: each factor has the rank on one of the last two axes."""
    tree = openpi_tree()
    layers = tree["PaliGemma"]["llm"]["layers"]
    for n, rank in zip(("", "_1"), ranks, strict=True):
        homes = [(layers["attn"][f"{name}_einsum{n}"], "w", "") for name in ("q", "kv", "attn_vec")]
        homes += [(layers[f"mlp{n}"], name, f"{name}_") for name in ("gating_einsum", "linear")]
        for home, name, stem in homes:
            *leading, rows, columns = home[name].shape
            home[f"{stem}lora_a"] = RNG.standard_normal((*leading, rows, rank), np.float32)
            home[f"{stem}lora_b"] = RNG.standard_normal((*leading, rank, columns), np.float32)
    return tree


def test_an_orbax_lora_is_merged_as_openpi_applies_it(tmp_path):
    tree = with_lora((16, 32))
    weights = Orbax(save_orbax(tmp_path, tree), horizon=10)
    assert ["LoRA" in warning for warning in weights.warnings] == [True]
    layers = tree["PaliGemma"]["llm"]["layers"]

    def added(key, x):
        return x @ (weights.read(key) - golden[key]).T

    for root, n in ((PREFIX, ""), (EXPERT, "_1")):
        q, kv, out = (layers["attn"][f"{name}_einsum{n}"] for name in ("q", "kv", "attn_vec"))
        mlp = layers[f"mlp{n}"]
        x = RNG.standard_normal((3, q["w"].shape[-2]))
        heads = RNG.standard_normal((3, *out["w"].shape[1:3]))
        hidden = RNG.standard_normal((3, mlp["linear"].shape[1]))
        narrow = np.einsum("TNH,NHL->TL", heads, out["lora_a"][1])  # the two einsums that openpi derives
        expected = {
            "self_attn.q_proj": (x, np.einsum("TD,NDL,NLH->TNH", x, q["lora_a"][1], q["lora_b"][1])),
            "self_attn.v_proj": (x, x @ kv["lora_a"][1, 1, 0] @ kv["lora_b"][1, 1, 0]),
            "self_attn.o_proj": (heads.reshape(3, -1), np.einsum("TL,NLD->TD", narrow, out["lora_b"][1])),
            "mlp.up_proj": (x, x @ mlp["gating_einsum_lora_a"][1, 1] @ mlp["gating_einsum_lora_b"][1, 1]),
            "mlp.down_proj": (hidden, hidden @ mlp["linear_lora_a"][1] @ mlp["linear_lora_b"][1]),
        }
        for name, (given, result) in expected.items():
            np.testing.assert_allclose(added(f"{root}layers.1.{name}.weight", given), result.reshape(3, -1), atol=1e-3)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (lambda: with_lora((4, 32)), "lora_a is .* its alpha is not stored"),
        (lambda: openpi_tree() | {"state_proj": {"kernel": np.ones(3)}}, "has state_proj/kernel"),
    ],
)
def test_orbax_arrays_that_cannot_be_used_are_named(tmp_path, tree, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        Orbax(save_orbax(tmp_path, tree()))


def pi05_folder(folder, config=None, extra=()):
    safetensors.numpy.save_file(golden | dict.fromkeys(extra, np.ones(2)), folder / "model.safetensors")
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("config", "asked", "horizon", "steps", "warned"),
    [
        ({"type": "pi05", "chunk_size": 50, "n_action_steps": 10, "num_inference_steps": 5}, None, 50, 5, False),
        ({"action_horizon": 15}, None, 15, 10, False),
        ({"action_horizon": 15}, 10, 10, 10, True),
        (None, None, 10, 10, True),
        (None, 50, 50, 10, False),
    ],
)
def test_pi05s_horizon_and_steps_are_the_checkpoints(tmp_path, config, asked, horizon, steps, warned):
    weights = Safetensors(pi05_folder(tmp_path, config), asked)
    assert weights.config == dataclasses.replace(Safetensors(GOLDEN).config, horizon=horizon, steps=steps)
    assert bool(weights.warnings) == warned


@pytest.mark.parametrize(
    ("config", "extra", "message"),
    [
        ({"chunk_size": 50, "action_horizon": 10}, [], "chunk_size and action_horizon"),
        ({"chunk_size": 0}, [], "chunk_size is 0"),
        ({"use_visual_memory": True}, [], "use_visual_memory"),
        ({"max_period": 1.0}, [], "max_period"),
        (None, [f"{EXPERT}layers.0.self_attn.q_proj.lora_A.weight"], "LoRA adapter"),
        (None, ["model.state_proj.weight"], "model.state_proj.weight, which"),
    ],
)
def test_what_pi05_cannot_use_is_named(tmp_path, config, extra, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        Safetensors(pi05_folder(tmp_path, config, extra))


def test_an_adapter_beside_the_weights_is_named(tmp_path):
    folder = write_checkpoint(tmp_path / "gr00t", "n16")
    for home, reader in ((pi05_folder(tmp_path), Safetensors), (folder, gr00t.Checkpoint)):
        (home / "adapter_config.json").write_text("{}")
        with pytest.raises(wb.WorkbenchError, match=r"LoRA adapter \(adapter_config.json\)"):
            reader(home)


@pytest.mark.parametrize(("masks", "views", "warned"), [([1, 1, 0], 2, False), ([1, 1, 1], 3, False), ([], 3, True)])
def test_a_masked_camera_is_no_view(tmp_path, masks, views, warned):
    frames = inputs.synthetic(1, 3, 28)[0]
    frames[2] = 0
    arrays = dict(zip(inputs.REFERENCE_KEYS, frames[:, None], strict=True))
    arrays |= {f"arg{3 + i}_mask": np.array([mask], bool) for i, mask in enumerate(masks)}
    arrays |= {"arg7_tokenized_prompt": [[2, 5]], "arg8_tokenized_prompt_mask": [[True, True]]}
    np.savez(tmp_path / "r.npz", arg9_noise=golden["io.noise"], pytorch_raw_output=golden["io.noise"], **arrays)
    reference = inputs.read_reference(tmp_path / "r.npz", SIZES["tiny"])
    assert np.array_equal(reference.images, frames[:views])
    assert bool(reference.warnings) == warned


@pytest.mark.parametrize("version", ["n15", "n16", "n17"])
def test_lerobots_groot_is_its_base_model_with_the_policys_steps_and_embodiment(tmp_path, version):
    base = write_checkpoint(tmp_path / "base", version)

    def as_lerobot(tensors, config):
        for key in list(tensors):
            tensors[f"_groot_model.{key}"] = tensors.pop(key)
        config.clear()
        config |= {"type": "groot", "base_model_path": str(base), "chunk_size": 3, "num_inference_timesteps": 2}
        config["embodiment_tag"] = "arm"

    folder = write_checkpoint(tmp_path / "tuned", version, as_lerobot)
    (folder / "embodiment_id.json").write_text('{"arm": 1}')
    values = defaults("denoise", out=tmp_path, checkpoint=folder, dry_run=True)
    job = denoise.prepare(wb.start_run("denoise", denoise.Params, values))
    assert (job.config, job.weights.slot) == (dataclasses.replace(gr00t.Checkpoint(base).config, steps=2), 1)


@pytest.mark.parametrize("version", ["n15", "n16", "n17"])
@pytest.mark.parametrize("base", ["nvidia/GR00T-N1.5-3B", "someone/their-model"])
def test_lerobots_groot_without_its_base_is_known_by_its_tensors(tmp_path, version, base):
    config = dataclasses.replace(gr00t_config.tiny(version), heads=32, head_dim=2, vl_heads=32, slots=2)
    shapes = gr00t_config.key_shapes(config)
    tensors = {f"_groot_model.action_head.{key}": np.zeros(shape, np.float16) for key, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"type": "groot", "base_model_path": base, "chunk_size": 50}))
    found = gr00t.Checkpoint(tmp_path)
    assert gr00t_config.key_shapes(found.config) == shapes
    assert (found.config.version, found.config.horizon) == (version, config.horizon)
    assert bool(found.warnings) == base.startswith("someone")


def test_a_tensor_of_groots_head_is_never_ignored(tmp_path):
    def change(tensors, _):
        tensors["action_head.action_decoder.layer3.W"] = np.ones(2)

    with pytest.raises(wb.WorkbenchError, match=r"action_decoder\.layer3\.W"):
        gr00t.Checkpoint(write_checkpoint(tmp_path / "model", "n17", change))


def test_a_state_with_a_history_axis(tmp_path):
    folder = write_checkpoint(tmp_path / "model", "n17")
    config = gr00t.Checkpoint(folder).config
    arrays = dict(np.load(folder / "sample.npz"))
    config = dataclasses.replace(config, state_dim=6)
    np.savez(tmp_path / "s.npz", **arrays | {"state": np.arange(6).reshape(1, 2, 3)})
    assert sample.read(tmp_path / "s.npz", config).state.tolist() == [[0, 1, 2, 3, 4, 5]]


NUSCENES = {"point_cloud_range": [-51.2, -51.2, -5.0, 51.2, 51.2, 3.0], "voxel_size": [0.05] * 3}


def release(folder, window=None, encoder=None, values=WEIGHTS):
    nodes = [constant("shape", [-1, window or 0, 3, 2, 16]), helper.make_node("Reshape", ["qkv", "shape"], ["y"])]
    export(folder, values, nodes if window else [])
    if encoder:
        (folder / package.NAME).write_text(yaml.safe_dump({"/**": {"ros__parameters": {"encoder": encoder}}}))
    return folder


@pytest.mark.parametrize(
    ("window", "encoder", "expected", "warned"),
    [
        (256, NUSCENES, (0.05, -51.2, 3.0, 256), False),
        (None, NUSCENES, (0.05, -51.2, 3.0, 1024), True),
        (512, None, (0.12, -122.88, 5.0, 512), True),
    ],
)
def test_ptv3s_geometry_is_the_releases(tmp_path, window, encoder, expected, warned):
    release(tmp_path, window, encoder)
    (tmp_path / "ptv3_encoder.onnx").rename(tmp_path / "encoder.onnx")  # as it was first named
    found = ptv3.read(tmp_path, FULL, det=True)
    assert (found.config.voxel, found.config.low[0], found.config.high[2], found.config.window) == expected
    assert bool(found.warnings) == warned


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 1024}, "another PTv3: put its ml_package_ptv3_encoder"),
        ({"encoder": NUSCENES | {"voxel_size": [0.1, 0.1, 0.2]}}, "voxel_size"),
        ({"encoder": NUSCENES | {"serialization_orders": ["hilbert"]}}, "serialization_orders"),
        ({"encoder": {"voxel_size": [0.1] * 3}}, "point_cloud_range is missing"),
        ({"values": WEIGHTS | {"encoder.enc.enc0.block0.attn.rpe.rpe_table": np.ones(2)}}, "rpe_table"),
    ],
)
def test_what_ptv3_cannot_use_is_named(tmp_path, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        ptv3.read(release(tmp_path, **options), FULL, det=False)


def test_a_missing_ptv3_names_the_tag_to_download(tmp_path):
    with pytest.raises(wb.WorkbenchError, match=r"--revision v4\.0"):
        ptv3.parts(tmp_path, det=False)


def two_mode_encoder(monkeypatch):
    monkeypatch.setattr(standin, "BRANCHES", dict(list(standin.BRANCHES.items())[:2]))
    model = standin.encoder(standin.HIDDEN["tiny"][0])
    constants = [node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"]
    (zeros,) = [tensor for tensor in (*constants, *model.graph.initializer) if list(tensor.dims) == [1, 3]]
    zeros.CopyFrom(onnx.numpy_helper.from_array(np.zeros((1, 2), np.float32), zeros.name))
    return model


def test_sonic_has_as_many_modes_as_encoders(monkeypatch):
    assert sonic.count_modes(prepare.one_row(standin.encoder(standin.HIDDEN["tiny"][0]))[0]) == 3
    assert sonic.count_modes(prepare.one_row(two_mode_encoder(monkeypatch))[0]) == 2


def test_the_pi05_study_runs_the_checkpoints_horizon(tmp_path):
    folder = pi05_folder(tmp_path, {"chunk_size": 50, "num_inference_steps": 5})
    run = wb.start_run(
        "pi05_views", pi05_views.Params, defaults("pi05_views", out=tmp_path, checkpoint=folder, dry_run=True)
    )
    config = pi05_views.prepare(run).config
    assert (config.horizon, config.steps, run.record["params"]["horizon"]) == (50, 5, 50)


def test_the_ptv3_study_fills_the_checkpoints_voxels(tmp_path):
    def voxels(folder):
        values = defaults("ptv3_taps", out=tmp_path, checkpoint=folder, crop=4, device="cpu", threads=1)
        return ptv3_taps.prepare(wb.start_run("ptv3_taps", ptv3_taps.Params, values)).setup.frame.counts[0]

    coarse = voxels(release(tmp_path, 512))
    assert voxels(release(tmp_path, 1024, NUSCENES)) > 1.2 * coarse


@pytest.mark.slow
def test_the_sonic_study_with_two_modes(tmp_path, monkeypatch):
    onnx.save(two_mode_encoder(monkeypatch), tmp_path / "model_encoder.onnx")
    onnx.save(standin.decoder(standin.HIDDEN["tiny"][1]), tmp_path / "model_decoder.onnx")
    quick = {"batch": 3, "repeats": 3, "max_batch": 4, "hz": 1, "device": "cpu", "engines": "ort_cpu,torch_cpu"}
    rows = run_cells("sonic_scaling", tmp_path / "runs", checkpoint=tmp_path, **quick).ok["rows"]
    assert {row["status"] for row in rows} == {"ok"}
