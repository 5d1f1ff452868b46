"""The `perdure` command. Commands import PyTorch only when they run, so `--help` is instant."""

import io
import sys
import warnings

import typer

from perdure.cli import demo, research, teaching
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


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    say(f"Warning: {message}")


def main() -> None:
    """Run a command, and turn a user's mistake into one plain message."""
    warnings.showwarning = _show_warning
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack ± or a label's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (PerdureError, OSError) as error:
        say(f"Error: {error}")
        sys.exit(1)
