"""What a model learns without labels: its classes' names and descriptions, and a pool of inputs."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from perdure.core.changes import Describe, Pool
from perdure.core.lessons import Sheet
from perdure.core.state import HistoryEntry, State
from perdure.data.labels import label_text, plain_values
from perdure.data.options import ReadOptions
from perdure.data.rows import UNSURE, Source
from perdure.data.sources import read_class_table
from perdure.encoders.featuriser import open_source
from perdure.errors import PerdureError
from perdure.storage import PathLike

Classes = PathLike | Mapping[str, str] | Iterable[str]
MAX_POOL_ROWS = 20_000


def read_classes(classes: Classes, encoding: str | None = None) -> dict[str, str]:
    """Each class's description, which may be empty."""
    pairs: list[tuple[Any, Any]]
    if isinstance(classes, Mapping):
        pairs = list(classes.items())
    elif isinstance(classes, str | os.PathLike):
        pairs = list(read_class_table(classes, encoding))
    else:
        pairs = [(name, "") for name in plain_values(classes)]
    declared: dict[str, str] = {}
    for label, description in pairs:
        name, text = label_text(label, "The list of classes"), str(description or "").strip()
        if declared.setdefault(name, text) != text:
            raise PerdureError(f"The class {name!r} is listed twice, with two descriptions.")
    if not declared or UNSURE in declared:
        raise PerdureError(f"A list of classes needs a class, and none may be called {UNSURE!r}.")
    return declared


def class_text(name: str, description: str) -> str:
    """What is encoded for a class."""
    words = " ".join(name.replace("_", " ").split()) or name
    return f"{words}: {description}" if description else words


def takes_names(state: State) -> bool:
    return state.description.kind == "text" and state.learner.reads_names


def takes_pool(state: State) -> bool:
    return bool(state.description.encoder) and state.learner.reads_names and not state.multi_label


def describing(
    state: State,
    device: str,
    declared: Mapping[str, str] | None = None,
    names: bool | None = None,
    event: HistoryEntry | None = None,
) -> Describe | None:
    """What brings the learner's prior knowledge up to date with the classes, if anything must.

    Args:
        declared: classes to keep without examples, with their descriptions.
        names: whether the other classes go by their names. By default, as before.
    """
    if not takes_names(state):
        if declared or names:
            raise PerdureError("Only the learner exact reads classes' names, and only for texts.")
        return None
    uses_names = state.uses_names if names is None else names
    declared = {state.spellings.get(name, name): text for name, text in (declared or {}).items()}
    descriptions = {**state.descriptions, **declared}
    wanted = dict.fromkeys(state.names, "")
    for name in {**wanted, **descriptions} if uses_names else descriptions:
        wanted[name] = class_text(name, descriptions.get(name, ""))
    texts = {name: text for name, text in wanted.items() if text != state.described.get(name, "")}
    if not texts and (descriptions, uses_names) == (state.descriptions, state.uses_names):
        return None
    features = np.full((len(texts), state.description.n_features), np.nan, np.float32)
    if given := [text for text in texts.values() if text]:
        options, known = ReadOptions(device=device), state.description
        source = open_source(given, options, known=known, label_use="ignored", cache=False)
        encoded = np.concatenate([source.featurise(rows) for rows in source.rows()])
        features[[bool(text) for text in texts.values()]] = encoded
    return Describe(texts, features, declared, uses_names, event=event)


def pooling(state: State, pool: Source, event: HistoryEntry | None) -> Pool:
    """Takes in the distinct untaught rows of `pool`, or a sample that their keys pick."""
    if not takes_pool(state):
        raise PerdureError(
            "Only the learner exact takes a pool, of texts or pictures with one label each."
        )
    if not state.labels:
        raise PerdureError("A pool needs classes. Give labelled data or a list of classes with it.")
    sheet = Sheet(pool, state)
    for first, rows, keys in sheet:
        sheet.hold(first, rows, keys, ~state.record.holds(keys))
        if len(sheet.held) > 2 * MAX_POOL_ROWS:
            for key in sorted(sheet.held)[MAX_POOL_ROWS:]:
                del sheet.held[key]
    picked = sorted(sheet.held[key][0] for key in sorted(sheet.held)[:MAX_POOL_ROWS])
    nothing = np.zeros((0, state.description.n_features), np.float32)
    features = np.concatenate([nothing, *(part for _, part in sheet.features(picked))])
    # In order of key, so that the order of the file does not matter.
    order = np.argsort(np.array([row.key for row in picked], np.uint64))
    return Pool(features[order], event=event)
