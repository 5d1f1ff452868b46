"""Dark experience replay (Buzzega et al. 2020)."""

from collections import deque
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from perdure.errors import PerdureError
from perdure.methods.base import Replay
from perdure.network import Batch, Gradient, Network
from perdure.task import Task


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

    looks_ahead = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_at_least(alpha=0, beta=0)

    @property
    def title(self) -> str:  # type: ignore[override]
        return "DER++" if self.beta else "DER"

    def stacks_unevenly(self, rows: int) -> bool:
        return self.fills_within(rows)

    def begin(self, network: Network, task: Task) -> None:
        # Rows are drawn and kept some steps ahead. Their logits are read and written step by step.
        network.scratch["coming"] = deque()

    def rehearse(self, network: Network, batch: Batch) -> Batch:
        buffer, both, matched = self.buffer(network), batch, None
        if buffer:
            drawn = matched = buffer.positions(self.replay)
            shares = [0.0] * matched.shape[1]  # Their labels do not count.
            if self.beta:
                drawn = torch.cat([buffer.positions(self.replay), matched], 1)
                shares = [self.beta / len(shares)] * len(shares) + shares
            both = batch.joined(replace(buffer.batch(drawn), weight=batch.x.new_tensor(shares)))
        network.scratch["coming"].append((matched, buffer.add(batch)))
        return both

    def term(self, network: Network, batch: Batch) -> partial[Tensor] | None:
        matched, _ = network.scratch["coming"][0]
        if matched is None:
            return None
        stored, width = (self.buffer(network).column(c, matched) for c in ("logits", "width"))
        # Outputs that were added after a row was stored have nothing to match.
        outputs, width = torch.arange(stored.shape[2], device=network.device), width.unsqueeze(-1)
        # A row's energies share a large offset that means nothing, and matching it diverges.
        is_relative = getattr(network.module, "gives_energies", False)
        return partial(self._mismatch, stored, (outputs < width) / width, is_relative=is_relative)

    def _mismatch(self, stored: Tensor, share: Tensor, logits: Tensor, is_relative: bool) -> Tensor:
        _, rows, outputs = stored.shape
        errors = logits[:, -rows:, :outputs] - stored
        if is_relative:
            errors = errors - (errors * share).sum(-1, keepdim=True)
        return (errors * errors * share).sum((1, 2)) * (self.alpha / rows)

    def after_step(self, network: Network, batch: Batch, gradient: Gradient) -> None:
        _, places = network.scratch["coming"].popleft()
        width = batch.x.new_full(batch.y.shape, network.n_classes)
        self.buffer(network).fill(places, logits=network.activations[-1], width=width)

    def check(self, network: Network) -> None:
        buffer = self.buffer(network)
        buffer.check(logits=[network.n_classes], width=[])
        if buffer.column("width").min() < 1:
            raise PerdureError("its buffer holds rows without logits")
