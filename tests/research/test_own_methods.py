"""Methods by name: built in, installed, or in a file beside the study."""

import sys
from dataclasses import dataclass
from importlib.metadata import EntryPoint, EntryPoints

import numpy as np
import pytest

import perdure
from perdure.methods import ER, METHODS, Method, beside, make_method
from research.samples import blob_dataset, blobs

MINE = """
from dataclasses import dataclass

import perdure
from my_helper import times


@dataclass(frozen=True)
class Damped(perdure.Method):
    share: float = {share}

    def loss(self, network, batch):
        return times(self.share, network.loss(batch))
"""


def forget():
    for name in ("mine", "my_helper"):
        sys.modules.pop(name, None)


@pytest.fixture
def study(tmp_path):
    def write(name, share=0.5):
        (folder := tmp_path / name).mkdir()
        (folder / "mine.py").write_text(MINE.format(share=share))
        (folder / "my_helper.py").write_text("def times(a, b):\n    return a * b\n")
        return folder

    yield write
    forget()


def test_a_file_beside_the_study_runs_in_worker_processes(study):
    with beside(study("one")):
        method = make_method("mine:Damped:share=0.25")
    common = {"data": blob_dataset(), "heads": "mlp", "seeds": 2, "tasks": 2}
    experiment = perdure.Experiment("split", methods=[method, "naive"], lr=[0.04, 0.01], **common)
    damped, _, _, naive = perdure.run(experiment, jobs=2)
    np.testing.assert_array_equal(damped.by_seed("acc"), naive.by_seed("acc"))


def test_each_study_gets_its_own_file(study, monkeypatch):
    monkeypatch.chdir(study("one"))
    assert make_method("mine:Damped").share == make_method("mine.py:Damped").share == 0.5
    with beside(study("two", share=0.75)):
        assert make_method("mine:Damped").share == 0.75


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine:Dampd", "Did you mean 'Damped'"),
        ("mine:dataclass", "Unknown subclass of perdure.Method"),
        ("mine:Damped:shar=1", "Did you mean 'share'"),
        ("yours:Damped", "There is no yours.py in"),
        ("copy:Damped", "Another module is called copy"),
        ("er:memory", "memory must be a value like 50"),
        ("der++", "Did you mean 'der'"),
        ("mir:candidates=5", "candidates must be at least 10"),
        ("si:damping=0", "above 0"),
    ],
)
def test_a_mistaken_name_is_explained(study, monkeypatch, name, message):
    monkeypatch.chdir(folder := study("one"))
    (folder / "copy.py").write_text("")
    with pytest.raises(perdure.PerdureError, match=message):
        make_method(name)


@pytest.mark.filterwarnings("ignore:The rows of an array were already")
def test_a_model_file_never_causes_an_import(study, monkeypatch):
    monkeypatch.chdir(folder := study("one"))
    monkeypatch.syspath_prepend(folder)
    x, y = (part.numpy() for part in blobs(20, 4, [0, 1]))
    taught = perdure.ContinualClassifier("mlp", "mine:Damped:share=0.7", epochs=2).fit(x, y)
    taught.save("m.perdure")
    forget()
    with pytest.raises(perdure.PerdureError, match="never causes an import"):
        perdure.ContinualClassifier.load("m.perdure")
    assert "mine" not in sys.modules
    __import__("mine")
    loaded = perdure.ContinualClassifier.load("m.perdure")
    np.testing.assert_array_equal(
        *(one.partial_fit(x, y).predict_proba(x) for one in (loaded, taught))
    )


@dataclass(frozen=True)
class Theirs(Method):
    pass


def test_an_installed_method_adds_a_name_and_displaces_none(monkeypatch):
    points = [
        EntryPoint(name, f"{__name__}:Theirs", "perdure.methods") for name in ("theirs", "er")
    ]
    monkeypatch.setattr("perdure.methods.entry_points", lambda group: EntryPoints(points))
    assert (type(make_method("theirs")), type(make_method("er"))) == (Theirs, ER)


@pytest.mark.filterwarnings("ignore:With no task id")
@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"hat", "joint"}))
def test_every_method_without_a_task_id_takes_lessons_across_a_model_file(method, tmp_path):
    first, second, probe = (
        [part.numpy() for part in blobs(40, 9, classes, seed)]
        for seed, classes in enumerate([[0, 1], [2, 3], range(4)])
    )
    taught = perdure.ContinualClassifier("hcn", method, hidden=16, lr=0.05, epochs=4).fit(*first)
    taught.save(tmp_path / "m.perdure")
    loaded = perdure.ContinualClassifier.load(tmp_path / "m.perdure").partial_fit(*second)
    expected = taught.partial_fit(*second).predict_proba(probe[0])
    np.testing.assert_array_equal(loaded.predict_proba(probe[0]), expected)
    keeps_rows = METHODS[method].rehearses
    assert loaded.score(*(probe if keeps_rows else second)) > 0.7


@pytest.mark.parametrize("method", ["er", "er-ace"])
def test_classes_of_five_rows_survive_beside_one_of_thousands(method):
    def rows(count, classes, seed):
        return [part.numpy() for part in blobs(count, 12, classes, seed)]

    lesson = map(np.concatenate, zip(rows(10, [0, 1], 0), rows(5000, [2], 1), strict=True))
    taught = perdure.ContinualClassifier("mlp", method, epochs=2, batch_size=50, lr=0.05)
    taught.fit(*lesson).partial_fit(*rows(2000, [3, 4], 2))
    assert taught.score(*rows(40, [0, 1], 3)) > 0.9
