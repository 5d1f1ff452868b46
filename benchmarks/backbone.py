"""One pass of Split CIFAR-100 with replay on the reduced ResNet-18, here and in Avalanche.

    python benchmarks/backbone.py perdure DATA --examples 1000 --seeds 2
    python benchmarks/backbone.py avalanche DATA --examples 1000 --seeds 2

The second needs avalanche-lib installed beside perdure. Both meet the same classes and rows. A
perdure run that is killed goes on from its checkpoint in `--out`.
"""

import argparse
import time
import warnings

import numpy as np
import torch
from torch import Tensor, nn

import perdure
from perdure.backbones.modules import Pictures
from perdure.bench.scenarios.sequence import TaskSequence

TASKS, CLASSES, MEMORY, RATE, BATCH, HIDDEN = 10, 100, 2000, 0.05, 10, 100


def by_perdure(experiment: perdure.Experiment, out: str) -> nn.Module:
    return perdure.run(experiment, out, jobs=1, keep="modules")[0].modules[0]


def by_avalanche(experiment: perdure.Experiment, out: str) -> nn.Module:
    from avalanche.benchmarks import benchmark_from_datasets
    from avalanche.benchmarks.utils import _make_taskaware_tensor_classification_dataset as dataset
    from avalanche.models import SlimResNet18
    from avalanche.training import Naive, ReservoirSamplingBuffer
    from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin

    warnings.showwarning = lambda *_, **__: None  # It warns of its own deprecated calls.
    torch.manual_seed(experiment.first_seed)
    model = SlimResNet18(CLASSES)
    model.linear = nn.Sequential(nn.Linear(160, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, CLASSES))
    pictures = Pictures((32, 32, 3), "Avalanche")
    sequence = TaskSequence(experiment, experiment.data, experiment.seed_list)
    tasks = [
        dataset(pictures(task.inputs(task.positions())[0]).contiguous(), task.y[0], task_labels=0)
        for task in map(sequence.task, range(TASKS))
    ]
    strategy = Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), RATE),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=BATCH,
        plugins=[ReplayPlugin(MEMORY, storage_policy=ReservoirSamplingBuffer(MEMORY))],
        evaluator=EvaluationPlugin(loggers=[]),
    )
    for experience in benchmark_from_datasets(train=tasks).train_stream:
        strategy.train(experience)
    return nn.Sequential(pictures, model).eval()


@torch.no_grad()
def accuracies(module: nn.Module, experiment: perdure.Experiment) -> tuple[float, float]:
    """In percent over all test rows: among all classes, and among those of the row's own task."""
    data = experiment.data
    mean, deviation = data.pixel_statistics
    x = (torch.tensor(data.stored("test")) / 255 - mean) / deviation
    y = torch.tensor(
        np.argsort(experiment.ordered_classes(data, experiment.first_seed))[data.y_test]
    )
    logits: Tensor = torch.cat([module(rows) for rows in x.split(50)])
    each = CLASSES // TASKS
    own = logits.view(len(y), TASKS, each)[torch.arange(len(y)), y // each]
    right = (logits.argmax(1) == y, own.argmax(1) == y % each)
    return 100 * right[0].float().mean().item(), 100 * right[1].float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["perdure", "avalanche"])
    parser.add_argument("data", help="cifar100, or a folder or .npz of its pictures")
    parser.add_argument("--examples", type=int, default=5000, help="training rows per task")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--out", default="backbone-results")
    given = parser.parse_args()
    torch.set_num_threads(1)
    cifar = perdure.load_dataset(given.data)
    for seed in range(given.seeds):
        experiment = perdure.Experiment(
            "split",
            "class",
            tasks=TASKS,
            examples=given.examples,
            masking=False,
            data=cifar,
            backbone="reduced-resnet18",
            heads="mlp",
            depth=1,
            hidden=HIDDEN,
            init="pytorch",
            methods=f"er:memory={MEMORY},policy=reservoir,average=pooled",
            lr=RATE,
            batch_size=BATCH,
            evaluate="final",
            seeds=1,
            first_seed=seed,
        )
        started = time.process_time()
        trained = {"perdure": by_perdure, "avalanche": by_avalanche}[given.library]
        module = trained(experiment, given.out)
        seconds = time.process_time() - started
        among_all, with_id = accuracies(module, experiment)
        print(
            f"seed {seed}: {among_all:.1f}, with task ids {with_id:.1f}, {seconds:.0f} s",
            flush=True,
        )
