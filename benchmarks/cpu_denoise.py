"""The denoise on a CPU: the tuned path against plain torch and onnxruntime.

The three run the same network on the same weights, and take turns in one process, so that a change in the host's load
falls on each. Plain torch is `F.linear` for every matmul. onnxruntime runs in float32, since its CPU provider has no
bf16 matmul. The last figure is the cost of emulating a policy, in plain float32 passes.
"""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

import workbench as wb
from workbench.backends.torch.ops import TorchOps
from workbench.core import arrays, timing
from workbench.core.ops import Norm
from workbench.core.policy import policy_files, read_policy
from workbench.models.gr00t import network
from workbench.studies import denoise
from workbench.studies.denoise.builtin import BuiltinPort

TURNS = 9


class Params(denoise.Params):
    row_key = ("way",)


class OnnxOps:
    """The steps of the denoise as ONNX nodes. A tensor is its name; the weights stay outside the graph."""

    def __init__(self, job: denoise.Job) -> None:
        self.job = job
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.matrices: dict[str, np.ndarray] = {}

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, values: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def norm(self, x: str, norm: Norm) -> str:
        scale = self.job.weights[norm.scale] if norm.scale else np.ones(self.job.config.width, np.float32)
        shift = [self.constant(self.job.weights[norm.shift])] if norm.shift else []
        return self.node("LayerNormalization", x, self.constant(scale), *shift, epsilon=norm.eps)

    def linear(self, x: str, weight: str, bias: str, **rest: Any) -> str:
        self.matrices[weight] = self.job.weights[weight].T  # [out, in], as it lies in memory
        x = self.norm(x, rest["norm"]) if rest.get("norm") else x
        y = self.node("Gemm", x, weight, self.constant(self.job.weights[bias]), transB=1)
        if rest.get("act") == "relu":
            y = self.node("Relu", y)
        elif rest.get("act") == "silu":
            y = self.node("Mul", y, self.node("Sigmoid", y))
        elif rest.get("act") == "gelu_tanh":
            y = self.node("FastGelu", y, domain="com.microsoft")
        if (gate := rest.get("gate")) is not None:
            y = self.node("Mul", y, gate if isinstance(gate, str) else self.constant(np.float32(gate)))
        return self.node("Add", rest["residual"], y) if rest.get("residual") else y

    def split_heads(self, x: str, heads: Sequence[int]) -> list[str]:
        by_head = self.node("Reshape", x, self.constant([0, sum(heads), -1]))
        by_head = self.node("Transpose", by_head, perm=[1, 0, 2])
        ends = np.cumsum(heads)
        return [
            self.node("Slice", by_head, self.constant([end - count]), self.constant([end]))
            for count, end in zip(heads, ends, strict=True)
        ]

    def attention(self, q: str, k: str, v: str, scale: float, mask: None) -> str:
        scores = self.node("FusedMatMul", q, k, domain="com.microsoft", transB=1, alpha=scale)
        attended = self.node("MatMul", self.node("Softmax", scores), v)
        return self.node("Reshape", self.node("Transpose", attended, perm=[1, 0, 2]), self.constant([0, -1]))


def on_onnxruntime(port: BuiltinPort, hoisted: Any, threads: int) -> Callable[[np.ndarray], np.ndarray]:
    ops = OnnxOps(port.job)
    fixed = {"action_rows": ops.constant(port.fixed["action_rows"])}
    context = arrays.map_tensors(lambda x: ops.constant(arrays.to_numpy(x)), hoisted)
    actions = network.denoise(ops, port.config, fixed, context, "noise")[-1]
    outside = []
    for name, matrix in ops.matrices.items():
        tensor = TensorProto(name=name, dims=matrix.shape, data_type=TensorProto.FLOAT)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="memory")
        outside.append(tensor)
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in ("noise", actions)]
    graph = helper.make_graph(ops.nodes, "denoise", *ends, [*ops.constants, *outside])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow torch's next turn
    values = [ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(matrix)) for matrix in ops.matrices.values()]
    options.add_external_initializers(list(ops.matrices), values)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
    runtime = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda noise, held=values: runtime.run(None, {"noise": arrays.to_numpy(noise)})[0]


def on_torch(port: BuiltinPort, ops: TorchOps) -> tuple[Callable[[Any], Any], Any]:
    """The denoise as a function of the noise, and the context that it reads."""
    fixed, varying = arrays.map_tensors(ops.upload, (port.fixed, port.varying))
    hoisted = network.context(ops, port.config, fixed, varying["features"], varying["state"])
    return lambda noise: network.denoise(ops, port.config, fixed, hoisted, ops.upload(noise))[-1], hoisted


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    for name in ("version", "size", "out"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--dtype", default=None, help="of the torch paths; by default this processor's best")
    args = parser.parse_args()
    run = wb.start_run("cpu_denoise", Params, Params.defaults() | vars(args) | {"device": "cpu"})
    session = run.open_session()
    job = denoise.prepare(run).on(session)
    if args.dtype:
        job = dataclasses.replace(job, policy=job.policy.all_in(args.dtype))
    port = BuiltinPort(job)
    run.work["dtype"] = port.activations  # or a run in float32 would count as a regression
    expected = denoise.emulate(job, None)[-1]

    exact = BuiltinPort(dataclasses.replace(job, policy=job.policy.all_in("float32")))
    float32 = TorchOps(job.weights)
    pass_s = statistics.median(seconds(lambda: exact.run_eagerly(float32)) for _ in range(3))
    passes = {}
    for name in policy_files():
        passes[name] = seconds(lambda name=name: denoise.emulate(job, read_policy(name))) / pass_s

    ways = {
        "tuned": (port, on_torch(port, port.make_ops(session))[0]),
        "plain torch": (port, on_torch(port, TorchOps(job.weights, port.activations))[0]),
        "onnxruntime": (exact, on_onnxruntime(exact, on_torch(exact, float32)[1], session.device.facts["threads"])),
    }
    traces = {way: session.capture(fn, port.varying["noise"], verify=False) for way, (_, fn) in ways.items()}
    samples: dict[str, list[float]] = {way: [] for way in ways}
    for _ in range(TURNS):
        for way, trace in traces.items():
            samples[way].append(timing.sample_ms(trace))
    rows = {}
    for way, trace in traces.items():
        check = wb.check_close(network.actions(job.config, arrays.to_numpy(trace.outputs)), expected)
        timed = wb.Timing(samples[way], device=session.device)
        rows[way] = run.add_measurement(timed, ways[way][0].stage_work(), check, way=way)

    faster = {way: statistics.median(np.divide(samples[way], samples["tuned"])) for way in ways}
    finding = (
        f"On {session.device.name}, the tuned denoise of {job.title} in {port.activations} runs at "
        f"{faster['plain torch']:.2f} times the speed of plain torch and {faster['onnxruntime']:.2f} times that of "
        f"onnxruntime, and takes {rows['tuned']['x_floor']:.2f} times its predicted floor. Emulating a policy costs "
        f"{min(passes.values()):.1f} to {max(passes.values()):.1f} plain float32 passes of {pass_s:.2f} s."
    )
    print(run.table("way", "dtype", "median_ms", "floor_ms", "x_floor", "rel_l2").to_string(index=False))
    print(run.finish(finding, x_faster_than=faster, emulation_passes=passes))


if __name__ == "__main__":
    main()
