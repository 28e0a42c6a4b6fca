"""Whether torch's float32 matmuls keep all their bits.

torch has an older and a newer set of flags for that, and raises where one is read that the other contradicts. User
code and torch's own compiler read either, so both are kept in step.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

# Each flag that is "none" follows the one for its back end, and that one the generic flag. Parents come first.
PARENTS = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
LEAVES = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]
CUDNN = [("cuda", "conv"), ("cuda", "rnn")]
HAS_NEWER = hasattr(torch.backends, "fp32_precision")  # from torch 2.9

Key = tuple[str, str]


def _get(key: Key) -> str:
    return torch._C._get_fp32_precision_getter(*key)


def _set(values: dict[Key, str]) -> None:
    for key, value in values.items():
        torch._C._set_fp32_precision_setter(*key, value)


@dataclasses.dataclass(frozen=True)
class Flags:
    """cuDNN's flags start in a state that cannot be set again, so they are left alone until CUDA has started."""

    matmul: str  # highest, high or medium
    cudnn_tf32: bool
    newer: dict[Key, str]  # as they were set, and not as they are inherited

    @classmethod
    def current(cls) -> "Flags":
        if not HAS_NEWER:
            return cls(torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32, {})
        newer = {}
        for key in PARENTS:
            newer[key] = _get(key)
            _set({key: "none"})
        newer |= {key: _get(key) for key in LEAVES}
        matmuls = [key for key in LEAVES if key[1] == "matmul"]
        _set(dict.fromkeys(matmuls, "ieee"))  # which contradicts no older flag
        matmul = torch.get_float32_matmul_precision()
        try:
            cudnn_tf32 = torch.backends.cudnn.allow_tf32
        except RuntimeError:  # it contradicts one of the newer
            cudnn_tf32 = "ieee" in (newer[key] for key in CUDNN)
        _set({key: newer[key] for key in (*PARENTS, *matmuls)})
        return cls(matmul, cudnn_tf32, newer)

    def set(self, with_cudnn: bool) -> None:
        torch.set_float32_matmul_precision(self.matmul)
        if with_cudnn:
            torch.backends.cudnn.allow_tf32 = self.cudnn_tf32
        _set({key: value for key, value in self.newer.items() if with_cudnn or key not in CUDNN})

    def _cudnn(self) -> list[object]:
        return [self.cudnn_tf32, *map(self.newer.get, CUDNN)]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = Flags.current()
        try:
            self.set(torch.cuda.is_initialized() and self._cudnn() != before._cudnn())
            yield
        finally:
            before.set(Flags.current()._cudnn() != before._cudnn())


def float32_precision(dtype: str) -> contextlib.AbstractContextManager[None]:
    """Inside, a GPU's float32 matmuls and convolutions use TF32 if `dtype` is tf32. All others keep every bit."""
    tf32 = dtype == "tf32"
    newer = {key: "tf32" if tf32 and key[0] == "cuda" else "ieee" for key in LEAVES if HAS_NEWER}
    return Flags("high" if tf32 else "highest", tf32, newer).applied()


def multiplies_in_tf32(op: str, device: torch.device) -> bool:
    """Tell whether a float32 matmul would run on the tensor cores, by torch's flags as they are now."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    if "attention" in op:  # the fused kernel always does, three times over
        return True
    kind = "conv" if "conv" in op else "rnn" if "rnn" in op else "matmul"
    if HAS_NEWER:
        return _get(("cuda", kind)) == "tf32"
    return (torch.backends.cuda.matmul if kind == "matmul" else torch.backends.cudnn).allow_tf32
