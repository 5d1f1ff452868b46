"""A bundle answers raw inputs as its model does, through perdure_runtime alone."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from inputs import tiny_encoders
from inputs.samples import noise, picture
from PIL import Image

import perdure_runtime
from perdure import Model
from perdure.core.calibration import Calibration
from perdure.errors import PerdureError
from perdure.export import bundle as bundling
from perdure_runtime import InputError

TEXTS = ["my card is lost", "where is the money", "the cafe", "transfer my money"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_same_answers(bundle, model, inputs):
    assert bundle.classes == model.classes
    assert bundle.predict(inputs) == model.predict(inputs)
    np.testing.assert_allclose(bundle.predict_proba(inputs), model.predict_proba(inputs), atol=1e-4)
    novelties = [
        np.array([answer.novelty for answer in answers], float)
        for answers in (bundle.answers(inputs), model.answers(inputs, novelty=True))
    ]
    np.testing.assert_allclose(*novelties, atol=1e-4)


def exported(model, folder):
    model.export(folder, bundle=True)
    return perdure_runtime.load(folder)


def sales(count, seed):
    random = np.random.default_rng(seed)
    records = [
        {
            "Sold at": 1.7e9 + random.uniform(0, 60),
            "price": None if at % 7 == 0 else random.normal(),
            "city": str(random.choice(["Oslo", "New York", "Lima"])),
        }
        for at in range(count)
    ]
    return records, [f"{r['Sold at'] > 1.7e9 + 30} {r['city'] == 'Oslo'}" for r in records]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A calibrated model of a mixed table, with its bundle's folder."""
    model = Model(width=64)
    model.learn(*sales(200, 0), number=["Sold at"])
    calibration = Calibration(1.5, 0.9, min_confidence=0.7, max_novelty=0.6, rows=50)
    model = Model.around(replace(model.drop("True True").state, calibration=calibration))
    model.export(folder := tmp_path_factory.mktemp("table") / "bundle", bundle=True)
    return model, folder


def test_records_with_gaps_new_categories_and_thresholds(table):
    model, folder = table
    records = sales(300, 1)[0]
    records += [{"city": "Paris", "Sold at": 1.7e9, "price": 1e3}, {"city": "Oslo"}, None]
    assert_same_answers(bundle := perdure_runtime.load(folder), model, records)
    typed = [{"CITY": " new  york", "sold_at": "1,700,000,040", "price": "$1.5"}]
    assert_same_answers(bundle, model, typed)
    answers = bundle.answers(records[:-1])
    assert any(a.label is None and a.confidence < 0.7 and a.novelty < 0.6 for a in answers)
    assert (answers[-2].label, answers[-2].novelty > 0.6) == (None, True)
    assert {answer.label for answer in answers} == {None, *model.classes}
    assert (bundle.predict([]), bundle.predict_proba([]).shape) == ([], (0, 3))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("text", "Give a list"),
        ({"city": "Oslo"}, "Give a list"),
        (["text"], "Item 0 is not a record, or a row of 3"),
        ([{"city": "Oslo", "price": 1}], "No record has the column 'Sold at'"),
        ([[1, 1, "Oslo"], [1, "cheap", "Oslo"]], "Item 1, column 'price': 'cheap' is not"),
        ([[1, float("inf"), "Oslo"]], "column 'price'"),
    ],
)
def test_bad_input_is_explained(table, inputs, message):
    with pytest.raises(InputError, match=message):
        perdure_runtime.load(table[1]).predict(inputs)


def test_it_holds_none_of_the_sums(table):
    model, folder = table
    assert sorted(path.name for path in folder.iterdir()) == ["bundle.json", "readout.onnx"]
    learner, held = model.state.learner, (folder / "readout.onnx").read_bytes()
    tensors = learner.state()
    sums = [tensors[name] for name in learner.settings.for_learning & tensors.keys()]
    assert max(map(np.size, sums)) > 1_000
    for tensor in sums:
        if tensor.size > 200:  # Smaller ones are such things as the columns' centres.
            assert not sum(value.tobytes() in held for value in tensor[tensor % 1 != 0][::50])
    onnx.checker.check_model(held, full_check=True)


def test_texts_pictures_and_numbers_in_one_record_with_several_labels(tmp_path):
    records = [
        {"title": text, "body": TEXTS[-at], "photo": picture(tmp_path / f"{at}.png", at), "n": at}
        for at, text in enumerate(TEXTS)
    ]
    model = Model(width=64)
    model.learn(
        records,
        [["a", "b"], ["b"], [], ["c", "a"]],
        multi_label=True,
        text=["title", "body"],
        image="photo",
        encoder=str(tiny_encoders.text_folder(tmp_path / "text")),
        prompt="the ",
        image_encoder=str(tiny_encoders.transformers_folder(tmp_path / "vision")),
        crop=True,
    )
    bundle = exported(model, tmp_path / "bundle")
    photos = [None, b"junk", records[1]["photo"].read_bytes(), Image.fromarray(noise(9, 30, 90))]
    records += [records[0] | {"photo": photo, "body": ""} for photo in photos]
    records += [dict.fromkeys(records[0])]
    assert_same_answers(bundle, model, records)
    assert [set(labels) for labels in bundle.predict(records[:2])] == [{"a", "b"}, {"b"}]
    with pytest.raises(InputError, match="its bytes"):
        bundle.answers([records[0] | {"photo": str(records[0]["photo"])}], paths=False)
    for file in (tmp_path / "bundle").rglob("*.*"):
        assert str(tmp_path).encode() not in file.read_bytes()


def test_whole_pictures(tmp_path):
    pictures, model = (
        [picture(tmp_path / f"{at}.png", at, width=99) for at in range(4)],
        Model("ncm"),
    )
    encoder = tiny_encoders.timm_folder(tmp_path / "timm", architecture="test_vit")
    model.learn(pictures, ["a", "b", "c", "a"], encoder=str(encoder))
    pictures += [tmp_path / "missing.png", str(picture(tmp_path / "new.jpg", 9))]
    assert_same_answers(exported(model, tmp_path / "bundle"), model, pictures)


def test_the_command_writes_what_the_runtime_alone_can_use(tmp_path, perdure):
    model = Model(width=32)
    model.learn(TEXTS, list("abcb"), encoder=str(tiny_encoders.static_folder(tmp_path / "static")))
    model.save("m")
    assert "agrees with the model" in perdure("export", "m", "out", "--bundle").out
    assert_same_answers(perdure_runtime.load("out"), model, [*TEXTS, " ", None, "it\u2019s lost"])
    shutil.rmtree(tmp_path / "static")
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['perdure', 'torch', 'scipy', 'onnx']));"
        f"import perdure_runtime; print(*perdure_runtime.load('out').predict({TEXTS}))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "a b c b\n"


def test_a_network_on_plain_rows_has_no_novelty(tmp_path):
    x, model = np.random.default_rng(0).normal(size=(40, 5)), Model("mlp", epochs=2)
    model.learn(x, x[:, 0] > 0)
    assert_same_answers(bundle := exported(model, tmp_path / "bundle"), model, x)
    assert bundle.answers(x[:1])[0].novelty is None
    with pytest.raises(InputError, match="no empty cells"):
        bundle.predict(x * np.nan)


def test_only_a_bundle_is_replaced_and_only_by_one_that_agrees(tmp_path, monkeypatch, table):
    model, folder = table[0], shutil.copytree(table[1], tmp_path / "bundle")
    (notes := folder / "notes.txt").write_text("mine")
    for taken, message in ((notes, "not a bundle"), (tmp_path, "not a bundle"), (folder, "notes")):
        with pytest.raises(PerdureError, match=message):
            model.export(taken, bundle=True)
    assert notes.read_text() == "mine"
    notes.unlink()

    def write_for_other_columns(new, *_):
        shutil.copytree(table[1], new, dirs_exist_ok=True)
        manifest = new / "bundle.json"
        manifest.write_text(manifest.read_text().replace('"city"', '"town"'))

    (folder / "readout.onnx").write_text("old")
    with monkeypatch.context() as patch:
        patch.setattr(bundling, "_write", write_for_other_columns)
        with pytest.raises(PerdureError, match="differs from the model"):
            model.export(folder, bundle=True)
    assert (folder / "readout.onnx").read_text() == "old"
    with pytest.raises(InputError, match="damaged"):
        perdure_runtime.load(folder)
    assert exported(model, folder).classes == model.classes
    assert list(tmp_path.iterdir()) == [folder]


def test_what_is_not_a_bundle_or_is_too_new_is_refused(tmp_path, table):
    with pytest.raises(InputError, match="not a bundle"):
        perdure_runtime.load(tmp_path)
    manifest = json.loads((table[1] / "bundle.json").read_text())
    (tmp_path / "bundle.json").write_text(json.dumps(manifest | {"version": 2}))
    with pytest.raises(InputError, match="newer"):
        perdure_runtime.load(tmp_path)
