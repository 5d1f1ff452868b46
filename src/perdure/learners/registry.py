"""The one factory: from a head's name and any settings to a kind of learner."""

from collections.abc import Mapping
from dataclasses import fields
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from perdure.errors import PerdureError, naming_extras, unknown
from perdure.heads.spec import BODIES, unknown_head
from perdure.learners.base import LearnerSettings
from perdure.naming import read_settings

# By name and not by import, so that only a network waits for PyTorch.
BUILT_IN = {
    "exact": "perdure.learners.closed_form.exact:Exact",
    "ncm": "perdure.learners.closed_form.baselines:NearestMean",
    "lda": "perdure.learners.closed_form.baselines:LDA",
    "fecam": "perdure.learners.closed_form.baselines:FeCAM",
}
_NETWORKS = "perdure.learners.neural.settings:NetworkSettings"
_registered: dict[str, type[LearnerSettings]] = {}

SHARED_KEYWORDS = (
    *("method", "width", "scaling", "hidden", "lr", "batch_size", "epochs"),
    *("optimizer", "schedule"),
)
"""The settings that `Model`, the estimators and `perdure learn` take whatever the learner."""


def register_learner(kind: type[LearnerSettings]) -> type[LearnerSettings]:
    """Make a learner of your own known by its `name` in this process. It also works as a decorator.

    An installed package does the same through the entry-point group `perdure.learners`.
    """
    _registered[kind.name] = kind
    return kind


def learner_settings(head: Any = "exact", **keywords: Any) -> LearnerSettings:
    """The settings of the learner that `head` names.

    Args:
        head: a name with any settings, such as `exact:width=512`; a network, by a name such as
            `mhc:0.7+lwn` or as a module; or a `LearnerSettings`, which is used as it is.
        keywords: settings for any kind of learner. Each takes those that are its fields.

    >>> print(learner_settings("exact", width=512, lr=0.1))
    exact:width=512
    """
    if isinstance(head, LearnerSettings):
        return head
    kind, given = _kind_of(head)
    own = {field.name for field in fields(kind)}
    return kind(**{name: value for name, value in keywords.items() if name in own} | given)


def stored_settings(stored: Mapping[str, Any]) -> LearnerSettings:
    """The reverse of `LearnerSettings.stored`."""
    return _kind_of(str(stored["head"]))[0].from_stored(stored)


def settings_named(head: Any) -> set[str]:
    """The settings that `head` itself sets, as `exact:width=512` does `width`."""
    return set(head.stored() if isinstance(head, LearnerSettings) else _kind_of(head)[1])


def check_keywords(settings: LearnerSettings, keywords: Mapping[str, Any]) -> None:
    """Refuse a keyword that no learner has, and a method for a learner that takes none."""
    own = [field.name for field in fields(settings)]
    valid = list(dict.fromkeys(["head", *SHARED_KEYWORDS, *own, "seed"]))
    for name in keywords:
        if name not in valid:
            raise unknown("setting", name, valid)
    method = str(keywords.get("method", "naive")).strip()
    if "method" not in own and method.lower() != "naive":
        raise PerdureError(
            f"{settings.name} forgets nothing, so it takes no method. {method} goes with a "
            "network, such as the head mhc:0.1+lwn."
        )


def _kind_of(head: Any) -> tuple[type[LearnerSettings], dict[str, Any]]:
    if isinstance(head, str):
        name, _, listed = (part.strip() for part in head.partition(":"))
        if kind := _named(name.lower()):
            return kind, read_settings(kind.name, kind, listed)
        if name.partition("+")[0].strip().lower() not in (one.partition(":")[0] for one in BODIES):
            installed = entry_points(group="perdure.learners").names
            raise unknown_head(head, [*BUILT_IN, *_registered, *sorted(installed)])
    with naming_extras():
        return resolve_name(_NETWORKS), {"head": head}


def _named(name: str) -> type[LearnerSettings] | None:
    kind: type[LearnerSettings] | None = _registered.get(name)
    if not kind and name in BUILT_IN:
        kind = resolve_name(BUILT_IN[name])
    if not kind and name in (installed := entry_points(group="perdure.learners")).names:
        kind = installed[name].load()
    return kind
