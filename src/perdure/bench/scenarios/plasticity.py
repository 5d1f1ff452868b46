"""The signs of a network that is losing its ability to learn (Dohare et al. 2024)."""

import numpy as np
import torch
from torch import Tensor

from perdure.learners.neural.learner import NetworkLearner
from perdure.task import Task

PROBE_ROWS = 500


def effective_rank(activations: Tensor) -> Tensor:
    """exp H(σ / Σσ), for the singular values σ of [seeds, rows, units] (Roy and Vetterli 2007)."""
    values = torch.linalg.svdvals(activations.nan_to_num(0, 0, 0).double())
    shares = (values / values.sum(-1, keepdim=True)).nan_to_num(0)
    rank: Tensor = torch.special.entr(shares).sum(-1).exp() * shares.any(-1)
    return rank


@torch.no_grad()
def unit_health(learner: NetworkLearner, task: Task) -> dict[str, np.ndarray]:
    """Three figures for each seed, on rows of the task that has just been learnt.

    `dead_units` is the percentage of hidden units that no row changes, which for a ReLU are those
    that stay at zero. `effective_rank` is the last hidden layer's, and `weight_norm` is Euclidean.
    """
    network = learner.network
    with network.evaluating():
        layers = network.hidden(network.batch(task, task.positions(0, PROBE_ROWS)).x)
    units = torch.cat(layers, -1)
    weights = torch.cat([one.flatten(1) for one in network.parameters.values()], 1)
    found = {
        "dead_units": 100 * (units == units[:, :1]).all(1).double().mean(1),
        "effective_rank": effective_rank(layers[-1]),
        "weight_norm": weights.norm(dim=1),
    }
    return {name: value.cpu().numpy() for name, value in found.items()}
