"""The reference engine on each kind of module: a stack of heads, or any module for one seed."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from perdure.backbones import as_it_asks, make_backbone
from perdure.errors import PerdureError
from perdure.heads.head import Head, stack_heads
from perdure.heads.spec import HeadSpec
from perdure.learners.base import Problem
from perdure.learners.neural.engine import Engine, EngineSetup
from perdure.network import UnstackableError
from perdure.streams import stream
from perdure.task import Task

if TYPE_CHECKING:
    from perdure.learners.neural.settings import NetworkSettings

OwnModule = nn.Module | Callable[[int, int], nn.Module]
"""A module, which is copied, or a function that builds one from (in_features, n_classes)."""


class HeadEngine(Engine):
    """One of perdure's heads, which holds every seed's weights on a leading axis."""

    module: Head

    def __init__(self, spec: HeadSpec, setup: EngineSetup, n_classes: int) -> None:
        self._spec, self._has_modes = spec, bool(spec.dropout) or "bn" in spec.options
        super().__init__(setup, n_classes)
        # Few enough, over all seeds, that the activations stay in the cache.
        self._prediction_rows = max(256, 2048 // len(setup.seeds))
        later = [f"layers.{n}.transform" for n in range(spec.depth - 1)]
        self._layers = ["entry", *later, "readout"]

    def _built(self, n_classes: int) -> Head:
        return stack_heads([Head(self._spec, self.n_features, n_classes, s) for s in self.seeds])

    def _seeds_first(self, tensor: Tensor) -> Tensor:
        return tensor

    def plain(self, position: int) -> Head:
        head = Head(self._spec, self.n_features, self.n_classes, seed=0).to(self.dtype)
        head.load_state_dict({name: t[position] for name, t in self.module.state_dict().items()})
        return head

    def begin(self, task: Task) -> None:
        super().begin(task)
        self.module.seed_dropout(self.seeds, self.task)

    def features(self, x: Tensor, masks: Sequence[Tensor] = ()) -> Tensor:
        head, self._scored = self.module, []
        return head.hidden_output(head.entry(head.input_norm(x)), masks, self._scored)

    def logits(self, x: Tensor, masks: Sequence[Tensor] = ()) -> Tensor:
        logits = self._read_out(self.features(x, masks))
        self._note(x)
        return logits

    def _read_out(self, features: Tensor) -> Tensor:
        logits: Tensor = self.module.readout(features)
        self._scored.append(logits.detach())
        return logits

    def mask_shape(self) -> tuple[int, int]:
        return self._spec.depth, self._spec.hidden

    def reliance(self, used: Sequence[Tensor]) -> dict[str, Tensor]:
        return self.module.reliance(used)

    def outgoing(self) -> list[Tensor]:
        return [self.parameters[f"{layer}.weight"] for layer in self._layers[1:]]

    def renew(self, units: Tensor) -> None:
        for seed, layer in units.any(2).nonzero().tolist():
            own, after = self._layers[layer : layer + 2]
            chosen = units[seed, layer].nonzero()[:, 0]
            places = dict.fromkeys([f"{own}.weight", f"{own}.bias"], (chosen,))
            for name, where in (places | {f"{after}.weight": (slice(None), chosen)}).items():
                for tensor in (self.parameters[name], *self._moments_of(name)):
                    if tensor.dim() > 1:  # Adam's count of steps is the whole parameter's.
                        tensor[seed][where] = 0
            for name in places:
                weights = self.parameters[name][seed]
                weights[chosen] = self._drawn(name, [seed], weights[chosen].shape)[0]


class ModuleEngine(Engine):
    """Any module from rows to logits, behind a leading axis of one seed."""

    def __init__(
        self, build: Callable[[int], nn.Module], setup: EngineSetup, n_classes: int
    ) -> None:
        """`build` takes the number of classes."""
        if len(setup.seeds) != 1:
            raise UnstackableError(
                "A backbone or a module of your own is trained for one seed only."
            )
        self._build = build
        super().__init__(setup, n_classes)

    def _built(self, n_classes: int) -> nn.Module:
        return self._build(n_classes)

    def _seeds_first(self, tensor: Tensor) -> Tensor:
        return tensor[None]

    def plain(self, position: int) -> nn.Module:
        return copy.deepcopy(self.module).cpu()

    def features(self, x: Tensor, masks: Sequence[Tensor] = ()) -> Tensor:
        torch.clear_autocast_cache()  # For a module that insists on `cache_enabled`.
        return features_of(self.module, x[0])[None]

    def logits(self, x: Tensor, masks: Sequence[Tensor] = ()) -> Tensor:
        torch.clear_autocast_cache()
        logits: Tensor = self.module(x[0])[None]
        self._scored = [logits.detach()]
        self._note(x)
        return logits


def features_of(module: nn.Module, x: Tensor) -> Tensor:
    """What the module's last layer reads: a head's readout, or else its last `nn.Linear`."""
    if isinstance(module, Head):
        return module.features(x)
    layers = [one for one in module.modules() if isinstance(one, Head | nn.Linear)]
    if not layers:
        raise PerdureError("This method reads features, so the module must end in an nn.Linear.")
    last = layers[-1].readout if isinstance(layers[-1], Head) else layers[-1]
    read: list[Tensor] = []
    with last.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0])):
        module(x)
    return read[-1]


@contextmanager
def private_generators(seed: int, task: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators that initialisers and dropout use, and put them back after."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        start = int(stream(seed, "module", task).integers(2**63))
        torch.default_generator.manual_seed(start)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(start)
        yield


def build_module(settings: "NetworkSettings", problem: Problem, n_classes: int) -> nn.Module:
    """One seed's whole module: any backbone, the head, and whatever the method puts around them."""
    seed, pictures, head = problem.seeds[0], problem.image_shape, settings.spec
    private = partial(private_generators, seed, 0, torch.device("cpu"))
    width, backbone = problem.n_features, None
    if settings.backbone:
        with private():
            backbone = make_backbone(
                settings.backbone, pictures, settings.adapt, settings.image_size
            )
        width, pictures = backbone.out_features, None
    with private():
        if isinstance(head, HeadSpec):
            module: nn.Module = Head(head, width, n_classes, seed)
        else:
            own = copy.deepcopy(head) if isinstance(head, nn.Module) else head(width, n_classes)
            module = _checked(as_it_asks(own, pictures), width, n_classes)
        if backbone:
            module = nn.Sequential(OrderedDict(backbone=backbone, head=module))
        if settings.built_method.overrides("wrap"):
            module = _checked(settings.built_method.wrap(module), problem.n_features, n_classes)
    return module


@torch.no_grad()
def _checked(module: nn.Module, n_features: int, n_classes: int) -> nn.Module:
    wanted = f"The module must map [rows, {n_features}] features to [rows, {n_classes}] logits"
    try:
        shape = list(module.to("cpu", torch.float32).eval()(torch.zeros(2, n_features)).shape)
    except RuntimeError as error:
        raise PerdureError(f"{wanted}, but it failed: {error}") from error
    if shape != [2, n_classes]:
        raise PerdureError(f"{wanted}, but for two rows it gave {shape}.")
    return module
