"""Printing: results go to standard output, and everything else to standard error."""

import sys
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

PIPED_WIDTH = 400


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    """Tell the user something that is not a result."""
    print(printable(message), file=sys.stderr)


def print_table(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    names: int = 1,
    bold: Container[tuple[int, int]] = (),
) -> None:
    """Print a table whose first `names` columns are text and whose others are figures.

    `bold` holds the row and the column of each cell to stress.
    """
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, title in enumerate(header):
        justify = "left" if position < names else "right"
        table.add_column(Text(printable(title)), justify=justify, overflow="fold")  # type: ignore[arg-type]
    for n, row in enumerate(rows):
        cells = (Text(printable(c), "bold" * ((n, m) in bold)) for m, c in enumerate(row))
        table.add_row(*cells)
    Console(width=None if sys.stdout.isatty() else PIPED_WIDTH).print(table)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float, float], None]]:
    """Yield `report(activity, done, total)`, which draws a bar with the time left."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=3600,
        disable=not console.is_terminal,
    ) as bars:
        shown = {}
        logged: dict[str, int] = {}

        def report(activity: str, done: float, total: float) -> None:
            if activity not in shown:
                shown[activity] = bars.add_task(printable(activity).replace("[", "("))
            bar = shown[activity]
            bars.update(bar, completed=done, total=total, visible=done < total)
            # A log gets a line per tenth of the work, once the work has proved slow.
            status = bars.tasks[bar]
            tenth = int(status.percentage // 10)
            if bars.disable and (status.elapsed or 0) > 5 and logged.get(activity, 0) < tenth < 10:
                logged[activity] = tenth
                left = (status.elapsed or 0) * (total - done) / done
                say(f"{activity}: {status.percentage:.0f}%, about {left:.0f} s left")

        yield report
