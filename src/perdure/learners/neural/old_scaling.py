"""The scaling with the calls that its NumPy form will have."""

import copy

import torch
from torch import Tensor

from perdure.learners.scaling import Scaling as Inner


class Scaling:
    """`Scaling` without changes in place, for arrays and tensors."""

    def __init__(self, inner: Inner) -> None:
        self.inner = inner

    @classmethod
    def of(cls, problem, kind):
        return cls(Inner(problem.n_features, kind))

    def blank(self):
        return copy.deepcopy(self)

    def adapted(self, x, weight=None):
        (new := self.blank()).inner.adapt(torch.tensor(x))
        return new

    def loaded(self, state):
        (new := self.blank()).inner.load_state({k: torch.tensor(v) for k, v in state.items()})
        return new

    def state(self):
        return {k: v.numpy() for k, v in self.inner.state().items()}

    @property
    def chosen(self):
        return self.inner.chosen

    def __call__(self, x):
        return self.inner(x) if isinstance(x, Tensor) else self.inner(torch.tensor(x)).numpy()
