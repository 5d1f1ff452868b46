"""Other readings of paper 2's energy head, on the Permuted MNIST of its Table 13.

python benchmarks/energy_head.py MNIST FOLDER

Each form takes its best rate and start under SGD on validation rows, and is then tested on
other seeds. FOLDER keeps the runs, so the script resumes.
"""

import sys
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn

import perdure
from perdure.heads.layers import EnergyReadout
from perdure.methods import make_method

HEADS, RATES = ["mlp+ebm", "hcn+lwn+ebm"], [0.003, 0.01, 0.03, 0.1]
OPEN_SHARE = 0.2  # Li et al.'s fixed masks close 80% of the units.
LABELS = {"shared": "domain", "per task, with the id": "task", "per task, no id": "class"}


class GatedEnergy(nn.Module):
    """Minus wᵀ (relu(z) ⊙ g_y), for a gate that multiplies and has no path around it."""

    def __init__(self, usual: EnergyReadout, is_learnt: bool) -> None:
        super().__init__()
        self.weight, self.embedding, self.is_learnt = usual.weight, usual.embedding, is_learnt
        is_open = usual.embedding >= usual.embedding.quantile(1 - OPEN_SHARE, -1, keepdim=True)
        self.register_buffer("mask", is_open.float())

    def forward(self, z: Tensor) -> Tensor:
        gate = self.embedding.softmax(-1) * z.shape[-1] if self.is_learnt else self.mask
        return -(torch.relu(z) @ (self.weight * gate).mT)


@dataclass(frozen=True)
class LabelGate(perdure.Method):
    is_learnt: bool = True

    def wrap(self, module: nn.Module) -> nn.Module:
        module.readout = GatedEnergy(module.readout, self.is_learnt)
        return module


GATES = {
    "residual": make_method("naive"),
    "softmax": LabelGate(),
    "fixed mask": LabelGate(is_learnt=False),
}

if __name__ == "__main__":
    mnist, folder = sys.argv[1:]
    print("| Gate | Labels | Head | Rate | Start | ACC | FA1 |")
    for (labels, protocol), (gate, method) in product(LABELS.items(), GATES.items()):
        experiment = perdure.Experiment(
            "permuted",
            protocol,
            data=mnist,
            first_examples=5000,
            masking=True,
            heads=HEADS,
            methods=[method],
            lr=RATES,
            seeds=3,
            evaluate="final",
        )
        grid = {method.name: {"init": ["glorot", "pytorch"]}}
        study = perdure.Study(experiment, grid, search={"seeds": 1, "validation": 0.05})
        for best in perdure.tune(study, folder, jobs=1):
            chosen = [
                best.settings["head"],
                best.settings["lr"],
                best.settings.get("init", "glorot"),
            ]
            cells = [gate, labels, *chosen, best.interval("acc"), best.interval("fa1")]
            print("|", " | ".join(map(format, cells)), "|", flush=True)
