"""The one buffer, in which every method keeps its examples."""

import numpy as np
import torch
from torch import Tensor

from perdure.errors import PerdureError, unknown
from perdure.network.base import Network
from perdure.network.batch import Batch
from perdure.task import Task

POLICIES = ("reservoir", "class-balanced", "task-balanced", "per-task")
_BALANCED_BY = {"class-balanced": "y", "task-balanced": "tasks"}
_ALWAYS_KEPT = ("x", "y", "tasks")
_EXTRA = "buffer."
_MOST_SEEN = 1 << 53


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

    def positions(self, rows: int) -> Tensor:
        """A random choice [seeds, rows] without repeats, or all of the buffer if it has fewer.

        It is uniform, but under `class-balanced` every class is equally likely and rows can repeat.
        """
        rows, randoms = min(rows, len(self)), self._network.random("replay")
        if self.policy != "class-balanced":
            drawn = [random.choice(len(self), rows, replace=False) for random in randoms]
        else:
            shares = [1 / np.bincount(y)[y] for y in self._state["y"].cpu().numpy()]
            pairs = zip(randoms, shares, strict=True)
            drawn = [random.choice(len(self), rows, p=p / p.sum()) for random, p in pairs]
        return self._network.stacked(drawn)

    def batch(self, positions: Tensor | None = None) -> Batch:
        """The rows at `positions` [seeds, n], or all, masked as by `Network.replayed`."""
        return self._network.replayed(*(self.column(name, positions) for name in _ALWAYS_KEPT))

    def column(self, name: str, positions: Tensor | None = None) -> Tensor:
        """A column [seeds, n, ...] at `positions` [seeds, n], or all of it."""
        column = self._state[_key(name)]
        return column if positions is None else _rows_at(column, positions)

    # Writing

    def add(self, batch: Batch, **columns: Tensor) -> None:
        """Offer a step's rows, with further `columns` [seeds, rows, ...] such as their logits.

        A column that widens, as logits do with new classes, is padded with zeros. The balanced
        policies keep the rows of lowest `priority` in each class or task, which is random unless
        it is given as a column.
        """
        positions = torch.arange(batch.size, device=batch.y.device).expand_as(batch.y)
        self._offer(batch.y, batch.x, positions, columns)

    def add_task(self, task: Task, **columns: Tensor) -> None:
        """Offer all of a task's rows, as `add` does. Only those that are kept are built."""
        order = self._network.order(task)
        columns = {name: _rows_at(column, order) for name, column in columns.items()}
        self._offer(task.y.to(order.device).gather(1, order), task, order, columns)

    def _offer(
        self, y: Tensor, source: Tensor | Task, positions: Tensor, columns: dict[str, Tensor]
    ) -> None:
        """`positions` [seeds, n] says where in `source` the inputs of the labels `y` are."""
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
        slots = np.flatnonzero((takers >= 0).any(0))
        if not len(slots):
            return
        rows = network.stacked(list(takers[:, slots]))
        is_taken, rows = rows >= 0, rows.clamp(min=0)
        new = {name: _rows_at(column.detach(), rows) for name, column in new.items()}
        at = positions.gather(1, rows)
        new["x"] = network.batch(source, at).x if isinstance(source, Task) else _rows_at(source, at)
        seeds, places = is_taken.nonzero(as_tuple=True)
        targets = torch.as_tensor(slots, device=rows.device)[places]
        for name, part in new.items():
            column = self._with_room(_key(name), part, takers.shape[1])
            column[seeds, targets] = part[seeds, places]

    def _with_room(self, key: str, like: Tensor, rows: int) -> Tensor:
        """The column at its new length. It doubles behind the scenes, as a list does."""
        held, reserves = self._state.get(key), self._network.scratch.setdefault("buffer", {})
        shape = (len(like), rows, *like.shape[2:])
        if held is not None and held.shape == shape:
            return held
        reserve: Tensor | None = reserves.get(key)
        if reserve is None or reserve.shape[1] < rows or reserve.shape[2:] != shape[2:]:
            reserve = like.new_zeros(len(like), max(rows, min(2 * rows, self.memory)), *shape[2:])
            if held is not None:
                reserve[tuple(slice(size) for size in held.shape)] = held
        reserves[key], self._state[key] = reserve, reserve[:, :rows]
        return self._state[key]

    # A policy gives [seeds, new length]: the offered row that takes each slot, or −1 for none.

    def _appending(self, seeds: int, rows: int) -> np.ndarray:
        return np.tile(np.arange(-len(self), rows).clip(-1), (seeds, 1))

    def _first(self, offered: torch.Size) -> np.ndarray:
        kept = int((self._state["tasks"][0] == self._network.task).sum()) if len(self) else 0
        return self._appending(offered[0], min(offered[1], self.memory - kept))

    def _reservoir(self, offered: torch.Size) -> np.ndarray:
        """Vitter's reservoir: the nth row of the stream takes a slot with chance memory / n."""
        seen, room = int(self._state.get("seen", 0)), min(offered[1], self.memory - len(self))
        self._state["seen"] = torch.tensor(seen + offered[1])
        takers, rows = self._appending(offered[0], room), np.arange(room, offered[1])
        for taker, random in zip(takers, self._network.random("reservoir"), strict=True):
            slots = random.integers(seen + rows + 1)
            np.maximum.at(taker, slots[slots < self.memory], rows[slots < self.memory])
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

    def check(self, n_features: int, **columns: int) -> None:
        """Refuse stored tensors that this buffer cannot have written.

        Call it once a state is loaded. `columns` gives each further column's number of axes.
        """
        network, state = self._network, self._state
        if not network.task:
            return
        _require(all(name in state for name in ("x", "y")) and state["y"].dim() == 2)
        shape = (len(network.seeds), len(self))
        if "sizes" in state:  # Format 1 has GEM's rows in runs of these lengths, one for each task.
            sizes = state.pop("sizes")
            _require(sizes.dtype == torch.int64 and sizes.shape == (network.task,))
            _require(int(sizes.min()) > 0 and sum(sizes.tolist()) == len(self))
            state["tasks"] = torch.repeat_interleave(sizes).repeat(shape[0], 1)
        _require(state["x"].shape == (*shape, n_features) and state["x"].dtype == network.dtype)
        _require(0 < len(self) <= self.memory * (network.task if self.policy == "per-task" else 1))
        for name, limit in (("y", network.outputs.shape[1]), ("tasks", network.task)):
            ids = state.get(name, torch.empty(0))
            _require(ids.dtype == torch.int64 and ids.shape == shape)
            _require(int(ids.min()) >= 0 and int(ids.max()) < limit)
        if self.policy == "reservoir":
            seen = state.get("seen", torch.empty(0))
            _require(seen.dtype == torch.int64 and seen.dim() == 0)
            _require(int(seen) < _MOST_SEEN and len(self) == min(int(seen), self.memory))
        columns |= {"priority": 2} if self.policy in _BALANCED_BY else {}
        for name, axes in columns.items():
            column = state.get(_key(name), torch.empty(0))
            _require(column.dtype == network.dtype and column.dim() == axes)
            _require(column.shape[:2] == shape)


def _key(column: str) -> str:
    return column if column in _ALWAYS_KEPT else _EXTRA + column


def _rows_at(column: Tensor, positions: Tensor) -> Tensor:
    """Each seed's own choice of rows from `column` [seeds, rows, ...]."""
    seeds = torch.arange(len(positions), device=positions.device).unsqueeze(1)
    if column.dim() == 2 or not column.is_contiguous():
        return column[seeds, positions]
    # Selecting whole rows of a matrix copies them several times faster than indexing does.
    rows = column.flatten(0, 1).index_select(0, (positions + seeds * column.shape[1]).flatten())
    return rows.view(*positions.shape, *column.shape[2:])


def _require(holds: bool) -> None:
    if not holds:
        raise PerdureError("its buffer does not fit its settings")
