"""The `perdure` command. Commands import PyTorch only when they run, so `--help` is instant."""

import functools
import io
import sys
import warnings
from typing import Annotated

import typer

import perdure
from perdure.cli import demo, export, research, review, serve, teaching, upgrade
from perdure.cli.terminal import say
from perdure.errors import PerdureError, naming_extras

app = typer.Typer(
    help="Classifiers that keep learning without forgetting.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(demo.app)
app.add_typer(research.app)
app.add_typer(teaching.app)
app.add_typer(upgrade.app)
app.add_typer(review.app)
app.add_typer(serve.app)
app.add_typer(export.app)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"perdure {perdure.__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run a command, and turn a user's mistake into one plain message."""
    say_once = functools.cache(say)  # A command may read its data more than once.
    warnings.showwarning = lambda message, *_, **__: say_once(f"Warning: {message}")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack ± or a label's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with naming_extras():
            app()
    except (PerdureError, OSError) as error:
        say(f"Error: {error}")
        sys.exit(1)
