"""Recycling dormant neurons (Sokar et al. 2023)."""

from dataclasses import dataclass

import torch

from perdure.methods.base import Method
from perdure.network import Batch, Gradient, Network
from perdure.task import Task


@dataclass(frozen=True)
class ReDo(Method):
    """Now and then renews each unit whose mean |output| is at most τ times its layer's.

    The means are over that step's rows. A renewed unit gets fresh incoming weights and zero
    outgoing ones.

    Attributes:
        period: the steps from one renewal to the next, counted across tasks.
        threshold: τ. With 0 only units that no row excites are renewed.
    """

    period: int = 1000
    threshold: float = 0.1

    title = "ReDo"
    rehearses = False

    def __post_init__(self) -> None:
        self._require_at_least(period=1, threshold=0)

    def stacks_unevenly(self, rows: int) -> bool:
        return True

    def begin(self, network: Network, task: Task) -> None:
        network.mask_shape()  # It refuses a module whose units are unknown.
        network.state.setdefault("steps", torch.zeros_like(network.rate, dtype=torch.int64))

    def after_step(self, network: Network, batch: Batch, gradient: Gradient) -> None:
        is_due = network.state["steps"].add_(1) % self.period == 0
        if is_due.any():
            activity = torch.stack([h.abs().mean(1) for h in network.activations[:-1]], 1)
            is_dormant = activity <= self.threshold * activity.mean(2, keepdim=True)
            network.renew(is_dormant & is_due.view(-1, 1, 1))

    def check(self, network: Network) -> None:
        network.require("steps", [len(network.seeds)], torch.int64)
