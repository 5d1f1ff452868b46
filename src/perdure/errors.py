"""The errors and warnings that are meant for users."""

import difflib
import importlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

_EXTRAS = {
    "plots": ("matplotlib",),
    "research": ("torch", "cloudpickle", "onnxscript", "pooch"),
    "text": ("sentence_transformers",),
    "vision": ("timm", "transformers", "peft"),
    "serve": ("fastapi", "httpx", "uvicorn", "prometheus_client"),
    "teacher": ("openai",),
    "frames": ("pandas",),
    "cluster": ("dask", "distributed"),
}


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


@contextmanager
def naming_extras(extra: str | None = None) -> Iterator[None]:
    """Turn a missing optional dependency into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if not (extra := extra or next((e for e in _EXTRAS if module in _EXTRAS[e]), None)):
            raise
        raise PerdureError(
            f"This needs the '{extra}' extra ({module} is not installed). "
            f'In your clone of perdure, run: pip install ".[{extra}]"'
        ) from error


def import_extra(module: str, extra: str) -> ModuleType:
    with naming_extras(extra):
        return importlib.import_module(module)


def listed(names: Sequence[object], total: int | None = None, shown: int = 5) -> str:
    """The first few of `total` names, and how many more there are."""
    more = (len(names) if total is None else total) - min(len(names), shown)
    return ", ".join(map(str, names[:shown])) + (f" and {more:,} more" if more else "")
