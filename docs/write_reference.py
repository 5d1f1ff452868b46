"""Writes reference/api.md from the docstrings of the public API. `make reference` runs it."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from perdure.classifier import Classifier
from perdure.methods import METHODS

PAGE = Path(__file__).parent / "reference" / "api.md"
PACKAGES = ("perdure", "perdure.heads", "perdure.network", "perdure.methods", "perdure.service")
OPENING = """# Reference

The public API is each name below, and the commands with their flags. [The two
promises](../compatibility.md) cover it. This page is generated from the docstrings. The built-in
methods and their settings are in [Heads and methods](../concepts/heads-and-methods.md#methods).
"""
RETURNED = (
    "perdure.data.options:ReadOptions",
    "perdure.analysis.report:LessonReport",
    "perdure.analysis.answers:Answers",
    "perdure.analysis.answers:Answer",
    "perdure.analysis.evaluate:Evaluation",
    "perdure.analysis.compare:Comparison",
    "perdure.analysis.suggest:Suggestions",
    "perdure.analysis.suggest:Suggestion",
    "perdure.analysis.explain:Explanations",
    "perdure.analysis.explain:Explanation",
    "perdure.analysis.explain:Reason",
    "perdure.analysis.explain:Influence",
    "perdure.upgrade:UpgradeReport",
    "perdure.analysis.audit:Audit",
    "perdure.analysis.audit:Suspect",
    "perdure.analysis.audit:Lookalikes",
    "perdure.analysis.calibrate:CalibrationReport",
    "perdure.analysis.summary:Erasure",
    "perdure.analysis.summary:TaughtRow",
    "perdure.store.versions:Version",
    "perdure.learners.gradient:GradientLearner",
    "perdure.bench.metrics:Interval",
)
INTERNAL = {"apply", "around", "holding", "read", "recording", "state_for"}
"""Methods of `Model` that only the service and the commands call."""
SECTIONS = re.compile(r"^(Args|Attributes|Raises|Returns):\n((?:    .*\n?)+)", re.MULTILINE)


def prose(docstring: str) -> str:
    """A docstring as Markdown: its sections become lists, and its examples blocks."""

    def as_list(section: re.Match[str]) -> str:
        entries = re.split(r"\n(?! )", textwrap.dedent(section[2]).strip())
        pairs = (" ".join(entry.split()).partition(": ") for entry in entries)
        return "".join(f"- `{name}`: {text}\n" for name, _, text in pairs)

    text = SECTIONS.sub(as_list, inspect.cleandoc(docstring))
    return re.sub(
        r"^>>> (?:.+\n?)+", lambda found: f"```pycon\n{found[0].strip()}\n```\n", text, flags=re.M
    ).strip()


def call(name: str, thing: Any) -> str:
    """How it is called: the arguments and their defaults."""
    if inspect.isclass(thing) and issubclass(thing, BaseException):
        return name
    made = {f.name: f.default_factory for f in fields(thing)} if is_dataclass(thing) else {}
    shown = []
    for one in inspect.signature(thing).parameters.values():
        default = one.default if made.get(one.name, MISSING) is MISSING else ...
        if default is not one.empty and not isinstance(default, str | float | int | tuple | None):
            default = ...
        if one.name not in ("self", "cls") and not one.name.startswith("_"):
            shown.append(one.replace(annotation=one.empty, default=default))
    return f"{name}{inspect.Signature(shown)}".replace("Ellipsis", "...")


def members(kind: type, described: set[object]) -> Iterator[tuple[str, str]]:
    """The documented public members, less those that it shares with a class described before."""
    inherited = {name for base in kind.__mro__[1:] if base in described for name in dir(base)}
    owners = [base for base in kind.__mro__ if base.__module__.startswith("perdure")]
    for name in dict.fromkeys(name for base in owners for name in vars(base)):
        member = inspect.getattr_static(kind, name)
        getter = getattr(member, "fget", None) or getattr(member, "func", None)
        function = getter or getattr(kind, name, None)
        is_ours = inspect.isroutine(function) and str(function.__module__).startswith("perdure")
        is_internal = name.startswith("_") or (issubclass(kind, Classifier) and name in INTERNAL)
        if is_ours and function.__doc__ and not (is_internal or name in inherited):
            yield name if getter else call(name, function), function.__doc__


def entry(title: str, thing: Any, described: set[object]) -> str:
    if not (inspect.isclass(thing) or inspect.isfunction(thing)):
        return ""
    if not thing.__doc__ or thing.__doc__.startswith(f"{thing.__name__}("):
        raise ValueError(f"{title} is public, and needs a docstring.")
    usage = textwrap.fill(call(thing.__name__, thing), 100, subsequent_indent="    ")
    parts = [f"### {title}", f"```text\n{usage}\n```", prose(thing.__doc__)]
    if inspect.isclass(thing):
        listed = dict(members(thing, described))
        own = {name: doc for name, doc in listed.items() if (name, doc) not in described}
        parts += [f"**`{name}`**: {prose(doc)}" for name, doc in own.items()]
        if shared := [f"`{name.partition('(')[0]}`" for name in listed if name not in own]:
            parts.append(f"As described above: {', '.join(shared)}.")
        described.update(own.items())
    described.add(thing)
    return "\n\n".join(parts) + "\n"


def reference() -> str:
    parts, described = [OPENING], set[object]()
    for package in map(import_module, PACKAGES):
        parts.append(f"## {package.__name__}\n")
        named = {name: getattr(package, name) for name in sorted(package.__all__, key=str.lower)}
        parts.append(textwrap.fill(", ".join(f"`{name}`" for name in named), 100) + "\n")
        for name, thing in named.items():
            if thing in list(METHODS.values()):  # Their own page has each one's settings.
                continue
            if not (callable(thing) and thing in described):
                parts.append(entry(name, thing, described))
    parts.append("## What they take and return\n")
    parts += [entry(name.partition(":")[2], resolve_name(name), described) for name in RETURNED]
    return "\n".join(filter(None, parts))


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
