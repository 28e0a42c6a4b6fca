"""How large a relative L2 error each number format may have. Every verdict takes its limit from here."""

from typing import NamedTuple


class Limits(NamedTuple):
    rounding: float  # typical of one rounding of an activation; in float32, of adding up in another order
    matmul: float  # the most for one matmul or convolution
    output: float  # the most for a whole model, unless emulating the format explains more
    sampler: float  # the most for a model that feeds its own result back over many steps, where it is not emulated


# Beside matrices of under 16 bits, activations are in bf16. Block formats allow for Tenstorrent's lowest fidelity.
EIGHT_BITS = Limits(1.6e-3, 0.1, 0.1, 0.3)
FOUR_BITS = Limits(1.6e-3, 0.3, 0.3, 0.3)
TABLE = {
    "float32": Limits(5e-7, 1e-5, 1e-4, 1e-3),
    "tf32": Limits(2e-4, 2e-3, 5e-3, 0.01),
    "fp16": Limits(2e-4, 2e-3, 5e-3, 0.01),
    "bf16": Limits(1.6e-3, 0.03, 0.03, 0.04),
    "fp8_e4m3": EIGHT_BITS,
    "int8": EIGHT_BITS,
    "bfp8_b": EIGHT_BITS,
    "bfp4_b": FOUR_BITS,
    "nvfp4": FOUR_BITS,
    "mxfp4": FOUR_BITS,
    "int8_weights": EIGHT_BITS,
    "int4_weights": FOUR_BITS,
}
DEFAULT = TABLE["bf16"].output  # where no format is named
LOFI = EIGHT_BITS.matmul  # LoFi drops operands' low bits, whatever their format
POLICY = 0.05  # of a policy whose file gives none
BUDGET_FACTOR = 2  # a budget bounds the mean error, and one batch under a searched policy may have this many times it
CHANGE = 0.01  # between two runs of one model, the most that any format's rounding accounts for
SLICE_FACTOR = 8  # the worst row or channel may be this much worse than the whole
CHANNEL_FACTOR = 2  # and any slice, against its own variation, this much
EMULATION_FACTOR = 3  # an output's limit, in multiples of its emulated error
LARGE = 0.1  # an error that the format explains, and that is still undecided until the user states a limit
MOST = 0.5  # beyond this no format explains an error: the answer is lost


def of(dtype: str) -> Limits:
    """Return a format's limits. A type that is not in the table is held to those of 8 bits."""
    return TABLE.get(dtype, EIGHT_BITS)
