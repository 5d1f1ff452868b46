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
from torch.nn import functional

import perdure
from perdure.heads.head import Head
from perdure.heads.layers import EnergyReadout
from perdure.methods import make_method
from perdure.network import Batch, Network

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


class TwiceGated(nn.Module):
    """A head whose first layer has the label's residual gate too, so each label takes a pass."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head
        self.embedding = nn.Parameter(torch.randn_like(head.readout.embedding))

    def forward(self, x: Tensor) -> Tensor:
        head, gate = self.head, 1 + functional.normalize(self.embedding, dim=-1)
        z = head.hidden_output(head.entry(x).unsqueeze(1), [gate])  # [rows, labels, hidden]
        return head.readout(z).diagonal(dim1=1, dim2=2)


@dataclass(frozen=True)
class BothLayers(perdure.Method):
    def wrap(self, module: nn.Module) -> nn.Module:
        return TwiceGated(module)


@dataclass(frozen=True)
class OneRival(perdure.Method):
    """Each row's label competes with one other, drawn at random, as in Li et al.'s training."""

    def rehearse(self, network: Network, batch: Batch) -> Batch:
        n = network.n_classes
        ahead = network.stacked([one.integers(1, n, batch.size) for one in network.random("rival")])
        pair = torch.stack([batch.y, (batch.y + ahead) % n], -1)  # [seeds, rows, 2]
        return batch.among(functional.one_hot(pair, n).any(-2))


GATES = {
    "residual": make_method("naive"),
    "softmax": LabelGate(),
    "fixed mask": LabelGate(is_learnt=False),
}
FORMS = [
    *product(LABELS, GATES.items()),
    ("shared", ("residual, on both layers", BothLayers())),
    ("shared", ("residual, with one random rival", OneRival())),
]

if __name__ == "__main__":
    mnist, folder = sys.argv[1:]
    print("| Gate | Labels | Head | Rate | Start | ACC | FA1 |")
    for labels, (gate, method) in FORMS:
        experiment = perdure.Experiment(
            "permuted",
            LABELS[labels],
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
