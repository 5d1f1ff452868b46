"""A pretrained backbone's pictures stay on disk, and its features are computed once."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from inputs.tiny_encoders import timm_folder
from PIL import Image

import perdure
from perdure.backbones import make_backbone, published
from perdure.bench.data.on_disk import RowsOnDisk
from perdure.bench.report.summary import read_summary
from perdure.bench.running import features

pytestmark = pytest.mark.filterwarnings("ignore:Skipped unreadable")


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for label, colour in enumerate(random.integers(256, size=(4, 3))):
        for part, n in np.ndindex(2, 5):
            path = folder / ("train", "test")[part] / f"class {label}" / f"{n}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            pixels = np.clip(colour + random.normal(0, 60, (40 + n, 50, 3)), 0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(path)
    (folder / "train" / "class 0" / "00.png").write_bytes(b"broken")
    backbone = str(timm_folder(tmp_path_factory.mktemp("models") / "backbone"))
    keys = {"heads": ["ncm", "mlp"], "seeds": 2, "hidden": 8, "backbone": backbone}
    return perdure.Experiment("split", "class", 2, data=folder, adapt="frozen", **keys)


def test_files_are_cropped_as_published_and_stay_on_disk(experiment):
    with pytest.warns(perdure.PerdureWarning, match="00.png"):
        dataset = experiment.dataset()
    assert np.bincount(dataset.y_train).tolist() == [5] * 4
    first = Image.open(experiment.data / "train" / "class 0" / "0.png")
    cropped = published(experiment.backbone).crop(first)
    np.testing.assert_array_equal(dataset.stored("train")[0], cropped.ravel())
    held = dataset.for_validation(0.4)
    assert isinstance(held.stored("test"), RowsOnDisk)
    assert len(pickle.dumps(held)) < 2 * cropped.size
    assert held.in_memory().fingerprint == held.fingerprint


def test_features_are_computed_once_for_all_heads_and_are_the_backbones(
    experiment, tmp_path, monkeypatch
):
    passes, encoded = [], features._encoded
    monkeypatch.setattr(features, "_encoded", lambda *given: passes.append(1) or encoded(*given))
    frozen = perdure.run(experiment, tmp_path, jobs=1)
    perdure.run(replace(experiment, heads="lda"), jobs=1)
    assert len(passes) == 1
    perdure.run(replace(experiment, adapt="first"), tmp_path, jobs=1)
    assert len(passes) == 3
    adapted = [row.about["adapt"] for row in read_summary(tmp_path / "summary.csv")]
    assert adapted == ["frozen", "frozen", "first", "first"]

    pictures = experiment.dataset()
    backbone = make_backbone(experiment.backbone, pictures.image_shape, "frozen").eval()
    train, test = (backbone(torch.tensor(x)).numpy() for x in (pictures.x_train, pictures.x_test))
    by_hand = perdure.Dataset("by hand", train, pictures.y_train, test, pictures.y_test)
    plain = perdure.run(replace(experiment, data=by_hand, backbone=None, adapt=None), jobs=1)
    for one, other in zip(frozen, plain, strict=True):
        np.testing.assert_array_equal(one.accuracy, other.accuracy)


def test_an_adapter_on_all_tasks_trains_from_disk_under_replay(experiment):
    everywhere = replace(experiment, adapt="all", heads="mlp", methods="er", memory=6, seeds=1)
    (result,) = perdure.run(everywhere, jobs=1)
    assert (result.kept, result.settings["pixels"], result.diverged) == (6, "unit", 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"adapt": "all"}, "ncm trains no backbone"),
        ({"adapt": "frist"}, "Did you mean 'first'"),
        ({"backbone": None}, "give a backbone"),
        ({"augment": True}, "cannot be augmented"),
        ({"scenario": "rotated"}, "cannot go with the scenario"),
    ],
)
def test_what_a_frozen_backbone_cannot_do_is_refused(experiment, change, message):
    with pytest.raises(perdure.PerdureError, match=message):
        replace(experiment, **change)
