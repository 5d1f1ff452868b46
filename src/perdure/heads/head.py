"""The papers' classifiers, as one module."""

import copy
from collections.abc import Callable, Sequence
from itertools import pairwise, zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from perdure.errors import PerdureError
from perdure.heads.layers import (
    LWN,
    BatchNorm,
    Dropout,
    EnergyReadout,
    Feedforward,
    Highway,
    Linear,
    glorot,
)
from perdure.heads.spec import HeadSpec
from perdure.streams import stream


class Head(nn.Module):
    """Maps features [..., in_features] to logits [..., n_classes]. Build one with `make_head`.

    The first layer and every gate that reads the input are one product, `entry`. Its first
    `hidden` outputs are the first layer's, and each further run of `hidden` is a gate's.
    """

    def __init__(
        self, spec: HeadSpec, in_features: int, n_classes: int, seed: int | None = None
    ) -> None:
        super().__init__()
        if in_features < 1 or n_classes < 1:
            raise PerdureError("A head needs at least one input feature and one class.")

        def generator(part: str, position: int = 0) -> torch.Generator | None:
            # A stream per part, so that heads of one seed share the weights they have in common.
            if seed is None:
                return None
            return torch.Generator().manual_seed(int(stream(seed, part, position).integers(2**63)))

        self.spec = spec
        hidden, later = spec.hidden, range(spec.depth - 1)
        entry_gates = len(later) if spec.is_gated and spec.gate_source == "input" else 0
        self.input_norm = LWN() if spec.has_lwn_on("input") else nn.Identity()
        parts = [glorot(hidden, in_features, generator("entry", n)) for n in range(1 + entry_gates)]
        self.entry = Linear(torch.cat(parts))
        self.norms = nn.ModuleList(_hidden_norm(spec) for _ in later)
        self.layers = nn.ModuleList(
            Highway(hidden, spec.share, 0 if entry_gates else None, generator("layer", n))
            if spec.is_gated
            else Feedforward(hidden, spec.body == "res", generator("layer", n))
            for n in later
        )
        self.readout = (
            EnergyReadout(hidden, n_classes, generator("readout"))
            if "ebm" in spec.options
            else Linear(glorot(n_classes, hidden, generator("readout")))
        )
        self.dropout = Dropout(spec.dropout)
        if spec.init == "pytorch":
            self._start_as_pytorch(generator)

    @torch.no_grad()
    def _start_as_pytorch(self, generator: Callable[[str], torch.Generator | None]) -> None:
        for name, layer in self.named_modules():
            if isinstance(layer, Linear | EnergyReadout):
                bound = layer.weight.shape[-1] ** -0.5
                for part, tensor in layer.named_parameters(name):
                    if not part.endswith("embedding"):
                        tensor.uniform_(-bound, bound, generator=generator(part))

    @property
    def gives_energies(self) -> bool:
        """Whether only the differences between a row's logits mean anything."""
        return isinstance(self.readout, EnergyReadout)

    def seed_dropout(self, seeds: Sequence[int], task: int) -> None:
        """Give each seed of a stack its own dropout for a task. Otherwise it is PyTorch's."""
        self.dropout.randoms = [stream(seed, "dropout", task) for seed in seeds]

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.readout(self.features(x))
        return logits

    def features(self, x: Tensor) -> Tensor:
        """The last hidden layer's output, [..., hidden]."""
        return self.hidden_output(self.entry(self.input_norm(x)))

    def hidden_output(
        self, entered: Tensor, masks: Sequence[Tensor] = (), outputs: list[Tensor] | None = None
    ) -> Tensor:
        """The last hidden layer's output, from `entry`'s. `masks` scale the first layers' units.

        Each hidden layer's output is appended to `outputs`, detached.
        """
        hidden = self.spec.hidden
        first, *gates = entered.split(hidden, -1) if entered.shape[-1] > hidden else [entered]
        h: Tensor = self.dropout(torch.relu(first))
        each = [h * masks[0] if masks else h]
        for norm, layer, gate, mask in zip_longest(self.norms, self.layers, gates, masks[1:]):
            each.append(self.dropout(layer(norm(each[-1]), gate, mask)))
        if outputs is not None:
            outputs += [one.detach() for one in each]
        return each[-1]

    def reliance(self, used: Sequence[Tensor]) -> dict[str, Tensor]:
        """How far the units in use rely on each parameter, from 0 to 1.

        `used` holds [..., hidden] for each of the first hidden layers. A weight counts as far as
        the lesser of the two units that it joins. Gates and the readout are never relied on.
        """
        gate_units = self.entry.bias.shape[-1] - self.spec.hidden
        first = nn.functional.pad(used[0], (0, gate_units))
        relied = {"entry.weight": first.unsqueeze(-1), "entry.bias": first}
        for n, (before, after) in enumerate(pairwise(used)):
            joined = torch.minimum(after.unsqueeze(-1), before.unsqueeze(-2))
            relied |= {f"layers.{n}.transform.weight": joined, f"layers.{n}.transform.bias": after}
        return relied


def _hidden_norm(spec: HeadSpec) -> nn.Module:
    norms: list[nn.Module] = [BatchNorm(spec.hidden)] if "bn" in spec.options else []
    norms += [LWN()] if spec.has_lwn_on("hidden") else []
    return norms[0] if len(norms) == 1 else nn.Sequential(*norms)


def make_head(
    name: str,
    in_features: int,
    n_classes: int,
    hidden: int = 100,
    *,
    seed: int | None = None,
    **settings: Any,
) -> Head:
    """Build a head such as `mlp`, `res`, `hcn` or `mhc:0.7+lwn` as a plain `torch.nn.Module`.

    `settings` are `depth`, `gate_source`, `lwn`, `init` and `dropout`, as in `HeadSpec`. With a
    `seed` the weights are those of that seed in a run. Without one they come from PyTorch's
    global generator, like any module's.

    >>> make_head("mhc:0.7+lwn", 784, 10, hidden=100)(torch.zeros(3, 784)).shape
    torch.Size([3, 10])
    """
    return Head(HeadSpec.parse(name, hidden=hidden, **settings), in_features, n_classes, seed)


def stack_heads(heads: Sequence[Head]) -> Head:
    """One module that holds the weights of all `heads` on a new leading axis."""
    stacked = copy.deepcopy(heads[0])
    states = [head.state_dict() for head in heads]
    for name, tensor in stacked.state_dict(keep_vars=True).items():
        tensor.data = torch.stack([state[name] for state in states])
    return stacked
