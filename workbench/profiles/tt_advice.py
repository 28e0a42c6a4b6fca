"""What to try on a Tenstorrent card, from the settings in each op's own row."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from workbench.core import wording
from workbench.core.roofline import FIDELITY_PASSES
from workbench.core.timeline import Timeline
from workbench.profiles import advice
from workbench.profiles.advice import NEAR_ROOF, Advice, Rule, floor_with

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
    "softmax": ("softmaxes", "shard each in L1, or fuse it with its matmuls into scaled_dot_product_attention"),
    "attention": ("attention far from its floor", "tune q_chunk_size and k_chunk_size in its program config"),
    "reduction": ("reductions", "reduce along one of the last two axes, in tiles"),
    "pooling": ("pooling", "shard its input in L1"),
    "lookup": ("lookups", "keep the table in L1, in row-major layout"),
    "collective": ("collectives", "send less, use more links, or overlap them with compute"),
}


def bounds(ops: pd.DataFrame) -> pd.Series:
    """Give each matmul tt-perf-report's verdict: DRAM, FLOP or BOTH where it nears that roof, and otherwise SLOW."""
    dram, flop = ops.dram_share >= NEAR_ROOF, ops.matrix_share >= NEAR_ROOF
    verdicts = pd.Series(np.select([dram & flop, dram, flop], ["BOTH", "DRAM", "FLOP"], "SLOW"), ops.index)
    return verdicts.where(ops.op_class.isin(("matmul", "convolution")) & ops.floor_us.notna())


def is_first_run(ops: pd.DataFrame) -> bool:
    """Tell whether most of the pass is the idle time before ops that had never run, and were being compiled."""
    compiling_us = ops.gap_us[ops.first_run.eq(True)].sum() if "first_run" in ops else 0.0
    return bool(2 * compiling_us > ops.gap_us.sum() + ops.device_us.sum())


def advise(ops: pd.DataFrame, timeline: Timeline) -> list[Advice]:
    ops = ops.reindex(columns=list(dict.fromkeys([*ops, *SETTINGS])))
    cores = timeline.device.facts.get("worker_cores") or 0
    matmuls = ops[ops.bound.notna()]
    rules = [
        *_matmuls(matmuls[matmuls.op_class == "matmul"]),
        *_convolutions(matmuls[matmuls.op_class == "convolution"]),
        *_grids_and_fidelities(matmuls, cores),
        *_copies(ops),
        *_others(ops, cores),
    ]
    found = advice.ranked(_dispatch(ops), rules, ops, timeline)
    # Each matmul gets what tt-perf-report would say of it, however little it can gain.
    least_us = advice.LEAST_SHARE * timeline.busy_us
    return [one for one in found if one.gain_us >= least_us or (one.ops.bound.notna().all() and not one.of_gaps)]


def _dispatch(ops: pd.DataFrame) -> Iterator[Advice]:
    if is_first_run(ops):
        return
    eager = ops[~ops.in_graph]
    gain_us = eager.gap_us.sum()
    evidence = f"the card is idle for {wording.ms(gain_us / 1e3)} between ops that ran outside any trace"
    yield Advice("the card waits for the host", eager, gain_us, evidence, "capture a trace, and replay it", True)


def _matmuls(matmuls: pd.DataFrame) -> Iterator[Rule]:
    dram_sharded = matmuls.program_config.astype(str).str.contains("DRAMSharded")
    streaming = matmuls[matmuls.bound.isin(("DRAM", "BOTH"))]
    change = "shard the weights in DRAM, with MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig"
    yield Rule("DRAM-bound matmuls", streaming[~dram_sharded[streaming.index]], change)
    wide = streaming[streaming.dtype != "bfp4_b"]
    change = "store the weights in fewer bits: wb.search_precision finds which can"
    yield Rule("DRAM-bound matmuls with wide weights", wide, change, narrower_floor_us=floor_with(wide, 0.5))

    slow = matmuls[matmuls.bound == "SLOW"]
    unset = slow.in0_block_w.isna() & slow.out_subblock_h.isna() & ~dram_sharded[slow.index]
    narrow = slow.in0_block_w < 2
    small = slow.out_subblock_h * slow.out_subblock_w < 2
    in_dram = slow.memory.astype(str).str.startswith("DRAM")
    issue = "SLOW matmuls"
    yield Rule(issue, slow[unset], "give a program config, and set its blocks and subblocks", "no program config")
    yield Rule(issue, slow[narrow], "raise in0_block_w to 2 or more", "a narrow inner block")
    yield Rule(issue, slow[small], "raise out_subblock_h * out_subblock_w to 2 or more", "a small output subblock")
    yield Rule(issue, slow[in_dram], "place input 0 in L1", "input 0 from DRAM")
    rest = slow[~(unset | narrow | small | in_dram)]
    fact = "their blocks are well chosen, and input 0 is in L1"
    yield Rule(issue, rest, "try another sharding, or join those that share an input", fact=fact)


def _convolutions(convolutions: pd.DataFrame) -> Iterator[Rule]:
    slow = convolutions[convolutions.bound == "SLOW"]
    single = slow.double_buffered.eq(False)
    small = slow.out_subblock_h * slow.out_subblock_w < 2
    issue = "SLOW convolutions"
    change = "set enable_act_double_buffer and enable_weights_double_buffer, where L1 has room"
    yield Rule(issue, slow[single], change, "one buffer")
    change = "raise act_block_h_override, so that a subblock has 2 tiles or more"
    yield Rule(issue, slow[small], change, "a small output subblock")
    change = "raise act_block_h_override, or try another shard_layout"
    yield Rule(issue, slow[~(single | small)], change, fact="their buffers and subblocks are well chosen")


def _grids_and_fidelities(matmuls: pd.DataFrame, cores: int) -> Iterator[Rule]:
    # One that keeps its cores busy gains from any more of them. A slow one only where most stand idle.
    growable = matmuls[~matmuls.program_config.astype(str).str.contains("DRAMSharded")]
    is_busy = growable.bound.isin(("FLOP", "BOTH")) & (growable.cores < cores)
    is_idle = (growable.bound == "SLOW") & (growable.cores < FEW_CORES * cores)
    yield _larger_grid("matmuls", growable[is_busy | is_idle], cores)

    for (fidelity, enough), own in matmuls.groupby([matmuls.fidelity, matmuls.dtype.map(ENOUGH)]):
        ratio = FIDELITY_PASSES[enough] / FIDELITY_PASSES[fidelity]
        if ratio < 1:
            fact = f"their weights are in {wording.some(own.dtype)}"
            floor_us = floor_with(own, compute_share=ratio)
            yield Rule(f"matmuls at {fidelity}", own, f"lower math_fidelity to {enough}", "", fact, False, floor_us)


def _larger_grid(issue: str, ops: pd.DataFrame, cores: int) -> Rule:
    fact = f"more of the card's {cores} cores would lower their floor too" if ops.flops.sum() else ""
    return Rule(issue, ops, "use a larger grid", "too few cores", fact)


def _copies(ops: pd.DataFrame) -> Iterator[Rule]:
    left = ops[ops.op_class == "copy"]
    for words, (issue, change) in COPIES.items():
        own = left[left.op.str.contains(words)]
        left = left.drop(own.index)
        yield Rule(issue, own, change, removes=True)


def _others(ops: pd.DataFrame, cores: int) -> Iterator[Rule]:
    loose = ops[ops.op_class == "elementwise"]
    change = "fuse each into the op before it"
    if in_dram := int(loose.memory.astype(str).str.contains("DRAM").sum()):
        change += f", or keep the tensors of the {in_dram:,} that use DRAM in L1"
    yield Rule("unfused elementwise ops", loose, change, removes=True)
    kinds = ops.op_class.mask(ops.op.str.contains("softmax", case=False), "softmax")
    for kind, (issue, change) in OTHERS.items():
        own = ops[(kinds == kind) & ops.floor_us.notna()]
        yield Rule(issue, own, change)
        if kind != "collective":
            yield _larger_grid(issue, own[own.cores < FEW_CORES * cores], cores)
