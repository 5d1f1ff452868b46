"""A network's tensors by name, as a model file or a checkpoint holds them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from perdure.errors import PerdureError
from perdure.learners.neural.engine import Engine
from perdure.learners.neural.optimizers import COUNT
from perdure.methods import Method

_MOST_TASKS = 1 << 31


def tensors_of(network: Engine) -> dict[str, Tensor]:
    groups = {"head": network.module.state_dict(), "method": network.state}
    groups["optimizer"] = network.moments
    named = {f"{group}.{n}": t for group, tensors in groups.items() for n, t in tensors.items()}
    return {"tasks": torch.tensor(network.task), "outputs": network.outputs} | named


def load_into(network: Engine, method: Method, tensors: Mapping[str, Tensor]) -> None:
    """Take over `tensors`, or refuse them if this network and method cannot have written them."""

    def under(prefix: str) -> dict[str, Tensor]:
        found = {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}
        return {name: tensor.to(network.device) for name, tensor in found.items()}

    tasks, outputs = (tensors.get(name, torch.empty(0)) for name in ("tasks", "outputs"))
    require(_layout(tasks) == (torch.int64, ()) and 0 <= int(tasks) < _MOST_TASKS)
    require(outputs.dtype == torch.bool and outputs.shape[1:] == (network.n_classes,))
    # Inside a task, the task's own row is there already.
    require(len(outputs) - (int(tasks) if network.task_ids else min(int(tasks), 1)) in (0, 1))
    head, own = under("head."), network.module.state_dict()
    require({n: _layout(t) for n, t in head.items()} == {n: _layout(t) for n, t in own.items()})

    network.module.load_state_dict(head)
    network.state, network.moments = under("method."), under("optimizer.")
    network.task, network.outputs = int(tasks), outputs.to(network.device)
    network.outputs = network.outputs[: network.task] if network.task_ids else network.outputs[:1]
    for key, tensor in network.state.items():
        if (like := network.parameters.get(key.partition("/")[2])) is not None:
            require(tensor.shape == like.shape)
    _check_moments(network)
    if network.task:
        method.check(network)
    else:
        require(not network.state)


def _check_moments(network: Engine) -> None:
    names = {key.partition("/")[2] for key in network.moments}
    weights = network.parameters | network.state
    require(names <= weights.keys())
    expected = {
        f"{moment}/{name}": _layout(network.rate if moment == COUNT else weights[name])
        for moment in network.setup.optimizer.moments
        for name in names
    }
    require({key: _layout(tensor) for key, tensor in network.moments.items()} == expected)


def _layout(tensor: Tensor) -> tuple[torch.dtype, tuple[int, ...]]:
    return tensor.dtype, tuple(tensor.shape)


def require(holds: bool) -> None:
    if not holds:
        raise PerdureError("its tensors are not those of a model with its settings")
