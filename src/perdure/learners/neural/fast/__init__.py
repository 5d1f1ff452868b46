"""The fast path for perdure's heads. It is optional, and gives the reference engine's weights."""

import os
import warnings
from dataclasses import replace
from functools import cache

import torch

from perdure.errors import PerdureWarning
from perdure.heads import HeadSpec
from perdure.learners.neural.engine import EngineSetup
from perdure.learners.neural.modules import HeadEngine
from perdure.network import Batch


def head_engine(spec: HeadSpec, setup: EngineSetup, fast: bool) -> type[HeadEngine]:
    """The fast engine, unless it is switched off or fails its trial with this PyTorch."""
    if not fast or os.environ.get("PERDURE_FAST") == "0":
        return HeadEngine
    # Small, but large enough to take every route.
    small = EngineSetup(
        (0, 1), 320, (0.01, 0.02), type(setup.optimizer)(), False, setup.device, setup.dtype
    )
    return _tried(replace(spec, hidden=128, depth=min(spec.depth, 3), dropout=0.0), small)


@cache
def _tried(spec: HeadSpec, setup: EngineSetup) -> type[HeadEngine]:
    wanted = _first_steps(HeadEngine(spec, setup, 3))
    try:
        from perdure.learners.neural.fast.engine import FastEngine

        found = _first_steps(FastEngine(spec, setup, 3, steps_before_recording=0))
        if (found - wanted).norm() <= 0.01 * wanted.norm():
            return FastEngine
        reason = "its first steps disagree with the reference"
    except Exception as error:  # It uses private parts of PyTorch, which may change in any way.
        reason = f"{type(error).__name__}: {error}"
    message = f"Training is slower, since the fast path does not work with this PyTorch ({reason})."
    warnings.warn(message, PerdureWarning, stacklevel=1)
    return HeadEngine


def _first_steps(network: HeadEngine) -> torch.Tensor:
    """How far three steps on made-up rows move every weight."""
    before = torch.cat([weight.flatten() for weight in network.parameters.values()])
    x = network.stacked([one.normal(size=(72, network.n_features)) for one in network.random("x")])
    batches = Batch.mean_of(x, x[..., :3].argmax(-1)).split(24)
    if network.rows_ahead():
        network.look_ahead(batches)
    for batch in batches:
        network.step(batch)
    return torch.cat([weight.flatten() for weight in network.parameters.values()]) - before
