"""Adam in one pass over each weight, by the kernel behind `torch.optim.Adam(fused=True)`."""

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
    for n in range(1 if is_alike else len(rates)):
        tensors = ([t if is_alike else t[n]] for t in (weight, gradient.contiguous(), mean, square))
        kernel(*tensors, [], [count[n]], lr=rates[n], amsgrad=False, maximize=False, **vars(adam))
