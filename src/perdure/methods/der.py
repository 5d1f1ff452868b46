"""Dark experience replay (Buzzega et al. 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from perdure.errors import PerdureError
from perdure.methods.replay import Replay
from perdure.network import Batch, Gradient, Network


@dataclass(frozen=True)
class DER(Replay):
    """DER++: CE(new rows) + α MSE(logits, stored logits) + β CE(replayed rows).

    A row's logits are stored, with no class mask, in the step that trains on it. The last two
    terms have a draw each.

    Attributes:
        memory, replay, policy: as in `Replay`.
        alpha: α.
        beta: β. With 0 this is plain DER.
    """

    alpha: float = 0.5
    beta: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_at_least(alpha=0, beta=0)

    @property
    def title(self) -> str:  # type: ignore[override]
        return "DER++" if self.beta else "DER"

    def stacks_unevenly(self, rows: int) -> bool:
        return self.fills_within(rows)

    def rehearse(self, network: Network, batch: Batch) -> Batch:
        if not (buffer := self.buffer(network)):
            return batch
        network.scratch["matched"] = matched = buffer.positions(self.replay)
        if self.beta:
            batch = batch.joined(buffer.draw(self.replay).scaled(self.beta))
        return batch.joined(buffer.batch(matched).scaled(0))  # Their labels do not count.

    def loss(self, network: Network, batch: Batch) -> Tensor:
        logits = network.logits(batch.x)
        network.scratch["logits"] = logits.detach()
        loss = batch.loss(batch.masked(logits))
        if not (buffer := self.buffer(network)):
            return loss
        stored, width = (buffer.column(c, network.scratch["matched"]) for c in ("logits", "width"))
        _, rows, outputs = stored.shape
        # Outputs that were added after a row was stored have nothing to match.
        existed = torch.arange(outputs, device=network.device) < width.unsqueeze(-1)
        errors = (logits[:, -rows:, :outputs] - stored) * existed
        if getattr(network.module, "gives_energies", False):
            # A row's energies share a large offset that means nothing, and matching it diverges.
            errors = (errors - (errors.sum(-1) / width).unsqueeze(-1)) * existed
        return loss + self.alpha * (errors.square().sum(-1) / width).mean(-1)

    def after_step(self, network: Network, batch: Batch, gradient: Gradient) -> None:
        logits = network.scratch["logits"][:, : batch.size]
        width = logits.new_full(batch.y.shape, network.n_classes)
        self.buffer(network).add(batch, logits=logits, width=width)

    def check(self, network: Network) -> None:
        buffer = self.buffer(network)
        buffer.check(logits=[network.n_classes], width=[])
        if buffer.column("width").min() < 1:
            raise PerdureError("its buffer holds rows without logits")
