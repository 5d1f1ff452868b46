"""The papers' heads as learners of lessons: scaled inputs, growing outputs and no task id."""

import math
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from perdure.errors import PerdureError, PerdureWarning
from perdure.heads import HeadSpec
from perdure.learners.gradient import GradientLearner
from perdure.learners.scaling import Scaling
from perdure.task import Task

if TYPE_CHECKING:
    from perdure.teaching.settings import Settings

USUAL_EPOCHS = 5
LEAST_STEPS = 100
"""A lesson of a few rows is repeated until it has had this many steps."""
_BYTES_KEPT_IN_MEMORY = 1 << 26


class NetworkLearner:
    """A `GradientLearner` behind the same scaling that the closed-form learners use.

    Attributes:
        counts: examples per class, int64 [classes].
    """

    def __init__(self, settings: "Settings", n_features: int, n_classes: int, device: str) -> None:
        self._settings, self._n_features, self._device = settings, n_features, device
        self.scaling = Scaling(n_features, settings.scaling)
        self.counts = torch.zeros(n_classes, dtype=torch.int64)
        self._trained = self._untrained(max(n_classes, 1))
        self._module: nn.Module | None = None

    def _untrained(self, n_classes: int) -> GradientLearner:
        settings = self._settings
        return GradientLearner(
            HeadSpec.parse(settings.head, hidden=settings.hidden),
            self._n_features,
            n_classes,
            settings.method,
            seeds=[settings.seed],
            lr=settings.lr,
            batch_size=settings.batch_size,
            device=self._device,
        )

    def fork(self) -> "NetworkLearner":
        """A copy that learns on its own."""
        fork = NetworkLearner(self._settings, self._n_features, len(self.counts), self._device)
        fork.load_state(self.state())
        return fork

    def learn(self, blocks: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Train on all of `blocks` as one shuffled task. A large one waits on disk."""
        row_bytes = 4 * self._n_features
        with tempfile.SpooledTemporaryFile(_BYTES_KEPT_IN_MEMORY) as spool:
            outputs = []
            for x, y in blocks:
                self.scaling.adapt(x.double())
                spool.write(self.scaling(x.double()).float().numpy().tobytes())
                outputs.append(y)

            def inputs(positions: Tensor) -> Tensor:
                rows = bytearray()
                for position in positions[0].tolist():
                    spool.seek(position * row_bytes)
                    rows += spool.read(row_bytes)
                return torch.frombuffer(rows, dtype=torch.float32).view(1, -1, self._n_features)

            y = torch.cat(outputs)
            taught = self._grown_for(y)
            self._trained.learn(
                Task(y[None], inputs, self._competing(taught), self._epochs(len(y)))
            )
        self.counts, self._module = self.counts + taught, None
        if not all(tensor.isfinite().all() for tensor in self.state().values()):
            raise PerdureError("Training diverged, so the lesson was not kept. Use a smaller lr.")

    def _grown_for(self, y: Tensor) -> Tensor:
        taught = torch.bincount(y, minlength=len(self.counts))
        if not len(self.counts):
            self._trained = self._untrained(len(taught))
        self._trained.grow(len(taught))
        self.counts = nn.functional.pad(self.counts, (0, len(taught) - len(self.counts)))
        return taught

    def _competing(self, taught: Tensor) -> Tensor | None:
        """Without rows to rehearse, absent classes stay out, or every step would push them down."""
        method = self._trained.method.name
        if method not in ("naive", "ewc"):
            return None
        if method == "ewc" or self.counts[taught == 0].any():
            name = "EWC" if method == "ewc" else "naive training"
            warnings.warn(
                f"With no task id, {name} will forget classes that a later lesson lacks. The "
                "method er forgets less, and the head exact nothing.",
                PerdureWarning,
                stacklevel=2,
            )
        return taught > 0 if taught.count_nonzero() > 1 else None

    def _epochs(self, rows: int) -> int:
        steps = math.ceil(rows / self._settings.batch_size)
        return self._settings.epochs or max(USUAL_EPOCHS, math.ceil(LEAST_STEPS / steps))

    def module(self) -> nn.Module:
        """A plain float64 module from features to logits."""
        if self._module is None:
            self._module = nn.Sequential(self.scaling, self._trained.module()).double().eval()
        return self._module

    @torch.no_grad()
    def scores(self, x: Tensor) -> Tensor:
        """Logits [1, rows, classes], for float64 `x`."""
        logits: Tensor = self.module()(x)
        return logits[None]

    def state(self) -> dict[str, Tensor]:
        return {**self.scaling.state(), "counts": self.counts, **self._trained.state()}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.scaling.load_state(state)
        self._trained.load_state(state)
        self.counts, self._module = state["counts"].clone(), None
