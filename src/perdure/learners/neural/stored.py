"""A network's tensors by name, as a model file or a checkpoint holds them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from perdure.errors import PerdureError
from perdure.learners.neural.engine import IN_MODULE, Engine
from perdure.learners.neural.optimizers import COUNT
from perdure.methods import Method

_MOST_TASKS = 1 << 31


def tensors_of(network: Engine) -> dict[str, Tensor]:
    groups = {"head": network.module.state_dict(), "method": network.state_tensors()}
    groups["optimizer"] = network.moments
    named = {f"{group}.{n}": t for group, tensors in groups.items() for n, t in tensors.items()}
    return {"tasks": torch.tensor(network.task), "outputs": network.outputs} | named


def load_into(
    network: Engine,
    method: Method,
    tensors: Mapping[str, Tensor],
    state_after: Callable[[int], Mapping[str, Any]],
) -> None:
    """Take over `tensors`, or refuse them if this network and method cannot have written them.

    A file holds no code, so a module in the method's state is taken from the `state_after` a few
    tasks of any rows, and is then given its stored weights.
    """

    def under(prefix: str) -> dict[str, Tensor]:
        found = {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}
        return {name: tensor.to(network.device) for name, tensor in found.items()}

    tasks, outputs = (tensors.get(name, torch.empty(0)) for name in ("tasks", "outputs"))
    require(_layout(tasks) == (torch.int64, ()) and 0 <= int(tasks) < _MOST_TASKS)
    require(outputs.dtype == torch.bool and outputs.shape[1:] == (network.n_classes,))
    # Inside a task, the task's own row is there already.
    require(len(outputs) - (int(tasks) if network.task_ids else min(int(tasks), 1)) in (0, 1))

    _load(network.module, under("head."))
    state, network.moments = under("method."), under("optimizer.")
    network.state = {key: tensor for key, tensor in state.items() if IN_MODULE not in key}
    if modules := {key.partition(IN_MODULE)[0] for key in state if IN_MODULE in key}:
        require(not type(method).__module__.startswith("perdure."))
        built = state_after(min(int(tasks), len(modules) + 1))
        for name in sorted(modules):
            require(isinstance(built.get(name), nn.Module))
            _load(built[name], under(f"method.{name}{IN_MODULE}"))
            network.state[name] = built[name]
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


def _load(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    own = module.state_dict()
    require({n: _layout(t) for n, t in tensors.items()} == {n: _layout(t) for n, t in own.items()})
    module.load_state_dict(tensors)


def _check_moments(network: Engine) -> None:
    names = {key.partition("/")[2] for key in network.moments}
    require(names <= (network.parameters | network.state_tensors()).keys())
    expected = {
        f"{moment}/{name}": _layout(network.rate if moment == COUNT else network.weight(name))
        for moment in network.setup.optimizer.moments
        for name in names
    }
    require({key: _layout(tensor) for key, tensor in network.moments.items()} == expected)


def _layout(tensor: Tensor) -> tuple[torch.dtype, tuple[int, ...]]:
    return tensor.dtype, tuple(tensor.shape)


def require(holds: bool) -> None:
    if not holds:
        raise PerdureError("its tensors are not those of a model with its settings")
