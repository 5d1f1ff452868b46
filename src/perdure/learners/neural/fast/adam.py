"""Adam in one pass over each weight, by the kernel behind `torch.optim.Adam(fused=True)`."""

import sys
from typing import Any

import torch
from torch import Tensor

from perdure.learners.neural.optimizers import Adam, AdamW


def adam_step(
    adam: Adam, rates: list[float], weight: Tensor, gradient: Tensor, *moments: Tensor
) -> None:
    """Seeds that differ in their rates or their counts of steps need a call each."""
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
