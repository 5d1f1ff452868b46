"""A state to the bytes of a model file and back, as docs/reference/model-files.md lays out.

It is a safetensors file with a version and checksums. A checksum only catches accidents, since
anyone can compute one. So every value is checked too, and the learner checks its own tensors.
"""

import hashlib
import json
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from perdure.core.calibration import Calibration
from perdure.core.record import Entries, Labels, Record
from perdure.core.state import (
    MAX_SEED,
    Count,
    HistoryEntry,
    Label,
    OldLesson,
    Place,
    State,
    are_alike,
    problem_of,
)
from perdure.data.description import InputDescription
from perdure.data.labels import label_text
from perdure.data.limits import check_classes
from perdure.errors import PerdureError
from perdure.learners.base import whole_number
from perdure.learners.registry import stored_settings
from perdure.storage import previous_version

FORMAT = "perdure"
VERSION = 3
MAX_HEADER_BYTES = 100_000_000
"""The limit of safetensors."""
_WRONG_VALUE = (LookupError, RecursionError, TypeError, ValueError)

Notes = Mapping[str, Mapping[str, Any]]
"""What a service keeps with a model but is no part of it, by topic: receipts, skipped items."""


class Header(msgspec.Struct, frozen=True, kw_only=True):
    """What a file holds beside its tensors. The fields are those of `State`, but for these.

    A field that a file lacks is read with its default, so no default here may ever change.

    Attributes:
        settings: the learner's own `stored()`, and the `seed`.
        row_labels: `Record.labels`.
        folded: the id of the journal whose first entries it holds, and their number.
    """

    settings: dict[str, Any]
    input: dict[str, Any]
    labels: tuple[Label, ...]
    counts: tuple[Count, ...]
    examples: Count
    dropped: tuple[str, ...] = ()
    aliases: dict[str, str] = {}
    descriptions: dict[str, str] = {}
    described: dict[str, str] = {}
    uses_names: bool = True
    pool: Place = 0
    row_labels: tuple[Labels, ...] = Record().labels
    old_lessons: tuple[OldLesson, ...] = ()
    calibration: Calibration = Calibration()
    notes: dict[str, dict[str, Any]] = {}
    folded: tuple[str, Place] = ("", 0)


_AS_IN_STATE = (
    *("labels", "examples", "aliases", "descriptions", "described"),
    *("uses_names", "pool", "old_lessons", "calibration"),
)


def serialised(state: State, notes: Notes, folded: tuple[str, int] = ("", 0)) -> bytes:
    state.require_whole()
    record = state.record.pruned()
    header = Header(
        settings=state.settings.stored() | {"seed": state.seed},
        input=state.description.to_json(),
        counts=tuple(state.counts.values()),
        dropped=tuple(sorted(state.dropped)),
        row_labels=record.labels,
        notes={topic: dict(x) for topic, x in notes.items() if x and not topic.startswith("_")},
        folded=folded,
        **{name: getattr(state, name) for name in _AS_IN_STATE},
    )
    tensors = state.learner.state() if state.labels else {}
    tensors |= {f"record.{name}": _narrowed(x) for name, x in record.entries._asdict().items()}
    tensors["history"] = np.frombuffer(msgspec.json.encode(state.history), np.uint8)
    # A folder's name can hold bytes that are not UTF-8, which only `json` can write.
    return packed(json.dumps(msgspec.to_builtins(header)), tensors)


def _narrowed(column: np.ndarray) -> np.ndarray:
    """In the smallest type that holds its values. Most weights are 1, and most places are small."""
    if column.min(initial=0) < 0 or column.max(initial=0) >= 2**32 or (column % 1).any():
        return column
    return column.astype(np.min_scalar_type(int(column.max(initial=0))))


def packed(header: str, tensors: Mapping[str, np.ndarray]) -> bytes:
    plain = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    # One checksum for each tensor, so that a reader can leave some out.
    each = json.dumps({name: checksum("", {name: plain[name]}) for name in sorted(plain)})
    metadata = {"format": FORMAT, "version": str(VERSION), "model": header, "tensors": each}
    metadata["checksum"] = checksum(metadata["version"] + header + each, {})
    try:
        return safetensors.numpy.save(plain, metadata)
    except safetensors.SafetensorError as error:  # Its labels alone would pass the header's limit.
        raise PerdureError(f"The model cannot be saved ({error}).") from error


def checksum(text: str, tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"\n{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(tensor.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


class ModelFile:
    """An open file of any format. Whatever it gives has been checked.

    Attributes:
        format: its version.
        checksum: of all that it holds.
    """

    def __init__(self, path: Path, file: Any) -> None:
        self._path, self._file, metadata = path, file, file.metadata()
        self.format, self.checksum = _format(path, metadata), str(metadata["checksum"])
        self._entries: Entries | None = None
        if self.format == 1:  # It has one checksum for everything.
            whole = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            self._require_intact(checksum(metadata["model"], whole) == self.checksum)
            self._checksums = {name: checksum("", {name: whole[name]}) for name in whole}
        else:
            text = metadata["version"] * (self.format > 2) + metadata["model"] + metadata["tensors"]
            self._require_intact(checksum(text, {}) == self.checksum)
            self._checksums = json.loads(metadata["tensors"])
            self._require_intact(set(self._checksums) == set(file.keys()))
        with self._checking():
            stored = json.loads(metadata["model"])
            if self.format < VERSION:
                from perdure.store.migrate import upgraded_header

                stored, self.history, self._entries = upgraded_header(stored, self._tensor)
            else:
                text = self._tensor("history").tobytes()
                self.history = msgspec.json.decode(text, type=tuple[HistoryEntry, ...])
            self.header = msgspec.convert(stored, Header)

    @property
    def version(self) -> int:
        return self.history[-1].version if self.history else 0

    def state(self, device: str = "cpu", to_predict: bool = False) -> State:
        """`to_predict` leaves unread what only learning needs."""
        header = self.header
        with self._checking():
            settings = stored_settings(header.settings)
            names = [x for x in self._checksums if x != "history" and not x.startswith("record.")]
            unread = settings.for_learning if to_predict and self.format > 1 else ()
            tensors = {name: self._tensor(name) for name in names if name not in unread}
            description = InputDescription.from_json(header.input)
            seed = whole_number("seed", header.settings["seed"], 0, MAX_SEED)
            counts = self._counts()
            # One NaN or infinity spoils a sum, which takes no memory to compute.
            with np.errstate(all="ignore"):
                _require(all(np.isfinite(x.sum(dtype=float)) for x in tensors.values()), "numbers")
            learner = settings.learner(problem_of(description, seed, device, len(counts)))
            if counts or tensors:
                learner.load_state(tensors)
            return State(
                learner,
                description,
                counts=counts,
                dropped=frozenset(header.dropped),
                record=self._record(description.multi_label),
                history=self.history,
                stored_bytes=self._bytes_of(names) if unread else None,
                **{name: getattr(header, name) for name in _AS_IN_STATE},
            )

    def _counts(self) -> dict[str, float]:
        header, dropped = self.header, set(self.header.dropped)
        check_classes(len(header.labels), "it")
        names = [label_text(label, "a class") for label in header.labels]
        counts = dict(zip(names, header.counts, strict=True))
        named = {*dropped, *header.aliases.values(), *header.descriptions, *header.described}
        is_sound = len(counts) == len(names) and are_alike(header.labels) and named <= counts.keys()
        _require(is_sound and (not counts or dropped != counts.keys()), "class names")
        needs_examples = counts.keys() - dropped - header.descriptions.keys()
        _require(all(counts[name] for name in needs_examples), "counts")
        return counts

    def _record(self, multi_label: bool) -> Record:
        entries = self._entries or Entries(
            *(
                self._tensor(f"record.{name}").astype(like.dtype)
                for name, like in Entries()._asdict().items()
            )
        )
        labels, events = self.header.row_labels, len(self.history)
        lessons = [old.lesson for old in self.header.old_lessons]
        lessons += [lesson for event in self.history for lesson in event.extends]
        is_sound = (
            all(column.shape == (entries.key.size,) for column in entries)
            and (entries.key[1:] >= entries.key[:-1]).all()
            and np.isfinite(entries.weight).all()
            and entries.label.all()
            and max(entries.label.max(initial=0), entries.replaced.max(initial=0)) < len(labels)
            and (entries.lesson < events).all()
            and max(lessons, default=-1) < events
            and (multi_label or all(len(one.now) == 1 for one in labels[1:]))
        )
        _require(bool(is_sound), "taught rows")
        return Record(labels, entries)

    def _tensor(self, name: str) -> np.ndarray:
        expected, tensor = self._checksums[name], self._file.get_tensor(name)
        self._require_intact(checksum("", {name: tensor}) == expected)
        return np.asarray(tensor)

    def _bytes_of(self, names: Collection[str]) -> int:
        """From the header alone."""
        parts = [self._file.get_slice(name) for name in names]
        bits = (int(part.get_dtype().lstrip("BFIUOL") or 8) for part in parts)  # As in F64 or BOOL.
        return sum(math.prod(x.get_shape()) * n // 8 for x, n in zip(parts, bits, strict=True))

    def _require_intact(self, is_intact: bool) -> None:
        if not is_intact:
            raise Damaged.at(self._path, "its checksum does not match")

    @contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            yield
        except PerdureError as error:
            if isinstance(error, Damaged) or error.__cause__.__class__ is ModuleNotFoundError:
                raise
            raise Damaged.at(self._path, str(error).rstrip(".")) from error
        except (*_WRONG_VALUE, ArithmeticError, AttributeError, msgspec.DecodeError) as error:
            raise Damaged.at(self._path, "its header lacks a value or has a wrong one") from error


@contextmanager
def opened(path: Path) -> Iterator[ModelFile]:
    """The file stays open throughout, so a save in between cannot mix two versions."""
    require_file(path)
    try:
        with safetensors.safe_open(path, "np") as file:
            yield ModelFile(path, file)
    except PerdureError:
        raise
    except (*_WRONG_VALUE, safetensors.SafetensorError):
        try:
            metadata = json.loads(_json_of(path))["__metadata__"]
        except _WRONG_VALUE:
            metadata = {}
        _format(path, metadata)
        raise Damaged.at(path, "it is cut short, or its header does not fit its content") from None


class Damaged(PerdureError):
    @classmethod
    def at(cls, path: Path, why: str) -> "Damaged":
        way_back = " `perdure revert` restores the version before its last change."
        return cls(f"{path} is damaged: {why}.{way_back * previous_version(path).is_file()}")


def require_file(path: Path) -> None:
    if not path.is_file():
        what = "is not a file" if path.exists() else "does not exist"
        hint = "`perdure learn MODEL DATA` makes one."
        if path.is_dir():
            hint = "If it is a bundle, that only answers. Use the model that it was exported from."
        elif previous_version(path).is_file():
            hint = "`perdure revert` restores its previous version."
        raise PerdureError(f"The model {path} {what}. {hint}")


def is_model(path: Path) -> bool:
    """Whether a file is a model of any format, sound or not."""
    return f'"format":"{FORMAT}"'.encode() in _json_of(path)


def _json_of(path: Path) -> bytes:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return file.read(length) if length <= MAX_HEADER_BYTES else b""


def _format(path: Path, metadata: Any) -> int:
    try:
        kind, version = metadata["format"], int(metadata["version"])
    except (KeyError, OverflowError, TypeError, ValueError):
        kind, version = "", 0
    if kind != FORMAT or version < 1:
        if _json_of(path).startswith(b'{"__metadata__"') and previous_version(path).is_file():
            raise Damaged.at(path, "its header cannot be read")
        raise Damaged(f"{path} is not a perdure model, or its header is damaged.")
    if version > VERSION:
        raise PerdureError(
            f"{path} is in format {version}, which is newer than this perdure reads ({VERSION}). "
            "Upgrade perdure to open it."
        )
    return version


def _require(condition: bool, part: str) -> None:
    if not condition:
        raise PerdureError(f"its {part} are not those of a model with its settings")
