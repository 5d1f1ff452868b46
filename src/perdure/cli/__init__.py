"""The `perdure` command. Commands import PyTorch only when they run, so `--help` is instant."""

import functools
import io
import sys
import warnings

import typer

from perdure.cli import demo, export, research, review, serve, teaching
from perdure.cli.terminal import say
from perdure.errors import PerdureError

app = typer.Typer(
    help="Classifiers that keep learning without forgetting.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(demo.app)
app.add_typer(research.app)
app.add_typer(teaching.app)
app.add_typer(review.app)
app.add_typer(serve.app)
app.add_typer(export.app)


def main() -> None:
    """Run a command, and turn a user's mistake into one plain message."""
    say_once = functools.cache(say)  # A command may read its data more than once.
    warnings.showwarning = lambda message, *_, **__: say_once(f"Warning: {message}")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack ± or a label's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (PerdureError, OSError) as error:
        say(f"Error: {error}")
        sys.exit(1)
