"""Spending a budget on a pool: in each round, the teacher labels what a student doubts most."""

import hashlib
import threading
import warnings
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from perdure.analysis.suggest import sureness_of, worth_labelling
from perdure.core.record import row_keys
from perdure.data.cache import cache_folder
from perdure.data.rows import Rows, Source
from perdure.errors import PerdureError, PerdureWarning
from perdure.storage import PathLike
from perdure.teacher.client import NoReply, Reply, Teacher, classes_of, contents

if TYPE_CHECKING:
    from perdure.model import Model

ROUNDS, LEAST_PER_ROUND = 20, 8
AT_ONCE = 4
MAX_ROWS = 200_000
MAX_FAILURES = 10
"""In a row, after which the teacher is asked no more."""


class _Pool:
    """The distinct usable rows of a source, in memory. Each has a place, from 0."""

    def __init__(self, source: Source) -> None:
        self.source, self._runs, places = source, list[Rows](), dict[int, int]()
        for read in source.rows():
            rows, first = read.take(read.usable), len(places)
            is_new = [
                len(places) == places.setdefault(key, len(places))
                for key in row_keys(source, rows).tolist()
            ]
            self._runs += [rows.take(is_new)] if len(places) > first else []
            if len(places) > MAX_ROWS:
                raise PerdureError(f"A teacher's pool may have {MAX_ROWS:,} rows. Take a sample.")
        if not places:
            raise PerdureError(f"{source.name} has no row that can be used.")
        self.keys = list(places)
        self._starts = np.cumsum([0, *map(len, self._runs)])

    def features(self) -> np.ndarray:
        return np.concatenate([self.source.featurise(rows) for rows in self._runs])

    def row(self, place: int) -> Rows:
        run = int(self._starts.searchsorted(place, "right")) - 1
        return self._runs[run].take([place - self._starts[run]])

    def labelled(self, labels: Mapping[int, Reply]) -> Source:
        runs = []
        for start, rows in zip(self._starts.tolist(), self._runs, strict=False):
            if own := [at for at in range(len(rows)) if start + at in labels]:
                runs.append(replace(rows.take(own), labels=[labels[start + at] for at in own]))
        return replace(self.source, labelled=True, rows=lambda: iter(runs))


def label_pool(
    student: "Model",
    source: Source,
    declared: Mapping[str, str],
    teacher: Teacher,
    replies: PathLike | None = None,
) -> Source | None:
    """The rows of `source` that the teacher gave a class, now or in an interrupted run, if any.

    Args:
        student: a copy of the model. It learns each round's labels, to choose the next round's.
        declared: classes that the teacher may give beside the student's, with their descriptions.
        replies: by default a file in the cache, which is the same for the same classes.
    """
    state = student.state_for(source.description)
    named = {state.spellings.get(name, name): text for name, text in declared.items()}
    if not (classes := classes_of(state) | named):
        raise PerdureError("The teacher needs classes to choose from. List them (--classes).")
    pool = _Pool(source)
    contents(source.description, pool.row(0))  # It refuses what no teacher can read.
    features, digest = pool.features(), hashlib.sha256(ascii(sorted(classes)).encode())
    usual = cache_folder() / "teachers" / f"{digest.hexdigest()[:16]}.teacher"
    replies = Path(replies or usual).expanduser()
    labels: dict[int, Reply] = {}
    troubles, stopping = list[str](), threading.Event()

    def ask(place: int) -> None:
        if stopping.wait(teacher.rest):
            return
        try:
            (content,) = contents(source.description, pool.row(place))
            reply = teacher.ask(pool.keys[place], content, classes, state.multi_label)
        except NoReply as error:
            troubles.append(str(error))
            if error.is_final or teacher.failures >= MAX_FAILURES:
                stopping.set()
        else:
            if reply is None:
                troubles.append("it said that no class fits")
            else:
                labels[place] = reply

    with closing(teacher.opened(replies, pool.keys)), ThreadPoolExecutor(AT_ONCE) as threads:
        is_open = ~state.record.holds(np.array(pool.keys, np.uint64))
        picks = [at for at in np.flatnonzero(is_open).tolist() if teacher.has_reply(pool.keys[at])]
        is_open &= [not teacher.was_paid(key) for key in pool.keys]
        earlier, per_round = teacher.spent, max(teacher.budget // ROUNDS, LEAST_PER_ROUND)
        try:
            while True:
                list(threads.map(ask, picks))
                student.progress("Asking the teacher", teacher.spent, teacher.budget)
                if stopping.is_set() or not (teacher.left and is_open.any()):
                    break
                if taught := {at: labels[at] for at in picks if at in labels}:
                    with warnings.catch_warnings(action="ignore", category=PerdureWarning):
                        student.learn(pool.labelled(taught), by_model=True)
                places, now = np.flatnonzero(is_open), student.state or state
                parts = np.array_split(places, 1 + len(places) // 2_048)
                sure = np.concatenate([sureness_of(now, features[part]) for part in parts])
                n, blocks = min(per_round, teacher.left), source.description.blocks
                picks = places[worth_labelling(features[places], sure, n, blocks)].tolist()
                is_open[picks] = False
        finally:
            stopping.set()  # The requests under way still reach the file.

    causes = "; ".join(f"{why} ({n:,})" for why, n in Counter(troubles).most_common(3))
    if teacher.failures and not labels:
        raise PerdureError(f"The teacher gave no label: {causes}. The model is as it was.")
    told = [f"{len(troubles):,} rows got no label from the teacher: {causes}."] * bool(troubles)
    if teacher.left and is_open.any():
        told.append(f"It stopped with {teacher.left:,} requests left. Run it again to go on.")
    elif earlier and is_open.any():
        told.append(
            f"{earlier:,} requests of the budget were spent on this pool in earlier runs, as "
            f"{replies} records. Raise the budget to ask about more rows."
        )
    if told:
        warnings.warn(" ".join(told), PerdureWarning, stacklevel=3)
    return pool.labelled(labels) if labels else None
