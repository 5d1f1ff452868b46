"""What a run leaves at the top of its folder: the summary, and the first curves to look at."""

from pathlib import Path

from perdure.bench.report import figures
from perdure.bench.report.canvas import Palette, save_figure
from perdure.bench.report.summary import SUMMARY, by_benchmark, require_own_summaries, write_summary
from perdure.bench.report.tables import main_metric
from perdure.bench.results import ResultFolder
from perdure.formats.results import Section
from perdure.storage import require_replaceable

SEEN_PLOT = "accuracy.png"
TASK_1_PLOT = "task1.png"


def require_own_outputs(folder: ResultFolder) -> None:
    """Refuse, before any training, a folder in which a run would replace someone else's file."""
    require_own_summaries(folder)

    def is_ours(_: Path) -> bool:
        return (folder.path / SUMMARY).exists() or any(folder.path.glob("runs/*-*-*-*.json"))

    for name in (SEEN_PLOT, TASK_1_PLOT):
        require_replaceable(folder.path / name, "a plot of perdure's", is_ours)


def write_overview(folder: ResultFolder, section: Section) -> None:
    """Renew the summary, and plot one section."""
    everything = write_summary(folder)
    palette = Palette(
        table for rows in everything.values() for table in by_benchmark(rows).values()
    )
    rows = everything[section.name]
    if main_metric(rows) == "online_acc":
        save_figure(figures.logged_curves(rows, palette), folder.path / SEEN_PLOT)
        return
    save_figure(figures.curves("task1", rows, palette), folder.path / TASK_1_PLOT)
    for kind in ("seen", "anytime"):
        if any(figures.has_curve(kind, row) for row in rows):
            save_figure(figures.curves(kind, rows, palette), folder.path / SEEN_PLOT)
            break
