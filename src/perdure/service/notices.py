"""Warnings as part of an answer. `warnings.catch_warnings` would mix up the threads' warnings."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from perdure.errors import PerdureWarning

_collected: ContextVar[list[str] | None] = ContextVar("notices", default=None)


@dataclass(frozen=True)
class _Collector:
    show_others: Callable[..., None]

    def __call__(self, message: Warning | str, *details: Any, **more: Any) -> None:
        collected = _collected.get()
        if collected is not None and isinstance(message, PerdureWarning):
            collected.append(str(message))
        else:
            self.show_others(message, *details, **more)


@contextmanager
def noticing() -> Iterator[list[str]]:
    """Yield a list that takes this thread's `PerdureWarning`s, in place of their being shown."""
    if not isinstance(warnings.showwarning, _Collector):
        warnings.showwarning = _Collector(warnings.showwarning)
        warnings.simplefilter("always", PerdureWarning, append=True)
    notices: list[str] = []
    before = _collected.set(notices)
    try:
        yield notices
    finally:
        _collected.reset(before)


def without_flags(message: str) -> str:
    """A message for a client, who has a request's fields and none of the commands' flags."""
    message = re.sub(r" \(--(pool|force)\)", r' (with "\1": true)', message)
    first, *advice = re.split(r"(?<=[.?])\s+(?=[A-Z-])", message)
    kept = [sentence for sentence in advice if not re.search(r"(^|[ (])--[a-z]", sentence)]
    return " ".join([re.sub(r" \([^()]*(?<=[ (])--[a-z][^()]*\)", "", first), *kept])
