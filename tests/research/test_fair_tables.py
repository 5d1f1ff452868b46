"""A table never misleads: equal budgets, a row for everything asked, and marks with the figures."""

import csv
import json
import re
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import perdure
from perdure.bench.report.paper import paper_table
from perdure.bench.report.summary import Row, paired, rows_of
from perdure.bench.report.tables import table_of
from perdure.bench.results import ResultFolder
from perdure.formats.results import key_of
from research.samples import blob_dataset, save_npz

pytestmark = pytest.mark.filterwarnings("ignore:.*of its grid")

BLOBS = blob_dataset()
SMALL = perdure.Experiment("split", "class", data=BLOBS, heads="mlp", seeds=2, hidden=8, lr=0.1)
OWN = """
from dataclasses import dataclass
import perdure

@dataclass(frozen=True)
class Mine(perdure.Method):
    buffer_size: int = 12
    pull: float = 1.0

    def loss(self, network, batch):
        network.log("rows", batch.size)
        return network.loss(batch) * self.pull * 1

    def end(self, network, task):
        perdure.Buffer(network, self.buffer_size).add_task(task)
"""


@pytest.fixture(autouse=True)
def no_overview(monkeypatch):
    """Drawing takes longer than training here."""
    monkeypatch.setattr("perdure.bench.report.overview.save_figure", lambda *_: None)


def table_rows(folder):
    folder = ResultFolder(folder)
    return [
        row for one in folder.sections() if one.name != "search" for row in rows_of(folder, one)
    ]


def write_own(folder, factor=1):
    (folder / "fair_own.py").write_text(OWN.replace("* 1\n", f"* {factor}  {'#' * factor}\n"))
    sys.modules.pop("fair_own", None)


def test_memory_is_rows_in_all_and_what_is_kept_is_measured(tmp_path):
    write_own(tmp_path)
    methods = ["er", "der", "gem", "er:memory=4", "fair_own:Mine", "naive", "joint"]
    perdure.run(replace(SMALL, methods=methods, memory=18, folder=tmp_path), tmp_path, jobs=1)
    rows = table_rows(tmp_path)
    assert [row.kept for row in rows] == ["18", "18", "18", "12", "12", "0", "all"]
    against = [row.baseline and row.baseline.kept for row in rows]
    assert against == [None, "18", "18", None, "12", None, None]
    table = table_of(rows)
    assert [line[table.header.index("Kept")] for line in table.rows] == [row.kept for row in rows]
    assert not {at for at, _ in table.best} & {5, 6}


def test_a_pinned_value_keeps_its_row_even_where_the_grid_chooses_it(tmp_path):
    methods = ["der", "No logits=der:alpha=0", "der:alpha=0.5"]
    experiment = replace(SMALL, methods=methods, baseline="No logits")
    study = perdure.Study(experiment, {"der": {"alpha": [0, 1e9]}}, [12], {"seeds": 1})
    results = perdure.tune(study, tmp_path, jobs=1)
    assert [one.settings["method_settings"]["alpha"] for one in results] == ["0.0", "0.0", "0.5"]
    perdure.run(replace(SMALL, methods="er-ace", memory=12), tmp_path, jobs=1)
    rows = table_rows(tmp_path)
    detailed = table_of(rows)
    assert [line[detailed.header.index("Tuned")] for line in detailed.rows] == [
        "alpha",
        *["no"] * 3,
    ]
    table = paper_table(rows, ["method"], ["memory"], "acc")
    assert len({name for name, _ in table.rows}) == 4
    assert [cell.endswith("°") for _, cell in table.rows] == [False, True, True, True]
    assert table.rows[1][0] == "No logits"
    assert rows[0].baseline.name == "No logits"


def test_rows_of_older_code_are_set_apart_and_named(tmp_path):
    experiment = replace(SMALL, methods="naive", folder=tmp_path)
    write_own(tmp_path)
    both = replace(experiment, methods=["fair_own:Mine:pull=0.5", "fair_own:Mine"])
    half, whole = perdure.run(both, tmp_path, jobs=1)
    assert half.sources == whole.sources
    assert not any(row.is_outdated for row in table_rows(tmp_path))
    write_own(tmp_path, 2)
    perdure.run(replace(experiment, methods="fair_own:Mine"), tmp_path, jobs=1)
    new, old = table_rows(tmp_path)
    assert (new.method, old.method, old.baseline, new.baseline) == (
        "mine",
        "mine:pull=0.5",
        None,
        None,
    )
    table = paper_table([new, old], ["method"], ["memory"], "acc")
    assert ["older code" in line[0] for line in table.rows] == [False, True]
    assert not table.best


def test_each_mark_stands_with_its_figure_in_every_format():
    def row(method, acc, **more):
        by_seed = {"acc": np.array(acc, float)}
        return Row("run", "Made up", "mlp", method, (0, 1, 2), by_seed, tuned={"lr": 1}, **more)

    rows = paired([row("naive", [1, 2, 3], at_edge=True), row("ewc", [7, np.nan, 9])])
    detailed = table_of(rows)
    assert "+6.0 ± 0.0†‡" in detailed.rows[1]
    for table in (detailed, paper_table(rows, ["method"], ["data"], "acc")):
        assert r"8.0 $\pm$ 12.7$^\dagger$" in table.latex().replace(r"\rlap{", "")
        assert r"$^\ddagger$ A chosen value lies at the edge" in table.latex()
        for text in (table.markdown(), table.html()):
            assert all(part in text for part in ("8.0 ± 12.7†", "2.0 ± 2.5‡", "† Some seeds"))


@pytest.mark.parametrize("draw", range(6))
def test_in_any_study_leads_are_fair_and_every_method_has_its_row(draw, tmp_path):
    random = np.random.default_rng(draw)
    pool = ["naive", "joint", "er", "er:memory=4", "der", "der:alpha=0", "der:alpha=1", "er-ace"]
    pool += ["der:lr=0.05", "gem", "fair_own:Mine", "fair_own:Mine:pull=2", "fair_own:Mine:pull=3"]
    asked = set()
    for command in range(2):
        write_own(tmp_path, int(random.integers(1, 3)))
        methods = [f"row {pool.index(m)}={m}" for m in random.choice(pool, 4, replace=False)]
        methods += ["row 4=der"] * ("row 4=der" not in methods)
        sizes = random.choice([6, 12, 20], random.integers(1, 3), replace=False).tolist()
        keys = {"methods": methods, "memory": sizes, "seeds": int(random.integers(2, 4))}
        keys["baseline"] = random.choice([None, methods[0].partition("=")[0]])
        experiment = replace(SMALL, **keys, examples=20, folder=tmp_path)
        if (draw + command) % 2:
            study = perdure.Study(experiment, {"der": {"alpha": [0, 1]}}, search={"seeds": 1})
            perdure.tune(study, tmp_path, jobs=1)
        else:
            perdure.run(experiment, tmp_path, jobs=1)
        asked |= {method.partition("=")[0] for method in methods}
    rows = table_rows(tmp_path)
    for row, other in [(row, row.baseline) for row in rows if row.baseline]:
        assert (row.result.kept, row.seeds) == (other.result.kept, other.seeds)
        codes = {one.result.sources.get("mine") for one in (row, other)} - {None}
        assert len(codes) <= 1
    table = paper_table(rows, ["method"], ["data", "memory"], "acc")
    assert {re.match(r"row \d+", line[0])[0] for line in table.rows} == asked
    assert sum(bool(cell) for line in table.rows for cell in line[1:]) == len(rows)


def test_two_data_sets_give_one_table_a_figure_and_a_logged_column(command):
    write_own(Path())
    methods = "--method Ours=fair_own:Mine --method er --memory 6 --memory 12 --head mlp --hidden 8"
    for name, rows in (("few", 60), ("more", 90)):
        data = save_npz(blob_dataset(rows=rows), Path(f"{name}.npz"))
        assert command("run split --seeds 2 --jobs 1", methods, "--data", data).status == 0
    assert command("report results --metric rows --columns data").status == 0
    assert "| Ours (memory 12) | 10 ± 0 | 10 ± 0 |" in Path("results/tables.md").read_text()
    latex = Path("results/tables.tex").read_text()
    assert (latex.count(r"\begin{tabular}"), latex.count(r"\label{tab:rows}")) == (1, 1)
    assert "Own code: mine" in Path("results/appendix.tex").read_text()
    assert "Own code" not in latex
    assert {"memory.pdf", "run-logged.pdf"} <= {p.name for p in Path("results/figures").iterdir()}
    assert next(csv.DictReader(Path("results/summary.csv").read_text().splitlines()))["logged_rows"]
    assert table_rows("results")[0].result.logged["rows"].shape == (2, 3)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"method": "er", "method_settings": {"memory": "50", "policy": "'per-task'"}}, 100),
        ({"method": "gem", "method_settings": {"memory": "7"}}, 14),
        ({"method": "der", "method_settings": {"memory": "30", "policy": "'reservoir'"}}, 30),
        ({"method": "mine", "method_settings": {"buffer_size": "30", "(code)": "abc"}}, None),
        ({}, 0),
    ],
)
def test_a_released_folder_keeps_its_meaning(settings, kept, tmp_path):
    fixture = Path(__file__).with_name("results-format-2")
    folder = ResultFolder(shutil.copytree(fixture, tmp_path / "results"))
    (path,) = (folder.path / "runs").iterdir()
    document = json.loads(path.read_text())
    document["content"]["settings"] |= settings
    path.write_text(json.dumps(document | {"checksum": key_of(document["content"])}))
    (result,) = folder.results(folder.sections()[0].groups[0])
    assert result.kept == kept


@dataclass(frozen=True)
class LogsAMetric(perdure.Method):
    def begin(self, network, task):
        network.log("acc", 1.0)


def test_a_logged_quantity_cannot_pass_for_a_metric():
    with pytest.raises(perdure.PerdureError, match="acc is a metric already"):
        perdure.run(replace(SMALL, methods=LogsAMetric()), jobs=1)
