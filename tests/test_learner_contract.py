"""What every learner must do, and that one from outside the package can do it all."""

import csv
import importlib
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from research.samples import blob_dataset, save_npz
from teaching.lessons import arrays, blobs, forge, stored

import perdure
from perdure.cli import main
from perdure.errors import PerdureError
from perdure.learners import registry

pytestmark = pytest.mark.filterwarnings("ignore::perdure.errors.PerdureWarning")

PLUG_IN = """
from dataclasses import dataclass

import numpy as np
import torch

import perdure


@dataclass(frozen=True)
class Boxes(perdure.LearnerSettings):
    slack: float = 0.5

    def learner(self, problem):
        return BoxLearner(self, problem)


class BoxLearner(perdure.Learner):
    def __init__(self, settings, problem):
        super().__init__(settings, problem)
        self.corners = np.zeros((problem.n_classes, 2, problem.n_features))

    def teach(self, lesson):
        for rows in lesson:
            grown = rows.n_classes - len(self.corners)
            self.corners = np.pad(self.corners, ((0, grown), (0, 0), (0, 0)))
            for output in set(rows.y):
                own = rows.x[rows.y == output]
                self.corners[output] = own.min(0), own.max(0)

    def logits(self, x):
        low, high = self.corners.swapaxes(0, 1)
        outside = np.maximum(low - x[:, None], x[:, None] - high) - self.settings.slack
        return -outside.clip(0).sum(2)

    def state(self):
        return {"corners": self.corners}

    def load_state(self, state):
        shape = (self.problem.n_classes, 2, self.problem.n_features)
        perdure.require_layout(state, {"corners": ("float64", shape)})
        self.corners = state["corners"]


@dataclass(frozen=True)
class Tallying(perdure.Method):
    step: int = 1

    def end(self, network, task):
        new = torch.full((len(network.seeds), 1), task.size * self.step)
        network.state["tally"] = torch.cat([network.state.get("tally", new[:, :0]), new], 1)
"""
ENTRY_POINTS = """
[perdure.learners]
boxes = outside:Boxes
[perdure.methods]
tallying = outside:Tallying
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """A package with a learner and a method, laid out as pip leaves one."""
    about = tmp_path / "site" / "outside-1.0.dist-info"
    about.mkdir(parents=True)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: outside\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text(ENTRY_POINTS)
    (about.parent / "outside.py").write_text(PLUG_IN)
    monkeypatch.syspath_prepend(about.parent)
    monkeypatch.chdir(tmp_path)
    importlib.invalidate_caches()
    yield
    sys.modules.pop("outside", None)


def command(*words):
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(sys, "argv", ["perdure", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
    assert not ended.value.code, words


def test_a_learner_and_a_method_from_outside_run_teach_save_and_load(tmp_path):
    data = save_npz(blob_dataset(), tmp_path / "blobs.npz")
    chosen = ["--head", "boxes:slack=0.1", "--head", "mlp", "--method", "tallying:step=2"]
    command("run", "split", "--data", data, *chosen, "--seeds", 2, "--jobs", 1)
    boxes, mlp = csv.DictReader(Path("results/summary.csv").read_text().splitlines())
    assert (boxes["head"], mlp["method"]) == ("boxes:slack=0.1", "tallying:step=2")
    assert float(boxes["acc"]) > 90

    for name, flags in {"boxes": chosen[:2], "network": chosen[2:]}.items():
        command("learn", name, arrays(tmp_path / "1.npz", {"a": 4, "b": 5}), *flags)
        command("learn", name, arrays(tmp_path / "2.npz", {"c": 3}))
        assert perdure.Model.load(name).classes == ["a", "b", "c"]
    assert stored("boxes")[0]["settings"] == {"head": "boxes", "slack": 0.1, "seed": 0}
    assert stored("boxes")[1]["corners"].shape == (3, 2, 64)
    assert stored("network")[1]["method.tally"].tolist() == [[18, 6]]


def test_a_setting_added_later_leaves_old_files_and_keys_alone(tmp_path, monkeypatch):
    def keys():
        experiment = perdure.Experiment("split", data=blob_dataset(), heads="boxes")
        return [one.learner_settings.description() for one in experiment.settings(experiment.data)]

    perdure.ContinualClassifier("boxes").fit(*blobs({"a": 3, "b": 3})).save("m")
    before = keys()

    @dataclass(frozen=True)
    class Boxes(sys.modules["outside"].Boxes):
        rounded: bool = False

    monkeypatch.setattr(registry, "_registered", {})
    perdure.register_learner(Boxes)
    assert perdure.Model.load("m").info()["settings"]["rounded"] is False
    assert keys() == before


HEADS = [*registry.BUILT_IN, "boxes", "mlp", "mhc:0.5+lwn"]
every_learner = pytest.mark.parametrize("head", HEADS)
FEATURES = {"features": 8, "spread": 0.2}
FIRST, SECOND = blobs({"b": 20, "d": 20}, **FEATURES), blobs({"a": 20, "c": 20}, **FEATURES)
TEST = blobs(dict.fromkeys("abcd", 10), seed=1, **FEATURES)


def taught(head, *lessons):
    method = "naive" if head in HEADS[:-2] else "er"
    model = perdure.ContinualClassifier(head, method, width=64, hidden=24, lr=0.05, scaling="none")
    for lesson in lessons:
        model.partial_fit(*lesson)
    return model


@every_learner
def test_it_learns_new_classes_and_keeps_the_old(head):
    model = taught(head, FIRST, SECOND)
    assert model.score(*TEST) > 0.9
    np.testing.assert_allclose(model.predict_proba(TEST[0]).sum(1), 1)
    one_by_one = np.vstack([model.predict_proba(row[None]) for row in TEST[0][:3]])
    np.testing.assert_allclose(one_by_one, model.predict_proba(TEST[0])[:3], atol=1e-6)


@every_learner
def test_a_save_between_lessons_changes_nothing(head):
    taught(head, FIRST).save("m")
    resumed = perdure.ContinualClassifier.load("m").partial_fit(*SECOND)
    expected = taught(head, FIRST, SECOND).predict_proba(TEST[0])
    np.testing.assert_allclose(resumed.predict_proba(TEST[0]), expected, atol=1e-8)
    resumed.save("m")
    found = perdure.Model.load("m", to_predict=True).predict_proba(TEST[0])
    np.testing.assert_allclose(found, expected, atol=1e-8)


@every_learner
def test_a_fork_learns_on_its_own(head):
    model = taught(head, FIRST)
    earlier, before = model._taught, model.predict_proba(TEST[0])
    model.partial_fit(*SECOND).partial_fit(*blobs({"b": 1}, seed=2, **FEATURES))
    np.testing.assert_array_equal(earlier.probabilities(TEST[0]), before)


@every_learner
def test_undo_and_merge_are_exact_or_refused(head):
    first, both = taught(head, FIRST), taught(head, FIRST, SECOND)
    second = first.blank().partial_fit(*SECOND)
    expected = both.predict_proba(TEST[0]), first.predict_proba(TEST[0])
    changes = (lambda: first.merge(second), lambda: both.undo(*SECOND))
    for change, probabilities in zip(changes, expected, strict=True):
        if first._taught.learner.keeps_sums:
            np.testing.assert_allclose(change().predict_proba(TEST[0]), probabilities, atol=1e-8)
        else:
            with pytest.raises(PerdureError, match="keeps sums"):
                change()


@every_learner
def test_a_state_with_any_tensor_cut_short_is_refused(head):
    taught(head, FIRST, SECOND).save(path := Path("m"))
    content = path.read_bytes()
    names = [
        name for name, tensor in stored(path)[1].items() if tensor.dim() and tensor.shape[-1] > 1
    ]
    assert names
    for name in names:
        path.write_bytes(content)
        forge(path, lambda _, tensors: tensors.update({name: tensors[name][..., 1:]}))  # noqa: B023
        with pytest.raises(PerdureError, match="damaged"):
            perdure.Model.load(path)


@every_learner
def test_it_runs_in_an_experiment_and_says_what_it_retains(head):
    data = blob_dataset()
    experiment = perdure.Experiment(
        "split", data=data, heads=head, seeds=2, hidden=24, epochs=8, lr=0.05
    )
    (result,) = perdure.run(experiment, jobs=1)
    assert result.interval().mean > 80
    assert result.state_bytes > 0
    assert "class names" in taught(head, FIRST).info()["retains"]
