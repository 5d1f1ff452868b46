"""A stack of heads whose affine layers keep their gradients as two factors."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from perdure.heads import HeadSpec
from perdure.heads.layers import Highway, Linear, affine
from perdure.learners.neural.engine import EngineSetup
from perdure.learners.neural.fast.held_updates import HeldUpdates, Pinned
from perdure.learners.neural.fast.kernels import adam_step, add_product, product
from perdure.learners.neural.fast.recording import Recording
from perdure.learners.neural.fast.sizes import keep_freed_memory, rows_per_block
from perdure.learners.neural.modules import HeadEngine
from perdure.learners.neural.optimizers import Adam
from perdure.network import Batch, Factored, Gradient, dense
from perdure.network.gradient import per_seed, summed

ENTRY = "entry.weight"


class _Tap(partial[Tensor]):
    """A layer's product in training. A copy of the layer goes without it, and so is ordinary."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class FastEngine(HeadEngine):
    """Autograd finds only each affine layer's output gradient, and weights move in place."""

    def __init__(
        self, spec: HeadSpec, setup: EngineSetup, n_classes: int, steps_before_recording: int = 5
    ) -> None:
        """Recording a step costs as much as it saves in `steps_before_recording`."""
        keep_freed_memory()
        self._patience = steps_before_recording
        super().__init__(spec, setup, n_classes)

    def _hold(self, module: nn.Module) -> None:
        super()._hold(module)
        self._held: HeldUpdates | None = None
        self._pinned: Pinned | None = None
        self._step = -self.rate.view(-1, 1, 1)
        self._shares: list[Tensor] = []
        self._steps: Counter[object] = Counter()  # By the kind of step.
        self._recordings: dict[object, Recording[tuple[Tensor, Gradient, list[Tensor]]]] = {}
        self._found: list[tuple[str, Factored]] = []
        # What autograd must follow itself: at first, all but the affine layers' weights.
        self._followed = dict(self._variables)
        for name, layer in module.named_modules():
            if isinstance(layer, Linear):
                layer.product = _Tap(self._affine, f"{name}.weight", layer.bias)
                self._followed.pop(f"{name}.weight", None)
            if isinstance(layer, Highway):
                layer.ranks_with_numpy = self.device.type == "cpu"
        # Whether every parameter is an affine layer's, so that only the biases are left.
        self._is_factored = 2 * len(self._followed) == len(self._variables)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_recordings": {}}

    # Forwards and backwards

    def _affine(self, weight: str, bias: Tensor, x: Tensor) -> Tensor:
        return self._tapped(weight, x, affine(x, self.parameters[weight], bias))

    def _tapped(self, weight: str, x: Tensor, output: Tensor) -> Tensor:
        if output.requires_grad:
            overlaps = self._pinned.overlaps if self._pinned and x is self._pinned.inputs else None
            found, inputs = self._found, (x.detach(), overlaps)
            output.register_hook(lambda delta: found.append((weight, Factored(delta, *inputs))))
        return output

    def _enter(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The input layer's input, and its product with the weight."""
        if self._held and (known := self._held.enter(x)):
            return known
        pinned = self._pinned
        x = pinned.inputs if pinned and x is pinned.x else self.module.input_norm(x)
        return x, product(x, self._entry_weight().mT)

    def _after_entry(self, x: Tensor, entered: Tensor, masks: Sequence[Tensor] = ()) -> Tensor:
        entered, self._scored = entered + self.module.entry.bias.unsqueeze(1), []
        return self.module.hidden_output(self._tapped(ENTRY, x, entered), masks, self._scored)

    def features(self, x: Tensor, masks: Sequence[Tensor] = ()) -> Tensor:
        return self._after_entry(*self._enter(x), masks)

    def variable(self, name: str) -> Tensor:
        return self._followed.setdefault(name, self._variables[name])

    def gradient(self, loss: Tensor) -> Gradient:
        wanted = self._followed | self._trained_state()
        self._found.clear()
        found = torch.autograd.grad(
            loss.sum(), list(wanted.values()), retain_graph=True, allow_unused=True
        )
        pairs = zip(wanted, found, strict=True)
        gradient: Gradient = {n: self._seeded(n, g) for n, g in pairs if g is not None}
        for name, part in self._found:  # A name repeats after a penalty, or a second forward pass.
            if part.output_gradient.shape[1] == 1:  # The bias's gradient is then this very tensor.
                part = part.times(1)
            gradient[name] = summed(gradient[name], part) if name in gradient else part
        names = self.parameters | wanted
        return {
            n: gradient[n] if n in gradient else torch.zeros_like(self.weight(n)) for n in names
        }

    def step(self, batch: Batch) -> Tensor:
        moves = self.setup.optimizer.is_plain and not (self._penalties or self._freedom)
        if not (recorded := self._recorded(batch, moves)):
            return super().step(batch)
        loss, gradient = recorded
        if moves:
            self._move(ENTRY, gradient[ENTRY])
        else:
            self.descend(gradient)
        return loss

    def loss_and_gradient(self, batch: Batch, detached: bool = False) -> tuple[Tensor, Gradient]:
        if not (recorded := detached and self._recorded(batch, False)):
            return super().loss_and_gradient(batch, detached)
        loss, gradient = recorded  # The next repeat writes over them.
        return loss.clone(), {name: _copied(name, part) for name, part in gradient.items()}

    def _recorded(self, batch: Batch, moves: bool) -> tuple[Tensor, Gradient] | None:
        """The loss and the gradient by `_rest`'s recording, once such steps have become common."""
        term = batch.term or partial(torch.clone)
        given = [batch.y, batch.weight, *term.args] + [batch.offset] * (batch.offset is not None)
        kind = moves, term.func, *term.keywords.items(), *(one.shape for one in given)
        self._steps[kind] += 1
        is_fixed = self._is_factored and not (self._spec.dropout or self._trained_state())
        if self._steps[kind] <= self._patience or not is_fixed:
            return None
        x, entered = self._enter(batch.x)
        if recording := self._recordings.get(kind):
            recording.repeat([entered, *given])
        else:
            rest = partial(self._rest, replace(batch, x=x), moves)
            recording = self._recordings[kind] = Recording(rest, [entered, *given])
        loss, gradient, self._scored = recording.outcome
        self._note(batch.x)
        return loss, gradient | {
            ENTRY: Factored(cast(Factored, gradient[ENTRY]).output_gradient, x)
        }

    def _rest(
        self, like: Batch, moves: bool, entered: Tensor, y: Tensor, weight: Tensor, *rest: Tensor
    ) -> tuple[Tensor, Gradient, list[Tensor]]:
        """A step after the input layer's product. If it `moves`, it updates every other weight."""
        batch = Batch(like.x, y, weight, None if like.offset is None else rest[-1])
        if term := like.term:
            batch = replace(
                batch, term=partial(term.func, *rest[: len(term.args)], **term.keywords)
            )
        loss = batch.whole_loss(self._read_out(self._after_entry(like.x, entered)))
        gradient = self.gradient(loss)
        for name in gradient.keys() - {ENTRY} if moves else ():
            self._move(name, gradient[name])
        return loss.detach(), gradient, self._scored

    @torch.no_grad()
    def logits_around(self, gradient: Gradient, x: Tensor) -> tuple[Tensor, Tensor]:
        entry = gradient[ENTRY]
        if not isinstance(entry, Factored) or entry.inputs is None or entry.rest:
            return super().logits_around(gradient, x)
        x, entered = self._enter(x)
        moved = entered.baddbmm(product(x, entry.inputs.mT), entry.output_gradient * self._step)
        with self.evaluating():
            before = self.module.readout(self._after_entry(x, entered))
        with self.stepped({name: part for name, part in gradient.items() if name != ENTRY}):
            return before, self.module.readout(self._after_entry(x, moved))

    def _factors(self, loss: Callable[[], Tensor]) -> dict[str, Factored]:
        with self.evaluating():
            self.gradient(loss())
        biases = {
            n.replace("weight", "bias"): replace(f, inputs=None, overlaps=None)
            for n, f in self._found
        }
        return dict(self._found) | biases

    def gradients_by_group(self, batch: Batch, groups: int) -> Gradient:
        if not self._is_factored:
            return super().gradients_by_group(batch, groups)
        factors = self._factors(lambda: self.loss(batch)).items()
        return {n: part.by_group(groups) if part.overlaps is None else part for n, part in factors}

    def row_gradients(
        self, batch: Batch, power: float, loss: Callable[[Tensor], Tensor] | None = None
    ) -> dict[str, Tensor]:
        if not self._is_factored:
            return super().row_gradients(batch, power, loss)
        factors = self._factors(lambda: self._summed_loss(batch, loss))
        return {name: part.squared_by_row(power) for name, part in factors.items()}

    # The input layer's weight

    def _entry_weight(self) -> Tensor:
        """The weight with every held update."""
        weight = self.parameters[ENTRY]
        return self._held.applied_to(weight.clone()) if self._held else weight

    def rows_ahead(self) -> int:
        can_hold = self.setup.optimizer.is_plain and not self._penalties
        return rows_per_block(*self.parameters[ENTRY].shape[:0:-1]) if can_hold else 0

    def look_ahead(self, batches: Sequence[Batch], x: Tensor | None = None) -> None:
        x = torch.cat([batch.x for batch in batches], 1) if x is None else x
        weight = self.parameters[ENTRY]
        self._held = HeldUpdates(batches, self.module.input_norm(x), weight, self._pinned)

    def pin(self, x: Tensor) -> None:
        # With more rows, their products with each other cost more than those with the weight.
        if self._is_factored and x.shape[1] <= 2 * self.n_features:
            inputs = self.module.input_norm(x)
            self._pinned = Pinned(x, inputs, product(inputs, inputs.mT))

    def finish(self) -> None:
        super().finish()
        self._pinned = None

    def predict(
        self, x: Tensor, masks: Sequence[Tensor] = (), columns: Tensor | None = None
    ) -> Tensor:
        head, weight, bias = self.module, self._entry_weight(), self.parameters["entry.bias"]
        if columns is not None:  # Permuting one weight costs far less than permuting every row.
            weight = weight.gather(2, columns.argsort().unsqueeze(1).expand_as(weight))

        def score(rows: Tensor) -> Tensor:
            if x.dim() == 2:  # Rows that all seeds share meet all their weights in one product.
                entered = product(head.input_norm(rows[:1]), weight.flatten(0, 1).T[None])
                entered = entered.view(-1, *bias.shape).transpose(0, 1)
            else:
                entered = product(head.input_norm(rows), weight.mT)
            entered += bias.unsqueeze(1)
            logits: Tensor = head.readout(head.hidden_output(entered, masks))
            return logits

        return self.in_pieces(score, x)

    # Steps

    def set_rates(self, rates: Sequence[float]) -> None:
        super().set_rates(rates)
        torch.neg(self.rate.view_as(self._step), out=self._step)
        self._shares = []

    def descend(self, gradient: Gradient) -> None:
        optimizer = self.setup.optimizer
        if isinstance(optimizer, Adam) and not self._freedom and self.device.type == "cpu":
            rates = self.rate.tolist()
            for name, part in self._penalised(gradient).items():
                weight, moments = self.weight(name), self._moments_of(name)
                adam_step(optimizer, rates, weight, dense(part), *moments)
        elif optimizer.is_plain and not (self._penalties and self._freedom):
            self._pull_to_anchors()
            for name, part in gradient.items():
                self._move(name, part * self._freedom[name] if name in self._freedom else part)
        else:
            super().descend(gradient)

    def _pull_to_anchors(self) -> None:
        """Under plain SGD, the step down a penalty's gradient takes one pass over the weight."""
        if len(self._shares) != len(self._penalties):
            self._shares = [k * per_seed(self.rate, anchor) for _, k, anchor in self._penalties]
        for (name, _, anchor), share in zip(self._penalties, self._shares, strict=True):
            self.parameters[name].lerp_(anchor, share)

    def _move(self, name: str, part: Tensor | Factored) -> None:
        weight, held = self.weight(name), self._held if name == ENTRY else None
        if isinstance(part, Tensor) or part.inputs is None:
            weight.addcmul_(dense(part), per_seed(self._step, weight))
        else:
            if part.rest:
                self._move(name, part.rest)
                held = held and self._held
            if part.rest and name == ENTRY and not held:  # A correction, which most seeds may lack.
                moves = part.output_gradient * self._step
                for n in moves.flatten(1).any(1).nonzero()[:, 0].tolist():
                    add_product(weight[n : n + 1], moves[n : n + 1].mT, part.inputs[n : n + 1])
            elif not (held and held.holds(part.output_gradient, part.inputs, self._step)):
                add_product(weight, (part.output_gradient * self._step).mT, part.inputs)
            elif held.waiting:
                return
        if held:  # The block is over at its end, and once the weight has moved in any other way.
            held.applied_to(weight)
            self._held = None


def _copied(name: str, part: Tensor | Factored) -> Tensor | Factored:
    if isinstance(part, Tensor):
        return part.clone()
    inputs = part.inputs if name == ENTRY or part.inputs is None else part.inputs.clone()
    return Factored(part.output_gradient.clone(), inputs)
