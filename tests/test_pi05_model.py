import dataclasses
import functools
import json
import math

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from support import GOLDENS

import workbench as wb
from workbench.core import arrays, formats
from workbench.models.pi05 import config, costs, inputs, network, on_jax, on_torch
from workbench.models.pi05.checkpoint import TIED_TABLE, Safetensors
from workbench.models.pi05.config import EXPERT, PREFIX, PROJECTOR, SIZES, TOKEN_TABLE, VISION
from workbench.models.pi05.layout import Layout
from workbench.models.pi05.orbax import Orbax
from workbench.models.pi05.quantized import Scheme, awq_scales
from workbench.models.pi05.weights import Synthetic

GOLDEN = GOLDENS / "pi05_tiny_golden.safetensors"
golden = load_file(GOLDEN)
TINY = SIZES["tiny"]
OPS = {"torch": on_torch.TorchPi05, "jax": on_jax.JaxPi05}
FRAMES = inputs.synthetic(3, 2, TINY.image)
NOISE = golden["io.noise"]


def tiny(*scheme, framework="torch", **options):
    return OPS[framework](Layout(Synthetic(TINY), [2, 5, 108], 2), Scheme(*scheme), **options)


def actions(ops, samples=3):
    frames = ops.xp.asarray(FRAMES)
    if ops.scales:
        ops.calibrate(frames[:samples], 99.9)
    return arrays.to_numpy(network.infer(ops, TINY, frames[0], ops.put(NOISE)))[-1]


@pytest.mark.parametrize("views", [1, 2, 3])
@pytest.mark.parametrize("framework", OPS)
@pytest.mark.slow
def test_matches_the_golden(framework, views):
    weights = Safetensors(GOLDEN)
    ops = OPS[framework](Layout(weights, golden["io.tokens"].tolist(), views), Scheme("float32"))
    whole = functools.partial(network.infer, ops, weights.config)
    given = (golden["io.images"][:views].transpose(0, 2, 3, 1), NOISE)
    with wb.open_session("cpu", framework) as session:  # XLA takes seconds to compile it, so once is enough
        path = session.capture(whole, *given).replay() if views == 3 else whole(*map(session.upload, given))
    assert np.abs(arrays.to_numpy(path)[-1] - golden[f"io.expected_actions_{views}v"]).max() < 2e-4


def test_true_size_has_the_real_keys_and_the_known_work():
    real = json.loads((GOLDENS / "pi05_keys.json").read_text())
    ours = config.shapes(SIZES["full"])
    assert ours == {key: tuple(shape) for key, shape in real.items() if "lm_head" not in key}
    assert sum(map(math.prod, ours.values())) == 3_353_433_872
    layout = Layout(Synthetic(SIZES["full"]), range(10), 2)
    counted = costs.count(layout, "fp8")
    assert sum(op.flops for op in counted["prefix"] if op.op == "linear") == 2 * 522 * 1_876_951_040
    assert sum(op.weights[op.name] for op in counted["expert"] if op.dtype == "fp8_e4m3") == 10 * 311_427_072
    assert sum(spec.dtype == "nvfp4" for spec in layout.plan("fp4").values()) == 2 * 17


@pytest.mark.parametrize("framework", OPS)
def test_rounding_agrees_with_the_formats(framework):
    ops = OPS[framework].__new__(OPS[framework])
    ops.one, rng = 1.0, np.random.default_rng(0)
    x = (rng.standard_normal((64, 64)) * np.geomspace(1e-4, 1e3, 64)[:, None]).astype(np.float32)
    x[0, :8] = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]  # the ties
    wanted = np.clip(x, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    assert np.array_equal(ops.round_e4m3(ops.xp.asarray(x)), wanted)
    for tensor_scale, oracle in ((False, formats.round_to), (True, formats.round_scaled)):
        ops.scheme = Scheme("fp4", tensor_scale=tensor_scale)
        values, scale = ops.round_nvfp4(ops.xp.asarray(x))
        assert np.allclose(values * scale, oracle(x, "nvfp4"), rtol=1e-6, atol=0)


def test_each_scheme_and_switch_gives_its_own_close_answer():
    exact = actions(tiny("float32"))
    schemes = [("bf16",), ("fp8",), ("fp4",), ("fp4", False), ("fp4", True, False), ("fp4", True, True, True)]
    errors = [wb.check_close(actions(tiny(*scheme)), exact).rel_l2 for scheme in schemes]
    assert len(set(errors)) == len(errors)
    assert 0 < errors[0] < errors[1] / 2 and max(errors) < 0.3


def test_scales_are_a_percentile_across_samples_for_each_step():
    ops, frames = tiny("fp8"), torch.tensor(FRAMES)
    with pytest.raises(wb.WorkbenchError, match="calibrate it first"):
        network.infer(ops, TINY, frames[0], ops.put(NOISE))

    def scale(samples, percentile=99.9):
        ops.calibrate(samples, percentile)
        return float(ops.input_scales["prefix.0.down"])

    alone = sorted(scale(frames[i : i + 1]) for i in range(3))
    assert scale(frames, 75) == pytest.approx((alone[1] + alone[2]) / 2) and alone[1] < alone[2]
    assert len(ops.input_scales) == 4 * TINY.prefix.layers - 3 + 10 * 4 * TINY.expert.layers
    assert len({float(ops.input_scales[f"expert.0.qkv@{step}"]) for step in range(10)}) > 5


def test_awq_helps_a_loud_channel():
    assert awq_scales(np.array([0, 1, 4, 7.0])) == pytest.approx([0.25, (1 / 3) ** 0.5, (4 / 3) ** 0.5, (7 / 3) ** 0.5])
    ops, name = tiny("fp4", True, True, True), "prefix.0.down"
    ops.calibrate(torch.tensor(FRAMES), 99.9)
    x = torch.randn(64, TINY.prefix.mlp, generator=torch.Generator().manual_seed(0)) * ops.smoothing[name] ** 2
    exact = x.numpy() @ ops.layout.recipes[name].make().T
    plain = tiny("fp4", False, True, True)
    plain.calibrate(torch.tensor(FRAMES), 99.9)
    with_awq, without = (wb.check_close(o.matmul(x, name, None), exact).rel_l2 for o in (ops, plain))
    assert with_awq < without < 0.2


@pytest.mark.parametrize("framework", OPS)
def test_the_native_fp8_gemm_equals_the_emulated_one(framework):
    native, emulated = tiny("fp8", framework=framework, native_fp8=True), tiny("fp8", upcast=True)
    x = np.random.default_rng(0).standard_normal((2, 5, 32))
    assert "float8" in str(native.weights["vision.0.up"].dtype)

    def layer(ops, x):
        norm = network.Norm("layer", 1e-6, "vision.0.norm2.scale", "vision.0.norm2.shift")
        hidden = ops.linear(x, "vision.0.up", "vision.0.up.bias", norm=norm, act="gelu_tanh")
        return ops.linear(hidden, "vision.0.down", "vision.0.down.bias", residual=x)

    compiled = functools.partial(layer, native)
    compiled = jax.jit(compiled) if framework == "jax" else compiled
    assert wb.check_close(compiled(native.upload(x)), layer(emulated, emulated.upload(x)))


@pytest.mark.slow
def test_jax_calibrates_nvfp4_as_torch_does():
    ours, theirs = tiny("fp4", framework="jax"), tiny("fp4")
    assert wb.check_close(actions(ours, 1), actions(theirs, 1)).cosine > 0.97
    assert wb.check_close(ours.smoothing["prefix.0.gate_up"], theirs.smoothing["prefix.0.gate_up"], 0.05)


def assert_holds_the_golden(weights, rounded=lambda x: x):
    assert weights.config == Safetensors(GOLDEN).config
    for key in config.shapes(weights.config):
        assert np.array_equal(weights.read(key), rounded(golden[key])), key
    assert np.array_equal(weights.embed([7, 3]), rounded(golden[TOKEN_TABLE][[7, 3]]))


def test_key_variants_and_bf16(tmp_path):
    def renamed(key):
        key = TIED_TABLE if key == TOKEN_TABLE else key
        return "model." + key.replace("vision_model.", "").replace("time_mlp", "action_time_mlp")

    tensors = {renamed(key): x.astype(ml_dtypes.bfloat16) for key, x in golden.items()}
    save_file(tensors | {"paligemma_with_expert.gemma_expert.lm_head.weight": NOISE}, tmp_path / "model.safetensors")
    assert_holds_the_golden(Safetensors(tmp_path), lambda x: x.astype(ml_dtypes.bfloat16).astype(np.float32))


@pytest.mark.parametrize(("change", "words"), [(None, "has no"), (NOISE, r"shape \[10, 32\]")])
def test_a_mismatched_checkpoint_names_the_file_and_the_key(tmp_path, change, words):
    key = EXPERT + "layers.1.mlp.up_proj.weight"
    save_file({k: x for k, x in (golden | {key: change}).items() if x is not None}, tmp_path / "model.safetensors")
    with pytest.raises(wb.WorkbenchError, match=words) as error:
        Safetensors(tmp_path)
    assert key in str(error.value) and "model.safetensors" in str(error.value)


def openpi_tree():
    """The golden's weights as openpi's JAX model holds them."""

    def dense(key, kernel=np.transpose, bias=(-1,), name="kernel"):
        return {name: kernel(golden[key + ".weight"]), "bias": golden[key + ".bias"].reshape(bias)}

    def stacked(layer, count):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *map(layer, range(count)))

    def block(i):
        at = f"{VISION}encoder.layers.{i}."
        attention = {
            name: dense(f"{at}self_attn.{name[0]}_proj", lambda w: w.T.reshape(16, 2, 8), (2, 8))
            for name in ("query", "key", "value")
        } | {"out": dense(at + "self_attn.out_proj", lambda w: w.T.reshape(2, 8, 16))}
        return {f"LayerNorm_{n}": dense(f"{at}layer_norm{n + 1}", name="scale") for n in (0, 1)} | {
            "MultiHeadDotProductAttention_0": attention,
            "MlpBlock_0": {f"Dense_{n}": dense(f"{at}mlp.fc{n + 1}") for n in (0, 1)},
        }

    def norms(name, key):
        return {
            name: {"scale": golden[f"{PREFIX}{key}.weight"]},
            name + "_1": {"Dense_0": dense(f"{EXPERT}{key}.dense")},
        }

    def gemma(i):
        layer = norms("pre_attention_norm", f"layers.{i}.input_layernorm") | {"attn": {}}
        layer |= norms("pre_ffw_norm", f"layers.{i}.post_attention_layernorm")
        for root, n in ((PREFIX, ""), (EXPERT, "_1")):
            q, k, v, o = (golden[f"{root}layers.{i}.self_attn.{x}_proj.weight"].T for x in "qkvo")
            gate, up, down = (golden[f"{root}layers.{i}.mlp.{x}_proj.weight"].T for x in ("gate", "up", "down"))
            layer["attn"] |= {
                f"q_einsum{n}": {"w": np.stack(np.split(q, 4, axis=1))},
                f"kv_einsum{n}": {"w": np.stack([k[None], v[None]])},
                f"attn_vec_einsum{n}": {"w": np.stack(np.split(o, 4))},
            }
            layer[f"mlp{n}"] = {"gating_einsum": np.stack([gate, up]), "linear": down}
        return layer

    img = {
        "embedding": dense(VISION + "embeddings.patch_embedding", lambda w: np.einsum("oihw->hwio", w)),
        "pos_embedding": golden[VISION + "embeddings.position_embedding.weight"][None],
        "Transformer": {
            "encoderblock": stacked(block, 2),
            "encoder_norm": dense(VISION + "post_layernorm", name="scale"),
        },
        "head": dense(PROJECTOR),
    }
    llm = {"embedder": {"input_embedding": golden[TOKEN_TABLE]}, "layers": stacked(gemma, 3)} | norms(
        "final_norm", "norm"
    )
    top = {key: dense(key) for key in ("action_in_proj", "action_out_proj", "time_mlp_in", "time_mlp_out")}
    return jax.tree.map(np.ascontiguousarray, top | {"PaliGemma": {"img": img, "llm": llm}})


@pytest.mark.parametrize("other_layout", [False, True])
def test_reads_what_orbax_wrote(tmp_path, other_layout):
    import orbax.checkpoint as ocp

    tree = jax.tree.map(lambda x: {"value": x}, openpi_tree()) if other_layout else openpi_tree()
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=not other_layout, use_zarr3=other_layout)
    ocp.Checkpointer(handler).save(tmp_path / "params", {"params": tree})
    assert_holds_the_golden(Orbax(tmp_path))
    metadata = tmp_path / "params/_METADATA"
    metadata.write_text(metadata.read_text().replace("pos_embedding", "other"))
    with pytest.raises(wb.WorkbenchError, match="params has no PaliGemma/img/pos_embedding"):
        Orbax(tmp_path)


@pytest.mark.slow
def test_jax_on_a_cpu_upcasts_a_matrix_only_when_it_is_used():
    deep = config.Stack(6, 128, 2, 16, 512)
    sizes = dataclasses.replace(TINY, prefix=deep, expert=deep, steps=1)
    with wb.open_session("cpu", "jax") as session:
        ops = on_jax.make_ops(session, Layout(Synthetic(sizes), [2], 2), Scheme("bf16"))
        trace = session.capture(functools.partial(network.infer, ops, sizes), FRAMES[0], NOISE, verify=False)
        memory = trace.program.memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 2  # all at once would be twice as much
