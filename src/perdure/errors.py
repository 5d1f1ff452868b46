"""The errors and warnings that are meant for users."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class PerdureError(ValueError):
    """A mistake that the user can mend. The command line prints it without a traceback."""


class PerdureWarning(UserWarning):
    """Something that the user should know, but that does not stop the work."""


def unknown(kind: str, given: object, choices: Iterable[str]) -> PerdureError:
    """The error for a mistyped name: the nearest match, and every valid choice."""
    valid = list(choices)
    nearest = difflib.get_close_matches(str(given).lower(), valid, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return PerdureError(f"Unknown {kind} {given!r}.{hint} Choose from: {', '.join(valid)}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise PerdureError(
            f"This needs the '{extra}' extra ({error.name} is not installed). "
            f'In your clone of perdure, run: pip install ".[{extra}]"'
        ) from error
