"""The words for a table's rows: what they share is said once, and what differs tells them apart."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from itertools import permutations
from typing import Any

from perdure.bench.report.summary import NOT_SETTINGS, Row, known_method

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
    "adapt": "none",
    "short_batch": "mean",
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


def method_title(row: Row) -> str:
    """What its study calls the row's method, or else perdure."""
    method = known_method(row.method)
    if method and row.tuned:  # A chosen value must not rename the row from one cell to the next.
        usual: Any = {one.name: one.default for one in fields(method) if one.name in row.tuned}
        method = replace(method, **usual)
    title = row.name or (method.title if method else row.method_name)
    return f"{title} (older code)".strip() if row.is_outdated else title


def method_settings(row: Row) -> dict[str, str]:
    """All of the row's method's settings, also those at their defaults."""
    if method := known_method(row.method):
        values = {one.name: getattr(method, one.name) for one in fields(method) if one.name != "lr"}
    else:
        stored = row.result.settings.get("method_settings", {}) if row.result else {}
        values = {name: text.strip("'") for name, text in stored.items()}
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
        """The settings in which a row differs from others of its method, but for its budget."""
        alike = [
            own for own, one in zip(self.own, self.titles, strict=True) if one == self.titles[at]
        ]
        mine = dict(self.own[at])
        if mine.get("memory") == self.rows[at].kept:
            del mine["memory"]
        return {k: v for k, v in mine.items() if any(other.get(k) != v for other in alike)}

    def family(self, at: int) -> str:
        """The head or the method or both, whichever differ."""
        head = self.rows[at].head if self.names_heads else ""
        is_said = self.methods_differ or not head or self.rows[at].name
        title = self.titles[at] if is_said else ""
        return ", ".join(filter(None, [head, title]))

    def labels(
        self, without: Collection[str] = (), places: Sequence[Hashable] | None = None
    ) -> list[str]:
        """Each row's name, with the fewest words that tell it from the others in its place.

        Values that a search chose are left to the appendix, and so are the settings `without`.
        """
        rows, families = self.rows, [self.family(at) for at in range(len(self.rows))]
        places = places or [0] * len(rows)
        has_sizes = "memory" not in without and len({row.kept for row in rows} - {"0", "all"}) > 1
        parts = []
        for row, general in zip(rows, self.general, strict=True):
            own = {k: v for k, v in general.items() if k not in row.tuned} | row.pinned
            parts.append({k: v for k, v in own.items() if k not in without})
        # A method's variants are named alike in every place, also where only one of them ran.
        needed: dict[str, set[str]] = {family: set() for family in families}
        for one, other in permutations(range(len(rows)), 2):
            if families[one] == families[other]:
                meet = places[one] == places[other] and not (
                    has_sizes and rows[one].kept != rows[other].kept
                )
                names = parts[one] if meet else rows[one].pinned
                needed[families[one]] |= {
                    k for k in names if parts[one].get(k) != parts[other].get(k)
                }
        labels = []
        for row, family, own in zip(rows, families, parts, strict=True):
            size = {"memory": row.kept} if has_sizes and row.kept not in ("0", "all") else {}
            detail = listed(size | {k: v for k, v in own.items() if k in needed[family]})
            labels.append(f"{family} ({detail})" if detail else family)
        twins = list(zip(labels, places, strict=True))
        for at, twin in enumerate(twins):
            if twins.count(twin) > 1:  # Such as a setting that is pinned at its default.
                own = {k: v for k, v in self.own_differences(at).items() if k not in rows[at].tuned}
                labels[at] += f" ({listed(own) or twins[: at + 1].count(twin)})"
        return labels


def listed(settings: Mapping[str, str]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in settings.items())
