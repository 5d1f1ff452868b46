"""Choosing what a report shows, and writing its files."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from perdure.bench.papers.claims import claims_table
from perdure.bench.report import figures
from perdure.bench.report.canvas import Palette, save_figure
from perdure.bench.report.markup import TITLE, Page, markdown_text
from perdure.bench.report.paper import paper_table
from perdure.bench.report.summary import ALL_ROWS, UNKNOWN, Row, by_benchmark, write_summary
from perdure.bench.report.tables import main_metric, table_of
from perdure.bench.results import ResultFolder
from perdure.errors import PerdureError
from perdure.formats.results import Section
from perdure.progress import Progress, silent
from perdure.storage import require_replaceable, write_atomically

_LATEX_FILES = ("tables.tex", "appendix.tex")
_LATEX_OPENING = "% These tables need \\usepackage{booktabs}.\n"


def write_report(
    results: str | Path,
    progress: Progress = silent,
    *,
    sd: bool = False,
    rows: str | Sequence[str] | None = None,
    columns: str | Sequence[str] | None = None,
    metric: str | None = None,
) -> Path:
    """Write `report.html` into a result folder, and return its path.

    The page needs no other file. `tables.tex` gets the one table for a paper, `appendix.tex` the
    settings and the search, `tables.md` all tables, and `figures/` each figure as PNG and PDF.

    Args:
        sd: whether ± is the standard deviation over seeds, and not the 95% interval.
        rows, columns: what the paper's table is laid out by: any of `method`, `head`, `data`,
            `memory` and the settings. The default is `method` by `data` and `memory`.
        metric: its figure. The default is `acc`, or `online_acc` for `plasticity`.
    """
    folder = ResultFolder(results)
    if not (sections := folder.sections()):
        raise PerdureError(
            f"{folder.path} holds no finished results. Give the --out folder of `perdure run` or "
            "`perdure reproduce`; if that was interrupted, repeat it first."
        )
    _require_own_report(folder.path)
    by_section = write_summary(folder)
    palette = Palette(one for own in by_section.values() for one in by_benchmark(own).values())
    page, markdown = Page(), []
    latex = {name: [_LATEX_OPENING] for name in _LATEX_FILES}
    searches = {group.title for one in sections for group in one.groups if group.is_search}
    everything = [row for own in by_section.values() for row in own]
    tested = [row for row in everything if row.result and row.benchmark not in searches]
    # The presets have tables of their own, which only a layout that is asked for gathers.
    is_asked = rows or columns or metric
    if gathered := [row for row in tested if is_asked or row.section.startswith("run")]:
        metric = metric or main_metric(gathered)
        down, across = _facets(rows), _facets(columns)
        usual = ["data", "memory"] if any(row.kept != "0" for row in gathered) else ["data"]
        down = down or [facet for facet in ["method"] if facet not in across] or usual[:1]
        across = across or [facet for facet in usual if facet not in down]
        table = paper_table(gathered, down, across, metric, sd)
        page.section("table", "The table", [])
        page.table(table)
        markdown += ["## The table\n", table.markdown()]
        latex["tables.tex"].append(table.latex())
        if len({row.kept for row in gathered} - {"0", ALL_ROWS, UNKNOWN}) > 1:
            _keep(figures.against_memory(gathered, palette, metric), folder, page, "memory")
    if claims := claims_table(everything):
        page.section("claims", "The papers' claims", [n for s in sections for n in s.all_notes])
        page.table(claims)
        markdown += ["## The papers' claims\n", claims.markdown()]
    for done, section in enumerate(sections):
        progress("Drawing", done, len(sections))
        page.section(section.name, section.title, section.all_notes)
        markdown += [f"## {markdown_text(section.title)}\n"]
        markdown += [f"{markdown_text(note)}\n" for note in section.all_notes]
        for benchmark, alike in by_benchmark(by_section[section.name]).items():
            if benchmark != section.title:
                page.heading(benchmark)
                markdown.append(f"### {markdown_text(benchmark)}\n")
            page.table(table := table_of(alike, sd))
            markdown.append(table.markdown())
            noted = replace(table, caption=" ".join([table.caption, *section.all_notes]))
            file = "appendix.tex" if gathered or benchmark in searches else "tables.tex"
            latex[file].append(noted.latex(". ".join(dict.fromkeys([section.title, benchmark]))))
            for kind, figure in _benchmark_figures(section, alike, palette, benchmark in searches):
                named = "" if benchmark == section.title else benchmark
                _keep(figure, folder, page, f"{section.name} {named} {kind}")
        if whole := _section_figure(section, by_section[section.name], palette):
            _keep(whole, folder, page, section.name)
    for name, parts in latex.items():
        write_atomically(folder.path / name, "\n".join(parts).encode())
    write_atomically(folder.path / "tables.md", "\n".join(markdown).encode())
    write_atomically(folder.path / "report.html", page.html().encode())
    progress("Drawing", len(sections), len(sections))
    return folder.path / "report.html"


def _facets(given: str | Sequence[str] | None) -> list[str]:
    text = given if isinstance(given, str) else ",".join(given or ())
    return list(dict.fromkeys(re.findall(r"\w+", text.replace("-", "_"))))


def _keep(figure: Figure, folder: ResultFolder, page: Page, name: str) -> None:
    stem = "-".join(re.findall(r"[a-z0-9]+", name.lower()))
    for suffix in ("png", "pdf"):
        save_figure(figure, folder.path / "figures" / f"{stem}.{suffix}")
    page.picture((folder.path / "figures" / f"{stem}.png").read_bytes(), str(figure.get_label()))


def _require_own_report(folder: Path) -> None:
    def says(text: str) -> Callable[[Path], bool]:
        return lambda path: path.is_file() and text.encode() in path.read_bytes()

    page = folder / "report.html"
    require_replaceable(page, "a perdure report", says(f"<title>{TITLE}</title>"))
    for name in _LATEX_FILES:
        require_replaceable(folder / name, "a perdure report", says(_LATEX_OPENING))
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
    if any(row.result and row.result.logged for row in rows):
        yield "logged", figures.logged_curves(rows, palette)
    if section.figure == "task1" or main_metric(rows) != "acc":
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
