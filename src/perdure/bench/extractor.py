"""Paper 1's feature extractor: a reduced ResNet-18, pre-trained on half the classes and frozen."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from perdure.storage import write_atomically
from perdure.streams import stream

BASE_CHANNELS = 20
PAPER_EPOCHS = 200
# The paper gives only the number of epochs. The rest is the usual CIFAR recipe.
BATCH_SIZE = 128
PEAK_RATE = 0.1
MOMENTUM = 0.9
WEIGHT_DECAY = 5e-4
SHIFT = 4


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    )


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.second(torch.relu(self.first(x))) + self.shortcut(x))


class ReducedResNet18(nn.Module):
    """ResNet-18 for 32 px pictures, with 20 base channels and 160 features."""

    def __init__(self, n_classes: int, seed: int = 0) -> None:
        super().__init__()
        width = BASE_CHANNELS
        # The layers' own initialisers draw from the global generator, so they get a private copy.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            layers: list[nn.Module] = [_convolution(3, width, 3, 1), nn.ReLU()]
            for stride in (1, 1, 2, 1, 2, 1, 2, 1):
                layers.append(_ResidualBlock(width, width * stride, stride))
                width *= stride
            self.body = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
            self.classifier = nn.Linear(width, n_classes)

    def features(self, pictures: Tensor) -> Tensor:
        """Map uint8 pictures [rows, height, width, 3] to features [rows, 160]."""
        # The permuted view is already channels-last, the faster format for convolutions.
        features: Tensor = self.body((pictures.permute(0, 3, 1, 2) / 255 - 0.5) * 4)
        return features

    def forward(self, pictures: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.features(pictures))
        return logits


def _augmented(pictures: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Shift each picture by up to four pixels, and mirror half of them."""
    rows, height, width, _ = pictures.shape
    padded = np.pad(pictures, ((0, 0), (SHIFT, SHIFT), (SHIFT, SHIFT), (0, 0)), mode="reflect")
    down = random.integers(2 * SHIFT + 1, size=(rows, 1)) + np.arange(height)
    across = random.integers(2 * SHIFT + 1, size=(rows, 1)) + np.arange(width)
    across = np.where(random.random((rows, 1)) < 0.5, across, across[:, ::-1])
    moved: np.ndarray = padded[np.arange(rows)[:, None, None], down[:, :, None], across[:, None, :]]
    return moved


def _has_fast_bfloat16(device: torch.device) -> bool:
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def pretrain(
    pictures: np.ndarray,
    labels: np.ndarray,
    checkpoint: Path,
    epochs: int = PAPER_EPOCHS,
    device: str = "cpu",
    on_epoch: Callable[[int], None] = lambda done: None,
) -> ReducedResNet18:
    """Train the extractor, saving after every epoch and resuming from `checkpoint`.

    `pictures` is uint8 [rows, height, width, 3], and `labels` count from 0.
    """
    where = torch.device(device)
    network = ReducedResNet18(int(labels.max()) + 1).to(where)
    network = network.to(memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(
        network.parameters(), PEAK_RATE, MOMENTUM, weight_decay=WEIGHT_DECAY, nesterov=True
    )
    done = 0
    if checkpoint.exists():
        saved = safetensors.torch.load_file(checkpoint, device)
        done = int(saved.pop("epochs"))
        for name, parameter in network.named_parameters():
            momentum = torch.empty_like(parameter).copy_(saved.pop(f"momentum.{name}"))
            optimiser.state[parameter]["momentum_buffer"] = momentum
        network.load_state_dict(saved)

    steps = math.ceil(len(labels) / BATCH_SIZE)
    for epoch in range(done, epochs):
        random = stream(0, "pretraining", epoch)
        for step, rows in enumerate(np.array_split(random.permutation(len(labels)), steps)):
            # One epoch of warm-up, then a cosine decay to zero.
            time = epoch + (step + 1) / steps
            decay = (1 + math.cos(math.pi * time / epochs)) / 2
            optimiser.param_groups[0]["lr"] = PEAK_RATE * min(time, 1) * decay
            x = torch.from_numpy(_augmented(pictures[rows], random)).to(where)
            with torch.autocast("cpu", torch.bfloat16, enabled=_has_fast_bfloat16(where)):
                logits = network(x)
            loss = functional.cross_entropy(logits.float(), torch.tensor(labels[rows]).to(where))
            optimiser.zero_grad()
            torch.autograd.backward(loss)
            optimiser.step()
        state = {"epochs": torch.tensor(epoch + 1), **network.state_dict()}
        for name, parameter in network.named_parameters():
            state[f"momentum.{name}"] = optimiser.state[parameter]["momentum_buffer"]
        flat = {name: tensor.contiguous() for name, tensor in state.items()}
        write_atomically(checkpoint, safetensors.torch.save(flat))
        on_epoch(epoch + 1)
    frozen: ReducedResNet18 = network.eval()
    return frozen


@torch.no_grad()
def extract(network: ReducedResNet18, pictures: np.ndarray) -> np.ndarray:
    """The frozen network's features for uint8 pictures, as float32 [rows, 160]."""
    where = network.classifier.weight.device
    batches = torch.tensor(pictures).split(BATCH_SIZE)
    return torch.cat([network.features(batch.to(where)).cpu() for batch in batches]).numpy()
