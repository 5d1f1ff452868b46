"""State to a model file and back, as docs/reference/model-files.md lays out.

A checksum only catches accidents, since anyone can compute one. So every value in a file is
checked too, and the learner checks its own tensors before it builds anything.
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np

from perdure.core import changes
from perdure.core.calibration import Calibration
from perdure.core.history import History
from perdure.core.labelling import Labelling
from perdure.core.state import State, are_alike, problem_of
from perdure.data.description import InputDescription
from perdure.data.labels import label_text
from perdure.data.limits import check_classes
from perdure.errors import PerdureError, PerdureWarning
from perdure.learners.base import whole_number
from perdure.learners.registry import stored_settings
from perdure.storage import locked, previous_version, require_replaceable, write_atomically
from perdure.store import journal, tensor_file
from perdure.store.journal import Journal
from perdure.store.schema import MAX_SEED, ModelRecord, read_record

PathLike = str | os.PathLike[str]


def save(path: PathLike, state: State) -> None:
    path, content = Path(path).expanduser(), _content(state)
    with locked(path):
        require_replaceable(path, "a perdure model", tensor_file.is_model)
        is_new, previous = not path.exists(), previous_version(path)
        _fold_any_journal(path)
        _write(path, content)
    if is_new and previous.exists():
        warnings.warn(
            f"{previous} is left from an earlier model of this name. `perdure revert` swaps it "
            "in. The next change replaces it, so move it if you want to keep it.",
            PerdureWarning,
            stacklevel=3,
        )


def fold(path: Path, state: State) -> Journal:
    """Save `state`, which holds all that the journal does, and so start the journal anew."""
    with locked(path):
        _write(path, _content(state))
        with tensor_file.opened(path) as file:
            return Journal(path, file.checksum)


def _fold_any_journal(path: Path) -> None:
    """The version that is about to become the previous one includes its journal's changes."""
    if not journal.read(path):
        return
    try:
        state = load(path)
    except PerdureError:  # A damaged model can still be replaced.
        return
    if state.labelling.in_journal:
        fold(path, state)


def _content(state: State) -> bytes:
    state.require_whole()
    tensors = state.learner.state() if state.labels else {}
    return tensor_file.serialised(_record(changes.folded(state)).to_text(), tensors)


def _record(state: State) -> ModelRecord:
    lessons, subtractions = state.history, state.subtractions
    return ModelRecord(
        settings=state.settings.stored() | {"seed": state.seed},
        input=state.description.to_json(),
        labels=state.labels,
        counts=tuple(state.counts.values()),
        examples=state.examples,
        dropped=tuple(sorted(state.dropped)),
        lessons=lessons.lessons,
        total_lessons=lessons.total,
        older_lessons=lessons.older,
        subtractions=subtractions.lessons,
        total_subtractions=subtractions.total,
        older_subtractions=subtractions.older,
        calibration=msgspec.to_builtins(state.calibration),
        labelling=msgspec.to_builtins(state.labelling),
    )


def _write(path: Path, content: bytes) -> None:
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise PerdureError(f"Cannot save to {path}, which is read-only or is not a file.")
    try:
        write_atomically(path, content, keep_previous=True)
    except OSError as error:
        message = f"Could not save {path} ({error.strerror}). It is as it was."
        raise OSError(error.errno, message) from error
    if journal.read(path):
        journal.path_for(path).unlink()


def revert(path: PathLike) -> State:
    """Swap a model file with its previous version, and give what it then holds.

    The changes in its journal count as the last change.
    """
    path = Path(path).expanduser()
    previous = previous_version(path)
    if not (path.exists() or previous.exists()):
        tensor_file.require_file(path)
    with locked(path):
        _fold_any_journal(path)
        if not previous.is_file():
            raise PerdureError(f"{path} has no previous version to go back to ({previous.name}).")
        restored = load(previous)
        _write(path, previous.read_bytes())
    return restored


def load(path: PathLike, device: str = "cpu", to_predict: bool = False) -> State:
    """`to_predict` leaves unread what only learning needs."""
    return load_with_journal(Path(path).expanduser(), device, to_predict)[0]


def load_with_journal(
    path: Path, device: str = "cpu", to_predict: bool = False
) -> tuple[State, Journal]:
    """The model with its journal's changes made, and where that journal goes on."""
    content = journal.read(path)
    state, checksum = _load_file(path, device, to_predict and not content)
    position, entries = journal.parsed(path, checksum, content)
    for line, entry in enumerate(entries, 2):
        try:
            state = changes.decoded(entry).made(state)
        except (IndexError, ValueError) as error:
            raise journal.damaged(path, line, str(error).rstrip(".")) from error
    return state, position


def _load_file(path: Path, device: str, to_predict: bool) -> tuple[State, str]:
    with tensor_file.opened(path) as file:
        old_tensors = file.tensors() if file.version == 1 else {}
        with _checking(path):
            record = read_record(file.record, file.version, old_tensors)
            settings = stored_settings(record.settings)
        unread = settings.for_learning if to_predict and file.version > 1 else ()
        tensors = file.tensors(unread)
        stored_bytes = file.tensor_bytes() if unread else None

    with _checking(path):
        description = InputDescription.from_json(record.input)
        seed = whole_number("seed", record.settings["seed"], 0, MAX_SEED)
        labels, dropped = record.labels, frozenset(record.dropped)
        check_classes(len(labels), "it")
        counts = dict(zip((label_text(x, "a class") for x in labels), record.counts, strict=True))
        _require(len(counts) == len(labels) and dropped <= counts.keys(), "class names")
        _require(all(count > 0 for count in counts.values()), "counts")
        # One NaN or infinity spoils a sum, which takes no memory to compute.
        with np.errstate(all="ignore"):
            _require(
                all(np.isfinite(part.sum(dtype=float)) for part in tensors.values()), "numbers"
            )
        learner = settings.learner(problem_of(description, seed, device, len(labels)))
        if labels or tensors:  # A model on the teaching page may have no class yet.
            _require(are_alike(labels) and dropped != counts.keys(), "class names")
            learner.load_state(tensors)
        calibration = msgspec.convert(record.calibration, Calibration)
        labelling = msgspec.convert(record.labelling, Labelling)
    state = State(
        learner,
        description,
        labels,
        counts,
        record.examples,
        dropped,
        History(record.lessons, record.total_lessons, record.older_lessons),
        History(record.subtractions, record.total_subtractions, record.older_subtractions),
        calibration,
        labelling,
        stored_bytes,
    )
    return state, file.checksum


@contextmanager
def editing(path: PathLike, may_be_new: bool) -> Iterator[Path]:
    """Hold a model file against other writers."""
    path = Path(path).expanduser()
    if not may_be_new:
        tensor_file.require_file(path)
    with locked(path):
        yield path


@contextmanager
def _checking(path: Path) -> Iterator[None]:
    try:
        yield
    except PerdureError as error:
        raise tensor_file.damaged(path, str(error).rstrip(".")) from error
    except (
        AttributeError,
        KeyError,
        OverflowError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise tensor_file.damaged(path, "its record lacks a value or has a wrong one") from error


def _require(condition: bool, part: str) -> None:
    if not condition:
        raise PerdureError(f"its {part} are not those of a model with its settings")
