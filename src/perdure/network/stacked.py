"""The fast path: one of perdure's heads, for many seeds at once."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from perdure.heads.head import Head, stack_heads
from perdure.heads.layers import Highway, Linear, affine
from perdure.heads.spec import HeadSpec
from perdure.network.base import Network
from perdure.network.batch import Batch
from perdure.network.gradient import Factored, Gradient, dense
from perdure.network.lookahead import Lookahead
from perdure.network.products import product
from perdure.network.recording import Recording

# Rows times seeds per piece of a prediction, so that its activations stay in the cache.
PREDICTION_ROWS = 2048
# Recording a step costs as much as it saves in this many.
STEPS_BEFORE_RECORDING = 5


class StackedNetwork(Network):
    """Autograd finds only the errors at each affine layer's output; weights move in place."""

    module: Head

    def __init__(
        self, spec: HeadSpec, n_features: int, seeds: Sequence[int], n_classes: int, **common: Any
    ) -> None:
        super().__init__(seeds, n_classes, **common)
        self._spec, self._n_features = spec, n_features
        # For each affine layer's use since the last backward pass: its name, input and output.
        self._tape: list[tuple[str, Tensor, Tensor]] = []
        self._lookahead: Lookahead | None = None
        self._hold(self._new_stack(n_classes))

    def _new_stack(self, n_classes: int) -> Head:
        heads = [Head(self._spec, self._n_features, n_classes, seed) for seed in self.seeds]
        return stack_heads(heads).to(self.device, self.dtype)

    def _hold(self, head: Head) -> None:
        self.module = head
        # By batch shape.
        self._steps: Counter[tuple[int, bool]] = Counter()
        self._recordings: dict[tuple[int, bool], Recording[tuple[Tensor, Gradient]]] = {}
        self.parameters = {name: tensor.data for name, tensor in head.named_parameters()}
        # What autograd must follow itself: at first, whatever no affine layer holds.
        self._followed: dict[str, Tensor] = dict(head.named_parameters())
        for name, layer in head.named_modules():
            if isinstance(layer, Linear):
                layer.product = partial(self._taped_product, name)
                del self._followed[f"{name}.weight"], self._followed[f"{name}.bias"]
            if isinstance(layer, Highway):
                layer.ranks_with_numpy = self.device.type == "cpu"
        self._is_factored = not self._followed

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_recordings": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickling parts each parameter from its plain view, so they are tied again.
        self.__dict__.update(state)
        self._hold(self.module)

    def variable(self, name: str) -> Tensor:
        return self._followed.setdefault(name, self.module.get_parameter(name))

    def _taped_product(self, layer: str, x: Tensor) -> Tensor:
        output = affine(x, self.parameters[f"{layer}.weight"], self.parameters[f"{layer}.bias"])
        return self._taped(layer, x, output)

    def _taped(self, layer: str, x: Tensor, output: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            self._tape.append((layer, x.detach(), output.requires_grad_()))
        return output

    def _enter(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The entry layer's input and output."""
        bias = self.parameters["entry.bias"]
        if self._lookahead:
            return self._lookahead.forward(batch, bias)
        x = self.module.input_norm(batch.x)
        return x, _entered(x, self.parameters["entry.weight"], bias)

    def _forward(self, batch: Batch, masks: Sequence[Tensor]) -> Tensor:
        return self._after_entry(*self._enter(batch), masks)

    def _after_entry(self, x: Tensor, entered: Tensor, masks: Sequence[Tensor] = ()) -> Tensor:
        head = self.module
        scores: Tensor = head.readout(head.hidden_output(self._taped("entry", x, entered), masks))
        return scores

    def loss_and_gradient(self, batch: Batch) -> tuple[Tensor, Gradient]:
        shape = batch.size, batch.offset is None
        self._steps[shape] += 1
        # The gradient of a weight that autograd follows must be the method's own to keep.
        if self._followed or self._steps[shape] <= STEPS_BEFORE_RECORDING:
            return super().loss_and_gradient(batch)
        x, entered = self._enter(batch)
        inputs = [entered, batch.y, batch.weight] + ([] if batch.offset is None else [batch.offset])
        if shape not in self._recordings:
            self._recordings[shape] = Recording(partial(self._from_entry, x), inputs)
        loss, gradient = self._recordings[shape](inputs)
        errors = cast(Factored, gradient["entry.weight"]).errors
        return loss, gradient | {"entry.weight": Factored(errors, x)}

    def _from_entry(self, x: Tensor, entered: Tensor, *rest: Tensor) -> tuple[Tensor, Gradient]:
        batch = Batch(x, *rest)
        loss = batch.loss(batch.competing(self._after_entry(x, entered)))
        return loss.detach(), self._backward(loss, {})

    def _backward(self, loss: Tensor, others: dict[str, Tensor]) -> Gradient:
        tape, self._tape = self._tape, []
        direct = self._followed | others
        wanted = [output for _, _, output in tape] + list(direct.values())
        found = torch.autograd.grad(loss.sum(), wanted, allow_unused=True)
        parts: list[tuple[str, Tensor | Factored]] = []
        for (layer, x, _), errors in zip(tape, found, strict=False):
            if errors is not None:
                parts.append((f"{layer}.weight", Factored(errors, x)))
                parts.append((f"{layer}.bias", Factored(errors, None)))
        parts += [
            pair for pair in zip(direct, found[len(tape) :], strict=True) if pair[1] is not None
        ]
        gradient: Gradient = {}
        for name, part in parts:  # A name repeats after a penalty, or a second forward pass.
            gradient[name] = dense(gradient[name]) + dense(part) if name in gradient else part
        return gradient

    def look_ahead(self, batches: Sequence[Batch]) -> None:
        self._lookahead = None
        if len(batches) > 1:
            x = self.module.input_norm(torch.cat([batch.x for batch in batches], 1))
            self._lookahead = Lookahead(batches, x, self.parameters["entry.weight"], self._rate)

    def descend(self, gradient: Gradient) -> None:
        if self._lookahead:
            held = gradient.pop("entry.weight")
            if not isinstance(held, Factored) or self._pulls:
                raise RuntimeError("A method that looks ahead may only scale the entry's outputs.")
            self._lookahead.descend(held.errors)
        super().descend(gradient)

    def mask_shape(self) -> tuple[int, int]:
        return self._spec.depth, self._spec.hidden

    def reliance(self, used: Sequence[Tensor]) -> dict[str, Tensor]:
        return self.module.reliance(used)

    @torch.no_grad()
    def predict(
        self, x: Tensor, masks: Sequence[Tensor] = (), columns: Tensor | None = None
    ) -> Tensor:
        head, seeds = self.module, len(self.seeds)
        weight, bias = self.parameters["entry.weight"], self.parameters["entry.bias"]
        if columns is not None:  # Permuting one weight costs far less than permuting every row.
            weight = weight.gather(2, columns.argsort().unsqueeze(1).expand_as(weight))
        pieces = []
        with self.evaluating():
            for rows in x.split(max(256, PREDICTION_ROWS // seeds), -2):
                entered = _entered(head.input_norm(rows).expand(seeds, -1, -1), weight, bias)
                pieces.append(head.readout(head.hidden_output(entered, masks)))
        return torch.cat(pieces, 1)

    def grow(self, n_classes: int) -> None:
        grown = self._new_stack(n_classes)
        old = self.module.state_dict()
        for name, tensor in grown.state_dict().items():
            _copy_into_corner(tensor, old[name])
        self._hold(grown)
        for key, tensor in self.state.items():
            name = key.partition("/")[2]
            if name in self.parameters:
                self.state[key] = _copy_into_corner(torch.zeros_like(self.parameters[name]), tensor)
        outputs = self.outputs.new_zeros(len(self.outputs), n_classes)
        self.outputs = _copy_into_corner(outputs, self.outputs)

    def plain(self, position: int) -> Head:
        """An ordinary copy of one seed's head, on the CPU."""
        head = Head(self._spec, self._n_features, self.outputs.shape[1], seed=0).to(self.dtype)
        head.load_state_dict({name: t[position] for name, t in self.module.state_dict().items()})
        return head


def _entered(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`affine` for the entry layer, whose product is large."""
    return product(x, weight.mT).add_(bias.unsqueeze(1))


def _copy_into_corner(larger: Tensor, smaller: Tensor) -> Tensor:
    larger[tuple(slice(size) for size in smaller.shape)] = smaller
    return larger
