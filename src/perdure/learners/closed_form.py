"""What `exact` and `ncm` share: they keep sums over examples, and derive their weights from those.

Sums can be added in any order, added to another learner's, and subtracted again.
"""

import copy
from abc import abstractmethod
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn

from perdure.learners.scaling import Scaling
from perdure.task import Task

BLOCK_ROWS = 768
"""Rows expanded at once: enough for full-speed products, few enough to stay under 32 MB."""
NEVER = -1e30
"""The score of an output without examples. It is finite, so that a softmax is always defined."""
ROUNDING = 0.05
"""More than an encoder's rounding leaves in a class's sums, and less than one wrong row does."""


class ClosedFormLearner:
    """A linear readout on fixed features φ(x), for one seed. All sums are float64.

    Attributes:
        counts: examples per class, int64 [classes].
        class_sums: Σ φ per class, [classes, φ].
    """

    def __init__(
        self, scaling: Scaling, features: nn.Module, size: int, n_classes: int, device: str
    ) -> None:
        self.device = torch.device(device)
        self.scaling = scaling
        self.features = features.to(self.device)
        self.counts = torch.zeros(n_classes, dtype=torch.int64, device=self.device)
        self.class_sums = torch.zeros(n_classes, size, dtype=torch.float64, device=self.device)
        self._solution: tuple[Tensor, Tensor] | None = None

    @abstractmethod
    def _solve(self, taught: Tensor) -> tuple[Tensor, Tensor]:
        """Weights [taught, φ] and biases [taught] for the outputs where `taught` is true."""

    def _accumulate(self, phi: Tensor, y: Tensor, sign: int) -> None:
        self.class_sums.index_add_(0, y, phi, alpha=sign)
        self.counts += sign * torch.bincount(y, minlength=len(self.counts))

    def fork(self) -> Self:
        """A copy that learns on its own. What never changes in place is shared, not copied."""
        shared = (
            [*self.features.buffers(recurse=False)] if self.features is not self.scaling else []
        )
        return copy.deepcopy(self, {id(part): part for part in (*shared, self._solution)})

    def add(self, x: Tensor, y: Tensor, sign: int = 1) -> None:
        """Add rows `x` [rows, features] of outputs `y` to the sums. Sign -1 subtracts them."""
        self._solution = None
        if sign > 0:
            self.scaling.adapt(x.to(self.device, torch.float64))
        for rows, outputs in zip(x.split(BLOCK_ROWS), y.split(BLOCK_ROWS), strict=True):
            phi = self.features(rows.to(self.device, torch.float64))
            self._accumulate(phi, outputs.to(self.device), sign)

    def learn(self, task: Task) -> None:
        step = 8 * BLOCK_ROWS
        for start in range(0, task.size, step):
            x = task.inputs(task.positions(start, start + step))[0]
            self.add(x, task.y[0, start : start + step])

    def absorb(self, other: Self, outputs: Tensor) -> None:
        """Add the sums of `other`, whose outputs are this learner's `outputs`."""
        self.scaling.join(other.scaling)
        self._solution = None
        self.counts.index_add_(0, outputs.to(self.device), other.counts.to(self.device))
        self.class_sums.index_add_(0, outputs.to(self.device), other.class_sums.to(self.device))

    def regroup(self, outputs: Tensor) -> None:
        """Move output i to `outputs[i]`. Those that meet are pooled, and -1 marks an empty one."""
        outputs = outputs.to(self.device)
        kept = outputs >= 0
        counts, sums = self.counts[kept], self.class_sums[kept]
        self.counts, self.class_sums = counts[:0], sums[:0]
        self.grow(int(outputs.max()) + 1)
        self.counts.index_add_(0, outputs[kept], counts)
        self.class_sums.index_add_(0, outputs[kept], sums)

    def overdrawn(self) -> list[int]:
        """The outputs from which rows have been subtracted that were never added."""
        leftover = self.class_sums.abs().amax(1)
        wrong = (self.counts < 0) | ((self.counts == 0) & (leftover > ROUNDING))
        return wrong.nonzero().flatten().tolist()

    def grow(self, n_classes: int) -> None:
        extra = n_classes - len(self.counts)
        if extra > 0:
            self.counts = nn.functional.pad(self.counts, (0, extra))
            self.class_sums = nn.functional.pad(self.class_sums, (0, 0, 0, extra))
        self._solution = None

    def solution(self) -> tuple[Tensor, Tensor]:
        """Weights [classes, φ] and biases [classes], solved only when the sums have changed."""
        if self._solution is None:
            taught = self.counts > 0
            weight = torch.zeros_like(self.class_sums)
            bias = weight.new_full(taught.shape, NEVER)
            if taught.sum() > 1:
                weight[taught], bias[taught] = self._solve(taught)
            else:
                bias[taught] = 0
            self._solution = weight, bias
        return self._solution

    def scores(self, x: Tensor, task: int | None = None) -> Tensor:
        """Logits [1, rows, classes], in the precision of `x`."""
        weight, bias = (part.to(x.dtype) for part in self.solution())
        blocks = x.reshape(-1, x.shape[-1]).split(BLOCK_ROWS)
        scores = [torch.addmm(bias, self.features(b.to(self.device)), weight.T) for b in blocks]
        return torch.cat(scores)[None]

    def module(self) -> nn.Module:
        """A plain float64 module from features to logits, which shares this learner's tensors."""
        weight, bias = self.solution()
        readout = nn.Linear(weight.shape[1], len(weight), device="meta")
        readout.load_state_dict({"weight": weight, "bias": bias}, assign=True)
        return nn.Sequential(self.features, readout).eval()

    def state(self) -> dict[str, Tensor]:
        """The sums, and the weights too, so that a saved learner predicts without a solve."""
        weight, bias = self.solution()
        sums = {"counts": self.counts, "class_sums": self.class_sums}
        return {**self.scaling.state(), **sums, "weight": weight, "bias": bias}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.scaling.load_state(state)
        self.counts, self.class_sums, weight, bias = (
            state[name].to(self.device, copy=True)
            for name in ("counts", "class_sums", "weight", "bias")
        )
        self._solution = weight, bias
