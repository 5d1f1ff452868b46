"""The one buffer, in which every method keeps its examples."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from perdure.errors import PerdureError, unknown
from perdure.network.base import Network
from perdure.network.batch import Batch
from perdure.task import Task, rows_at

POLICIES = ("reservoir", "class-balanced", "task-balanced", "per-task")
_BALANCED_BY = {"class-balanced": "y", "task-balanced": "tasks"}
_ALWAYS_KEPT = ("x", "y", "tasks")
_EXTRA = "buffer."
_MOST_SEEN = 1 << 53

Places = tuple[Tensor, Tensor, Tensor]
"""For each row that was kept: its seed, its slot, and its position among the rows offered."""


class Buffer:
    """Rows kept for replay, each seed's own.

    It is a view of `network.state`, so it is saved with the model and can be made anew in every
    hook. Its columns are `x`, `y`, `tasks`, and any that `add` is given.

    Args:
        network: whose state holds the rows.
        memory: the most rows that it keeps, or under `per-task` the most from each task.
        policy: `reservoir` keeps a uniform sample of all rows offered. `class-balanced` and
            `task-balanced` share the memory equally, and what a small class or task leaves over
            goes to the others. `per-task` keeps each task's first rows, so it grows.
    """

    def __init__(self, network: Network, memory: int, policy: str = "reservoir") -> None:
        if policy not in POLICIES:
            raise unknown("buffer policy", policy, POLICIES)
        self._network, self._state = network, network.state
        self.memory, self.policy = memory, policy

    def __len__(self) -> int:
        return self._state["y"].shape[1] if "y" in self._state else 0

    # Reading

    def draw(self, rows: int) -> Batch:
        """The rows at fresh `positions`."""
        return self.batch(self.positions(rows))

    def positions(self, rows: int, among: Tensor | None = None) -> Tensor:
        """A random choice [seeds, rows] without repeats, or all of the buffer if it has fewer.

        It is uniform, but under `class-balanced` every class is equally likely and rows can repeat.
        With `among`, bool [seeds, rows held], no row repeats, and others only fill up the choice.
        """
        network, rows = self._network, min(rows, len(self))
        randoms, shares = network.random("replay"), []
        if self.policy == "class-balanced":
            shares = [1 / np.bincount(y)[y] for y in self._state["y"].cpu().numpy()]
        if (
            among is not None
        ):  # The first of exponential waits is a draw in proportion to the rates.
            waits = network.stacked([random.standard_exponential(len(self)) for random in randoms])
            rates = among * network.stacked(shares) if shares else among
            return (waits / rates).topk(rows, largest=False).indices
        if shares:
            pairs = zip(randoms, shares, strict=True)
            return network.stacked([one.choice(len(self), rows, p=p / p.sum()) for one, p in pairs])
        return network.stacked([one.choice(len(self), rows, replace=False) for one in randoms])

    def batch(self, positions: Tensor | None = None) -> Batch:
        """The rows at `positions` [seeds, n], or all, masked as by `Network.replayed`."""
        return self._network.replayed(*(self.column(name, positions) for name in _ALWAYS_KEPT))

    def column(self, name: str, positions: Tensor | None = None) -> Tensor:
        """A column [seeds, n, ...] at `positions` [seeds, n], or all of it."""
        column = self._state[_key(name)]
        return column if positions is None else rows_at(column, positions)

    # Writing

    def add(self, batch: Batch, **columns: Tensor) -> Places:
        """Offer a step's rows, with further `columns` [seeds, rows, ...] such as their logits.

        A column that widens, as logits do with new classes, is padded with zeros. The balanced
        policies keep the rows of lowest `priority` in each class or task, which is random unless
        it is given as a column. It returns where the rows went, for `fill`.
        """
        if self.policy == "reservoir" and not self:  # Seeds of a stack can differ in their steps.
            self._state["seen"] = batch.y.new_zeros(len(batch.y))
        return self._offer(batch.y, columns | {"x": batch.x})

    def fill(self, places: Places, **columns: Tensor) -> None:
        """Write further `columns` of the rows that `add` was offered, in the order of the adds."""
        self._write(places, columns, len(self))

    def add_task(self, task: Task, **columns: Tensor) -> None:
        """Offer all of a task's rows, as `add` does. Only those that are kept are built."""
        order = self._network.order(task)
        columns = {name: rows_at(column, order) for name, column in columns.items()}
        seeds, slots, rows = self._offer(task.y.to(order.device).gather(1, order), columns)
        if len(seeds):  # Each seed's rows are built side by side.
            nth = torch.arange(len(seeds), device=seeds.device) - torch.searchsorted(seeds, seeds)
            positions = order.new_zeros(len(order), int(nth.max()) + 1)
            positions[seeds, nth] = order[seeds, rows]
            self.fill((seeds, slots, nth), x=self._network.batch(task, positions).x)

    def _offer(self, y: Tensor, columns: dict[str, Tensor]) -> Places:
        network = self._network
        new = {"y": y, "tasks": torch.full_like(y, network.task), **columns}
        if self.policy in _BALANCED_BY:
            if "priority" not in new:
                randoms = network.random("priority")
                new["priority"] = network.stacked([one.random(y.shape[1]) for one in randoms])
            takers = self._balanced(new[_BALANCED_BY[self.policy]], new["priority"])
        else:
            takers = (
                self._reservoir(y.shape) if self.policy == "reservoir" else self._first(y.shape)
            )
        by_seed, by_slot = np.nonzero(takers >= 0)
        seeds, slots, rows = network.stacked([by_seed, by_slot, takers[by_seed, by_slot]])
        self._write((seeds, slots, rows), new, takers.shape[1])
        return seeds, slots, rows

    def _write(self, places: Places, columns: dict[str, Tensor], length: int) -> None:
        seeds, slots, rows = places
        for name, column in columns.items() if len(seeds) else ():
            shape = (len(column), length, *column.shape[2:])
            self._with_room(_key(name), column, shape)[seeds, slots] = column.detach()[seeds, rows]

    def _with_room(self, key: str, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The column at its new length. It doubles behind the scenes, as a list does."""
        held, reserves = self._state.get(key), self._network.scratch.setdefault("buffer", {})
        seeds, rows = shape[:2]
        if held is not None and held.shape == shape:
            return held
        reserve: Tensor | None = reserves.get(key)
        if reserve is None or reserve.shape[1] < rows or reserve.shape[2:] != shape[2:]:
            reserve = like.new_zeros(seeds, max(rows, min(2 * rows, self.memory)), *shape[2:])
            if held is not None:
                reserve[tuple(slice(size) for size in held.shape)] = held
        reserves[key], self._state[key] = reserve, reserve[:, :rows]
        return self._state[key]

    # A policy gives [seeds, new length]: the offered row that takes each slot, or −1 for none.

    def _appending(self, seeds: int, rows: int) -> np.ndarray:
        takers = np.full((seeds, len(self) + rows), -1)
        takers[:, len(self) :] = np.arange(rows)
        return takers

    def _first(self, offered: torch.Size) -> np.ndarray:
        kept = int((self._state["tasks"][0] == self._network.task).sum()) if len(self) else 0
        return self._appending(offered[0], min(offered[1], self.memory - kept))

    def _reservoir(self, offered: torch.Size) -> np.ndarray:
        """Vitter's reservoir: the nth row of the stream takes a slot with chance memory / n."""
        count = self._state.get("seen", torch.tensor(0))
        self._state["seen"], room = count + offered[1], min(offered[1], self.memory - len(self))
        takers, rows = self._appending(offered[0], room), np.arange(room, offered[1])
        counts, randoms = count.expand(offered[0]).tolist(), self._network.random("reservoir")
        bounds = zip(randoms, np.add.outer(counts, rows + 1), strict=True)
        slots = np.array([random.integers(bound) for random, bound in bounds])
        seeds, taken = np.nonzero(slots < self.memory)
        np.maximum.at(takers, (seeds, slots[seeds, taken]), rows[taken])
        return takers

    def _balanced(self, groups: Tensor, priority: Tensor) -> np.ndarray:
        """Keep every group's first row, then every group's second, until the memory is full."""
        held = len(self)
        if held:
            groups = torch.cat([self.column(_BALANCED_BY[self.policy]), groups], 1)
            priority = torch.cat([self.column("priority"), priority], 1)
        takers = np.full((len(groups), min(groups.shape[1], self.memory)), -1)
        by_seed = zip(takers, groups.cpu().numpy(), priority.cpu().numpy(), strict=True)
        for taker, group, key in by_seed:
            order = np.lexsort((key, group))
            rank = np.arange(len(order)) - np.searchsorted(group[order], group[order])
            is_kept = np.zeros(len(order), bool)
            is_kept[order[np.argsort(rank, kind="stable")[: self.memory]]] = True
            free = np.r_[np.flatnonzero(~is_kept[:held]), held : len(taker)]
            taker[free] = np.flatnonzero(is_kept[held:])
        return takers

    # Loading

    def check(self, **columns: Sequence[int]) -> None:
        """Refuse stored tensors that this buffer cannot have written, for `Method.check`.

        `columns` gives the largest shape of one row of each further column, such as `logits=[10]`.
        """
        network, state = self._network, self._state
        seeds, rows = network.require(
            "y", (len(network.seeds), None), below=network.n_classes
        ).shape
        if "sizes" in state:  # Format 1 has GEM's rows in runs of these lengths, one for each task.
            sizes = network.require("sizes", [network.task], below=rows + 1)
            _require(int(sizes.min()) > 0 and int(sizes.sum()) == rows)
            state["tasks"] = torch.repeat_interleave(state.pop("sizes")).repeat(seeds, 1)
        network.require("x", (seeds, rows, network.n_features))
        network.require("tasks", (seeds, rows), below=network.task)
        _require(0 < rows <= self.memory * (network.task if self.policy == "per-task" else 1))
        if self.policy == "reservoir":
            shape = [seeds] if "seen" in state and state["seen"].dim() else []
            seen = network.require("seen", shape, below=_MOST_SEEN)
            _require(min(int(seen.min()), self.memory) == rows)
        columns |= {"priority": []} if self.policy in _BALANCED_BY else {}
        for name, most in columns.items():
            column = network.require(_key(name), (seeds, rows, *[None] * len(most)))
            _require(all(0 < n <= m for n, m in zip(column.shape[2:], most, strict=True)))


def _key(column: str) -> str:
    return column if column in _ALWAYS_KEPT else _EXTRA + column


def _require(holds: bool) -> None:
    if not holds:
        raise PerdureError("its buffer does not fit its settings")
