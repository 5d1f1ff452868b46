"""The files of a result folder: their schemas, and the envelope that each is kept in.

A field's default never changes, since a file that lacks the field is read with it. Format 2 added
the fields with defaults in `Run`, `Group.tuned` and `Group.asked`, and new values of `evaluation`
and of the settings. A file of format 1 is therefore a file of format 2 as it stands.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from perdure.errors import PerdureError
from perdure.storage import write_atomically

FORMAT_VERSION = 2
REQUIRED_SETTINGS = frozenset(
    {"data", "data_fingerprint", "scenario", "protocol", "task_id", "tasks", "classes_per_task"}
    | {"noise", "masking", "head", "method", "lr"}
)

Name = Annotated[str, msgspec.Meta(pattern=r"^[\w-]+$")]
"""Text that becomes part of a file's name."""


def key_of(content: object) -> str:
    """A short hash of plain data."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Run:
    """What some seeds of one setting gave. It is saved whole or not at all.

    Attributes:
        accuracy: percent [seeds, tasks + 1, tasks], with None where there is no figure.
        anytime: percent [seeds, points], with a point after every `eval_rows` of the settings.
        class_order: the labels [seeds, classes], in the order of the outputs.
    """

    key: Name
    settings: dict[str, Any]
    seeds: list[int]
    evaluation: Name
    accuracy: list[list[list[float | None]]]
    state_bytes: int
    warnings: list[str]
    provenance: dict[str, Any]
    anytime: list[list[float | None]] = field(default_factory=list)
    class_order: list[list[int | str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        seeds, tasks = len(self.seeds), self.settings.get("tasks")
        shapes = {(len(matrix) - 1, len(row)) for matrix in self.accuracy for row in matrix}
        if (
            not self.settings.keys() >= REQUIRED_SETTINGS
            or shapes != {(tasks, tasks)}
            or len(self.accuracy) != seeds
            or not {len(self.anytime), len(self.class_order)} <= {0, seeds}
        ):
            raise ValueError("The figures do not fit the settings.")


@dataclass(frozen=True)
class Group:
    """The settings of one experiment, by key. Groups with the same title make one table.

    Attributes:
        baseline: the head or the method that the others are paired with. The default is the first.
        published: the figures that others have published, by key and then by metric.
        notes: each substitution or shortcut that a reader must know of.
        is_search: whether it only served to choose a setting, and so was allowed to diverge.
        tuned: the values that a search chose, by key and then by setting.
        asked: the head and method that each key was tuned for, as the study wrote them.
    """

    title: str
    data: str
    keys: list[Name]
    seeds: Annotated[list[int], msgspec.Meta(min_length=1)]
    baseline: str | None = None
    published: dict[str, dict[str, float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    is_search: bool = False
    tuned: dict[str, dict[str, Any]] = field(default_factory=dict)
    asked: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Trace:
    """What a diagnostic found for one head.

    Attributes:
        by_seed: its figures by name, each with a value for every seed from 0.
        curves: the arrays that its plot shows, by name.
        key: a hash of all that decides the outcome.
    """

    head: str
    by_seed: dict[str, list[float]]
    curves: dict[str, Any]
    published: dict[str, float]
    key: str


@dataclass(frozen=True)
class Section:
    """One table or figure: the runs on one stream, or one preset of `perdure reproduce`.

    Attributes:
        notes: what a reader must know, beside the groups' own notes.
        figure: the kind of figure that the section calls for, if any.
    """

    name: Name
    title: str
    groups: list[Group] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    figure: str | None = None
    position: int = 0

    @property
    def all_notes(self) -> list[str]:
        of_groups = [note for group in self.groups for note in group.notes]
        return list(dict.fromkeys(of_groups + self.notes))


@dataclass(frozen=True)
class _Envelope:
    format: int
    checksum: str = ""
    content: Any = None


Stored = TypeVar("Stored", Run, Section)


def write(path: Path, stored: Run | Section) -> None:
    content = asdict(stored)
    document = vars(_Envelope(FORMAT_VERSION, key_of(content), content))
    write_atomically(path, json.dumps(document, separators=(",", ":")).encode())


def read(path: Path, kind: type[Stored]) -> Stored | None:
    """What a file holds, or None if it is cut or damaged, so that it is made again."""
    try:
        envelope = msgspec.convert(json.loads(path.read_bytes()), _Envelope)
        if envelope.format <= FORMAT_VERSION:
            is_sound = envelope.checksum == key_of(envelope.content)
            return msgspec.convert(envelope.content, kind) if is_sound else None
    except (ValueError, RecursionError, msgspec.ValidationError):
        return None
    raise PerdureError(f"{path} was written by a newer perdure. Upgrade to open it.")
