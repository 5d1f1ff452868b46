"""A formula as a PyTorch module. Only an export imports this file."""

from collections.abc import Callable

from torch import Tensor, nn


class Formula(nn.Module):
    """Runs a function that takes NumPy arrays and tensors alike. Its arrays become constants."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)
