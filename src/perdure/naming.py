"""Names with settings, such as `er:memory=500`, for methods, learners and optimisers alike."""

from dataclasses import fields
from typing import Any, get_args, get_type_hints

from perdure.errors import PerdureError, unknown


def spelled(name: str, settings: Any) -> str:
    """`name`, and the fields of the dataclass `settings` that are not at their defaults."""
    changed = [
        f"{field.name}={_as_text(getattr(settings, field.name))}"
        for field in fields(settings)
        if getattr(settings, field.name) != field.default
    ]
    return f"{name}:{','.join(changed)}" if changed else name


def read_settings(name: str, kind: type, listed: str) -> dict[str, Any]:
    """Values for the dataclass `kind`, from text such as `memory=500,policy=reservoir`."""
    defaults = {field.name: field.default for field in fields(kind)}
    settings = {}
    for pair in listed.split(",") if listed.strip() else ():
        key, _, text = (part.strip() for part in pair.partition("="))
        if key not in defaults:
            raise unknown(f"setting of {name}", key, defaults or ["(it has none)"])
        like = defaults[key]
        if like is None:  # Only the annotation tells what an optional setting holds.
            allowed = get_args(get_type_hints(kind)[key])
            like = next((one for one in (False, 1.5, 1) if type(one) in allowed), "")
        settings[key] = _read_like(like, text, f"{name}: {key}")
    return settings


def _as_text(value: object) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _read_like(default: object, text: str, setting: str) -> object:
    try:
        if isinstance(default, bool):
            return bool(("false", "true").index(text.lower()))
        return type(default)(text) if isinstance(default, int | float) else text
    except ValueError:
        raise PerdureError(f"{setting} must be a value like {default}, not {text!r}.") from None
