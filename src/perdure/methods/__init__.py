"""Continual-learning methods, and their names."""

from dataclasses import fields
from importlib.metadata import entry_points

from perdure.errors import PerdureError, unknown
from perdure.methods.base import Method
from perdure.methods.er import ER
from perdure.methods.ewc import EWC
from perdure.methods.gem import GEM
from perdure.methods.hat import HAT
from perdure.methods.naive import Joint, Naive

__all__ = ["ER", "EWC", "GEM", "HAT", "METHODS", "Joint", "Method", "Naive", "make_method"]

METHODS: dict[str, type[Method]] = {kind.name: kind for kind in (Naive, EWC, ER, GEM, HAT, Joint)}


def make_method(name: str | Method) -> Method:
    """The method for a name such as `ewc` or `er:memory=500,policy=reservoir`.

    Installed packages add names through the entry-point group `perdure.methods`.

    >>> make_method("ewc:strength=10")
    EWC(strength=10.0, fisher='batch')
    """
    if isinstance(name, Method):
        return name
    kind_name, _, listed = (part.strip() for part in str(name).partition(":"))
    kind = METHODS.get(kind_name.lower()) or _plugged_in(kind_name)
    defaults = {field.name: field.default for field in fields(kind)}
    settings = {}
    for pair in listed.split(",") if listed else ():
        key, _, text = (part.strip() for part in pair.partition("="))
        if key not in defaults:
            raise unknown(f"setting of {kind.name}", key, defaults or ["(it has none)"])
        settings[key] = _read_like(defaults[key], text, f"{kind.name}: {key}")
    return kind(**settings)


def _plugged_in(name: str) -> type[Method]:
    installed = entry_points(group="perdure.methods")
    if name not in installed.names:
        raise unknown("method", name, [*METHODS, *sorted(installed.names)])
    kind: type[Method] = installed[name].load()
    return kind


def _read_like(default: object, text: str, setting: str) -> object:
    try:
        if isinstance(default, bool):
            return bool(("false", "true").index(text.lower()))
        return type(default)(text) if isinstance(default, int | float) else text
    except ValueError:
        raise PerdureError(f"{setting} must be a value like {default}, not {text!r}.") from None
