"""`perdure tune`: the choice is the grid's best on validation rows, and sees nothing else."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import perdure
from perdure.bench.report.summary import read_summary
from perdure.bench.results import ResultFolder
from perdure.bench.running import tuning
from perdure.bench.running.tuning import Study, tune
from research.samples import blob_dataset, save_npz

RATES = [1e-5, 0.1, 1e12]
SMALL = perdure.Experiment(
    "split", "class", data=blob_dataset(rows=240), heads="mlp", seeds=2, hidden=16, lr=RATES
)
STUDY = """
scenario = "split"
data = "blobs.npz"
protocol = "class"
heads = ["mlp", "ncm"]
methods = ["naive:lr=0.02", "der"]
lr = [0.00001, 0.1]
hidden = 16
seeds = 2
memory = [6, 30]
baseline = "naive"
search = { seeds = 1, validation = 0.3 }
"""


@pytest.mark.filterwarnings("ignore:.*of its grid")
def test_the_winner_is_the_best_of_a_sweep_on_validation_rows():
    experiment = replace(SMALL, methods="er")
    (winner,) = tune(Study(experiment, {"er": {"memory": [1, 20]}}), jobs=1)
    by_hand = replace(experiment, methods=["er:memory=1", "er:memory=20"], seeds=3, first_seed=1000)
    tried = perdure.run(replace(by_hand, validation=0.1), jobs=1)
    best = max(tried, key=lambda one: np.nan_to_num(one.by_seed()).mean()).settings
    assert (best["method"], best["lr"]) == ("er:memory=20", 0.1)
    (expected,) = perdure.run(replace(SMALL, methods=best["method"], lr=best["lr"]), jobs=1)
    assert winner.settings == expected.settings
    np.testing.assert_array_equal(winner.accuracy, expected.accuracy)


class Sealed:
    def __getattr__(self, *_):
        raise AssertionError("A test row was read before the choice was made.")

    __getitem__ = __len__ = __array__ = __getattr__


def test_no_test_row_is_read_before_the_choice_is_made(monkeypatch):
    data, complete = blob_dataset(rows=240), tuning.complete
    test_rows = {name: vars(data)[name] for name in ("x_test", "y_test")}
    seeds = {}

    def unseal_for_the_winners(folder, work, resources, progress, activity):
        if activity == "Testing the winners":
            assert [experiment.lr for experiment, _ in work] == [(0.1,)]
            vars(data).update(test_rows)
        seeds[activity] = {seed for experiment, _ in work for seed in experiment.seed_list}
        return complete(folder, work, resources, progress, activity)

    monkeypatch.setattr(tuning, "complete", unseal_for_the_winners)
    vars(data).update(dict.fromkeys(test_rows, Sealed()))
    with pytest.raises(AssertionError, match="test row was read"):
        perdure.run(replace(SMALL, data=data), jobs=1)
    tune(Study(replace(SMALL, data=data, methods="er")), jobs=1)
    assert seeds == {"Searching": {1000, 1001, 1002}, "Testing the winners": {0, 1}}


def test_a_study_gives_one_table_and_warns_of_edges_until_the_grid_is_wide_enough(command):
    save_npz(SMALL.data, "blobs.npz")
    Path("study.toml").write_text(STUDY)
    ran = command("tune study.toml --jobs 1")
    assert ran.status == 0
    assert "mlp, der:memory=6: the best lr, 0.1, is the highest of its grid" in ran.err
    assert ran.err.count("of its grid") == 2
    Path("study.toml").write_text(STUDY + "[grid.der]\nlr = [0.00001, 0.05, 1e12]")
    assert "of its grid" not in command("tune study.toml --jobs 1").err
    rows = [row for row in read_summary("results/summary.csv") if row.section == "run"]
    assert [(row.head, row.method, row.about["lr"]) for row in rows] == [
        ("mlp", "naive", 0.02),
        ("ncm", "", None),
        ("mlp", "der:memory=6", 0.05),
        ("mlp", "der:memory=30", 0.05),
    ]
    assert not any(section.all_notes for section in ResultFolder("results").sections())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[grid.ewc]\nstrength = [1]", "Unknown method of this study"),
        ("[grid.der]\nalfa = [1]", "Did you mean 'alpha'"),
        ("[grid.der]\nalpha = []", "no value for alpha"),
        ("[grid.der]\nalpha = ['x']", "must be a value like"),
        ("[grid.der]\nlr = ['x']", "Expected `float`"),
        ("[grid.naive]\nlr = [1, 2]", "given its lr"),
        ("[grid]\nlr = [1, 2]", "a table for each method"),
        (f"[grid.der]\nalpha = {[*range(40)]}\nbeta = {[*range(40)]}", "limit is 1,000"),
        ("validation = 0.1", "ends on the test rows"),
        ("first-seed = 1000\nsearch.first-seed = 1001", "seeds of its own"),
        ("search.metric = 'bwt'", "Unknown metric"),
        ("search.metric = 'anytime_acc'", "set eval_every"),
    ],
)
def test_a_mistake_in_a_study_is_explained_before_any_data_is_read(command, text, message):
    Path("study.toml").write_text(STUDY[: STUDY.index("search")] + text)
    ran = command("tune study.toml")
    assert (ran.status, ran.out) == (1, "")
    assert message in ran.err


def test_the_example_study_has_eight_methods_at_two_memory_sizes():
    study = Study.from_toml(Path(__file__).parents[2] / "examples" / "split-mnist.toml")
    methods = [entry.experiment.methods[0] for entry in study.entries()]
    assert len({method.name for method in methods}) >= 8
    assert {getattr(method, "memory", None) for method in methods} == {None, 200, 500}
