"""What the researcher's commands print when they end."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from perdure.cli.terminal import print_table, printable, say
from perdure.errors import PerdureError

if TYPE_CHECKING:
    from perdure.formats.results import Section


def finish(
    out: Path, sections: Sequence["Section"], saved: str, problems: Sequence[str] = ()
) -> None:
    """Print the sections' tables. Then fail if any seed diverged, or there are other problems."""
    from perdure.bench.report.summary import by_benchmark, rows_of
    from perdure.bench.report.tables import table_of
    from perdure.bench.results import ResultFolder
    from perdure.bench.running.jobs import divergence_of

    diverged = []
    for section in sections:
        searches = {group.title for group in section.groups if group.is_search}
        print(printable("\n".join([section.title, *section.all_notes])))
        for benchmark, rows in by_benchmark(rows_of(ResultFolder(out), section)).items():
            table, title = table_of(rows), "" if benchmark == section.title else f"{benchmark}. "
            print(printable(f"\n{title}{table.caption}\n"))
            print_table(table.header, table.rows, table.names, table.best)
            if benchmark not in searches:
                diverged += [row.result for row in rows if row.result and row.diverged]
        print()
    if saved:
        say(saved)
    if problems := [*problems, *map(divergence_of, diverged)]:
        raise PerdureError("\n".join(problems))
