"""What to try, with the most that it can gain. Each rule names its ops, its evidence and the change."""

import dataclasses
from collections.abc import Iterable, Iterator

import pandas as pd

from workbench.core import wording
from workbench.core.display import Table
from workbench.core.timeline import Timeline
from workbench.profiles import tables

COLUMNS = ["issue", "gain_ms", "ops", "evidence", "change"]
OPTIONAL = "kernel in_graph after_wait transfer converts m k n".split()  # columns that not every profile has
LEAST_SHARE = 0.005  # of the time, for a gain to be listed
NEAR_ROOF = 0.65  # of the bandwidth or the peak rate, beyond which tuning has little to give
STREAMING = 0.3  # of the bandwidth, below which memory is not what holds a product up
MODULE_PARTS = 3  # the last of a path, which name a module in the advice
SHORT_US = 20  # a product that is done sooner cannot fill a GPU
SCORE_REACH = 10  # ops, from a softmax to the products on either side
ALIGNMENT = 16  # bytes, of the rows that the tensor cores' fast kernels take
WIDTHS = {"float32": 4, "tf32": 4, "bf16": 2, "fp16": 2}


@dataclasses.dataclass(frozen=True)
class Advice:
    issue: str
    ops: pd.DataFrame
    gain_us: float
    evidence: str
    change: str
    of_gaps: bool = False  # it is about the idle time before the ops


def ranked(found: Iterable[Advice]) -> list[Advice]:
    return sorted((one for one in found if one.gain_us > 0), key=lambda one: -one.gain_us)


def table(found: Iterable[Advice]) -> Table:
    rows = [(one.issue, one.gain_us / 1e3, _named(one.ops), one.evidence, one.change) for one in found]
    return Table(rows, columns=COLUMNS)


def _named(ops: pd.DataFrame) -> str:
    sums = tables.summed(ops.assign(op=ops.op.str.removesuffix("DeviceOperation")), "op")
    text = wording.some((f"{count:,} {op}" for op, count in zip(sums.op, sums.ops, strict=True)), 3)
    if "line" in ops:
        lines = wording.some(map(str, ops.nlargest(len(ops), "device_us").line), 3)
        return f"{text}, on {'lines' if len(ops) > 1 else 'line'} {lines}"
    placed = ops[ops.module != ""]
    if placed.empty:
        return text
    paths = placed.module.map(tables.without_numbers).str.split(".")
    folded = placed.assign(module=paths.map(lambda names: ".".join(names[-MODULE_PARTS:]).lstrip("*.")))
    folded["module"] = folded.module.where(folded.module != "", placed.module)
    return f"{text}, in {wording.some(tables.summed(folded, 'module').module, 2)}"


def took(ops: pd.DataFrame) -> str:
    """Say how long the ops take, and how near they come to the device's ceilings."""
    us = ops.device_us.sum()
    text = f"{'it takes' if len(ops) == 1 else 'they take'} {wording.ms(us / 1e3)}"
    if ops.floor_us.isna().any() or not ops.floor_us.sum() or not us:
        return text
    bandwidth, peak = ((ops[share] * ops.device_us).sum() / us for share in ("dram_share", "matrix_share"))
    shares = [f"{bandwidth:.0%} of the bandwidth"] * int(bandwidth <= 1)  # more came from a cache
    shares += [f"{peak:.0%} of the peak rate"] * int(ops.flops.sum() > 0)
    return f"{text}, at {' and '.join(shares)}" if shares else text


def above_floor(ops: pd.DataFrame, scale: float = 1) -> float:
    """Return the time above `scale` times the floor. An op with no floor adds nothing."""
    return float((ops.device_us - scale * ops.floor_us).clip(lower=0).sum())


def is_unaligned(dtype: str, *sizes: float) -> bool:
    """Tell whether a matmul's K or N keeps it off the tensor cores' fast kernels. A vector needs none of those."""
    return any(size > 1 and size * WIDTHS.get(dtype, 1) % ALIGNMENT for size in sizes)


def for_torch_or_onnx(ops: pd.DataFrame, timeline: Timeline, in_onnx: bool) -> list[Advice]:
    """Advise on a profile of a GPU or a CPU."""
    ops = ops.reindex(columns=list(dict.fromkeys([*ops, *OPTIONAL])))
    on_gpu = timeline.device.kind != "cpu"
    scores = _score_matrices(ops)
    rest = ops.drop(scores.index)
    products = rest[rest.op_class.isin(("matmul", "convolution"))]
    found = [
        *_host(ops, timeline, in_onnx),
        *_attention(scores, rest, in_onnx),
        *_small_ops(rest, in_onnx),
        *_copies(rest),
        *(_gpu_products(products) if on_gpu else _cpu_products(products, in_onnx)),
    ]
    if len(collectives := rest[rest.op_class == "collective"]):
        change = "send less, overlap them with compute, or split the model over fewer GPUs"
        found.append(Advice("collectives", collectives, collectives.device_us.sum(), took(collectives), change))
    return ranked(one for one in found if one.gain_us >= LEAST_SHARE * timeline.busy_us)


def _host(ops: pd.DataFrame, timeline: Timeline, in_onnx: bool) -> Iterator[Advice]:
    if timeline.captured:  # its gaps are those of the eager call that was profiled in its place
        return
    span_us = timeline.busy_us + ops.gap_us.sum()
    replayed = ops.in_graph.eq(True)
    waiting = ops[~(replayed & replayed.shift(fill_value=False))]  # a gap within a graph is not the host's
    gain_us = waiting.gap_us.sum()
    evidence = f"the device is idle for {wording.ms(gain_us / 1e3)}, or {gain_us / (span_us or 1):.0%} of the pass"
    if timeline.plain_us is not None:
        gain_us = min(gain_us, timeline.plain_us - timeline.busy_us)
        evidence += f"; with no profiler, a pass takes {wording.ms(timeline.plain_us / 1e3)}"
    if timeline.device.kind == "cpu":
        change = "run fewer, larger ops: " + ("a larger batch" if in_onnx else "torch.compile, or export it to ONNX")
        yield Advice("overhead between ops", waiting, gain_us, evidence, change, of_gaps=True)
        return

    change = 'capture a CUDA graph, as session.capture and torch.compile(mode="reduce-overhead") do'
    if in_onnx:
        change = "bind the inputs and outputs, and set enable_cuda_graph"
    elif replayed.any():
        change = "move the host's work around the graph launch into the graph, or overlap it with the launch before"
    yield Advice("the GPU waits for the host", waiting, gain_us, evidence, change, of_gaps=True)
    if len(stalled := ops[ops.after_wait.notna()]):
        callers = wording.some(stalled.after_wait)
        evidence = f"the host waits {wording.plural(len(stalled), 'time')}, in {callers}, and the GPU's queue runs dry"
        change = "keep values on the GPU: no .item(), .cpu() or branch on a tensor. A graph cannot hold those either"
        gain_us = min(stalled.gap_us.sum(), gain_us)
        yield Advice("the host waits for the GPU", stalled, gain_us, evidence, change, of_gaps=True)


def _score_matrices(ops: pd.DataFrame) -> pd.DataFrame:
    """Find each run of ops from a batched product, through a softmax, to the next batched product."""
    is_product = ops.op_class.eq("matmul").to_numpy()
    is_batched = ops.op.str.contains("bmm|MatMul").to_numpy()
    chosen: list[int] = []
    for middle in ops.index[ops.op.str.contains("softmax", case=False)]:
        before = [i for i in range(max(middle - SCORE_REACH, 0), middle) if is_product[i]]
        after = [i for i in range(middle + 1, min(middle + SCORE_REACH + 1, len(ops))) if is_product[i]]
        if before and after and is_batched[before[-1]] and is_batched[after[0]]:
            chosen += range(before[-1], after[0] + 1)
    return ops.loc[sorted(set(chosen))]


def _attention(scores: pd.DataFrame, rest: pd.DataFrame, in_onnx: bool) -> Iterator[Advice]:
    if len(scores):
        products_us = (scores.matrix_share * scores.device_us).sum()
        evidence = took(scores)
        if moved := scores.dram_bytes.sum():
            evidence += f", and move {wording.size(moved)}"
        change = "call scaled_dot_product_attention (in transformers, attn_implementation='sdpa')"
        if in_onnx:
            change = "fuse it into one Attention node, with onnxruntime.transformers.optimizer"
        gain_us = scores.device_us.sum() - products_us
        yield Advice("attention writes out its score matrix", scores, gain_us, evidence, change)
    fused = rest[(rest.op_class == "attention") & (rest.flops > 0) & (rest.floor_us < NEAR_ROOF * rest.device_us)]
    if len(fused):
        change = "try the other kernels with torch.nn.attention.sdpa_kernel, with no mask tensor and in 16 bits"
        yield Advice("attention far from its floor", fused, above_floor(fused), took(fused), change)


def _small_ops(ops: pd.DataFrame, in_onnx: bool) -> Iterator[Advice]:
    compiler = "onnxruntime's graph optimisations, or TensorRT" if in_onnx else "torch.compile"
    ops = ops[~ops.op.str.contains("^triton_|::")]  # compiled and custom ops are fused already
    loose = ops[ops.op_class.isin(("elementwise", "reduction"))]
    if len(loose):
        evidence = f"{took(loose)}; each is a pass of its own through memory"
        change = f"fuse them into one another and into the products, with {compiler} or a kernel of your own"
        yield Advice("unfused elementwise ops", loose, loose.device_us.sum(), evidence, change)
    norms = ops[ops.op_class == "norm"]
    is_training = ops.op.str.contains("backward").any()
    is_batch_norm = norms.op.str.contains("batch_?norm", case=False) & ~is_training
    if len(foldable := norms[is_batch_norm]):
        change = "fold each into the convolution before it, as torch.nn.utils.fuse_conv_bn_eval does"
        yield Advice("batch norms", foldable, foldable.device_us.sum(), took(foldable), change)
    if len(others := norms[~is_batch_norm & norms.floor_us.notna()]):
        change = f"fuse each with the residual add before it, with {compiler}"
        yield Advice("norms far from their floor", others, above_floor(others), took(others), change)
    if len(gathers := ops[ops.op_class == "lookup"]):
        change = "look up fewer rows, once, or fuse the lookup into the op that reads them"
        yield Advice("lookups", gathers, gathers.device_us.sum() - gathers.floor_us.sum(), took(gathers), change)
    if len(pools := ops[(ops.op_class == "pooling") & ops.floor_us.notna()]):
        change = "use channels_last, in which they read whole rows of channels"
        yield Advice("pooling and resizing", pools, above_floor(pools), took(pools), change)


def _copies(ops: pd.DataFrame) -> Iterator[Advice]:
    copies = ops[ops.op_class == "copy"]
    is_cast = copies.converts.notna() | copies.op.eq("Cast")
    if len(moved := copies[copies.transfer.notna()]):
        evidence = f"{took(moved)}, as {wording.some(moved.transfer)}"
        change = "make the tensors on the GPU, or copy from pinned memory with non_blocking=True"
        yield Advice("copies to and from the host", moved, moved.device_us.sum(), evidence, change)
    if len(casts := copies[is_cast & copies.transfer.isna()]):
        evidence = ", converting ".join(filter(None, [took(casts), wording.some(casts.converts.dropna(), 3)]))
        change = "keep one format from op to op, cast weights once, or fuse each cast into the op that reads it"
        yield Advice("type copies", casts, casts.device_us.sum(), evidence, change)
    if len(layouts := copies[~is_cast & copies.transfer.isna()]):
        change = "give each op the layout that it reads, and write into one buffer in place of cat and contiguous"
        yield Advice("layout copies", layouts, layouts.device_us.sum(), took(layouts), change)


def _gpu_products(products: pd.DataFrame) -> Iterator[Advice]:
    """Give each product the first of these causes that it has."""
    wide = products[products.dtype.isin(("float32", "tf32"))]
    for dtype, own in wide.groupby("dtype"):
        change = "run in bf16 or fp16" + (", or allow TF32" if dtype == "float32" else "")
        gain_us = own.device_us.sum() - (own.dram_share * own.device_us).sum() / 2
        if dtype == "tf32":
            gain_us = own.device_us.sum() - own.floor_us.sum() / 2
        yield Advice(f"products in {dtype}", own, gain_us, took(own), change)
    products = products.drop(wide.index).dropna(subset="floor_us")

    sized = products.dropna(subset="k")
    awkward = sized.loc[[is_unaligned(*sizes) for sizes in zip(sized.dtype, sized.k, sized.n, strict=True)]]
    if len(awkward):
        sizes = wording.some((f"{k:.0f} x {n:.0f}" for k, n in zip(awkward.k, awkward.n, strict=True)), 3)
        evidence = f"{took(awkward)}; the rows of {sizes} are no multiple of {ALIGNMENT} bytes"
        change = "pad those sizes to a multiple of 64"
        yield Advice("products of awkward sizes", awkward, above_floor(awkward), evidence, change)
    products = products.drop(awkward.index)

    is_near = products.floor_us >= NEAR_ROOF * products.device_us
    is_short = (products.device_us < SHORT_US) & ~is_near & (products.dram_share < STREAMING)
    if len(short := products[is_short]):
        evidence = f"{took(short)}; each is done in under {SHORT_US} µs"
        change = "join those that share an input, such as q, k and v, or raise the batch"
        yield Advice("products too small to fill the GPU", short, above_floor(short), evidence, change)
    is_streaming = ~is_short & (products.binds == "memory") & (products.dram_share >= STREAMING)
    if len(streaming := products[is_streaming]):
        change = (
            "halve the weights' bits (wb.search_precision finds which can), or give each weight more rows to multiply"
        )
        yield Advice("memory-bound products", streaming, above_floor(streaming, 0.5), took(streaming), change)
    computing = products[~is_short & ~is_streaming]
    if len(slow := computing[~is_near[computing.index]]):
        change = 'tune their tiles, with torch.compile(mode="max-autotune"); for a convolution, use channels_last'
        yield Advice("products far from their floor", slow, above_floor(slow), took(slow), change)
    if len(full := computing[is_near[computing.index] & computing.dtype.isin(WIDTHS)]):
        change = "multiply in 8 bits, where the card has fp8 or int8"
        yield Advice("compute-bound products", full, above_floor(full, 0.5), took(full), change)


def _cpu_products(products: pd.DataFrame, in_onnx: bool) -> Iterator[Advice]:
    """int8 has a quarter of float32's bytes, and at most four times its rate."""
    wide = products[products.dtype == "float32"]
    matmuls = wide[(wide.op_class == "matmul") & ~wide.op.str.contains("bmm")]
    if len(matmuls):
        tool = "onnxruntime.quantization" if in_onnx else "torch.ao.quantization"
        change = f"quantise the linear layers to int8, with {tool}.quantize_dynamic, and check it with wb.check_port"
        gain_us = matmuls.device_us.sum() - matmuls.floor_us.sum() / 4
        binding = tables.summed(matmuls, "binds").binds.fillna("").iloc[0]
        issue = f"{binding}-bound products in float32".removeprefix("-bound ")
        yield Advice(issue, matmuls, gain_us, took(matmuls), change)
    convolutions = products[(products.op_class == "convolution") & products.floor_us.notna()]
    if len(convolutions) and not in_onnx:
        change = "use channels_last, and pack the weights once with torch.jit.optimize_for_inference or torch.compile"
        yield Advice(
            "convolutions far from their floor", convolutions, above_floor(convolutions), took(convolutions), change
        )
    elif len(convolutions := convolutions[convolutions.dtype == "float32"]):
        change = "quantise them to int8, with onnxruntime.quantization.quantize_static"
        yield Advice(
            "convolutions in float32", convolutions, above_floor(convolutions, 0.25), took(convolutions), change
        )
    halves = products[products.dtype.isin(("bf16", "fp16")) & (products.op_class == "matmul")]
    if len(halves := halves[halves.floor_us < NEAR_ROOF * halves.device_us]):
        change = "try float32 and int8: a CPU without matrix instructions for 16 bits is slower in them"
        yield Advice("products far from their floor", halves, above_floor(halves), took(halves), change)
