"""How long work tells its caller where it stands."""

from collections.abc import Callable

Progress = Callable[[str, float, float], None]
"""Called as `progress(activity, done, total)`."""


def silent(activity: str, done: float, total: float) -> None:
    """The default: report nothing."""
