"""Choosing what a report shows, and writing its files."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from perdure.bench.papers.claims import claims_table
from perdure.bench.report import figures
from perdure.bench.report.page import Page
from perdure.bench.report.tables import markdown_text, table_of
from perdure.bench.results import ResultFolder, Section
from perdure.bench.summary import Row, by_benchmark, rows_of, write_summary
from perdure.errors import PerdureError
from perdure.progress import Progress, silent
from perdure.storage import write_atomically


def write_report(results: str | Path, progress: Progress = silent) -> Path:
    """Write `report.html` into a result folder, and return its path.

    The page needs no other file. Its tables are also written to `tables.md` and `tables.tex`, and
    its figures to `figures/`, as PNG and PDF.
    """
    folder = ResultFolder(results)
    if not (sections := folder.sections()):
        raise PerdureError(
            f"{folder.path} holds no finished results. Give the --out folder of `perdure run` or "
            "`perdure reproduce`; if that was interrupted, repeat it first."
        )
    rows = {section.name: rows_of(folder, section) for section in sections}
    page, markdown, latex = Page(), [], ["% These tables need \\usepackage{booktabs}.\n"]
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
            table = table_of(alike)
            if benchmark != section.title:
                page.heading(benchmark)
                markdown.append(f"### {markdown_text(benchmark)}\n")
            page.table(table)
            markdown.append(table.markdown())
            latex.append(table.latex(". ".join(dict.fromkeys([section.title, benchmark]))))
            for kind, figure in _benchmark_figures(section, alike):
                named = "" if benchmark == section.title else benchmark
                _keep(figure, folder, page, f"{section.name} {named} {kind}")
        if whole := _section_figure(section, rows[section.name]):
            _keep(whole, folder, page, section.name)
    write_summary(folder)
    write_atomically(folder.path / "tables.md", "\n".join(markdown).encode())
    write_atomically(folder.path / "tables.tex", "\n".join(latex).encode())
    write_atomically(folder.path / "report.html", page.html().encode())
    progress("Drawing", len(sections), len(sections))
    return folder.path / "report.html"


def _keep(figure: Figure, folder: ResultFolder, page: Page, name: str) -> None:
    stem = "-".join(re.findall(r"[a-z0-9]+", name.lower()))
    for suffix in ("png", "pdf"):
        figures.save_figure(figure, folder.path / "figures" / f"{stem}.{suffix}")
    page.picture((folder.path / "figures" / f"{stem}.png").read_bytes(), figure.get_suptitle())


def _benchmark_figures(section: Section, rows: Sequence[Row]) -> Iterator[tuple[str, Figure]]:
    benchmark = rows[0].benchmark
    if any(group.is_search and group.title == benchmark for group in section.groups):
        yield "rates", figures.against_setting(benchmark, rows, "lr", "Learning rate")
        return
    if section.figure == "noise" or section.traces:
        return
    over_time = [r for r in rows if r.result and not np.isnan(r.result.accuracy[:, :-1]).all()]
    if over_time:
        yield "task1", figures.task_1_curves(over_time)
    if section.figure == "task1":
        return
    if any(row.published for row in rows):
        yield "published", figures.beside_published(rows)
    else:
        yield "final", figures.final_curves(rows)
    if over_time:
        yield "matrices", figures.heat_maps(over_time)


def _section_figure(section: Section, rows: Sequence[Row]) -> Figure | None:
    if section.figure == "noise":
        return figures.against_setting(section.title, rows, "noise", "Share of pixels shuffled")
    draw = {"switch": figures.switch_curves, "drift": figures.drift_maps}.get(section.figure or "")
    return draw(section.title, section.traces) if draw else None
