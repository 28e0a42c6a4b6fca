"""`session.count` on every back end."""

import io
import re

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
import torch
from support import examples, in_subprocess, needs_ttnn
from torch import nn
from torch.nn import functional

import workbench as wb
from workbench.backends.onnx.batch import cost, prepare

pytestmark = pytest.mark.filterwarnings("ignore")
TOKENS = np.array([[1, 2, 2, 7] * 10])  # 40 rows, 3 of them distinct
FLOPS = 2 * 40 * 64 * (192 + 64) + 4 * 40 * 40 * 64
VALUES_READ = 3 * 64 + 64 * 192 + 192 + 64 * 64


def ones(*shape):
    return np.ones(shape, np.float32)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(100, 64)
        self.qkv = nn.Linear(64, 192)
        self.out = nn.Linear(64, 64, bias=False)

    def forward(self, tokens):
        q, k, v = self.qkv(self.table(tokens)).reshape(1, 40, 3, 2, 32).permute(2, 0, 3, 1, 4)
        return self.out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(1, 40, 64))


def exported(module, *inputs):
    file = io.BytesIO()
    torch.onnx.export(module, inputs, file, dynamo=False)
    return file.getvalue()


def count(framework, fn, *inputs):
    with wb.open_session("cpu", framework) as session:
        return session.count(fn, *inputs)


def jax_block():
    weights = {"table": jnp.ones((100, 64)), "qkv": jnp.ones((64, 192)), "bias": ones(192), "out": ones(64, 64)}

    def block(tokens):
        x = weights["table"][tokens] @ weights["qkv"] + weights["bias"]
        q, k, v = jnp.moveaxis(x.reshape(1, 40, 3, 2, 32), 2, 0)
        return jax.nn.dot_product_attention(q, k, v).reshape(1, 40, 64) @ weights["out"]

    return jax.jit(block)


@pytest.mark.parametrize(
    ("framework", "make", "named"),
    [
        ("torch", Block, "qkv"),
        ("jax", jax_block, "weights.qkv"),
        ("onnxruntime", lambda: exported(Block(), torch.tensor(TOKENS)), "/qkv/MatMul"),
    ],
)
def test_one_network_gives_the_same_work(framework, make, named):
    work = count(framework, make(), TOKENS)
    assert (work.flops, work.total_bytes, work.output_bytes) == (FLOPS, 4 * VALUES_READ, 4 * 40 * 64)
    assert work.input_bytes == (4 if framework == "jax" else 8) * 40
    assert (work.uncounted, work.ops.query("flops > 0").name.iloc[0]) == ([], named)


def on_the_mock():
    session = wb.open_session("tt-mock")
    import ttnn

    from workbench.backends.ttnn.session import compute_config

    weights = {
        "table": session.tensor(ones(100, 64), tiled=False),
        "qkv": session.tensor(ones(64, 192), "bfp8_b"),
        "bias": session.tensor(ones(192)),
        "out": session.tensor(ones(64, 64)),
    }

    def block(tokens):
        x = ttnn.embedding(tokens, weights["table"], layout=ttnn.TILE_LAYOUT)
        options = {"compute_kernel_config": compute_config("LoFi"), "memory_config": ttnn.L1_MEMORY_CONFIG}
        x = ttnn.reshape(ttnn.linear(x, weights["qkv"], bias=weights["bias"], **options), (1, 1, 40, 192))
        q, k, v = ttnn.experimental.nlp_create_qkv_heads(x, num_heads=2, num_kv_heads=2, transpose_k_heads=False)
        y = ttnn.experimental.nlp_concat_heads(ttnn.transformer.scaled_dot_product_attention(q, k, v, is_causal=False))
        return ttnn.matmul(y, ttnn.reshape(weights["out"], (1, 1, 64, 64)))

    kernel = session.tensor(ones(32, 3, 3, 3), tiled=False, on_device=False)
    sizes = {"in_channels": 3, "out_channels": 32, "batch_size": 1, "input_height": 8, "input_width": 8}

    def conv(x):
        window = {"kernel_size": (3, 3), "stride": (1, 1), "padding": (1, 1)}
        return ttnn.conv2d(input_tensor=x, weight_tensor=kernel, device=session.mesh, **sizes, **window)

    def too_large(x):
        return ttnn.to_memory_config(ttnn.repeat(x, (1, 4096)), ttnn.L1_MEMORY_CONFIG)

    first = session.count(block, TOKENS)
    trace = session.capture(block, TOKENS)
    again = session.count(block, TOKENS)
    trace.replay()
    return first, again, session.count(conv, ones(1, 1, 64, 3)), session.count(too_large, ones(1024, 32))


@pytest.mark.slow
def test_ttnn_gives_the_same_flops_with_tiles_placement_and_l1():
    needs_ttnn()
    work, again, conv, too_large = in_subprocess(on_the_mock)
    assert (work.flops, work.uncounted, work.warnings) == (FLOPS, [], [])
    by_weight = {"weights.qkv": 12 * 1088, "weights.bias": 6 * 2048, "weights.out": 4 * 2048, "weights.table": 3 * 128}
    assert work.bytes_by(lambda _, name: name) == by_weight
    assert (work.input_bytes, work.output_bytes) == (160, 4 * 2048)
    first = work.ops.query("flops > 0").iloc[0]
    assert list(first[["name", "dtype", "fidelity", "output_memory"]]) == [
        "weights.qkv",
        "bfp8_b",
        "LoFi",
        "L1 interleaved",
    ]
    assert 0 < work.peak_l1_bytes < work.l1_limit_bytes
    assert (again.costs, again.peak_l1_bytes) == (work.costs, work.peak_l1_bytes)
    assert (conv.flops, conv.uncounted) == (2 * 64 * 32 * 27, [])
    assert [warning.kind for warning in too_large.warnings] == ["l1_overflow"]


W = jnp.ones((8, 8))
STACK = jnp.ones((5, 8, 8))
STEP = 2 * 3 * 8 * 8


def transposed_conv(x):
    return jax.lax.conv_transpose(x.reshape(1, 3, 1, 8), STACK[:2, None], (2, 2), "VALID")


@pytest.mark.parametrize(
    ("fn", "steps", "matrices"),
    [
        (lambda x: jax.lax.scan(lambda y, w: (y @ w, y), x, STACK)[0], 5, 5),
        (lambda x: jax.lax.fori_loop(0, 4, lambda i, y: y @ STACK[i // 2], x), 4, 2),
        (lambda x: jax.lax.while_loop(lambda y: y.max() < 100, lambda y: y @ W, x), 3, 1),
        (lambda x: jax.lax.cond(x.sum() > 0, lambda: x @ W @ W.T, lambda: x), 2, 1),
        (lambda x: jax.checkpoint(lambda y: jax.nn.relu(y @ W))(x), 1, 1),
        (lambda x: jax.vmap(lambda row: W @ row)(x), 1, 1),
        (lambda x: [x @ W, x + 1][1], 0, 0),
        (transposed_conv, 2, 2),
    ],
)
def test_jax_is_counted_through_its_control_flow(fn, steps, matrices):
    work = count("jax", fn, ones(3, 8))
    assert (work.flops, work.total_bytes, work.uncounted) == (steps * STEP, matrices * 256, [])


def test_jax_lists_what_it_cannot_see_into():
    work = count("jax", lambda x: jax.pure_callback(np.matmul, x, x, W), ones(3, 8))
    assert "pure_callback" in work.uncounted[0]


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8, bias=False)

    def forward(self, x, steps):
        for _ in range(int(steps)):
            if x.size(0) > 1:
                x = self.layer(x)
        return x


def test_onnx_is_counted_through_loops_and_branches():
    graph = exported(torch.jit.script(Looping()), torch.ones(3, 8), torch.tensor(2))
    work = count("onnxruntime", graph, ones(3, 8), np.array(4))
    assert (work.flops, work.total_bytes, work.uncounted) == (4 * STEP, 256, [])


def test_an_int8_export_and_a_function_of_graphs(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    (tmp_path / "net.onnx").write_bytes(exported(nn.Linear(64, 64, bias=False), torch.ones(3, 64)))
    quantize_dynamic(tmp_path / "net.onnx", tmp_path / "int8.onnx")
    with wb.open_session("cpu", "onnxruntime") as session:
        model = session.load(tmp_path / "int8.onnx")
        once = session.count(model, ones(3, 64))
        twice = session.count(lambda x: model(model(x)), ones(3, 64))
        assert "runs no ONNX graph" in session.count(np.tanh, ones(3)).uncounted[0]
    assert (once.flops_by_dtype, once.total_bytes) == ({"int8": 2 * 3 * 64 * 64}, 64 * 64 + 4 + 1)
    assert (twice.flops, twice.total_bytes) == (2 * once.flops, once.total_bytes)


def test_a_real_policy_with_external_weights(shared):
    path = shared / "samples/policies/unitree_mjlab_g1/policy.onnx"
    matrices = [tensor.dims for tensor in onnx.load(path).graph.initializer if min(tensor.dims) > 1]
    work = count("onnxruntime", path, ones(1, 96))
    assert work.flops == sum(2 * np.prod(dims) for dims in matrices if len(dims) == 2)
    assert (work.total_bytes, work.input_bytes, work.output_bytes) == (4 * 217_821, 4 * 96, 4 * 29)


def test_a_rows_cost_gives_the_work_of_a_batch():
    graph = onnx.load_from_string(exported(nn.Linear(8, 4), torch.ones(1, 8)))
    one = cost.count(*prepare.one_row(graph))
    work = cost.total([one, one]).work(10, "fp16")
    assert (work.flops_by_dtype, work.total_bytes, work.input_bytes) == ({"fp16": 20 * 64}, 2 * 2 * 36, 20 * 32)


@pytest.mark.parametrize("code", examples("measuring")[1:])
def test_the_manuals_examples_run(code, capsys):
    exec(code, {})
    assert re.search("flops|x_floor|activation_bytes", capsys.readouterr().out)
