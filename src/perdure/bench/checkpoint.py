"""What a long job has done so far, so that it can go on from there after a kill."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from perdure.learners.base import Learner
from perdure.storage import write_atomically

LEAST_SECONDS = 1.0
WORK_PER_SAVE = 10
_FIGURES = "(figures)"


@dataclass
class Figures:
    """What a job has measured.

    Attributes:
        accuracy: [seeds, tasks + 1, tasks], filled up to row `learnt`.
        anytime: [seeds, points so far].
        shown: the training rows of the tasks that are finished.
    """

    accuracy: np.ndarray
    anytime: np.ndarray
    learnt: int = 0
    shown: int = 0
    warnings: list[str] = field(default_factory=list)


class Checkpoint:
    """One file with a learner's state and its `Figures`. With no `path`, nothing is kept."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._due = time.monotonic() + LEAST_SECONDS

    def restore(self, learner: Learner) -> Figures | None:
        """Put the saved state into `learner`, unless there is none or it is damaged."""
        if self._path is None or not self._path.is_file():
            return None
        try:
            # From bytes, since Windows cannot replace a file that is mapped into memory.
            state = safetensors.numpy.load(self._path.read_bytes())
            plain = json.loads(state.pop(_FIGURES).tobytes())
            figures = Figures(**plain | {k: np.array(plain[k]) for k in ("accuracy", "anytime")})
            learner.fork().load_state(state)  # A state that is refused must leave no trace.
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
            return None
        learner.load_state(state)
        return figures

    def save_if_due(self, learner: Learner, figures: Figures) -> None:
        """Save, unless the work since the last time was too short to be worth it."""
        if self._path is None or (started := time.monotonic()) < self._due:
            return
        text = json.dumps(vars(figures), default=np.ndarray.tolist)
        state = {name: np.asarray(one, order="C") for name, one in learner.state().items()}
        state[_FIGURES] = np.frombuffer(text.encode(), np.uint8)
        write_atomically(self._path, safetensors.numpy.save(state))
        now = time.monotonic()
        self._due = now + max(LEAST_SECONDS, WORK_PER_SAVE * (now - started))
