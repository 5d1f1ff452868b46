"""A lesson as a task for a network, and a network as a taught model's predictor."""

import math
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from perdure.errors import PerdureWarning
from perdure.learners.base import Examples
from perdure.learners.neural.engine import Engine
from perdure.learners.neural.modules import features_of
from perdure.learners.scaling import Scaling
from perdure.methods import Method
from perdure.task import Task

USUAL_EPOCHS = 5
LEAST_STEPS = 100
"""A lesson of a few rows is repeated until it has had this many steps."""
_BYTES_KEPT_IN_MEMORY = 1 << 26


@contextmanager
def as_task(lesson: Iterable[Examples], scaling: Scaling) -> Iterator[tuple[Task, int, Scaling]]:
    """The scaled lesson, the outputs that it needs, and the scaling. A large one waits on disk."""
    with tempfile.SpooledTemporaryFile(_BYTES_KEPT_IN_MEMORY) as spool:
        labels, weights, n_classes, width = [], [], 0, 0
        for part in lesson:
            scaling = scaling.adapted(part.x, part.weight)
            spool.write(scaling(part.x).astype(np.float32).tobytes())
            labels.append(part.y)
            weights.append(np.ones(len(part.y)) if part.weight is None else part.weight)
            n_classes, width = part.n_classes, part.x.shape[1]

        def inputs(positions: Tensor) -> Tensor:
            rows = bytearray()
            for position in positions[0].tolist():
                spool.seek(position * 4 * width)
                rows += spool.read(4 * width)
            return torch.frombuffer(rows, dtype=torch.float32).view(1, -1, width)

        task = Task(torch.from_numpy(np.concatenate(labels))[None], inputs)
        if np.ptp(weight := np.concatenate(weights)):
            task = replace(task, weight=torch.from_numpy(weight / weight.mean()))
        yield task, n_classes, scaling


def epochs_for(rows: int, batch_size: int) -> int:
    return max(USUAL_EPOCHS, math.ceil(LEAST_STEPS / math.ceil(rows / batch_size)))


def class_mask(method: Method, y: Tensor, n_classes: int) -> Tensor | None:
    """Without rows to rehearse, absent classes stay out, or every step would push them down."""
    if method.rehearses:
        return None
    is_taught = torch.bincount(y.flatten(), minlength=n_classes) > 0
    # One who picks a method to protect old classes should hear at once that here it cannot.
    protects = method.overrides("begin", "term", "loss", "end")
    if protects or not is_taught.all():
        name = method.title if protects else "naive training"
        warnings.warn(
            f"With no task id, {name} will forget classes that a later lesson lacks. The method er "
            "forgets less, and the head exact nothing.",
            PerdureWarning,
            stacklevel=2,
        )
    return is_taught if is_taught.count_nonzero() > 1 else None


class Predictor(nn.Module):
    """A plain float64 module on the CPU, from a row as it was taught to its logits."""

    def __init__(self, scaling: Scaling, network: Engine, method: Method) -> None:
        super().__init__()
        self.scaling, self.trained = scaling, network.plain(0).double()
        self._own = (method, network) if method.overrides("predict") else None
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        x = self.scaling(x)
        if self._own is None:
            logits: Tensor = self.trained(x)
            return logits
        method, network = self._own
        features = features_of(self.trained, x).to(network.device, network.dtype)
        return method.predict(network, features[None])[0].to(x)
