"""What to try on a GPU or a CPU, in the words of the framework that was profiled."""

import dataclasses
from collections.abc import Iterator

import pandas as pd

from workbench.core import op_classes, wording
from workbench.core.timeline import Timeline
from workbench.profiles import advice
from workbench.profiles.advice import NEAR_ROOF, Advice, Rule, floor_with

OPTIONAL = (
    "kernel in_graph after_wait transfer converts m k n layer program".split()
)  # columns that not every profile has
STREAMING = 0.3  # of the bandwidth, below which memory is not what holds a matmul up
SHORT_US = 20  # a matmul that is done sooner cannot fill a GPU
SCORE_REACH = 10  # ops, from a softmax to the matmuls on either side


@dataclasses.dataclass(frozen=True)
class Tools:
    """How a framework does each thing. None where it does that by itself."""

    graph: str
    fewer_ops: str
    attention: str
    compiler: str
    waits: str = "keep values on the GPU: no .item(), .cpu() or branch on a tensor. A graph cannot hold those either"
    transfers: str = "keep the inputs and the outputs on the GPU, or copy them from pinned memory"
    layouts: str = "give each op the layout that it reads, and write into one buffer in place of a concatenation"
    tuning: str | None = None
    packing: str | None = None
    quantising: str = "wb.search_precision"


# By the first word of `Timeline.measured_by`.
TOOLS = {
    "torch's": Tools(
        graph='capture a CUDA graph, as session.capture and torch.compile(mode="reduce-overhead") do',
        fewer_ops="torch.compile, or export it to ONNX",
        attention="call scaled_dot_product_attention (in transformers, attn_implementation='sdpa')",
        compiler="torch.compile",
        transfers="make the tensors on the GPU, or copy from pinned memory with non_blocking=True",
        tuning='tune their tiles, with torch.compile(mode="max-autotune")',
        packing="pack the weights once, with torch.jit.optimize_for_inference or an export to ONNX",
        quantising="torch.ao.quantization.quantize_dynamic",
    ),
    "onnxruntime's": Tools(
        graph="bind the inputs and outputs, and set enable_cuda_graph",
        fewer_ops="a larger batch",
        attention="fuse it into one Attention node, with onnxruntime.transformers.optimizer",
        compiler="onnxruntime's graph optimisations, or TensorRT",
        tuning="let TensorRT choose their kernels",
        quantising="onnxruntime.quantization",
    ),
    "JAX's": Tools(
        graph="put the whole pass under one jax.jit, with lax.scan for its loops",
        fewer_ops="the whole pass under one jax.jit",
        attention="call jax.nn.dot_product_attention",
        compiler="one jax.jit around them",
        transfers="jax.device_put the arrays once, and keep the results on the GPU",
    ),
    "TensorRT's": Tools(
        graph="give trtexec --useCudaGraph",
        fewer_ops="a larger batch",
        attention="export it in a form that TensorRT fuses: two matmuls around one softmax",
        compiler="a simpler ONNX graph or a higher --builderOptimizationLevel",
        layouts="remove transposes, and match the engine's own formats with --inputIOFormats and --outputIOFormats",
    ),
}


def advise(ops: pd.DataFrame, timeline: Timeline) -> list[Advice]:
    tools = TOOLS.get(timeline.measured_by.partition(" ")[0], TOOLS["torch's"])
    ops = ops.reindex(columns=list(dict.fromkeys([*ops, *OPTIONAL])))
    scores = _score_matrices(ops)
    rest = ops.drop(scores.index)
    matmuls = rest[rest.op_class.isin(("matmul", "convolution"))]
    of_matmuls = _cpu_matmuls if timeline.device.kind == "cpu" else _gpu_matmuls
    rules = [
        *_attention(scores, rest, tools, timeline),
        *_small_ops(rest, ops, tools),
        *_copies(rest, tools),
        *of_matmuls(matmuls, tools, timeline),
    ]
    found = advice.ranked(_host(ops, timeline, tools), rules, ops, timeline)
    return [one for one in found if one.gain_us >= advice.LEAST_SHARE * timeline.busy_us]


def _host(ops: pd.DataFrame, timeline: Timeline, tools: Tools) -> Iterator[Advice]:
    """Share out the idle time: what follows a wait for the GPU, and the rest."""
    replayed = ops.in_graph.eq(True)
    waiting = ops[~(replayed & replayed.shift(fill_value=False))]  # a gap within a graph is not the host's
    idle_us = waiting.gap_us.sum()
    if timeline.captured or not idle_us:  # its gaps are those of the eager call that was profiled in its place
        return
    scale = 1.0
    measured = ""
    if timeline.plain_us is not None:  # the profiler widens the gaps
        scale = min(max(timeline.plain_us - timeline.busy_us, 0) / idle_us, 1)
        measured = f", in a pass that takes {wording.ms(timeline.plain_us / 1e3)} with no profiler"

    stalled = waiting[waiting.after_wait.notna()]
    others = waiting.drop(stalled.index)
    gain_us = scale * others.gap_us.sum()
    evidence = f"the device is idle for {wording.ms(gain_us / 1e3)} between launches{measured}"
    if timeline.device.kind == "cpu":
        change = f"run fewer, larger ops: {tools.fewer_ops}"
        yield Advice("overhead between ops", others, gain_us, evidence, change, of_gaps=True)
        return
    change = tools.graph
    if replayed.any():
        change = "move the host's work around the graph launch into the graph, or overlap it with the launch before"
    yield Advice("the GPU waits for the host", others, gain_us, evidence, change, of_gaps=True)
    if len(stalled):
        callers = wording.some(stalled.after_wait)
        evidence = f"the host waits {wording.plural(len(stalled), 'time')}, in {callers}, and the GPU's queue runs dry"
        gain_us = scale * stalled.gap_us.sum()
        yield Advice("the host waits for the GPU", stalled, gain_us, evidence, tools.waits, of_gaps=True)


def _score_matrices(ops: pd.DataFrame) -> pd.DataFrame:
    """Find each run of ops from a batched matmul, through a softmax, to the next batched matmul."""
    is_matmul = ops.op_class.eq("matmul").to_numpy()
    is_batched = ops.op.str.contains("bmm|MatMul").to_numpy()
    chosen: list[int] = []
    for middle in ops.index[ops.op.str.contains("softmax", case=False)]:
        before = [i for i in range(max(middle - SCORE_REACH, 0), middle) if is_matmul[i]]
        after = [i for i in range(middle + 1, min(middle + SCORE_REACH + 1, len(ops))) if is_matmul[i]]
        if before and after and is_batched[before[-1]] and is_batched[after[0]]:
            chosen += range(before[-1], after[0] + 1)
    return ops.loc[sorted(set(chosen))]


def _attention(scores: pd.DataFrame, rest: pd.DataFrame, tools: Tools, timeline: Timeline) -> Iterator[Rule]:
    moved = scores.dram_bytes.sum()
    fact = f"they move {wording.size(moved)}" if moved else ""
    issue = "attention writes out its score matrix"
    if scores.floor_us.isna().any():  # then nothing is known of what the matmuls must take
        scores = scores[scores.op_class != "matmul"]
    yield Rule(issue, scores, tools.attention, fact=fact, removes=True)
    if timeline.device.kind == "cpu" or tools is not TOOLS["torch's"]:  # which have no kernels to choose from
        return
    fused = rest[(rest.op_class == "attention") & (rest.flops > 0)]
    change = "try the other kernels with torch.nn.attention.sdpa_kernel; the fastest take no mask tensor"
    yield Rule("attention far from its floor", fused[fused.floor_us < NEAR_ROOF * fused.device_us], change)
    wide = fused[fused.dtype.isin(("float32", "tf32"))]
    yield Rule("attention in float32", wide, "run it in bf16 or fp16", narrower_floor_us=floor_with(wide, 0.5, 0.5))


def _small_ops(rest: pd.DataFrame, ops: pd.DataFrame, tools: Tools) -> Iterator[Rule]:
    change = "send less, overlap them with compute, or split the model over fewer GPUs"
    yield Rule("collectives", rest[rest.op_class == "collective"], change, removes=True)

    # Compiled and custom ops are fused already, and XLA has fused what it can within one program.
    rest = rest[~rest.op.str.contains("^triton_|::|fusion") & ~rest.layer.astype(str).str.startswith("__myl_")]
    if ops.program.nunique() == 1:
        return
    loose = rest[rest.op_class.isin(("elementwise", "reduction"))]
    change = f"fuse them into one another and into the matmuls, with {tools.compiler}"
    yield Rule("unfused elementwise ops", loose, change, fact="each is a pass of its own through memory", removes=True)

    norms = rest[rest.op_class == "norm"]
    follows_convolution = ops.op_class.shift().eq("convolution")[norms.index]
    is_training = ops.op.str.contains("backward").any()
    is_foldable = norms.op.str.contains("batch_?norm", case=False) & follows_convolution & (not is_training)
    yield Rule("batch norms", norms[is_foldable], "fold each into the convolution before it", removes=True)
    change = f"fuse each with the ops around it, with {tools.compiler}"
    yield Rule("norms far from their floor", norms[~is_foldable], change)
    yield Rule("lookups", rest[rest.op_class == "lookup"], "fuse each lookup into the op that reads it", removes=True)

    change = f"fuse them with their neighbours, with {tools.compiler}"
    if tools is TOOLS["torch's"] and len(_of_images(ops)):
        change = "use channels_last, in which they read whole rows of channels"
    yield Rule("pooling and resizing", rest[rest.op_class == "pooling"], change)


def _of_images(ops: pd.DataFrame) -> pd.DataFrame:
    """Return the convolutions that channels_last is for: those of four axes or five, but for what has it already."""
    own = ops[(ops.op_class == "convolution") & ops.shapes.astype(str).str.match(r"\d+x\d+x\d+x\d+")]
    return own[~own.get("channels_last", pd.Series(False, own.index)).eq(True)]


def _copies(ops: pd.DataFrame, tools: Tools) -> Iterator[Rule]:
    copies = ops[ops.op_class == "copy"]
    moved = copies[copies.transfer.notna()]
    yield Rule("copies to and from the host", moved, tools.transfers, fact=wording.some(moved.transfer), removes=True)
    copies = copies.drop(moved.index)
    casts = copies[copies.converts.notna() | copies.op.eq("Cast")]
    change = "cast weights once, and fuse each other cast into the op that reads it"
    yield Rule("type copies", casts, change, fact=wording.some(casts.converts.dropna(), 3), removes=True)
    yield Rule("layout copies", copies.drop(casts.index), tools.layouts, removes=True)


def _gpu_matmuls(matmuls: pd.DataFrame, tools: Tools, timeline: Timeline) -> Iterator[Rule]:
    """Give each matmul the first cause of slowness that it has, and say what a narrower format would gain."""
    matmuls = matmuls.dropna(subset="floor_us")
    if timeline.ceilings is None or matmuls.empty:
        return
    rates = timeline.ceilings.rate
    for dtype, own in matmuls[matmuls.dtype.isin(("float32", "tf32"))].groupby("dtype"):
        change = "run in bf16 or fp16" + (", or allow TF32" if dtype == "float32" else "")
        floor_us = floor_with(own, 0.5, rates(dtype) / rates("fp16"))
        yield Rule(f"matmuls in {dtype}", own, change, narrower_floor_us=floor_us)
    halves = matmuls[matmuls.dtype.isin(("bf16", "fp16"))]
    streaming = halves[(halves.binds == "memory") & (halves.dram_share >= STREAMING)]
    change = "halve the weights' bits: wb.search_precision finds which can"
    yield Rule("memory-bound matmuls", streaming, change, narrower_floor_us=floor_with(streaming, 0.5))
    if narrow := [name for name in ("fp8_e4m3", "int8") if name in timeline.ceilings.tflops]:
        full = halves[halves.matrix_share >= NEAR_ROOF].drop(streaming.index, errors="ignore")
        change = f"multiply in {' or '.join(narrow)}"
        yield Rule("compute-bound matmuls", full, change, narrower_floor_us=floor_with(full, 0.5, 0.5))

    sized = matmuls.dropna(subset="k")
    awkward = sized.loc[[op_classes.is_unaligned(*one) for one in zip(sized.dtype, sized.k, sized.n, strict=True)]]
    sizes = wording.some((f"{k:.0f} x {n:.0f}" for k, n in zip(awkward.k, awkward.n, strict=True)), 3)
    fact = f"the rows of {sizes} are no multiple of {op_classes.ALIGNMENT} bytes"
    yield Rule("matmuls of awkward sizes", awkward, "pad those sizes to a multiple of 64", fact=fact)
    slow = matmuls[matmuls.floor_us < NEAR_ROOF * matmuls.device_us].drop(awkward.index, errors="ignore")
    short = slow[(slow.device_us < SHORT_US) & (slow.dram_share < STREAMING)]
    change = "join those that share an input, or raise the batch"
    yield Rule("matmuls too small to fill the GPU", short, change, fact=f"each is done in under {SHORT_US} µs")
    yield from _far_from_floor(slow.drop(short.index), tools, tools.tuning)


def _far_from_floor(slow: pd.DataFrame, tools: Tools, change: str | None) -> Iterator[Rule]:
    if tools is TOOLS["torch's"]:
        yield Rule("convolutions far from their floor", _of_images(slow), "use channels_last")
    for op_class, own in slow.groupby("op_class") if change else ():
        yield Rule(f"{op_class}s far from their floor", own, str(change))


def _cpu_matmuls(matmuls: pd.DataFrame, tools: Tools, timeline: Timeline) -> Iterator[Rule]:
    matmuls = matmuls.dropna(subset="floor_us")
    slow = matmuls[matmuls.floor_us < NEAR_ROOF * matmuls.device_us]
    has_weights = ~matmuls.op.str.contains("bmm")
    facts = timeline.device.facts
    if (threads := facts.get("threads", 0)) and 2 * threads <= facts.get("probed_cores", 0):
        change = f"give torch all {facts['probed_cores']} cores, with torch.set_num_threads"
        for op_class, own in slow.groupby("op_class"):
            yield Rule(f"{op_class}s far from their floor", own, change, cause=wording.plural(threads, "thread"))
    yield from _far_from_floor(slow[has_weights[slow.index] & slow.dtype.eq("float32")], tools, tools.packing)

    # int8 has a quarter of float32's bytes, and at most four times its rate.
    wide = matmuls[has_weights & matmuls.dtype.eq("float32")]
    if tools is TOOLS["torch's"]:  # whose dynamic quantisation leaves convolutions alone
        wide = wide[wide.op_class == "matmul"]
    change = f"quantise them to int8, with {tools.quantising}"
    yield Rule("matmuls in float32", wide, change, narrower_floor_us=wide.floor_us / 4)
    halves = slow[slow.dtype.isin(("bf16", "fp16"))]
    change = "try float32: a CPU without matrix instructions for this format is slower in it"
    yield Rule("matmuls in a format that the CPU may lack", halves, change, narrower_floor_us=halves.floor_us)
