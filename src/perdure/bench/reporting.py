"""Choosing what a report shows, and writing its files."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from perdure.bench.papers.claims import claims_table
from perdure.bench.report import figures
from perdure.bench.report.canvas import Palette, save_figure
from perdure.bench.report.markup import TITLE, Page, markdown_text
from perdure.bench.report.summary import Row, by_benchmark, write_summary
from perdure.bench.report.tables import table_of, tables_of
from perdure.bench.results import ResultFolder, Section
from perdure.errors import PerdureError
from perdure.progress import Progress, silent
from perdure.storage import require_replaceable, write_atomically

_LATEX_OPENING = "% These tables need \\usepackage{booktabs}.\n"


def write_report(results: str | Path, progress: Progress = silent, *, sd: bool = False) -> Path:
    """Write `report.html` into a result folder, and return its path.

    The page needs no other file. Its tables are also written to `tables.md` and `tables.tex`, and
    its figures to `figures/`, as PNG and PDF. With `sd`, the tables' ± is the standard deviation
    over seeds, and not the 95% interval.
    """
    folder = ResultFolder(results)
    if not (sections := folder.sections()):
        raise PerdureError(
            f"{folder.path} holds no finished results. Give the --out folder of `perdure run` or "
            "`perdure reproduce`; if that was interrupted, repeat it first."
        )
    _require_own_report(folder.path)
    rows = write_summary(folder)
    palette = Palette(table for listed in rows.values() for table in by_benchmark(listed).values())
    page, markdown, latex = Page(), [], [_LATEX_OPENING]
    if claims := claims_table([row for listed in rows.values() for row in listed]):
        page.section("claims", "The papers' claims", [n for s in sections for n in s.all_notes])
        page.table(claims)
        markdown += ["## The papers' claims\n", claims.markdown()]
    for done, section in enumerate(sections):
        progress("Drawing", done, len(sections))
        page.section(section.name, section.title, section.all_notes)
        markdown += [f"## {markdown_text(section.title)}\n"]
        markdown += [f"{markdown_text(note)}\n" for note in section.all_notes]
        for benchmark, alike in by_benchmark(rows[section.name]).items():
            is_search = any(one.is_search and one.title == benchmark for one in section.groups)
            if benchmark != section.title:
                page.heading(benchmark)
                markdown.append(f"### {markdown_text(benchmark)}\n")
            for table in [table_of(alike, sd)] if is_search else tables_of(alike, sd):
                page.table(table)
                markdown.append(table.markdown())
                latex.append(table.latex(". ".join(dict.fromkeys([section.title, benchmark]))))
            for kind, figure in _benchmark_figures(section, alike, palette, is_search):
                named = "" if benchmark == section.title else benchmark
                _keep(figure, folder, page, f"{section.name} {named} {kind}")
        if whole := _section_figure(section, rows[section.name], palette):
            _keep(whole, folder, page, section.name)
    write_atomically(folder.path / "tables.tex", "\n".join(latex).encode())
    write_atomically(folder.path / "tables.md", "\n".join(markdown).encode())
    write_atomically(folder.path / "report.html", page.html().encode())
    progress("Drawing", len(sections), len(sections))
    return folder.path / "report.html"


def _keep(figure: Figure, folder: ResultFolder, page: Page, name: str) -> None:
    stem = "-".join(re.findall(r"[a-z0-9]+", name.lower()))
    for suffix in ("png", "pdf"):
        save_figure(figure, folder.path / "figures" / f"{stem}.{suffix}")
    page.picture((folder.path / "figures" / f"{stem}.png").read_bytes(), figure.get_suptitle())


def _require_own_report(folder: Path) -> None:
    def says(text: str) -> Callable[[Path], bool]:
        return lambda path: path.is_file() and text.encode() in path.read_bytes()

    page = folder / "report.html"
    require_replaceable(page, "a perdure report", says(f"<title>{TITLE}</title>"))
    require_replaceable(folder / "tables.tex", "a perdure report", says(_LATEX_OPENING))
    # The Markdown has no mark of its own, and is always written after the LaTeX.
    is_ours = says(_LATEX_OPENING)(folder / "tables.tex") or page.exists()
    require_replaceable(folder / "tables.md", "a perdure report", lambda _: is_ours)


def _benchmark_figures(
    section: Section, rows: Sequence[Row], palette: Palette, is_search: bool
) -> Iterator[tuple[str, Figure]]:
    if is_search:
        yield (
            "rates",
            figures.against_setting(rows[0].benchmark, rows, palette, "lr", "Learning rate"),
        )
    if is_search or section.figure == "noise" or section.traces:
        return
    for kind in ["task1"] if section.figure == "task1" else ["seen", "anytime", "task1"]:
        if any(figures.has_curve(kind, row) for row in rows):
            yield kind, figures.curves(kind, rows, palette)
    if section.figure == "task1":
        return
    if any(row.published for row in rows):
        yield "published", figures.final_accuracies(rows, palette)
    else:
        yield "acc", figures.final_accuracies(rows, palette)
        yield "final", figures.curves("final", rows, palette)
    if over_time := [row for row in rows if figures.has_curve("task1", row)]:
        yield "matrices", figures.heat_maps(over_time)


def _section_figure(section: Section, rows: Sequence[Row], palette: Palette) -> Figure | None:
    title = section.title
    if section.figure == "noise":
        return figures.against_setting(title, rows, palette, "noise", "Share of pixels shuffled")
    if section.figure == "switch":
        return figures.switch_curves(title, section.traces, [*map(palette.colour, rows)])
    return figures.drift_maps(title, section.traces) if section.figure == "drift" else None
