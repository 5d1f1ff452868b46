"""What happens inside a head when its data set is switched. Any head will do, or your own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from perdure.bench.data.dataset import Dataset
from perdure.bench.running.jobs import one_thread
from perdure.bench.scenarios.scenario import Scenario
from perdure.bench.scenarios.sequence import TaskSequence
from perdure.errors import PerdureError, unknown
from perdure.heads import Head, HeadSpec
from perdure.learners.gradient import GradientLearner
from perdure.learners.neural.modules import OwnModule
from perdure.network import Gradient, Network, dense
from perdure.task import Task

BATCH_SIZE = 10


@dataclass(frozen=True)
class SwitchTrace:
    """For each seed and step, [seeds, steps]: the loss, and one weight's mean absolute gradient."""

    loss: np.ndarray
    gradient: np.ndarray


@dataclass(frozen=True)
class Drift:
    """`by_unit` [seeds, updates, units] is how far each unit's mean activation has moved."""

    by_unit: np.ndarray

    @property
    def diff_act(self) -> np.ndarray:
        """Paper 2's Diff_act for each seed: the sum over units after the last update."""
        return np.asarray(self.by_unit[:, -1].sum(-1))


def switch_trace(
    head: str | OwnModule,
    first: Dataset,
    second: Dataset,
    *,
    steps: int = 525,
    seeds: int = 10,
    hidden: int = 100,
    lr: float = 0.01,
    weight: str | None = None,
) -> SwitchTrace:
    """Train for `steps` on each data set in turn, as in paper 1's Figure 2.

    `weight` names the parameter to watch. The default is the second layer's weight.
    """
    examples = (steps * BATCH_SIZE,) * 2
    losses, sizes = [], []
    for learner, tasks in _stacks(head, (first, second), examples, seeds, hidden, lr):
        watched = weight or _second_weight(learner.network)
        if watched not in learner.network.parameters:
            raise unknown("parameter", watched, learner.network.parameters)
        seen: list[Tensor] = []

        def note(
            network: Network,
            loss: Tensor,
            gradient: Gradient,
            name: str = watched,
            into: list[Tensor] = seen,
        ) -> None:
            into.append(torch.stack([loss, dense(gradient[name]).abs().flatten(1).mean(1)]))

        with one_thread():
            for task in tasks:
                learner.learn(task, note)
        loss, size = torch.stack(seen, -1).numpy()
        losses.append(loss)
        sizes.append(size)
    return SwitchTrace(np.concatenate(losses), np.concatenate(sizes))


def activation_drift(
    head: str | OwnModule,
    first: Dataset,
    second: Dataset,
    *,
    first_examples: int = 5000,
    examples: int = 10_000,
    probes: int = 50,
    seeds: int = 10,
    hidden: int = 100,
    lr: float = 0.01,
) -> Drift:
    """Follow the last hidden layer's answer to `probes` rows of `first` while `second` is learnt.

    This is paper 2's equation 11. The layer is whatever feeds the module's last linear layer.
    """
    stacks = _stacks(head, (first, second), (first_examples, examples), seeds, hidden, lr)
    with one_thread():
        return Drift(np.concatenate([_drift(learner, tasks, probes) for learner, tasks in stacks]))


def _drift(learner: GradientLearner, tasks: list[Task], probes: int) -> np.ndarray:
    first, second = tasks
    learner.learn(first)
    x = first.inputs(first.positions(0, probes))
    module = learner.network.module
    linear = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    if not isinstance(module, Head) and not linear:
        raise PerdureError("Activation drift needs a module that ends in a torch.nn.Linear.")
    last: nn.Module = module.readout if isinstance(module, Head) else linear[-1]
    means: list[Tensor] = []

    def probe(*_: object) -> None:
        pieces: list[Tensor] = []
        with last.register_forward_pre_hook(lambda _, inputs: pieces.append(inputs[0])):
            learner.scores(x)
        means.append(torch.cat(pieces, -2).reshape(*x.shape[:2], -1).mean(1))

    probe()
    learner.learn(second, probe)
    return (torch.stack(means[1:], 1) - means[0].unsqueeze(1)).abs().numpy()


def _stacks(
    head: str | OwnModule,
    datasets: Sequence[Dataset],
    examples: Sequence[int],
    seeds: int,
    hidden: int,
    lr: float,
) -> Iterator[tuple[GradientLearner, list[Task]]]:
    first, second = datasets
    if first.n_features != second.n_features:
        raise PerdureError(
            f"{first.name} has {first.n_features} features and {second.name} has "
            f"{second.n_features}, so one head cannot read both."
        )
    if seeds < 1:
        raise PerdureError(f"seeds must be at least 1, not {seeds}.")
    lwn = "hidden" if first.image_shape else "both"
    built = HeadSpec.parse(head, hidden=hidden, lwn=lwn) if isinstance(head, str) else head
    classes = max(first.n_classes, second.n_classes)
    for stack in [list(range(seeds))] if isinstance(head, str) else [[n] for n in range(seeds)]:
        # The first task of a permuted scenario is the data as it is.
        tasks = [
            TaskSequence(Scenario("permuted", tasks=1, examples=rows), dataset, stack).task(0)
            for dataset, rows in zip(datasets, examples, strict=True)
        ]
        shape = (first.n_features, classes)
        yield GradientLearner(built, *shape, seeds=stack, lr=lr, batch_size=BATCH_SIZE), tasks


def _second_weight(network: Network) -> str:
    matrices = [name for name, tensor in network.parameters.items() if tensor.dim() > 2]
    return matrices[min(1, len(matrices) - 1)]
