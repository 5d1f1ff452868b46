"""Paper 1's feature extractor: a reduced ResNet-18, pre-trained on half the classes and frozen."""

from collections.abc import Callable
from pathlib import Path
from typing import cast

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor, nn

from perdure.backbones import make_backbone
from perdure.learners.base import Problem
from perdure.learners.neural.settings import NetworkSettings
from perdure.storage import write_atomically
from perdure.task import Task

PAPER_EPOCHS = 200
# The paper gives only the number of epochs. The rest is the usual CIFAR recipe.
BATCH_SIZE = 128
PEAK_RATE = 0.1
OPTIMIZER = "sgd:momentum=0.9,nesterov=true,weight_decay=5e-4"
_FORMAT = 3


class Extractor(nn.Module):
    """The reduced ResNet-18 with a classifier, for pictures whose values run from 0 to 255."""

    takes_pictures = True

    def __init__(self, n_classes: int) -> None:
        super().__init__()
        backbone = make_backbone("reduced-resnet18", (32, 32, 3))
        self.body = backbone.body
        self.classifier = nn.Linear(backbone.out_features, n_classes)

    def features(self, pictures: Tensor) -> Tensor:
        """Map pictures [rows, 3, height, width] to features [rows, 160]."""
        features: Tensor = self.body((pictures / 255 - 0.5) * 4)
        return features

    def forward(self, pictures: Tensor) -> Tensor:
        has_fast_bfloat16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
        with torch.autocast("cpu", torch.bfloat16, enabled=pictures.is_cpu and has_fast_bfloat16()):
            logits: Tensor = self.classifier(self.features(pictures))
        return logits.float()


def pretrain(
    pictures: np.ndarray,
    labels: np.ndarray,
    checkpoint: Path,
    epochs: int = PAPER_EPOCHS,
    device: str = "cpu",
    on_epoch: Callable[[int], None] = lambda done: None,
) -> Extractor:
    """Train the extractor, saving after every epoch and resuming from `checkpoint`.

    `pictures` is uint8 [rows, height, width, 3], and `labels` count from 0.
    """
    # From bytes, since Windows cannot replace a file that is mapped into memory.
    saved = safetensors.numpy.load(checkpoint.read_bytes()) if checkpoint.exists() else {}
    is_bare = "classifier.bias" in saved  # Format 1 kept a module's weights, not a learner's state.
    if not is_bare and saved.pop("format", None) != _FORMAT:
        saved = {}  # Format 2 was trained on stale weights wherever the processor has bfloat16.
    done = int(saved.pop("epochs", 0))

    def build(_: int, n_classes: int) -> Extractor:
        module = Extractor(n_classes)
        if is_bare:
            module.load_state_dict(
                {name: torch.tensor(saved[name]) for name in module.state_dict()}
            )
        return module

    settings = NetworkSettings(
        build,
        lr=PEAK_RATE,
        batch_size=BATCH_SIZE,
        short_batch="mean",
        optimizer=OPTIMIZER,
        schedule=f"cosine:warmup={1 / max(epochs, 2)}",
        augment=True,
    )
    shape = (pictures[0].size, int(labels.max()) + 1)
    learner = settings.learner(Problem(*shape, device=device, image_shape=pictures.shape[1:]))
    if saved and not is_bare:
        learner.load_state(saved)

    def after_step(*_: object) -> None:
        nonlocal done
        if learner.network.progress == 1:
            done += 1
            state = learner.state() | {"epochs": np.array(done), "format": np.array(_FORMAT)}
            write_atomically(checkpoint, safetensors.numpy.save(state))
            on_epoch(done)

    if done < epochs:
        x, y = torch.tensor(pictures).flatten(1), torch.tensor(labels)[None]
        learner.learn(Task(y, x.__getitem__, None, epochs, start_epoch=done, after_step=after_step))
    _, trained = learner.trained_module().children()  # The first gives the rows their shape.
    return cast(Extractor, trained.to(device))


@torch.no_grad()
def extract(network: Extractor, pictures: np.ndarray) -> np.ndarray:
    """The frozen network's features for uint8 pictures, as float32 [rows, 160]."""
    where = network.classifier.weight.device
    batches = torch.tensor(pictures).permute(0, 3, 1, 2).split(BATCH_SIZE)
    return torch.cat([network.features(batch.to(where)).cpu() for batch in batches]).numpy()
