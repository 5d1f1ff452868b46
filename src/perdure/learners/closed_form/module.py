"""A closed form as a PyTorch module, for experiments that keep their modules."""

from collections.abc import Callable

import numpy as np
from torch import Tensor, nn


class Answering(nn.Module):
    """Answers through NumPy, so it has no parameters and no gradient."""

    def __init__(self, answer: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__()
        self.answer = answer
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return x.new_tensor(self.answer(x.detach().double().cpu().numpy()))
