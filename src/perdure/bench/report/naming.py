"""The words for a table's rows: what they share is said once, and what differs tells them apart."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from functools import lru_cache
from typing import Any

from perdure.bench.report.summary import NOT_SETTINGS, Row
from perdure.errors import PerdureError
from perdure.methods import Method, make_method

_PROTOCOLS = {name: f"{name}-incremental" for name in ("class", "domain", "task")}
_COMPETING = {True: "the task's own", "seen": "all seen", False: "all"}

# A column's title, and how a caption says the setting. Any other is said by its own name.
WORDS = {
    "lr": ("Rate", "learning rate {}"),
    "scenario": ("Scenario", "{}"),
    "data": ("Data", "data {}"),
    "protocol": ("Protocol", "{}"),
    "task_id": ("Task id", "task id {}"),
    "masking": ("Competing", "{} outputs compete in training"),
    "tasks": ("Tasks", "tasks {}"),
    "examples": ("Examples", "examples per task {}"),
    "first_examples": ("First examples", "examples in task 1 {}"),
    "epochs": ("Epochs", "epochs {}"),
    "first_epochs": ("First epochs", "epochs in task 1 {}"),
    "steps": ("Steps", "steps per task {}"),
    "eval_rows": ("Tested every", "tested every {} rows"),
    "optimizer": ("Optimiser", "optimiser {}"),
    "hidden": ("Width", "width {}"),
    "lwn": ("LWN", "LWN on {}"),
    "code": ("Code", "own code {}"),
    "seeds": ("Seeds", "seeds {}"),
}
# What a network's result means by leaving a setting out.
_USUAL = {"optimizer": "sgd", "schedule": "constant"}
_USUAL_IF_OTHERS_DIFFER = {
    "optimizer_state": "keep",
    "backbone": "none",
    "augment": False,
    "init": "glorot",
    "dropout": 0,
}


def title_of(setting: str) -> str:
    return WORDS[setting][0] if setting in WORDS else setting.replace("_", " ").capitalize()


def phrases(settings: Mapping[str, str]) -> str:
    """As in "learning rate 0.1, batch size 10"."""
    forms = {name: WORDS.get(name, ("", name.replace("_", " ") + " {}"))[1] for name in settings}
    return ", ".join(forms[name].format(value) for name, value in settings.items())


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


@lru_cache(256)
def _known(method: str) -> Method | None:
    try:
        return make_method(method, imports=False) if method else None
    except PerdureError:  # A user's own, whose code may not be here.
        return None


def method_of(row: Row) -> Method | None:
    return _known(row.method)


def method_title(row: Row) -> str:
    method = method_of(row)
    return method.title if method else row.method.partition(":")[0]


def method_settings(row: Row) -> dict[str, str]:
    """All of the row's method's settings, also those at their defaults."""
    if method := method_of(row):
        values = {one.name: getattr(method, one.name) for one in fields(method) if one.name != "lr"}
    else:
        stored = row.result.settings.get("method_settings", {}) if row.result else {}
        values = {name: text.strip("'") for name, text in stored.items() if name != "(code)"}
    own = {name: _text(value) for name, value in values.items() if value is not None}
    if own.get("policy") == "per-task" and "memory" in own:
        own["memory"] += " per task"
        del own["policy"]
    return own


def general_settings(row: Row) -> dict[str, str]:
    """The settings of the stream, the head and the training, less those that have no effect."""
    given = {k: v for k, v in row.about.items() if k not in NOT_SETTINGS and v not in (None, "")}
    if given.get("lr"):
        given |= {name: value for name, value in _USUAL.items() if name not in given}
    is_split = "classes_per_task" in given
    unused = {
        "noise": not given.get("noise"),
        "class_order": not is_split,
        "masking": given.get("protocol") == "domain" or not given.get("lr"),
        "first_examples": given.get("first_examples") == given.get("examples"),
        "first_epochs": given.get("first_epochs") == given.get("epochs"),
        "epochs": "steps" in given,
        "eval_every": "eval_rows" in given,
        "gate_source": not row.head.startswith(("hcn", "mhc")),
        "lwn": "+lwn" not in row.head,
    }
    spelled: dict[str, Callable[[Any], object]] = {
        "protocol": lambda value: _PROTOCOLS.get(value, value),
        "task_id": lambda value: "given" if value else "not given",
        "masking": lambda value: _COMPETING.get(value, value),
    }
    said = {
        name: _text(spelled[name](value) if name in spelled else value)
        for name, value in given.items()
        if not unused.get(name) and (name != "task_id" or "protocol" in given)
    }
    return said | {"seeds": _seeds(row.seeds)}


def _seeds(seeds: Sequence[int]) -> str:
    is_run = len(seeds) > 1 and list(seeds) == list(range(seeds[0], seeds[-1] + 1))
    return f"{seeds[0]} to {seeds[-1]}" if is_run else _text(seeds)


def differing(settings: Iterable[Mapping[str, str]]) -> list[str]:
    """The names that have more than one value, among those that have them at all."""
    values: dict[str, set[str]] = {}
    for one in settings:
        for name, value in one.items():
            values.setdefault(name, set()).add(value)
    return [name for name, found in values.items() if len(found) > 1]


class Names:
    """The settings of some rows in words, by each row's position.

    Attributes:
        general, own: each row's settings, and those of its method.
        titles: each row's method, as tables call it.
    """

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        self.general = [general_settings(row) for row in rows]
        self.own = [method_settings(row) for row in rows]
        self.titles = [method_title(row) for row in rows]
        for name, usual in (_USUAL_IF_OTHERS_DIFFER | {"noise": 0}).items():
            if any(name in one for one in self.general):
                for one in self.general:
                    if name == "noise" or "lr" in one:
                        one.setdefault(name, _text(usual))
        self.memories = [own.get("memory", "") for own in self.own]
        self.methods_differ = len(set(self.titles) - {""}) > 1
        heads = {row.head for row in rows}
        self.names_heads = len(heads) > 1 or not (self.methods_differ or differing(self.own))

    def shared(self) -> str:
        """Sentences with every setting that no column needs to show."""
        varied = differing(self.general)
        common = {k: v for one in self.general for k, v in one.items() if k not in varied}
        head = {} if self.names_heads else {"head": self.rows[0].head}
        opening = phrases(common | head)
        sentences = [opening[0].upper() + opening[1:]] if opening else []
        for title in filter(None, dict.fromkeys(self.titles)):
            alike = [own for own, one in zip(self.own, self.titles, strict=True) if one == title]
            fixed = {k: v for k, v in alike[0].items() if all(o.get(k) == v for o in alike)}
            if fixed:
                sentences.append(f"{title}: {listed(fixed)}")
            elif not self.methods_differ:
                sentences.append(f"Method: {title}")
        return ". ".join(sentences) + "."

    def own_differences(self, at: int) -> dict[str, str]:
        """The settings in which a row differs from others of its method, but for its memory."""
        alike = [
            own for own, one in zip(self.own, self.titles, strict=True) if one == self.titles[at]
        ]
        mine = self.own[at].items()
        return {k: v for k, v in mine if k != "memory" and any(o.get(k) != v for o in alike)}

    def particular(self, at: int) -> dict[str, str]:
        """All that `shared` leaves unsaid about a row, but for its names and its memory."""
        varied = differing(self.general)
        return {k: v for k, v in self.general[at].items() if k in varied} | self.own_differences(at)

    def family(self, at: int) -> str:
        """The head or the method or both, whichever differ."""
        head = self.rows[at].head if self.names_heads else ""
        title = self.titles[at] if self.methods_differ or not head else ""
        return ", ".join(filter(None, [head, title]))

    def labels(self, without: str = "") -> list[str]:
        """For each row, the fewest words that tell it from the others, but for one setting."""
        places = [(self.family(at), memory) for at, memory in enumerate(self.memories)]
        parts = [self.particular(at) for at in range(len(self.rows))]
        has_sizes = len(set(self.memories) - {""}) > 1 and without != "memory"
        labels = []
        for (family, memory), own in zip(places, parts, strict=True):
            twins = [one for one, at in zip(parts, places, strict=True) if at == (family, memory)]
            needed = {
                name: value
                for name, value in own.items()
                if name != without and any(twin.get(name) != value for twin in twins)
            }
            detail = listed(({"memory": memory} if has_sizes and memory else {}) | needed)
            labels.append(f"{family} ({detail})" if detail else family)
        return labels


def listed(settings: Mapping[str, str]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in settings.items())
