"""The files of a result folder: their schemas, and the envelope that each is kept in.

A field's default never changes, since a file that lacks the field is read with it. What else an
older format needs is in `_upgraded_run`.
"""

import hashlib
import json
from collections.abc import Sized
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import msgspec

from perdure.errors import PerdureError
from perdure.storage import write_atomically

FORMAT_VERSION = 3
REQUIRED_SETTINGS = frozenset(
    {"data", "data_fingerprint", "scenario", "protocol", "task_id", "tasks", "classes_per_task"}
    | {"noise", "masking", "head", "method", "lr"}
)
_RELEASED_METHODS = frozenset(
    {"naive", "joint", "er", "der", "er-ace", "mir", "gdumb", "icarl", "gem", "agem", "ewc", "si"}
    | {"mas", "l2", "lwf", "hat"}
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
        accuracy: percent [seeds, tasks + 1, tasks], with None where there is no figure. Under
            `plasticity` it has the last task alone.
        anytime: percent [seeds, points], with a point after every `eval_rows` of the settings.
        class_order: the labels [seeds, classes], in the order of the outputs.
        kept: the most examples that a seed held at the end, if that is known.
        sources: a hash of the code of each own method or head, by its name.
        shown, anytime_end: the training rows in all, and the anytime accuracy then, each [seeds].
        test_rows: [seeds, tasks].
        class_accuracy: the final accuracy in percent by label, each [seeds].
        logged: the mean of each logged quantity over each task, by name, [seeds, tasks].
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
    kept: int | None = None
    sources: dict[str, str] = field(default_factory=dict)
    shown: list[int] = field(default_factory=list)
    anytime_end: list[float | None] = field(default_factory=list)
    test_rows: list[list[int]] = field(default_factory=list)
    class_accuracy: dict[str, list[float | None]] = field(default_factory=dict)
    logged: dict[str, list[list[float | None]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        seeds = len(self.seeds)
        tasks = 1 if self.settings.get("scenario") == "plasticity" else self.settings.get("tasks")
        needed: list[Sized] = [self.accuracy, *self.class_accuracy.values(), *self.logged.values()]
        optional: list[Sized] = [self.anytime, self.class_order, self.shown]
        optional += [self.anytime_end, self.test_rows]
        shapes = {(len(matrix) - 1, len(row)) for matrix in self.accuracy for row in matrix}
        if (
            not self.settings.keys() >= REQUIRED_SETTINGS
            or shapes != {(tasks, tasks)}
            or {*map(len, needed)} != {seeds}
            or not {*map(len, optional)} <= {0, seeds}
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
        names: what tables call a key's method, where a study named it.
        time: when it joined its table, in seconds since 1970. The latest code is the current one.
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
    names: dict[str, str] = field(default_factory=dict)
    time: float = 0.0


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


Content = TypeVar("Content", bound=Run | Section)


def write(path: Path, stored: Run | Section) -> None:
    content = asdict(stored)
    document = vars(_Envelope(FORMAT_VERSION, key_of(content), content))
    write_atomically(path, json.dumps(document, separators=(",", ":")).encode())


def read(path: Path, kind: type[Content]) -> Content | None:
    """What a file holds, or None if it is cut or damaged, so that it is made again."""
    try:
        envelope = msgspec.convert(json.loads(path.read_bytes()), _Envelope)
        if envelope.format <= FORMAT_VERSION:
            if envelope.checksum != key_of(envelope.content):
                return None
            stored = msgspec.convert(envelope.content, kind)
            if isinstance(stored, Run) and envelope.format < 3:
                return cast(Content, _upgraded_run(stored))
            return stored
    except (ValueError, RecursionError, msgspec.ValidationError):
        return None
    raise PerdureError(f"{path} was written by a newer perdure. Upgrade to open it.")


def _upgraded_run(run: Run) -> Run:
    """A run of format 1 or 2. Neither measured the examples kept, so its settings must tell."""
    settings, own = dict(run.settings), dict(run.settings.get("method_settings", {}))
    # Format 1 kept the hash of a user's code in the place of these two.
    codes = [own.pop("(code)", None), settings.get("code")]
    if isinstance(settings.get("head_settings"), str):
        codes.append(settings["head_settings"])
        settings["head_settings"] = None
    settings |= {"method_settings": own} if "method_settings" in settings else {}
    method, sources = str(settings["method"]).partition(":")[0], {}
    is_built_in = method in _RELEASED_METHODS
    if code := "".join(filter(None, codes)):
        settings["code"] = code
        is_head = is_built_in or not method
        sources[str(settings["head"]).partition(":")[0] if is_head else method] = code
    kept = 0 if is_built_in or not code else None
    if str(own.get("memory")).isdecimal():
        is_per_task = own.get("policy", "'per-task'" if method == "gem" else "") == "'per-task'"
        kept = int(own["memory"]) * (settings["tasks"] if is_per_task else 1)
    return replace(run, settings=settings, kept=kept, sources=sources)
