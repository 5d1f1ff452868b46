"""Tables and figures that can go into a paper as they are."""

import csv
import shutil
import subprocess
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

import perdure
from perdure.bench.metrics import Interval
from perdure.bench.report import figures
from perdure.bench.report.canvas import Palette
from perdure.bench.report.paper import paper_table
from perdure.bench.report.summary import Row, paired, rows_of
from perdure.bench.report.tables import table_of
from perdure.bench.results import ResultFolder
from perdure.errors import PerdureError
from research.samples import blob_dataset

METHODS = ["naive", "joint", *(f"{m}:memory={n}" for m in ("der", "er-ace") for n in (6, 30))]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    experiment = perdure.Experiment(
        "split",
        "class",
        data=blob_dataset(),
        heads="mlp",
        methods=METHODS,
        seeds=3,
        hidden=8,
        lr=0.1,
        evaluate="all",
        baseline="er-ace",
    )
    perdure.run(experiment, folder, jobs=1)
    perdure.write_report(folder, sd=True)
    return folder, rows_of(ResultFolder(folder), *ResultFolder(folder).sections())


def test_methods_are_laid_out_by_memory_under_their_display_names(study):
    rows = study[1]
    table = paper_table(rows, ["method"], ["memory"], "acc")
    assert table.header == ["Method", "No memory", "Memory 6", "Memory 30", "All rows"]
    assert [line[0] for line in table.rows] == ["Naive", "Joint", "DER++", "ER-ACE"]
    assert table.rows[3] == ["ER-ACE", "", *(f"{row.interval('acc')}" for row in rows[4:]), ""]
    turned = paper_table(rows, ["memory"], ["method"], "bwt")
    assert turned.rows[2][0::4] == ["30", f"{rows[5].interval('bwt')}"]
    for facets, metric, message in ((["memry"], "acc", "mean 'memory'"), (["data"], "ac", "'acc'")):
        with pytest.raises(PerdureError, match=message):
            paper_table(rows, ["method"], facets, metric)


def test_the_caption_states_every_setting_and_the_summary_has_its_column(study):
    folder, rows = study
    caption = table_of(rows).caption
    for phrase in (
        *("class-incremental", "all seen outputs compete", "learning rate 0.1", "batch size 10"),
        *("width 8", "optimiser sgd", "class order shuffled", "head mlp", "seeds 0 to 2", "alpha"),
    ):
        assert phrase in caption
    assert "(s)" not in caption
    last = list(csv.DictReader((folder / "summary.csv").read_text().splitlines()))[-1]
    wanted = {"masking": "seen", "hidden": "8", "memory": "30", "batch_size": "10"}
    assert {name: last[name] for name in wanted} == wanted
    assert float(last["avg_acc"]) == pytest.approx(rows[-1].result.seen_accuracy.mean())


def test_a_method_as_baseline_pairs_rows_of_the_same_memory(study):
    against = [row.baseline and row.baseline.method for row in study[1][2:]]
    assert against == ["er-ace:memory=6", "er-ace:memory=30", None, None]
    assert "Paired lead over ER-ACE" in table_of(study[1]).header
    assert [row.baseline for row in study[1][:2]] == [None, None]


def test_forward_transfer_to_unseen_classes_is_left_out(study):
    assert "fwt" in study[1][0].by_seed
    assert "FWT" not in table_of(study[1]).header


def made_up(method, *acc, **about):
    about = {"lr": 0.1, "protocol": "class", "task_id": False} | about
    by_seed, kept = {"acc": np.array(acc, float)}, "all" if method == "joint" else "0"
    return Row("run", "Made up", "mlp", method, (0, 1, 2), by_seed, {}, about, kept=kept)


def test_the_best_is_marked_apart_from_the_upper_bound_and_the_deviation_is_offered():
    rows = paired(
        [made_up("naive", 19, 20, 21), made_up("er", 78, 80, 82), made_up("joint", 95, 95, 95)]
    )
    assert "| ER | 0 | **80.0 ± 5.0** |" in table_of(rows).markdown()  # t is 4.303 for three seeds.
    table = table_of(rows, sd=True)
    assert (table.rows[1][2], table.best) == ("80.0 ± 2.0", {(1, 2)})
    assert "upper bound" in table.caption
    assert "upper bound" not in table_of([*rows, made_up("gem", 96, 96, 96)]).caption
    assert r"\textbf{80.0 $\pm$ 2.0}" in table.latex("")
    assert "standard deviation" in table.caption


def test_rows_that_differ_in_any_setting_are_told_apart():
    rows = [made_up("er", 1, 2, 3), made_up("er", 1, 2, 3, optimizer="adam", novel=1)]
    rows += [made_up("er:replay=3", 1, 2, 3, novel=2)]
    table = table_of(rows)
    assert len({tuple(line[: table.names]) for line in table.rows}) == 3
    assert {"Optimiser", "Novel", "Settings"} <= set(table.header)


def test_nothing_rounds_to_minus_zero():
    assert (f"{Interval(-0.04, 0.2)}", f"{Interval(-0.04, np.nan):+.1f}") == ("0.0 ± 0.2", "+0.0")


def test_the_curve_of_all_that_was_seen_comes_first_in_embedded_fonts(study):
    page = (study[0] / "report.html").read_text()
    assert page.split('<img alt="')[2].startswith("Accuracy on all tasks seen")
    pdf = (study[0] / "figures" / "run-seen.pdf").read_bytes()
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf


def test_axes_stay_in_percent_and_a_setting_keeps_its_colour(study):
    rows, palette = study[1], Palette([study[1]])
    every, some = (figures.curves("seen", part, palette).axes[0] for part in (rows, rows[3:]))
    assert 0 <= every.get_ylim()[0] < every.get_ylim()[1] <= 100
    assert max(band.zorder for band in every.collections) < min(one.zorder for one in every.lines)
    colours = [[line.get_color() for line in axes.lines] for axes in (every, some)]
    assert colours[0][3:] == colours[1]
    assert len({(line.get_color(), line.get_linestyle()) for line in every.lines}) == len(rows)


def test_long_titles_do_not_overlap(study):
    rows = [
        replace(row, head=f"a_head_with_a_very_long_name_{n}") for n, row in enumerate(study[1])
    ]
    figure = figures.heat_maps(rows)
    figure.draw_without_rendering()
    boxes = [axes.title.get_window_extent() for axes in figure.axes if axes.get_title()]
    assert len(boxes) == len(rows)
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
@pytest.mark.parametrize("columns", ["onecolumn", "twocolumn"])
def test_the_latex_compiles_within_the_page(study, tmp_path, columns):
    tables = "".join((study[0] / name).read_text() for name in ("tables.tex", "appendix.tex"))
    document = rf"\documentclass[{columns}]{{article}}\usepackage{{booktabs}}\begin{{document}}"
    (tmp_path / "paper.tex").write_text(document + tables + r"\end{document}")
    command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper.tex"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert "Overfull" not in (tmp_path / "paper.log").read_text(errors="replace")


@pytest.mark.parametrize("name", ["summary.csv", "task1.png", "accuracy.png"])
def test_a_run_replaces_no_file_of_someone_elses(name, tmp_path):
    (tmp_path / name).write_text("month,sales\n")
    with pytest.raises(PerdureError, match="left alone"):
        perdure.run(perdure.Experiment("split", data=blob_dataset(), heads="ncm"), tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [
        (name, "month,sales\n")
    ]


@pytest.mark.parametrize("name", ["report.html", "tables.tex", "summary.csv"])
def test_nor_does_a_report(name, study, tmp_path):
    folder = shutil.copytree(study[0], tmp_path / "copy")
    (folder / name).write_text("My own notes")
    with pytest.raises(PerdureError, match="left alone"):
        perdure.write_report(folder)
    assert (folder / name).read_text() == "My own notes"
