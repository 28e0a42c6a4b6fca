"""What to try on a Tenstorrent card, from the settings in each op's own row."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from workbench.core import wording
from workbench.core.roofline import FIDELITY_PASSES
from workbench.core.timeline import Timeline
from workbench.profiles.advice import LEAST_SHARE, NEAR_ROOF, Advice, above_floor, ranked, took

SETTINGS = "program_config in0_block_w out_subblock_h out_subblock_w double_buffered cores fidelity".split()
# The fidelity that is usually accurate enough for weights in each format.
ENOUGH = {"bfp4_b": "LoFi", "bfp8_b": "HiFi2", "bf16": "HiFi2"}
FEW_CORES = 0.5  # of those that the card has
# By words in a copy's name: what it is, and how to do without it. The first that matches is taken.
COPIES = {
    "Halo": ("halos", "shard by height with fewer, taller shards, so that less lies on their borders"),
    "Move": ("moves within memory", "free tensors sooner, and set reallocate_halo_output=False where L1 allows"),
    "PaddedSlice|SliceWrite": ("convolutions sliced through DRAM", "use fewer slices, or none where the input fits L1"),
    "[Ss]hard": ("changes of sharding", "give each op's output the memory config that the next op reads"),
    "[Tt]ilize": ("changes of layout", "stay in tiles from op to op, with sizes that are multiples of 32"),
    "Typecast": ("type copies", "set the dtype of the op before, so that it writes the format that is read"),
    "Permute|Transpose|Reshape": ("permutes and reshapes", "keep the last two axes in place, or permute the weights"),
    "": ("other copies", "write into place, keep them in L1, or use an op that has the copy fused in"),
}
OTHERS = {
    "norm": ("norms", "shard each in L1, on the grid of the op before it"),
    "attention": (
        "attention far from its floor",
        "tune q_chunk_size and k_chunk_size in its program config, and keep k and v in bfp8_b",
    ),
    "reduction": ("reductions", "reduce along one of the last two axes, in tiles"),
    "pooling": ("pooling", "shard its input in L1"),
    "lookup": ("lookups", "keep the table in L1, in row-major layout"),
    "collective": ("collectives", "send less, use more links, or overlap them with compute"),
}


def bounds(ops: pd.DataFrame) -> pd.Series:
    """Give each product tt-perf-report's verdict: DRAM, FLOP or BOTH where it nears that roof, and otherwise SLOW."""
    dram, flop = ops.dram_share >= NEAR_ROOF, ops.matrix_share >= NEAR_ROOF
    verdicts = pd.Series(np.select([dram & flop, dram, flop], ["BOTH", "DRAM", "FLOP"], "SLOW"), ops.index)
    return verdicts.where(ops.op_class.isin(("matmul", "convolution")) & ops.floor_us.notna())


def advise(ops: pd.DataFrame, timeline: Timeline) -> list[Advice]:
    """An op may have several pieces of advice, so the gains do not add up."""
    ops = ops.reindex(columns=list(dict.fromkeys([*ops, *SETTINGS])))
    cores = timeline.device.facts.get("worker_cores") or 0
    products = ops[ops.bound.notna()]
    general = [*_dispatch(ops), *_copies(ops), *_others(ops, cores)]
    found = [one for one in general if one.gain_us >= LEAST_SHARE * timeline.busy_us]
    found += [*_matmuls(products[products.op_class == "matmul"]), *_products(products, cores)]
    return ranked(one for one in found if len(one.ops))


def _dispatch(ops: pd.DataFrame) -> Iterator[Advice]:
    eager = ops[~ops.in_graph]
    evidence = f"the card is idle for {wording.ms(eager.gap_us.sum() / 1e3)} between ops that ran outside any trace"
    change = "warm up, so that nothing compiles, and then capture a trace and replay it"
    yield Advice("the card waits for the host", eager, eager.gap_us.sum(), evidence, change, of_gaps=True)


def _slow(issue: str, ops: pd.DataFrame, fact: str, change: str) -> Advice:
    return Advice(f"SLOW {issue}", ops, above_floor(ops), f"{took(ops)}; {fact}", change)


def _matmuls(matmuls: pd.DataFrame) -> Iterator[Advice]:
    dram_sharded = matmuls.program_config.astype(str).str.contains("DRAMSharded")
    streaming = matmuls[matmuls.bound.isin(("DRAM", "BOTH"))]
    own = streaming[~dram_sharded[streaming.index]]
    change = "shard the weights in DRAM, with MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig"
    yield Advice("DRAM-bound matmuls", own, above_floor(own), took(own), change)
    own = streaming[streaming.dtype != "bfp4_b"]
    change = "store the weights in fewer bits: wb.search_precision finds which can"
    yield Advice("DRAM-bound matmuls with wide weights", own, above_floor(own, 0.5), took(own), change)

    slow = matmuls[matmuls.bound == "SLOW"]
    unset = slow.in0_block_w.isna() & slow.out_subblock_h.isna() & ~dram_sharded[slow.index]
    narrow = slow.in0_block_w < 2
    small = slow.out_subblock_h * slow.out_subblock_w < 2
    in_dram = slow.memory.astype(str).str.startswith("DRAM")
    change = "give a program_config, and set its in0_block_w, out_subblock_h and out_subblock_w"
    yield _slow("matmuls with no program config", slow[unset], "ttnn chose their blocks", change)
    yield _slow("matmuls with a narrow inner block", slow[narrow], "in0_block_w is 1", "raise in0_block_w to 2 or more")
    change = "raise out_subblock_h * out_subblock_w to 2 or more"
    yield _slow("matmuls with a small output subblock", slow[small], "the subblock is 1 x 1", change)
    yield _slow("matmuls that read input 0 from DRAM", slow[in_dram], "input 0 is in DRAM", "place input 0 in L1")
    rest = slow[~(unset | narrow | small | in_dram)]
    fact = "their blocks are sound, and input 0 is in L1"
    yield _slow("matmuls", rest, fact, "try another sharding, or join those that share an input")


def _products(products: pd.DataFrame, cores: int) -> Iterator[Advice]:
    slow = products[(products.op_class == "convolution") & (products.bound == "SLOW")]
    single = slow.double_buffered.eq(False)
    small = slow.out_subblock_h * slow.out_subblock_w < 2
    change = "set enable_act_double_buffer and enable_weights_double_buffer, where L1 has room"
    yield _slow("convolutions with one buffer", slow[single], "reading and multiplying take turns", change)
    change = "raise act_block_h_override, so that a subblock has 2 tiles or more"
    yield _slow("convolutions with a small output subblock", slow[small], "the subblock is 1 x 1", change)
    change = "raise act_block_h_override, or try another shard_layout"
    yield _slow("convolutions", slow[~(single | small)], "their buffers and subblocks are sound", change)

    # One that keeps its cores busy gains from any more of them. A slow one only where most stand idle.
    growable = products[~products.program_config.astype(str).str.contains("DRAMSharded")]
    is_busy = growable.bound.isin(("FLOP", "BOTH")) & (growable.cores < cores)
    few = growable[is_busy | ((growable.bound == "SLOW") & (growable.cores < FEW_CORES * cores))]
    if len(few):
        least_us = np.maximum(few.device_us * few.cores / cores, few.dram_share * few.device_us)
        evidence = f"{took(few)} of their own cores, which are {_span(few.cores)} of {cores}"
        yield Advice("products on too few cores", few, (few.device_us - least_us).sum(), evidence, "use a larger grid")

    for (fidelity, enough), own in products.groupby([products.fidelity, products.dtype.map(ENOUGH)]):
        ratio = FIDELITY_PASSES[enough] / FIDELITY_PASSES[fidelity]
        if ratio < 1:
            gain_us = np.minimum(own.matrix_share * (1 - ratio), 1 - own.dram_share) @ own.device_us
            evidence = f"{took(own)}, with weights in {wording.some(own.dtype)}"
            change = f"lower math_fidelity to {enough}, and check it with wb.check_port"
            yield Advice(f"products at {fidelity}", own, gain_us, evidence, change)


def _span(counts: pd.Series) -> str:
    return " to ".join(dict.fromkeys(f"{count:.0f}" for count in (counts.min(), counts.max())))


def _copies(ops: pd.DataFrame) -> Iterator[Advice]:
    left = ops[ops.op_class == "copy"]
    for words, (issue, change) in COPIES.items():
        own = left[left.op.str.contains(words)]
        left = left.drop(own.index)
        yield Advice(issue, own, own.device_us.sum(), took(own), change)


def _others(ops: pd.DataFrame, cores: int) -> Iterator[Advice]:
    loose = ops[ops.op_class == "elementwise"]
    change = "fuse each into the op before it, as its activation"
    if in_dram := int(loose.memory.astype(str).str.contains("DRAM").sum()):
        change += f", or keep the tensors of the {in_dram:,} that use DRAM in L1"
    yield Advice("unfused elementwise ops", loose, loose.device_us.sum(), took(loose), change)
    for op_class, (issue, change) in OTHERS.items():
        own = ops[(ops.op_class == op_class) & ops.floor_us.notna()]
        few = own[own.cores < FEW_CORES * cores] if op_class != "collective" else own[:0]
        if len(few):
            evidence = f"{took(few)}, on {_span(few.cores)} of {cores} cores"
            yield Advice(f"{issue} on few cores", few, above_floor(few), evidence, f"use a larger grid, and {change}")
        own = own.drop(few.index)
        yield Advice(issue, own, above_floor(own), took(own), change)
