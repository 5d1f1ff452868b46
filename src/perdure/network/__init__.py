"""A network in training, for a stack of seeds: all that a method sees of the training loop."""

from perdure.network.base import Network, Spring
from perdure.network.batch import Batch
from perdure.network.buffer import Buffer
from perdure.network.gradient import Factored, Gradient, dense

__all__ = ["Batch", "Buffer", "Factored", "Gradient", "Network", "Spring", "dense"]
