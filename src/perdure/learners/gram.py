"""The symmetric matrix G = Σ φφᵀ, of which only the lower half is kept and computed."""

from dataclasses import dataclass

import torch
from torch import Tensor

PANEL = 256
"""Rows of a triangular matrix that are handled in one product."""


@dataclass(frozen=True)
class Gram:
    """G in float64, as runs of `PANEL` rows that each end just past the diagonal.

    It is never changed in place, so a learner and its copy can share one.
    """

    panels: tuple[Tensor, ...]

    @classmethod
    def zeros(cls, size: int, device: torch.device) -> "Gram":
        zero = torch.zeros((), dtype=torch.float64, device=device)
        spans = ((start, min(start + PANEL, size)) for start in range(0, size, PANEL))
        return cls(tuple(zero.expand(stop - start, stop) for start, stop in spans))

    def __deepcopy__(self, memo: object) -> "Gram":
        return self

    def __len__(self) -> int:
        return self.panels[-1].shape[1]

    def __add__(self, other: "Gram") -> "Gram":
        pairs = zip(self.panels, other.panels, strict=True)
        return Gram(tuple(mine + theirs.to(mine.device) for mine, theirs in pairs))

    def plus_products(self, phi: Tensor, sign: int) -> "Gram":
        """G + sign φᵀφ, for `phi` [rows, size]."""
        panels = []
        for panel in self.panels:
            left = phi[:, : panel.shape[1]]
            panels.append(torch.addmm(panel, left[:, -len(panel) :].T, left, alpha=sign))
        return Gram(tuple(panels))

    def diagonal(self) -> Tensor:
        return torch.cat([panel[:, -len(panel) :].diagonal() for panel in self.panels])

    def lower(self, size: int) -> Tensor:
        """A new copy of G[:size, :size]. Only its lower triangle is meaningful."""
        matrix = self.panels[0].new_zeros(size, size)
        for start, panel in zip(range(0, size, PANEL), self.panels, strict=False):
            matrix[start : start + PANEL, : start + PANEL] = panel[: size - start, :size]
        return matrix

    def _rows(self) -> list[Tensor]:
        rows = (row for panel in self.panels for row in panel)
        return [row[:length] for length, row in enumerate(rows, 1)]

    def packed(self) -> Tensor:
        """The lower triangle, row after row."""
        return torch.cat(self._rows())

    def unpacked(self, packed: Tensor) -> "Gram":
        """The matrix of this size whose `packed()` is given."""
        gram = Gram(tuple(panel.new_zeros(panel.shape) for panel in self.panels))
        stored = packed.to(self.panels[0].device).split(list(range(1, len(self) + 1)))
        for row, values in zip(gram._rows(), stored, strict=True):
            row.copy_(values)
        return gram
