"""The one classification of ops, by their names in torch, ONNX, JAX and ttnn, or by their kernels' names."""

import functools
import re

OTHER = "other"
MATMULS = ("matmul", "convolution", "attention")
ALIGNMENT = 16  # bytes, of the rows that the tensor cores' fast kernels take
WIDTHS = {"float32": 4, "tf32": 4, "bf16": 2, "fp16": 2}

# Whole names, as `bare` gives them. The first class that matches is taken.
OPS = {
    "collective": r"(multimem|oneshot|twoshot)?(allgather|reducescatter|allreduce|alltoall|allbroadcast)"
    r"(minimal|base|intotensor|tensor|single|out)?(async)?|recordparamcomms",
    "attention": r"(ring)?(joint|distributed|windowed)?(sdpa|scaleddotproduct\w*attention\w*)(decode)?"
    r"|(safe|log|masked|bias)?softmax|\w*attention(forward|backward|withoutput)?",
    "convolution": r"(cudnn|miopen|mkldnn|slow|thnn|fused|nhwc|nhwcfused|qlinear|optimized)?conv(olution)?"
    r"(depthwise|transpose|dilated|integer|generaldilated|tbc)?([123]d)?"
    r"(new|forward|backward|overrideable|pointwise|dynamic|add|relu)*",
    "matmul": r"(minimal|sparse|fused|qlinear|dynamicquantize)?matmul(integer|integertofloat|nbits|bnb4)?"
    r"|(mkl|mkldnn|bi|tri)?linear(pointwise|relu|dynamic|fp16)*|(fused|q)?gemm(float8)?|einsum|v?dot(general)?"
    r"|(add|b|addb|badd|baddb|int|scaled|grouped|scaledgrouped|sparse|sparseadd)?m[mv](activation|v2)?"
    r"|weightint[48]packmm(forcpu)?|dynquantmatmul4bit"
    r"|(cudnn|miopen|mkldnn|quantized|dynamicquantize)?(rnn|lstm|gru)(layer)?",
    "norm": r"(native|cudnn|miopen|fused|fusedadd|skip|embed)?(simplified)?(layer|rms|group|batch|instance)?"
    r"norm(alization)?((pre|post)allgather|legit|notraining|noupdate|backward)*",
    "elementwise": r"(eltwise)?(unary|binary|ternary)(ng)?|(eltwisebinary)?broadcast|bcast|elementwise"
    r"|rotaryembedding(llama|hf|llamafusedqk)?|(native)?dropout|where|selectn|maskedfill|fill|zero|tri[lu]"
    r"|(zeros|ones|full|randn?)(like)?|arange|range|iota|normal|uniform|constantofshape"
    r"|add|r?sub|mul|div|neg|abs|(integer)?pow|r?sqrt|square|exp2?|expm1|log(2|10|1p)?|reciprocal|a?(sin|cos|tan)h?"
    r"|erfc?|floor|ceil|round|sign|clamp(min|max)?|clip|maximum|minimum|remainder|f?mod|floordivide|addcmul|addcdiv"
    r"|lerp|eq|ne|[lg][te]|equal|(less|greater)(orequal)?|(logical|bitwise)?(and|or|not|xor)|is(nan|inf|neginf)"
    r"|nantonum|(leaky|p|add)?relu6?|[sc]?elu|(bias|fast|quick)?gelu|glu|silu(andmul)?|mish|softplus|threshold"
    r"|(hard|log)?sigmoid|logistic|hardswish|hardtanh|(dynamic)?(de)?quantize(linear|pertensor|perchannel)?"
    r"|thnnfused(lstm|gru)cell",
    "reduction": r"reduce(sum|mean|max|min|prod|l2|and|or)?|fastreducenc|arg(max|min|sort)|topk|sort|accumulation"
    r"|cum(sum|prod)|prod(all|nc)?|intimg|sum|mean|a?(max|min)|var(mean)?|std|all|any|linalgvectornorm|logsumexp",
    "pooling": r"(adaptive|global)?(max|avg|average)?pool([123]d)?(withindices)?|reducewindow\w*|upsample\w*|resize",
    "lookup": r"embeddings?(bag\w*)?|gather(nd|elements)?|gridsampler?([23]d)?|(unsafe)?index(select|put(impl)?|add)?"
    r"|scatter(add|reduce|nd|elements)?|take|nonzero|maskedselect",
    "copy": r"move|(to|foreach|index)?copy|to|contiguous|clone|halo|reshard|typecast|cast|convertelementtype"
    r"|transpose|permute|(con)?cat(enate)?|stack|split|repeat(interleave)?|tile|expand|broadcastindim|flip|roll"
    r"|(constant|reflection|replication|fill)?pad(nd|[123]d)?|fold|im2col|col2im|pixel(un)?shuffle"
    r"|reshape(view)?|flatten|(un)?squeeze|identity|(padded|dynamic|dynamicupdate)?slice|slicewrite"
    r"|tilize(withvalpadding)?|untilize(withunpadding)?|reorder(input|output)|memcpy(from|to)host|localscalardense"
    r"|(interleavedtosharded|shardedtointerleaved)(partial)?|(nlp)?(create(qkv)?|concat(enate)?)heads(decode)?"
    r"|(paged)?(fused)?(update|fill)(kv)?cache|reshapeandcache\w*|transformbiasrescaleqkv",
}
# Words in a kernel's name. Inductor's names list the ops around a kernel too, so they come first.
KERNELS = (
    ("elementwise", r"^triton_poi_"),
    ("reduction", r"^triton_(per|red)_"),
    ("matmul", r"^triton_tem_(?!.*(attention|convolution))"),
    ("collective", r"nccl|rccl|all_?reduce|all_?gather|reduce_?scatter|cross_device_reduce"),
    ("copy", r"^mem(cpy|set)|kv_?cache_?params|reshape_and_cache|nchwtonhwc|nhwctonchw"),
    ("attention", r"flash|fmha|sdpa|attention|attn|softmax"),
    ("convolution", r"conv(?!ert)|fprop|dgrad|wgrad|winograd"),
    ("matmul", r"gemm|gemv|nvjet|xmma|matmul|^cijk_|splitk|^bmm_"),
    ("norm", r"norm(?!al_)"),
    ("copy", r"copy|transpose"),
    ("lookup", r"index_?select|gather|scatter|index_elementwise"),
    ("reduction", r"reduce_kernel|scan|topk|sort"),
    ("elementwise", r"elementwise|rotary|rotate|act_and_mul"),
)


def bare(name: str) -> str:
    """Strip an op's name of its namespace, case and underscores, and of ttnn's endings."""
    plain = name.rpartition("::")[2].lower().replace("_", "")
    return re.sub(r"(device)?operation$|op$", "", plain)


@functools.cache
def class_of(name: str) -> str:
    return next((op_class for op_class, pattern in OPS.items() if re.fullmatch(pattern, bare(name))), OTHER)


@functools.cache
def class_of_kernel(name: str) -> str:
    """Classify a kernel that has no op, or whose op is unknown."""
    return next((op_class for op_class, pattern in KERNELS if re.search(pattern, name.lower())), OTHER)


def short_kernel_name(name: str) -> str:
    """Strip a kernel's C++ signature down to its own name."""
    if name.startswith(("Memcpy", "Memset")):
        return name
    plain = re.sub(r"^.*?::type |^void |\(anonymous namespace\)::", "", name)
    return re.split(r"[<(]", plain, maxsplit=1)[0].rpartition("::")[2][:80] or name[:80]


def is_unaligned(dtype: str, *sizes: float) -> bool:
    """Tell whether a matmul's K or N keeps it off the tensor cores' fast kernels. A vector needs none of those."""
    return any(size > 1 and size * WIDTHS.get(dtype, 1) % ALIGNMENT for size in sizes)
