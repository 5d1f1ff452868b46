"""A bundle answers raw inputs as its model does, through perdure_runtime alone."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pytest
from inputs import tiny_encoders
from inputs.samples import noise, picture
from PIL import Image

import perdure_runtime
from perdure import Model
from perdure.core.calibration import Calibration, classes_digest
from perdure.errors import PerdureError, PerdureWarning
from perdure.export import bundle as bundling
from perdure.export.bundled import open_bundle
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
    state = model.drop("True True").state
    calibration = Calibration(1.5, 0.9, 0.7, 0.6, 50, 200, classes_digest(state.class_names))
    model = Model.around(replace(state, calibration=calibration))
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
    encoder = tiny_encoders.transformers_folder(tmp_path / "vision")
    model.learn(pictures, ["a", "b", "c", "a"], encoder=str(encoder))
    pictures += [tmp_path / "missing.png", str(picture(tmp_path / "new.jpg", 9))]
    assert_same_answers(exported(model, tmp_path / "bundle"), model, pictures)


def test_the_command_writes_what_the_runtime_alone_can_use(tmp_path, perdure):
    model = Model(width=32)
    model.learn(TEXTS, list("abcb"), encoder=str(tiny_encoders.text_folder(tmp_path / "text")))
    model.save("m")
    assert "agrees with the model" in perdure("export", "m", "out", "--bundle").out
    assert_same_answers(
        perdure_runtime.load("out"),
        model,
        [*TEXTS, " ", None, "it\u2019s lost", ". ".join(TEXTS * 9)],
    )
    shutil.rmtree(tmp_path / "text")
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
    (tmp_path / "bundle.json").write_text(json.dumps(manifest | {"version": 3}))
    with pytest.raises(InputError, match="newer"):
        perdure_runtime.load(tmp_path)


@pytest.fixture(scope="module")
def tickets(tmp_path_factory):
    """A saved model of texts, categories and numbers, with its bundle's folder."""
    folder, model = tmp_path_factory.mktemp("tickets"), Model(width=32)
    records = [{"text": text, "plan": "ab"[at % 2], "age": at} for at, text in enumerate(TEXTS)]
    encoder = str(tiny_encoders.text_folder(folder / "text"))
    model.learn(records, list("abcb"), text="text", category="plan", encoder=encoder)
    model.rename("c", "cafe").save(folder / "tickets.perdure")
    model.export(folder / "bundle", bundle=True)
    return model, folder / "bundle"


COLUMNS = {"Text": [*TEXTS[:2], None], "plan": ["a", None, "c"], "age": [1.5, 2, None]}


@pytest.mark.parametrize(
    "inputs",
    [
        [*TEXTS, "", None, float("nan")],
        {"text": TEXTS[0], "plan": "b", "age": 3, "more": 1},
        COLUMNS,
        pd.DataFrame(COLUMNS),
        pd.DataFrame(COLUMNS).convert_dtypes(),
        pl.DataFrame(COLUMNS, strict=False),
        pl.DataFrame(COLUMNS, strict=False).to_arrow(),
        pd.Series(TEXTS),
        [(TEXTS[1], "a", 2), None, (" ", "", "n/a")],
        [{"text": 7, "plan": 1.0, "age": "5%"}, {}, {"text": "where is. " * 3_000}],
    ],
    ids=lambda inputs: type(inputs).__name__,
)
def test_a_bundle_takes_whatever_its_model_takes(tickets, inputs):
    model, folder = tickets
    assert_same_answers(perdure_runtime.load(folder), model, inputs)
    np.testing.assert_allclose(
        Model.around(open_bundle(folder)).predict_proba(inputs),
        model.predict_proba(inputs),
        atol=1e-4,
    )


def test_a_bundle_says_which_model_it_is_and_can_be_evaluated(tickets, tmp_path):
    model, folder = tickets
    bundle, held = perdure_runtime.load(folder), Model.around(open_bundle(folder))
    assert bundle.version == held.info()["version"] == model.state.version > 1
    assert held.info()["settings"]["from"] == "tickets.perdure"
    assert held.info()["classes"] == {"a": 1, "b": 2, "cafe": 1}
    records = [{"text": f"{text} is", "plan": "a", "age": 1} for text in TEXTS]
    found, expected = (one.evaluate(records, list("abcb")) for one in (held, model))
    assert found.accuracy == expected.accuracy > 0
    with pytest.raises(PerdureError, match="only answers"):
        held.learn(records, list("abcb"))
    with pytest.raises(PerdureError, match="only answers"):
        held.save(tmp_path / "m")
    for needs_the_record in (held.labels, held.suggest):
        with pytest.raises(PerdureError, match="only answers"):
            needs_the_record(records)


def test_stale_thresholds_are_never_shipped_and_a_new_export_is_noticed(table, tmp_path):
    model, folder = table[0], tmp_path / "bundle"
    fresh = exported(model, folder)
    assert (fresh.min_confidence, fresh.max_novelty) == (0.7, 0.6)
    assert open_bundle(folder).calibration.precision == 0.9
    assert not fresh.is_replaced()
    grown = Model.around(replace(model.state, examples=400))
    with pytest.warns(PerdureWarning, match="stale"):
        stale = exported(grown, folder)
    assert fresh.is_replaced()
    assert (stale.min_confidence, stale.max_novelty) == (0.9, 1)
    assert stale.manifest["calibration"]["precision"] is None


def test_a_bundle_of_format_1_gives_its_answers():
    """The release wrote it, from a model of a text, a picture, a category and a number."""
    folder = Path(__file__).with_name("bundle_1")
    records, labels, expected = json.loads(folder.with_suffix(".json").read_text())
    records = [one | {"photo": Image.fromarray(noise(one["photo"]))} for one in records]
    for reader in (perdure_runtime.load(folder), Model.around(open_bundle(folder))):
        assert reader.predict(records) == labels
        np.testing.assert_allclose(reader.predict_proba(records), expected, atol=1e-4)


def test_int8_is_smaller_measures_its_agreement_and_is_refused_if_that_is_poor(
    tmp_path, perdure, monkeypatch
):
    names = ["lost_card", "money_transfer", "cafe", "where"]
    model, encoder = Model(width=64), str(tiny_encoders.text_folder(tmp_path / "text"))
    texts = [" ".join([name.replace("_", " ")] * n) for name in names for n in range(1, 7)]
    model.learn(texts, np.repeat(names, 6), encoder=encoder)
    model.save("m")
    Path("check.csv").write_text("\n".join(["text", *texts]))
    said = perdure("export", "m", "small", "--bundle", "--int8", "--check", "check.csv").out
    assert "agrees with the model on 100.0% of 24 inputs" in said
    small, full = perdure_runtime.load("small"), exported(model, tmp_path / "full")
    assert small.manifest["int8"] == {"share": 1.0, "inputs": 24}
    error = np.linalg.norm(small.encoders["text"](texts) - full.encoders["text"](texts), axis=1)
    assert 1e-4 < error.max() < 0.05
    graph = onnx.load("small/text/encoder.onnx").graph
    assert not {"MatMul", "Attention"} & {node.op_type for node in graph.node}
    monkeypatch.setattr("perdure.export.int8._WEIGHT_LEVELS", 0.4)  # Every weight rounds to zero.
    perdure("export", "m", "poor", "--bundle", "--int8", refused="made from the classes' names")
    assert not Path("poor").exists()
    perdure("export", "m", "m.onnx", "--int8", refused="go with --bundle")


def test_int8_of_pictures_needs_inputs_to_check(tmp_path, table):
    pictures, model = [noise(at) // 8 + 200 * (at % 2) for at in range(20)], Model(width=32)
    encoder = str(tiny_encoders.transformers_folder(tmp_path / "vision"))
    model.learn(pictures, ["dark", "light"] * 10, encoder=encoder)
    for one, message in ((model, "give --check"), (table[0], "has none")):
        with pytest.raises(PerdureError, match=message):
            one.export(tmp_path / "bundle", bundle=True, int8=True)
    assert model.export(tmp_path / "bundle", bundle=True, int8=True, check=pictures) == (1, 20)
