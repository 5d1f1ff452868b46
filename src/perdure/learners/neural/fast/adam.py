"""Adam in one pass over each weight, by the kernel behind `torch.optim.Adam(fused=True)`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from perdure.learners.neural.fast.products import product
from perdure.learners.neural.optimizers import Adam, AdamW
from perdure.network import Factored, dense


def adam_step(
    adam: Adam,
    rates: Sequence[float],
    each: Sequence[tuple[Tensor, Tensor | Factored, list[Tensor]]],
) -> None:
    """Step `each` weight, given with its gradient and moments, one seed at a time."""
    kernel = torch._fused_adamw_ if isinstance(adam, AdamW) else torch._fused_adam_
    settings = vars(adam) | {"amsgrad": False, "maximize": False}
    for weight, gradient, (mean, square, count) in each:
        count.add_(1)
        if isinstance(gradient, Factored) and gradient.inputs is not None and not gradient.rest:
            gradient = product(gradient.output_gradient.mT, gradient.inputs)
        tensors = (weight, dense(gradient).contiguous(), mean, square)
        if len(set(rates)) == 1 and len(set(count.tolist())) == 1:
            kernel(*([t] for t in tensors), [], [count[0]], lr=rates[0], **settings)
            continue
        for seed, rate in enumerate(rates):
            kernel(*([t[seed]] for t in tensors), [], [count[seed]], lr=rate, **settings)
