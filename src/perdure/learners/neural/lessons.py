"""The papers' heads as learners of lessons: scaled inputs, growing outputs and no task id."""

import math
import tempfile
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from perdure.errors import PerdureError, PerdureWarning
from perdure.learners.base import Examples, Learner, Problem, State
from perdure.learners.gradient import GradientLearner
from perdure.learners.scaling import Scaling
from perdure.task import Task

if TYPE_CHECKING:
    from perdure.learners.neural.settings import NetworkSettings

USUAL_EPOCHS = 5
LEAST_STEPS = 100
"""A lesson of a few rows is repeated until it has had this many steps."""
_BYTES_KEPT_IN_MEMORY = 1 << 26


class NetworkLearner(Learner):
    """A `GradientLearner` behind the same scaling that the closed-form learners use.

    Attributes:
        counts: examples per class, int64 [classes].
    """

    def __init__(self, settings: "NetworkSettings", problem: Problem) -> None:
        super().__init__(settings, problem)
        n_features, n_classes, device = problem.n_features, problem.n_classes, "cpu"
        self._settings, self._n_features, self._device = settings, n_features, device
        self.scaling = Scaling(n_features, settings.scaling or "auto")
        self.counts = torch.zeros(n_classes, dtype=torch.int64)
        self._trained = self._untrained(max(n_classes, 1))
        self._module: nn.Module | None = None

    def _untrained(self, n_classes: int) -> GradientLearner:
        settings = self._settings
        return GradientLearner(
            settings.spec,
            self._n_features,
            n_classes,
            settings.method,
            seeds=self.problem.seeds,
            lr=settings.lr,
            batch_size=settings.batch_size,
            device=self._device,
        )

    def fork(self) -> "NetworkLearner":
        """A copy that learns on its own."""
        fork = NetworkLearner(self._settings, replace(self.problem, n_classes=len(self.counts)))
        fork.load_state(self.state())
        return fork

    def teach(self, lesson: Iterable[Examples]) -> None:
        """Train on all of `lesson` as one shuffled task. A large one waits on disk."""
        row_bytes = 4 * self._n_features
        with tempfile.SpooledTemporaryFile(_BYTES_KEPT_IN_MEMORY) as spool:
            outputs = []
            for x, y in ((torch.tensor(part.x), torch.tensor(part.y)) for part in lesson):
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
        if not all(np.isfinite(tensor).all() for tensor in self.state().values()):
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
    def logits(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self.module()(torch.from_numpy(x)))

    def blank(self) -> "NetworkLearner":
        blank = NetworkLearner(self._settings, replace(self.problem, n_classes=0))
        blank.scaling.load_state(self.scaling.state())
        return blank

    def chosen(self) -> dict[str, str]:
        return {"scaling": self.scaling.chosen}

    def stored_examples(self) -> int:
        return int(np.size(self.state().get("method.y", [])))

    def retained(self) -> list[str]:
        said = ["No example, only the network's weights."]
        if stored := self.stored_examples():
            said = [f"The network's weights, and the features and labels of {stored:,} examples."]
        if self.scaling.chosen == "columns":
            said.append("Each column's median and spread in the first lesson.")
        return said

    def state(self) -> dict[str, np.ndarray]:
        state = {**self.scaling.state(), "counts": self.counts, **self._trained.state()}
        return {name: tensor.detach().cpu().numpy() for name, tensor in state.items()}

    def load_state(self, state: State) -> None:
        tensors = {name: torch.tensor(part) for name, part in state.items()}
        self.scaling.load_state(tensors)
        self._trained.load_state(tensors)
        self.counts, self._module = tensors["counts"], None
