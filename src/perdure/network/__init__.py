"""A network in training, for a stack of seeds: all that a method sees of the training loop."""

from perdure.network.base import Network, UnstackableError
from perdure.network.batch import Batch, classes_in
from perdure.network.buffer import Buffer
from perdure.network.gradient import Factored, Gradient, dense

__all__ = [
    "Batch",
    "Buffer",
    "Factored",
    "Gradient",
    "Network",
    "UnstackableError",
    "classes_in",
    "dense",
]
