"""Other readings of what the papers leave open for GEM, HAT and batch normalisation.

python benchmarks/departures.py MNIST FOLDER

Each runs on validation rows of Permuted MNIST, with the seeds of the presets' searches. FOLDER
keeps the runs, so the script resumes.
"""

import sys
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import perdure


class Normalised(nn.Module):
    """`mlp` with PyTorch's batch normalisation at its first hidden layer."""

    def __init__(self, mlp: nn.Module, before_relu: bool, running: bool) -> None:
        super().__init__()
        self.mlp, self.before_relu = mlp, before_relu
        self.norm = nn.BatchNorm1d(mlp.spec.hidden, track_running_stats=running)

    def forward(self, x: Tensor) -> Tensor:
        entered = self.mlp.entry(x)
        h = torch.relu(self.norm(entered)) if self.before_relu else self.norm(torch.relu(entered))
        return self.mlp.readout(self.mlp.layers[0](h))


@dataclass(frozen=True)
class BatchNorm(perdure.Method):
    before_relu: bool = False
    running: bool = True

    def wrap(self, module: nn.Module) -> nn.Module:
        return Normalised(module, self.before_relu, self.running)


TRIALS = [
    (["gem:margin=0", "gem", "gem:margin=2", "gem:policy=task-balanced"], {}),
    (["gem"], {"pixels": "unit"}),
    (["hat:sparsity=0", "hat", "hat:sparsity=15", "hat:sharpness=1", "hat:sharpness=25"], {}),
    (["hat:freeze=0.5", "hat:freeze=0"], {}),
    (
        [BatchNorm(before, running) for running in (True, False) for before in (False, True)],
        {"first_examples": 5000},
    ),
]

if __name__ == "__main__":
    mnist, folder = sys.argv[1:]
    for methods, keys in TRIALS:
        experiment = perdure.Experiment(
            "permuted",
            data=mnist,
            heads=["mlp"],
            methods=methods,
            validation=0.05,
            first_seed=100,
            seeds=3,
            evaluate="final",
            **keys,
        )
        for method, result in zip(methods, perdure.run(experiment, folder, jobs=1), strict=True):
            print(method, keys, f"ACC {result.interval('acc')}", flush=True)
