"""How the closed-form learners bring their inputs to a common scale."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from perdure.errors import PerdureError, unknown

SCALINGS = ("auto", "rows", "columns", "none")
NARROW = 64
"""Below this width LWN, which discards a row's mean and length, discards too much."""
LINEAR_RANGE = 3.0
"""Beyond this many deviations a column is read on a logarithmic scale."""


def _has_mixed_scales(x: Tensor) -> bool:
    """Whether a few columns hold nearly all of the energy, so that LWN would see only those."""
    energy = x.square().sum(0)
    energy = energy[energy > 0].sort(descending=True).values
    return bool(len(energy) > 10 and energy[len(energy) // 10 :].sum() < 1e-3 * energy.sum())


class Scaling(nn.Module):
    """LWN on each row, as suits encoder features, or a centre and a gain for each column.

    Running sums are only valid while every row already summed would still be scaled as it was.
    So a centre is set once, and a gain is set by the first rows in which its column varies.
    Until then the column equals its centre, and reads as 0 whatever the gain turns out to be.
    """

    by_column: Tensor
    settled: Tensor
    centre: Tensor
    gain: Tensor

    def __init__(self, n_features: int, kind: str = "auto") -> None:
        super().__init__()
        if kind not in SCALINGS:
            raise unknown("scaling", kind, SCALINGS)
        narrow = kind == "auto" and n_features < NARROW
        self.kind = kind
        self.register_buffer("by_column", torch.tensor(narrow or kind in ("columns", "none")))
        self.register_buffer("settled", torch.tensor(kind in ("rows", "none")))
        self.register_buffer("centre", torch.zeros(n_features, dtype=torch.float64))
        self.register_buffer("gain", torch.full_like(self.centre, float(kind == "none")))

    def adapt(self, x: Tensor) -> None:
        """Settle whatever is still open from `x` [rows, features]."""
        if not self.settled:
            self.settled.fill_(True)
            self.by_column |= self.kind == "auto" and _has_mixed_scales(x)
            if self.by_column:
                self.centre.copy_(x.median(0).values)
        if self.by_column and not self.gain.all():
            spread = (x - self.centre).square().mean(0).sqrt()
            varies = spread > (1e-12 * self.centre.abs()).clamp(min=1e-30)
            self.gain.copy_(torch.where((self.gain == 0) & varies, 1 / spread, self.gain))

    def join(self, other: "Scaling") -> None:
        """Become a scaling under which the sums made with both remain valid."""
        agree = (self.gain == other.gain) | (self.gain == 0) | (other.gain == 0)
        alike = self.by_column == other.by_column and torch.equal(self.centre, other.centre)
        if not (alike and agree.all()):
            raise PerdureError(
                "These models scale their columns differently, since each took its scales from "
                "its own first lesson, so their sums cannot be added. Start one model from the "
                "other's scales: `perdure learn NEW DATA --like OTHER`, or `other.blank()`."
            )
        self.gain.copy_(torch.maximum(self.gain, other.gain))

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Take the entries of a learner's `state` that start with `scaling.`."""
        self.load_state_dict({name: state[f"scaling.{name}"] for name in self.state_dict()})

    def forward(self, x: Tensor) -> Tensor:
        if not self.by_column:
            return nn.functional.layer_norm(x, x.shape[-1:], eps=1e-20)
        # The logarithmic tails keep one wild value from swamping the sums for good.
        deviations = (x - self.centre.to(x.dtype)) * self.gain.to(x.dtype)
        return LINEAR_RANGE * torch.asinh(deviations / LINEAR_RANGE)
