"""Large products of stacked matrices, and Adam's step, by the fastest kernels that PyTorch has.

PyTorch gives float32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN uses
it, and there is twice as fast. On Intel's, MKL is as fast, and adds in place. Each seed has its own
call to oneDNN, so it rounds the same way in any stack.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from perdure.learners.neural.optimizers import Adam, AdamW

# Older versions of PyTorch do not name the processor.
PROCESSOR: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
USES_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "Intel" not in PROCESSOR.get("cpu_name", "")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# Multiplications for one seed. Below this, oneDNN's 15 µs for each call outweigh its gain.
LEAST_FOR_ONEDNN = 2_500_000


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right for [seeds, m, k] and [seeds, k, n]."""
    if not _suits_onednn(left, right):
        return torch.bmm(left, right)
    if len(left) == 1:
        return _by_onednn(left[0], right[0]).unsqueeze(0)
    result = left.new_empty(*left.shape[:2], right.shape[2])
    for one, a, b in zip(result, left, right, strict=True):
        one.copy_(_by_onednn(a, b))  # While it is still in the cache.
    return result


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, in place."""
    if not _suits_onednn(left, right):
        total.baddbmm_(left, right)
        return
    for one, a, b in zip(total, left, right, strict=True):
        one.add_(_by_onednn(a, b))


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    _, inner, columns = right.shape
    is_large = left.shape[1] * inner * columns >= LEAST_FOR_ONEDNN
    is_thick = min(left.shape[1], inner, columns) >= 8  # MKL is better with a few vectors.
    if not (USES_ONEDNN and is_large and is_thick):
        return False
    is_followed = left.requires_grad or right.requires_grad  # Autograd cannot follow oneDNN.
    return left.is_cpu and left.dtype == torch.float32 and not is_followed


def _by_onednn(left: Tensor, right: Tensor) -> Tensor:
    # The operator that torch.compile emits for a linear layer. It needs a weight without gaps.
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, weight, None, "none", [], "")
    return result


def adam_step(
    adam: Adam, rates: list[float], weight: Tensor, gradient: Tensor, *moments: Tensor
) -> None:
    """One pass over a weight. Seeds that differ in their rates or steps need a call each."""
    kernel: Any = torch._fused_adamw_ if isinstance(adam, AdamW) else torch._fused_adam_
    mean, square, count = moments
    is_alike = len(set(zip(rates, count.add_(1).tolist(), strict=True))) == 1
    # An idle weight's mean decays into subnormal numbers, on which Intel's processors are slow.
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        for n in range(1 if is_alike else len(rates)):
            own = ([t if is_alike else t[n]] for t in (weight, gradient.contiguous(), mean, square))
            kernel(*own, [], [count[n]], lr=rates[n], amsgrad=False, maximize=False, **vars(adam))
    finally:
        torch.set_flush_denormal(was_flushing)
