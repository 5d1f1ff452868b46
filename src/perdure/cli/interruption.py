"""Ctrl-C during a command that changes a model."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from perdure.cli.terminal import say


@contextmanager
def interruptible(model: Path) -> Iterator[Callable[[], None]]:
    """Yield `commit`, to call just before saving. Ctrl-C works until then, and not after.

    So the message that the model is unchanged is always true. The key press is also noted, since
    libraries may swallow a KeyboardInterrupt or turn it into an error of their own.
    """
    pressed = False

    def on_press(*_: object) -> None:
        nonlocal pressed
        pressed = True
        raise KeyboardInterrupt

    def commit() -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if pressed:
            raise KeyboardInterrupt

    usual = signal.signal(signal.SIGINT, on_press)
    try:
        yield commit
    except BaseException:
        if not pressed:
            raise
        say(f"Interrupted. {model} is as it was.")
        raise typer.Exit(130) from None
    finally:
        signal.signal(signal.SIGINT, usual)
