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
    # Sparse encoder features, such as a ResNet's, reach a ratio of about 2,000.
    return bool(len(energy) > 10 and energy[: len(energy) // 10].mean() > 1e4 * energy.median())


def _is_standard(x: Tensor) -> bool:
    """Whether the columns lie around zero on one moderate scale, as a small embedding's do."""
    if x.shape[1] < 8 or not 0.1 < (x < 0).double().mean() < 0.9:
        return False
    sizes = x.square().mean(0).sqrt()
    if len(x) < 5:  # Too few rows to show a spread.
        return bool(sizes.median() > 0.05 and sizes.max() < 20)
    spreads = x.std(0)
    return bool(sizes.max() < 20 and spreads.min() > max(0.02, float(spreads.max()) / 20))


def _suited_to(x: Tensor) -> str:
    """Only `columns` depends on the first lesson's values, so it is chosen only where needed."""
    if x.shape[1] >= NARROW:
        return "columns" if _has_mixed_scales(x) else "rows"
    return "none" if _is_standard(x) else "columns"


class Scaling(nn.Module):
    """LWN on each row, as suits encoder features, or a centre and a gain for each column.

    Running sums are only valid while every row already summed would still be scaled as it was.
    So a centre is set once, and a gain is set by the first rows in which its column varies.
    Until then the column equals its centre, and reads as 0 whatever the gain turns out to be.
    """

    centre: Tensor
    gain: Tensor

    def __init__(self, n_features: int, kind: str = "auto") -> None:
        super().__init__()
        if kind not in SCALINGS:
            raise unknown("scaling", kind, SCALINGS)
        self.kind = kind
        self.by_column = self.settled = False
        self.register_buffer("centre", torch.zeros(n_features, dtype=torch.float64))
        self.register_buffer("gain", torch.zeros_like(self.centre))

    @property
    def chosen(self) -> str:
        """What `auto` has come to."""
        if not self.by_column:
            return "rows"
        return "none" if (self.gain == 1).all() and not self.centre.any() else "columns"

    def adapt(self, x: Tensor) -> None:
        """Settle whatever is still open from `x` [rows, features]."""
        if not self.settled:
            kind = _suited_to(x) if self.kind == "auto" else self.kind
            self.settled, self.by_column = True, kind != "rows"
            self.gain.fill_(kind == "none")
            if kind == "columns":
                self.centre.copy_(x.median(0).values)
        if self.by_column and not self.gain.all():
            spread = (x - self.centre).square().mean(0).sqrt()
            varies = spread > (1e-12 * self.centre.abs()).clamp(min=1e-30)
            self.gain.copy_(torch.where((self.gain == 0) & varies, 1 / spread, self.gain))

    def join(self, other: "Scaling") -> None:
        """Become a scaling under which the sums made with both remain valid."""
        centre, gain = other.centre.to(self.centre), other.gain.to(self.gain)
        agree = (self.gain == gain) | (self.gain == 0) | (gain == 0)
        alike = self.by_column == other.by_column and torch.equal(self.centre, centre)
        if not (alike and agree.all()):
            raise PerdureError(
                "These models scale their columns differently, since each took its scales from "
                "its own first lesson, so their sums cannot be added. Start one model from the "
                "other's scales: `perdure learn NEW DATA --like OTHER`, or `other.blank()`."
            )
        self.gain.copy_(torch.maximum(self.gain, gain))

    def state(self) -> dict[str, Tensor]:
        """This scaling's entries in a learner's state."""
        flags = {"by_column": torch.tensor(self.by_column), "settled": torch.tensor(self.settled)}
        return {f"scaling.{name}": value for name, value in (self.state_dict() | flags).items()}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.by_column, self.settled = (
            bool(state[f"scaling.{n}"]) for n in ("by_column", "settled")
        )
        self.load_state_dict({name: state[f"scaling.{name}"] for name in self.state_dict()})

    def forward(self, x: Tensor) -> Tensor:
        if not self.by_column:
            return nn.functional.layer_norm(x, x.shape[-1:], eps=1e-20)
        # The logarithmic tails keep one wild value from swamping the sums for good.
        deviations = (x - self.centre.to(x.dtype)) * self.gain.to(x.dtype)
        return LINEAR_RANGE * torch.asinh(deviations / LINEAR_RANGE)
